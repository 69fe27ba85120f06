//! The provider contract, and the registry of adapters.

mod local;
mod ssh;

use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use crabbox_core::settings::{Setting, Settings, Shape, Source};
use crabbox_core::{ErrorKind, Result, id};
use crabbox_link::Transport;

static ADAPTERS: [&Adapter; 2] = [&local::ADAPTER, &ssh::ADAPTER];

pub static PROVIDER: Setting = Setting::new("provider", Shape::Text, "Where to run: local or ssh")
    .alias("broker.provider")
    .variable("CRABBOX_PROVIDER")
    .flag("provider")
    .needs_trust(|name| named(name).is_some_and(|adapter| adapter.is_this_machine));
static WORK_ROOT: Setting =
    Setting::new("workRoot", Shape::Text, "The folder on a remote runner that holds workspaces")
        .variable("CRABBOX_WORK_ROOT");

pub struct Adapter {
    pub name: &'static str,
    aliases: &'static [&'static str],
    settings: &'static [&'static Setting],
    /// Giving this setting on the command line or in the environment selects the adapter.
    implied_by: Option<&'static Setting>,
    is_this_machine: bool,
    pub resolve: fn(&Request) -> Result<Lease>,
}

/// Where this user's files are.
#[derive(Clone, Debug)]
pub struct Folders {
    pub home: PathBuf,
    pub config: PathBuf,
    pub state: PathBuf,
    pub cache: PathBuf,
}

pub struct Request<'a> {
    pub settings: &'a Settings,
    pub folders: &'a Folders,
    pub checkout: &'a Path,
}

/// A machine that is ours to use.
#[derive(Clone, Debug)]
pub struct Lease {
    pub id: String,
    pub slug: String,
    pub transport: Transport,
    /// Empty for the runner's default.
    pub work_root: String,
    /// What a claim records of it, by field name.
    pub details: Vec<(&'static str, String)>,
}

impl Request<'_> {
    fn checkout_fingerprint(&self) -> String {
        id::fingerprint(&[self.checkout.as_os_str().as_bytes()])
    }

    /// A path on this machine: from the home folder after `~/`, and else from the checkout.
    fn path(&self, setting: &Setting) -> Result<Option<PathBuf>> {
        let resolve = |text: &str| match Path::new(text).strip_prefix("~") {
            Ok(rest) => self.folders.home.join(rest),
            Err(_) => self.checkout.join(text),
        };
        Ok(self.settings.text(setting)?.map(resolve))
    }
}

pub fn settings() -> impl Iterator<Item = &'static Setting> {
    [&PROVIDER, &WORK_ROOT].into_iter().chain(ADAPTERS.iter().flat_map(|adapter| adapter.settings).copied())
}

fn named(name: &str) -> Option<&'static Adapter> {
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
            let names = ADAPTERS.map(|adapter| adapter.name).join(" or ");
            let cause = format!("{source} asks for the provider {name:?}, which this version lacks");
            ErrorKind::Usage.error(cause).hint(format!("pass --provider with {names}"))
        };
        return Ok((named(name).ok_or_else(unknown)?, true));
    }
    let is_implied = |adapter: &&Adapter| {
        let source = adapter.implied_by.and_then(|setting| settings.source(setting));
        matches!(source, Some(Source::Flag(_) | Source::Variable(_)))
    };
    Ok(ADAPTERS.into_iter().find(is_implied).map_or((&local::ADAPTER, false), |adapter| (adapter, true)))
}

/// Folders that providers fill on this machine, and that must never sync.
pub fn own_folder(request: &Request) -> Option<PathBuf> {
    request.path(&local::WORK_ROOT).ok().flatten()
}
