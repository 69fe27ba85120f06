//! A claim binds a lease to a checkout, and is all that is needed to find and release its machine.

use std::collections::BTreeMap;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use crabbox_core::labels::Labels;
use crabbox_core::units;
use crabbox_providers::{Endpoint, Identity, Machine};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

pub(crate) const PROVISIONING: &str = "provisioning";
pub(crate) const READY: &str = "ready";
/// Its release has been asked for. The claim stays until the machine is known to be gone.
pub(crate) const RELEASED: &str = "released";

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Claim {
    #[serde(rename = "leaseID")]
    pub lease_id: String,
    pub slug: String,
    pub provider: String,
    pub repo_root: String,
    pub claimed_at: String,
    pub last_used_at: String,
    #[serde(rename = "cloudID", skip_serializing_if = "is_default")]
    pub cloud_id: String,
    #[serde(skip_serializing_if = "is_default")]
    pub idle_timeout_seconds: u64,
    pub labels: Labels,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) fixed_create_intent: Option<FixedIntent>,

    /// The provider's settings when the lease was made.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) route: Option<BTreeMap<String, Value>>,
    /// The checkout that their relative paths are from. One that reclaims the lease was never approved.
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) route_root: String,
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) route_variables: BTreeMap<String, String>,
    /// What the provider called its account or engine then.
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) route_scope: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub endpoint: Option<Endpoint>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub release: Option<Release>,
    /// The runs that hold it with no process here, until their results are collected.
    #[serde(skip_serializing_if = "is_default")]
    pub detached_runs: Vec<String>,
    /// Until when, in Unix seconds, a create that gave no answer may still bring a machine.
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) settled_by: u64,
    #[serde(skip_serializing_if = "is_default")]
    pub release_error: String,
    /// What other versions and the provider's adapter have written.
    #[serde(flatten)]
    pub others: Map<String, Value>,
}

/// When a lease is released without being asked.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Release {
    AfterUse,
    WhenIdle,
}

/// Outlives the lease as its tombstone, so that its id never makes a second machine.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct FixedIntent {
    pub version: u32,
    pub fingerprint: String,
    pub slug: String,
    pub created_at: String,
    pub state: String,
    #[serde(flatten)]
    pub others: Map<String, Value>,
}

impl Claim {
    pub fn state(&self) -> &str {
        Some(self.labels.get("state")).filter(|state| !state.is_empty()).unwrap_or(READY)
    }

    pub fn is_ready(&self) -> bool {
        !matches!(self.state(), PROVISIONING | RELEASED)
    }

    pub(crate) fn is_tombstone(&self) -> bool {
        self.fixed_create_intent.as_ref().is_some_and(|intent| intent.state == RELEASED)
    }

    pub fn is_overdue(&self, now: SystemTime) -> bool {
        self.labels.expires_at().is_some_and(|expiry| expiry <= now)
    }

    /// When it is to be released, if no process is using it by then.
    pub(crate) fn due_at(&self) -> Option<SystemTime> {
        match self.release {
            _ if self.state() == RELEASED => Some(UNIX_EPOCH),
            None => None,
            Some(_) if !self.detached_runs.is_empty() => self.labels.end_of_life(),
            Some(Release::AfterUse) => Some(UNIX_EPOCH),
            Some(Release::WhenIdle) => self.labels.expires_at(),
        }
    }

    pub fn stop_command(&self) -> String {
        format!("crabbox stop {}", self.lease_id)
    }

    pub fn identity(&self) -> Identity {
        let Self { lease_id, slug, cloud_id, labels, .. } = self;
        Identity {
            lease_id: lease_id.clone(),
            slug: slug.clone(),
            cloud_id: cloud_id.clone(),
            labels: labels.clone(),
            public_key: String::new(),
        }
    }

    pub fn set_release(&mut self, release: Option<Release>) {
        self.release = release;
        self.labels.set("keep", release.is_none());
    }

    pub(crate) fn touch(&mut self, idle_timeout: Option<Duration>) {
        let now = SystemTime::now();
        idle_timeout.inspect(|timeout| self.labels.set_idle_timeout(*timeout));
        self.labels.touch(now);
        self.last_used_at = units::timestamp(now);
        self.idle_timeout_seconds =
            self.labels.idle_timeout().map_or(self.idle_timeout_seconds, |it| it.as_secs());
    }

    /// From here on, this machine and no other is the lease's.
    pub(crate) fn bind(&mut self, machine: Machine) {
        (self.cloud_id, self.settled_by) = (machine.cloud_id, 0);
        self.endpoint = machine.endpoint.or(self.endpoint.take());
        machine.labels.0.into_iter().for_each(|(name, value)| _ = self.labels.0.entry(name).or_insert(value));
        if !machine.server_type.is_empty() {
            self.labels.set("server_type", machine.server_type);
        }
    }
}
