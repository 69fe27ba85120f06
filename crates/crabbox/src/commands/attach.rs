//! `crabbox attach` and `crabbox cancel`: joining a run that has a local record.

use std::time::{Duration, Instant};

use crabbox_core::{Context, Error, ErrorKind, Result, id};
use crabbox_evidence::{History, Mask, Record};
use crabbox_leases::{Leases, Release};
use crabbox_link::{Address, Following, Place};
use crabbox_runner::wire::{Ending, Exit, Role};

use super::evidence::source::Source;
use super::run::evidence::{Plan, Recording};
use super::run::notices::Notices;
use super::run::report::{Report, Scene};
use super::run::stop::Reason;
use super::run::{job, streams};
use super::team::onlooker;
use crate::args::RunId;
use crate::config;
use crate::ui::Ui;

/// How long the verdict of another follower is waited for.
const COLLECTING: Duration = Duration::from_secs(15 * 60);

pub fn attach(run: &RunId, timing_json: bool, ui: &Ui) -> Result<u8> {
    let (record, mut report) = match find(run) {
        Err(unknown) if unknown.kind == ErrorKind::NotFound => {
            let source = Source::here(&config::folders()?);
            let client = source.find(run.get())?.1.ok_or(unknown)?;
            let refusal = ErrorKind::Usage.error("--timing-json needs a run from this machine");
            return if timing_json { Err(refusal) } else { onlooker::follow(client, run.get(), ui) };
        }
        found => found?,
    };
    let is_gone = id::is_canonical_lease_id(&record.lease_id)
        && Leases::new(&config::folders()?).get(&record.lease_id)?.is_none();
    if is_gone && record.exit_code.is_none() {
        return Err(
            ErrorKind::RunnerGone.error(format!("runner gone: lease {} has been released", record.lease_id))
        );
    }
    if let Some(status) = record.exit_code.filter(|_| !record.detached || is_gone) {
        let run_id = &record.run_id;
        ui.line(format!("{run_id} has ended with status {status}; `crabbox logs {run_id}` shows its output"));
        return Ok(status);
    }
    let outcome = follow(&record, Role::Viewer, &mut report, ui).map(Some);
    let status = report.finish(&outcome, false, timing_json, ui);
    // The first to collect it may have found more against it than the command's own status.
    Ok(find(run)?.0.exit_code.filter(|_| status == 0).unwrap_or(status))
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
    let record = History::of(&config::folders()?.state).find(run.get())?;
    let mut report = Report::new(record.repo_root.as_ref());
    (report.run_id, report.provider) = (record.run_id.clone(), record.provider.clone());
    (report.lease_id, report.slug) = (record.lease_id.clone(), record.slug.clone());
    (report.label, report.phases) = (record.label.clone(), Some(Default::default()));
    Ok((record, report))
}

fn follow(record: &Record, role: Role, report: &mut Report, ui: &Ui) -> Result<Exit> {
    let (folders, notices, started) = (config::folders()?, Notices::new(ui, false), Instant::now());
    let address = serde_json::from_value::<Address>(record.address.clone());
    let place = Place {
        checkout: record.repo_root.clone().into(),
        transport: address.context(ErrorKind::Other, || "read where the run is")?.resolve()?,
        work_root: record.work_root.clone(),
        lease_id: record.lease_id.clone(),
        helpers: job::helpers(),
        cache: folders.cache.clone().into(),
    };
    let mut run = Following::join(place.clone(), &record.run_id, role, &|notice| notices.show(notice))?;
    // Whoever else is following the run keeps its record.
    let (history, plan) = (History::of(&folders.state), Plan::default());
    let resume = || history.resume(&record.run_id).map(|journal| Recording::new(journal, Mask::default()));
    report.recording = resume();
    if role == Role::Viewer {
        ui.end_progress();
        let has_log_to_keep = |it: &&mut Recording| !it.record().has_secrets && !it.record().has_whole_log;
        report
            .recording
            .iter_mut()
            .filter(has_log_to_keep)
            .try_for_each(|recording| recording.listen(&plan))?;
    }
    // A viewer that leaves changes nothing for the run.
    let leave = || std::process::exit(Reason::OutputClosed.exit_code().into());
    let exit = streams::relay(&mut run, ui, &notices, report, leave);
    report.command = Some(started.elapsed());
    let leases = Leases::new(&folders);
    match &exit {
        Ok(exit) => {
            let deadline = Instant::now() + COLLECTING;
            while report.recording.is_none() && !record.collection.is_empty() && role == Role::Viewer {
                if Instant::now() > deadline {
                    let error =
                        ErrorKind::Workspace.error("another command is still collecting the run's files");
                    return Err(error.hint("attach again once that has ended"));
                }
                ui.progress("waiting for another command to collect the run's files");
                std::thread::sleep(Duration::from_millis(20));
                report.recording = resume();
            }
            ui.end_progress();
            let claim = leases.get(&record.lease_id).ok().flatten().filter(|_| record.detached);
            let is_doomed = claim.is_some_and(|it| it.is_managed() && it.release == Some(Release::AfterUse));
            report.settle(*exit, &Scene { place: &place, plan: &plan, is_doomed, is_verbose: false, ui });
            run.leave();
        }
        Err(error) if error.kind == ErrorKind::RunnerGone => report.record_failure(error),
        Err(_) => {}
    }
    if record.detached && exit.as_ref().err().is_none_or(|error| error.kind == ErrorKind::RunnerGone) {
        leases.note_detached_run(&record.lease_id, &record.run_id, false)?;
        if leases.get(&record.lease_id)?.is_some_and(|claim| claim.is_managed()) {
            report.note_release(leases.release_if_due(&record.lease_id).transpose().map(|it| it.map(drop)));
            report.released.iter().filter_map(|it| it.as_ref().err()).for_each(|error| ui.line(error));
        }
    }
    exit
}
