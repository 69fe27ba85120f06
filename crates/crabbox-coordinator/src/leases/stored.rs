//! A lease as it is stored, and the rules of its life. Only `save` and the lookups touch the database.

use std::time::Duration;

use crabbox_api::Time;
use crabbox_api::account::Identity as Who;
use crabbox_api::lease::{Lease, Role, State};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::cost;
use crate::db::{Cell, Sql};
use crate::refusal::{Outcome, Refusal};

/// How often a lease that a replica is at work on is looked at, in case that has died.
pub const WORKER_CHECK: Duration = Duration::from_secs(3);

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Stored {
    pub lease: Lease,
    /// Its create attempt's id, or for a fixed id the digest of its request.
    pub origin: String,
    /// The request's fields that its adapter is opened with.
    pub fields: Map<String, Value>,
    /// In millionths of a dollar.
    pub hourly: i64,
    /// It is paid for in whole periods of this many seconds.
    pub billing_period: i64,
    /// From when it costs nothing. A delete is taken to work until it has failed, and a create until it is known to have.
    pub paid_until: Option<Time>,
    pub machine: Whereabouts,
    /// The account that was asked for it. Absence from another proves nothing.
    pub account: String,
    /// The replica that is making or deleting its machine.
    pub worker: Option<String>,
    /// When the reconciler looks at it next. That may be early, but is never late.
    pub due_at: Time,
}

#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Whereabouts {
    /// None was asked for, or it is known to be gone.
    #[default]
    Nowhere,
    /// One has been asked for, and may appear until then.
    Asked(Time),
    /// It has the lease's cloud id.
    Bound,
}

/// What the caller needs to be to a lease.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub enum Need {
    Read,
    Manage,
}

pub fn seconds(count: u64) -> Duration {
    Duration::from_secs(count)
}

/// Under these, a lease is shared with the caller. Those with no org do not have one in common.
pub fn grantees(owner: &str, org: &str) -> [String; 2] {
    [
        format!("user {}", owner.to_lowercase()),
        if org == "unknown" { "nobody".into() } else { format!("org {org}") },
    ]
}

impl Stored {
    pub fn is_managed(&self) -> bool {
        self.lease.lifecycle.is_none()
    }

    pub fn is_owned_by(&self, who: &Who) -> bool {
        (&self.lease.owner, &self.lease.org) == (&who.owner, &who.org)
    }

    fn allows(&self, who: &Who) -> Option<Need> {
        let share = self.lease.share.as_ref();
        let own = share.and_then(|share| share.users.get(&who.owner.to_lowercase()).copied());
        let by_org =
            share.and_then(|share| share.org).filter(|_| who.org == self.lease.org && who.org != "unknown");
        let role = own.max(by_org).map(|role| if role == Role::Manage { Need::Manage } else { Need::Read });
        if who.admin || self.is_owned_by(who) { Some(Need::Manage) } else { role }
    }

    /// No heartbeat moves this. A registered lease has none.
    pub fn end_of_life(&self) -> Option<Time> {
        self.is_managed().then(|| self.lease.created_at + seconds(self.lease.ttl_seconds))
    }

    pub fn touch(&mut self, now: Time) {
        let idle = now + seconds(self.lease.idle_timeout_seconds.min(self.lease.ttl_seconds));
        (self.lease.last_touched_at, self.lease.expires_at) =
            (now, self.end_of_life().map_or(idle, |end| end.min(idle)));
    }

    /// After an outage, heartbeats have until the end of the grace to come back.
    pub fn expires_at(&self, grace_until: Time) -> Time {
        let idle = self.lease.expires_at.max(grace_until);
        self.end_of_life().map_or(idle, |end| end.min(idle))
    }

    /// Ends a lease that is live. A machine that it does not delete runs, and costs, until its TTL.
    pub fn end(&mut self, state: State, deletes: bool, now: Time) {
        (self.lease.state, self.lease.ended_at) = (state, Some(now));
        self.lease.released_at = (state == State::Released).then_some(now);
        match deletes || self.machine != Whereabouts::Bound {
            true => self.doom(now),
            false => self.lease.release_deletes_server = Some(false),
        }
    }

    /// Has its machine deleted, if there may be one.
    pub fn doom(&mut self, now: Time) {
        let is_in_doubt = match self.machine {
            Whereabouts::Asked(until) => until > now,
            _ => self.lease.cleanup_error.is_some(),
        };
        self.paid_until = self.paid_until.or(Some(now).filter(|_| !is_in_doubt));
        if self.machine != Whereabouts::Nowhere {
            self.lease.cleanup_started_at.get_or_insert(now);
            (self.lease.release_deletes_server, self.lease.cleanup_retry_at) = (Some(true), None);
        }
    }

    pub fn note_gone(&mut self) {
        self.paid_until.get_or_insert_with(Time::now);
        let lease = &mut self.lease;
        (lease.cleanup_started_at, lease.cleanup_error, lease.cleanup_retry_at, lease.cleanup_attempts) =
            Default::default();
        (lease.release_deletes_server, self.machine) = (None, Whereabouts::Nowhere);
    }

    /// When something is next to be done, other than dropping the record.
    pub fn next_duty(&self, now: Time) -> Option<Time> {
        match (&self.worker, self.lease.state, self.machine) {
            (Some(_), ..) => Some(now + WORKER_CHECK),
            (_, State::Active, _) => Some(self.lease.expires_at),
            (_, State::Provisioning, _) => Some(now),
            (.., Whereabouts::Nowhere) => None,
            _ if self.lease.release_deletes_server == Some(false) => self.end_of_life(),
            _ => Some(self.lease.cleanup_retry_at.unwrap_or(now)),
        }
    }

