//! Making a lease's machine: note the intent, ask once, bind what comes, and wait until it is ready.

use std::fs::File;
use std::time::SystemTime;

use crabbox_core::labels::unix_seconds;
use crabbox_core::{Error, ErrorKind, Result, id};
use crabbox_link::Notice;
use crabbox_providers::{CREATE_TIMEOUT, Feature, HostKey, Identity, Machine, Power, Provider};

use crate::acquire::Order;
use crate::claim::{Claim, FixedIntent, PREPARED, PROVISIONING, RELEASED, Release};
use crate::held::Held;
use crate::release::Released;
use crate::store::{Leases, Lock};
use crate::{route, steps};

impl Order<'_> {
    /// Whether even one that is half made is wanted.
    fn keeps_any_machine(&self) -> bool {
        self.keeps_failure && self.release.is_none() && self.adapter.rules.sends_once
    }
}

impl Leases {
    /// The intent for a new lease, with a slug that no other claim has.
    fn journal(&self, order: &Order, provider: &dyn Provider, lease_id: &str) -> Result<(Claim, File)> {
        let _slugs = self.lock("slugs", Lock::Guard)?;
        let mut slug = order.slug.map_or_else(|| id::generated_slug(lease_id), id::slug);
        let wanted = order.fingerprint(provider)?;
        let fingerprint = format!("{wanted}-{slug}-{}-{}", order.ttl.as_secs(), order.idle_timeout.as_secs());
        let is_exact = order.adapter.features.contains(&Feature::ExactSlug);
        if order.slug.is_some()
            && self.all().0.iter().any(|other| {
                other.slug == slug && other.lease_id != lease_id && (is_exact || other.state() != RELEASED)
            })
        {
            if is_exact {
                let error = ErrorKind::Usage.error(format!("another lease is called {slug}"));
                return Err(error.hint("stop it, or choose another slug"));
            }
            slug = format!("{}-{}", id::slug(&slug[..slug.len().min(36)]), &lease_id[lease_id.len() - 4..]);
        }
        let mut fresh = order.claim(lease_id, &slug)?;
        fresh.route.scope = provider.scope()?;
        fresh.labels.set("state", PROVISIONING);
        fresh.labels.set("ttl_secs", order.ttl.as_secs().max(1));
        fresh.labels.set("reuse_key", wanted);
        fresh.touch(Some(order.idle_timeout));
        // Nobody has been told of it yet, so if we die now it must go. A fixed id is known already.
        fresh.release = (order.fixed_id.is_none() && !order.keeps_any_machine()).then_some(Release::AfterUse);
        fresh.fixed_create_intent = order.fixed_id.map(|_| {
            let (created_at, state, fingerprint) =
                (fresh.claimed_at.clone(), PREPARED.into(), fingerprint.clone());
            FixedIntent { version: 1, fingerprint, slug, created_at, state, ..FixedIntent::default() }
        });
        if !order.adapter.rules.sends_once && self.read(lease_id)?.is_none() {
            provider.admit(&fresh.identity())?;
        }
        self.update(lease_id, |claim| {
            let claim = claim.get_or_insert(fresh);
            let conflict = |why| {
                let error = ErrorKind::NotFound.error(format!("lease_id_conflict: lease {lease_id} {why}"));
                Err(error.hint("use a new --lease-id"))
            };
            if claim.state() == RELEASED {
                return conflict("has been released");
            }
            if order.fixed_id.is_some()
                && claim.fixed_create_intent.as_ref().is_none_or(|it| it.fingerprint != fingerprint)
            {
                return conflict("was made with other settings");
            }
            let users = self.enter(claim, order.request.checkout, order.reclaim)?;
            Ok((claim.clone(), users))
        })
    }

    pub(crate) fn create(&self, order: &Order, provider: &dyn Provider, lease_id: &str) -> Result<Held> {
        let (types, sends_once) =
            (steps::types(order.adapter, order.request.settings, provider)?, order.adapter.rules.sends_once);
        if self.get(lease_id)?.is_some_and(|claim| claim.hold.is_some()) {
            self.take_charge(lease_id, Some(order.request.settings))?;
        }
        let creating = self.lock(lease_id, Lock::Create)?;
        let is_replay = self.read(lease_id)?.is_some();
        let (mut claim, users) = self.journal(order, provider, lease_id)?;
        if claim.is_ready() || (is_replay && sends_once) {
            drop(creating);
            let mut held = self.resume(&claim, &order.request, order.reclaim)?;
            (!claim.is_ready())
                .then(|| self.change(&mut held.claim, |it| it.set_release(order.release)))
                .transpose()?;
            return Ok(held);
        }
        (order.announce)(lease_id);
        self.caller.notify(Notice::Step(format!("leasing {} from {}", claim.slug, order.adapter.name)));
        let made = match is_replay.then(|| provider.find(&claim.identity())).transpose()?.flatten() {
            Some(machine) => Ok(machine),
            None if !claim.cloud_id.is_empty() => {
                Err(ErrorKind::NotFound.error(format!("the machine of lease {lease_id} is gone")))
            }
            None => self.make(order, provider, &mut claim, types),
        };
        let asked = claim.labels.get("server_type").to_owned();
        let mut claim = self.edit(lease_id, |claim| match &made {
            Ok(machine) => claim.bind_once(machine),
            Err(error) if matches!(error.kind, ErrorKind::ResultUnknown | ErrorKind::HalfMade) => Ok(()),
            Err(_) => {
                claim.settled_by = 0;
                Ok(())
            }
        })?;
        drop(creating);
        let ready = made.and_then(|machine| {
            let machine = self.bring(provider, &mut claim, machine, Power::Running, false)?;
            if order.adapter.rules.sizing.is_some() && machine.server_type != asked {
                let cause = format!(
                    "{} has the size {:?}, and {asked:?} was asked for",
                    machine.name, machine.server_type
                );
                return Err(ErrorKind::NotReady.error(cause));
            }
            let endpoint =
                claim.endpoint.take().map_or_else(|| provider.endpoint(&claim.identity(), &machine), Ok)?;
            self.await_ready(&claim, &endpoint, order.ready_timeout)?;
            self.change(&mut claim, |claim| {
                claim.endpoint_basis = route::basis(order.adapter, order.request.settings);
                claim.become_ready(endpoint);
                claim.set_release(order.release);
            })
        });
        match ready {
            Ok(()) => Held::new(self, (claim, users), true, None),
            Err(error) => Err(self.give_up(order, &claim, error)),
        }
    }

