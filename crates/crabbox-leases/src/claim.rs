//! A claim binds a lease to a checkout, and is all that is needed to find and release its machine.

use std::collections::BTreeMap;
use std::path::Path;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use crabbox_core::labels::{Labels, unix_seconds};
use crabbox_core::{Error, ErrorKind, Result, id, units};
use crabbox_providers::{Adapter, Endpoint, Identity, Machine, Request, broker};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

pub(crate) const PROVISIONING: &str = "provisioning";
pub(crate) const READY: &str = "ready";
pub(crate) const SUSPENDED: &str = "suspended";
pub(crate) const PREPARED: &str = "prepared";
/// Its release has been asked for. The claim stays until the machine is known to be gone.
pub(crate) const RELEASED: &str = "released";

pub(crate) fn is_default<T: Default + PartialEq>(value: &T) -> bool {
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

    #[serde(rename = "checkpointCapture", skip_serializing_if = "Option::is_none")]
    pub(crate) hold: Option<Hold>,

    #[serde(flatten)]
    pub(crate) route: Route,
    /// The account that has its machine, if the provider could tell.
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) account: String,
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
    /// The mutation that releases it has been sent, and is not sent again unasked.
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) awaits_user: bool,
    /// We have asked for a start, after which its host key may differ.
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) is_restarting: bool,
    /// Of the live settings that the endpoint was found with.
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) endpoint_basis: String,
    /// Set if this only describes a machine that has no claim, as it has just been read. A draft is not stored.
    #[serde(skip)]
    pub draft_of: Option<Box<Machine>>,
    /// What other versions and the provider's adapter have written.
    #[serde(flatten)]
    pub others: Map<String, Value>,
}

/// How a provider was reached when something was made there.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Route {
    #[serde(rename = "route", skip_serializing_if = "Option::is_none")]
    pub settings: Option<BTreeMap<String, Value>>,
    /// The checkout that their relative paths are from. One that reclaims the lease was never approved.
    #[serde(rename = "routeRoot", skip_serializing_if = "is_default")]
    pub root: String,
    #[serde(rename = "routeVariables", skip_serializing_if = "is_default")]
    pub variables: BTreeMap<String, String>,
    /// What the provider called its account or engine then.
    #[serde(rename = "routeScope", skip_serializing_if = "is_default")]
    pub scope: String,
    /// The coordinator that has made it.
    #[serde(rename = "coordinatorURL", skip_serializing_if = "is_default")]
    pub broker: String,
    /// Or the one that is only told of it.
    #[serde(rename = "coordinatorRegistrationURL", skip_serializing_if = "is_default")]
    pub registry: String,
    #[serde(rename = "coordinatorSender", skip_serializing_if = "Option::is_none")]
    pub sender: Option<crabbox_api::Sender>,
}

/// The checkpoint that has charge of a machine.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Hold {
    pub id: String,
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
    /// By the provider's name, the JSON text of the one create that may have been sent.
    #[serde(skip_serializing_if = "is_default")]
    pub attempt: BTreeMap<String, String>,
    #[serde(flatten)]
    pub others: Map<String, Value>,
}

impl Claim {
    pub(crate) fn begin(adapter: &Adapter, request: &Request, lease_id: &str, slug: &str) -> Result<Self> {
        let target = adapter.admit(request.settings)?;
        let (now, mut labels, root) =
            (SystemTime::now(), Labels::default(), request.checkout.to_string_lossy());
        let named = [("lease", lease_id), ("slug", slug), ("provider", adapter.name), ("target", target)];
        let fixed = [("crabbox", "true"), ("created_by", "crabbox"), ("state", READY)];
        named.into_iter().chain(fixed).for_each(|(name, value)| labels.set(name, value));
        labels.set("created_at", unix_seconds(now));
        if let Some(limit) = adapter.rules.longest_name {
            labels.set(&format!("{}_name", adapter.name), id::short_resource_name(lease_id, slug, limit));
        }
        let registry =
            request.caller.coordinator.as_ref().filter(|_| broker::only_registers(request.settings));
        let broker = adapter.broker(request.settings)?;
        let settings = Some(crate::route::snapshot(adapter, request.settings));
        Ok(Self {
            lease_id: lease_id.into(),
            slug: slug.into(),
            provider: adapter.name.into(),
            repo_root: root.clone().into(),
            claimed_at: units::timestamp(now),
            route: Route {
                settings,
                root: root.into(),
                variables: request.variables(adapter),
                scope: String::new(),
                sender: request
                    .caller
                    .coordinator
                    .as_ref()
                    .filter(|_| broker.is_some() || registry.is_some())
                    .map(|it| it.sender().clone()),
                broker: broker.map(|client| client.url).unwrap_or_default(),
                registry: registry.map(|client| client.url.clone()).unwrap_or_default(),
            },
            labels,
            ..Self::default()
        })
    }

