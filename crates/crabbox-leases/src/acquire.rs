//! Getting a lease: a standing machine's, a new machine's, or one that is live already.

use std::time::{Duration, SystemTime};

use crabbox_core::labels::LONGEST_TTL;
use crabbox_core::{ErrorKind, Result, id};
use crabbox_link::Notice;
use crabbox_providers::{Adapter, CLASS, Feature, Kind, Provider, Request, Standing};

use crate::claim::{Claim, Release};
use crate::held::Held;
use crate::store::{Leases, Lock};
use crate::{route, steps};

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
    /// Whether the user has asked to keep it in so many words, and so wants even a machine that failed.
    pub keeps_failure: bool,
    pub reclaim: bool,
    /// Whatever else can be checked. Called only if a machine is about to be made.
    pub check: &'a dyn Fn() -> Result<()>,
    /// Told each lease id as soon as it could come to need releasing.
    pub announce: &'a dyn Fn(&str),
    /// For what the user must see even without a terminal, such as a price.
    pub tell: &'a dyn Fn(&str),
}

impl Order<'_> {
    fn class(&self) -> &str {
        self.request.settings.text(&CLASS).ok().flatten().unwrap_or_default()
    }

    pub(crate) fn claim(&self, lease_id: &str, slug: &str) -> Result<Claim> {
        let mut claim = Claim::begin(self.adapter, &self.request, lease_id, slug)?;
        claim.labels.set("class", self.class());
        claim.labels.set("profile", self.profile);
        claim.set_release(self.release);
        Ok(claim)
    }

    /// Equal for orders that any one machine would satisfy.
    pub(crate) fn fingerprint(&self, provider: &dyn Provider) -> Result<String> {
        let wanted = match self.adapter.rules.sends_once {
            true => serde_json::json!([
                self.adapter.name,
                provider.attempt(&steps::types(self.adapter, self.request.settings, provider)?.concat())
            ]),
            false => serde_json::json!([
                self.adapter.name,
                route::snapshot(self.adapter, self.request.settings),
                self.class()
            ]),
        };
        Ok(id::fingerprint(&[wanted.to_string().as_bytes()]))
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
        let provider = match order.adapter.kind {
            Kind::Standing(_) if order.fixed_id.is_some() => return Err(order.adapter.lacks("--lease-id")),
            Kind::Standing(resolve) => return self.stand(order, resolve(&order.request)?),
            Kind::Managed(_) => order.adapter.open(&order.request)?.expect("it is managed"),
        };
        if let Some(lease_id) = order.fixed_id {
            return self.create_fixed(order, &*provider, lease_id);
        }
        // Held while the new lease is made, so that two commands at once come to share one.
        let checkout = id::fingerprint(&[order.request.checkout.as_os_str().as_encoded_bytes()]);
        let is_reuse = order.may_reuse;
        let _one_at_a_time =
            is_reuse.then(|| self.lock(&format!("reuse-{checkout}"), Lock::Create)).transpose()?;
        if let Some(held) = is_reuse.then(|| self.reusable(order, &*provider)).transpose()?.flatten() {
            return Ok(held);
        }
        (order.check)()?;
        let attempt = || self.create(order, &*provider, &id::lease_id(fastrand::u64(..)));
        attempt().or_else(|error| match (error.kind, order.release) {
            (ErrorKind::Unreachable, Some(_)) if !order.adapter.rules.sends_once => {
                self.caller.notify(Notice::Warning(format!("{}; replacing it once", error.cause)));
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
            if order.release.is_none() {
                claim.set_release(None);
                claim.slug.clone_from(&fresh.slug);
            }
            Ok((claim.clone(), users))
        })?;
        Held::new(self, users, false, None)
    }

    fn reusable(&self, order: &Order, provider: &dyn Provider) -> Result<Option<Held>> {
        let (now, fingerprint, scope) = (SystemTime::now(), order.fingerprint(provider)?, provider.scope()?);
        let is_fit = |claim: &Claim| {
            let has_time =
                claim.labels.end_of_life().is_some_and(|end| end > now + LEAST_LIFE_LEFT.min(order.ttl / 2));
            (claim.release, claim.labels.get("reuse_key"), &claim.route.scope)
                == (order.release, &*fingerprint, &scope)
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
        let is_safe = provider.is_idempotent() || order.adapter.rules.sends_once;
        if !(order.adapter.features.contains(&Feature::FixedLeaseId) || provider.coordinator().is_some())
            || !is_safe
        {
            return Err(order.adapter.lacks("--lease-id, as it is set up"));
        }
        if !id::is_canonical_lease_id(lease_id) {
            return Err(ErrorKind::Usage
                .error(format!("{lease_id:?} is no lease id"))
                .hint("use cbx_ and 12 lowercase hex digits"));
        }
        self.create(order, provider, lease_id)
    }
}
