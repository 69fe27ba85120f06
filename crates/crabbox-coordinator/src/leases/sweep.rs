//! Machines that no lease has. One is deleted only if all of this holds:
//!
//! - it carries this database's label, and a lease id;
//! - no record of that lease is bound to it or may yet be, read after the machine was listed;
//! - it is older than the grace.

use std::time::SystemTime;

use crabbox_core::labels::FLEET;
use crabbox_leases::steps;
use crabbox_providers::{Identity, Machine};
use serde_json::{Value, json};

use super::cloud::{Cloud, configured};
use super::stored::{Stored, Whereabouts};
use crate::app::App;
use crate::refusal::Outcome;

/// `None` for one that a lease has.
fn verdict(app: &App, machine: &Machine) -> Outcome<Option<&'static str>> {
    let is_its = |stored: Stored| match stored.machine {
        Whereabouts::Bound => stored.lease.cloud_id == machine.cloud_id,
        Whereabouts::Asked(_) => true,
        Whereabouts::Nowhere => false,
    };
    let age = machine.labels.time("created_at").and_then(|at| SystemTime::now().duration_since(at).ok());
    Ok(match machine.labels.get("lease") {
        lease_id if lease_id.is_empty() || machine.labels.get(FLEET) != app.fleet => Some("foreign"),
        lease_id if app.db.read(|sql| Stored::get(sql, lease_id))?.is_some_and(is_its) => None,
        _ if age.is_none_or(|age| age < app.config.sweep_grace) => Some("young"),
        _ => Some("orphan"),
    })
}

/// Returns the machines that no lease has, each with what became of it.
pub fn sweep(app: &App, deletes: bool) -> Outcome<Vec<Value>> {
    let mut found = Vec::new();
    for adapter in configured() {
        let Cloud { provider, .. } = Cloud::open(adapter, &Default::default(), &[])?;
        for machine in provider.list()? {
            let Some(verdict) = verdict(app, &machine)? else { continue };
            let Machine { cloud_id, name, labels, .. } = machine;
            let mut row = json!({ "provider": adapter, "cloudID": cloud_id, "name": name, "leaseID": labels.get("lease"), "outcome": verdict });
            if verdict == "orphan" && deletes {
                let lease = Identity {
                    lease_id: labels.get("lease").into(),
                    slug: labels.get("slug").into(),
                    cloud_id,
                    labels,
                    ..Identity::default()
                };
                match steps::delete(&*provider, &lease, || Ok(())) {
                    Ok(()) => row["outcome"] = "deleted".into(),
                    Err(error) => row["error"] = error.cause.into(),
                }
                app.metrics.note("warn", "machine.orphaned", row.clone());
            }
            found.push(row);
        }
    }
    Ok(found)
}
