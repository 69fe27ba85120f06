//! The checkout as it is now: Git's file set less the excludes, through every submodule.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::{io, thread};

use bstr::{BStr, BString, ByteSlice};
use crabbox_core::{Context, Error, ErrorKind, Result};
use crabbox_runner::folder::{Access, Cursor};
use crabbox_runner::git::IndexEntry;
use crabbox_runner::parallel::{join, map_slices};
use crabbox_runner::stamp::{Metadata, Stamp, Time};
use crabbox_runner::tree::Kind;

use crate::git::{Checkout, Difference, GITLINK, Indexed, RAW, Refs, parse_differences, read_index, records};
use crate::rules::Rules;

/// A path that syncs.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Found {
    pub kind: Kind,
    pub permissions: u16,
    pub size: u64,
    pub stamp: Option<Stamp>,
}

impl Found {
    pub fn new(metadata: &Metadata, now: Time) -> Option<Self> {
        Some(match metadata.kind()? {
            Kind::Folder => Self { kind: Kind::Folder, permissions: 0, size: 0, stamp: None },
            kind => {
                let (permissions, stamp) = (metadata.permissions(), metadata.settled_stamp(now));
                Self { kind, permissions, size: metadata.size, stamp }
            }
        })
    }
}

/// What became of a tracked path.
#[derive(Clone, Copy, Debug)]
pub(crate) enum State {
    /// `as_indexed` if its metadata is what the index remembers. A submodule is a folder.
    Present {
        found: Found,
        as_indexed: bool,
    },
    Deleted,
    /// Missing because Git was told to leave it out, as a sparse checkout does.
    Hidden,
    Excluded,
}

/// The checkout itself, a submodule, or an untracked repository inside one of them.
pub(crate) struct Repository {
    pub checkout: Checkout,
    /// Its folder with a final slash, or empty.
    pub prefix: BString,
    pub refs: Refs,
    pub index: Vec<Indexed>,
    /// One for each entry of the index.
    pub states: Vec<State>,
    pub untracked: Vec<(BString, Found)>,
    /// From `HEAD` to the index, with paths from this repository's own root.
    pub staged: Vec<Difference>,
}

pub struct Scan {
    pub(crate) root: PathBuf,
    pub(crate) rules: Rules,
    /// The checkout itself comes first.
    pub(crate) repositories: Vec<Repository>,
}

impl Scan {
    pub fn new(checkout: &Checkout, rules: Rules) -> Result<Self> {
        let mut scan = Self { root: checkout.root.clone(), rules, repositories: Vec::new() };
        scan.add(checkout.clone(), BString::default(), true)?;
        Ok(scan)
    }

    /// Everything that syncs, in path order.
    pub(crate) fn found(&self) -> Vec<(&BStr, &Found)> {
        let mut all =
            Vec::with_capacity(self.repositories.iter().map(|r| r.index.len() + r.untracked.len()).sum());
        for repository in &self.repositories {
            all.extend(repository.present().map(|(entry, found, _)| (entry.path.as_bstr(), found)));
            all.extend(repository.untracked.iter().map(|(path, found)| (path.as_bstr(), found)));
        }
        all.sort_by_key(|&(path, _)| path);
        // A conflict has several entries for one path.
        all.dedup_by_key(|&mut (path, _)| path);
        all
    }

    pub(crate) fn cursor(&self) -> Result<Cursor> {
        Cursor::new(&self.root, Access::Read)
            .context(ErrorKind::Sync, || format!("open {}", self.root.display()))
    }

    /// Adds a repository and those inside it. Unless `tracked`, none of its files count as tracked.
    fn add(&mut self, checkout: Checkout, prefix: BString, tracked: bool) -> Result<()> {
        let now = Time::now();
        let (refs, staged, untracked, index) = thread::scope(|scope| {
            let untracked = scope.spawn(|| self.untracked(&checkout, &prefix, now));
            let refs = scope.spawn(|| Refs::read(&checkout));
            let staged = scope.spawn(|| {
                checkout.git(["diff-index", "--cached"].iter().chain(&RAW).chain(&["HEAD", "--"])).output()
            });
            let index = read_index(&checkout, &prefix)
                .and_then(|index| Ok((self.states(&index, tracked, now)?, index)));
            (join(refs), join(staged), join(untracked), index)
        });
        let (refs, (states, index)) = (refs?, index?);
        let staged = match refs.head {
            Some(_) => parse_differences(&staged?).collect::<Result<_>>()?,
            None => index.iter().map(|entry| entry.as_addition(&prefix)).collect(),
        };
        let repository = Repository { checkout, prefix, refs, index, states, untracked: untracked?, staged };

        let submodules = repository.present().map(|(entry, found, _)| (&entry.path, found, tracked));
        let inner = submodules.chain(repository.untracked.iter().map(|(path, found)| (path, found, false)));
        let mut inner: Vec<_> = (inner.filter(|(_, found, _)| found.kind == Kind::Folder))
            .map(|(path, _, tracked)| (path.clone(), tracked))
            .collect();
        inner.dedup();
        let position = self.repositories.len();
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
        let (folder, before) = (self.root.join(OsStr::from_bytes(path)), self.repositories.len());
        if folder.join(".git").exists() {
            let checkout = Checkout::find(&folder)?;
            if checkout.root == folder {
                self.add(checkout, [path, b"/"].concat().into(), tracked)?;
            }
        }
        let has_files = |inner: &Repository| inner.present().next().is_some() || !inner.untracked.is_empty();
        let syncs = self.rules.selects(path, tracked) || self.repositories[before..].iter().any(has_files);
        if !syncs {
            self.repositories.truncate(before);
        }
        Ok(syncs)
    }

