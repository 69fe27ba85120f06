//! Leases: reading, touching, releasing and sharing them.

pub mod admin;
pub mod cloud;
pub mod create;
pub mod reconcile;
pub mod registration;
mod stored;
pub mod sweep;

use crabbox_api::Time;
use crabbox_api::account::Identity as Who;
use crabbox_api::lease::{
    Heartbeat, Lease, Leases, OneLease, Release, Share, Shared, State, Telemetry, Unshare,
};
use crabbox_core::id;
use crabbox_core::labels::LONGEST_TTL;

use self::stored::grantees;
pub use self::stored::{Need, Stored};
use crate::app::App;
use crate::db::Sql;
use crate::http::{Call, Reply};
use crate::refusal::{Outcome, Refusal, check_text};

const MOST_SAMPLES: usize = 60;
const MOST_GRANTEES: usize = 200;
const MOST_PORTS: usize = 100;

fn lifetime(seconds: i64, default: u64) -> u64 {
    u64::try_from(seconds).ok().filter(|&seconds| seconds > 0).unwrap_or(default).min(LONGEST_TTL.as_secs())
}

fn slug_of(wanted: &str, lease_id: &str) -> Outcome<String> {
    let slug = if wanted.is_empty() { id::generated_slug(lease_id) } else { id::slug(wanted) };
    Some(slug)
        .filter(|slug| !slug.is_empty())
        .ok_or_else(|| Refusal::bad("invalid_slug", "a slug needs a letter or a digit"))
}

fn check_ports(ports: &[String]) -> Outcome<()> {
    let are_ports = ports.len() <= MOST_PORTS && ports.iter().all(|port| port.parse::<u16>().is_ok());
    are_ports
        .then_some(())
        .ok_or_else(|| Refusal::bad("invalid_request", format!("give at most {MOST_PORTS} port numbers")))
}

/// Keeps the latest ones.
pub fn add_sample(samples: &mut Vec<Telemetry>, sample: Telemetry) -> Outcome<Telemetry> {
    let captured_at = Time::try_from(sample.captured_at.clone()).unwrap_or_else(|_| Time::now()).to_string();
    check_text("source", sample.source.as_deref().unwrap_or_default(), 64)?;
    samples.push(Telemetry { captured_at, ..sample });
    samples.drain(..samples.len().saturating_sub(MOST_SAMPLES));
    Ok(samples[samples.len() - 1].clone())
}

pub fn get(call: &Call) -> Outcome<Reply> {
    let stored = call.app.db.read(|sql| Stored::find(sql, call.name(), call.who(), Need::Read))?;
    Reply::ok(&OneLease { lease: stored.lease })
}

/// What the caller may not see is left out before the limit counts.
pub fn list(call: &Call) -> Outcome<Reply> {
    let (who, limit) = (call.who(), call.limit(100));
    let wanted = ["owner", "provider", "org", "state"].map(|column| (column, call.query(column)));
    let mut found: Vec<Stored> = call.app.db.read(|sql| {
        if who.admin {
            return sql.newest("leases", "created_at", &wanted, limit);
        }
        let mut found = sql.newest(
            "leases",
            "created_at",
            &[&[("owner", &*who.owner), ("org", &who.org)], &wanted[..]].concat(),
            limit,
        )?;
        for grantee in grantees(&who.owner, &who.org) {
            let wanted =
                [&[("grantee", &*grantee), ("shares.state", call.query("state"))], &wanted[..3]].concat();
            found.extend(sql.newest(
                "shares JOIN leases ON id = lease_id",
                "shares.created_at",
                &wanted,
                limit,
            )?);
        }
        Ok(found)
    })?;
    found.sort_by(|a, b| (b.lease.created_at, &b.lease.id).cmp(&(a.lease.created_at, &a.lease.id)));
    found.dedup_by(|a, b| a.lease.id == b.lease.id);
    Reply::ok(&Leases { leases: found.into_iter().take(limit as usize).map(|stored| stored.lease).collect() })
}

fn find_expected(sql: &mut Sql, name: &str, who: &Who, provider: &str) -> Outcome<Stored> {
    let stored = Stored::find(sql, name, who, Need::Manage)?;
    let mismatch = || Refusal::conflict("provider_identity_mismatch", "the lease is on another provider");
    ["", &stored.lease.provider].contains(&provider).then_some(()).ok_or_else(mismatch).map(|()| stored)
}

