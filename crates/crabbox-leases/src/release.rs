//! Ending a lease. Its claim goes only once its machine is known to be gone.

use std::fs;
use std::time::{Duration, SystemTime};

use crabbox_core::labels::unix_seconds;
use crabbox_core::settings::Settings;
use crabbox_core::{Error, ErrorKind, Result};
use crabbox_providers::Provider;

use crate::claim::{Claim, RELEASED};
use crate::store::{Leases, Lock};

/// How long past its expiry a lease that says it is busy is believed.
const BUSY_GRACE: Duration = Duration::from_secs(12 * 3600);

pub enum Released {
    /// With the claim as it was. There is none if somebody else was quicker.
    Done(Option<Box<Claim>>),
    /// Its create is under way or gave no answer. Its warden goes on looking for the machine.
    Pending,
}

impl Claim {
    pub fn is_due(&self) -> bool {
        self.due_at().is_some_and(|due| due <= SystemTime::now())
    }

    /// What `cleanup` may release, if no process is using it.
    fn is_garbage(&self) -> bool {
        let grace =
            if matches!(self.state(), "running" | "provisioning") { BUSY_GRACE } else { Duration::ZERO };
        let has_ended =
            matches!(self.state(), "failed" | "expired") || self.is_overdue(SystemTime::now() - grace);
        self.is_managed()
            && (self.is_due()
                || (self.labels.get("keep") == "false" && self.detached_runs.is_empty() && has_ended))
    }
}

impl Leases {
    pub fn release(&self, lease_id: &str, current: Option<&Settings>) -> Result<Released> {
        Ok(self.release_if(lease_id, current, |_| Ok(true))?.unwrap_or(Released::Done(None)))
    }

    /// Releases it if it is garbage and unused at this moment.
    pub fn collect(&self, lease_id: &str, current: Option<&Settings>) -> Result<Option<Released>> {
        self.release_if(lease_id, current, |claim| self.is_collectable(claim))
    }

    pub fn is_collectable(&self, claim: &Claim) -> Result<bool> {
        Ok(claim.state() == RELEASED || (claim.is_garbage() && self.is_free(&claim.lease_id, Lock::Users)?))
    }

    fn release_if(
        &self,
        lease_id: &str,
        current: Option<&Settings>,
        is_time: impl Fn(&Claim) -> Result<bool>,
    ) -> Result<Option<Released>> {
        let marked = self.update(lease_id, |claim| {
            let Some(claim) = claim.as_mut().filter(|claim| !claim.is_tombstone()) else { return Ok(None) };
            if !is_time(claim)? {
                return Ok(None);
            }
            // If it cannot be reached from here, it is left as it is.
            let provider = self.provider(claim, current)?;
            claim.labels.set("state", RELEASED);
            Ok(Some((claim.clone(), provider)))
        })?;
        let Some((mut claim, provider)) = marked else { return Ok(None) };
        crabbox_link::dismiss(&self.folders.cache, lease_id, provider.is_some());
        match provider.map_or(Ok(true), |provider| self.delete(&*provider, &mut claim)) {
            Ok(true) => self.forget(&claim).map(|()| Some(Released::Done(Some(claim.into())))),
            Ok(false) => Ok(Some(Released::Pending)),
            Err(error) => {
                self.note_failure(lease_id, &error);
                let error =
                    ErrorKind::Workspace.error(format!("cannot release lease {lease_id}: {}", error.cause));
                Err(error
                    .hint(format!("that is retried in the background; `crabbox stop {lease_id}` tries now")))
            }
        }
    }

    /// The first failure stays, for later commands to warn of.
    pub(crate) fn note_failure(&self, lease_id: &str, error: &Error) {
        _ = self.edit(lease_id, |claim| {
            if claim.release_error.is_empty() {
                claim.release_error.clone_from(&error.cause);
            }
            Ok(())
        });
    }

    /// Returns whether the machine is known to be gone.
    fn delete(&self, provider: &dyn Provider, claim: &mut Claim) -> Result<bool> {
        if claim.cloud_id.is_empty() {
            // Taken before the lookup, so that absence is from after the create.
            let is_settled = self.is_free(&claim.lease_id, Lock::Create)?
                && claim.settled_by <= unix_seconds(SystemTime::now());
            let Some(machine) = provider.find(&claim.identity())? else { return Ok(is_settled) };
            claim.bind(machine.clone());
            self.update(&claim.lease_id, |stored| {
                stored.iter_mut().for_each(|stored| stored.bind(machine.clone()));
                Ok(())
            })?;
        }
        provider.delete(&claim.identity()).map(|()| true).or_else(|error| {
            match provider.find(&claim.identity()) {
                Ok(None) => Ok(true),
                _ => Err(error),
            }
        })
    }

    fn forget(&self, released: &Claim) -> Result<()> {
        let lease_id = &released.lease_id;
        if released.is_managed() {
            _ = fs::remove_dir_all(self.folders.keys.join(lease_id));
        }
        self.update(lease_id, |claim| {
            claim.iter().for_each(|claim| self.note_end(claim));
            let tombstone = claim.take().and_then(|claim| claim.fixed_create_intent).map(|mut intent| {
                intent.state = RELEASED.into();
                let Claim { lease_id, provider, slug, .. } = released.clone();
                Claim { lease_id, provider, slug, fixed_create_intent: Some(intent), ..Claim::default() }
            });
            *claim = tombstone;
            Ok(())
        })
    }
}
