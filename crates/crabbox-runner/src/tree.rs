//! The set of paths that sync has placed in a workspace.

use std::collections::BTreeMap;
use std::ops::{Bound, Range};

use bstr::{BStr, BString, ByteSlice};
use serde::{Deserialize, Serialize};
use sha1::{Digest as _, Sha1};
use xxhash_rust::xxh3::{xxh3_64_with_seed, xxh3_128_with_seed};

use crate::stamp::Stamp;

/// The id that Git gives the same bytes as a blob, so that a synced file can double as a Git object.
pub type Digest = [u8; 20];

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Kind {
    /// Sync placed something here, but what is there now is unknown.
    #[default]
    Unknown,
    File,
    Link,
    /// A folder that must exist even when empty. Other folders have no entry.
    Folder,
    /// A Git pack or its index. Its name identifies its content, and Git may touch it.
    Pack,
    /// A Git index. It holds the runner's own file metadata, so its digest names its recipe.
    Index,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Entry {
    pub kind: Kind,
    pub permissions: u16,
    pub size: u64,
    pub digest: Digest,
    /// The file's stamp, on this side, when it was last seen to have this digest.
    pub stamp: Option<Stamp>,
}

impl Entry {
    pub fn of_kind(kind: Kind) -> Self {
        Self { kind, ..Self::default() }
    }

    fn hash(&self, path: &BStr) -> u128 {
        let shape = (self.kind as u64) << 16 | u64::from(self.permissions);
        xxh3_128_with_seed(path, xxh3_64_with_seed(&self.digest, shape))
    }
}

/// Equal on both sides exactly when they agree on the tree. A sum, so one change costs one step.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct TreeId(pub u128);

#[derive(Debug, Default)]
pub struct Tree {
    entries: BTreeMap<BString, Entry>,
    id: TreeId,
}

impl Tree {
    pub fn id(&self) -> TreeId {
        self.id
    }

    pub fn get(&self, path: &[u8]) -> Option<&Entry> {
        self.entries.get(path.as_bstr())
    }

    pub fn iter(&self) -> impl ExactSizeIterator<Item = (&BStr, &Entry)> {
        self.entries.iter().map(|(path, entry)| (path.as_bstr(), entry))
    }

    pub fn starting_with<'a>(&'a self, prefix: &'a [u8]) -> impl Iterator<Item = (&'a BStr, &'a Entry)> {
        let from = self.entries.range::<BStr, _>((Bound::Included(prefix.as_bstr()), Bound::Unbounded));
        from.take_while(|(path, _)| path.starts_with(prefix)).map(|(path, entry)| (path.as_bstr(), entry))
    }

    pub fn at_or_below<'a>(&'a self, path: &[u8]) -> impl Iterator<Item = (&'a BStr, &'a Entry)> + use<'a> {
        let found =
            self.entries.get_key_value(path.as_bstr()).into_iter().chain(self.entries.range(below(path)));
        found.map(|(path, entry)| (path.as_bstr(), entry))
    }

    /// The id that the tree would have without these paths and all below them.
    pub fn id_without(&self, paths: &[BString]) -> TreeId {
        let left_out = paths.iter().flat_map(|path| self.at_or_below(path));
        left_out.fold(self.id, |id, (path, entry)| id.replacing(path, Some(entry), None))
    }

    pub fn has_below(&self, folder: &[u8]) -> bool {
        self.entries.range(below(folder)).next().is_some()
    }

    /// Sets a path, or with `None` removes it. Returns what it was.
    pub fn set(&mut self, path: &BStr, entry: Option<Entry>) -> Option<Entry> {
        let old = match entry {
            Some(entry) => self.entries.insert(path.to_owned(), entry),
            None => self.entries.remove(path),
        };
        self.id = self.id.replacing(path, old.as_ref(), entry.as_ref());
        old
    }

    /// The id that the tree would have after these edits.
    pub fn id_after(&self, edits: &BTreeMap<BString, Option<Entry>>) -> TreeId {
        edits
            .iter()
            .fold(self.id, |id, (path, new)| id.replacing(path.as_bstr(), self.get(path), new.as_ref()))
    }
}

impl FromIterator<(BString, Entry)> for Tree {
    fn from_iter<I: IntoIterator<Item = (BString, Entry)>>(entries: I) -> Self {
        let entries = BTreeMap::from_iter(entries);
        let add = |id: TreeId, (path, entry): (&BString, _)| id.replacing(path.as_bstr(), None, Some(entry));
        Self { id: entries.iter().fold(TreeId::default(), add), entries }
    }
}

impl TreeId {
    fn replacing(self, path: &BStr, old: Option<&Entry>, new: Option<&Entry>) -> Self {
        let hash = |entry: Option<&Entry>| entry.map_or(0, |entry| entry.hash(path));
        Self(self.0.wrapping_sub(hash(old)).wrapping_add(hash(new)))
    }
}

pub struct Digester(Sha1);

impl Digester {
    pub fn new(size: u64) -> Self {
        Self(Sha1::new_with_prefix(format!("blob {size}\0")))
    }

    pub fn update(&mut self, bytes: &[u8]) {
        self.0.update(bytes);
    }

    pub fn finish(self) -> Digest {
        self.0.finalize().into()
    }

    pub fn of(bytes: &[u8]) -> Digest {
        let mut digester = Self::new(bytes.len() as u64);
        digester.update(bytes);
        digester.finish()
    }
}

/// The paths below a folder.
pub fn below(folder: &[u8]) -> Range<BString> {
    // `0` is the byte after the slash.
    [folder, b"/"].concat().into()..[folder, b"0"].concat().into()
}

/// Splits a path into its folder, with the final slash or empty, and its name.
pub fn split_name(path: &[u8]) -> (&[u8], &[u8]) {
    path.split_at(path.rfind_byte(b'/').map_or(0, |slash| slash + 1))
}

/// The folders that lead to a path, outermost first.
pub fn ancestors(path: &[u8]) -> impl DoubleEndedIterator<Item = &[u8]> {
    (0..path.len()).filter(|&at| path[at] == b'/').map(|slash| &path[..slash])
}
