//! Using a lease, which keeps it from being released for idleness.

use std::fs::File;
use std::path::Path;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::{Duration, SystemTime};

use crabbox_core::settings::Settings;
use crabbox_core::{ErrorKind, Result};
use crabbox_link::Transport;
use crabbox_providers::Request;

use crate::claim::{Claim, RELEASED};
use crate::store::{Leases, Lock};

pub struct Held {
    pub claim: Claim,
    pub transport: Transport,
    pub work_root: String,
    /// Whether its machine was made just now.
    pub is_fresh: bool,
    /// Whether a link was taken as proof that its machine is there.
    pub is_assumed: bool,
    _users: File,
    /// Dropping it ends the heartbeat.
    _beating: mpsc::Sender<()>,
}

impl Held {
    pub(crate) fn new(
        leases: &Leases,
        (claim, _users): (Claim, File),
        is_fresh: bool,
        current: Option<Settings>,
    ) -> Result<Self> {
        let endpoint = claim.endpoint.clone().expect("a lease that is held has been located");
        let transport = leases.transport(&claim.lease_id, &endpoint)?;
        let ((_beating, stopped), leases) = (mpsc::channel(), leases.clone());
        let (lease_id, period) = (claim.lease_id.clone(), claim.labels.heartbeat());
        thread::spawn(move || {
            // A touch that fails is made up for by the next.
            while stopped.recv_timeout(period) == Err(RecvTimeoutError::Timeout) {
                _ = leases.heartbeat(&lease_id, None, current.as_ref());
            }
        });
        Ok(Self {
            claim,
            transport,
            work_root: endpoint.work_root,
            is_fresh,
            is_assumed: false,
            _users,
            _beating,
        })
    }
}

impl Leases {
    pub(crate) fn refuse_released(&self, claim: &Claim) -> Result<()> {
        if claim.state() == RELEASED {
            Err(ErrorKind::NotFound.error(format!("lease {} has been released", claim.lease_id)))
        } else {
            Ok(())
        }
    }

    /// Under the claim's guard, makes this process one of its users.
    pub(crate) fn enter(&self, claim: &mut Claim, checkout: &Path, reclaim: bool) -> Result<File> {
        self.refuse_released(claim)?;
        if claim.repo_root != checkout.to_string_lossy() && !claim.repo_root.is_empty() {
            if !reclaim {
                let cause =
                    format!("lease {} is claimed by the checkout {}", claim.lease_id, claim.repo_root);
                return Err(ErrorKind::Usage.error(cause).hint("pass --reclaim to take it over"));
            }
            claim.detached_runs.clear();
        }
        if claim.route_root.is_empty() {
            claim.route_root.clone_from(&claim.repo_root);
        }
        claim.repo_root = checkout.to_string_lossy().into();
        claim.touch(None);
        let users = self.lock_file(&claim.lease_id, Lock::Users)?;
        users.lock_shared().map(|()| users).map_err(|cause| self.failed(cause))
    }

    /// Uses a lease that is live. While a link holds its connection, the provider is not asked.
    pub fn resume(&self, claim: &Claim, request: &Request, reclaim: bool) -> Result<Held> {
        let mut users = None;
        let enter =
            |claim: &mut Claim| self.enter(claim, request.checkout, reclaim).map(|file| users = Some(file));
        let mut claim = self.edit(&claim.lease_id, enter)?;
        let is_linked = claim.is_ready() && crabbox_link::is_linked(&self.folders.cache, &claim.lease_id);
        if claim.endpoint.is_none() || (claim.is_managed() && !is_linked) {
            let endpoint = self.locate(&claim, Some(request.settings))?;
            claim = self.edit(&claim.lease_id, |claim| {
                claim.endpoint = Some(endpoint);
                Ok(())
            })?;
        }
        let current = claim.route.is_none().then(|| request.settings.clone());
        let is_assumed = is_linked && claim.is_managed();
        Ok(Held { is_assumed, ..Held::new(self, (claim, users.expect("entering gave it")), false, current)? })
    }

    /// Pushes the idle deadline back, here and at the provider.
    pub fn heartbeat(
        &self,
        lease_id: &str,
        idle_timeout: Option<Duration>,
        current: Option<&Settings>,
    ) -> Result<Claim> {
        let claim = self.edit(lease_id, |claim| {
            self.refuse_released(claim)?;
            if claim.labels.end_of_life().is_some_and(|end| end <= SystemTime::now()) {
                return Err(ErrorKind::NotFound
                    .error(format!("lease {lease_id} is past its TTL"))
                    .hint("stop it, and make a new one"));
            }
            claim.touch(idle_timeout);
            Ok(())
        })?;
        self.provider(&claim, current)?.iter().try_for_each(|provider| provider.touch(&claim.identity()))?;
        Ok(claim)
    }

    /// The provider hears of it with the next heartbeat.
    pub fn set_idle_timeout(&self, held: &mut Held, timeout: Duration) -> Result<()> {
        let touch = |claim: &mut Claim| self.refuse_released(claim).map(|()| claim.touch(Some(timeout)));
        self.edit(&held.claim.lease_id, touch).map(|claim| held.claim = claim)
    }

    /// Has a lease outlast this process for a detached run, or no longer.
    pub fn note_detached_run(&self, lease_id: &str, run_id: &str, is_pending: bool) -> Result<()> {
        self.update(lease_id, |claim| {
            for claim in claim.iter_mut().filter(|claim| !claim.is_tombstone()) {
                claim.detached_runs.retain(|other| other != run_id);
                claim.detached_runs.extend(is_pending.then(|| run_id.into()));
                claim.touch(None);
            }
            claim.take_if(|claim| self.is_left_over(claim));
            Ok(())
        })
    }

    /// For a machine that does not answer: the next use asks its provider.
    pub fn doubt(&self, held: Held) {
        crabbox_link::dismiss(&self.folders.cache, &held.claim.lease_id, false);
    }

    pub(crate) fn is_left_over(&self, claim: &Claim) -> bool {
        !claim.is_managed() && claim.is_due() && self.is_free(&claim.lease_id, Lock::Users).unwrap_or(false)
    }

    /// Ends this process's use. A standing machine's claim goes with its last user, unless it is kept.
    pub fn leave(&self, held: Held) -> Result<()> {
        let lease_id = held.claim.lease_id.clone();
        self.update(&lease_id, |claim| {
            drop(held);
            claim.take_if(|claim| self.is_left_over(claim));
            claim.iter_mut().filter(|claim| claim.is_ready()).for_each(|claim| claim.touch(None));
            Ok(())
        })
    }
}
