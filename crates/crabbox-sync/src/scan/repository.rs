//! One repository of a checkout, and what has become of each of its paths.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use bstr::{BStr, BString};
use crabbox_runner::stamp::{Metadata, Stamp, Time};
use crabbox_runner::tree::{Kind, below};
use xxhash_rust::xxh3::{xxh3_64_with_seed, xxh3_128_with_seed};

use crate::git::{Block, Checkout, Difference, GITLINK, Indexed, Refs, Reindexed, index_stamp};
use crate::summary::Size;

/// A path that syncs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Found {
    pub kind: Kind,
    pub permissions: u16,
    pub size: u64,
    pub stamp: Option<Stamp>,
    /// What Git's index would hold for it.
    pub index_stamp: u64,
}

impl Found {
    pub fn new(metadata: &Metadata, now: Time) -> Option<Self> {
        Some(match metadata.kind()? {
            Kind::Folder => Self { kind: Kind::Folder, permissions: 0, size: 0, stamp: None, index_stamp: 0 },
            kind => Self {
                kind,
                permissions: metadata.permissions(),
                size: metadata.size,
                stamp: metadata.settled_stamp(now),
                index_stamp: index_stamp(
                    metadata.size as u32,
                    metadata.modified.split(),
                    metadata.changed.split(),
                ),
            },
        })
    }
}

/// What became of a tracked path.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum State {
    /// A submodule is a folder.
    Present(Found),
    Deleted,
    /// Missing because Git was told to leave it out, as a sparse checkout does.
    Hidden,
    Excluded,
}

impl State {
    pub fn found(&self) -> Option<&Found> {
        if let Self::Present(found) = self { Some(found) } else { None }
    }

    /// Whether the file has the metadata that it had when Git last found it unmodified.
    pub fn is_as_indexed(&self, entry: &Indexed) -> bool {
        self.found().is_some_and(|found| found.index_stamp == entry.stamp && !entry.racy)
    }
}

/// The checkout itself, a submodule, or an untracked repository inside one of them.
pub(crate) struct Repository {
    pub checkout: Checkout,
    /// Its folder with a final slash, or empty.
    pub prefix: BString,
    /// False inside an untracked repository, where no file counts as tracked for the rules.
    pub is_tracked: bool,
    pub refs: Refs,
    /// From `HEAD` to the index, with paths from this repository's own root.
    pub staged: Vec<Difference>,
    /// The tree that the index amounts to, if that is known.
    pub indexed_tree: Option<gix_hash::ObjectId>,
    pub tracked: Tracked,
    pub untracked: BTreeMap<BString, Found>,
    /// Whether its index or refs may have changed since the last sync.
    pub git_changed: bool,
    /// Whether its refs are known to have.
    pub refs_moved: bool,
    /// The entries that are regular once the sync under way has arrived.
    pub sent_as_regular: Vec<usize>,
}

/// The index's entries with their states, and sums that spare the guards a look at each.
#[derive(Default)]
pub(crate) struct Tracked {
    pub index: Vec<Indexed>,
    pub blocks: Vec<Block>,
    states: Vec<State>,
    size: Size,
    /// The positions of the entries that are deleted, or not as indexed.
    unusual: BTreeSet<usize>,
    /// A sum over the entries, without their metadata.
    fingerprint: u128,
    /// Whether the runner has each entry as its synced file implies it, and its blob.
    regular: Vec<bool>,
}

fn term(entry: &Indexed) -> u128 {
    let shape = u64::from(entry.mode) << 32 | u64::from(entry.flags);
    xxh3_128_with_seed(&entry.path, xxh3_64_with_seed(entry.id.as_bytes(), shape))
}

impl Tracked {
    pub fn new(index: Vec<Indexed>, blocks: Vec<Block>, states: Vec<State>) -> Self {
        let mut tracked = Self { index, blocks, states, ..Self::default() };
        tracked.size = (0..tracked.states.len()).filter_map(|at| tracked.file_size(at)).collect();
        tracked.unusual = (0..tracked.states.len()).filter(|&at| tracked.is_unusual(at)).collect();
        tracked.fingerprint = tracked.index.iter().map(term).fold(0, u128::wrapping_add);
        tracked.regular = vec![false; tracked.index.len()];
        tracked
    }

