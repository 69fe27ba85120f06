//! `crabbox run`: check everything, take the lease, sync, run, release.

mod dotenv;
mod environment;
mod invocation;
mod report;
mod stop;
mod streams;
mod workspace;

use std::time::Instant;

use crabbox_core::{Result, id};
use crabbox_leases::Claim;

use self::environment::Environment;
use self::invocation::Invocation;
use self::report::Report;
use self::stop::Stopper;
use self::workspace::Workspace;
use crate::args::Run;
use crate::project::Project;
use crate::ui::{Ui, print};

pub fn run(arguments: &Run, project: &Project, ui: &Ui) -> Result<u8> {
    let mut report = Report::new(id::run_id(fastrand::u64(..)), &project.root);
    let stopper = Stopper::listen(ui)?;
    let outcome = attempt(arguments, project, ui, &stopper, &mut report);
    report.stopped = stopper.reason();
    stopper.release();
    Ok(report.finish(outcome, arguments, ui))
}

fn attempt(
    arguments: &Run,
    project: &Project,
    ui: &Ui,
    stopper: &Stopper,
    report: &mut Report,
) -> Result<u8> {
    let invocation = Invocation::new(arguments)?;
    if arguments.sync_only && !arguments.words.is_empty() {
        ui.warn("--sync-only runs nothing, so the command is left out");
    }
    let environment = Environment::new(arguments, &project.settings, ui)?;
    if !arguments.no_sync {
        project.checkout()?;
    }
    let (adapter, was_chosen) = crabbox_providers::select(&project.settings)?;
    if !was_chosen {
        ui.line("no provider is set, so this runs in a workspace on this machine (see --provider)");
    }
    report.provider = adapter.name;
    let lease = (adapter.resolve)(&project.request())?;
    stopper.hold(Claim::take(
        &project.folders.state,
        &lease,
        adapter.name,
        &project.root,
        arguments.reclaim,
    )?);
    (report.lease_id, report.slug, report.lease) =
        (lease.id.clone(), lease.slug.clone(), report.start.elapsed());

    let workspace = Workspace { arguments, project, ui, lease: &lease };
    let streams = invocation.as_ref().map(|_| streams::wanted(arguments));
    let upload = invocation.as_ref().and_then(Invocation::upload);
    let (mut session, mut update) = workspace.sync(streams, upload, report)?;
    let Some(invocation) = &invocation else {
        update.finish(&mut session)?;
        report.synced();
        ui.end_progress();
        print(bstr::concat([b"synced ", &report.workdir[..], b"\n"]))?;
        return Ok(0);
    };

    if let Some(names) = environment.names() {
        ui.line(format!("env forwarding provider={} behavior=forwarded vars={names}", adapter.name));
    }
    let own =
        [("CRABBOX_LEASE_ID", &lease.id), ("CRABBOX_RUN_ID", &report.run_id), ("CRABBOX_SLUG", &lease.slug)];
    let script = invocation.script(&report.workdir, arguments.cwd.as_deref(), &environment.exports(own));
    let controller = session.start(update.tree(), script)?;
    stopper.watch(controller.clone());
    update.finish(&mut session)?;
    report.synced();
    ui.end_progress();

    let started = Instant::now();
    if let Some(timeout) = arguments.timeout.filter(|timeout| !timeout.is_zero()) {
        stopper.stop_after(timeout);
    }
    let status = streams::relay(&mut session, controller, arguments, stopper, ui, &mut report.phases);
    report.command = Some(started.elapsed());
    status
}
