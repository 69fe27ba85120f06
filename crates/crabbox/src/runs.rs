//! Whose the recorded runs are, and their records as JSON.

use std::env;

use crabbox_core::id;
use crabbox_evidence::{Filter, History, Record, State, timestamp};
use crabbox_leases::Leases;
use crabbox_providers::Folders;
use serde_json::{Value, json};

pub struct Identity {
    pub owner: String,
    pub org: String,
}

impl Identity {
    /// Empty where no variable says, so that a run need not ask Git.
    pub fn given() -> Self {
        let [owner, org] = ["CRABBOX_OWNER", "CRABBOX_ORG"].map(|name| env::var(name).unwrap_or_default());
        Self { owner: owner.trim().into(), org: org.trim().into() }
    }

    /// Stands for whatever a record leaves empty.
    pub fn usual() -> Self {
        Self { owner: crabbox_api::git_email().unwrap_or("unknown".into()), org: "unknown".into() }
    }
}

/// Once a lease's machine is gone, nobody can collect its detached runs any more.
pub fn give_up_detached(folders: &Folders, lease_id: &str) {
    let (history, claim) = (History::of(&folders.state), Leases::new(folders).get(lease_id));
    if !id::is_canonical_lease_id(lease_id) || !claim.is_ok_and(|it| it.is_none_or(|it| it.is_tombstone())) {
        return;
    }
    let filter = Filter { lease: Some(lease_id), state: Some(State::Running), ..Filter::default() };
    let running = history.search(&filter, usize::MAX).unwrap_or_default();
    for mut journal in running.iter().filter_map(|record| history.resume(&record.run_id)) {
        journal.record.ending = Some("runner-gone".into());
        journal.record.error = Some("its lease was released before its result was collected".into());
        journal.end();
    }
}

pub fn or<'a>(text: &'a str, otherwise: &'a str) -> &'a str {
    if text.is_empty() { otherwise } else { text }
}

pub fn without_nulls(mut object: Value) -> Value {
    object.as_object_mut().into_iter().for_each(|fields| fields.retain(|_, value| !value.is_null()));
    object
}

pub fn phase(record: &Record) -> &'static str {
    match record.state() {
        State::Running if record.command_at.is_some() => "command",
        State::Running => "sync",
        _ if record.exit_code.is_none() => "lost",
        _ if record.released_at.is_some() => "released",
        state => state.name(),
    }
}

pub fn duration_ms(record: &Record) -> Option<u64> {
    Some(record.ended_at?.saturating_sub(record.started_at))
}

pub fn json(record: &Record, usual: &Identity) -> Value {
    let samples = &record.samples;
    let telemetry =
        samples.first().map(|it| json!({ "start": it, "end": samples.last(), "samples": samples }));
    let last_event = record.released_at.or(record.ended_at).or(record.command_at).unwrap_or(record.leased_at);
    without_nulls(json!({
        "id": record.run_id, "leaseID": record.lease_id, "slug": record.slug,
        "owner": or(&record.owner, &usual.owner), "org": or(&record.org, &usual.org),
        "provider": record.provider, "class": record.class, "serverType": record.server_type,
        "command": record.command, "label": Some(&record.label).filter(|label| !label.is_empty()),
        "state": record.state().name(), "phase": phase(record), "exitCode": record.exit_code,
        "syncMs": record.command_at.map(|at| at.saturating_sub(record.leased_at)),
        "commandMs": record.command_ms, "durationMs": duration_ms(record),
        "logBytes": record.log_bytes, "logTruncated": record.log_truncated,
        "results": record.results, "telemetry": telemetry,
        "startedAt": timestamp(record.started_at), "lastEventAt": timestamp(last_event),
        "endedAt": record.ended_at.map(timestamp),
        "repoPath": record.repo_root, "treeDigest": record.tree_digest, "ending": record.ending, "error": record.error,
    }))
}
