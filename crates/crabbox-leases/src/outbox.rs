//! What a coordinator has yet to be told. A command only leaves a file here, and a lease's courier does the telling.
//!
//! Like a warden, a courier holds the lock on a file, and the next command replaces one that has died.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use crabbox_api::lease::{Heartbeat, OneLease, Registration, Release, Telemetry};
use crabbox_api::{Client, Sender};
use crabbox_core::{ErrorKind, Result};
use crabbox_link::Address;
use crabbox_providers::broker::lease_path;
use serde::{Deserialize, Serialize};

use crate::claim::{Claim, RELEASED};
use crate::store::{Leases, Lock, write_file};

/// The first argument of `crabbox` as a courier. The others are as a warden's.
pub const COURIER_ARGUMENT: &str = "background-courier";
const FOLDER: &str = "outbox";
/// The subject that stands for the claim as it is by then. Any other is a run's id.
const CLAIM: &str = "claim";
/// The same while it is being told, so that a change meanwhile is told too.
const TAKEN: &str = "taken";
const COURIER: &str = "courier";

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Errand {
    pub url: String,
    /// Its config has the credentials.
    pub checkout: PathBuf,
    pub sender: Option<Sender>,
    pub is_registered: bool,
    /// What the coordinator calls the run, once it has been told of it.
    pub remote_id: String,
    #[serde(skip)]
    pub subject: String,
    #[serde(skip)]
    file: PathBuf,
}

impl Errand {
    pub fn is_for_claim(&self) -> bool {
        self.subject == TAKEN
    }

    pub fn save(&self) -> Result<()> {
        let failed = |cause| ErrorKind::Other.error(format!("cannot write {}: {cause}", self.file.display()));
        write_file(&self.file, &serde_json::to_vec(self).unwrap_or_default(), false).map_err(failed)
    }

    pub fn age(&self) -> Duration {
        self.file.metadata().ok().and_then(|it| it.modified().ok()?.elapsed().ok()).unwrap_or_default()
    }

    pub fn finish(&self) {
        _ = fs::remove_file(&self.file);
    }
}

impl Claim {
    /// The coordinator that has made its machine, or that is told of it.
    pub fn coordinator(&self) -> Option<&str> {
        [&self.route.broker, &self.route.registry].into_iter().map(String::as_str).find(|url| !url.is_empty())
    }

    pub fn is_brokered(&self) -> bool {
        !self.route.broker.is_empty()
    }

    /// Nobody may be here to send heartbeats for a detached run.
    pub(crate) fn idle_seconds_to_tell(&self) -> i64 {
        self.labels
            .get(if self.detached_runs.is_empty() { "idle_timeout_secs" } else { "ttl_secs" })
            .parse()
            .unwrap_or(0)
    }

    fn registration(&self) -> Registration {
        let label = |name| self.labels.get(name).to_owned();
        let mut registration = Registration {
            provider: self.provider.clone(),
            target: label("target"),
            host: "localhost".into(),
            slug: self.slug.clone(),
            cloud_id: self.cloud_id.clone(),
            server_type: label("server_type"),
            work_root: self.work_root().into(),
            profile: label("profile"),
            class: label("class"),
            ttl_seconds: label("ttl_secs").parse().unwrap_or(0),
            idle_timeout_seconds: self.idle_seconds_to_tell(),
            ..Registration::default()
        };
        if let Some(Address::Ssh(target)) = self.endpoint.as_ref().map(|endpoint| &endpoint.address) {
            (registration.host, registration.ssh_user) =
                (target.host.clone(), target.user.clone().unwrap_or_default());
            registration.ssh_port = target.port.map(|port| port.to_string()).unwrap_or_default();
        }
        registration
    }
}

impl Leases {
    fn errand_file(&self, lease_id: &str, subject: &str) -> PathBuf {
        self.folders.state.join(FOLDER).join(format!("{lease_id}@{subject}"))
    }

    /// Each file as its lease and its subject.
    fn outbox(&self) -> Vec<(String, String)> {
        let names = fs::read_dir(self.folders.state.join(FOLDER))
            .into_iter()
            .flatten()
            .flatten()
            .map(|entry| entry.file_name());
        names
            .filter_map(|name| {
                name.to_str()?.split_once('@').map(|(lease, subject)| (lease.into(), subject.into()))
            })
            .collect()
    }

