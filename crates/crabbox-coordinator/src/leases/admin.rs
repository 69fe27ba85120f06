//! The fleet as an admin sees it, and whether a provider can be used.

use std::thread;
use std::time::{Duration, Instant};

use crabbox_api::lease::{OneLease, Pool, PoolMachine, Readiness};
use crabbox_providers::Machine;
use serde_json::{Value, json};

use super::cloud::{Cloud, adapter, configured};
use super::stored::{Need, Stored, Whereabouts};
use crate::http::{Call, Reply};
use crate::refusal::{Outcome, Refusal};

const DELETE_PATIENCE: Duration = Duration::from_secs(120);

pub fn readiness(call: &Call) -> Outcome<Reply> {
    let (adapter, brokering) = adapter(call.name())?;
    let (provider, missing) =
        (adapter.name.to_owned(), Vec::from_iter((brokering.missing)().into_iter().map(String::from)));
    let message = if missing.is_empty() {
        format!("{provider} is configured")
    } else {
        format!("the coordinator lacks {}", missing.join(", "))
    };
    Reply::ok(&Readiness { provider, configured: missing.is_empty(), missing, message })
}

pub fn pool(call: &Call) -> Outcome<Reply> {
    let names =
        if call.query("provider").is_empty() { configured().collect() } else { vec![call.query("provider")] };
    let mut machines = Vec::new();
    for name in names {
        let shown =
            |Machine { cloud_id, name: machine, status, server_type, labels, metadata, .. }| PoolMachine {
                id: cloud_id.parse::<u64>().map_or(cloud_id.clone().into(), Value::from),
                provider: name.into(),
                cloud_id,
                name: machine,
                status,
                server_type,
                host: metadata["ip"].as_str().unwrap_or_default().into(),
                labels: labels.0,
            };
        machines.extend(Cloud::open(name, &Default::default(), &[])?.provider.list()?.into_iter().map(shown));
    }
    Reply::ok(&Pool { machines })
}

/// Answers once the machine is gone, or an attempt has failed.
pub fn delete(call: &Call) -> Outcome<Reply> {
    let asked = call.app.db.write(|sql| {
        let mut stored = Stored::find(sql, call.name(), call.who(), Need::Manage)?;
        (call.query("anyAccount") == "true").then(|| stored.account.clear());
        super::end(sql, stored, true)
    })?;
    call.app.nudge();
    let start = Instant::now();
    loop {
        let Stored { lease, machine, .. } =
            call.app.db.read(|sql| Stored::get(sql, &asked.id))?.ok_or_else(Refusal::not_found)?;
        let has_tried = lease.cleanup_attempts > asked.cleanup_attempts;
        match &lease.cleanup_error {
            Some(cause) if has_tried => {
                return Err(Refusal::new(500, "provider_failed", format!("{cause}; that is retried")));
            }
            _ if machine == Whereabouts::Nowhere || has_tried || start.elapsed() > DELETE_PATIENCE => {
                return Reply::ok(&OneLease { lease });
            }
            _ => thread::sleep(Duration::from_millis(20)),
        }
    }
}

pub fn show_orphans(call: &Call) -> Outcome<Reply> {
    Reply::ok(&json!({ "machines": super::sweep::sweep(&call.app, false)? }))
}

pub fn delete_orphans(call: &Call) -> Outcome<Reply> {
    Reply::ok(&json!({ "machines": super::sweep::sweep(&call.app, true)? }))
}
