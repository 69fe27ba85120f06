//! `crabbox doctor`: whether a run would work, found out without leasing anything.

use std::path::Path;
use std::time::{Duration, Instant};

use crabbox_core::{ErrorKind, Result, units};
use crabbox_providers::{Caller, Kind, Request};
use serde_json::{Value, json};

use super::run::job::helpers;
use crate::args::{self, Doctor};
use crate::project::Project;
use crate::recipe;
use crate::ui::{Ui, print_json, print_lines};

/// How long a provider that asks for patience gets.
const PATIENCE: Duration = Duration::from_secs(10);

pub fn doctor(arguments: &Doctor, project: Result<Project>, ui: &Ui) -> Result<u8> {
    let mut checks =
        vec![("config", project.as_ref().map(|_| "the settings are valid".into()).map_err(Clone::clone))];
    let mut provider = "";
    if let Ok(project) = &project {
        provider = crabbox_providers::select(&project.settings).map_or("", |(adapter, _)| adapter.name);
        checks.extend([
            ("checkout", checkout(project)),
            ("helper", helper()),
            ("provider", reach(project)),
            ("leases", leases(project)),
        ]);
        checks.extend(arguments.id.as_deref().map(|name| ("runner", runner(name, project, ui))));
    }
    let is_ok = checks.iter().all(|(_, outcome)| outcome.is_ok());
    let rows = checks.into_iter().map(|(check, outcome)| match outcome {
        Ok(message) => ("ok", check, message),
        Err(error) => ("failed", check, error.to_string().replace('\n', "; ")),
    });
    if arguments.json.is_wanted {
        let checks =
            Value::from_iter(rows.map(
                |(status, check, message)| json!({ "status": status, "check": check, "message": message }),
            ));
        print_json(&json!({ "ok": is_ok, "provider": provider, "checks": checks }))?;
    } else {
        print_lines(rows.map(|(status, check, message)| format!("{status:<7} {check:<9} {message}")))?;
    }
    Ok((!is_ok).into())
}

fn checkout(project: &Project) -> Result<String> {
    let scan = project.scan()?;
    let size =
        format!("{} of {} sync", units::count(scan.size().files, "file"), units::bytes(scan.size().bytes));
    Ok(scan.guard(&project.limits())?.unwrap_or(size))
}

fn helper() -> Result<String> {
    let file = Path::new(&helpers().unwrap_or_default()).join("crabbox-runner");
    match file.is_file() {
        true => Ok(file.display().to_string()),
        false => Err(ErrorKind::Other
            .error(format!("{} is missing, so runs use plain mode", file.display()))
            .hint("install it there")),
    }
}

fn reach(project: &Project) -> Result<String> {
    let (adapter, _) = crabbox_providers::select(&project.settings)?;
    match adapter.kind {
        Kind::Managed(_) => {
            let caller = &Caller { deadline: Some(Instant::now() + PATIENCE), ..project.caller.clone() };
            adapter.open(&Request { caller, ..project.request() })?.expect("it is managed").check()
        }
        Kind::Standing(resolve) => {
            let standing = resolve(&project.request())?;
            let transport = project.leases().transport(&standing.lease_id, &standing.endpoint)?;
            transport.probe(":").map(|()| format!("{} answers", transport.name()))
        }
    }
}

/// The profile's doctor speaks on standard error, as it does before any command.
fn runner(lease: &str, project: &Project, ui: &Ui) -> Result<String> {
    let mut run = args::parse_run(["--id", lease, "--no-sync", "--", "true"])?;
    run.recipe.checks = recipe::doctor(Some(lease), project)?;
    match super::run::run(&run, project, ui)? {
        0 => Ok(format!("{lease} runs commands")),
        status => Err(ErrorKind::Other.error(format!("a run on {lease} exits with {status}"))),
    }
}

fn leases(project: &Project) -> Result<String> {
    let (claims, problems) = project.leases().all();
    let unreadable = problems.iter().map(|problem| format!("the claim {} is unreadable", problem.file));
    let stuck = claims
        .iter()
        .filter(|claim| !claim.release_error.is_empty())
        .map(|claim| format!("{} is not released yet", claim.lease_id));
    match Vec::from_iter(unreadable.chain(stuck)) {
        faults if faults.is_empty() => Ok(units::count(claims.len() as u64, "claim")),
        faults => Err(ErrorKind::Other.error(faults.join(", ")).hint("see `crabbox claims list`")),
    }
}
