//! `crabbox attach` for a run that only the coordinator knows, by what it has been told.

use std::io::Write;
use std::time::{Duration, Instant};

use crabbox_api::Client;
use crabbox_api::lease::OneLease;
use crabbox_api::run::{Event, OneRun, Run};
use crabbox_core::{ErrorKind, Result};
use crabbox_providers::broker::lease_path;

use crate::commands::evidence::events::at_coordinator;
use crate::ui::{Ui, print};

const POLL: Duration = Duration::from_millis(500);
/// How long the coordinator may fail to answer, or the run's lease may have ended, before the run is given up.
const PATIENCE: Duration = Duration::from_secs(60);

/// The run, then its events after that one, so that all are there if it has ended.
fn look(client: &Client, run_id: &str, after: i64) -> Result<(Run, Vec<Event>)> {
    let OneRun { run } = client.get(&format!("/runs/{run_id}"))?;
    let events = at_coordinator(client, run_id, after)?;
    let is_quiet = events.is_empty() && run.state == "running" && !run.lease_id.is_empty();
    match is_quiet.then(|| client.get(&lease_path(&run.lease_id))) {
        Some(Ok(OneLease { lease })) if !lease.state.is_live() => {
            Err(ErrorKind::RunnerGone.error(format!("runner gone: lease {} has ended", lease.id)))
        }
        _ => Ok((run, events)),
    }
}

pub fn follow(client: &Client, run_id: &str, ui: &Ui) -> Result<u8> {
    ui.line(format!("following {run_id} through the coordinator"));
    let (mut after, mut shown, mut seen_at) = (0, Vec::new(), Instant::now());
    let run = loop {
        let (run, events) = match look(client, run_id, after) {
            Err(_) if seen_at.elapsed() < PATIENCE => {
                std::thread::sleep(POLL);
                continue;
            }
            news => news?,
        };
        seen_at = Instant::now();
        for event in events {
            let output = event.data.unwrap_or_default().into_bytes();
            match event.stream.as_deref() {
                Some("stderr") => _ = std::io::stderr().write_all(&output),
                _ => print(&output)?,
            }
            shown.extend(output);
            after = event.seq;
        }
        if run.state != "running" {
            break run;
        }
        std::thread::sleep(POLL);
    };
    let status =
        run.exit_code.ok_or_else(|| ErrorKind::Other.error(format!("the end of {run_id} is not known")))?;
    match client.bytes("GET", &format!("/runs/{run_id}/logs"), None)?.strip_prefix(&shown[..]) {
        Some(rest) if !run.log_truncated => print(rest)?,
        _ => ui.warn(format!("that may not be all of the output; `crabbox logs {run_id}` has its end")),
    }
    Ok(status.try_into().unwrap_or(u8::MAX))
}
