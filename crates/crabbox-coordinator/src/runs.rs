//! Runs: their events, log, results and telemetry.

use std::time::Duration;

use crabbox_api::Time;
use crabbox_api::account::Identity as Who;
use crabbox_api::run::{
    Begin, Event, Events, Finish, OneEvent, OneRun, Owner, Results, Run, Runs, Sample, Samples,
};
use crabbox_core::id;

use crate::app::{App, random};
use crate::db::{Cell, Sql};
use crate::http::{Call, Reply};
use crate::leases::{Need, Stored, add_sample};
use crate::refusal::{Outcome, Refusal, check_text, given, or};

const LONGEST_LOG: usize = 8 << 20;
const LONGEST_TEXT: usize = 16 << 10;
const LONGEST_COMMAND: usize = 256 << 10;
const LONGEST_RESULT_TEXT: usize = 4096;
const MOST_EVENTS: i64 = 100_000;
const MOST_LEASES: usize = 16;
/// How late a run may be reported with its own time.
const LATEST: Duration = Duration::from_secs(7 * 86_400);
const RUNNING: &str = "running";
/// The phase that an event implies.
const PHASES: [(&str, &str); 10] = [
    ("leasing.started", "leasing"),
    ("lease.created", "leased"),
    ("bootstrap.waiting", "bootstrap"),
    ("sync.started", "sync"),
    ("sync.finished", "synced"),
    ("command.started", "command"),
    ("stdout", "command"),
    ("stderr", "command"),
    ("lease.released", "released"),
    ("run.failed", "failed"),
];

fn cut(text: &mut String, most: usize) {
    text.truncate(text.floor_char_boundary(most));
}

/// Drops an empty text, and cuts a long one.
fn tidy(text: &mut Option<String>, most: usize) {
    text.take_if(|text| text.is_empty());
    text.iter_mut().for_each(|text| cut(text, most));
}

fn owns(run: &Run, who: &Who) -> bool {
    who.admin || (&run.owner, &run.org) == (&who.owner, &who.org)
}

fn may_read(run: &Run, who: &Who) -> bool {
    owns(run, who) || run.lease_owners.iter().any(|it| (&it.owner, &it.org) == (&who.owner, &who.org))
}

fn load(sql: &mut Sql, run_id: &str) -> Outcome<Option<Run>> {
    Ok(sql.docs("SELECT doc FROM runs WHERE id = $1", &[run_id.into()])?.pop())
}

fn find(sql: &mut Sql, run_id: &str, who: &Who) -> Outcome<Run> {
    load(sql, run_id)?.filter(|run| may_read(run, who)).ok_or_else(Refusal::not_found)
}

/// Names the last lease's owner in the column by which that one lists it.
fn lease_owner(run: &Run) -> String {
    run.lease_owners.last().map(|it| format!("{}\n{}", it.owner, it.org)).unwrap_or_default()
}

/// Changes a run of the caller's, and tells its subscribers.
fn edit<T>(call: &Call, change: impl FnOnce(&mut Run, &mut Sql) -> Outcome<T>) -> Outcome<(Run, T)> {
    let edited = call.app.db.write(|sql| {
        let mut run = find(sql, call.name(), call.who())?;
        if !owns(&run, call.who()) {
            return Err(Refusal::new(403, "forbidden", "only its owner writes to a run"));
        }
        let (before, result) = ((run.state.clone(), run.lease_id.clone()), change(&mut run, sql)?);
        match before == (run.state.clone(), run.lease_id.clone()) {
            true => {
                sql.run("UPDATE runs SET doc = $1 WHERE id = $2", &[Cell::json(&run), Cell::from(&run.id)])
            }
            false => sql.run(
                "UPDATE runs SET doc = $1, state = $2, lease_id = $3, lease_owner = $4 WHERE id = $5",
                &[
                    Cell::json(&run),
                    Cell::from(&run.state),
                    Cell::from(&run.lease_id),
                    lease_owner(&run).into(),
                    Cell::from(&run.id),
                ],
            ),
        }?;
        Ok((run, result))
    });
    edited.inspect(|(run, _)| _ = call.app.news.send(run.id.clone()))
}

