//! What a replica does unasked: showing that it lives, reconciling, sweeping and forgetting.

use std::sync::Arc;
use std::thread;
use std::time::Duration;

use crabbox_api::Time;
use serde_json::json;

use crate::app::App;
use crate::db::Sql;
use crate::leases::{reconcile, sweep};
use crate::refusal::Outcome;
use crate::runs;
use crate::watch::log;

const PULSE: Duration = Duration::from_secs(2);
/// A replica that has not been seen for this long is dead. If none has, that was an outage.
const SILENCE: Duration = Duration::from_secs(10);
/// How late a replica may notice what another has made due.
const LONGEST_NAP: Duration = Duration::from_millis(500);
const FORGETTING: Duration = Duration::from_secs(600);

/// Who is serving.
pub struct Fleet {
    pub now: Time,
    pub replicas: Vec<String>,
    /// No lease expires for idleness before this.
    pub grace_until: Time,
}

impl Fleet {
    /// Also starts the grace if nobody has been serving, so that no pass can expire a lease before it.
    pub fn read(app: &App, sql: &mut Sql) -> Outcome<Self> {
        let now = Time::now();
        let seen = sql.rows(
            "SELECT id FROM replicas WHERE seen_at > $1",
            &[(now.0 - SILENCE.as_millis() as i64).into()],
        )?;
        if seen.is_empty() {
            sql.set_fact("grace until", (now + app.config.outage_grace).0)?;
        }
        let replicas = seen.iter().map(|row| row[0].text().into()).collect();
        Ok(Self { now, replicas, grace_until: Time(sql.fact("grace until")?.parse().unwrap_or(0)) })
    }
}

fn pulse(app: &App, sql: &mut Sql) -> Outcome<()> {
    let statement =
        "INSERT INTO replicas VALUES ($1, $2) ON CONFLICT (id) DO UPDATE SET seen_at = excluded.seen_at";
    Fleet::read(app, sql).and_then(|fleet| sql.run(statement, &[(&app.replica).into(), fleet.now.into()]))
}

pub fn start(app: &Arc<App>) -> Outcome<()> {
    app.db.write(|sql| {
        // The lock on an SQLite database shows that whoever served it before is dead.
        if !app.db.is_shared() {
            sql.run("DELETE FROM replicas", &[])?;
        }
        pulse(app, sql)?;
        // What was under way need not wait for its turn.
        sql.run("UPDATE leases SET due_at = 0 WHERE state = 'provisioning'", &[])
    })?;
    repeat(app, "pulse", |app| app.db.write(|sql| pulse(app, sql)).map(|()| thread::sleep(PULSE)));
    repeat(app, "reconcile", |app| {
        let next = if *app.is_leaving.borrow() { None } else { reconcile::pass(app)? };
        app.await_nudge(next.map_or(LONGEST_NAP, |next| next.since(Time::now()).min(LONGEST_NAP)));
        Ok(())
    });
    repeat(app, "forget", |app| forget(app).map(|()| thread::sleep(FORGETTING)));
    if !app.config.sweep_interval.is_zero() {
        repeat(app, "sweep", |app| {
            let swept = sweep::sweep(app, true)
                .inspect_err(|it| log("error", "sweep.failed", json!({ "error": it.words() })));
            thread::sleep(if swept.is_ok() {
                app.config.sweep_interval
            } else {
                app.config.sweep_interval.min(FORGETTING / 10)
            });
            Ok(())
        });
    }
    Ok(())
}

/// So that others take over its work at once.
pub fn leave(app: &App) {
    _ = app.db.write(|sql| sql.run("DELETE FROM replicas WHERE id = $1", &[(&app.replica).into()]));
}

fn repeat(app: &Arc<App>, name: &'static str, step: fn(&Arc<App>) -> Outcome<()>) {
    let app = app.clone();
    thread::spawn(move || {
        loop {
            if let Err(refusal) = step(&app) {
                log("error", &format!("{name}.failed"), json!({ "error": refusal.words() }));
                thread::sleep(Duration::from_secs(1));
            }
        }
    });
}

fn forget(app: &App) -> Outcome<()> {
    let now = Time::now();
    app.db.write(|sql| {
        sql.run("DELETE FROM notes WHERE expires_at < $1", &[now.into()])?;
        sql.run("DELETE FROM replicas WHERE seen_at < $1", &[(now.0 - FORGETTING.as_millis() as i64).into()])
    })?;
    let oldest = Time(now.0 - app.config.run_retention.as_millis() as i64);
    while app.db.write(|sql| runs::forget_some(sql, oldest))? {}
    Ok(())
}
