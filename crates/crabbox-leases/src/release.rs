//! Ending a lease. Its claim goes only once its machine is known to be gone.

use std::fs;
use std::time::SystemTime;

use crabbox_core::labels::unix_seconds;
use crabbox_core::settings::Settings;
use crabbox_core::{Error, ErrorKind, Result};
use crabbox_link::Address;
use crabbox_providers::{Machine, Power, Provider};

use crate::claim::{Claim, READY, RELEASED};
use crate::steps::confirm_account;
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
        Ok(self
            .release_if(lease_id, current, current.is_some(), |_| Ok(true))?
            .unwrap_or(Released::Done(None)))
    }

    /// Releases it if its time has come and no process is using it.
    pub fn release_if_due(&self, lease_id: &str) -> Result<Option<Released>> {
        let is_time =
            |it: &Claim| Ok(it.state() == RELEASED || (it.is_due() && self.is_free(lease_id, Lock::Users)?));
        self.release_if(lease_id, None, false, is_time)
    }

    pub(crate) fn release_if(
        &self,
        lease_id: &str,
        current: Option<&Settings>,
        may_resend: bool,
        is_time: impl Fn(&Claim) -> Result<bool>,
    ) -> Result<Option<Released>> {
        let fence = self.fence(lease_id)?;
        self.settle_hold(lease_id, current, &fence)?;
        let Some(mut claim) = self.get(lease_id)? else { return Ok(None) };
        if !is_time(&claim)? {
            return Ok(None);
        }
        // If it cannot be reached from here, it is left as it is.
        let (provider, may_send) = (self.provider(&claim, current)?, may_resend || !claim.awaits_user);
        let (provider, mut seen) = (provider.as_deref(), None);
        if let Some(provider) = provider.filter(|_| claim.sends_once()) {
            // One that nobody was ever given has nothing worth keeping.
            let is_worth_keeping = if claim.state() == RELEASED {
                may_resend && claim.awaits_user
            } else {
                claim.is_ready() || claim.release.is_none()
            };
            let suspends = provider.pace().is_some_and(|pace| pace.suspends) && is_worth_keeping;
            claim = self.edit(lease_id, |claim| self.note_current(claim, current))?;
            if suspends || (claim.is_fixed_once() && claim.state() != RELEASED) {
                seen = self.look(provider, &mut claim)?;
                match seen.take_if(|_| suspends) {
                    Some(machine) => return self.put_to_sleep(provider, claim, machine, may_send).map(Some),
                    None if seen.is_some() || claim.state() == RELEASED => {}
                    None if claim.is_fixed_once() => {
                        return Err(self.unresolved(
                            &claim,
                            "this account lacks its machine, and it may be another account",
                        ));
                    }
                    None => self.confirm_absence(provider, &claim)?,
                }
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
        match provider.map_or(Ok(true), |provider| self.delete(provider, &mut claim, seen, may_send)) {
            Ok(true) => self.forget(&claim).map(|()| Some(Released::Done(Some(claim.into())))),
            Ok(false) => Ok(Some(Released::Pending)),
            Err(error) => Err(self.failure(error, lease_id)),
        }
    }

    /// A release by the policy that keeps the machine's disk.
    fn put_to_sleep(
        &self,
        provider: &dyn Provider,
        claim: Claim,
        machine: Machine,
        may_send: bool,
    ) -> Result<Released> {
        let (lease_id, is_up) = (&claim.lease_id, matches!(machine.power, Power::Running | Power::Stopped));
        if machine.power == Power::Failed {
            let error = ErrorKind::NotReady
                .error(format!("{} cannot be suspended: it is {}", machine.name, machine.diagnostic));
            return Err(error.hint("stop it with the release policy `destroy`"));
        }
        if is_up && !may_send {
            return Err(self.failure(unconfirmed(), lease_id));
        }
        let mut claim = self.edit(lease_id, |claim| {
            claim.awaits_user |= is_up;
            (claim.state() == RELEASED).then(|| claim.labels.set("state", READY));
            Ok(())
        })?;
        self.suspend(provider, &mut claim, machine).map_err(|error| self.failure(error, lease_id))?;
        self.change(&mut claim, Claim::keep_asleep).map(|()| Released::Suspended)
    }

    fn failure(&self, error: Error, lease_id: &str) -> Error {
        let own_hint =
            error.hint.clone().filter(|_| matches!(error.kind, ErrorKind::Usage | ErrorKind::NotFound));
        let awaits_user = self.note_failure(lease_id, &error).is_some_and(|claim| claim.awaits_user);
        let error = ErrorKind::Workspace.error(format!("cannot release lease {lease_id}: {}", error.cause));
        if let Some(hint) = own_hint.filter(|_| !awaits_user) {
            return error.hint(hint);
        }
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

    /// Returns whether the machine is known to be gone. It may have been `seen` just now.
    fn delete(
        &self,
        provider: &dyn Provider,
        claim: &mut Claim,
        mut seen: Option<Machine>,
        may_send: bool,
    ) -> Result<bool> {
        if claim.is_brokered() {
            return provider.delete(&claim.identity()).map(|()| true);
        }
        let sweep = |claim: &Claim| provider.sweep(&claim.identity()).map(|()| true);
        if seen.is_none() && (claim.cloud_id.is_empty() || claim.sends_once()) {
            // Taken before the lookup, so that absence is from after the create.
            let is_settled = !claim.cloud_id.is_empty()
                || (self.is_free(&claim.lease_id, Lock::Create)?
                    && claim.settled_by <= unix_seconds(SystemTime::now()));
            seen = self.look(provider, claim)?;
            if seen.is_none() {
                return if is_settled {
                    self.confirm_absence(provider, claim).and_then(|()| sweep(claim))
                } else {
                    Ok(false)
                };
            }
        }
        if seen.is_some_and(|machine| machine.power == Power::Deleting) {
            return sweep(claim);
        }
        if !may_send {
            return Err(unconfirmed());
        }
        if claim.sends_once() {
            self.edit(&claim.lease_id, |claim| {
                claim.awaits_user = true;
                Ok(())
            })?;
        }
        // One that was not looked for first may be missing because this is another account.
        let confirm = || if claim.sends_once() { Ok(()) } else { self.confirm_absence(provider, claim) };
        crate::steps::delete(provider, &claim.identity(), confirm).map(|()| true)
    }

    /// Fails unless the provider's lack of the machine shows that it is gone.
    fn confirm_absence(&self, provider: &dyn Provider, claim: &Claim) -> Result<()> {
        if claim.sends_once() && claim.account.is_empty() && !claim.cloud_id.is_empty() && !claim.awaits_user
        {
            return Err(
                self.unresolved(claim, "this account lacks its machine, and which one made it is not known")
            );
        }
        confirm_account(provider, &claim.account)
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

fn unconfirmed() -> Error {
    ErrorKind::Provider.error("its release was sent, and its machine is still there")
}
