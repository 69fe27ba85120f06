//! Asking a provider which machine is a lease's, and which lease a machine could be.

use crabbox_core::settings::Settings;
use crabbox_core::{Error, ErrorKind, Result, id};
use crabbox_providers::{Adapter, Endpoint, Kind, Machine, Provider, Request};

use crate::claim::Claim;
use crate::release::Released;
use crate::steps::confirm_account;
use crate::store::{Leases, Lock};

/// What is known of a lease's machine without changing it.
pub struct Sighting {
    /// From a provider that tells more than that it is there.
    pub machine: Option<Machine>,
    /// `None` while it is not running.
    pub endpoint: Option<Endpoint>,
}

impl Leases {
    /// For a lease that must be neither made again nor forgotten.
    pub(crate) fn unresolved(&self, claim: &Claim, why: &str) -> Error {
        let cause =
            format!("the ownership of lease {} is unresolved, so its claim is kept: {why}", claim.lease_id);
        ErrorKind::NotFound.error(cause).hint(format!(
            "look for {} at the provider; once you are sure that it is gone for good, remove {}",
            claim.identity().name(),
            self.file_of(&claim.lease_id).display()
        ))
    }

    /// `None` only if the provider has answered, and has no such machine. One that is seen for the first time is bound.
    pub(crate) fn look(&self, provider: &dyn Provider, claim: &mut Claim) -> Result<Option<Machine>> {
        let (is_unfinished, identity) = (claim.is_unfinished_fixed(), claim.identity());
        if is_unfinished && identity.attempt.is_none() {
            return Err(
                self.unresolved(claim, "it records no attempt, which does not prove that none was made")
            );
        }
        if claim.was_never_sent() {
            return Ok(None);
        }
        let found = provider.find(&identity)?;
        match &found {
            None if is_unfinished => return Err(self.unresolved(claim, "its create may yet bring a machine")),
            Some(machine) if claim.cloud_id.is_empty() => {
                *claim = self.edit(&claim.lease_id, |it| it.bind_once(machine))?
            }
            // It may have been given another name.
            Some(machine) if claim.sends_once() => claim.bind(machine),
            _ => {}
        }
        Ok(found)
    }

    pub(crate) fn require(&self, provider: &dyn Provider, claim: &mut Claim) -> Result<Machine> {
        if let Some(machine) = self.look(provider, claim)? {
            return Ok(machine);
        }
        if !self.is_free(&claim.lease_id, Lock::Create)? {
            return Err(ErrorKind::NotReady
                .error(format!("lease {} is still being made", claim.lease_id))
                .hint("wait for that"));
        }
        confirm_account(provider, &claim.account)?;
        let error = ErrorKind::NotFound.error(format!("the machine of lease {} is gone", claim.lease_id));
        Err(if claim.is_fixed_once() {
            error
        } else {
            error.hint(format!("`{}` drops its claim", claim.stop_command()))
        })
    }

    /// `None` if the machine is gone. One that `was_seen` a moment ago is read directly.
    pub fn sight(&self, claim: &mut Claim, current: &Settings, was_seen: bool) -> Result<Option<Sighting>> {
        let Some(provider) = self.provider(claim, Some(current))? else {
            return Ok(Some(Sighting {
                machine: None,
                endpoint: Some(self.standing_endpoint(claim, current)?),
            }));
        };
        let polled =
            || (was_seen && claim.sends_once()).then(|| provider.poll(&claim.identity()).ok()).flatten();
        let known = claim.draft_of.clone().map(|machine| *machine).or_else(polled);
        let seen = known.map_or_else(|| self.look(&*provider, claim), |machine| Ok(Some(machine)));
        let Some(machine) = seen? else { return Ok(None) };
        Ok(Some(match provider.pace() {
            Some(_) => Sighting { endpoint: machine.endpoint.clone(), machine: Some(machine) },
            None => {
                Sighting { endpoint: Some(provider.endpoint(&claim.identity(), &machine)?), machine: None }
            }
        }))
    }

