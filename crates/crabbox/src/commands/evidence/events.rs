//! `crabbox events`. They are worked out from the record and the log, and only ever grow at the end.

use bstr::ByteSlice;
use crabbox_api::run::{self, Event};
use crabbox_api::{Client, Time};
use crabbox_core::{Result, units};
use crabbox_evidence::Record;
use crabbox_evidence::log::{Log, Piece};

use super::source::Source;
use crate::args::evidence::Events;
use crate::ui::{Ui, print_json, print_lines};

/// `text` is the output, or else a message.
fn event(record: &Record, seq: usize, at: u64, [kind, phase, text]: [&str; 3]) -> Event {
    let stream = Some(kind.to_owned()).filter(|kind| matches!(&**kind, "stdout" | "stderr"));
    let about_lease = |text: &String| kind.starts_with("lease.").then(|| text.clone());
    Event {
        run_id: record.run_id.clone(),
        seq: seq as i64,
        r#type: kind.into(),
        phase: Some(phase.into()),
        message: (stream.is_none() && !text.is_empty()).then(|| text.into()),
        data: stream.as_ref().map(|_| text.into()),
        stream,
        lease_id: about_lease(&record.lease_id),
        slug: about_lease(&record.slug),
        provider: about_lease(&record.provider),
        exit_code: record
            .exit_code
            .filter(|_| matches!(kind, "command.finished" | "run.failed"))
            .map(Into::into),
        created_at: Some(Time(at as i64)),
        ..Event::default()
    }
}

pub fn all(record: &Record, log: &Log) -> Vec<Event> {
    let mut events = Vec::new();
    let mut add = |at: Option<u64>, kind: &str, phase: &str, text: &str| {
        events.extend(at.map(|at| event(record, events.len() + 1, at, [kind, phase, text])));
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

fn line(event: &Event) -> String {
    let [phase, stream] = [&event.phase, &event.stream].map(|it| it.as_deref().unwrap_or("-"));
    let (text, at) = (
        event.data.as_deref().or(event.message.as_deref()).unwrap_or_default(),
        event.created_at.unwrap_or_default(),
    );
    format!("{:04} {:18} phase={phase} stream={stream} at={at} {text}", event.seq, event.r#type)
        .trim_end()
        .into()
}

pub fn at_coordinator(client: &Client, run_id: &str, mut after: i64) -> Result<Vec<Event>> {
    let mut all = Vec::new();
    loop {
        let run::Events { events } = client.get(&format!("/runs/{run_id}/events?after={after}&limit=500"))?;
        let Some(last) = events.last().filter(|last| last.seq > after) else { return Ok(all) };
        after = last.seq;
        all.extend(events);
    }
}

pub fn list(source: &Source, arguments: &Events, ui: &Ui) -> Result<()> {
    let after = arguments.after.try_into().unwrap_or(i64::MAX);
    let events = match source.find(arguments.run.get())? {
        (record, None) => all(&record, &Log::read(&source.history.log_file(&record.run_id))?),
        (_, Some(client)) => at_coordinator(client, arguments.run.get(), after)?,
    };
    let is_wanted = |event: &Event| {
        event.seq > after
            && arguments.kind.as_ref().is_none_or(|kind| *kind == event.r#type)
            && (arguments.phase.is_none() || arguments.phase == event.phase)
    };
    let mut wanted = events.into_iter().filter(is_wanted);
    let page: Vec<_> = wanted.by_ref().take(arguments.limit.get()).collect();
    if arguments.json {
        return print_json(&page);
    }
    print_lines(page.iter().map(line))?;
    wanted.next().inspect(|next| ui.line(format!("there are more; see them with --after {}", next.seq - 1)));
    Ok(())
}