    pub fn state(&self) -> &str {
        match self.labels.get("state") {
            _ if self.is_tombstone() => RELEASED,
            "" => READY,
            state => state,
        }
    }

    pub(crate) fn refuse_released(&self) -> Result<()> {
        let error = ErrorKind::NotFound.error(format!("lease {} has been released", self.lease_id));
        if self.state() == RELEASED { Err(error) } else { Ok(()) }
    }

    pub fn is_held(&self) -> bool {
        self.hold.is_some()
    }

    pub(crate) fn refuse_held(&self) -> Result<()> {
        let Some(Hold { id, .. }) = &self.hold else { return self.refuse_released() };
        let error = ErrorKind::Usage.error(format!("checkpoint {id} holds lease {}", self.lease_id));
        Err(error.hint(format!("`crabbox checkpoint inspect {id}` shows how far it is")))
    }

    pub(crate) fn unclaimed(&self) -> Error {
        let error = ErrorKind::NotFound.error(format!("the machine {} has no claim here", self.slug));
        if self.is_brokered() {
            return error.hint("only the machine that made it has its key, so use it from there");
        }
        error.hint(format!(
            "if it is yours, adopt it with `crabbox ssh --provider {} --id {} --reclaim`",
            self.provider, self.slug
        ))
    }

    /// Makes it this checkout's, and counts that as a use.
    pub(crate) fn pass_to(&mut self, checkout: &Path, reclaim: bool) -> Result<()> {
        self.refuse_released()?;
        if self.repo_root != checkout.to_string_lossy() && !self.repo_root.is_empty() {
            if !reclaim {
                let cause = format!("lease {} is claimed by the checkout {}", self.lease_id, self.repo_root);
                return Err(ErrorKind::Usage.error(cause).hint("pass --reclaim to take it over"));
            }
            self.detached_runs.clear();
        }
        if self.route.root.is_empty() {
            self.route.root.clone_from(&self.repo_root);
        }
        self.repo_root = checkout.to_string_lossy().into();
        self.touch(None);
        Ok(())
    }

    pub(crate) fn sends_once(&self) -> bool {
        self.adapter().is_ok_and(|adapter| adapter.rules.sends_once)
    }

    /// A fixed lease whose create cannot be repeated, so that only its claim ties it to one machine.
    pub(crate) fn is_fixed_once(&self) -> bool {
        self.fixed_create_intent.is_some() && self.sends_once()
    }

    pub(crate) fn is_unfinished_fixed(&self) -> bool {
        let is_prepared = self.fixed_create_intent.as_ref().is_some_and(|intent| intent.state == PREPARED);
        is_prepared && self.state() != RELEASED && self.sends_once()
    }

    /// Whatever has its name is then somebody else's.
    pub(crate) fn was_never_sent(&self) -> bool {
        let is_ordinary = self.has_route() && self.fixed_create_intent.is_none();
        is_ordinary && self.cloud_id.is_empty() && self.settled_by == 0 && self.sends_once()
    }

    /// What is left of a fixed lease.
    pub(crate) fn into_tombstone(self) -> Option<Self> {
        let Self { lease_id, provider, slug, claimed_at, last_used_at, fixed_create_intent, .. } = self;
        let intent = FixedIntent { state: RELEASED.into(), attempt: BTreeMap::new(), ..fixed_create_intent? };
        Some(Self {
            lease_id,
            provider,
            slug,
            claimed_at,
            last_used_at,
            fixed_create_intent: Some(intent),
            ..Self::default()
        })
    }

