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

use crate::claim::Claim;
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
    /// Under the claim's guard, makes this process one of its users.
    pub(crate) fn enter(&self, claim: &mut Claim, checkout: &Path, reclaim: bool) -> Result<File> {
        claim.refuse_held()?;
        claim.pass_to(checkout, reclaim)?;
        // Whoever uses it has taken over from a release that failed and left it whole.
        (claim.awaits_user, claim.release_error) = Default::default();
        let users = self.lock_file(&claim.lease_id, Lock::Users)?;
        users.lock_shared().map(|()| users).map_err(|cause| self.failed(cause))
    }

    /// Uses a lease that is live, and starts its machine if need be. While a link holds its connection, the provider is not asked.
    pub fn resume(&self, claim: &Claim, request: &Request, reclaim: bool) -> Result<Held> {
        let (lease_id, current, mut users) = (&claim.lease_id, request.settings, None);
        if claim.hold.is_some() {
            self.take_charge(lease_id, Some(current))?;
        }
        let enter = |claim: &mut Claim| {
            users = Some(self.enter(claim, request.checkout, reclaim)?);
            self.note_current(claim, Some(current))
        };
        let mut claim = self.edit(lease_id, enter)?;
        let basis = self.live_basis(&claim, Some(current))?;
        let is_located = claim.endpoint.is_some() && claim.is_ready() && claim.endpoint_basis == basis;
        let is_assumed =
            claim.is_managed() && is_located && crabbox_link::is_linked(&self.folders.cache, lease_id);
        if claim.is_managed() && !is_assumed {
            let (provider, _fence) =
                (self.provider(&claim, Some(current))?.expect("it is managed"), self.fence(lease_id)?);
            self.change(&mut claim, |_| {})?;
            let machine = self.require(&*provider, &mut claim)?;
            self.wake(&*provider, &mut claim, machine, false)?;
            let account = claim.account.is_empty().then(|| provider.account().ok()?).flatten();
            self.change(&mut claim, |claim| {
                claim.endpoint_basis = basis;
                account.into_iter().for_each(|account| claim.account = account);
            })?;
        } else if claim.endpoint.is_none() {
            let endpoint = self.standing_endpoint(&claim, current)?;
            self.change(&mut claim, |claim| claim.endpoint = Some(endpoint))?;
        }
        let current = (!claim.has_route()).then(|| current.clone());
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
            claim.refuse_held()?;
            if claim.labels.end_of_life().is_some_and(|end| end <= SystemTime::now()) {
                return Err(ErrorKind::NotFound
                    .error(format!("lease {lease_id} is past its TTL"))
                    .hint("stop it, and make a new one"));
            }
            claim.touch(idle_timeout);
            Ok(())
        })?;
        let mut lease = claim.identity();
        claim.is_brokered().then(|| lease.labels.set("idle_timeout_secs", claim.idle_seconds_to_tell()));
        self.provider(&claim, current)?.iter().try_for_each(|provider| provider.touch(&lease))?;
        Ok(claim)
    }

    /// The provider hears of it with the next heartbeat.
    pub fn set_idle_timeout(&self, held: &mut Held, timeout: Duration) -> Result<()> {
        self.change(&mut held.claim, |claim| claim.touch(Some(timeout)))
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
