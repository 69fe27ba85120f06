//! Git's index, as described in gitformat-index(5).

use std::io;

use bstr::{BStr, BString, ByteSlice};
use serde::{Deserialize, Serialize};
use sha1::Digest as _;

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
    pub added: Vec<IndexEntry>,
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
    const EXTENDED: u32 = 0x4000;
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

const STAT_LENGTH: usize = 40;

/// The name, metadata and id of each entry in a file that `render` wrote.
fn written_rows(file: &[u8], id_length: usize) -> impl Iterator<Item = (&[u8], &[u8], &[u8])> {
    let (header, mut rest) = file.split_first_chunk::<12>().unwrap_or((&[0; 12], file));
    let count = u32::from_be_bytes([header[8], header[9], header[10], header[11]]);
    (0..count).map_while(move |_| {
        let (stat, id) = rest.get(..STAT_LENGTH + id_length)?.split_at(STAT_LENGTH);
        let is_extended = u32::from(*rest.get(STAT_LENGTH + id_length)?) << 8 & IndexEntry::EXTENDED != 0;
        let start = STAT_LENGTH + id_length + if is_extended { 4 } else { 2 };
        let name = &rest[start..start + rest.get(start..)?.find_byte(0)?];
        rest = rest.get((start + name.len() + 1).next_multiple_of(8)..)?;
        Some((name, stat, id))
    })
}

fn stat_fields(stat: &Metadata, mode: u32) -> [[u8; 4]; 10] {
    let ([c0, c1], [m0, m1], [user, group]) = (stat.changed.split(), stat.modified.split(), stat.owner);
    [c0, c1, m0, m1, 0, stat.inode as u32, mode, user, group, stat.size as u32].map(u32::to_be_bytes)
}

impl IndexRecipe {
    pub fn git_path(&self, name: &str) -> BString {
        bstr::concat([self.prefix.as_slice(), b".git/", name.as_bytes()]).into()
    }

    fn implied<'a>(&'a self, tree: &'a Tree) -> impl Iterator<Item = Row<'a>> {
        let covers = |omitted: &BString, path: &BStr| {
            omitted == path || (omitted.ends_with(b"/") && path.starts_with(omitted))
        };
        let mut omitted = self.omitted.iter().peekable();
        tree.starting_with(&self.prefix).filter_map(move |(path, entry): (_, &Entry)| {
            while omitted.next_if(|next| **next < path && !covers(next, path)).is_some() {}
            let mode = git_mode(entry.kind, entry.permissions)?;
            let row = Row { path, mode, id: &entry.digest, flags: 0, unmodified: true };
            omitted.peek().is_none_or(|next| !covers(next, path)).then_some(row)
        })
    }

    /// The index file. With `metadata` from the workspace, Git need not read the files to trust them.
    ///
    /// That is taken from the `earlier` file for entries that are the same, except at the sorted `rewritten` paths.
    pub fn render<'p>(
        &self,
        tree: &Tree,
        earlier: &[u8],
        rewritten: impl Iterator<Item = &'p BStr>,
        mut metadata: impl FnMut(&BStr) -> io::Result<Option<Metadata>>,
    ) -> io::Result<Vec<u8>> {
        let mut rewritten = rewritten.peekable();
        let mut file = Vec::with_capacity(earlier.len() + earlier.len() / 8);
        let mut earlier = written_rows(earlier, if self.sha256 { 32 } else { 20 }).peekable();
        let added = self.added.iter().map(|IndexEntry { path, mode, id, flags, unmodified }| Row {
            path: path.as_bstr(),
            mode: *mode,
            id,
            flags: *flags,
            unmodified: *unmodified,
        });
        let mut rows: Vec<_> = self.implied(tree).chain(added).collect();
        rows.sort_by_key(|row| (row.path, row.flags & IndexEntry::STAGE));

        let version: u32 = if rows.iter().any(|row| row.flags >> 16 != 0) { 3 } else { 2 };
        file.extend([*b"DIRC", version.to_be_bytes(), (rows.len() as u32).to_be_bytes()].as_flattened());
        for row in rows {
            let start = file.len();
            let name = &row.path.as_bytes()[self.prefix.len().min(row.path.len())..];
            while earlier.next_if(|(other, ..)| *other < name).is_some() {}
            while rewritten.next_if(|other| *other < row.path).is_some() {}
            let is_same = |(other, stat, id): &(&[u8], &[u8], &[u8])| {
                *other == name
                    && *id == row.id
                    && stat[..4] != [0; 4]
                    && stat[24..28] == row.mode.to_be_bytes()
            };
            match earlier.next_if(is_same).filter(|_| row.unmodified && rewritten.peek() != Some(&row.path)) {
                Some((_, stat, _)) => file.extend(stat),
                None => {
                    let stat = if row.unmodified { metadata(row.path)? } else { None }.unwrap_or_default();
                    file.extend(stat_fields(&stat, row.mode).as_flattened());
                }
            }
            file.extend(row.id);
            let flags = row.flags | name.len().min(0xfff) as u32;
            match flags >> 16 {
                0 => file.extend((flags as u16).to_be_bytes()),
                _ => file.extend((flags | IndexEntry::EXTENDED).rotate_left(16).to_be_bytes()),
            }
            file.extend(name);
            file.resize(start + (file.len() - start + 1).next_multiple_of(8), 0);
        }
        let checksum = match self.sha256 {
            true => sha2::Sha256::digest(&file).to_vec(),
            false => sha1::Sha1::digest(&file).to_vec(),
        };
        file.extend(checksum);
        Ok(file)
    }
}
