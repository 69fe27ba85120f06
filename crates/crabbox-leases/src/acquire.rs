//! Getting a lease: a standing machine's, a new machine's, or one that is live already.

use std::thread;
use std::time::{Duration, Instant, SystemTime};

use crabbox_core::labels::{LONGEST_TTL, Labels, unix_seconds};
use crabbox_core::{Error, ErrorKind, Result, id, units};
use crabbox_link::Notice;
use crabbox_providers::{
    Adapter, CREATE_TIMEOUT, Endpoint, Feature, Identity, Kind, Machine, Provider, Request, Standing,
};

use crate::claim::{Claim, FixedIntent, PROVISIONING, READY, RELEASED, Release};
use crate::held::Held;
use crate::release::Released;
use crate::route;
use crate::sizes::Size;
use crate::store::{Leases, Lock};

/// A lease that would reach its TTL sooner than this is not taken again by `reuse`.
const LEAST_LIFE_LEFT: Duration = Duration::from_secs(10 * 60);

pub struct Order<'a> {
    pub adapter: &'static Adapter,
    pub request: Request<'a>,
    /// `None` keeps it until it is stopped.
    pub release: Option<Release>,
    /// Whether a matching lease of the checkout will do.
    pub may_reuse: bool,
    pub slug: Option<&'a str>,
    /// Makes the create one that can be repeated.
    pub fixed_id: Option<&'a str>,
    pub ttl: Duration,
    pub idle_timeout: Duration,
    pub ready_timeout: Duration,
    pub profile: &'a str,
    pub class: &'a str,
    pub class_is_flag: bool,
    pub reclaim: bool,
    /// Whatever else can be checked. Called only if a machine is about to be made.
    pub check: &'a dyn Fn() -> Result<()>,
    /// Told each lease id as soon as it could come to need releasing.
    pub announce: &'a dyn Fn(&str),
    pub notify: &'a dyn Fn(Notice),
    /// For what the user must see even without a terminal, such as a price.
    pub tell: &'a dyn Fn(&str),
}

impl Order<'_> {
    fn claim(&self, lease_id: &str, slug: &str) -> Result<Claim> {
        let target = self.adapter.admit(self.request.settings)?;
        let (now, mut labels) = (SystemTime::now(), Labels::default());
        let named = [
            ("lease", lease_id),
            ("slug", slug),
            ("provider", self.adapter.name),
            ("class", self.class),
            ("profile", self.profile),
        ];
        let fixed = [("crabbox", "true"), ("created_by", "crabbox"), ("target", target), ("state", READY)];
        named.into_iter().chain(fixed).for_each(|(name, value)| labels.set(name, value));
        labels.set("created_at", unix_seconds(now));
        let mut claim = Claim {
            lease_id: lease_id.into(),
            slug: slug.into(),
            provider: self.adapter.name.into(),
            repo_root: self.request.checkout.to_string_lossy().into(),
            claimed_at: units::timestamp(now),
            route_root: self.request.checkout.to_string_lossy().into(),
            route_variables: self.request.variables(self.adapter),
            route: Some(route::snapshot(self.adapter, self.request.settings)),
            labels,
            ..Claim::default()
        };
        claim.set_release(self.release);
        Ok(claim)
    }

    /// Equal for orders that any one machine would satisfy.
    fn fingerprint(&self) -> String {
        let route = route::snapshot(self.adapter, self.request.settings);
        id::fingerprint(&[serde_json::json!([self.adapter.name, route, self.class]).to_string().as_bytes()])
    }
}

