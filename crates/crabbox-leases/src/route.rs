//! Reaching a claim's provider as it was reached then, whatever the settings are now.

use std::collections::BTreeMap;
use std::path::Path;

use crabbox_core::settings::{Reach, Setting, Settings, Shape, Source, Value};
use crabbox_core::{ErrorKind, Result, id};
use crabbox_providers::{Adapter, CLASS, Endpoint, Kind, Provider, Request, SHAPE, TARGET, TYPE};

use crate::claim::Claim;
use crate::store::Leases;

impl Claim {
    /// Whether it holds the settings that it was made with, and so needs no others.
    pub fn has_route(&self) -> bool {
        self.route.settings.is_some()
    }

    pub fn adapter(&self) -> Result<&'static Adapter> {
        crabbox_providers::named(&self.provider).ok_or_else(|| {
            let cause =
                format!("{} is on {:?}, a provider that this version lacks", self.lease_id, self.provider);
            ErrorKind::Usage.error(cause).hint("use the program that made it")
        })
    }

    /// Refuses a flag that asks for another machine than this lease has.
    ///
    /// Where the provider has selectors of its own, all only choose a new machine. Returns those that are passed over.
    pub fn admit(&self, settings: &Settings) -> Result<Vec<String>> {
        if let Some(adapter) = self.adapter().ok().filter(|adapter| adapter.rules.sizing.is_some()) {
            adapter.admit(settings)?;
            let given = adapter
                .all_settings()
                .chain([&CLASS])
                .filter(|it| it.reach == Reach::Creation && settings.is_flag(it));
            return Ok(given.filter_map(|setting| Some(format!("--{}", setting.flag?))).collect());
        }
        let routed = |setting: &Setting| {
            self.route.settings.as_ref().and_then(|it| it.get(setting.key)?.as_str()).unwrap_or_default()
        };
        let labelled = [(&CLASS, "class"), (&TYPE, "server_type"), (&TARGET, "target")];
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
        Ok(Vec::new())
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
    let own = declared
        .iter()
        .filter_map(|setting| Some((*setting, claim.route.settings.as_ref()?.get(setting.key)?)));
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

/// Of the settings that a lease which exists still follows. Empty if the adapter has none.
pub(crate) fn basis(adapter: &Adapter, settings: &Settings) -> String {
    let live = adapter.all_settings().filter(|setting| setting.reach == Reach::Live);
    let values =
        Vec::from_iter(live.filter_map(|setting| Some(settings.layers(setting).last()?.0.to_string())));
    if values.is_empty() { String::new() } else { id::fingerprint(&[values.join("\0").as_bytes()]) }
}

impl Leases {
    /// A claim that another implementation wrote has no route, and goes by the `current` settings.
    fn with_request<T>(
        &self,
        claim: &Claim,
        current: Option<&Settings>,
        work: impl FnOnce(&Adapter, &Request) -> Result<T>,
    ) -> Result<T> {
        let adapter = claim.adapter()?;
        let checkout =
            Path::new(if claim.route.root.is_empty() { &claim.repo_root } else { &claim.route.root });
        let mut restored = restore(adapter, claim);
        for (setting, current) in adapter.all_settings().filter_map(|setting| Some((setting, current?))) {
            let is_in = |root: &Path| self.caller.checkout.as_deref() == Some(root);
            let Some((value, _)) = current.layers(setting).last() else { continue };
            let text = value.to_string();
            // It would be taken from a folder for which it was never approved.
            let is_astray = (setting.needs_trust)(&text)
                && text.contains('/')
                && !text.starts_with(['/', '~'])
                && !is_in(checkout);
            let counts = match setting.reach {
                Reach::Live => current.is_given(setting) && !is_astray,
                Reach::Current => current.is_given(setting) || is_in(claim.repo_root.as_ref()),
                Reach::Recorded | Reach::Creation => false,
            };
            if counts {
                current.approved(setting)?;
                restored.set(setting, value.clone(), Source::Claim);
            }
        }
        let settings =
            current.filter(|_| !claim.has_route() && adapter.claim_fields.is_empty()).unwrap_or(&restored);
        let variables = claim.has_route().then_some(&claim.route.variables);
        work(
            adapter,
            &Request { settings, folders: &self.folders, checkout, variables, caller: &self.caller },
        )
    }

    /// Records the values that are each command's own, for a warden that has to finish this command's work.
    pub(crate) fn note_current(&self, claim: &mut Claim, current: Option<&Settings>) -> Result<()> {
        let own = self.with_request(claim, current, |adapter, request| {
            let own = adapter.settings.iter().filter(|setting| setting.reach == Reach::Current);
            own.map(|it| Ok((it.key.to_owned(), request.settings.text(it)?.into())))
                .collect::<Result<Vec<_>>>()
        })?;
        claim.route.settings.iter_mut().for_each(|recorded| recorded.extend(own.clone()));
        Ok(())
    }

    pub(crate) fn live_basis(&self, claim: &Claim, current: Option<&Settings>) -> Result<String> {
        self.with_request(claim, current, |adapter, request| Ok(basis(adapter, request.settings)))
    }

    /// `None` for a standing machine.
    pub fn provider(&self, claim: &Claim, current: Option<&Settings>) -> Result<Option<Box<dyn Provider>>> {
        self.with_request(claim, current, |adapter, request| {
            let client = self.caller.coordinator.clone().filter(|client| client.url == claim.route.broker);
            let provider = match client {
                Some(client) => Some(adapter.open_at(client.sent_by(claim.route.sender.as_ref()), request)?),
                None if claim.is_brokered() => {
                    let cause = format!(
                        "{} is from the coordinator {}, which is not set here",
                        claim.lease_id, claim.route.broker
                    );
                    return Err(ErrorKind::Usage
                        .error(cause)
                        .hint("set CRABBOX_COORDINATOR to it, with its token"));
                }
                None => adapter.open(request)?,
            };
            let Some(provider) = provider else { return Ok(None) };
            if !claim.route.scope.is_empty() && provider.scope()? != claim.route.scope {
                let cause = format!(
                    "{} was made on another {} account or engine than this one",
                    claim.lease_id, adapter.name
                );
                return Err(ErrorKind::NotFound
                    .error(cause)
                    .hint("run this with the environment that made it"));
            }
            Ok(Some(provider))
        })
    }

    pub(crate) fn standing_endpoint(&self, claim: &Claim, current: &Settings) -> Result<Endpoint> {
        self.with_request(claim, Some(current), |adapter, request| match adapter.kind {
            Kind::Standing(resolve) => resolve(request).map(|standing| standing.endpoint),
            Kind::Managed(_) => unreachable!("that has a provider"),
        })
    }
}
