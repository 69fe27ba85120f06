//! Reaching a claim's provider as it was reached then, whatever the settings are now.

use std::collections::BTreeMap;
use std::path::Path;

use crabbox_core::settings::{Setting, Settings, Shape, Source, Value};
use crabbox_core::{ErrorKind, Result};
use crabbox_providers::{Adapter, Endpoint, Kind, Provider, Request, SHAPE, TARGET, TYPE};

use crate::claim::Claim;
use crate::store::Leases;

impl Claim {
    /// Whether it holds the settings that it was made with, and so needs no others.
    pub fn has_route(&self) -> bool {
        self.route.is_some()
    }

    /// Refuses a flag that asks for another machine than this lease has.
    pub fn admit(&self, settings: &Settings, class: &Setting) -> Result<()> {
        let routed = |setting: &Setting| {
            self.route.as_ref().and_then(|it| it.get(setting.key)?.as_str()).unwrap_or_default()
        };
        let labelled = [(class, "class"), (&TYPE, "server_type"), (&TARGET, "target")];
        let labelled = labelled.into_iter().map(|(setting, label)| (setting, self.labels.get(label)));
        for (setting, has) in labelled.chain(SHAPE.map(|setting| (setting, routed(setting)))) {
            let (Some(flag @ Source::Flag(_)), Some(wanted)) =
                (settings.source(setting), settings.text(setting)?)
            else {
                continue;
            };
            if !has.is_empty() && !has.eq_ignore_ascii_case(wanted) {
                let error = ErrorKind::Usage
                    .error(format!("{flag} asks for {wanted}, and lease {} has {has}", self.slug));
                return Err(error.hint("leave that flag out, or make a new lease"));
            }
            crabbox_providers::named(&self.provider).map(|adapter| adapter.admit(settings)).transpose()?;
        }
        Ok(())
    }

    /// Whether a machine was made for it. So it is taken to be on a provider that we lack.
    pub fn is_managed(&self) -> bool {
        crabbox_providers::named(&self.provider)
            .is_none_or(|adapter| matches!(adapter.kind, Kind::Managed(_)))
    }
}

/// The adapter's settings that are not at their defaults.
pub(crate) fn snapshot(adapter: &Adapter, settings: &Settings) -> BTreeMap<String, serde_json::Value> {
    let values = adapter.all_settings().filter_map(|setting| {
        let value = match settings.layers(setting).last()? {
            (_, Source::Default) => return None,
            (Value::List(items), _) => items.clone().into(),
            (value, _) => value.to_string().into(),
        };
        Some((setting.key.to_owned(), value))
    });
    values.collect()
}

fn restore(adapter: &Adapter, claim: &Claim) -> Settings {
    let declared: Vec<_> = adapter.all_settings().collect();
    let mut settings = Settings::with_defaults(&declared);
    let own = declared.iter().filter_map(|setting| Some((*setting, claim.route.as_ref()?.get(setting.key)?)));
    let fields = adapter
        .claim_fields
        .iter()
        .filter_map(|(field, setting)| Some((*setting, claim.others.get(*field)?)));
    for (setting, stored) in fields.chain(own) {
        let value = match setting.shape {
            Shape::Words | Shape::List => serde_json::from_value(stored.clone()).ok().map(Value::List),
            _ => stored.as_str().and_then(|text| setting.parse(text).ok().flatten()),
        };
        value.into_iter().for_each(|value| settings.set(setting, value, Source::Claim));
    }
    settings
}

impl Leases {
    /// A claim that another implementation wrote has no route, and goes by the `current` settings.
    fn with_request<T>(
        &self,
        claim: &Claim,
        current: Option<&Settings>,
        work: impl FnOnce(&Adapter, &Request) -> Result<T>,
    ) -> Result<T> {
        let adapter = crabbox_providers::named(&claim.provider).ok_or_else(|| {
            let error = ErrorKind::Usage.error(format!(
                "lease {} is on {:?}, a provider that this version lacks",
                claim.lease_id, claim.provider
            ));
            error.hint("use the program that made it")
        })?;
        let restored = restore(adapter, claim);
        let settings = current.filter(|_| claim.route.is_none()).unwrap_or(&restored);
        let settings = if adapter.claim_fields.is_empty() { settings } else { &restored };
        let checkout =
            Path::new(if claim.route_root.is_empty() { &claim.repo_root } else { &claim.route_root });
        let variables = claim.route.as_ref().map(|_| &claim.route_variables);
        work(adapter, &Request { settings, folders: &self.folders, checkout, variables })
    }

    /// `None` for a standing machine.
    pub fn provider(&self, claim: &Claim, current: Option<&Settings>) -> Result<Option<Box<dyn Provider>>> {
        self.with_request(claim, current, |adapter, request| {
            let Kind::Managed(open) = adapter.kind else { return Ok(None) };
            let provider = open(request)?;
            if !claim.route_scope.is_empty() && provider.scope()? != claim.route_scope {
                let cause = format!(
                    "lease {} was made on another {} account or engine than this one",
                    claim.lease_id, adapter.name
                );
                return Err(ErrorKind::NotFound
                    .error(cause)
                    .hint("run this with the environment that made it"));
            }
            Ok(Some(provider))
        })
    }

    /// Asks afresh where the machine is.
    pub fn locate(&self, claim: &Claim, current: Option<&Settings>) -> Result<Endpoint> {
        let Some(provider) = self.provider(claim, current)? else {
            return self.with_request(claim, current, |adapter, request| match adapter.kind {
                Kind::Standing(resolve) => resolve(request).map(|standing| standing.endpoint),
                Kind::Managed(_) => unreachable!("that has a provider"),
            });
        };
        if provider.find(&claim.identity())?.is_none() {
            let error = ErrorKind::NotFound.error(format!("the machine of lease {} is gone", claim.lease_id));
            return Err(error.hint(format!("`crabbox stop {}` drops its claim", claim.lease_id)));
        }
        provider.endpoint(&claim.identity())
    }
}