impl Leases {
    pub fn acquire(&self, order: &Order) -> Result<Held> {
        if order.ttl > LONGEST_TTL {
            return Err(ErrorKind::Usage.error("a lease lasts at most 24 hours").hint("lower its ttl"));
        }
        if let Some(slug) = order.slug.filter(|slug| id::slug(slug).is_empty()) {
            return Err(ErrorKind::Usage
                .error(format!("{slug:?} makes no slug"))
                .hint("use letters and digits"));
        }
        order.adapter.admit(order.request.settings)?;
        if order.class_is_flag && !order.adapter.features.contains(&Feature::Sizes) {
            return Err(order.adapter.lacks("--class"));
        }
        let provider = match order.adapter.kind {
            Kind::Standing(_) if order.fixed_id.is_some() => return Err(order.adapter.lacks("--lease-id")),
            Kind::Standing(resolve) => return self.stand(order, resolve(&order.request)?),
            Kind::Managed(open) => open(&order.request)?,
        };
        if let Some(lease_id) = order.fixed_id {
            return self.create_fixed(order, &*provider, lease_id);
        }
        // Held while the new lease is made, so that two commands at once come to share one.
        let checkout = id::fingerprint(&[order.request.checkout.as_os_str().as_encoded_bytes()]);
        let is_reuse = order.may_reuse;
        let _one_at_a_time =
            is_reuse.then(|| self.lock(&format!("reuse-{checkout}"), Lock::Create)).transpose()?;
        if let Some(held) = is_reuse.then(|| self.reusable(order, &provider.scope()?)).transpose()?.flatten()
        {
            return Ok(held);
        }
        (order.check)()?;
        let attempt = || self.create(order, &*provider, &id::lease_id(fastrand::u64(..)));
        attempt().or_else(|error| match (error.kind, order.release) {
            (ErrorKind::Unreachable, Some(_)) => {
                (order.notify)(Notice::Warning(format!("{}; replacing it once", error.cause)));
                attempt()
            }
            _ => Err(error),
        })
    }

    fn stand(&self, order: &Order, Standing { lease_id, slug, endpoint }: Standing) -> Result<Held> {
        let mut fresh = order.claim(&lease_id, &order.slug.map_or(slug, id::slug))?;
        fresh.release = fresh.release.map(|_| Release::AfterUse);
        fresh.touch(Some(order.idle_timeout));
        for (field, setting) in order.adapter.claim_fields {
            fresh
                .others
                .extend(order.request.settings.text(setting)?.map(|text| (field.to_string(), text.into())));
        }
        (order.announce)(&lease_id);
        let users = self.update(&lease_id, |claim| {
            claim.take_if(|claim| self.is_left_over(claim));
            let claim = claim.get_or_insert_with(|| fresh.clone());
            let users = self.enter(claim, order.request.checkout, order.reclaim)?;
            (claim.route, claim.endpoint) = (fresh.route.clone(), Some(endpoint.clone()));
            claim.route_root.clone_from(&fresh.route_root);
            if order.release.is_none() {
                claim.set_release(None);
                claim.slug.clone_from(&fresh.slug);
            }
            Ok((claim.clone(), users))
        })?;
        Held::new(self, users, false, None)
    }

    fn reusable(&self, order: &Order, scope: &str) -> Result<Option<Held>> {
        let (now, fingerprint) = (SystemTime::now(), order.fingerprint());
        let is_fit = |claim: &Claim| {
            let has_time =
                claim.labels.end_of_life().is_some_and(|end| end > now + LEAST_LIFE_LEFT.min(order.ttl / 2));
            (claim.release, claim.labels.get("reuse_key"), &*claim.route_scope)
                == (order.release, &*fingerprint, scope)
                && claim.repo_root == order.request.checkout.to_string_lossy()
                && claim.is_ready()
                && has_time
                && order.slug.is_none_or(|slug| id::slug(slug) == claim.slug)
        };
        // Each such lease has a warden, so the other claims need not be read.
        let candidates = self.watched().into_iter().filter_map(|lease_id| self.get(&lease_id).ok().flatten());
        for claim in candidates.filter(is_fit) {
            match self.resume(&claim, &order.request, false) {
                Err(error) if error.kind == ErrorKind::NotFound => _ = self.release(&claim.lease_id, None),
                held => return held.map(Some),
            }
        }
        Ok(None)
    }

    fn create_fixed(&self, order: &Order, provider: &dyn Provider, lease_id: &str) -> Result<Held> {
        if !order.adapter.features.contains(&Feature::FixedLeaseId) || !provider.is_idempotent() {
            return Err(order.adapter.lacks("--lease-id, as it is set up"));
        }
        if !id::is_canonical_lease_id(lease_id) {
            return Err(ErrorKind::Usage
                .error(format!("{lease_id:?} is no lease id"))
                .hint("use cbx_ and 12 lowercase hex digits"));
        }
        self.create(order, provider, lease_id)
    }

