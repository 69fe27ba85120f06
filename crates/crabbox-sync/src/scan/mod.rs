//! The checkout as it is now: Git's file set less the excludes, through every submodule.

mod explore;
mod refresh;
mod repository;

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::{io, thread};

use bstr::{BStr, BString, ByteSlice};
use crabbox_core::{Context, Error, ErrorKind, Result};
use crabbox_runner::folder::{Access, Cursor};
use crabbox_runner::git::IndexEntry;
use crabbox_runner::parallel::{join, map_slices};
use crabbox_runner::stamp::{Metadata, Time, Witnesses};
use crabbox_runner::tree::{Kind, Tree, ancestors};
use xxhash_rust::xxh3::xxh3_64;

use self::explore::{Explorer, Watch};
pub(crate) use self::repository::{Found, Repository, State, Tracked};
use crate::git::{Checkout, GITLINK, Indexed, Refs, read_index, records};
use crate::rules::Rules;

pub struct Scan {
    pub(crate) root: PathBuf,
    pub(crate) rules: Rules,
    /// The checkout itself comes first.
    pub(crate) repositories: Vec<Repository>,
    /// What may have changed since the last sync, each with whether it was as indexed then. `None` is anything.
    pub(crate) touched: Option<BTreeMap<BString, bool>>,
    /// Each repository's position, by its prefix.
    owners: BTreeMap<BString, usize>,
    watch: Watch,
    /// Paths that have changed with no event.
    overlooked: BTreeSet<BString>,
    /// Git's settings and ignore files that are not in the checkout.
    settings: Witnesses,
    pub(crate) long_notes: crate::mirror::LongNotes,
}

/// Each path's hash, with that of its metadata.
#[derive(PartialEq)]
pub struct Signature(Vec<(u64, u64)>);

impl Signature {
    pub fn changes_since(&self, earlier: &Self) -> usize {
        let [now, then] = [self, earlier].map(|signature| HashSet::<_>::from_iter(&signature.0));
        now.symmetric_difference(&then).map(|(path, _)| path).collect::<HashSet<_>>().len()
    }
}

impl Scan {
    pub fn new(checkout: &Checkout, rules: Rules) -> Result<Self> {
        Self::with(checkout, rules, Watch::none())
    }

    /// A scan that `refresh` can bring up to date for the cost of what has changed.
    pub fn watched(checkout: &Checkout, rules: Rules) -> Result<Self> {
        Self::with(checkout, rules, Watch::new(checkout))
    }

    fn with(checkout: &Checkout, rules: Rules, watch: Watch) -> Result<Self> {
        let (repositories, touched, owners, settings, overlooked) = Default::default();
        let mut scan = Self {
            root: checkout.root.clone(),
            rules,
            repositories,
            touched,
            owners,
            watch,
            settings,
            overlooked,
            long_notes: Default::default(),
        };
        scan.add(checkout.clone(), BString::default(), true)?;
        scan.owners = scan.repositories.iter().map(|repository| repository.prefix.clone()).zip(0..).collect();
        scan.watch.give_up_if_failed();
        Ok(scan)
    }

    pub fn checkout(&self) -> &Checkout {
        &self.repositories[0].checkout
    }

    /// Everything that syncs, in path order.
    pub(crate) fn found(&self) -> Vec<(&BStr, &Found)> {
        let count = self.repositories.iter().map(|it| it.tracked.index.len() + it.untracked.len());
        let mut all = Vec::with_capacity(count.sum());
        for repository in &self.repositories {
            all.extend(repository.tracked.present().map(|(entry, found)| (entry.path.as_bstr(), found)));
            all.extend(repository.untracked.iter().map(|(path, found)| (path.as_bstr(), found)));
        }
        all.sort_by_key(|&(path, _)| path);
        // A conflict has several entries for one path.
        all.dedup_by_key(|&mut (path, _)| path);
        all
    }

