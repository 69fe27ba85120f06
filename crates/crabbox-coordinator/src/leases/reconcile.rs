//! The reconciler. It works from what is stored alone, so recovering from a crash is its everyday path.

use std::sync::Arc;
use std::thread;
use std::time::Duration;

use crabbox_api::Time;
use crabbox_api::lease::State;
use crabbox_core::{ErrorKind, Result};
use crabbox_leases::steps;
use serde_json::json;

use super::cloud::Cloud;
use super::stored::{Stored, WORKER_CHECK, Whereabouts};
use crate::app::{App, AtWork};
use crate::db::{Cell, Sql};
use crate::refusal::Outcome;
use crate::upkeep::Fleet;

const BATCH: i64 = 32;
/// Beside the creates that are under way.
const MOST_AT_ONCE: usize = 320;
const FIRST_RETRY: Duration = Duration::from_secs(1);
const LONGEST_RETRY: Duration = Duration::from_secs(300);

/// Deals with the leases that are due, and returns when the next is.
pub fn pass(app: &Arc<App>) -> Outcome<Option<Time>> {
    let next = app.db.read(|sql| sql.cell("SELECT MIN(due_at) FROM leases", &[]))?;
    let next = Some(Time(next.integer())).filter(|_| !matches!(next, Cell::Null));
    if next.is_none_or(|next| next > Time::now()) || app.workload() >= MOST_AT_ONCE {
        return Ok(next.filter(|next| *next > Time::now()));
    }
    let jobs = app.db.write(|sql| {
        let (fleet, statement) = (
            Fleet::read(app, sql)?,
            "SELECT doc, id FROM leases WHERE due_at <= $1 ORDER BY due_at LIMIT $2",
        );
        let mut jobs = Vec::new();
        for row in sql.rows(statement, &[fleet.now.into(), BATCH.into()])? {
            match serde_json::from_str(row[0].text()) {
                Ok(stored) => jobs.extend(decide(app, sql, &fleet, stored)?),
                // It must not hold up the others.
                Err(cause) => {
                    app.metrics.note(
                        "error",
                        "lease.unreadable",
                        json!({ "lease": row[1], "error": cause.to_string() }),
                    );
                    sql.run(
                        "UPDATE leases SET due_at = $1 WHERE id = $2",
                        &[(fleet.now + LONGEST_RETRY).into(), row[1].clone()],
                    )?;
                }
            }
        }
        Ok(jobs)
    })?;
    for (at_work, stored) in jobs {
        thread::spawn(move || work(&at_work, &stored));
    }
    Ok(next)
}

/// Does what needs no provider. Returns the lease if the rest has become this replica's work.
fn decide(
    app: &Arc<App>,
    sql: &mut Sql,
    fleet: &Fleet,
    mut stored: Stored,
) -> Outcome<Option<(AtWork, Stored)>> {
    let (now, id, before) = (fleet.now, stored.lease.id.clone(), stored.clone());
    let is_at_work = |worker: &String| {
        if *worker == app.replica { app.is_at_work(&id) } else { fleet.replicas.contains(worker) }
    };
    if stored.worker.take().as_ref().is_some_and(is_at_work) || app.is_at_work(&id) {
        return before
            .clone()
            .postpone(
                sql,
                now + if before.worker.is_some() { WORKER_CHECK } else { Duration::from_millis(20) },
            )
            .map(|()| None);
    }
    let forgotten_at = stored.lease.ended_at.unwrap_or(now) + app.config.lease_retention;
    let due_at = if stored.lease.state == State::Active {
        Some(stored.expires_at(fleet.grace_until))
    } else {
        stored.next_duty(now)
    };
    match due_at {
        None if forgotten_at <= now => {
            sql.run("DELETE FROM shares WHERE lease_id = $1", &[Cell::from(&id)])?;
            return sql.run("DELETE FROM leases WHERE id = $1", &[id.into()]).map(|()| None);
        }
        _ if due_at.is_none_or(|due_at| due_at > now) => {
            return stored.postpone(sql, due_at.unwrap_or(forgotten_at)).map(|()| None);
        }
        _ if stored.lease.state == State::Active => {
            stored.end(State::Expired, true, now);
            app.metrics.note("info", "lease.expired", json!({ "lease": id, "owner": stored.lease.owner }));
        }
        _ if stored.lease.state == State::Provisioning => {}
        _ => stored.doom(now),
    }
    let at_work = (stored.machine != Whereabouts::Nowhere).then(|| app.begin_work(&id)).flatten();
    stored.worker = at_work.as_ref().map(|_| app.replica.clone());
    // Its look is due now, so it needs a new time even if its worker stays the same.
    stored.due_at = now + WORKER_CHECK;
    stored.save(sql, Some(&before))?;
    Ok(at_work.map(|at_work| (at_work, stored)))
}

