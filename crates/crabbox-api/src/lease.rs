//! Leases.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::Time;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, schemars::JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum State {
    #[default]
    Provisioning,
    Active,
    Released,
    Expired,
    Failed,
}

impl State {
    pub fn name(self) -> &'static str {
        ["provisioning", "active", "released", "expired", "failed"][self as usize]
    }

    pub fn is_live(self) -> bool {
        matches!(self, Self::Provisioning | Self::Active)
    }
}

/// In the order of their rights.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, schemars::JsonSchema,
)]
#[serde(rename_all = "lowercase")]
pub enum Role {
    Use,
    Manage,
}

wire! { Lease {
    id: String, slug: String, provider: String, target: String, owner: String, org: String, profile: String,
    desktop: bool, desktop_env: String, browser: bool, code: bool,
    class: String, server_type: String, #[serde(rename = "cloudID")] cloud_id: String,
    #[serde(rename = "serverID")] server_id: u64, server_name: String, provider_key: String,
    host: String, ssh_user: String, ssh_port: String, work_root: String,
    state: State, keep: bool, ttl_seconds: u64, idle_timeout_seconds: u64,
    #[serde(rename = "estimatedHourlyUSD")] estimated_hourly_usd: f64,
    #[serde(rename = "maxEstimatedUSD")] max_estimated_usd: f64,
    created_at: Time, updated_at: Time, last_touched_at: Time, expires_at: Time;
    /// `registered` for one whose machine the coordinator does not manage.
    lifecycle: String, registered_at: Time, provider_owner: String, provider_key_cleanup_owned: bool,
    os: String, windows_mode: String, pond: String, share: Share, requested_server_type: String, region: String,
    ssh_fallback_ports: Vec<String>, ssh_host_key: String, exposed_ports: Vec<String>,
    released_at: Time, ended_at: Time, failure_error: String, provisioning_attempts: Vec<Attempt>,
    /// Set while its machine has yet to be deleted.
    cleanup_started_at: Time, cleanup_error: String, cleanup_retry_at: Time, cleanup_attempts: u32,
    release_deletes_server: bool, telemetry: Telemetry, telemetry_history: Vec<Telemetry>,
}}

wire! { Attempt { server_type: String, category: String, message: String } }

wire! { Telemetry {
    captured_at: String;
    source: String, load1: f64, load5: f64, load15: f64, cpu_count: u64, uptime_seconds: serde_json::Number,
    memory_used_bytes: u64, memory_total_bytes: u64, memory_percent: f64,
    disk_used_bytes: u64, disk_total_bytes: u64, disk_percent: f64,
}}

wire! { Share { users: BTreeMap<String, Role>; org: Role, updated_at: Time, updated_by: String } }
wire! { Unshare { user: String, org: bool } }
wire! { Shared { #[serde(rename = "leaseID")] lease_id: String, share: Share } }

wire! { Create {
    #[serde(rename = "leaseID")] lease_id: String,
    #[serde(rename = "createAttemptID", skip_serializing_if = "String::is_empty")] create_attempt_id: String,
    slug: String, requested_slug: String, ssh_public_key: String,
    provider: String, target: String, architecture: String, profile: String, pond: String, provider_key: String,
    class: String, server_type: String, server_type_explicit: bool,
    ttl_seconds: i64, idle_timeout_seconds: i64, keep: bool, exposed_ports: Vec<String>,
    desktop: bool, browser: bool, code: bool, tailscale: bool,
    /// Those of its provider, such as `location`, `image`, `os`, `sshUser`, `sshPort` and `workRoot`.
    #[serde(flatten)] fields: Map<String, Value>,
}}

wire! { Cancel { #[serde(rename = "createAttemptID")] create_attempt_id: String } }
wire! { CanceledCreate {
    version: u32, #[serde(rename = "requestedLeaseID")] requested_lease_id: String,
    #[serde(rename = "createAttemptID")] create_attempt_id: String, state: String,
}}
wire! { Canceled { canceled_create: CanceledCreate; lease: Lease } }

wire! { Heartbeat {
    #[serde(skip_serializing_if = "String::is_empty")] expected_provider: String;
    idle_timeout_seconds: i64, telemetry: Telemetry,
}}
wire! { Release { #[serde(skip_serializing_if = "String::is_empty")] expected_provider: String; delete: bool } }

wire! { Registration {
    provider: String, target: String, host: String, slug: String, windows_mode: String,
    desktop: bool, desktop_env: String, browser: bool, code: bool,
    #[serde(rename = "cloudID")] cloud_id: String, #[serde(rename = "serverID")] server_id: u64,
    server_name: String, server_type: String, ssh_user: String, ssh_port: String, ssh_fallback_ports: Vec<String>,
    work_root: String, profile: String, class: String, pond: String, exposed_ports: Vec<String>,
    ttl_seconds: i64, idle_timeout_seconds: i64,
}}

wire! { OneLease { lease: Lease } }
wire! { Leases { leases: Vec<Lease> } }

wire! { PoolMachine {
    id: Value, provider: String, #[serde(rename = "cloudID")] cloud_id: String, name: String, status: String,
    server_type: String, host: String, labels: BTreeMap<String, String>,
}}
wire! { Pool { machines: Vec<PoolMachine> } }
wire! { Readiness { provider: String, configured: bool, missing: Vec<String>, message: String } }
