//! Git's index, as described in gitformat-index(5).

use std::borrow::Cow;
use std::io::{self, Write};
use std::iter::Peekable;

use bstr::{BStr, BString, ByteSlice};
use serde::{Deserialize, Serialize};

use super::large::{LARGE, Stretch};
use super::records::{EXTENDED, LONGEST_COUNTED_NAME, Record, Records};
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

/// Bytes to write at an offset.
pub(crate) type Patch = (u64, Vec<u8>);

/// A record of the earlier file, or several that hold nothing of interest.
struct Span<'a> {
    name: &'a [u8],
    bytes: &'a [u8],
    count: u32,
    record: Option<Record<'a>>,
}

/// Reads only the stretches that may have one of the sorted `names`.
fn spans<'a>(
    mut records: Records<'a>,
    mut stretches: &'a [Stretch],
    names: Vec<&[u8]>,
) -> impl Iterator<Item = Span<'a>> {
    let mut unread = 0_u32;
    std::iter::from_fn(move || {
        if unread == 0
            && let Some(&Stretch { ref first_name, length, count }) = stretches.split_off_first()
        {
            let wanted = names.get(names.partition_point(|name| *name < first_name.as_slice()));
            if wanted.is_none_or(|name| stretches.first().is_some_and(|next| next.first_name < *name)) {
                return Some(Span {
                    name: first_name,
                    bytes: records.leap(count, length)?,
                    count,
                    record: None,
                });
            }
            unread = count;
        }
        unread = unread.saturating_sub(1);
        records.next().map(|it| Span { name: it.name, bytes: it.bytes, count: 1, record: Some(it) })
    })
}

pub(super) fn id_length(sha256: bool) -> usize {
    if sha256 { 32 } else { 20 }
}

pub(super) fn checksum(sha256: bool, pieces: impl IntoIterator<Item = impl AsRef<[u8]>>) -> Vec<u8> {
    use sha1::Digest;
    match sha256 {
        true => pieces.into_iter().fold(sha2::Sha256::new(), Digest::chain_update).finalize().to_vec(),
        false => pieces.into_iter().fold(sha1::Sha1::new(), Digest::chain_update).finalize().to_vec(),
    }
}

impl<'a> Rendered<'a> {
    fn offset(&self, part: &[u8]) -> usize {
        part.as_ptr().addr() - self.earlier.as_ptr().addr()
    }

    fn keep(&mut self, span: &Span<'a>) {
        let mut kept = self.offset(span.bytes)..self.offset(span.bytes) + span.bytes.len();
        if let Some(&Cow::Borrowed(run)) = self.pieces.last()
            && self.offset(run) + run.len() == kept.start
        {
            kept.start -= run.len();
            self.pieces.pop();
        }
        self.pieces.push(self.earlier[kept].into());
        self.count += span.count;
    }

    fn add(&mut self, row: &Row, name: &[u8], stat: &Metadata) {
        let mut bytes = self.pieces.pop_if(|last| matches!(last, Cow::Owned(_))).unwrap_or_default();
        row.encode(name, stat, bytes.to_mut());
        self.pieces.push(bytes);
        self.count += 1;
    }

    pub fn write(&self, mut file: impl Write) -> io::Result<()> {
        self.pieces.iter().try_for_each(|piece| file.write_all(piece))?;
        file.write_all(&checksum(self.sha256, &self.pieces))
    }

    pub(crate) fn is_large(&self) -> bool {
        self.pieces.iter().map(|piece| piece.len()).sum::<usize>() >= LARGE
    }

    /// With a checksum of zeros.
    pub(crate) fn write_unsealed(&self, mut file: impl Write) -> io::Result<()> {
        self.pieces.iter().try_for_each(|piece| file.write_all(piece))?;
        file.write_all(&vec![0; id_length(self.sha256)])
    }

    /// What makes the same of the earlier file, if nothing in it has to move.
    pub(crate) fn patches(&self) -> Option<Vec<Patch>> {
        let (mut patches, mut offset, zeros) = (Vec::new(), 0, vec![0; id_length(self.sha256)].into());
        for piece in self.pieces.iter().chain([&zeros]) {
            match piece {
                Cow::Borrowed(kept) if self.offset(kept) != offset => return None,
                Cow::Borrowed(_) => {}
                Cow::Owned(new) => patches.push((offset as u64, new.clone())),
            }
            offset += piece.len();
        }
        (offset == self.earlier.len()).then_some(patches)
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
        (earlier, stretches): (&'a [u8], &'a [Stretch]),
        rewritten: impl Iterator<Item = &'p BStr>,
        mut metadata: impl FnMut(&BStr) -> io::Result<Option<Metadata>>,
    ) -> io::Result<Rendered<'a>> {
        let records = Records::new(earlier, id_length(self.sha256));
        let changed = self.changed.as_ref().filter(|_| records.is_some());
        let some = changed.into_iter().flatten().filter_map(|path| Some((path.as_bstr(), tree.get(path)?)));
        let all = changed.is_none().then(|| tree.starting_with(&self.prefix)).into_iter().flatten();
        let name = |path: &'p [u8]| path.strip_prefix(&self.prefix[..]).unwrap_or(path);
        let named = changed.into_iter().flatten().chain(self.added.iter().map(|entry| &entry.path));
        let mut named: Vec<_> = named.map(|path| name(path)).collect();
        named.sort();
        let stretches = if changed.is_some() { stretches } else { &[] };
        let mut changed = changed.map(|paths| paths.iter().map(|path| name(path)).peekable());
        let mut is_unchanged = |span: &Span<'a>| changed.as_mut().is_some_and(|it| !reaches(it, span.name));

        let mut spans = spans(records.unwrap_or_default(), stretches, named).peekable();
        let mut rewritten = rewritten.peekable();
        let mut file = Rendered { earlier, pieces: Vec::new(), count: 0, sha256: self.sha256 };
        for row in self.rows(some.chain(all)) {
            let name = name(row.path);
            let passed = std::iter::from_fn(|| spans.next_if(|span| span.name < name));
            passed.filter(&mut is_unchanged).for_each(|span| file.keep(&span));
            match spans.next_if(|span| span.name == name) {
                Some(ref span @ Span { record: Some(ref record), .. })
                    if row.unmodified && row.is_told_by(record) && !reaches(&mut rewritten, row.path) =>
                {
                    file.keep(span)
                }
                _ if row.unmodified => file.add(&row, name, &metadata(row.path)?.unwrap_or_default()),
                _ => file.add(&row, name, &Metadata::default()),
            }
        }
        spans.filter(is_unchanged).for_each(|span| file.keep(&span));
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
