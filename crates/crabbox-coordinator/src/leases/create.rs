//! Admitting a lease and making its machine. The intent is stored before the provider hears of it.

use std::time::Duration;

use crabbox_api::Time;
use crabbox_api::account::Identity as Who;
use crabbox_api::lease::{Attempt, Cancel, Canceled, CanceledCreate, Create, Lease, OneLease, State};
use crabbox_core::{ErrorKind, Result, id};
use crabbox_leases::steps;
use crabbox_providers::{ARCH, CLASS, HostKey, Identity, Machine, OS, TARGET, TYPE};
use serde_json::{Value, json};

use super::cloud::Cloud;
use super::stored::{Stored, Whereabouts};
use super::{check_ports, lifetime, slug_of};
use crate::app::{App, random};
use crate::cost::{dollars, to_cents};
use crate::db::Sql;
use crate::http::{Call, Reply};
use crate::refusal::{Outcome, Refusal, check_text, given, or};

const CANCELED: &str = "canceled create";
const CANCEL_LIFE: Duration = Duration::from_secs(7 * 86_400);
/// Each holds a thread while its provider answers.
const MOST_AT_ONCE: usize = 256;

fn check_lease_id(lease_id: &str) -> Outcome<()> {
    let refusal = || Refusal::bad("invalid_lease_id", "it is cbx_ and 12 lowercase hex digits");
    id::is_canonical_lease_id(lease_id).then_some(()).ok_or_else(refusal)
}

fn check_attempt_id(attempt: &str) -> Outcome<()> {
    let refusal = || Refusal::bad("invalid_create_attempt_id", "it is cat_ and 32 lowercase hex digits");
    attempt
        .strip_prefix("cat_")
        .is_some_and(|hex| id::is_lower_hex(hex, 32))
        .then_some(())
        .ok_or_else(refusal)
}

fn cancel_name(lease_id: &str, attempt: &str, who: &Who) -> String {
    format!("{lease_id} {attempt} {}", who.owner)
}

pub fn post(call: &Call) -> Outcome<Reply> {
    let mut request: Create = call.body()?;
    if !request.create_attempt_id.is_empty() {
        check_lease_id(&request.lease_id).and(check_attempt_id(&request.create_attempt_id))?;
    }
    request.lease_id = or(&request.lease_id, &id::lease_id(u64::from_le_bytes(random())));
    create(call, request, false)
}

pub fn put(call: &Call) -> Outcome<Reply> {
    let request: Create = call.body()?;
    if !request.create_attempt_id.is_empty() {
        return Err(Refusal::bad("create_attempt_not_allowed", "a fixed id needs no attempt"));
    }
    if ![call.name(), ""].contains(&&*request.lease_id) {
        return Err(Refusal::bad("lease_id_mismatch", "the body names another lease than the path"));
    }
    create(call, Create { lease_id: call.name().into(), ..request }, true)
}