/// A lease that the caller cannot see lends the run nothing, and its owner does not get to see the run.
fn attach(sql: &mut Sql, run: &mut Run, lease_id: &str, who: &Who) -> Outcome<()> {
    if lease_id.is_empty() || lease_id == run.lease_id {
        return Ok(());
    }
    check_text("leaseID", lease_id, 128)?;
    if run.lease_ids.len() >= MOST_LEASES {
        return Err(Refusal::bad("invalid_lease_id", format!("a run has at most {MOST_LEASES} leases")));
    }
    match Stored::find(sql, lease_id, who, Need::Read) {
        Ok(Stored { lease, .. }) if lease.id == lease_id => {
            run.lease_owners.push(Owner { owner: lease.owner, org: lease.org });
            (run.slug, run.provider) = (Some(lease.slug), or(&run.provider, &lease.provider));
            (run.class, run.server_type) =
                (or(&run.class, &lease.class), or(&run.server_type, &lease.server_type));
        }
        Err(refusal) if refusal.status >= 500 => return Err(refusal),
        _ => {}
    }
    run.lease_ids.push(lease_id.into());
    run.lease_id = lease_id.into();
    Ok(())
}

fn append(sql: &mut Sql, run: &mut Run, event: Event) -> Outcome<Event> {
    (run.event_count, run.last_event_at) = (run.event_count + 1, Time::now());
    let event =
        Event { run_id: run.id.clone(), seq: run.event_count, created_at: Some(run.last_event_at), ..event };
    sql.run(
        "INSERT INTO events VALUES ($1, $2, $3)",
        &[Cell::from(&run.id), event.seq.into(), Cell::json(&event)],
    )
    .map(|()| event)
}

fn end(run: &mut Run, has_passed: bool, at: Option<Time>) {
    let ended_at = at.map_or(Time::now(), |at| at.max(run.started_at).min(Time::now()));
    run.state = if has_passed { "succeeded" } else { "failed" }.into();
    (run.phase, run.ended_at) = (run.state.clone(), Some(ended_at));
    run.duration_ms = Some(ended_at.since(run.started_at).as_millis() as u64);
}