    /// The position of the innermost repository that has the path in it.
    pub(crate) fn owner(&self, path: &[u8]) -> usize {
        let mut prefixes = ancestors(path).rev().map(|folder| path[..=folder.len()].as_bstr());
        prefixes.find_map(|prefix| self.owners.get(prefix).copied()).unwrap_or(0)
    }

    pub(crate) fn get(&self, path: &[u8]) -> Option<&Found> {
        let repository = &self.repositories[self.owner(path)];
        repository.tracked.state(path).and_then(State::found).or(repository.untracked.get(path.as_bstr()))
    }

    /// Changes when a file that syncs does, and not when Git merely looks at it.
    pub fn signature(&self) -> Signature {
        Signature(self.found().into_iter().map(|(path, found)| (xxh3_64(path), found.index_stamp)).collect())
    }

    /// Names the synced files in a tree by their paths, permissions and content, whatever else it holds.
    pub fn digest(&self, tree: &Tree) -> String {
        let git_folders = self.repositories.iter().map(|repository| repository.full_path(b".git"));
        let others: Vec<_> = git_folders.chain([".crabbox/scripts".into()]).collect();
        format!("{:032x}", tree.id_without(&others).0)
    }

    /// Drops what is known of how the touched files compare with their index entries.
    pub(crate) fn doubt_touched(&mut self) {
        for Repository { tracked, sent_as_regular, .. } in &mut self.repositories {
            sent_as_regular.clear();
            tracked.set_regular(0..if self.touched.is_none() { tracked.index.len() } else { 0 }, false);
        }
        for path in self.touched.iter().flat_map(BTreeMap::keys) {
            let owner = self.owner(path);
            let tracked = &mut self.repositories[owner].tracked;
            tracked.set_regular(repository::positions(&tracked.index, path), false);
        }
    }

    pub(crate) fn cursor(&self) -> Result<Cursor> {
        Cursor::new(&self.root, Access::Read)
            .context(ErrorKind::Sync, || format!("open {}", self.root.display()))
    }

    fn path(&self, path: &[u8]) -> PathBuf {
        self.root.join(OsStr::from_bytes(path))
    }

    /// Adds a repository and those inside it. Each thing is watched before it is read.
    fn add(&mut self, checkout: Checkout, prefix: BString, is_tracked: bool) -> Result<()> {
        let (now, position) = (Time::now(), self.repositories.len());
        self.watch.git(&checkout, position);
        checkout.settings_files().for_each(|file| self.settings.add(file, checkout.read_at));
        let (refs, staged, (tracked, untracked)) = thread::scope(|scope| {
            let (staged, refs) =
                (scope.spawn(|| checkout.staged("HEAD")), scope.spawn(|| Refs::read(&checkout)));
            let (index, blocks) = read_index(&checkout, &prefix)?;
            Explorer { scan: self, checkout: &checkout, prefix: &prefix, index: &index, is_tracked }
                .watch_all()?;
            let untracked = scope.spawn(|| self.untracked(&checkout, &prefix, now));
            let states = map_slices(&index, |slice| {
                let mut cursor = self.cursor()?;
                slice.iter().map(|entry| self.state(&mut cursor, entry, is_tracked, now)).collect()
            });
            let (files, refs) = ((Tracked::new(index, blocks, states?), join(untracked)?), join(refs)?);
            let staged = if refs.head.is_some() { join(staged) } else { checkout.staged_since(None, None) }?;
            Result::Ok((refs, staged, files))
        })?;
        let repository = Repository {
            checkout,
            prefix,
            is_tracked,
            refs,
            staged,
            indexed_tree: None,
            tracked,
            untracked,
            git_changed: true,
            refs_moved: false,
            sent_as_regular: Vec::new(),
        };

        let submodules = repository.tracked.present().map(|(entry, found)| (&entry.path, found, is_tracked));
        let inner = submodules.chain(repository.untracked.iter().map(|(path, found)| (path, found, false)));
        let mut inner: Vec<_> = (inner.filter(|(_, found, _)| found.kind == Kind::Folder))
            .map(|(path, _, tracked)| (path.clone(), tracked))
            .collect();
        inner.dedup();
        self.repositories.push(repository);
        for (path, tracked) in inner {
            if !self.add_inner(&path, tracked)? {
                self.repositories[position].exclude(&path);
            }
        }
        Ok(())
    }