    /// For a name that no claim has: the claim of the machine that the provider calls so, which may be only a draft.
    pub fn discover(&self, name: &str, adapter: &Adapter, request: &Request) -> Result<Option<Claim>> {
        if let Some(client) = adapter.broker(request.settings)? {
            let Some(machine) = adapter.open_at(client, request)?.named(name)? else { return Ok(None) };
            let mut draft = Claim::begin(adapter, request, machine.labels.get("lease"), "")?;
            draft.labels.0.extend(machine.labels.0.clone());
            draft.bind(&machine);
            return Ok(Some(
                self.get(&draft.lease_id)?.unwrap_or(Claim { draft_of: Some(machine.into()), ..draft }),
            ));
        }
        let (Kind::Managed(open), true) = (&adapter.kind, adapter.rules.sends_once) else { return Ok(None) };
        let provider = open(request)?;
        if id::is_canonical_lease_id(name) {
            let names = provider.list()?.into_iter().map(|machine| machine.name);
            let candidates = Vec::from_iter(names.filter(|candidate| id::may_be_name_of(candidate, name)));
            let cause = format!(
                "lease {name} has no claim here; it may be {}, but a name proves nothing",
                candidates.join(" or ")
            );
            let error = ErrorKind::NotFound
                .error(cause)
                .hint("inspect that machine, and adopt it with --id NAME --reclaim");
            return if candidates.is_empty() { Ok(None) } else { Err(error) };
        }
        let is_absent =
            || provider.list().is_ok_and(|all| all.iter().all(|it| it.name != name && it.cloud_id != name));
        let machine = match provider.named(name) {
            Err(error)
                if error.kind == ErrorKind::NotReady
                    && id::slug(name) == name
                    && name.len() < 36
                    && is_absent() =>
            {
                None
            }
            found => found?,
        };
        let Some(machine) = machine else { return Ok(None) };
        let mut draft =
            Claim::begin(adapter, request, &id::lease_id(fastrand::u64(..)), &id::slug(&machine.name))?;
        draft.bind(&machine);
        draft.set_release(None);
        Ok(Some(self.owner_of(&draft).unwrap_or(Claim { draft_of: Some(machine.into()), ..draft })))
    }

    fn owner_of(&self, draft: &Claim) -> Option<Claim> {
        let is_same = |claim: &Claim| match claim.cloud_id.as_str() {
            "" => claim.identity().name() == draft.identity().name(),
            cloud_id => cloud_id.eq_ignore_ascii_case(&draft.cloud_id),
        };
        self.all().0.into_iter().find(|claim| claim.provider == draft.provider && is_same(claim))
    }

    /// A coordinator decides by itself who may release a lease, so there a draft will do.
    pub fn release_named(&self, claim: &Claim, current: &Settings) -> Result<Released> {
        match &claim.draft_of {
            None => self.release(&claim.lease_id, Some(current)),
            Some(_) if !claim.is_brokered() => Err(claim.unclaimed()),
            Some(_) => self
                .provider(claim, Some(current))?
                .iter()
                .try_for_each(|it| it.delete(&claim.identity()))
                .map(|()| Released::Done(None)),
        }
    }

    /// Gives a machine that has no claim one, which keeps it until it is stopped.
    pub fn adopt(&self, draft: Claim, reclaim: bool, current: &Settings) -> Result<Claim> {
        if draft.draft_of.is_none() {
            return Ok(draft);
        }
        if !reclaim || draft.is_brokered() {
            return Err(draft.unclaimed());
        }
        let account = self.provider(&draft, Some(current))?.and_then(|provider| provider.account().ok()?);
        let _one_at_a_time = self.lock("slugs", Lock::Guard)?;
        let claim = Claim { draft_of: None, account: account.unwrap_or_default(), ..draft };
        match self.owner_of(&claim) {
            Some(owner) => Ok(owner),
            None => self.update(&claim.lease_id, |stored| Ok(stored.insert(claim.clone()).clone())),
        }
    }
}
