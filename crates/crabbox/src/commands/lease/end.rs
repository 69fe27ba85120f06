//! `crabbox stop`, `pause` and `cleanup`. One lease's failure does not spare the others.

use crabbox_core::{ErrorKind, Result};
use crabbox_leases::{Claim, Released};
use crabbox_providers::Kind;
use serde_json::json;

use super::{claim_of, claim_or_draft};
use crate::args::lease::Stop;
use crate::project::Project;
use crate::tenancy::provider_filter;
use crate::ui::{Ui, or_dash, print_json, print_lines};

fn claims(project: &Project, ui: &Ui) -> Result<Vec<Claim>> {
    let (filter, (mut claims, problems)) = (provider_filter(project)?, project.leases().all());
    problems
        .iter()
        .for_each(|problem| ui.warn(format!("cannot read the claim {}: {}", problem.file, problem.message)));
    claims.retain(|claim| filter.is_none_or(|provider| provider == claim.provider));
    Ok(claims)
}

fn report(claim: &Claim, released: Released, ui: &Ui) {
    let lease = &claim.lease_id;
    ui.line(match released {
        Released::Pending => {
            format!("the machine of {lease} may yet appear, and will be released if it does")
        }
        Released::Suspended => {
            format!("suspended lease={lease} server={} name={}", claim.cloud_id, claim.identity().name())
        }
        Released::Done(Some(done)) if done.is_managed() && !done.is_brokered() => {
            format!(
                "deleted lease={lease} server={} name={}",
                or_dash(&done.cloud_id),
                done.identity().name()
            )
        }
        Released::Done(_) => format!("released lease={lease} server={}", or_dash(&claim.cloud_id)),
    });
}

pub fn stop(arguments: &Stop, project: &Project, ui: &Ui) -> Result<u8> {
    let named =
        arguments.leases.iter().chain(&arguments.id).map(|name| claim_or_draft(Some(name), project, ui));
    let all = if arguments.all { claims(project, ui)? } else { Vec::new() };
    let stop = |claim: Result<Claim>| {
        let claim = claim?;
        ui.progress(format!("releasing {}", claim.slug));
        report(&claim, project.leases().release_named(&claim, &project.settings)?, ui);
        crate::runs::give_up_detached(&project.folders, &claim.lease_id);
        Ok(())
    };
    let status = named
        .chain(all.into_iter().map(Ok))
        .filter_map(|claim| stop(claim).err())
        .map(|error| ui.error(&error))
        .max();
    ui.end_progress();
    Ok(status.unwrap_or(0))
}

pub fn pause(name: Option<&str>, project: &Project, ui: &Ui) -> Result<()> {
    let claim = project.leases().pause(&claim_of(name, project, ui)?, &project.settings)?;
    ui.end_progress();
    report(&claim, Released::Suspended, ui);
    Ok(())
}

pub fn cleanup(is_dry_run: bool, as_json: bool, project: &Project, ui: &Ui) -> Result<u8> {
    let configured = crabbox_providers::select(&project.settings).map(|(adapter, _)| adapter);
    if let (Some(name), Ok(Kind::Standing(_))) =
        (provider_filter(project)?, configured.as_ref().map(|adapter| &adapter.kind))
    {
        return Err(ErrorKind::Usage.error(format!("the {name} provider makes no machines to clean up")));
    }
    if configured.as_ref().is_ok_and(|adapter| adapter.broker(&project.settings).is_ok_and(|it| it.is_some()))
    {
        let error = ErrorKind::Usage.error("the coordinator cleans up its own machines");
        return Err(error.hint("end a lease with `crabbox stop`, or name another provider with --provider"));
    }
    let (leases, mut status, mut rows) = (project.leases(), 0, Vec::new());
    for claim in claims(project, ui)? {
        let collected = match is_dry_run {
            true => leases.is_garbage(&claim, &project.settings).map(|is_garbage| is_garbage.then_some(None)),
            false => leases.collect(&claim, &project.settings).map(|released| released.map(Some)),
        };
        ui.end_progress();
        let outcome = match collected {
            Ok(None) => continue,
            Ok(Some(None)) => "would release",
            Ok(Some(Some(released))) => {
                let outcome = match released {
                    Released::Done(_) => "released",
                    Released::Pending => "pending",
                    Released::Suspended => "suspended",
                };
                report(&claim, released, ui);
                outcome
            }
            Err(error) => {
                status = ui.error(&error);
                "failed"
            }
        };
        let Claim { lease_id, slug, provider, .. } = claim;
        if is_dry_run && !as_json {
            print_lines([format!("{outcome} lease={lease_id} slug={slug} provider={provider}")])?;
        }
        rows.push(json!({ "leaseId": lease_id, "slug": slug, "provider": provider, "outcome": outcome }));
    }
    if as_json {
        print_json(&rows)?;
    }
    if let Ok(Kind::Managed(open)) = configured.map(|adapter| &adapter.kind) {
        open(&project.request())?.tidy(is_dry_run)?;
    }
    Ok(status)
}