    /// The intent for a new lease, with a slug that no other claim has.
    fn journal(
        &self,
        order: &Order,
        provider: &dyn Provider,
        lease_id: &str,
    ) -> Result<(Claim, std::fs::File)> {
        let _slugs = self.lock("slugs", Lock::Guard)?;
        let mut slug = order.slug.map_or_else(|| id::generated_slug(lease_id), id::slug);
        let fingerprint = format!(
            "{}-{slug}-{}-{}",
            order.fingerprint(),
            order.ttl.as_secs(),
            order.idle_timeout.as_secs()
        );
        if order.slug.is_some()
            && self.all().0.iter().any(|other| other.slug == slug && other.lease_id != lease_id)
        {
            if order.adapter.features.contains(&Feature::ExactSlug) {
                return Err(ErrorKind::Usage
                    .error(format!("another lease is called {slug}"))
                    .hint("stop it, or choose another slug"));
            }
            slug = format!("{}-{}", id::slug(&slug[..slug.len().min(36)]), &lease_id[lease_id.len() - 4..]);
        }
        let mut fresh = order.claim(lease_id, &slug)?;
        fresh.route_scope = provider.scope()?;
        fresh.labels.set("state", PROVISIONING);
        fresh.labels.set("ttl_secs", order.ttl.as_secs().max(1));
        fresh.labels.set("reuse_key", order.fingerprint());
        fresh.touch(Some(order.idle_timeout));
        if self.read(lease_id)?.is_none() {
            provider.admit(&fresh.identity())?;
        }
        // Nobody has been told of it yet, so if we die now it must go. A fixed id is known already.
        fresh.release = order.fixed_id.is_none().then_some(Release::AfterUse);
        fresh.fixed_create_intent = order.fixed_id.map(|_| {
            let (created_at, state) = (fresh.claimed_at.clone(), "prepared".into());
            FixedIntent {
                version: 1,
                fingerprint: fingerprint.clone(),
                slug,
                created_at,
                state,
                ..FixedIntent::default()
            }
        });
        self.update(lease_id, |claim| {
            let claim = claim.get_or_insert(fresh);
            let conflict = |why| {
                ErrorKind::NotFound.error(format!("lease {lease_id} {why}")).hint("use a new --lease-id")
            };
            match &claim.fixed_create_intent {
                _ if claim.is_tombstone() || claim.state() == RELEASED => {
                    return Err(conflict("has been released"));
                }
                intent
                    if order.fixed_id.is_some()
                        && intent.as_ref().is_none_or(|it| it.fingerprint != fingerprint) =>
                {
                    return Err(conflict("was made with other settings"));
                }
                _ => {}
            }
            let users = self.enter(claim, order.request.checkout, order.reclaim)?;
            if claim.cloud_id.is_empty() {
                claim.settled_by = unix_seconds(SystemTime::now() + CREATE_TIMEOUT);
            }
            Ok((claim.clone(), users))
        })
    }

    fn create(&self, order: &Order, provider: &dyn Provider, lease_id: &str) -> Result<Held> {
        let sizes = order.sizes(provider)?;
        let creating = self.lock(lease_id, Lock::Create)?;
        let is_replay = self.read(lease_id)?.is_some();
        let (claim, users) = self.journal(order, provider, lease_id)?;
        if claim.is_ready() {
            return self.resume(&claim, &order.request, order.reclaim);
        }
        (order.announce)(lease_id);
        (order.notify)(Notice::Step(format!("leasing {} from {}", claim.slug, order.adapter.name)));
        let (identity, is_bound) = (claim.identity(), !claim.cloud_id.is_empty());
        let made = match is_replay.then(|| provider.find(&identity)).transpose()?.flatten() {
            Some(machine) => Ok(machine),
            None if is_bound => {
                Err(ErrorKind::NotFound.error(format!("the machine of lease {lease_id} is gone")))
            }
            None => self.make(order, provider, lease_id, sizes),
        };
        let mut claim = self.edit(lease_id, |claim| {
            match &made {
                Ok(machine) => claim.bind(machine.clone()),
                Err(error) if !matches!(error.kind, ErrorKind::ResultUnknown | ErrorKind::HalfMade) => {
                    claim.settled_by = 0
                }
                Err(_) => {}
            }
            Ok(())
        })?;
        drop(creating);
        let ready = made.and_then(|_| {
            let endpoint = claim.endpoint.take().map_or_else(|| provider.endpoint(&claim.identity()), Ok)?;
            self.await_ready(order, &claim, &endpoint).map(|()| endpoint)
        });
        let finished = ready.and_then(|endpoint| {
            self.edit(lease_id, |claim| {
                self.refuse_released(claim)?;
                claim.endpoint = Some(endpoint);
                claim.labels.set("state", READY);
                claim.fixed_create_intent.iter_mut().for_each(|intent| intent.state = "acquired".into());
                claim.set_release(order.release);
                claim.touch(None);
                Ok(())
            })
        });
        match finished {
            Ok(claim) => Held::new(self, (claim, users), true, None),
            Err(error) => Err(self.give_up(order, lease_id, error)),
        }
    }

