//! `crabbox history` and `crabbox logs`.

use std::cmp::Reverse;
use std::time::Duration;

use bstr::ByteSlice;
use crabbox_api::lease::OneLease;
use crabbox_api::run::Runs;
use crabbox_api::{Client, http};
use crabbox_core::{Result, units};
use crabbox_evidence::log::{Log, Piece, last_lines};
use crabbox_evidence::{Filter, Record, timestamp};
use crabbox_providers::broker::lease_path;
use serde_json::json;

use super::source::{Source, record};
use crate::args::evidence::Search;
use crate::runs::{self, Identity};
use crate::ui::{Ui, or_dash, print, print_json, print_lines};

/// The values that a record may hold for this name.
fn spellings<'a>(name: &'a Option<String>, usual: Option<&String>) -> Vec<&'a str> {
    name.as_deref().into_iter().chain((name.is_some() && name.as_ref() == usual).then_some("")).collect()
}

fn at_coordinator(client: &Client, search: &Search) -> Result<Vec<Record>> {
    let [lease, owner, org] =
        [&search.lease, &search.owner, &search.org].map(|it| it.as_deref().unwrap_or_default());
    let named = (!lease.is_empty()).then(|| client.get::<OneLease>(&lease_path(lease)).ok()).flatten();
    let (lease, state) =
        (named.as_ref().map_or(lease, |it| &it.lease.id), search.state.map_or("", |it| it.name()));
    let query = http::query(&[
        ("leaseID", lease),
        ("owner", owner),
        ("org", org),
        ("state", state),
        ("limit", &search.limit.to_string()),
    ]);
    Ok(client.get::<Runs>(&format!("/runs{query}"))?.runs.into_iter().map(record).collect())
}

/// Exits with 1 if the coordinator's part is missing.
pub fn list(source: &Source, search: &Search, ui: &Ui) -> Result<u8> {
    let usual = (search.json || search.owner.is_some() || search.org.is_some()).then(Identity::usual);
    let filter = Filter {
        lease: search.lease.as_deref(),
        owners: spellings(&search.owner, usual.as_ref().map(|usual| &usual.owner)),
        orgs: spellings(&search.org, usual.as_ref().map(|usual| &usual.org)),
        state: search.state,
    };
    let mut records = source.history.search(&filter, search.limit.get())?;
    let theirs = source
        .coordinator
        .as_ref()
        .map(|client| at_coordinator(client, search).inspect_err(|error| ui.warn(error)));
    let status = matches!(theirs, Some(Err(_))).into();
    if let Some(Ok(theirs)) = theirs {
        // Some coordinators give a run an id of their own. Only one laptop can run commands on a lease.
        let is_ours = |run: &Record| {
            let is_twin = |ours: &Record| {
                ours.command == run.command
                    && match &*run.lease_id {
                        "" => ours.started_at.abs_diff(run.started_at) < 5000,
                        lease_id => ours.lease_id == lease_id,
                    }
            };
            records.iter().any(is_twin) || source.history.find(&run.run_id).is_ok()
        };
        let others = Vec::from_iter(theirs.into_iter().filter(|run| !is_ours(run)));
        records.extend(others);
        records.sort_by_key(|record| Reverse(record.started_at));
        records.truncate(search.limit.get());
    }
    if let Some(usual) = usual.filter(|_| search.json) {
        return print_json(&records.iter().map(|record| runs::json(record, &usual)).collect::<Vec<_>>())
            .map(|()| status);
    }
    if records.is_empty() && ui.is_terminal {
        ui.line("no such run is recorded");
    }
    print_lines(records.iter().map(line)).map(|()| status)
}

fn line(record: &Record) -> String {
    let exit = record.exit_code.map(|status| status.to_string()).unwrap_or_default();
    let duration =
        runs::duration_ms(record).map(Duration::from_millis).map(units::duration).unwrap_or_default();
    let label = if record.label.is_empty() { String::new() } else { format!(" label={:?}", record.label) };
    format!(
        "{} {:16} {:16} {:9} phase={} exit={} duration={} started={}{label} command={}",
        record.run_id,
        record.lease_id,
        record.slug,
        record.state().name(),
        runs::phase(record),
        or_dash(&exit),
        or_dash(&duration),
        timestamp(record.started_at),
        record.command_line(),
    )
}

pub fn logs(source: &Source, run_id: &str, tail: usize, as_json: bool, ui: &Ui) -> Result<()> {
    let ((record, remote), log) = (source.find(run_id)?, Log::read(&source.history.log_file(run_id))?);
    let bytes = remote.map_or_else(
        || Ok(log.bytes(None)),
        |client| client.bytes("GET", &format!("/runs/{run_id}/logs"), None),
    )?;
    let shown = if tail == 0 { &bytes } else { last_lines(&bytes, tail) };
    if as_json {
        return print_json(
            &json!({ "run": runs::json(&record, &Identity::usual()), "log": shown.to_str_lossy() }),
        );
    }
    print(shown)?;
    let mut position = 0;
    for (_, piece) in log.pieces() {
        match piece {
            Piece::Output(_, bytes) => position += bytes.len(),
            Piece::Gap(size) if position >= bytes.len() - shown.len() => {
                ui.warn(format!("{} from the middle of the output is not kept", units::bytes(size)));
            }
            Piece::Gap(_) => {}
        }
    }
    if remote.is_some() && record.exit_code.is_none() {
        ui.line(format!("the run has not ended; `crabbox events {run_id}` has the start of its output"));
    } else if remote.is_some() && record.log_truncated {
        ui.warn("some of the output is not kept");
    } else if record.exit_code.is_none() {
        ui.line(format!("the run's end is not recorded yet; `crabbox attach {run_id}` follows it"));
    } else if !record.has_whole_log && record.command_at.is_some() {
        ui.warn("the output is not recorded to its end");
    }
    Ok(())
}
