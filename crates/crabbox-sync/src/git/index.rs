//! The tracked paths, with what Git remembers of each file.

use bstr::BString;
use crabbox_core::{Context, ErrorKind, Result};
use crabbox_runner::git::IndexEntry;
use crabbox_runner::stamp::{Metadata, Time};
use gix_hash::ObjectId;

use super::{Checkout, Difference, Object, TREE, parse_listing};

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
    modified: Time,
    changed: Time,
    /// Written so close to the index that equal timestamps prove nothing.
    pub racy: bool,
}

impl Indexed {
    /// Whether the file has the metadata that it had when Git last found it unmodified.
    pub fn matches(&self, file: &Metadata) -> bool {
        (self.size, self.modified, self.changed) == (file.size as u32, file.modified, file.changed)
    }

    /// How the entry differs from a `HEAD` that has no commit yet.
    pub fn as_addition(&self, prefix: &[u8]) -> Difference {
        Difference {
            path: self.path[prefix.len()..].into(),
            old: None,
            new: Some(Object { mode: self.mode, id: self.id }),
        }
    }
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
            modified: time(entry.stat.mtime),
            changed: time(entry.stat.ctime),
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
                let (flags, never) = (IndexEntry::SKIP_WORKTREE, Time::default());
                let (id, mode) = (object.id, object.mode);
                entries.push(Indexed {
                    path,
                    id,
                    mode,
                    flags,
                    size: 0,
                    modified: never,
                    changed: never,
                    racy: false,
                });
            }
        }
        entries.sort_by(|a, b| a.path.cmp(&b.path));
    }
    Ok(entries)
}
