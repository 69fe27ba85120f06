//! `crabbox attach` and `crabbox cancel`: joining a run that has a local record.

use std::time::Instant;

use crabbox_core::{Error, ErrorKind, Result, id};
use crabbox_leases::Leases;
use crabbox_link::{Following, Place};
use crabbox_runner::wire::{Ending, Exit, Role};

use super::run::notices::Notices;
use super::run::report::Report;
use super::run::stop::Reason;
use super::run::{job, streams};
use crate::args::RunId;
use crate::config;
use crate::runs::{Record, Runs};
use crate::ui::Ui;

pub fn attach(run: &RunId, timing_json: bool, ui: &Ui) -> Result<u8> {
    let (record, mut report) = find(run)?;
    let is_gone = id::is_canonical_lease_id(&record.lease_id)
        && Leases::new(&config::folders()?).get(&record.lease_id)?.is_none();
    if is_gone && record.exit_code.is_none() {
        return Err(
            ErrorKind::RunnerGone.error(format!("runner gone: lease {} has been released", record.lease_id))
        );
    }
    if let Some(status) = record.exit_code.filter(|_| !record.detached || is_gone) {
        ui.line(format!(
            "{} has ended with status {status}, and its output has been delivered",
            record.run_id
        ));
        return Ok(status);
    }
    let outcome = follow(&record, Role::Viewer, &mut report, ui).map(Some);
    Ok(report.finish(&outcome, false, timing_json, ui))
}

pub fn cancel(run: &RunId, ui: &Ui) -> Result<()> {
    let (record, mut report) = find(run)?;
    if record.exit_code.is_none() {
        ui.progress("ending the run");
        let exit = follow(&record, Role::Canceller, &mut report, ui);
        ui.end_progress();
        match exit {
            Ok(Exit { ending: Ending::Canceled, .. }) | Err(Error { kind: ErrorKind::NotFound, .. }) => {
                ui.line(format!("canceled {}", record.run_id));
                return Ok(());
            }
            Err(error) if error.kind != ErrorKind::RunnerGone => return Err(error),
            _ => {}
        }
    }
    ui.line(format!("{} had already ended", record.run_id));
    Ok(())
}

fn find(run: &RunId) -> Result<(Record, Report)> {
    let record = Runs::of(&config::folders()?.state).find(run.get())?;
    let mut report = Report::new(record.repo_root.as_ref());
    (report.run_id, report.provider) = (record.run_id.clone(), record.provider.clone());
    (report.lease_id, report.slug) = (record.lease_id.clone(), record.slug.clone());
    Ok((record, report))
}

fn follow(record: &Record, role: Role, report: &mut Report, ui: &Ui) -> Result<Exit> {
    let (folders, notices, started) = (config::folders()?, Notices::new(ui, false), Instant::now());
    let place = Place {
        checkout: record.repo_root.clone().into(),
        transport: record.address.clone().resolve()?,
        work_root: record.work_root.clone(),
        lease_id: record.lease_id.clone(),
        helpers: job::helpers(),
        cache: Default::default(),
    };
    let mut run = Following::join(place, &record.run_id, role, &|notice| notices.show(notice))?;
    if role == Role::Viewer {
        ui.end_progress();
    }
    // A viewer that leaves changes nothing for the run.
    let leave = || std::process::exit(Reason::OutputClosed.exit_code().into());
    let exit = streams::relay(&mut run, ui, &notices, Some(&mut report.phases), leave);
    report.command = Some(started.elapsed());
    if let Ok(exit) = exit {
        run.leave();
        report.record_end(&Runs::of(&folders.state), exit);
    }
    if record.detached && exit.as_ref().err().is_none_or(|error| error.kind == ErrorKind::RunnerGone) {
        let leases = Leases::new(&folders);
        leases.note_detached_run(&record.lease_id, &record.run_id, false)?;
        if leases.get(&record.lease_id)?.is_some_and(|claim| claim.is_managed()) {
            report.released =
                leases.collect(&record.lease_id, None).transpose().map(|released| released.map(drop));
            report.released.iter().filter_map(|it| it.as_ref().err()).for_each(|error| ui.line(error));
        }
    }
    exit
}