    /// Under the claim's guard, as is a courier's decision to leave, so neither misses the other.
    fn post(&self, claim: &Claim, subject: &str) -> Result<()> {
        let Some(url) = claim.coordinator() else { return Ok(()) };
        let (checkout, file) = (claim.repo_root.clone().into(), self.errand_file(&claim.lease_id, subject));
        if !file.exists() {
            Errand {
                url: url.into(),
                checkout,
                sender: claim.route.sender.clone(),
                is_registered: !claim.is_brokered(),
                file,
                ..Errand::default()
            }
            .save()?;
        }
        self.post_courier(&claim.lease_id)
    }

    fn post_courier(&self, lease_id: &str) -> Result<()> {
        self.open(FOLDER, &format!("{lease_id}@{COURIER}"))
            .map(|post| self.staff(post, COURIER_ARGUMENT, lease_id))
    }

    /// A coordinator knows by itself how a lease that it has made begins and ends.
    pub(crate) fn post_change(&self, before: Option<&Claim>, after: Option<&Claim>) -> Result<()> {
        let news = |claim: &Claim| {
            claim.is_ready().then(|| (claim.last_used_at.clone(), claim.idle_seconds_to_tell()))
        };
        let (old, new) = (before.and_then(news), after.and_then(news));
        let is_news =
            |claim: &&Claim| old != new && (!claim.is_brokered() || (old.is_some() && new.is_some()));
        after.or(before).filter(is_news).map_or(Ok(()), |claim| self.post(claim, CLAIM))
    }

    pub fn post_run(&self, claim: &Claim, run_id: &str) -> Result<()> {
        claim.coordinator().map_or(Ok(()), |_| {
            self.lock(&claim.lease_id, Lock::Guard).and_then(|_guard| self.post(claim, run_id))
        })
    }

    pub fn rouse_couriers(&self) {
        let mut leases = Vec::from_iter(self.outbox().into_iter().map(|(lease_id, _)| lease_id));
        leases.sort_unstable();
        leases.dedup();
        leases.iter().for_each(|lease_id| {
            _ = self.lock(lease_id, Lock::Guard).and_then(|_guard| self.post_courier(lease_id))
        });
    }

    /// The claim's first, since a run may name it. If there are none and it `may_leave`, the courier's post is given up.
    pub fn errands(&self, lease_id: &str, may_leave: bool) -> Result<Option<Vec<Errand>>> {
        let _guard = self.lock(lease_id, Lock::Guard)?;
        _ = fs::rename(self.errand_file(lease_id, CLAIM), self.errand_file(lease_id, TAKEN));
        let read = |subject: String| {
            let file = self.errand_file(lease_id, &subject);
            let errand = fs::read(&file).ok().and_then(|text| serde_json::from_slice(&text).ok());
            errand.is_none().then(|| fs::remove_file(&file));
            Some(Errand { subject, file, ..errand? })
        };
        let own =
            self.outbox().into_iter().filter(|(lease, subject)| lease == lease_id && subject != COURIER);
        let mut errands = Vec::from_iter(own.filter_map(|(_, subject)| read(subject)));
        errands.sort_by_key(|errand| !errand.is_for_claim());
        if errands.is_empty() && may_leave {
            _ = fs::remove_file(self.errand_file(lease_id, COURIER));
            return Ok(None);
        }
        Ok(Some(errands))
    }

    /// Tells the coordinator what the claim is now.
    pub fn tell_of(
        &self,
        lease_id: &str,
        errand: &Errand,
        client: &Client,
        telemetry: Option<Telemetry>,
    ) -> Result<(), crabbox_api::Failure> {
        let path = lease_path(lease_id);
        let told = match self.get(lease_id)?.filter(|claim| claim.state() != RELEASED) {
            None if errand.is_registered => {
                client.send::<OneLease>("POST", &format!("{path}/release"), &Release::default())
            }
            None => return Ok(()),
            Some(claim) if errand.is_registered => {
                client.send("PUT", &format!("{path}/registration"), &claim.registration())
            }
            Some(claim) => {
                let idle_timeout_seconds = Some(claim.idle_seconds_to_tell());
                let beat = Heartbeat { expected_provider: claim.provider, idle_timeout_seconds, telemetry };
                client.send("POST", &format!("{path}/heartbeat"), &beat)
            }
        };
        told.map(drop)
    }

    /// The checkout whose config a process with no user goes by.
    pub fn checkout_of(&self, lease_id: &str) -> Option<PathBuf> {
        self.get(lease_id).ok()?.filter(Claim::is_brokered).map(|claim| Path::new(&claim.repo_root).into())
    }
}