    /// Adds the repository at `path`, if one is checked out there. Returns whether the folder syncs.
    fn add_inner(&mut self, path: &[u8], tracked: bool) -> Result<bool> {
        let (folder, before) = (self.path(path), self.repositories.len());
        if folder.join(".git").exists() {
            let broken = |error: Error| {
                error.hint("repair that repository with `git submodule update`, or exclude it")
            };
            let checkout = Checkout::find(&folder).map_err(broken)?;
            if checkout.root == folder {
                self.add(checkout, [path, b"/"].concat().into(), tracked)?;
            }
        }
        let has_files =
            |inner: &Repository| inner.tracked.present().next().is_some() || !inner.untracked.is_empty();
        let syncs = self.rules.selects(path, tracked) || self.repositories[before..].iter().any(has_files);
        if !syncs {
            self.repositories.truncate(before);
        }
        Ok(syncs)
    }

    fn metadata(&self, cursor: &mut Cursor, path: &[u8]) -> Result<Option<Metadata>> {
        let metadata = cursor.metadata(path).map_err(|cause| unreadable(&self.root, path, cause))?;
        if metadata.is_some_and(|metadata| metadata.has_other_names) {
            self.watch.distrust(path.as_bstr());
        }
        Ok(metadata)
    }

    fn state(&self, cursor: &mut Cursor, entry: &Indexed, tracked: bool, now: Time) -> Result<State> {
        let (path, is_submodule) = (entry.path.as_slice(), entry.mode == GITLINK);
        if !(self.rules.selects(path, tracked) || is_submodule && self.rules.may_select_below(path, tracked))
        {
            return Ok(State::Excluded);
        }
        Ok(match self.metadata(cursor, path)?.and_then(|metadata| Found::new(&metadata, now)) {
            Some(found) if found.kind != Kind::Folder || is_submodule => State::Present(found),
            _ if entry.flags & (IndexEntry::SKIP_WORKTREE | IndexEntry::ASSUME_VALID) != 0 => State::Hidden,
            _ => State::Deleted,
        })
    }

    fn untracked(&self, checkout: &Checkout, prefix: &[u8], now: Time) -> Result<BTreeMap<BString, Found>> {
        let mut git = checkout.git(["ls-files", "-z", "--others", "--exclude-standard"]);
        git.command.args(self.rules.dead_ends().map(|name| format!("--exclude={name}")));
        let listing = git.output()?;
        let listed: Vec<_> = records(&listing).collect();
        let files = map_slices(&listed, |slice| {
            let (mut cursor, mut files) = (self.cursor()?, Vec::new());
            for name in slice {
                // A repository is listed with a final slash.
                let folder = name.strip_suffix(b"/");
                let path = [prefix, folder.unwrap_or(name)].concat();
                if self.rules.selects(&path, false)
                    || (folder.is_some() && self.rules.may_select_below(&path, false))
                {
                    let metadata = self.metadata(&mut cursor, &path)?;
                    files.extend(
                        metadata.and_then(|metadata| Some((path.into(), Found::new(&metadata, now)?))),
                    );
                }
            }
            Ok(files)
        });
        files.map(BTreeMap::from_iter)
    }
}

pub(crate) fn unreadable(root: &Path, path: &[u8], cause: io::Error) -> Error {
    let file = root.join(OsStr::from_bytes(path));
    ErrorKind::Sync
        .error(format!("cannot read {}: {cause}", file.display()))
        .hint("fix that, or add it to .crabboxignore")
}
