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
    pub fn render(
        &self,
        tree: &Tree,
        mut metadata: impl FnMut(&BStr) -> io::Result<Option<Metadata>>,
    ) -> io::Result<Vec<u8>> {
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
        let mut file = [*b"DIRC", version.to_be_bytes(), (rows.len() as u32).to_be_bytes()].concat();
        for row in rows {
            let start = file.len();
            let stat = if row.unmodified { metadata(row.path)? } else { None }.unwrap_or_default();
            let ([changed, modified], [user, group]) =
                ([stat.changed.split(), stat.modified.split()], stat.owner);
            let rest = [0, stat.inode as u32, row.mode, user, group, stat.size as u32];
            file.extend(changed.into_iter().chain(modified).chain(rest).flat_map(u32::to_be_bytes));
            file.extend(row.id);
            let name = row.path.strip_prefix(self.prefix.as_slice()).unwrap_or(row.path);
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
