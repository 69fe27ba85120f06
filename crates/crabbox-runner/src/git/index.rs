//! Git's index, as described in gitformat-index(5).

use std::borrow::Cow;
use std::io::{self, Write};
use std::iter::Peekable;
use std::thread;

use bstr::{BStr, BString, ByteSlice};
use serde::{Deserialize, Serialize};

use super::records::{EXTENDED, LONGEST_COUNTED_NAME, Record, Records};
use crate::parallel::join;
use crate::stamp::Metadata;
use crate::tree::{Entry, Kind, Tree};

/// An index, told by how it differs from the synced files. That is little, in most checkouts.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct IndexRecipe {
    /// The repository's folder with a final slash, or empty.
    pub prefix: BString,
    pub sha256: bool,
    /// Sorted synced paths that get no entry of their own. One that ends in a slash is a whole folder.
    pub omitted: Vec<BString>,
    /// In the index's order.
    pub added: Vec<IndexEntry>,
    /// If known, the sorted paths beside the added ones whose entries may differ from those of the last recipe.
    pub changed: Option<Vec<BString>>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct IndexEntry {
    /// From the workspace's root.
    pub path: BString,
    pub mode: u32,
    pub id: BString,
    /// The flags as the file holds them, with the extended ones in the upper half.
    pub flags: u32,
    /// Whether the synced file is what Git checks out for this entry, though its bytes differ.
    pub unmodified: bool,
}

impl IndexEntry {
    pub const STAGE: u32 = 0x3000;
    pub const ASSUME_VALID: u32 = 0x8000;
    pub const INTENT_TO_ADD: u32 = 1 << 29;
    pub const SKIP_WORKTREE: u32 = 1 << 30;
}

/// The mode that Git would record for a synced path.
pub fn git_mode(kind: Kind, permissions: u16) -> Option<u32> {
    match kind {
        Kind::File if permissions & 0o100 != 0 => Some(0o100_755),
        Kind::File => Some(0o100_644),
        Kind::Link => Some(0o120_000),
        _ => None,
    }
}

struct Row<'a> {
    path: &'a BStr,
    mode: u32,
    id: &'a [u8],
    flags: u32,
    unmodified: bool,
}

impl Row<'_> {
    fn encode(&self, name: &[u8], stat: &Metadata, file: &mut Vec<u8>) {
        let ([c0, c1], [m0, m1], [user, group]) = (stat.changed.split(), stat.modified.split(), stat.owner);
        let numbers = [c0, c1, m0, m1, 0, stat.inode as u32, self.mode, user, group, stat.size as u32];
        let start = file.len();
        file.extend(numbers.map(u32::to_be_bytes).as_flattened());
        file.extend(self.id);
        let flags = self.flags | name.len().min(LONGEST_COUNTED_NAME) as u32;
        match flags >> 16 {
            0 => file.extend((flags as u16).to_be_bytes()),
            _ => file.extend((flags | EXTENDED).rotate_left(16).to_be_bytes()),
        }
        file.extend(name);
        file.resize(start + (file.len() - start + 1).next_multiple_of(8), 0);
    }

    /// Whether a record of the same name says the same, and has the file's metadata.
    fn is_told_by(&self, record: &Record) -> bool {
        (record.id, record.flags, record.number(Record::MODE)) == (self.id, self.flags, self.mode)
            && record.number(0) != 0
    }
}

/// An index file without its checksum. Most of it is borrowed from the file that it replaces.
pub struct Rendered<'a> {
    earlier: &'a [u8],
    pieces: Vec<Cow<'a, [u8]>>,
    count: u32,
    sha256: bool,
}

impl<'a> Rendered<'a> {
    fn keep(&mut self, record: &Record<'a>) {
        let offset = |part: &[u8]| part.as_ptr().addr() - self.earlier.as_ptr().addr();
        match self.pieces.last_mut() {
            Some(Cow::Borrowed(run)) if offset(run) + run.len() == offset(record.bytes) => {
                *run = &self.earlier[offset(run)..][..run.len() + record.bytes.len()];
            }
            _ => self.pieces.push(record.bytes.into()),
        }
        self.count += 1;
    }

    fn add(&mut self, row: &Row, name: &[u8], stat: &Metadata) {
        let mut bytes = self.pieces.pop_if(|last| matches!(last, Cow::Owned(_))).unwrap_or_default();
        row.encode(name, stat, bytes.to_mut());
        self.pieces.push(bytes);
        self.count += 1;
    }

    pub fn write(&self, mut file: impl Write) -> io::Result<()> {
        let sum = if self.sha256 { Self::sum::<sha2::Sha256> } else { Self::sum::<sha1::Sha1> };
        thread::scope(|scope| {
            let checksum = scope.spawn(|| sum(self));
            self.pieces.iter().try_for_each(|piece| file.write_all(piece))?;
            file.write_all(&join(checksum))
        })
    }

