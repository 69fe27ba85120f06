//! The folder that Crabbox was started in: its checkout, its settings, and what syncs from it.

use std::path::PathBuf;

use bstr::BString;
use crabbox_core::settings::Settings;
use crabbox_core::{Context, Error, ErrorKind, Result};
use crabbox_leases::Leases;
use crabbox_providers::{Folders, Request};
use crabbox_sync::{Checkout, Limits, Rule, Rules, Scan, Size};

use crate::config::{self, keys};
use crate::go_flags::SettingFlags;
use crate::ui::Ui;

pub struct Project {
    pub current: PathBuf,
    /// The checkout's root, or the current folder outside Git.
    pub root: PathBuf,
    /// Why there is no checkout, if there is none.
    outside_git: Option<Error>,
    pub folders: Folders,
    pub settings: Settings,
}

impl Project {
    pub fn open(flags: &SettingFlags, ui: &Ui) -> Result<Self> {
        let current = std::env::current_dir().context(ErrorKind::Usage, || "find the current folder")?;
        let found = Checkout::likely_root(&current).map(PathBuf::from);
        let (root, outside_git) = match found.map_or_else(|| Checkout::find(&current).map(|it| it.root), Ok) {
            Ok(root) => (root, None),
            Err(error) => (current.clone(), Some(error)),
        };
        let folders = config::folders()?;
        let settings = config::load(&folders, &root, flags, ui)?;
        for claim in Leases::new(&folders).rouse_wardens() {
            ui.warn(format!("{} is not released yet: {}", claim.lease_id, claim.release_error));
        }
        Ok(Self { current, root, outside_git, folders, settings })
    }

    pub fn request(&self) -> Request<'_> {
        Request { settings: &self.settings, folders: &self.folders, checkout: &self.root, variables: None }
    }

    pub fn leases(&self) -> Leases {
        Leases::new(&self.folders)
    }

    pub fn workspace_name(&self) -> BString {
        Checkout::workspace_name(self.checkout().ok().as_ref(), &self.root)
    }

    pub fn checkout(&self) -> Result<Checkout> {
        Checkout::find(&self.root)
    }

    pub fn rules(&self) -> Result<Rules> {
        self.outside_git.clone().map_or(Ok(()), Err)?;
        let rules =
            |setting| self.settings.list(setting).map(|(text, source)| Rule::new(text, source)).collect();
        let workspaces = crabbox_providers::own_folder(&self.request());
        let own = [&self.folders.state, &self.folders.cache].into_iter().chain(&workspaces);
        let own: Vec<_> = own.map(PathBuf::as_path).collect();
        Rules::load(&self.root, rules(&keys::EXCLUDE), rules(&keys::INCLUDE), &own)
    }

    pub fn scan(&self) -> Result<Scan> {
        Scan::new(&self.checkout()?, self.rules()?)
    }

    pub fn limits(&self) -> Limits {
        let count = |setting| self.settings.count(setting).unwrap_or(u64::MAX);
        Limits {
            warn: Size { files: count(&keys::WARN_FILES), bytes: count(&keys::WARN_BYTES) },
            fail: Size { files: count(&keys::FAIL_FILES), bytes: count(&keys::FAIL_BYTES) },
            allow_large: self.settings.switch(&keys::ALLOW_LARGE),
            allow_mass_deletion: std::env::var_os("CRABBOX_ALLOW_MASS_DELETIONS")
                .is_some_and(|value| value == "1"),
        }
    }
}