/// The lease that a request asks for, before anything is stored or asked.
fn draft(request: &Create, who: &Who) -> Outcome<(Stored, Cloud, Vec<String>)> {
    check_lease_id(&request.lease_id)?;
    check_text("sshPublicKey", request.ssh_public_key.trim(), 16 << 10)?;
    if !request
        .ssh_public_key
        .trim()
        .split_once(' ')
        .is_some_and(|(kind, _)| ["ssh-", "ecdsa-", "sk-"].iter().any(|it| kind.starts_with(it)))
    {
        return Err(Refusal::bad("invalid_request", "sshPublicKey must be an OpenSSH public key"));
    }
    [&request.profile, &request.pond, &request.class, &request.server_type]
        .iter()
        .try_for_each(|it| check_text("a name", it, 200))?;
    check_ports(&request.exposed_ports)?;
    let capabilities = [
        ("desktop", request.desktop),
        ("browser", request.browser),
        ("code", request.code),
        ("tailscale", request.tailscale),
    ];
    if let Some((name, _)) = capabilities.iter().find(|(_, is_wanted)| *is_wanted) {
        return Err(Refusal::bad(
            "unsupported_capability",
            format!("this coordinator cannot give a lease {name}"),
        ));
    }
    let provider_key = format!("crabbox-{}", request.lease_id.replace('_', "-"));
    if !["", &provider_key].contains(&&*request.provider_key) {
        return Err(Refusal::bad("reserved_provider_key", "each lease has a key of its own"));
    }
    let (adapter, brokering) = super::cloud::adapter(&request.provider)?;
    let mut fields = request.fields.clone();
    fields.retain(|name, value| value != "" && brokering.fields.iter().any(|(known, _)| known == name));
    let is_flat = |value: &Value| !value.is_array() && !value.is_object();
    for (name, value) in &fields {
        if !value.as_array().map_or(is_flat(value), |items| items.iter().all(is_flat)) {
            return Err(Refusal::bad(
                "invalid_request",
                format!("{name} must be a value or a list of values"),
            ));
        }
        if !who.admin && (brokering.needs_admin)(name, &super::cloud::as_text(value)) {
            return Err(Refusal::new(403, "admin_required", format!("only an admin may give that {name}")));
        }
    }
    check_text("the provider's fields", &json!(fields).to_string(), 4096)?;
    let (class, explicit) = (
        or(&request.class, CLASS.default),
        if request.server_type_explicit { &request.server_type } else { "" },
    );
    let shape =
        [(&CLASS, &*class), (&TYPE, explicit), (&TARGET, &request.target), (&ARCH, &request.architecture)];
    let cloud = Cloud::open(adapter.name, &fields, &shape)?;
    let (types, now) = (steps::types(adapter, &cloud.settings, &*cloud.provider)?, Time::now());
    let lease = Lease {
        id: request.lease_id.clone(),
        slug: slug_of(&or(&request.slug, &request.requested_slug), &request.lease_id)?,
        provider: adapter.name.into(),
        target: adapter.admit(&cloud.settings)?.into(),
        os: Some(cloud.settings.text(&OS)?.unwrap_or("ubuntu:26.04").into()),
        owner: who.owner.clone(),
        provider_owner: Some(who.owner.clone()),
        org: who.org.clone(),
        profile: or(&request.profile, "default"),
        pond: given(&request.pond),
        desktop_env: "xfce".into(),
        class,
        server_type: types[0].clone(),
        requested_server_type: Some(types[0].clone()),
        provider_key,
        provider_key_cleanup_owned: Some(true),
        exposed_ports: Some(request.exposed_ports.clone()).filter(|ports| !ports.is_empty()),
        keep: request.keep,
        ttl_seconds: lifetime(request.ttl_seconds, 5400),
        idle_timeout_seconds: lifetime(request.idle_timeout_seconds, 1800),
        created_at: now,
        ..Lease::default()
    };
    let (origin, billing_period) = (request.create_attempt_id.clone(), brokering.billing_period);
    let mut stored = Stored { lease, fields, origin, billing_period, ..Stored::default() };
    stored.touch(now);
    Ok((stored, cloud, types))
}

impl Stored {
    fn set_price(&mut self, hourly: i64) {
        self.hourly = hourly;
        (self.lease.estimated_hourly_usd, self.lease.max_estimated_usd) =
            (dollars(hourly), to_cents(self.committed()));
    }

    /// Equal for requests that one machine would satisfy.
    fn digest(&self, request: &Create) -> String {
        let Lease {
            slug,
            provider,
            class,
            server_type,
            profile,
            keep,
            ttl_seconds,
            idle_timeout_seconds,
            ..
        } = &self.lease;
        let fields = std::collections::BTreeMap::from_iter(&self.fields);
        let wanted = json!([
            slug,
            provider,
            class,
            server_type,
            profile,
            keep,
            ttl_seconds,
            idle_timeout_seconds,
            fields,
            request.ssh_public_key.trim()
        ]);
        id::hex(ring::digest::digest(&ring::digest::SHA256, wanted.to_string().as_bytes()).as_ref())
    }