/// If its result cannot be stored, a later pass finds the lease with nobody at work, and does this again.
fn work(AtWork { app, lease_id }: &AtWork, stored: &Stored) {
    let edit = |change: &dyn Fn(&mut Stored)| {
        app.db.write(|sql| {
            Stored::edit(sql, lease_id, |stored, _| {
                change(stored);
                Ok(())
            })
        })
    };
    if stored.lease.state == State::Provisioning {
        let lost =
            || ErrorKind::ResultUnknown.error("the coordinator stopped while the machine was being made");
        let found = Cloud::of(stored)
            .map_err(Into::into)
            .and_then(|cloud| cloud.provider.find(&stored.identity(app)));
        let made = found.ok().flatten().ok_or_else(lost);
        app.metrics.note("warn", "lease.recovered", json!({ "lease": lease_id, "found": made.is_ok() }));
        _ = edit(&|stored| stored.conclude(&made, Time::now()));
        return;
    }
    let (is_gone, asked_at) = (delete(app, stored, edit), stored.machine);
    match &is_gone {
        Ok(true) => app.metrics.note(
            "info",
            "machine.deleted",
            json!({ "lease": lease_id, "machine": stored.lease.cloud_id }),
        ),
        Ok(false) => {}
        Err(error) => {
            app.metrics.note("error", "machine.undeleted", json!({ "lease": lease_id, "error": error.cause }))
        }
    }
    _ = edit(&|stored| {
        stored.worker = None;
        match &is_gone {
            // A machine may have been bound meanwhile.
            Ok(true) if stored.machine == asked_at => stored.note_gone(),
            Ok(true) => {}
            _ => {
                let (attempts, lease) = (stored.lease.cleanup_attempts.unwrap_or(0), &mut stored.lease);
                lease.cleanup_retry_at =
                    Some(Time::now() + (FIRST_RETRY * (1 << attempts.min(16))).min(LONGEST_RETRY));
                lease.cleanup_attempts = Some(attempts.saturating_add(1));
                lease.cleanup_error = is_gone.as_ref().err().map(|error| format!("{:.2000}", error.cause));
                stored.paid_until.take_if(|_| stored.machine == Whereabouts::Bound);
            }
        }
    });
}

/// Returns whether the machine is known to be gone. One that is found is only bound, for the next pass to delete.
fn delete(
    app: &App,
    stored: &Stored,
    edit: impl Fn(&dyn Fn(&mut Stored)) -> Outcome<Stored>,
) -> Result<bool> {
    let (cloud, lease) = (Cloud::of(stored)?, stored.identity(app));
    let confirm = || steps::confirm_account(&*cloud.provider, &stored.account);
    let Whereabouts::Asked(until) = stored.machine else {
        return steps::delete(&*cloud.provider, &lease, confirm).map(|()| true);
    };
    // Taken before the lookup, so that absence is from after the create.
    let is_settled = until <= Time::now();
    match cloud.provider.find(&lease)? {
        Some(machine) => Ok(edit(&|stored| stored.bind(&machine)).map(|_| true)?),
        None if is_settled => confirm().and_then(|()| cloud.provider.sweep(&lease)).map(|()| true),
        None => Ok(false),
    }
}