    fn states(&self, index: &[Indexed], tracked: bool, now: Time) -> Result<Vec<State>> {
        map_slices(index, |slice| {
            let mut cursor = self.cursor()?;
            let state = |entry: &Indexed| {
                let (path, is_submodule) = (entry.path.as_slice(), entry.mode == GITLINK);
                if !self.rules.selects(path, tracked)
                    && !(is_submodule && self.rules.may_select_below(path, tracked))
                {
                    return Ok(State::Excluded);
                }
                let metadata = cursor.metadata(path).map_err(|cause| unreadable(&self.root, path, cause))?;
                Ok(match metadata.and_then(|metadata| Some((Found::new(&metadata, now)?, metadata))) {
                    Some((found, metadata)) if found.kind != Kind::Folder || is_submodule => {
                        State::Present { found, as_indexed: entry.matches(&metadata) }
                    }
                    _ if entry.flags & (IndexEntry::SKIP_WORKTREE | IndexEntry::ASSUME_VALID) != 0 => {
                        State::Hidden
                    }
                    _ => State::Deleted,
                })
            };
            slice.iter().map(state).collect()
        })
    }

    fn untracked(&self, checkout: &Checkout, prefix: &[u8], now: Time) -> Result<Vec<(BString, Found)>> {
        let mut git = checkout.git(["ls-files", "-z", "--others", "--exclude-standard"]);
        git.command.args(self.rules.dead_ends().map(|name| format!("--exclude={name}")));
        let listing = git.output()?;
        let mut listed: Vec<_> = records(&listing).collect();
        // A repository is listed with a final slash.
        listed.sort_by_key(|name| name.strip_suffix(b"/").unwrap_or(name));
        map_slices(&listed, |slice| {
            let (mut cursor, mut files) = (self.cursor()?, Vec::new());
            for name in slice {
                let folder = name.strip_suffix(b"/");
                let path = [prefix, folder.unwrap_or(name)].concat();
                if self.rules.selects(&path, false)
                    || (folder.is_some() && self.rules.may_select_below(&path, false))
                {
                    let metadata =
                        cursor.metadata(&path).map_err(|cause| unreadable(&self.root, &path, cause))?;
                    files.extend(
                        metadata.and_then(|metadata| Some((path.into(), Found::new(&metadata, now)?))),
                    );
                }
            }
            Ok(files)
        })
    }
}

impl Repository {
    pub fn entries(&self) -> impl Iterator<Item = (&Indexed, &State)> {
        self.index.iter().zip(&self.states)
    }

    pub fn present(&self) -> impl Iterator<Item = (&Indexed, &Found, bool)> {
        self.entries().filter_map(|(entry, state)| match state {
            State::Present { found, as_indexed } => Some((entry, found, *as_indexed)),
            _ => None,
        })
    }

    /// The state of a tracked path, given from the outermost root.
    pub fn state(&self, path: &[u8]) -> Option<&State> {
        self.index.binary_search_by(|entry| entry.path.as_slice().cmp(path)).ok().map(|at| &self.states[at])
    }

    /// A path of this repository, from the outermost root.
    pub fn full_path(&self, path: &[u8]) -> BString {
        [&self.prefix, path].concat().into()
    }

    fn exclude(&mut self, path: &BString) {
        self.untracked.retain(|(untracked, _)| untracked != path);
        let entries = self.index.iter().zip(&mut self.states);
        entries.filter(|(entry, _)| entry.path == *path).for_each(|(_, state)| *state = State::Excluded);
    }
}

pub(crate) fn unreadable(root: &Path, path: &[u8], cause: io::Error) -> Error {
    let file = root.join(OsStr::from_bytes(path));
    ErrorKind::Sync
        .error(format!("cannot read {}: {cause}", file.display()))
        .hint("fix that, or add it to .crabboxignore")
}
