//! `crabbox attach` for a run that only the coordinator knows, by what it has been told.

use std::io::Write;
use std::time::Duration;

use crabbox_api::Client;
use crabbox_api::run::OneRun;
use crabbox_core::{ErrorKind, Result};

use crate::commands::evidence::events::at_coordinator;
use crate::ui::{Ui, print};

const POLL: Duration = Duration::from_millis(500);

pub fn follow(client: &Client, run_id: &str, ui: &Ui) -> Result<u8> {
    let (mut after, mut shown) = (0, Vec::new());
    let run = loop {
        // Read first, so that the events of a run that has ended are all there.
        let OneRun { run } = client.get(&format!("/runs/{run_id}"))?;
        for event in at_coordinator(client, run_id, after)? {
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