pub fn begin(call: &Call) -> Outcome<Reply> {
    let (begin, who, now): (Begin, _, _) = (call.body()?, call.who(), Time::now());
    [&begin.provider, &begin.target, &begin.windows_mode, &begin.class, &begin.server_type]
        .iter()
        .try_for_each(|it| check_text("a name", it, 200))?;
    if begin.command.iter().map(|word| word.len() + 3).sum::<usize>() > LONGEST_COMMAND
        || !begin.id.as_deref().is_none_or(id::is_run_id)
    {
        return Err(Refusal::bad("invalid_request", "the command is over 256 KiB, or the id is no run's"));
    }
    let mut run = Run {
        id: begin.id.unwrap_or_else(|| id::run_id(u64::from_le_bytes(random()))),
        owner: who.owner.clone(),
        org: who.org.clone(),
        provider: begin.provider,
        target: or(&begin.target, "linux"),
        windows_mode: given(&begin.windows_mode),
        class: begin.class,
        server_type: begin.server_type,
        command: begin.command,
        label: given(&format!("{:.120}", begin.label.trim())),
        state: RUNNING.into(),
        phase: "starting".into(),
        started_at: begin.started_at.filter(|at| *at <= now && now.since(*at) < LATEST).unwrap_or(now),
        ..Run::default()
    };
    let (status, run) = call.app.db.write(|sql| {
        if let Some(known) = load(sql, &run.id)? {
            return if owns(&known, who) {
                Ok((200, known))
            } else {
                Err(Refusal::conflict("run_id_conflict", "that run id is taken"))
            };
        }
        attach(sql, &mut run, &begin.lease_id, who)?;
        append(
            sql,
            &mut run,
            Event { r#type: "run.started".into(), phase: Some("starting".into()), ..Event::default() },
        )?;
        let texts =
            [&run.id, &run.owner, &run.org, &run.lease_id, &lease_owner(&run), &run.state].map(Cell::from);
        let row = Vec::from_iter(texts.into_iter().chain([run.started_at.into(), Cell::json(&run)]));
        sql.run("INSERT INTO runs VALUES ($1, $2, $3, $4, $5, $6, $7, $8)", &row).map(|()| (201, run))
    })?;
    Reply::with(status, &OneRun { run })
}

pub fn add_event(call: &Call) -> Outcome<Reply> {
    let mut event: Event = call.body()?;
    check_text("type", &event.r#type, 128)?;
    event.r#type = or(&event.r#type, "event");
    [&mut event.data, &mut event.message].into_iter().for_each(|text| tidy(text, LONGEST_TEXT));
    let Event { phase, stream, lease_id, slug, provider, target, windows_mode, class, server_type, .. } =
        &mut event;
    [phase, stream, lease_id, slug, provider, target, windows_mode, class, server_type]
        .into_iter()
        .for_each(|it| tidy(it, 128));
    let (_, event) = edit(call, |run, sql| {
        if run.event_count >= MOST_EVENTS {
            return Err(Refusal::new(
                413,
                "too_many_events",
                format!("a run has at most {MOST_EVENTS} events"),
            ));
        }
        attach(sql, run, event.lease_id.as_deref().unwrap_or_default(), call.who())?;
        let told = [&event.provider, &event.target, &event.class, &event.server_type];
        for (own, told) in
            [&mut run.provider, &mut run.target, &mut run.class, &mut run.server_type].into_iter().zip(told)
        {
            told.iter().for_each(|told| own.clone_from(told));
        }
        (run.slug, run.windows_mode) =
            (event.slug.clone().or(run.slug.take()), event.windows_mode.clone().or(run.windows_mode.take()));
        let implied =
            PHASES.iter().find(|(kind, _)| *kind == event.r#type).map(|(_, phase)| phase.to_string());
        let is_later = run.state == RUNNING || event.r#type == "lease.released";
        event.phase.clone().or(implied).filter(|_| is_later).into_iter().for_each(|phase| run.phase = phase);
        (event.r#type == "run.failed" && run.state == RUNNING).then(|| end(run, false, None));
        append(sql, run, event)
    })?;
    Reply::with(201, &OneEvent { event })
}

pub fn add_telemetry(call: &Call) -> Outcome<Reply> {
    let refusal = || Refusal::bad("invalid_telemetry", "give a sample as `telemetry`");
    let sample = call.body::<Sample>().ok().and_then(|it| it.telemetry).ok_or_else(refusal)?;
    let (run, ()) = edit(call, |run, _| {
        let telemetry = run.telemetry.get_or_insert_default();
        add_sample(&mut telemetry.samples, sample).map(|sample| _ = telemetry.start.get_or_insert(sample))
    })?;
    Reply::ok(&OneRun { run })
}

fn bounded(mut results: Results) -> Results {
    results.files.truncate(50);
    results.failed.truncate(100);
    for test in &mut results.failed {
        [&mut test.suite, &mut test.name, &mut test.kind]
            .into_iter()
            .for_each(|text| cut(text, LONGEST_RESULT_TEXT));
        [&mut test.classname, &mut test.file, &mut test.message, &mut test.r#type]
            .into_iter()
            .for_each(|it| tidy(it, LONGEST_RESULT_TEXT));
    }
    results.files.iter_mut().chain([&mut results.format]).for_each(|text| cut(text, LONGEST_RESULT_TEXT));
    results
}

/// Adds what a finish tells to what has been told before.
fn merge(telemetry: &mut Option<Samples>, told: Samples) -> Outcome<()> {
    let (known, last) = (telemetry.get_or_insert_default(), |it| add_sample(&mut Vec::new(), it));
    (known.start, known.end) =
        (known.start.take().or(told.start.map(last).transpose()?), told.end.map(last).transpose()?);
    for sample in told.samples.into_iter().rev().take(60).rev() {
        if !known.samples.iter().any(|it| it.captured_at == sample.captured_at) {
            add_sample(&mut known.samples, sample)?;
        }
    }
    Ok(())
}

/// The first finish stands.
pub fn finish(call: &Call) -> Outcome<Reply> {
    let mut finish: Finish = call.body()?;
    let exit_code = finish.exit_code.ok_or_else(|| Refusal::bad("invalid_request", "exitCode is missing"))?;
    let whole = if finish.log_chunks.is_empty() { finish.log } else { finish.log_chunks.concat() };
    let log = &whole[whole.ceil_char_boundary(whole.len().saturating_sub(LONGEST_LOG))..];
    [&mut finish.blocked_stage, &mut finish.retry_likely].into_iter().for_each(|text| tidy(text, 128));
    let stored_log = [call.name().into(), Cell::json(&log)];
    let (run, ()) = edit(call, |run, sql| {
        if run.exit_code.is_some() {
            return Ok(());
        }
        finish.telemetry.map(|told| merge(&mut run.telemetry, told)).transpose()?;
        end(run, exit_code == 0 && run.state == RUNNING, finish.ended_at);
        (run.exit_code, run.sync_ms, run.command_ms) =
            (Some(exit_code), Some(finish.sync_ms), Some(finish.command_ms));
        (run.log_bytes, run.log_truncated) =
            (log.len() as u64, finish.log_truncated || log.len() < whole.len());
        (run.results, run.blocked_stage, run.retry_likely) =
            (finish.results.map(bounded), finish.blocked_stage, finish.retry_likely);
        sql.run("INSERT INTO logs VALUES ($1, $2)", &stored_log)?;
        let (r#type, phase) = ("command.finished".into(), Some(run.phase.clone()));
        append(sql, run, Event { r#type, phase, exit_code: run.exit_code, ..Event::default() }).map(drop)
    })?;
    Reply::ok(&OneRun { run })
}

pub fn get(call: &Call) -> Outcome<Reply> {
    Reply::ok(&OneRun { run: call.app.db.read(|sql| find(sql, call.name(), call.who()))? })
}

pub fn list(call: &Call) -> Outcome<Reply> {
    let (who, limit) = (call.who(), call.limit(50));
    let wanted = [("lease_id", "leaseID"), ("owner", "owner"), ("org", "org"), ("state", "state")]
        .map(|(column, name)| (column, call.query(name)));
    let as_lease_owner = format!("{}\n{}", who.owner, who.org);
    let ways: &[&[_]] = if who.admin {
        &[&[]]
    } else {
        &[&[("owner", &*who.owner), ("org", &who.org)], &[("lease_owner", &as_lease_owner)]]
    };
    let found = call.app.db.read(|sql| {
        ways.iter()
            .map(|way| {
                sql.newest::<Run>("runs", "started_at", &[&wanted[..1], way, &wanted[1..]].concat(), limit)
            })
            .collect::<Outcome<Vec<_>>>()
    })?;
    let mut runs = Vec::from_iter(found.into_iter().flatten());
    runs.sort_by(|a, b| (b.started_at, &b.id).cmp(&(a.started_at, &a.id)));
    runs.dedup_by(|a, b| a.id == b.id);
    runs.truncate(limit as usize);
    Reply::ok(&Runs { runs })
}

pub fn events_after(app: &App, run_id: &str, who: &Who, after: i64, limit: i64) -> Outcome<Vec<Event>> {
    app.db.read(|sql| {
        find(sql, run_id, who)?;
        sql.docs(
            "SELECT doc FROM events WHERE run_id = $1 AND seq > $2 ORDER BY seq LIMIT $3",
            &[run_id.into(), after.into(), limit.into()],
        )
    })
}

pub fn events(call: &Call) -> Outcome<Reply> {
    let after = call.query("after").parse().unwrap_or(0);
    Reply::ok(&Events { events: events_after(&call.app, call.name(), call.who(), after, call.limit(500))? })
}

pub fn log(call: &Call) -> Outcome<Reply> {
    let read = |sql: &mut Sql| {
        find(sql, call.name(), call.who())
            .and_then(|run| sql.docs("SELECT doc FROM logs WHERE run_id = $1", &[run.id.into()]))
    };
    Ok(Reply::text(200, call.app.db.read(read)?.pop().unwrap_or_default()))
}

/// Returns whether there were any. They are few at a time, so that other changes get their turn.
pub fn forget_some(sql: &mut Sql, oldest: Time) -> Outcome<bool> {
    let ids =
        sql.rows("SELECT id FROM runs WHERE started_at < $1 ORDER BY started_at LIMIT 20", &[oldest.into()])?;
    for (table, column) in [("events", "run_id"), ("logs", "run_id"), ("runs", "id")] {
        ids.iter().try_for_each(|id| sql.run(&format!("DELETE FROM {table} WHERE {column} = $1"), id))?;
    }
    Ok(!ids.is_empty())
}
