//! Bringing back what a command changed, without trusting the runner and without losing a local edit.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, Read};
use std::os::fd::BorrowedFd;
use std::os::unix::ffi::OsStrExt;

use std::path::Path;

use bstr::{BStr, BString, ByteSlice};
use crabbox_core::{Context, ErrorKind, Result};
use crabbox_runner::folder::{Access, Cursor};
use crabbox_runner::frame;
use crabbox_runner::tree::{Entry, Kind, ancestors, split_name};
use gix_validate::path::component;
use rustix::fs::{self, AtFlags, Mode, OFlags};
use serde::{Deserialize, Serialize};

use crate::git::GITLINK;
use crate::scan::Scan;

const LONGEST_LINK: u64 = 4096;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Pulled {
    Added,
    Modified,
    Removed,
    /// Left alone, because it has changed here too.
    Kept,
}

impl Scan {
    /// Those of the runner's paths that could sync. Only such a path is ever written.
    pub fn pullable(&self, mut paths: Vec<BString>, are_folders: bool) -> Result<Vec<BString>> {
        let options = component::Options { protect_windows: false, protect_hfs: true, protect_ntfs: true };
        paths.retain(|path| {
            let (repository, full) =
                (&self.repositories[self.owner(path)], self.root.join(OsStr::from_bytes(path)));
            let is_tracked = repository.is_tracked && repository.tracked.get(path).is_some();
            let is_submodule =
                |folder: &[u8]| repository.tracked.get(folder).is_some_and(|(it, _)| it.mode == GITLINK);
            path.split_str("/")
                .all(|name| component(name.as_bstr(), None, options).is_ok() && !name.contains(&0))
                && !full.starts_with(&repository.checkout.git_folder)
                && !full.starts_with(&repository.checkout.common_folder)
                && !ancestors(path).any(is_submodule)
                && if are_folders {
                    self.rules.may_select_below(path, false)
                } else {
                    self.rules.selects(path, is_tracked)
                }
        });
        // With its slash, a folder that is not here yet still matches a pattern for folders.
        let own =
            |path: &BString, prefix: &BString| [&path[prefix.len()..], &b"/"[..are_folders.into()]].concat();
        let mut untracked = BTreeMap::<_, Vec<_>>::new();
        for path in &paths {
            let (owner, repository) = (self.owner(path), &self.repositories[self.owner(path)]);
            if repository.tracked.get(path).is_none() {
                untracked.entry(owner).or_default().push(own(path, &repository.prefix));
            }
        }
        let mut ignored = BTreeSet::new();
        for (owner, paths) in untracked {
            let repository = &self.repositories[owner];
            let found = repository.checkout.ignored(paths.iter().map(Vec::as_slice))?;
            ignored.extend(
                found.iter().map(|path| repository.full_path(path.strip_suffix(b"/").unwrap_or(path))),
            );
        }
        paths.retain(|path| !ignored.contains(path));
        Ok(paths)
    }

