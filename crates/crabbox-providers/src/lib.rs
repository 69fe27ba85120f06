//! The provider contract, and the registry of adapters.

mod bootstrap;
pub mod broker;
mod container;
mod contract;
mod external;
mod hetzner;
mod host_key;
mod images;
mod local;
mod machine;
mod machine0;
mod program;
mod sizes;
mod ssh;

use std::fmt::Display;
use std::path::PathBuf;

use crabbox_core::settings::{Setting, Settings, Shape, Source};
use crabbox_core::{Error, ErrorKind, Result};

pub use self::contract::{
    Adapter, Brokering, Caller, Endpoint, Feature, Folders, Identity, Kind, Machine, Pace, Power, Provider,
    Request, Standing,
};
pub use self::host_key::HostKey;
pub use self::images::{Images, Native, Presence, Progress, Saving};
pub use self::machine::{ARCH, CLASS, NETWORK, OS, SHAPE, TARGET, TYPE, asked_type};
pub use self::program::CREATE_TIMEOUT;
pub use self::sizes::{Class, Size, Sizing};

pub static ADAPTERS: [&Adapter; 6] = [
    &local::ADAPTER,
    &ssh::ADAPTER,
    &container::ADAPTER,
    &external::ADAPTER,
    &machine0::ADAPTER,
    &hetzner::ADAPTER,
];

pub static PROVIDER: Setting = Setting::new("provider", Shape::Text, "Where to run; see `crabbox providers`")
    .alias("broker.provider")
    .variable("CRABBOX_PROVIDER")
    .flag("provider")
    .needs_trust(|name| named(name).is_some_and(|adapter| adapter.features.contains(&Feature::ThisMachine)));
static WORK_ROOT: Setting =
    Setting::new("workRoot", Shape::Text, "The folder on a remote runner that holds workspaces")
        .variable("CRABBOX_WORK_ROOT");

impl Adapter {
    /// Its own, and the shared ones that it reads.
    pub fn all_settings(&self) -> impl Iterator<Item = &'static Setting> {
        self.settings.iter().chain(self.rules.borrowed).copied().chain([&WORK_ROOT]).chain(SHAPE)
    }

    /// Whether the repository chooses the image, whose programs then see whatever a run is given.
    pub fn has_repositorys_image(&self, settings: &Settings) -> bool {
        let is_image = |setting: &&Setting| setting.key.ends_with(".image") || setting.key == machine::OS.key;
        let mut sources = self.all_settings().filter(is_image).filter_map(|setting| settings.source(setting));
        self.features.contains(&Feature::Platforms)
            && sources.any(|source| matches!(source, Source::Repository(_)))
    }

    /// Its provider, or the coordinator that stands for that. `None` for a standing machine.
    pub fn open(&self, request: &Request) -> Result<Option<Box<dyn Provider>>> {
        let Kind::Managed(open) = self.kind else { return Ok(None) };
        self.broker(request.settings)?
            .map_or_else(|| open(request), |client| self.open_at(client, request))
            .map(Some)
    }

    pub fn lacks(&self, what: impl Display) -> Error {
        let error = ErrorKind::Usage.error(format!("the {} provider does not support {what}", self.name));
        error.hint(format!("`crabbox providers describe {}` shows what it has", self.name))
    }
}

pub fn settings() -> impl Iterator<Item = &'static Setting> {
    [&PROVIDER, &WORK_ROOT, &machine::TARGET, &machine::NETWORK]
        .into_iter()
        .chain(broker::SETTINGS)
        .chain(ADAPTERS.iter().flat_map(|adapter| adapter.settings).copied())
}

pub fn named(name: &str) -> Option<&'static Adapter> {
    let is_called = |adapter: &&Adapter| {
        adapter.aliases.iter().chain([&adapter.name]).any(|known| known.eq_ignore_ascii_case(name))
    };
    ADAPTERS.into_iter().find(is_called)
}

/// The adapter to use, and whether anything chose it.
pub fn select(settings: &Settings) -> Result<(&'static Adapter, bool)> {
    if let Some(name) = settings.text(&PROVIDER)? {
        let unknown = || {
            let source = settings.source(&PROVIDER).unwrap_or(&Source::Default);
            let names = ADAPTERS.map(|adapter| adapter.name).join(", ");
            let cause = format!("{source} asks for the provider {name:?}, which this version lacks");
            ErrorKind::Usage.error(cause).hint(format!("pass --provider with one of {names}"))
        };
        return Ok((named(name).ok_or_else(unknown)?, true));
    }
    let is_implied = |adapter: &&Adapter| {
        let source = adapter.implied_by.and_then(|setting| settings.source(setting));
        matches!(source, Some(Source::Flag(_) | Source::Variable(_)))
    };
    Ok(ADAPTERS.into_iter().find(is_implied).map_or((&local::ADAPTER, false), |adapter| (adapter, true)))
}

/// YAML or JSON gives a bare `22` or `true` a type, and here it is text.
fn text_of(value: &serde_json::Value) -> String {
    value.as_str().map_or_else(|| value.to_string(), String::from)
}

fn port(text: &str) -> Result<u16> {
    let error =
        ErrorKind::Usage.error(format!("{text:?} is not a port")).hint("give a number from 1 to 65535");
    text.parse().ok().filter(|&port| port != 0).ok_or(error)
}

/// Folders that providers fill on this machine, and that must never sync.
pub fn own_folder(request: &Request) -> Option<PathBuf> {
    request.path(&local::WORK_ROOT).ok().flatten()
}
