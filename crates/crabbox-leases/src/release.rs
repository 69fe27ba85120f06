//! Ending a lease. Its claim goes only once its machine is known to be gone.

use std::fs;
use std::time::SystemTime;

use crabbox_core::labels::unix_seconds;
use crabbox_core::settings::Settings;
use crabbox_core::{Error, ErrorKind, Result};
use crabbox_link::Address;
use crabbox_providers::{Machine, Power, Provider};

use crate::claim::{Claim, RELEASED};
use crate::store::{Leases, Lock};

pub enum Released {
    /// With the claim as it was. There is none if somebody else was quicker.
    Done(Option<Box<Claim>>),
    /// Its create is under way or gave no answer. Its warden goes on looking for the machine.
    Pending,
    /// The provider's policy keeps its disk, so its claim stays too.
    Suspended,
}

impl Leases {
    /// With no `current` settings, it is not a user who asks.
    pub fn release(&self, lease_id: &str, current: Option<&Settings>) -> Result<Released> {
        Ok(self.release_if(lease_id, current, |_| Ok(true))?.unwrap_or(Released::Done(None)))
    }

    /// Releases it if its time has come and no process is using it.
    pub fn release_if_due(&self, lease_id: &str) -> Result<Option<Released>> {
        self.release_if(lease_id, None, |claim| {
            Ok(claim.state() == RELEASED || (claim.is_due() && self.is_free(lease_id, Lock::Users)?))
        })
    }

    pub(crate) fn release_if(
        &self,
        lease_id: &str,
        current: Option<&Settings>,
        is_time: impl Fn(&Claim) -> Result<bool>,
    ) -> Result<Option<Released>> {
        let fence = self.fence(lease_id)?;
        self.settle_hold(lease_id, current, &fence)?;
        let Some(mut claim) = self.get(lease_id)? else { return Ok(None) };
        if (claim.awaits_user && current.is_none()) || !is_time(&claim)? {
            return Ok(None);
        }
        // If it cannot be reached from here, it is left as it is.
        let provider = self.provider(&claim, current)?;
        let (provider, mut seen) = (provider.as_deref(), None);
        if let Some(provider) = provider.filter(|_| claim.state() != RELEASED) {
            // One that nobody was ever given has nothing worth keeping.
            let suspends = provider.pace().is_some_and(|it| it.suspends)
                && (claim.is_ready() || claim.release.is_none());
            seen = (suspends || claim.is_fixed_once())
                .then(|| self.look(provider, &mut claim))
                .transpose()?
                .flatten();
            if let Some(machine) = seen.take_if(|_| suspends) {
                let suspended = self.suspend(provider, &mut claim, machine);
                suspended.map_err(|error| self.failure(self.leave_to_user(lease_id, error), lease_id))?;
                return self
                    .change(&mut claim, |claim| claim.keep_asleep())
                    .map(|()| Some(Released::Suspended));
            }
            if seen.is_none() && claim.is_fixed_once() {
                return Err(
                    self.unresolved(&claim, "this account lacks its machine, and it may be another account")
                );
            }
        }
        let marked = self.update(lease_id, |stored| {
            let Some(stored) = stored.as_mut().filter(|it| !it.is_tombstone()) else { return Ok(None) };
            if !is_time(stored)? {
                return Ok(None);
            }
            stored.labels.set("state", RELEASED);
            seen.iter().for_each(|machine| stored.bind(machine));
            Ok(Some(stored.clone()))
        })?;
        let Some(mut claim) = marked else { return Ok(None) };
        crabbox_link::dismiss(&self.folders.cache, lease_id, provider.is_some());
        match provider.map_or(Ok(true), |provider| self.delete(provider, &mut claim, seen)) {
            Ok(true) => self.forget(&claim).map(|()| Some(Released::Done(Some(claim.into())))),
            Ok(false) => Ok(Some(Released::Pending)),
            Err(error) => Err(self.failure(error, lease_id)),
        }
    }

    fn failure(&self, error: Error, lease_id: &str) -> Error {
        let awaits_user = self.note_failure(lease_id, &error).is_some_and(|claim| claim.awaits_user);
        let error = ErrorKind::Workspace.error(format!("cannot release lease {lease_id}: {}", error.cause));
        error.hint(match awaits_user {
            true => format!(
                "that may have had an effect, so it is not sent again until you run `crabbox stop {lease_id}`"
            ),
            false => format!("that is retried in the background; `crabbox stop {lease_id}` tries now"),
        })
    }

    /// The first failure stays, for later commands to warn of.
    pub(crate) fn note_failure(&self, lease_id: &str, error: &Error) -> Option<Claim> {
        let note = |claim: &mut Claim| {
            if claim.release_error.is_empty() {
                claim.release_error.clone_from(&error.cause);
            }
            Ok(())
        };
        self.edit(lease_id, note).ok()
    }

    /// After a failed mutation that may not be sent again unasked.
    fn leave_to_user(&self, lease_id: &str, error: Error) -> Error {
        _ = self.edit(lease_id, |claim| {
            claim.awaits_user = claim.sends_once();
            Ok(())
        });
        error
    }

    /// Returns whether the machine is known to be gone. It may have been `seen` just now.
    pub(crate) fn delete(
        &self,
        provider: &dyn Provider,
        claim: &mut Claim,
        mut seen: Option<Machine>,
    ) -> Result<bool> {
        if seen.is_none() && (claim.cloud_id.is_empty() || claim.sends_once()) {
            // Taken before the lookup, so that absence is from after the create.
            let is_settled = !claim.cloud_id.is_empty()
                || (self.is_free(&claim.lease_id, Lock::Create)?
                    && claim.settled_by <= unix_seconds(SystemTime::now()));
            seen = self.look(provider, claim)?;
            if seen.is_none() {
                return if is_settled {
                    confirm_account(provider, &claim.account).map(|()| true)
                } else {
                    Ok(false)
                };
            }
        }
        if seen.is_some_and(|machine| machine.power == Power::Deleting) {
            return Ok(true);
        }
        provider.delete(&claim.identity()).map(|()| true).or_else(|error| {
            match provider.find(&claim.identity()) {
                Ok(None | Some(Machine { power: Power::Deleting, .. })) => Ok(true),
                _ => Err(self.leave_to_user(&claim.lease_id, error)),
            }
        })
    }

    pub(crate) fn forget(&self, released: &Claim) -> Result<()> {
        let lease_id = &released.lease_id;
        if released.is_managed() {
            _ = fs::remove_dir_all(self.folders.keys.join(lease_id));
        }
        if let Some(Address::Ssh(target)) = released.endpoint.as_ref().map(|endpoint| &endpoint.address)
            && target.is_disposable
        {
            _ = fs::remove_file(&target.known_hosts);
        }
        self.update(lease_id, |claim| {
            claim.iter().for_each(|claim| self.note_end(claim));
            *claim = claim.take().and_then(Claim::into_tombstone);
            Ok(())
        })
    }
}

/// What another account lacks may well be in the `recorded` one.
pub(crate) fn confirm_account(provider: &dyn Provider, recorded: &str) -> Result<()> {
    if recorded.is_empty() || provider.account()?.is_some_and(|account| account == recorded) {
        return Ok(());
    }
    let error = ErrorKind::Usage.error("the provider is logged in to another account than it was then");
    Err(error.hint("log in to that account"))
}