    /// Asks for each size in turn, for as long as the answer is that there is none to be had.
    fn make(
        &self,
        order: &Order,
        provider: &dyn Provider,
        lease_id: &str,
        sizes: Vec<Size>,
    ) -> Result<Machine> {
        let public_key =
            provider.takes_key().then(|| self.public_key(lease_id)).transpose()?.unwrap_or_default();
        let mut refusals = Vec::new();
        for Size { server_type, hourly } in sizes {
            let claim = self.edit(lease_id, |claim| {
                claim
                    .labels
                    .0
                    .extend((!server_type.is_empty()).then(|| ("server_type".into(), server_type.clone())));
                claim.labels.set_hourly_price(hourly);
                self.refuse_released(claim)
            })?;
            if !server_type.is_empty() {
                let price = hourly.map(|price| format!(" at {price} an hour")).unwrap_or_default();
                let instead = if refusals.is_empty() { "" } else { "no capacity for that; " };
                (order.tell)(&format!("{instead}leasing {server_type} from {}{price}", order.adapter.name));
            }
            let identity = Identity { public_key: public_key.clone(), ..claim.identity() };
            match provider.create(&identity) {
                Err(error) if error.kind == ErrorKind::NoCapacity => refusals.push(error.cause),
                Err(error) if error.kind == ErrorKind::ResultUnknown => {
                    return provider.find(&identity).ok().flatten().ok_or(error);
                }
                made => return made,
            }
        }
        let error = ErrorKind::NoCapacity.error(format!(
            "{} has no capacity: {}",
            order.adapter.name,
            refusals.join("; ")
        ));
        Err(error.hint("try again later, or ask for another size"))
    }

    /// Releases a lease that did not become ready, unless it can be tried again or is wanted for a look.
    fn give_up(&self, order: &Order, lease_id: &str, error: Error) -> Error {
        let error = if error.kind == ErrorKind::ResultUnknown {
            Error { kind: ErrorKind::Provider, ..error }
        } else {
            error
        };
        let is_worth_keeping =
            order.fixed_id.is_some() || (order.release.is_none() && error.kind == ErrorKind::Unreachable);
        let keep = |claim: &mut Claim| self.refuse_released(claim).map(|()| claim.set_release(None));
        if is_worth_keeping && self.edit(lease_id, keep).is_ok() {
            return error.hint(format!("lease {lease_id} is kept; `crabbox stop {lease_id}` releases it"));
        }
        let notice = match self.release(lease_id, None) {
            Ok(Released::Done(_)) => return error,
            Ok(Released::Pending) => {
                format!("the machine of {lease_id} may yet appear, and will be released if it does")
            }
            Err(failure) => {
                format!("cannot release {lease_id} yet, and will go on trying: {}", failure.cause)
            }
        };
        (order.notify)(Notice::Warning(notice));
        error
    }

    fn await_ready(&self, order: &Order, claim: &Claim, endpoint: &Endpoint) -> Result<()> {
        let Some(check) = &endpoint.ready_check else { return Ok(()) };
        let (start, mut pause) = (Instant::now(), Duration::from_millis(100));
        (order.notify)(Notice::Step(format!("waiting for {}", endpoint.address.clone().resolve()?.name())));
        while let Err(Error { cause: reason, .. }) = self.transport(&claim.lease_id, endpoint)?.probe(check) {
            self.get(&claim.lease_id)?.iter().try_for_each(|claim| self.refuse_released(claim))?;
            if start.elapsed() + pause > order.ready_timeout {
                let cause = format!(
                    "{} was not ready in {}: {reason}",
                    claim.slug,
                    units::duration(order.ready_timeout)
                );
                return Err(ErrorKind::Unreachable
                    .error(cause)
                    .hint("check the provider, or raise lease.readyTimeout"));
            }
            thread::sleep(pause);
            pause = (pause * 3 / 2).min(Duration::from_secs(3));
        }
        Ok(())
    }
}
