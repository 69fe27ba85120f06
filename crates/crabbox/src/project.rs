//! The folder that Crabbox was started in: its checkout, its settings, and what syncs from it.

use std::cell::Cell;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use bstr::BString;
use crabbox_core::settings::{Settings, Source, Value};
use crabbox_core::{Context, Error, ErrorKind, Result};
use crabbox_leases::{Claim, Leases};
use crabbox_providers::{Caller, Folders, Request, broker};
use crabbox_sync::{Checkout, Limits, Rule, Rules, Scan, Size};

use crate::commands::run::notices::Notices;
use crate::config::{self, keys};
use crate::go_flags::SettingFlags;
use crate::recipe::pull_request::FreshCheckout;
use crate::ui::Ui;

pub struct Project {
    pub current: PathBuf,
    /// The checkout's root, or the current folder outside Git.
    pub root: PathBuf,
    /// A pull request's checkout, which syncs in place of `root` and has no say in anything else.
    pull_request: Option<FreshCheckout>,
    /// Why there is no checkout, if there is none.
    outside_git: Option<Error>,
    pub folders: Folders,
    pub settings: Settings,
    pub caller: Caller,
}

pub fn current_folder() -> Result<PathBuf> {
    std::env::current_dir().context(ErrorKind::Usage, || "find the current folder")
}

pub fn find_root(folder: &Path) -> Result<PathBuf> {
    let found = Checkout::likely_root(folder).map(PathBuf::from);
    found.map_or_else(|| Checkout::find(folder).map(|it| it.root), Ok)
}

impl Project {
    pub fn open(flags: &SettingFlags, ui: &Ui) -> Result<Self> {
        Self::for_job(None, flags, ui)
    }

    pub fn for_job(job: Option<&str>, flags: &SettingFlags, ui: &Ui) -> Result<Self> {
        Self::with(ui, |folders, root| config::load(folders, root, job, flags, ui))
    }

    /// A mistake in a config file must not keep a machine running, and a claim knows its own settings.
    pub fn for_claims(flags: &SettingFlags, ui: &Ui) -> Result<Self> {
        let has_files = Cell::new(true);
        let mut project =
            Self::with(ui, |folders, root| match config::load(folders, root, None, flags, ui) {
                Err(error) if Leases::new(folders).all().0.iter().all(Claim::has_route) => {
                    has_files.set(false);
                    config::load_without_files(folders, root, flags, ui).inspect(|_| ui.warn(error.cause))
                }
                loaded => loaded,
            })?;
        if !has_files.get() {
            project.caller.checkout = None;
            project.caller.coordinator = config::coordinator_for(&project.folders, &project.root);
        }
        Ok(project)
    }

    fn with(ui: &Ui, load: impl Fn(&Folders, &Path) -> Result<Settings>) -> Result<Self> {
        let current = current_folder()?;
        let (root, outside_git) = match find_root(&current) {
            Ok(root) => (root, None),
            Err(error) => (current.clone(), Some(error)),
        };
        let folders = config::folders()?;
        let settings = load(&folders, &root)?;
        for claim in Leases::new(&folders).rouse_wardens() {
            ui.warn(format!("{} is not released yet: {}", claim.lease_id, claim.release_error));
        }
        Leases::new(&folders).rouse_couriers();
        let coordinator = broker::client(&settings)
            .inspect_err(|error| ui.warn(format!("ignoring the coordinator: {error}")));
        let caller = Caller {
            checkout: Some(root.clone()),
            coordinator: coordinator.ok().flatten(),
            ..Caller::default()
        };
        let mut project = Self { current, root, pull_request: None, outside_git, folders, settings, caller };
        project.report_to(ui, false);
        Ok(project)
    }

    /// Has what providers and the lease engine say drawn.
    pub fn report_to(&mut self, ui: &Ui, is_verbose: bool) {
        let ui = ui.clone();
        self.caller.listener = Some(Arc::new(move |notice| Notices::new(&ui, is_verbose).show(notice)));
    }

    pub fn sync_from(&mut self, checkout: FreshCheckout) {
        // A link would go on watching a folder that is about to be removed.
        self.settings.set(&keys::LINK, Value::Switch(false), Source::Flag("fresh-pr"));
        (self.pull_request, self.outside_git) = (Some(checkout), None);
    }

    /// The folder that syncs.
    pub fn tree(&self) -> &Path {
        self.pull_request.as_ref().map_or(&self.root, |checkout| &checkout.root)
    }

    pub fn request(&self) -> Request<'_> {
        Request {
            settings: &self.settings,
            folders: &self.folders,
            checkout: &self.root,
            variables: None,
            caller: &self.caller,
        }
    }

    pub fn leases(&self) -> Leases {
        Leases::new(&self.folders).for_caller(self.caller.clone())
    }

    pub fn workspace_name(&self) -> BString {
        Checkout::workspace_name(self.checkout().ok().as_ref(), &self.root)
    }

    pub fn checkout(&self) -> Result<Checkout> {
        Checkout::find(self.tree())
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