    fn make(
        &self,
        order: &Order,
        provider: &dyn Provider,
        claim: &mut Claim,
        types: Vec<String>,
    ) -> Result<Machine> {
        let (name, sends_once) = (order.adapter.name, order.adapter.rules.sends_once);
        let public_key =
            provider.takes_key().then(|| self.public_key(&claim.lease_id)).transpose()?.unwrap_or_default();
        let host_key = provider.takes_host_key().then(HostKey::generate).transpose()?.unwrap_or_default();
        steps::make(order.adapter, provider, &types, |server_type, refusals| {
            let hourly = provider.hourly_price(server_type)?;
            if sends_once {
                provider.admit(&claim.identity())?;
            }
            // Without it, only absence from the machine's own account cannot be told from any other.
            let account = provider.account().ok().flatten().unwrap_or_default();
            self.change(claim, |claim| {
                claim
                    .labels
                    .0
                    .extend((!server_type.is_empty()).then(|| ("server_type".into(), server_type.into())));
                claim.labels.set_hourly_price(hourly);
                claim.labels.0.extend(
                    (!host_key.public.is_empty()).then(|| (HostKey::LABEL.into(), host_key.public.clone())),
                );
                (claim.account, claim.settled_by) =
                    (account, unix_seconds(SystemTime::now() + CREATE_TIMEOUT));
                let mut attempt = provider.attempt(server_type);
                attempt
                    .as_object_mut()
                    .into_iter()
                    .for_each(|it| _ = it.insert("name".into(), claim.identity().name().into()));
                if let Some(intent) = claim.fixed_create_intent.as_mut().filter(|_| sends_once) {
                    intent.attempt.insert(name.into(), attempt.to_string());
                }
            })?;
            if !server_type.is_empty() {
                let price = hourly.map(|price| format!(" at {price} an hour")).unwrap_or_default();
                let instead = if refusals.is_empty() { "" } else { "no capacity for that; " };
                (order.tell)(&format!("{instead}leasing {server_type} from {name}{price}"));
            }
            Ok(Identity {
                public_key: public_key.clone(),
                private_host_key: host_key.private.clone(),
                ..claim.identity()
            })
        })
    }

    /// Releases a lease that did not become ready, unless it can be tried again or is wanted for a look.
    fn give_up(&self, order: &Order, claim: &Claim, error: Error) -> Error {
        let lease_id = &claim.lease_id;
        let error = match error.kind {
            ErrorKind::ResultUnknown | ErrorKind::HalfMade if claim.sends_once() => {
                error.into_kind(ErrorKind::NotReady)
            }
            ErrorKind::ResultUnknown => error.into_kind(ErrorKind::Provider),
            _ => error,
        };
        let may_exist = !claim.cloud_id.is_empty() || claim.settled_by > 0;
        let is_wanted = if claim.sends_once() {
            order.keeps_any_machine() && may_exist
        } else {
            error.kind == ErrorKind::Unreachable
        };
        let is_worth_keeping = order.fixed_id.is_some() || (order.release.is_none() && is_wanted);
        if is_worth_keeping && self.change(&mut claim.clone(), |claim| claim.set_release(None)).is_ok() {
            let kept = match claim.is_fixed_once() && claim.cloud_id.is_empty() {
                true => format!("lease {lease_id} stays held, and its id never makes another machine"),
                false => format!("lease {lease_id} is kept; `{}` releases it", claim.stop_command()),
            };
            let hint = error
                .hint
                .clone()
                .filter(|_| !may_exist)
                .map_or(kept.clone(), |hint| format!("{hint}; {kept}"));
            return error.hint(hint);
        }
        let notice = match self.release(lease_id, None) {
            Ok(Released::Pending) => {
                format!("the machine of {lease_id} may yet appear, and will be released if it does")
            }
            Ok(_) => return error,
            Err(_) if self.get(lease_id).is_ok_and(|it| it.is_some_and(|claim| claim.awaits_user)) => {
                format!("cannot release {lease_id}; run `{}`", claim.stop_command())
            }
            Err(failure) => {
                format!("cannot release {lease_id} yet, and will go on trying: {}", failure.cause)
            }
        };
        self.caller.notify(Notice::Warning(notice));
        error
    }
}
