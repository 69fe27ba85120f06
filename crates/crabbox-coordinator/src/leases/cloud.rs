//! Reaching a lease's provider through the adapters that the CLI has too.

use std::path::Path;
use std::time::{Duration, Instant};

use crabbox_core::labels::{FLEET, Labels};
use crabbox_core::money::Micros;
use crabbox_core::settings::{Setting, Settings, Shape, Source, Value as SettingValue};
use crabbox_core::{Error, ErrorKind, Result};
use crabbox_link::Address;
use crabbox_providers::{
    ADAPTERS, Adapter, Brokering, CLASS, Caller, Folders, HostKey, Identity, Kind, Machine, Provider,
    Request, TARGET,
};
use serde_json::{Map, Value, json};

use super::stored::{Stored, Whereabouts};
use crate::app::App;
use crate::refusal::{Outcome, Refusal};

/// How long a provider that asks for patience gets.
const PATIENCE: Duration = Duration::from_secs(60);

pub struct Cloud {
    pub adapter: &'static Adapter,
    pub settings: Settings,
    pub provider: Box<dyn Provider>,
    pub brokering: &'static Brokering,
}

fn adapters() -> impl Iterator<Item = (&'static Adapter, &'static Brokering)> {
    ADAPTERS.into_iter().filter_map(|adapter| Some((adapter, adapter.rules.brokering?)))
}

/// Those that have their credentials.
pub fn configured() -> impl Iterator<Item = &'static str> {
    adapters().filter(|(_, brokering)| (brokering.missing)().is_empty()).map(|(adapter, _)| adapter.name)
}

pub fn check_variables() -> Result<()> {
    configured().try_for_each(|name| {
        let cloud = Cloud::open(name, &Map::new(), &[]).map_err(|it| ErrorKind::Usage.error(it.words()))?;
        (cloud.brokering.check)()
    })
}

pub fn adapter(name: &str) -> Outcome<(&'static Adapter, &'static Brokering)> {
    let known = || Vec::from_iter(adapters().map(|(adapter, _)| adapter.name)).join(", ");
    let found = adapters().find(|(adapter, _)| name.is_empty() || adapter.name == name);
    found.ok_or_else(|| Refusal::bad("invalid_provider", format!("this coordinator has only {}", known())))
}

pub fn as_text(value: &Value) -> String {
    match value {
        Value::Array(items) => Vec::from_iter(items.iter().map(as_text)).join(","),
        _ => value.as_str().map_or_else(|| value.to_string(), String::from),
    }
}

fn give(settings: &mut Settings, setting: &Setting, value: &Value, source: Source) -> Result<()> {
    let clears = *value == json!([]) && setting.shape == Shape::List && setting.is_clearable;
    let text = if clears { "none".into() } else { as_text(value) };
    let parsed: Option<SettingValue> =
        setting.parse(&text).map_err(|why| ErrorKind::Usage.error(format!("{}: {why}", setting.key)))?;
    parsed.into_iter().for_each(|value| settings.set(setting, value, source.clone()));
    Ok(())
}

impl Cloud {
    /// The adapter's variables here yield to a request's `fields`, and those to its `shape`.
    pub fn open(name: &str, fields: &Map<String, Value>, shape: &[(&Setting, &str)]) -> Outcome<Self> {
        let (adapter, brokering) = adapter(name)?;
        if let missing @ [_, ..] = &(brokering.missing)()[..] {
            let mut refusal = Refusal::new(
                424,
                "provider_not_configured",
                format!("the coordinator lacks {}", missing.join(", ")),
            );
            (refusal.body["provider"], refusal.body["missing"]) = (adapter.name.into(), missing.into());
            return Err(refusal);
        }
        let mut settings = Settings::with_defaults(&Vec::from_iter(adapter.all_settings().chain([
            &CLASS,
            &TARGET,
            &crabbox_providers::NETWORK,
        ])));
        let own = adapter.settings.iter().chain(brokering.fields.iter().map(|(_, setting)| setting));
        for (setting, name) in own.filter_map(|setting| Some((setting, setting.variable?))) {
            give(
                &mut settings,
                setting,
                &std::env::var(name).unwrap_or_default().into(),
                Source::Variable(name),
            )?;
        }
        for (setting, value) in
            brokering.fields.iter().filter_map(|(name, setting)| Some((setting, fields.get(*name)?)))
        {
            give(&mut settings, setting, value, Source::Claim)?;
        }
        shape
            .iter()
            .try_for_each(|(setting, text)| give(&mut settings, setting, &(*text).into(), Source::Claim))?;
        adapter.admit(&settings)?;
        // No adapter keeps a file for a coordinator.
        let (nowhere, caller) = (
            Path::new("/nonexistent"),
            &Caller { deadline: Some(Instant::now() + PATIENCE), ..Caller::default() },
        );
        let [home, config, state, cache, keys] = [nowhere; 5].map(Into::into);
        let (folders, Kind::Managed(open)) = (&Folders { home, config, state, cache, keys }, &adapter.kind)
        else {
            unreachable!("it makes machines")
        };
        let provider =
            open(&Request { settings: &settings, folders, checkout: nowhere, variables: None, caller })?;
        Ok(Self { adapter, settings, provider, brokering })
    }

