//! `crabbox watch`: a run now, and another after each change to what syncs.

use std::thread;
use std::time::{Duration, Instant};

use crabbox_core::{Error, ErrorKind, Result, units};
use crabbox_sync::{Scan, Signature};

use super::run::attempt;
use super::run::stop::Stopper;
use crate::args::Watch;
use crate::project::Project;
use crate::tenancy::Tenancy;
use crate::ui::Ui;

/// A file that never holds still delays a run by at most this many quiet periods.
const MOST_DEBOUNCES: usize = 20;

/// The project is opened for each run, so that edits to its config count.
pub fn watch(arguments: &Watch, open: impl Fn() -> Result<Project>, ui: &Ui) -> Result<u8> {
    let project = open()?;
    let settings = project.settings.clone();
    let mut tenancy = Tenancy::new(&arguments.run.terms, &project);
    tenancy.is_for_many_runs = true;
    let status = repeat(arguments, project, open, &mut tenancy, ui).unwrap_or_else(|error| ui.error(&error));
    Ok(match tenancy.end(status == 0, &settings, ui) {
        Some(Err(error)) if status == 0 => error.kind.exit_code(),
        _ => status,
    })
}

fn repeat(
    arguments: &Watch,
    mut project: Project,
    open: impl Fn() -> Result<Project>,
    tenancy: &mut Tenancy,
    ui: &Ui,
) -> Result<u8> {
    let stopper = Stopper::listen(ui)?;
    let mut scan = Scan::watched(&project.checkout()?, project.rules()?)?;
    let [debounce, idle_exit] = [arguments.debounce, arguments.idle_exit].map(units::duration);
    ui.line(format!("watch root={} debounce={debounce} idle_exit={idle_exit}", project.root.display()));
    let mut runs = 1;
    loop {
        // Taken before the run's own look, so that no edit falls between the two.
        let seen = scan.signature();
        let (report, outcome) = attempt(&arguments.run, &project, ui, &stopper, tenancy);
        let status = report.finish(&outcome, arguments.run.verbose, arguments.run.timing_json, ui);
        // Letting go of the record tells others that nobody follows the run any more.
        drop(report);
        let may_pass = |error: &Error| {
            runs > 1
                && matches!(
                    error.kind,
                    ErrorKind::Unreachable
                        | ErrorKind::LinkLost
                        | ErrorKind::ResultUnknown
                        | ErrorKind::RunnerGone
                )
        };
        if stopper.reason().is_some() || outcome.is_err_and(|error| !may_pass(&error)) {
            return Ok(status);
        }
        let Some(changed) = await_change(scan, &seen, arguments, &project)? else {
            ui.line(format!("watch idle_exit={idle_exit} runs={runs}"));
            return Ok(0);
        };
        (project, runs) = (open()?, runs + 1);
        scan = changed.refresh(project.rules()?)?;
        ui.line(format!("watch run={runs} changes={}", scan.signature().changes_since(&seen)));
    }
}

/// The scan once it differs from what was `seen` and has come to rest. `None` if that does not happen.
fn await_change(
    mut scan: Scan,
    seen: &Signature,
    arguments: &Watch,
    project: &Project,
) -> Result<Option<Scan>> {
    let deadline = Instant::now() + arguments.idle_exit;
    let look = |scan: Scan| scan.refresh(project.rules()?).map(|scan| (scan.signature(), scan));
    let mut latest;
    loop {
        let left = deadline.saturating_duration_since(Instant::now());
        scan.await_change(left);
        (latest, scan) = look(scan)?;
        if latest != *seen {
            break;
        }
        if left == Duration::ZERO {
            return Ok(None);
        }
        // Paces the looks while only ignored files change.
        thread::sleep(arguments.debounce);
    }
    for _ in 0..MOST_DEBOUNCES {
        thread::sleep(arguments.debounce);
        let earlier = latest;
        (latest, scan) = look(scan)?;
        if latest == earlier {
            break;
        }
    }
    Ok(Some(scan))
}