    /// Takes the changes in, and returns the paths that have entered or left, whose states are yet to be found.
    /// `None` if one of those is a submodule.
    pub fn reindex(&mut self, Reindexed { gone, new, blocks, .. }: Reindexed) -> Option<BTreeSet<BString>> {
        let shape = |entry: &Indexed| (entry.path.clone(), entry.flags, entry.mode == GITLINK);
        let mut left: BTreeMap<_, _> = gone.iter().map(|&at| (shape(&self.index[at]), at)).collect();
        let replaced: Vec<_> = new.iter().map(|(_, entry)| left.remove(&shape(entry))).collect();
        let entered =
            new.iter().zip(&replaced).filter(|(_, old)| old.is_none()).map(|((_, entry), _)| shape(entry));
        let strangers =
            left.into_keys().chain(entered).map(|(path, _, is_submodule)| (!is_submodule).then_some(path));
        let strangers: BTreeSet<_> = strangers.collect::<Option<_>>()?;
        if strangers.is_empty() {
            for (at, (_, entry)) in gone.into_iter().zip(new) {
                self.fingerprint =
                    self.fingerprint.wrapping_sub(term(&self.index[at])).wrapping_add(term(&entry));
                self.index[at] = entry;
                self.set(at, self.states[at]);
            }
            self.blocks = blocks;
            return Some(strangers);
        }
        let Self { index, states, regular, .. } = std::mem::take(self);
        let mut all = <(Vec<_>, Vec<_>, Vec<_>)>::default();
        let (mut gone, mut new) = (gone.into_iter().peekable(), new.into_iter().zip(replaced).peekable());
        for (at, old) in index.into_iter().zip(regular).map(Some).chain([None]).enumerate() {
            while let Some(((_, entry), replaced)) = new.next_if(|((before, _), _)| *before == at) {
                all.extend([(entry, replaced.map_or(State::Hidden, |at| states[at]), false)]);
            }
            let kept = old.filter(|_| gone.next_if_eq(&at).is_none());
            all.extend(kept.map(|(entry, is_regular)| (entry, states[at], is_regular)));
        }
        *self = Self { regular: all.2, ..Self::new(all.0, blocks, all.1) };
        Some(strangers)
    }

    pub fn fingerprint(&self) -> u128 {
        self.fingerprint
    }

    pub fn set_regular(&mut self, positions: impl IntoIterator<Item = usize>, is_regular: bool) {
        positions.into_iter().for_each(|at| self.regular[at] = is_regular);
    }

    /// The positions of the entries that are not known to be regular.
    pub fn doubted(&self) -> Vec<usize> {
        (0..self.regular.len()).filter(|&at| !self.regular[at]).collect()
    }

    /// A conflict has several entries for one path. The first stands for it.
    fn is_first(&self, at: usize) -> bool {
        !self.index[at].is_conflicted() || at == 0 || self.index[at - 1].path != self.index[at].path
    }

    fn file_size(&self, at: usize) -> Option<u64> {
        self.states[at]
            .found()
            .filter(|found| found.kind != Kind::Folder && self.is_first(at))
            .map(|it| it.size)
    }

    fn is_unusual(&self, at: usize) -> bool {
        let state = &self.states[at];
        matches!(state, State::Deleted | State::Present(_))
            && !state.is_as_indexed(&self.index[at])
            && self.is_first(at)
    }

    pub fn set(&mut self, at: usize, state: State) {
        let old = Size::from_iter(self.file_size(at));
        self.states[at] = state;
        let new = Size::from_iter(self.file_size(at));
        self.size.files = self.size.files - old.files + new.files;
        self.size.bytes = self.size.bytes - old.bytes + new.bytes;
        _ = if self.is_unusual(at) { self.unusual.insert(at) } else { self.unusual.remove(&at) };
    }

    pub fn size(&self) -> Size {
        self.size
    }

    pub fn at(&self, at: usize) -> (&Indexed, &State) {
        (&self.index[at], &self.states[at])
    }

    pub fn entries(&self) -> impl Iterator<Item = (&Indexed, &State)> {
        self.index.iter().zip(&self.states)
    }

    pub fn unusual(&self) -> impl Iterator<Item = (&Indexed, &State)> {
        self.unusual.iter().map(|&at| self.at(at))
    }

    pub fn present(&self) -> impl Iterator<Item = (&Indexed, &Found)> {
        self.entries().filter_map(|(entry, state)| Some((entry, state.found()?)))
    }

    /// Paths are given from the outermost root.
    pub fn get(&self, path: &[u8]) -> Option<(&Indexed, &State)> {
        positions(&self.index, path).next().map(|at| self.at(at))
    }

    pub fn state(&self, path: &[u8]) -> Option<&State> {
        self.get(path).map(|(_, state)| state)
    }
}

pub(crate) fn positions(index: &[Indexed], path: &[u8]) -> Range<usize> {
    let start = index.partition_point(|entry| entry.path.as_slice() < path);
    start..start + index[start..].iter().take_while(|entry| entry.path == path).count()
}

pub(crate) fn positions_below(index: &[Indexed], folder: &[u8]) -> Range<usize> {
    let Range { start, end } = below(folder);
    index.partition_point(|entry| entry.path < start)..index.partition_point(|entry| entry.path < end)
}

impl Repository {
    /// A path of this repository, from the outermost root.
    pub fn full_path(&self, path: &[u8]) -> BString {
        [&self.prefix, path].concat().into()
    }

    /// Whether a tracked file is at the path, and nothing untracked was at or below it.
    pub fn has_only_tracked_file(&self, path: &BStr) -> bool {
        self.tracked.state(path).and_then(State::found).is_some_and(|found| found.kind != Kind::Folder)
            && !self.untracked.contains_key(path)
            && self.untracked.range(below(path)).next().is_none()
    }

    pub fn exclude(&mut self, path: &BString) {
        self.untracked.remove(path);
        positions(&self.tracked.index, path).for_each(|at| self.tracked.set(at, State::Excluded));
    }
}