    /// Notes what has become of its create, which nobody is at work on any more.
    pub fn conclude(&mut self, made: &Result<Machine>, now: Time) {
        self.worker = None;
        match made {
            Ok(machine) => self.bind(machine),
            Err(error) if matches!(error.kind, ErrorKind::ResultUnknown | ErrorKind::HalfMade) => {}
            // What it may have left beside a machine is looked for once, also if the token was wrong and has been replaced.
            Err(_) => (self.machine, self.account) = (Whereabouts::Asked(now), String::new()),
        }
        match (self.lease.state, made) {
            (State::Provisioning, Ok(_)) => {
                self.lease.state = State::Active;
                self.touch(now);
            }
            (State::Provisioning, Err(error)) => {
                self.lease.failure_error = Some(format!("{:.2000}", error.cause));
                self.end(State::Failed, true, now);
            }
            (State::Active, _) => {}
            _ => self.doom(now),
        }
    }
}

/// The answer to a request whose lease is there already.
fn replay(known: Stored, wanted: &Stored, who: &Who, is_fixed: bool) -> Outcome<Reply> {
    let is_same = known.is_owned_by(who) && !wanted.origin.is_empty() && known.origin == wanted.origin;
    match known.lease.state {
        _ if !is_same
            && known.is_owned_by(who)
            && known.origin.starts_with("cat_")
            && wanted.origin.starts_with("cat_") =>
        {
            Err(Refusal::conflict(
                "create_attempt_conflict",
                "requested lease id is permanently bound to another create attempt",
            ))
        }
        _ if !is_same => {
            Err(Refusal::conflict("lease_id_conflict", "that lease id is taken by another request"))
        }
        State::Provisioning if is_fixed => Reply::with(202, &OneLease { lease: known.lease }),
        State::Provisioning | State::Active => Reply::ok(&OneLease { lease: known.lease }),
        state => {
            let why = known.lease.failure_error.map(|cause| format!(": {cause}")).unwrap_or_default();
            Err(Refusal::conflict(
                if is_fixed { "lease_id_conflict" } else { "lease_state_changed" },
                format!("the lease is {}{why}", state.name()),
            ))
        }
    }
}

