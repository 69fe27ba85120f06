//! Finding the synced paths that no longer are what the ledger says.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use bstr::{BStr, BString, ByteSlice};

use crate::folder::{Access, Cursor};
use crate::stamp::{Metadata, Time};
use crate::tree::{Entry, Kind, Tree, ancestors, split_name};
use crate::watch::{ALWAYS_AUDITED, Watcher};
use crate::{git, parallel};

#[derive(Default)]
pub(crate) struct Surveyor {
    /// While there is one, it knows of every change since the last survey, except at the `placed` paths.
    watcher: Option<Watcher>,
    placed: BTreeSet<BString>,
    cannot_watch: bool,
}

impl Surveyor {
    /// Has the next survey look at everything.
    pub fn forget(&mut self) {
        (self.watcher, self.placed) = Default::default();
    }

    /// Notes paths that a sync has written, whose folders may not be watched yet.
    pub fn placed<'a>(&mut self, paths: impl Iterator<Item = &'a BString>) {
        if self.watcher.is_some() {
            self.placed.extend(paths.cloned());
        }
    }

    /// Has the next survey look at the files that have changed with no event.
    pub fn audit(&mut self, root: &Path, tree: &Tree, should_stop: impl Fn() -> bool) {
        if self.watcher.is_some() {
            self.placed
                .extend(restamped(root, tree.iter().take_while(|_| !should_stop())).into_iter().flatten());
        }
    }

    /// The entries that no longer describe what is on disk, each with its correction.
    pub fn survey(
        &mut self,
        root: &Path,
        tree: &Tree,
        trust_stamps: bool,
        should_watch: bool,
    ) -> io::Result<Vec<(BString, Entry)>> {
        if tree.iter().len() <= ALWAYS_AUDITED && self.watcher.is_some() {
            let entries = Vec::from_iter(tree.iter());
            self.placed
                .extend(parallel::map_slices(&entries, |slice| restamped(root, slice.iter().copied()))?);
        }
        let changed = self.watcher.as_ref().filter(|_| trust_stamps).and_then(Watcher::take);
        let is_partial = changed.is_some();
        let mut suspects: Vec<_> = match changed {
            Some(changed) => changed.union(&self.placed).flat_map(|path| tree.at_or_below(path)).collect(),
            None => tree.iter().collect(),
        };
        self.placed.clear();
        if is_partial {
            suspects.sort_by_key(|&(path, _)| path);
            suspects.dedup_by_key(|&mut (path, _)| path);
        } else {
            self.watcher = (should_watch && !self.cannot_watch).then(|| Watcher::new(root).ok()).flatten();
        }
        suspects.retain(|(_, entry)| entry.kind != Kind::Unknown);
        if let Some(Err(cause)) = self.watcher.as_ref().map(|watcher| watch(watcher, root, &suspects)) {
            // A folder that a command has locked is about to be unlocked.
            (self.watcher, self.cannot_watch) = (None, cause.kind() != io::ErrorKind::PermissionDenied);
        }

        let now = Time::now();
        let has_new_link = std::sync::OnceLock::new();
        let corrections = parallel::map_slices(&suspects, |slice| {
            let mut cursor = Cursor::new(root, Access::Unlock)?;
            let corrections = slice.iter().filter_map(|&(path, entry)| {
                // What cannot be read is written again, and that reports any lasting fault.
                let metadata = cursor.metadata(path).ok().flatten().unwrap_or_default();
                if metadata.has_other_names && self.watcher.as_ref().is_some_and(|it| it.distrust(path)) {
                    _ = has_new_link.set(());
                }
                let found = verify(&mut cursor, path, entry, &metadata, trust_stamps, now);
                (found != *entry).then(|| (path.to_owned(), found))
            });
            io::Result::Ok(corrections.collect())
        });
        if is_partial && has_new_link.get().is_some() {
            // Its other name may be a synced one too, which got no event.
            self.forget();
            return self.survey(root, tree, trust_stamps, should_watch);
        }
        corrections.inspect_err(|_| self.forget())
    }
}

/// The files whose stamps are not those in their entries.
fn restamped<'a>(
    root: &Path,
    entries: impl Iterator<Item = (&'a BStr, &'a Entry)>,
) -> io::Result<Vec<BString>> {
    let mut cursor = Cursor::new(root, Access::Read)?;
    let mut stamp = |path| Some(cursor.metadata(path).ok()??.stamp());
    let changed =
        entries.filter(|(path, entry)| entry.kind == Kind::File && stamp(path.as_bytes()) != entry.stamp);
    Ok(changed.map(|(path, _)| path.into()).collect())
}

fn watch(watcher: &Watcher, root: &Path, entries: &[(&BStr, &Entry)]) -> io::Result<()> {
    watcher.add(root, b"")?;
    let mut last = b"".as_slice();
    for (path, _) in entries {
        for folder in ancestors(path).map(|folder| &path[..=folder.len()]).filter(|it| !last.starts_with(it))
        {
            watcher.add(&root.join(OsStr::from_bytes(&folder[..folder.len() - 1])), folder.as_bytes())?;
        }
        last = split_name(path).0;
    }
    Ok(())
}

/// The entry with a current stamp if the disk still agrees with it, and else an unknown one.
fn verify(
    cursor: &mut Cursor,
    path: &BStr,
    entry: &Entry,
    metadata: &Metadata,
    trust_stamps: bool,
    now: Time,
) -> Entry {
    let intact = match entry.kind {
        _ if trust_stamps && entry.stamp == Some(metadata.stamp()) => true,
        Kind::Index => trust_stamps && entry.stamp == Some(metadata.index_stamp()),
        Kind::Folder => metadata.kind() == Some(Kind::Folder),
        Kind::Pack => {
            (metadata.kind(), metadata.size) == (Some(Kind::File), entry.size)
                && (trust_stamps || git::has_right_checksum(cursor, path).unwrap_or(false))
        }
        Kind::File | Kind::Link
            if (metadata.kind(), metadata.permissions(), metadata.size)
                == (Some(entry.kind), entry.permissions, entry.size)
                && cursor.digest(path).is_ok_and(|digest| digest == Some(entry.digest)) =>
        {
            return Entry { stamp: metadata.settled_stamp(now), ..*entry };
        }
        _ => false,
    };
    if intact { *entry } else { Entry::default() }
}