    /// A tombstone that still tells of a machine cannot be believed.
    pub(crate) fn is_malformed_tombstone(&self) -> bool {
        let tells_of_machine =
            !self.cloud_id.is_empty() || !self.labels.0.is_empty() || self.endpoint.is_some();
        let is_odd = |intent: &FixedIntent| {
            intent.version != 1
                || intent.fingerprint.is_empty()
                || intent.slug != self.slug
                || !intent.attempt.is_empty()
        };
        self.is_tombstone() && (tells_of_machine || self.fixed_create_intent.as_ref().is_some_and(is_odd))
    }

    pub fn is_due(&self) -> bool {
        self.due_at().is_some_and(|due| due <= SystemTime::now())
    }

    /// The folder that holds its workspaces. Empty for the runner's default.
    pub fn work_root(&self) -> &str {
        self.endpoint.as_ref().map_or(self.labels.get("work_root"), |endpoint| &endpoint.work_root)
    }

    pub fn is_ready(&self) -> bool {
        !matches!(self.state(), PROVISIONING | RELEASED)
    }

    pub fn is_tombstone(&self) -> bool {
        self.fixed_create_intent.as_ref().is_some_and(|intent| intent.state == RELEASED)
    }

    pub fn is_overdue(&self, now: SystemTime) -> bool {
        self.labels.expires_at().is_some_and(|expiry| expiry <= now)
    }

    /// When it is to be released, if no process is using it by then.
    pub(crate) fn due_at(&self) -> Option<SystemTime> {
        match self.release {
            _ if self.state() == RELEASED => Some(UNIX_EPOCH),
            _ if self.state() == SUSPENDED => None,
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
        let attempt = self.fixed_create_intent.as_ref().and_then(|intent| intent.attempt.get(&self.provider));
        Identity {
            lease_id: lease_id.clone(),
            slug: slug.clone(),
            cloud_id: cloud_id.clone(),
            labels: labels.clone(),
            public_key: String::new(),
            private_host_key: String::new(),
            attempt: attempt.map(|text| serde_json::from_str(text).unwrap_or_default()),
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

    pub(crate) fn become_ready(&mut self, endpoint: Endpoint) {
        self.endpoint = Some(endpoint);
        self.labels.set("state", READY);
        self.fixed_create_intent.iter_mut().for_each(|intent| intent.state = "acquired".into());
        self.touch(None);
    }

    /// After a release that only suspends its machine.
    pub(crate) fn keep_asleep(&mut self) {
        self.set_release(None);
        (self.awaits_user, self.release_error, self.detached_runs) = Default::default();
    }

    /// Fails if another process has bound it to another machine meanwhile.
    pub(crate) fn bind_once(&mut self, machine: &Machine) -> Result<()> {
        if !self.cloud_id.is_empty() && self.cloud_id != machine.cloud_id {
            return Err(
                ErrorKind::NotFound.error(format!("lease {} is bound to another machine", self.lease_id))
            );
        }
        self.bind(machine);
        Ok(())
    }

    /// From here on, this machine and no other is the lease's.
    pub(crate) fn bind(&mut self, machine: &Machine) {
        (self.cloud_id, self.settled_by) = (machine.cloud_id.clone(), 0);
        let labels = machine.labels.0.clone();
        if self.is_brokered() {
            self.slug = id::slug(machine.labels.get("slug"));
            self.labels.set("slug", &self.slug);
        }
        if self.sends_once() {
            self.labels.0.extend(labels);
            let scope = format!("{}:{}", self.provider, self.cloud_id);
            self.others.extend([
                ("cloudImmutableID".into(), self.cloud_id.clone().into()),
                ("providerScope".into(), scope.into()),
            ]);
        } else {
            self.endpoint = machine.endpoint.clone().or(self.endpoint.take());
            labels.into_iter().for_each(|(name, value)| _ = self.labels.0.entry(name).or_insert(value));
        }
        if !machine.server_type.is_empty() {
            self.labels.set("server_type", &machine.server_type);
        }
    }
}
