//! `crabbox history` and `crabbox logs`.

use std::time::Duration;

use bstr::ByteSlice;
use crabbox_core::{Result, units};
use crabbox_evidence::log::{Log, Piece, last_lines};
use crabbox_evidence::{Filter, History, Record, timestamp};
use serde_json::json;

use crate::args::evidence::Search;
use crate::runs::{self, Identity};
use crate::ui::{Ui, or_dash, print, print_json, print_lines};

/// The values that a record may hold for this name.
fn spellings<'a>(name: &'a Option<String>, usual: Option<&String>) -> Vec<&'a str> {
    name.as_deref().into_iter().chain((name.is_some() && name.as_ref() == usual).then_some("")).collect()
}

pub fn list(history: &History, search: &Search, ui: &Ui) -> Result<()> {
    let usual = (search.json || search.owner.is_some() || search.org.is_some()).then(Identity::usual);
    let filter = Filter {
        lease: search.lease.as_deref(),
        owners: spellings(&search.owner, usual.as_ref().map(|usual| &usual.owner)),
        orgs: spellings(&search.org, usual.as_ref().map(|usual| &usual.org)),
        state: search.state,
    };
    let records = history.search(&filter, search.limit.get())?;
    if let Some(usual) = usual.filter(|_| search.json) {
        return print_json(&records.iter().map(|record| runs::json(record, &usual)).collect::<Vec<_>>());
    }
    if records.is_empty() && ui.is_terminal {
        ui.line("no such run is recorded");
    }
    print_lines(records.iter().map(line))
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

pub fn logs(history: &History, run_id: &str, tail: usize, as_json: bool, ui: &Ui) -> Result<()> {
    let (record, log) = (history.find(run_id)?, Log::read(&history.log_file(run_id))?);
    let bytes = log.bytes(None);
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
    if record.exit_code.is_none() {
        ui.line(format!("the run's end is not recorded yet; `crabbox attach {run_id}` follows it"));
    } else if !record.has_whole_log && record.command_at.is_some() {
        ui.warn("the output is not recorded to its end");
    }
    Ok(())
}
