//! `crabbox events`. They are worked out from the record and the log, and only ever grow at the end.

use bstr::ByteSlice;
use crabbox_core::{Result, units};
use crabbox_evidence::log::{Log, Piece};
use crabbox_evidence::{History, Record, timestamp};
use serde_json::json;

use crate::args::evidence::Events;
use crate::runs::without_nulls;
use crate::ui::{Ui, print_json, print_lines};

struct Event {
    at: u64,
    kind: &'static str,
    phase: &'static str,
    /// The output, or else a message.
    text: String,
}

fn all(record: &Record, log: &Log) -> Vec<Event> {
    let mut events = Vec::new();
    let mut add = |at: Option<u64>, kind, phase, text: &str| {
        events.extend(at.map(|at| Event { at, kind, phase, text: text.into() }));
    };
    add(Some(record.started_at), "run.started", "starting", "");
    add(Some(record.leased_at), "lease.created", "leased", "");
    add(Some(record.leased_at), "sync.started", "sync", "");
    add(record.command_at, "sync.finished", "synced", "");
    add(record.command_at, "command.started", "command", &record.command_line());
    let mut unfinished = [Vec::new(), Vec::new()];
    for (millis, piece) in log.pieces() {
        let at = record.command_at.map(|start| start + millis);
        match piece {
            Piece::Gap(size) => add(at, "output.truncated", "command", &units::bytes(size)),
            Piece::Output(stream, bytes) => {
                // A character that two pieces share goes with the second.
                let mut bytes = [&unfinished[stream as usize], bytes].concat();
                let last = ByteSlice::utf8_chunks(&bytes[..]).last().filter(|chunk| chunk.incomplete());
                let whole = bytes.len() - last.map_or(0, |chunk| chunk.invalid().len());
                unfinished[stream as usize] = bytes.split_off(whole);
                add(
                    at.filter(|_| whole > 0),
                    ["stdout", "stderr"][stream as usize],
                    "command",
                    &bytes.to_str_lossy(),
                );
            }
        }
    }
    let has_exited = record.command_at.is_some() && record.exit_code.is_some();
    let kind = if has_exited { "command.finished" } else { "run.failed" };
    add(record.ended_at, kind, record.state().name(), record.error.as_deref().unwrap_or_default());
    add(record.released_at, "lease.released", "released", "");
    events
}

impl Event {
    fn stream(&self) -> Option<&str> {
        Some(self.kind).filter(|kind| matches!(*kind, "stdout" | "stderr"))
    }

    fn json(&self, number: usize, record: &Record) -> serde_json::Value {
        let about_lease = |text| Some(text).filter(|_| self.kind.starts_with("lease."));
        without_nulls(json!({
            "runID": record.run_id, "seq": number, "type": self.kind, "phase": self.phase, "stream": self.stream(),
            "message": Some(&self.text).filter(|text| self.stream().is_none() && !text.is_empty()),
            "data": self.stream().map(|_| &self.text),
            "leaseID": about_lease(&record.lease_id), "slug": about_lease(&record.slug),
            "provider": about_lease(&record.provider),
            "exitCode": record.exit_code.filter(|_| matches!(self.kind, "command.finished" | "run.failed")),
            "createdAt": timestamp(self.at),
        }))
    }

    fn line(&self, number: usize) -> String {
        let (Self { kind, phase, text, .. }, stream) = (self, self.stream().unwrap_or("-"));
        let line =
            format!("{number:04} {kind:18} phase={phase} stream={stream} at={} {text}", timestamp(self.at));
        line.trim_end().into()
    }
}

pub fn list(history: &History, arguments: &Events, ui: &Ui) -> Result<()> {
    let record = history.find(arguments.run.get())?;
    let events = all(&record, &Log::read(&history.log_file(&record.run_id))?);
    let is_wanted = |(_, event): &(usize, Event)| {
        arguments.kind.as_ref().is_none_or(|kind| kind == event.kind)
            && arguments.phase.as_ref().is_none_or(|phase| phase == event.phase)
    };
    let mut wanted = (1..).zip(events).skip(arguments.after).filter(is_wanted);
    let page: Vec<_> = wanted.by_ref().take(arguments.limit.get()).collect();
    if arguments.json {
        return print_json(
            &page.iter().map(|(number, event)| event.json(*number, &record)).collect::<Vec<_>>(),
        );
    }
    print_lines(page.iter().map(|(number, event)| event.line(*number)))?;
    wanted.next().inspect(|(next, _)| ui.line(format!("there are more; see them with --after {}", next - 1)));
    Ok(())
}
