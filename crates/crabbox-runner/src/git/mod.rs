//! Writing Git's file formats, so that a workspace gets a repository without a `git` process.

mod files;
mod index;
mod large;
mod pack;
mod records;

pub(crate) use files::{GitFiles, SEALING};
pub use index::{IndexEntry, IndexRecipe, git_mode};
pub(crate) use pack::has_right_checksum;
pub use pack::{PackWriter, pack_paths, zlib_stored};
pub use records::{Mapped, Record, Records, map, map_lazily};

/// The `.git` folders that sync has placed, each with its final slash.
pub fn git_folders(tree: &crate::tree::Tree) -> impl Iterator<Item = &[u8]> {
    let folders = tree.iter().filter_map(|(path, _)| path.strip_suffix(b"HEAD"));
    folders.filter(|folder| *folder == b".git/" || folder.ends_with(b"/.git/"))
}

/// What an interrupted or unfinished Git command leaves in `.git`, and the next one would trip on.
pub const LEFTOVERS: [&str; 10] = [
    "index.lock",
    "HEAD.lock",
    "config.lock",
    "MERGE_HEAD",
    "CHERRY_PICK_HEAD",
    "REVERT_HEAD",
    "BISECT_LOG",
    "rebase-apply",
    "rebase-merge",
    "sequencer",
];
