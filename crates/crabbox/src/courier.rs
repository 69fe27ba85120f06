//! The courier: a background process that tells a coordinator of one lease and its runs, so that no command waits for that.

use std::collections::HashMap;
use std::thread;
use std::time::{Duration, Instant};

use bstr::ByteSlice;
use crabbox_api::lease::Telemetry;
use crabbox_api::run::{Begin, Event, Finish, OneEvent, OneRun, Samples};
use crabbox_api::{Client, Failure, Time};
use crabbox_core::{ErrorKind, Result};
use crabbox_evidence::log::Log;
use crabbox_evidence::{History, Record, State};
use crabbox_leases::{Errand, Leases};
use serde_json::json;

use crate::commands::evidence::events;
use crate::config;

const NAP: Duration = Duration::from_millis(250);
const LONGEST_PAUSE: Duration = Duration::from_secs(10);
/// How long it stays for the next run.
const LINGER: Duration = Duration::from_secs(30);
/// After this long with no progress and no run to follow, it leaves the rest to the next command's.
const PERSEVERANCE: Duration = Duration::from_secs(3600);
/// A coordinator takes no run's own time later than this.
const OLDEST: Duration = Duration::from_secs(7 * 86_400);
/// So much output goes as events while a run lasts. Its log has the rest.
const LIVE_OUTPUT: usize = 64 << 10;
const LONGEST_EVENT: usize = 16 << 10;

enum Progress {
    Done,
    Following,
    /// Its run is detached, and nobody is recording it.
    Waiting,
}

pub fn serve(lease_id: &str) -> Result<()> {
    crabbox_link::close_inherited_files();
    let folders = config::folders()?;
    let (leases, history) = (Leases::new(&folders), History::of(&folders.state));
    let (mut told, mut busy_at, mut pause, mut known) = (HashMap::new(), Instant::now(), NAP, None::<Client>);
    while let Some(errands) =
        leases.errands(lease_id, busy_at.elapsed() > LINGER || leases.get(lease_id)?.is_none())?
    {
        let mut has_failed = false;
        for mut errand in errands {
            // It is read again after a failure, since the user may have logged in meanwhile.
            let client = known.take().or_else(|| config::coordinator_for(&folders, &errand.checkout));
            let client =
                client.filter(|client| client.url == errand.url).map(|it| it.sent_by(errand.sender.as_ref()));
            let outcome = match &client {
                None => Err(ErrorKind::Unreachable.error("its coordinator is no longer set").into()),
                Some(client) if errand.is_for_claim() => {
                    leases.tell_of(lease_id, &errand, client, None).map(|()| Progress::Done)
                }
                Some(client) => tell_of_run(&mut errand, &history, client, &mut told).inspect(|progress| {
                    let is_due = matches!(progress, Progress::Done) && !errand.is_registered;
                    let sample = is_due.then(|| last_sample(&history, &errand.subject)).flatten();
                    _ = sample.map(|sample| leases.tell_of(lease_id, &errand, client, Some(sample)));
                }),
            };
            let may_pass = outcome.as_ref().is_err_and(|it| {
                let is_a_proxys = it.status != 0 && it.code.is_empty();
                it.may_pass() || is_a_proxys || it.status == 429 || it.error.kind == ErrorKind::Provider
            });
            if matches!(outcome, Ok(Progress::Done | Progress::Following)) {
                busy_at = Instant::now();
            }
            if errand.age() > OLDEST
                || !(may_pass || matches!(outcome, Ok(Progress::Following | Progress::Waiting)))
            {
                errand.finish();
            }
            if may_pass {
                has_failed = true;
                break;
            }
            known = client;
        }
        if busy_at.elapsed() > PERSEVERANCE {
            break;
        }
        pause = if has_failed || busy_at.elapsed() > LINGER { (pause * 2).min(LONGEST_PAUSE) } else { NAP };
        thread::sleep(pause);
    }
    Ok(())
}

fn last_sample(history: &History, run_id: &str) -> Option<Telemetry> {
    serde_json::from_value(history.find(run_id).ok()?.samples.pop()?).ok()
}

