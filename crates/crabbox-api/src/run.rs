//! Runs, with their events and results.

use crate::Time;
use crate::lease::Telemetry;

wire! { Run {
    id: String, #[serde(rename = "leaseID")] lease_id: String, #[serde(rename = "leaseIDs")] lease_ids: Vec<String>,
    owner: String, org: String, lease_owners: Vec<Owner>,
    provider: String, target: String, class: String, server_type: String, command: Vec<String>,
    /// `running`, `succeeded` or `failed`.
    state: String, phase: String, log_bytes: u64, log_truncated: bool,
    started_at: Time, last_event_at: Time, event_count: i64;
    slug: String, windows_mode: String, label: String, blocked_stage: String, retry_likely: String,
    results: Results, telemetry: Samples, ended_at: Time,
    exit_code: i64, sync_ms: u64, command_ms: u64, duration_ms: u64,
}}

wire! { Owner { owner: String, org: String } }
wire! { Samples { samples: Vec<Telemetry>; start: Telemetry, end: Telemetry } }

wire! { Begin {
    #[serde(rename = "leaseID")] lease_id: String, provider: String, target: String, windows_mode: String,
    class: String, server_type: String, command: Vec<String>, label: String;
    /// Makes the request one that can be repeated.
    id: String,
    /// For a run that is reported late.
    started_at: Time,
}}

wire! { Event {
    #[serde(rename = "runID")] run_id: String, seq: i64, r#type: String;
    created_at: Time, phase: String, stream: String, message: String, data: String,
    #[serde(rename = "leaseID")] lease_id: String, slug: String, provider: String, target: String, windows_mode: String,
    class: String, server_type: String, exit_code: i64,
}}

wire! { Finish {
    sync_ms: u64, command_ms: u64, log: String, log_chunks: Vec<String>, log_truncated: bool;
    exit_code: i64, results: Results, telemetry: Samples, blocked_stage: String, retry_likely: String,
    /// For a run that is reported late.
    ended_at: Time,
}}

wire! { Results {
    format: String, files: Vec<String>, suites: u64, tests: u64, failures: u64, errors: u64, skipped: u64,
    time_seconds: f64, failed: Vec<FailedTest>;
    flaky: u64,
}}
wire! { FailedTest { suite: String, name: String, kind: String; classname: String, file: String, message: String, r#type: String } }

wire! { Sample { ; telemetry: Telemetry } }
wire! { OneRun { run: Run } }
wire! { Runs { runs: Vec<Run> } }
wire! { OneEvent { event: Event } }
wire! { Events { events: Vec<Event> } }
