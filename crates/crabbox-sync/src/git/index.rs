//! The tracked paths, with what Git remembers of each file.

use bstr::BString;
use crabbox_core::{Context, ErrorKind, Result};
use crabbox_runner::git::IndexEntry;
use crabbox_runner::stamp::Time;
use gix_hash::ObjectId;

use super::{Checkout, TREE, parse_listing};

const KEPT_FLAGS: u32 =
    IndexEntry::STAGE | IndexEntry::ASSUME_VALID | IndexEntry::INTENT_TO_ADD | IndexEntry::SKIP_WORKTREE;

#[derive(Debug)]
pub(crate) struct Indexed {
    /// From the outermost checkout's root.
    pub path: BString,
    pub id: ObjectId,
    pub mode: u32,
    pub flags: u32,
    pub size: u32,
    pub stamp: u64,
    /// Written so close to the index that equal timestamps prove nothing.
    pub racy: bool,
}

impl Indexed {
    pub fn is_conflicted(&self) -> bool {
        self.flags & IndexEntry::STAGE != 0
    }
}

/// A hash of the metadata by which Git recognises an unmodified file.
pub(crate) fn index_stamp(size: u32, modified: Time, changed: Time) -> u64 {
    let fields = [[size, 0], modified.split(), changed.split()];
    xxhash_rust::xxh3::xxh3_64(fields.map(|pair| pair.map(u32::to_le_bytes)).as_flattened().as_flattened())
}

/// The index's entries in path order, each behind `prefix`.
pub(crate) fn read_index(checkout: &Checkout, prefix: &[u8]) -> Result<Vec<Indexed>> {
    let file = checkout.git_folder.join("index");
    let options = gix_index::decode::Options { thread_limit: Some(1), ..Default::default() };
    let index = gix_index::File::at_or_default(&file, checkout.hash, true, options)
        .context(ErrorKind::Sync, || format!("read {}", file.display()))?;
    let written = Time::new(index.timestamp().unix_seconds(), index.timestamp().nanoseconds().into());
    let time = |time: gix_index::entry::stat::Time| Time::new(time.secs.into(), time.nsecs.into());
    let mut entries: Vec<_> = (index.entries().iter())
        .map(|entry| Indexed {
            path: [prefix, entry.path(&index)].concat().into(),
            id: entry.id,
            mode: entry.mode.bits(),
            flags: entry.flags.bits() & KEPT_FLAGS,
            size: entry.stat.size,
            stamp: index_stamp(entry.stat.size, time(entry.stat.mtime), time(entry.stat.ctime)),
            racy: time(entry.stat.mtime) >= written,
        })
        .collect();

    // A sparse index has one entry for each hidden folder. Not every Git on a runner can read that.
    if entries.iter().any(|entry| entry.mode == TREE) {
        entries.retain(|entry| entry.mode != TREE);
        let visible = entries.len();
        let listing = checkout.git(["ls-files", "-z", "--stage"]);
        for listed in parse_listing(&listing.output()?) {
            let (path, object) = listed?;
            let path = BString::from([prefix, path].concat());
            if entries[..visible].binary_search_by(|entry| entry.path.cmp(&path)).is_err() {
                let flags = IndexEntry::SKIP_WORKTREE;
                let (id, mode) = (object.id, object.mode);
                entries.push(Indexed { path, id, mode, flags, size: 0, stamp: 0, racy: false });
            }
        }
        entries.sort_by(|a, b| a.path.cmp(&b.path));
    }
    Ok(entries)
}