/// `told` has how many events the coordinator has of each run, and what they were made from.
/// It is asked again after a failure, so none is sent twice.
fn tell_of_run(
    errand: &mut Errand,
    history: &History,
    client: &Client,
    told: &mut HashMap<String, (usize, (Option<u64>, u64))>,
) -> Result<Progress, Failure> {
    let record = history.find(&errand.subject)?;
    let (log_file, is_running) = (history.log_file(&record.run_id), record.state() == State::Running);
    let basis = (record.command_at, log_file.metadata().map_or(0, |it| it.len().min(8 * LIVE_OUTPUT as u64)));
    let going_on = if record.detached { Progress::Waiting } else { Progress::Following };
    if is_running && told.get(&errand.subject).is_some_and(|(_, earlier)| *earlier == basis) {
        return Ok(going_on);
    }
    let mut count = match told.remove(&errand.subject) {
        Some((count, _)) => count,
        None if errand.remote_id.is_empty() => {
            let send = |begin| client.send("POST", "/runs", &begin);
            let OneRun { run } = send(begin(&record)).or_else(|failure| match &*failure.code {
                // The original takes only the ids that it makes.
                "invalid_lease_id" => send(Begin { lease_id: String::new(), ..begin(&record) }),
                _ => Err(failure),
            })?;
            errand.remote_id =
                Some(run.id).filter(|id| crabbox_core::id::is_run_id(id)).unwrap_or(record.run_id.clone());
            errand.save().map(|()| run.event_count as usize)?
        }
        None => client.get::<OneRun>(&format!("/runs/{}", errand.remote_id))?.run.event_count as usize,
    };
    let (path, log) = (format!("/runs/{}", errand.remote_id), Log::read(&log_file)?);
    for event in live_events(&record, &log).iter().skip(count) {
        client.send::<OneEvent>("POST", &format!("{path}/events"), event)?;
        count += 1;
    }
    match (record.exit_code, record.state()) {
        (Some(status), _) => client
            .send::<OneRun>("POST", &format!("{path}/finish"), &finish(&record, &log, status))
            .map(drop)?,
        (None, State::Running) => {
            told.insert(errand.subject.clone(), (count, basis));
            return Ok(going_on);
        }
        (None, _) => {
            let message =
                record.error.or(Some("whoever was following it has gone, so its end is not known".into()));
            client.send::<OneEvent>(
                "POST",
                &format!("{path}/events"),
                &Event { r#type: "run.failed".into(), message, ..Event::default() },
            )?;
        }
    }
    Ok(Progress::Done)
}

/// Those up to its end. The list only ever grows.
fn live_events(record: &Record, log: &Log) -> Vec<Event> {
    let (mut events, mut room) = (Vec::new(), LIVE_OUTPUT);
    for event in events::all(record, log)
        .into_iter()
        .take_while(|it| !matches!(&*it.r#type, "command.finished" | "run.failed"))
    {
        let mut rest = event.data.as_deref().unwrap_or_default();
        while !rest.is_empty() && room > 0 {
            let piece = rest.split_at(rest.floor_char_boundary(LONGEST_EVENT));
            events.push(Event { data: Some(piece.0.into()), ..event.clone() });
            (rest, room) = (piece.1, room.saturating_sub(piece.0.len()));
        }
        events.extend((event.data.is_none() && event.r#type != "output.truncated").then_some(event));
    }
    events
}

fn begin(record: &Record) -> Begin {
    let Record { run_id, lease_id, provider, class, server_type, command, label, started_at, .. } =
        record.clone();
    let (id, started_at, target) = (Some(run_id), Some(Time(started_at as i64)), "linux".into());
    Begin {
        id,
        started_at,
        lease_id,
        provider,
        target,
        class,
        server_type,
        command,
        label,
        ..Begin::default()
    }
}

fn finish(record: &Record, log: &Log, status: u8) -> Finish {
    let samples: Vec<_> = serde_json::from_value(json!(record.samples)).unwrap_or_default();
    Finish {
        exit_code: Some(status.into()),
        sync_ms: record.command_at.map_or(0, |at| at.saturating_sub(record.leased_at)),
        command_ms: record.command_ms.unwrap_or(0),
        log: log.bytes(None).to_str_lossy().into(),
        log_truncated: record.log_truncated,
        results: serde_json::from_value(json!(record.results)).unwrap_or_default(),
        telemetry: (!samples.is_empty()).then(|| Samples {
            start: samples.first().cloned(),
            end: samples.last().cloned(),
            samples,
        }),
        ended_at: record.ended_at.map(|at| Time(at as i64)),
        ..Finish::default()
    }
}
