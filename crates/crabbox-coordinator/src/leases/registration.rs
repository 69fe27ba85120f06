//! Leases that a CLI manages by itself, and only tells of. They count against nothing, and nothing is deleted for them.

use crabbox_api::Time;
use crabbox_api::lease::{Lease, OneLease, Registration, State};

use super::stored::Stored;
use super::{check_ports, lifetime, slug_of};
use crate::http::{Call, Reply};
use crate::refusal::{Outcome, Refusal, check_text, given, or};

const DAY: u64 = 86_400;

fn is_name(text: &str, lengths: std::ops::RangeInclusive<usize>) -> bool {
    let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"_.:-".contains(&byte);
    lengths.contains(&text.len())
        && text.starts_with(|it: char| it.is_ascii_alphanumeric())
        && text.bytes().all(is_plain)
}

fn check(lease_id: &str, request: &Registration) -> Outcome<()> {
    for (is_right, code, message) in [
        (is_name(lease_id, 3..=128), "invalid_lease_id", "use 3 to 128 letters, digits and _.:-"),
        (is_name(&request.provider, 1..=64), "invalid_provider", "name the provider"),
        (
            ["linux", "macos", "windows"].contains(&&*request.target),
            "invalid_target",
            "it is linux, macos or windows",
        ),
        (!request.host.trim().is_empty(), "host_required", "name the host"),
    ] {
        is_right.then_some(()).ok_or_else(|| Refusal::bad(code, message))?;
    }
    check_ports(&request.exposed_ports).and(check_ports(&request.ssh_fallback_ports))?;
    check_text("a registration", &serde_json::json!(request).to_string(), 16 << 10)
}

pub fn register(call: &Call) -> Outcome<Reply> {
    let (request, who, now): (Registration, _, _) = (call.body()?, call.who(), Time::now());
    check(call.name(), &request)?;
    let (slug, some) =
        (slug_of(&request.slug, call.name())?, |ports: Vec<String>| Some(ports).filter(|it| !it.is_empty()));
    let fresh = Lease {
        id: call.name().into(),
        lifecycle: Some("registered".into()),
        owner: who.owner.clone(),
        org: who.org.clone(),
        windows_mode: given(&request.windows_mode),
        pond: given(&request.pond),
        profile: or(&request.profile, "default"),
        class: or(&request.class, "registered"),
        server_type: or(&request.server_type, "registered"),
        server_name: or(&request.server_name, &slug),
        ssh_user: or(&request.ssh_user, "crabbox"),
        ssh_port: or(&request.ssh_port, "22"),
        work_root: or(&request.work_root, "/workspaces/crabbox"),
        ssh_fallback_ports: some(request.ssh_fallback_ports),
        exposed_ports: some(request.exposed_ports),
        ttl_seconds: lifetime(request.ttl_seconds, DAY),
        idle_timeout_seconds: lifetime(request.idle_timeout_seconds, DAY),
        provider: request.provider,
        target: request.target,
        host: request.host,
        desktop: request.desktop,
        desktop_env: request.desktop_env,
        browser: request.browser,
        code: request.code,
        cloud_id: request.cloud_id,
        server_id: request.server_id,
        state: State::Active,
        keep: true,
        created_at: now,
        registered_at: Some(now),
        ..Lease::default()
    };
    let (status, lease) = call.app.db.write(|sql| {
        let (known, mut stored) =
            (Stored::get(sql, call.name())?, Stored { lease: fresh, ..Stored::default() });
        if let Some(known) = &known {
            if known.is_managed() || !known.is_owned_by(who) {
                return Err(Refusal::conflict("lease_id_conflict", "that lease id is taken"));
            }
            if known.lease.provider != stored.lease.provider {
                return Err(Refusal::conflict("provider_conflict", "the lease is on another provider"));
            }
            (stored.lease.created_at, stored.due_at) = (known.lease.created_at, known.due_at);
            if known.lease.state.is_live() {
                let Lease { share, telemetry, telemetry_history, registered_at, .. } = known.lease.clone();
                stored.lease = Lease { share, telemetry, telemetry_history, registered_at, ..stored.lease };
            }
        }
        stored.touch(now);
        match known.as_ref().filter(|it| it.lease.state.is_live() && it.lease.slug.starts_with(&slug)) {
            Some(known) => stored.lease.slug.clone_from(&known.lease.slug),
            None => stored.take_slug(sql, &slug)?,
        }
        stored.save(sql, known.as_ref())?;
        Ok((if known.is_some() { 200 } else { 201 }, stored.lease))
    })?;
    Reply::with(status, &OneLease { lease })
}
