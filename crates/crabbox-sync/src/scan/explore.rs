//! Watching every folder in which a file could come to sync, and finding the new files there.

use std::fs;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::Path;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use bstr::{BStr, BString, ByteSlice};
use crabbox_core::Result;
use crabbox_runner::watch::Watcher;

use super::Scan;
use super::repository::{positions, positions_below};
use crate::git::{Checkout, GITLINK, Indexed};

/// A watcher that turns itself off at its first failure, after which every refresh is a scan.
#[derive(Default)]
pub(super) struct Watch {
    pub watcher: Option<Watcher>,
    pub failure: OnceLock<String>,
    /// A file has gained a name. Its other one may sync too, and got no event.
    pub has_new_link: AtomicBool,
}

impl Watch {
    pub fn none() -> Self {
        Self::default()
    }

    pub fn new(checkout: &Checkout) -> Self {
        let failed = |reason: String| Self { failure: reason.into(), ..Self::default() };
        // There, an event may spell a name differently from the index.
        if checkout.config.switch("core.ignorecase") == Some(true) {
            return failed("core.ignoreCase is set".into());
        }
        match Watcher::new(&checkout.root) {
            Ok(watcher) => Self { watcher: Some(watcher), ..Self::default() },
            Err(cause) => failed(cause.to_string()),
        }
    }

    /// Hands the watches back, since the user's editor needs some too.
    pub fn give_up_if_failed(&mut self) {
        self.watcher.take_if(|_| self.failure.get().is_some());
        self.has_new_link.store(false, Relaxed);
    }

    fn active(&self) -> Option<&Watcher> {
        self.watcher.as_ref().filter(|_| self.failure.get().is_none())
    }

    /// Returns whether the folder is there, and watched.
    pub fn add(&self, folder: &Path, label: &[u8]) -> bool {
        let added = self.active().map(|watcher| watcher.add(folder, label));
        added.is_some_and(|added| added.map_err(|cause| self.failure.set(cause.to_string())) == Ok(true))
    }

    pub fn distrust(&self, path: &BStr) {
        if self.active().is_some_and(|watcher| watcher.distrust(path)) {
            self.has_new_link.store(true, Relaxed);
        }
    }

    /// Watches the index and the refs. Their labels start with `/POSITION/`, as no path in a checkout does.
    pub fn git(&self, checkout: &Checkout, position: usize) {
        let (own, common) = (&checkout.git_folder, &checkout.common_folder);
        self.add(own, format!("/{position}/").as_bytes());
        self.add(common, format!("/{position}/{}", if own == common { "" } else { "common/" }).as_bytes());
        let mut folders = vec![common.join("refs"), common.join("reftable"), own.join("reftable")];
        while let Some(folder) = folders.pop() {
            if self.add(&folder, format!("/{position}/refs/").as_bytes()) {
                let entries = fs::read_dir(folder).into_iter().flatten().flatten();
                let inner = entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()));
                folders.extend(inner.map(|entry| entry.path()));
            }
        }
    }
}

pub(super) struct Explorer<'a> {
    pub scan: &'a Scan,
    pub checkout: &'a Checkout,
    pub prefix: &'a [u8],
    pub index: &'a [Indexed],
    pub is_tracked: bool,
}

/// A path, and whether it is a folder.
pub(super) type Candidate = (BString, bool);

impl Explorer<'_> {
    pub fn watch_all(&self) -> Result<()> {
        self.explore(self.enter(self.prefix, false), false).map(drop)
    }

    /// Watches the folders among and below the candidates. Returns the untracked files that sync, if they
    /// are wanted, and every `.git` that it meets.
    pub fn explore(&self, mut level: Vec<Candidate>, wants_files: bool) -> Result<Vec<BString>> {
        let (rules, mut files) = (&self.scan.rules, Vec::new());
        while !level.is_empty() {
            let mut doubtful = Vec::new();
            // Git is asked only where the index cannot tell, and then once for a whole level.
            while let Some((path, is_folder)) = level.pop() {
                let indexed = positions(self.index, &path).next().map(|at| &self.index[at]);
                if path.ends_with(b"/.git") || path == ".git" {
                    files.push(path);
                } else if !is_folder {
                    doubtful
                        .extend((indexed.is_none() && rules.selects(&path, false)).then_some((path, false)));
                } else if indexed.is_some_and(|entry| entry.mode == GITLINK) {
                    self.scan.watch.add(&self.scan.path(&path), &[&path[..], b"/"].concat());
                } else if !positions_below(self.index, &path).is_empty() {
                    if rules.may_select_below(&path, self.is_tracked) {
                        level.extend(self.enter(&[&path[..], b"/"].concat(), wants_files));
                    }
                } else if rules.may_select_below(&path, false) {
                    doubtful.push((path, true));
                }
            }
            let ignored =
                self.checkout.ignored(doubtful.iter().map(|(path, _)| &path[self.prefix.len()..]))?;
            for (path, is_folder) in doubtful {
                match (ignored.contains(path[self.prefix.len()..].as_bstr()), is_folder) {
                    (true, _) => {}
                    (false, true) => level.extend(self.enter(&[&path[..], b"/"].concat(), wants_files)),
                    (false, false) => files.push(path),
                }
            }
        }
        Ok(files)
    }

    /// Watches a folder, given with its final slash, and only then lists it.
    fn enter(&self, label: &[u8], wants_files: bool) -> Vec<Candidate> {
        let folder = self.scan.path(label.strip_suffix(b"/").unwrap_or(label));
        if !self.scan.watch.add(&folder, label) {
            return Vec::new();
        }
        let entries = fs::read_dir(folder).into_iter().flatten().flatten();
        let candidates = entries.filter_map(|entry| {
            let is_folder = entry.file_type().ok()?.is_dir();
            (is_folder || wants_files)
                .then(|| ([label, &entry.file_name().into_vec()].concat().into(), is_folder))
        });
        candidates.collect()
    }

    /// Whether a `.git` stands between the repository's root and the path.
    pub fn is_in_other_repository(&self, path: &[u8]) -> bool {
        let mut folders =
            crabbox_runner::tree::ancestors(path).filter(|folder| folder.len() > self.prefix.len());
        folders.any(|folder| self.scan.root.join(std::ffi::OsStr::from_bytes(folder)).join(".git").exists())
    }
}