    fn sum<D: sha1::Digest>(&self) -> Vec<u8> {
        self.pieces.iter().fold(D::new(), D::chain_update).finalize().to_vec()
    }
}

impl IndexRecipe {
    pub fn git_path(&self, name: &str) -> BString {
        bstr::concat([self.prefix.as_slice(), b".git/", name.as_bytes()]).into()
    }

    fn implied<'a>(
        &'a self,
        files: impl Iterator<Item = (&'a BStr, &'a Entry)>,
    ) -> impl Iterator<Item = Row<'a>> {
        let covers = |omitted: &BString, path: &BStr| {
            omitted == path || (omitted.ends_with(b"/") && path.starts_with(omitted))
        };
        let mut omitted = self.omitted.iter().peekable();
        files.filter_map(move |(path, entry)| {
            while omitted.next_if(|next| **next < path && !covers(next, path)).is_some() {}
            let mode = git_mode(entry.kind, entry.permissions)?;
            let row = Row { path, mode, id: &entry.digest, flags: 0, unmodified: true };
            omitted.peek().is_none_or(|next| !covers(next, path)).then_some(row)
        })
    }

    /// In the index's order.
    fn rows<'a>(
        &'a self,
        files: impl Iterator<Item = (&'a BStr, &'a Entry)>,
    ) -> impl Iterator<Item = Row<'a>> {
        let (mut implied, mut added) = (self.implied(files).peekable(), self.added.iter().peekable());
        std::iter::from_fn(move || {
            implied.next_if(|row| added.peek().is_none_or(|next| row.path < next.path)).or_else(|| {
                let IndexEntry { path, mode, id, flags, unmodified } = added.next()?;
                Some(Row { path: path.as_bstr(), mode: *mode, id, flags: *flags, unmodified: *unmodified })
            })
        })
    }

    /// The index file. With `metadata` from the workspace, Git need not read the files to trust them.
    ///
    /// Entries that are the same are taken from the `earlier` file, except at the sorted `rewritten` paths.
    pub fn render<'a: 'p, 'p>(
        &'p self,
        tree: &'p Tree,
        earlier: &'a [u8],
        rewritten: impl Iterator<Item = &'p BStr>,
        mut metadata: impl FnMut(&BStr) -> io::Result<Option<Metadata>>,
    ) -> io::Result<Rendered<'a>> {
        let records = Records::new(earlier, if self.sha256 { 32 } else { 20 });
        let changed = self.changed.as_ref().filter(|_| records.is_some());
        let some = changed.into_iter().flatten().filter_map(|path| Some((path.as_bstr(), tree.get(path)?)));
        let all = changed.is_none().then(|| tree.starting_with(&self.prefix)).into_iter().flatten();
        let name = |path: &'p [u8]| path.strip_prefix(&self.prefix[..]).unwrap_or(path);
        let mut changed = changed.map(|paths| paths.iter().map(|path| name(path)).peekable());
        let mut is_unchanged =
            |record: &Record<'a>| changed.as_mut().is_some_and(|it| !reaches(it, record.name));

        let (mut records, mut rewritten) = (records.unwrap_or_default().peekable(), rewritten.peekable());
        let mut file = Rendered { earlier, pieces: Vec::new(), count: 0, sha256: self.sha256 };
        for row in self.rows(some.chain(all)) {
            let name = name(row.path);
            let passed = std::iter::from_fn(|| records.next_if(|record| record.name < name));
            passed.filter(&mut is_unchanged).for_each(|record| file.keep(&record));
            match records.next_if(|record| record.name == name) {
                Some(record)
                    if row.unmodified && row.is_told_by(&record) && !reaches(&mut rewritten, row.path) =>
                {
                    file.keep(&record)
                }
                _ if row.unmodified => file.add(&row, name, &metadata(row.path)?.unwrap_or_default()),
                _ => file.add(&row, name, &Metadata::default()),
            }
        }
        records.filter(is_unchanged).for_each(|record| file.keep(&record));
        let version: u32 = if self.added.iter().any(|entry| entry.flags >> 16 != 0) { 3 } else { 2 };
        file.pieces.insert(0, [*b"DIRC", version.to_be_bytes(), file.count.to_be_bytes()].concat().into());
        Ok(file)
    }
}

/// Moves a sorted list up to `item`, and tells whether it has that.
fn reaches<T: Ord>(list: &mut Peekable<impl Iterator<Item = T>>, item: T) -> bool {
    while list.next_if(|next| *next < item).is_some() {}
    list.peek() == Some(&item)
}