fn create(call: &Call, request: Create, is_fixed: bool) -> Outcome<Reply> {
    let (app, who) = (&call.app, call.who());
    let (mut stored, cloud, types) = draft(&request, who)?;
    if is_fixed {
        stored.origin = stored.digest(&request);
    }
    let host_key = cloud.provider.takes_host_key().then(HostKey::generate).transpose()?.unwrap_or_default();
    stored.set_price(cloud.hourly(app, &stored, &types[0]));
    (stored.lease.ssh_host_key, stored.worker) = (given(&host_key.public), Some(app.replica.clone()));
    stored.machine = Whereabouts::Asked(Time::now() + app.config.settling);
    stored.account = cloud.provider.account()?.unwrap_or_default();
    let (lease_id, mut at_work) = (&request.lease_id, None);
    let known = app.db.write(|sql| {
        if !is_fixed && sql.note::<()>(CANCELED, &cancel_name(lease_id, &stored.origin, who))?.is_some() {
            return Err(Refusal::conflict("create_canceled", "that create has been canceled"));
        }
        if let Some(known) = Stored::get(sql, lease_id)? {
            return Ok(Some(known));
        }
        app.config.caps.admit(sql, None, &stored)?;
        let has_room = app.workload() < MOST_AT_ONCE && !*app.is_leaving.borrow();
        at_work = Some(has_room.then(|| app.begin_work(lease_id)).flatten().ok_or(Refusal::new(
            503,
            "busy",
            "try again shortly",
        ))?);
        stored.take_slug(sql, &stored.lease.slug.clone())?;
        stored.save(sql, None).map(|()| None)
    })?;
    if let Some(known) = known {
        return replay(known, &stored, who, is_fixed);
    }
    let made = steps::make(cloud.adapter, &*cloud.provider, &types, |server_type, refusals| {
        if !refusals.is_empty() {
            let hourly = cloud.hourly(app, &stored, server_type);
            let attempt = |(server_type, message): (&String, &String)| Attempt {
                server_type: server_type.clone(),
                category: "capacity".into(),
                message: message.clone(),
            };
            let attempts = types.iter().zip(refusals).map(attempt).collect();
            stored = app
                .db
                .write(|sql| fall_back(app, sql, lease_id, (server_type, hourly), attempts))
                .map_err(|refusal| match refusal.status {
                    429 => ErrorKind::NoCapacity.error(format!("{server_type}: {}", refusal.words())),
                    _ => refusal.into(),
                })?;
        }
        Ok(Identity {
            public_key: request.ssh_public_key.trim().into(),
            private_host_key: host_key.private.clone(),
            ..stored.identity(app)
        })
    });
    let conclude = |stored: &mut Stored, _: &mut Sql| {
        stored.conclude(&made, Time::now());
        Ok(())
    };
    let Stored { lease, .. } = app.db.write(|sql| Stored::edit(sql, lease_id, conclude))?;
    drop(at_work);
    let facts = json!({ "lease": lease.id, "owner": lease.owner, "type": lease.server_type, "machine": lease.cloud_id, "error": lease.failure_error });
    app.metrics.note("info", if made.is_ok() { "lease.created" } else { "lease.failed" }, facts);
    match (lease.state, made) {
        (State::Active, _) => Reply::with(201, &OneLease { lease }),
        (State::Failed, Err(error)) => Err(error.into()),
        _ => Err(Refusal::conflict("create_canceled", "the lease was ended while its machine was made")),
    }
}

/// Moves the lease and its reservation to another type, if its caps allow that.
fn fall_back(
    app: &App,
    sql: &mut Sql,
    lease_id: &str,
    (server_type, hourly): (&str, i64),
    attempts: Vec<Attempt>,
) -> Outcome<Stored> {
    Stored::edit(sql, lease_id, |stored, sql| {
        if stored.lease.state != State::Provisioning || stored.worker.as_ref() != Some(&app.replica) {
            return Err(Refusal::conflict("lease_state_changed", "the lease has ended"));
        }
        let before = stored.clone();
        (stored.lease.server_type, stored.lease.provisioning_attempts) = (server_type.into(), Some(attempts));
        stored.machine = Whereabouts::Asked(Time::now() + app.config.settling);
        stored.set_price(hourly);
        app.config.caps.admit(sql, Some(&before), stored)
    })
}

/// It may arrive before its create, which then makes nothing.
pub fn cancel(call: &Call) -> Outcome<Reply> {
    let (Cancel { create_attempt_id }, lease_id, who) = (call.body()?, call.name(), call.who());
    check_lease_id(lease_id).and(check_attempt_id(&create_attempt_id))?;
    let lease = call.app.db.write(|sql| {
        let name = cancel_name(lease_id, &create_attempt_id, who);
        sql.set_note([CANCELED, &name, &who.owner], Time::now() + CANCEL_LIFE, &())?;
        let own = Stored::get(sql, lease_id)?
            .filter(|it| it.origin == create_attempt_id && (who.admin || it.is_owned_by(who)));
        own.map(|stored| super::end(sql, stored, true)).transpose()
    })?;
    call.app.nudge();
    let canceled_create = CanceledCreate {
        version: 1,
        requested_lease_id: lease_id.into(),
        create_attempt_id,
        state: "canceled".into(),
    };
    Reply::ok(&Canceled { canceled_create, lease })
}