/// One that is idle past its time but has not been ended yet is still saved.
pub fn touch(app: &App, name: &str, who: &Who, beat: Heartbeat) -> Outcome<Lease> {
    let touch = |stored: &mut Stored, _: &mut Sql| {
        let now = Time::now();
        if !stored.lease.state.is_live() {
            return Err(Refusal::conflict("lease_ended", "lease has already ended"));
        }
        if stored.end_of_life().is_some_and(|end| end <= now) {
            return Err(Refusal::conflict("lease_expired", "lease is past its TTL"));
        }
        let lease = &mut stored.lease;
        lease.idle_timeout_seconds =
            lifetime(beat.idle_timeout_seconds.unwrap_or(0), lease.idle_timeout_seconds);
        if let Some(sample) = beat.telemetry {
            lease.telemetry = Some(add_sample(lease.telemetry_history.get_or_insert_default(), sample)?);
        }
        stored.touch(now);
        Ok(())
    };
    Ok(app.db.write(|sql| find_expected(sql, name, who, &beat.expected_provider)?.changed(sql, touch))?.lease)
}

pub fn heartbeat(call: &Call) -> Outcome<Reply> {
    Reply::ok(&OneLease { lease: touch(&call.app, call.name(), call.who(), call.body()?)? })
}

/// A lease that has ended keeps its times. A machine that it has left is deleted now, if it `deletes`.
fn end(sql: &mut Sql, stored: Stored, deletes: bool) -> Outcome<Lease> {
    let end = |stored: &mut Stored, _: &mut Sql| {
        match stored.lease.state.is_live() {
            true => stored.end(State::Released, deletes, Time::now()),
            false if deletes => stored.doom(Time::now()),
            false => {}
        }
        Ok(())
    };
    Ok(stored.changed(sql, end)?.lease)
}

pub fn release(call: &Call) -> Outcome<Reply> {
    let Release { expected_provider, delete } = call.body()?;
    let lease = call.app.db.write(|sql| {
        let stored = find_expected(sql, call.name(), call.who(), &expected_provider)?;
        let deletes = delete.unwrap_or(!stored.lease.keep);
        end(sql, stored, deletes)
    })?;
    call.app.nudge();
    Reply::ok(&OneLease { lease })
}

fn shared(Stored { lease, .. }: Stored) -> Outcome<Reply> {
    Reply::ok(&Shared { lease_id: lease.id, share: lease.share.unwrap_or_default() })
}

pub fn get_share(call: &Call) -> Outcome<Reply> {
    shared(call.app.db.read(|sql| Stored::find(sql, call.name(), call.who(), Need::Read))?)
}

fn change_share(call: &Call, change: impl FnOnce(Share) -> Share) -> Outcome<Reply> {
    let change = |stored: &mut Stored, _: &mut Sql| {
        let share = change(stored.lease.share.take().unwrap_or_default());
        let share =
            Share { updated_at: Some(Time::now()), updated_by: Some(call.who().owner.clone()), ..share };
        stored.lease.share = Some(share).filter(|share| !share.users.is_empty() || share.org.is_some());
        Ok(())
    };
    shared(
        call.app
            .db
            .write(|sql| Stored::find(sql, call.name(), call.who(), Need::Manage)?.changed(sql, change))?,
    )
}

pub fn put_share(call: &Call) -> Outcome<Reply> {
    let Share { users, org, .. } = call.body()?;
    if users.len() > MOST_GRANTEES || users.keys().any(|user| user.trim().is_empty()) {
        return Err(Refusal::bad("invalid_share", format!("name at most {MOST_GRANTEES} users")));
    }
    users.keys().try_for_each(|user| check_text("a user", user, 320))?;
    let users = users.into_iter().map(|(user, role)| (user.trim().to_lowercase(), role)).collect();
    change_share(call, |_| Share { users, org, ..Share::default() })
}

pub fn delete_share(call: &Call) -> Outcome<Reply> {
    let Unshare { user, org } = call.body()?;
    change_share(call, |mut share| {
        share.users.retain(|name, _| if user.is_empty() { org } else { *name != user.trim().to_lowercase() });
        Share { org: share.org.filter(|_| !org && !user.is_empty()), ..share }
    })
}