    /// Writes it, with all that follows from what it was `before`.
    pub fn save(&mut self, sql: &mut Sql, before: Option<&Self>) -> Outcome<()> {
        let now = Time::now();
        self.lease.updated_at = now;
        // An early look is harmless, so a heartbeat need not touch the index of due times.
        let due_at = self.next_duty(now).unwrap_or(now + seconds(86_400));
        let is_same_state = before
            .is_some_and(|before| (before.lease.state, &before.worker) == (self.lease.state, &self.worker));
        self.due_at = if is_same_state { self.due_at.min(due_at) } else { due_at };
        let (lease, id) = (&self.lease, Cell::from(&self.lease.id));
        let live_slug = if lease.state.is_live() { Cell::from(&lease.slug) } else { Cell::Null };
        match before {
            Some(before)
                if is_same_state && (before.due_at, &before.lease.slug) == (self.due_at, &lease.slug) =>
            {
                sql.run("UPDATE leases SET doc = $1 WHERE id = $2", &[Cell::json(self), id.clone()])
            }
            Some(_) => sql.run(
                "UPDATE leases SET state = $1, live_slug = $2, due_at = $3, doc = $4 WHERE id = $5",
                &[lease.state.name().into(), live_slug, self.due_at.into(), Cell::json(self), id.clone()],
            ),
            None => {
                let texts = [&lease.id, &lease.owner, &lease.org, &lease.provider, lease.state.name()]
                    .map(Cell::from);
                let row = texts.into_iter().chain([
                    live_slug,
                    lease.created_at.into(),
                    self.due_at.into(),
                    Cell::json(self),
                ]);
                sql.run(
                    "INSERT INTO leases VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9)",
                    &Vec::from_iter(row),
                )
            }
        }?;
        let shared = |lease: &Lease| lease.share.clone().map(|share| (share, lease.state));
        if before.and_then(|before| shared(&before.lease)) != shared(lease) {
            sql.run("DELETE FROM shares WHERE lease_id = $1", std::slice::from_ref(&id))?;
            let users = lease
                .share
                .iter()
                .flat_map(|share| share.users.keys())
                .map(|user| grantees(user, "")[0].clone());
            let org = lease.share.as_ref().and_then(|share| share.org).map(|_| format!("org {}", lease.org));
            for grantee in users.chain(org) {
                sql.run(
                    "INSERT INTO shares VALUES ($1, $2, $3, $4)",
                    &[id.clone(), grantee.into(), lease.state.name().into(), lease.created_at.into()],
                )?;
            }
        }
        cost::account(sql, before, self)
    }

    /// Only has the reconciler leave it until then.
    pub fn postpone(&mut self, sql: &mut Sql, until: Time) -> Outcome<()> {
        self.due_at = until;
        sql.run(
            "UPDATE leases SET due_at = $1, doc = $2 WHERE id = $3",
            &[until.into(), Cell::json(self), Cell::from(&self.lease.id)],
        )
    }

    pub fn get(sql: &mut Sql, id: &str) -> Outcome<Option<Self>> {
        Ok(sql.docs("SELECT doc FROM leases WHERE id = $1", &[id.into()])?.pop())
    }

    /// Changes one that must be there, and returns it.
    pub fn edit(
        sql: &mut Sql,
        id: &str,
        change: impl FnOnce(&mut Self, &mut Sql) -> Outcome<()>,
    ) -> Outcome<Self> {
        Self::get(sql, id)?.ok_or_else(Refusal::not_found)?.changed(sql, change)
    }

    pub fn changed(
        self,
        sql: &mut Sql,
        change: impl FnOnce(&mut Self, &mut Sql) -> Outcome<()>,
    ) -> Outcome<Self> {
        let mut after = self.clone();
        change(&mut after, sql)?;
        after.save(sql, Some(&self)).map(|()| after)
    }

    /// By its id, or by its slug while it is live. Of several with one slug, the caller's own is meant.
    pub fn find(sql: &mut Sql, name: &str, who: &Who, need: Need) -> Outcome<Self> {
        let (slug, mut found) = (crabbox_core::id::slug(name), Vec::from_iter(Self::get(sql, name)?));
        for owner in [&*who.owner, ""] {
            found.retain(|it| it.allows(who).is_some());
            if found.is_empty() && !slug.is_empty() {
                found = sql.newest("leases", "owner", &[("live_slug", &slug), ("owner", owner)], 500)?;
            }
        }
        found.retain(|it| it.allows(who).is_some());
        match (found.pop(), found.is_empty()) {
            (None, _) => Err(Refusal::not_found()),
            (Some(_), false) => {
                Err(Refusal::conflict("ambiguous_slug", "several leases have that slug, so give the id"))
            }
            (Some(stored), _) if stored.allows(who) < Some(need) => {
                Err(Refusal::new(403, "forbidden", "lease manage access required"))
            }
            (Some(stored), _) => Ok(stored),
        }
    }

    /// Gives it the slug, with a suffix if a live lease of its owner has that.
    pub fn take_slug(&mut self, sql: &mut Sql, wanted: &str) -> Outcome<()> {
        let statement = "SELECT id FROM leases WHERE live_slug = $1 AND owner = $2 AND id <> $3";
        let lease = &mut self.lease;
        lease.slug = wanted.into();
        while !sql.rows(statement, &[&lease.slug, &lease.owner, &lease.id].map(Cell::from))?.is_empty() {
            lease.slug = format!(
                "{}-{}",
                wanted[..wanted.len().min(36)].trim_end_matches('-'),
                crate::app::random_hex::<2>()
            );
        }
        Ok(())
    }
}