    /// Makes `path` what the runner has, if it is still what was `synced`. `None` if nothing was to do.
    ///
    /// `content` is read to its end either way, with the frame that says whether it was whole.
    pub fn pull<R: Read>(
        &self,
        path: &BStr,
        synced: Option<&Entry>,
        theirs: &Entry,
        content: &mut R,
        backups: &Path,
    ) -> Result<Option<Pulled>> {
        let cannot = || format!("pull {path}");
        let (mut cursor, is_whole) = (self.cursor()?, |content: &mut R| frame::read::<bool>(content));
        let back_up = |ours: &Entry| {
            let indexed = self.repositories[self.owner(path)].tracked.get(path);
            if ours.kind != Kind::File || indexed.is_some_and(|(entry, _)| entry.id.as_bytes() == ours.digest)
            {
                return Ok(());
            }
            let [from, to] = [&self.root, backups].map(|folder| folder.join(OsStr::from_bytes(path)));
            std::fs::create_dir_all(to.parent().unwrap_or(backups))
                .and_then(|()| std::fs::copy(from, to))
                .map(drop)
        };
        if theirs.kind == Kind::Unknown {
            let ours = describe(&mut cursor, path).context(ErrorKind::Sync, cannot)?;
            return match (ours, synced) {
                (Some(ours), Some(synced)) if ours == unstamped(synced) => back_up(&ours)
                    .and_then(|()| remove(&mut cursor, path))
                    .context(ErrorKind::Sync, cannot)
                    .map(|()| Some(Pulled::Removed)),
                (Some(_), Some(_)) => Ok(Some(Pulled::Kept)),
                _ => Ok(None),
            };
        }
        let draft = format!(".crabbox-pull-{}", std::process::id());
        let mut creator = Cursor::new(&self.root, Access::Create).context(ErrorKind::Sync, cannot)?;
        let folder = match creator.locate(path) {
            // A file or a link stands where the runner has a folder.
            Err(cause) if cause.kind() == io::ErrorKind::NotFound => {
                let skipped =
                    io::copy(&mut content.take(theirs.size), &mut io::sink()).and_then(|_| is_whole(content));
                return skipped.context(ErrorKind::Sync, cannot).map(|_| Some(Pulled::Kept));
            }
            located => located.context(ErrorKind::Sync, cannot)?.0,
        };
        let mut replace = || {
            write_draft(folder, &draft, theirs, content)?;
            if !is_whole(content)? {
                return Err(io::Error::other("it is still being written on the runner"));
            }
            let new = describe(&mut cursor, &[split_name(path).0, draft.as_bytes()].concat())?;
            // Looked at last, so that an edit made during the transfer counts.
            let ours = describe(&mut cursor, path)?;
            Ok(match ours {
                _ if ours == new || new == synced.map(unstamped) => None,
                _ if ours != synced.map(unstamped) => Some(Pulled::Kept),
                _ => {
                    ours.iter().try_for_each(back_up)?;
                    fs::renameat(folder, &draft, folder, split_name(path).1)?;
                    Some(if ours.is_some() { Pulled::Modified } else { Pulled::Added })
                }
            })
        };
        let outcome = replace();
        _ = fs::unlinkat(folder, &draft, AtFlags::empty());
        outcome.context(ErrorKind::Sync, cannot)
    }
}

fn unstamped(entry: &Entry) -> Entry {
    Entry { stamp: None, ..*entry }
}

fn describe(cursor: &mut Cursor, path: &[u8]) -> io::Result<Option<Entry>> {
    let Some(metadata) = cursor.metadata(path)? else { return Ok(None) };
    let Some(kind @ (Kind::File | Kind::Link)) = metadata.kind() else { return Ok(Some(Entry::default())) };
    let digest =
        cursor.digest(path)?.filter(|_| cursor.metadata(path).is_ok_and(|after| after == Some(metadata)));
    let entry = |digest| Entry {
        kind,
        permissions: metadata.permissions(),
        size: metadata.size,
        digest,
        stamp: None,
    };
    Ok(Some(digest.map(entry).unwrap_or_default()))
}

fn write_draft(folder: BorrowedFd, name: &str, theirs: &Entry, content: &mut impl Read) -> io::Result<()> {
    let mut content = content.take(theirs.size);
    if theirs.kind == Kind::Link && theirs.size <= LONGEST_LINK {
        let mut target = Vec::new();
        content.read_to_end(&mut target)?;
        return Ok(fs::symlinkat(target, folder, name)?);
    }
    let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
    let mut file = File::from(fs::openat(folder, name, flags, Mode::RUSR | Mode::WUSR)?);
    io::copy(&mut content, &mut file)?;
    Ok(fs::fchmod(&file, Mode::from_raw_mode((theirs.permissions & 0o777).into()))?)
}

/// Removes a file, and the folders that this leaves empty.
fn remove(cursor: &mut Cursor, path: &[u8]) -> io::Result<()> {
    let (folder, name) = cursor.locate(path)?;
    fs::unlinkat(folder, name, AtFlags::empty())?;
    let mut remove_folder =
        |path| cursor.locate(path).is_ok_and(|(at, name)| fs::unlinkat(at, name, AtFlags::REMOVEDIR).is_ok());
    _ = ancestors(path).rev().all(&mut remove_folder);
    Ok(())
}