    pub fn of(stored: &Stored) -> Outcome<Self> {
        Self::open(&stored.lease.provider, &stored.fields, &[])
    }

    /// The operator's rate, else the provider's, else the usual one.
    pub fn hourly(&self, app: &App, stored: &Stored, server_type: &str) -> i64 {
        let key = format!("{}:{}", self.adapter.name, server_type.to_lowercase());
        let warn = |error: &Error| {
            app.metrics.note("warn", "price.unknown", json!({ "type": key, "error": error.cause }))
        };
        let live = || self.provider.hourly_price(server_type).inspect_err(warn).ok().flatten();
        let cached = || {
            app.prices.get(
                format!("{key} {:?}", stored.fields.get("location")),
                live,
                (self.brokering.usual_price)(server_type),
            )
        };
        let Micros(price) = app.config.rates.get(&key).copied().unwrap_or_else(cached);
        // Far above any machine, and low enough that no sum overflows.
        price.min(10_000_000_000) as i64
    }
}

impl Stored {
    pub fn identity(&self, app: &App) -> Identity {
        let (lease, mut labels) = (&self.lease, Labels::default());
        let [created, expires] = [lease.created_at, self.end_of_life().unwrap_or(lease.expires_at)]
            .map(|time| (time.0 / 1000).to_string());
        let named = [
            ("crabbox", "true"),
            ("created_by", "crabbox"),
            (FLEET, &app.fleet),
            ("lease", &lease.id),
            ("slug", &lease.slug),
            ("provider", &lease.provider),
            ("provider_key", &lease.provider_key),
            ("owner", &lease.owner),
            ("profile", &lease.profile),
            ("class", &lease.class),
            ("server_type", &lease.server_type),
            ("target", &lease.target),
            ("state", "leased"),
            // A direct `cleanup` with the same token must leave it to us.
            ("keep", "true"),
            ("created_at", &created),
            ("expires_at", &expires),
            ("ttl_secs", &lease.ttl_seconds.to_string()),
        ];
        named.into_iter().for_each(|(name, value)| labels.set(name, value));
        labels.0.extend(lease.ssh_host_key.clone().map(|key| (HostKey::LABEL.into(), key)));
        Identity {
            lease_id: lease.id.clone(),
            slug: lease.slug.clone(),
            cloud_id: lease.cloud_id.clone(),
            labels,
            ..Identity::default()
        }
    }

    /// From here on, this machine and no other is the lease's.
    pub fn bind(&mut self, machine: &Machine) {
        let lease = &mut self.lease;
        (lease.cloud_id, lease.server_name) = (machine.cloud_id.clone(), machine.name.clone());
        (lease.server_id, self.machine) = (machine.cloud_id.parse().unwrap_or(0), Whereabouts::Bound);
        lease.region = machine.metadata["location"].as_str().map(String::from);
        if let Some(endpoint) = &machine.endpoint
            && let Address::Ssh(target) = &endpoint.address
        {
            (lease.host, lease.ssh_user) = (target.host.clone(), target.user.clone().unwrap_or_default());
            (lease.ssh_port, lease.work_root) =
                (target.port.unwrap_or(22).to_string(), endpoint.work_root.clone());
            lease.ssh_fallback_ports = Some(endpoint.fallback_ports.iter().map(u16::to_string).collect());
        }
    }
}
