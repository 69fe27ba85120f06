//! One workspace on the runner, and the record of what sync has placed in it.
//!
//! The helper starts in the lease's folder. There, `<name>` is the workspace, and `.crabbox/<name>`
//! holds its lock, ledger and stage. Plain mode keeps the same layout.

use std::ffi::OsStr;
use std::fs::{self, File, TryLockError};
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use bstr::{BStr, BString, ByteSlice};
use rustix::fs::{AtFlags, CWD};

use crate::folder::{Access, Cursor, open_folder, remove_all, unless_missing};
use crate::ledger::{Condition, Ledger};
use crate::stage::{Stage, at, merge};
use crate::stamp::Time;
use crate::tree::{Entry, Kind, Tree, TreeId, ancestors};
use crate::wire::{Check, Opened, Reply, garbled, take_change};
use crate::{git, parallel};

pub(crate) struct Workspace {
    root: PathBuf,
    pub state: PathBuf,
    ledger: Ledger,
    stage: Option<Stage>,
    discard: bool,
    boot: u64,
    lock: File,
}

impl Workspace {
    /// Waits for the workspace's lock, and says so if another run has it.
    pub fn lock(name: &[u8], say: impl Fn(&Reply)) -> io::Result<Self> {
        let lease = std::env::current_dir()?;
        Cursor::new(&lease, Access::Read)?.locate(name)?;
        let name = OsStr::from_bytes(name);
        let state = lease.join(".crabbox").join(name);
        fs::create_dir_all(&state)?;
        let lock = File::options().create(true).append(true).open(state.join("lock"))?;
        match lock.try_lock() {
            Err(TryLockError::WouldBlock) => {
                say(&Reply::Queued);
                lock.lock()?;
                say(&Reply::Admitted);
            }
            other => other?,
        }
        let boot =
            fs::read("/proc/sys/kernel/random/boot_id").map_or(0, |id| xxhash_rust::xxh3::xxh3_64(&id));
        let ledger = Ledger::new(state.join("ledger"), Tree::default());
        Ok(Self { root: lease.join(name), state, ledger, stage: None, discard: false, boot, lock })
    }

    pub fn unlock(&self) {
        _ = self.lock.unlock();
    }

    pub fn tree(&self) -> &Tree {
        self.ledger.tree()
    }

    /// Loads the ledger and finds what has changed since it was written.
    pub fn open(&mut self, check: Check) -> io::Result<Opened> {
        for leftover in ["stage", "trash", "plain"] {
            remove_path(&self.state.join(leftover))?;
        }
        self.ensure_root()?;
        self.discard = check == Check::Discard;
        if !self.discard {
            self.ledger = Ledger::load(self.state.join("ledger"))?;
        }
        let (tree, before) = (self.tree().id(), self.ledger.condition());
        let mut damaged = Vec::new();
        if matches!(check, Check::Stamps | Check::Content) {
            let trust_stamps = check == Check::Stamps && before.boot == self.boot;
            for (path, entry) in self.survey(trust_stamps)? {
                self.ledger.set(path.as_bstr(), Some(entry));
                damaged.extend((entry.kind == Kind::Unknown).then_some(path));
            }
            self.clear_git_leftovers()?;
            self.ledger.save(Condition { boot: self.boot, ..before })?;
        }
        let workdir = self.root.as_os_str().as_bytes().into();
        Ok(Opened { workdir, tree, damaged, interrupted: before.interrupted })
    }

    fn ensure_root(&self) -> io::Result<()> {
        if unless_missing(open_folder(CWD, self.root.as_os_str().as_bytes(), Access::Unlock))?.is_none() {
            remove_path(&self.root)?;
            fs::create_dir(&self.root)?;
        }
        Ok(())
    }

    /// The entries that no longer describe what is on disk, each with its correction.
    fn survey(&self, trust_stamps: bool) -> io::Result<Vec<(BString, Entry)>> {
        let now = Time::now();
        let known: Vec<_> = self.tree().iter().filter(|(_, entry)| entry.kind != Kind::Unknown).collect();
        parallel::map_slices(&known, |slice| {
            let mut cursor = Cursor::new(&self.root, Access::Unlock)?;
            let corrections = slice.iter().filter_map(|&(path, entry)| {
                // What cannot be read is written again, and that reports any lasting fault.
                let found = verify(&mut cursor, path, entry, trust_stamps, now).unwrap_or_default();
                (found != *entry).then(|| (path.to_owned(), found))
            });
            Ok(corrections.collect())
        })
    }

    fn clear_git_leftovers(&self) -> io::Result<()> {
        let mut cursor = Cursor::new(&self.root, Access::Unlock)?;
        for folder in git::git_folders(self.tree()) {
            if let Some((git_folder, _)) = unless_missing(cursor.locate(&[folder, b"HEAD"].concat()))? {
                git::LEFTOVERS.iter().try_for_each(|name| remove_all(git_folder, name.as_bytes()))?;
            }
        }
        Ok(())
    }

    pub fn accept(&mut self, mut changes: &[u8]) -> io::Result<()> {
        let mut stage = self.take_stage()?;
        while !changes.is_empty() {
            stage.accept(take_change(&mut changes)?)?;
        }
        self.stage = Some(stage);
        Ok(())
    }

    fn take_stage(&mut self) -> io::Result<Stage> {
        self.stage.take().map_or_else(|| Stage::create(&self.state.join("stage")), Ok)
    }

    /// Frees the disk space of a transfer that will not be committed.
    pub fn abandon_stage(&mut self) {
        _ = remove_path(&self.state.join("stage"));
    }

    /// Moves the staged changes into the workspace.
    pub fn commit(&mut self, target: TreeId) -> io::Result<()> {
        let mut stage = self.take_stage()?;
        if self.tree().id_after(&stage.edits) != target {
            return Err(garbled("the changes do not add up to the checkout"));
        }
        if std::mem::take(&mut self.discard) {
            fs::rename(&self.root, self.state.join("trash"))?;
            self.ensure_root()?;
        }
        // Recorded first, so that after a crash the next sync knows every path that it may find.
        let edits = std::mem::take(&mut stage.edits);
        edits.keys().for_each(|path| self.ledger.set(path.as_bstr(), Some(Entry::default())));
        let before = self.ledger.condition();
        self.ledger.save(Condition { interrupted: true, ..before })?;

        let mut cursor = Cursor::new(&self.root, Access::Unlock)?;
        for (path, _) in edits.iter().filter(|(_, entry)| entry.is_none()) {
            self.remove(&mut cursor, path).map_err(|error| at(path, error))?;
        }
        self.merge_stage()?;
        edits.iter().for_each(|(path, entry)| self.ledger.set(path.as_bstr(), *entry));
        if !stage.packs.is_empty() || !stage.indexes.is_empty() {
            self.make_git_files(&stage)?;
        }
        self.stamp(edits.into_iter().filter_map(|(path, entry)| Some((path, entry?))).collect())?;
        // Stamps from before a reboot stay suspect until a survey has seen them.
        let boot = if before == Condition::default() { self.boot } else { before.boot };
        self.ledger.save(Condition { interrupted: false, boot })?;
        remove_path(&self.state.join("trash"))
    }

    fn merge_stage(&self) -> io::Result<()> {
        let stage = self.state.join("stage");
        merge(File::open(&stage)?.as_fd(), File::open(&self.root)?.as_fd())?;
        remove_path(&stage)
    }

    /// Removes a synced path, and the folders that this leaves empty.
    fn remove(&self, cursor: &mut Cursor, path: &[u8]) -> io::Result<()> {
        let Some(metadata) = cursor.metadata(path)? else { return Ok(()) };
        let is_folder = metadata.kind() == Some(Kind::Folder);
        if !is_folder {
            let (folder, name) = cursor.locate(path)?;
            rustix::fs::unlinkat(folder, name, AtFlags::empty())?;
        }
        for path in is_folder.then_some(path).into_iter().chain(ancestors(path).rev()) {
            let wanted = self.tree().get(path).is_some_and(|entry| entry.kind == Kind::Folder);
            let (folder, name) = cursor.locate(path)?;
            if wanted || rustix::fs::unlinkat(folder, name, AtFlags::REMOVEDIR).is_err() {
                break;
            }
        }
        Ok(())
    }

    fn make_git_files(&self, wanted: &Stage) -> io::Result<()> {
        let mut stage = Stage::create(&self.state.join("stage"))?;
        let mut cursor = Cursor::new(&self.root, Access::Read)?;
        for (stem, files) in &wanted.packs {
            let [pack, index] = git::pack_paths(stem);
            let files: Vec<_> = files.iter().map(|path| path.as_bstr()).collect();
            let contents =
                git::write_pack(stage.create_file(&pack, 0o644)?, &files, self.tree(), &mut cursor)?;
            stage.create_file(&index, 0o644)?.write_all(&contents)?;
        }
        for recipe in &wanted.indexes {
            let contents = recipe.render(self.tree(), |path| cursor.metadata(path))?;
            stage.create_file(&recipe.git_path("index"), 0o644)?.write_all(&contents)?;
        }
        self.merge_stage()
    }

    fn stamp(&mut self, placed: Vec<(BString, Entry)>) -> io::Result<()> {
        let now = Time::now();
        let stamped = parallel::map_slices(&placed, |slice| {
            let mut cursor = Cursor::new(&self.root, Access::Read)?;
            let stamp = |(path, entry): &(BString, Entry)| {
                let metadata = cursor.metadata(path)?.unwrap_or_default();
                Ok(match entry.kind {
                    Kind::File | Kind::Link => Entry { stamp: metadata.settled_stamp(now), ..*entry },
                    // Git replaces its index by renaming, so even a fresh stamp tells.
                    Kind::Index => Entry { stamp: Some(metadata.stamp()), ..*entry },
                    Kind::Pack => Entry { size: metadata.size, ..*entry },
                    Kind::Folder | Kind::Unknown => *entry,
                })
            };
            slice.iter().map(stamp).collect::<io::Result<_>>()
        })?;
        placed
            .iter()
            .zip(stamped)
            .for_each(|((path, _), entry)| self.ledger.set(path.as_bstr(), Some(entry)));
        Ok(())
    }
}

/// The entry with a current stamp if the disk still agrees with it, and else an unknown one.
fn verify(
    cursor: &mut Cursor,
    path: &BStr,
    entry: &Entry,
    trust_stamps: bool,
    now: Time,
) -> io::Result<Entry> {
    let metadata = cursor.metadata(path)?.unwrap_or_default();
    let intact = match entry.kind {
        _ if trust_stamps && entry.stamp == Some(metadata.stamp()) => true,
        Kind::Folder => metadata.kind() == Some(Kind::Folder),
        Kind::Pack => trust_stamps && metadata.kind() == Some(Kind::File) && metadata.size == entry.size,
        Kind::File | Kind::Link
            if (metadata.kind(), metadata.permissions(), metadata.size)
                == (Some(entry.kind), entry.permissions, entry.size)
                && cursor.digest(path)? == Some(entry.digest) =>
        {
            return Ok(Entry { stamp: metadata.settled_stamp(now), ..*entry });
        }
        _ => false,
    };
    Ok(if intact { *entry } else { Entry::default() })
}

fn remove_path(path: &Path) -> io::Result<()> {
    remove_all(CWD, path.as_os_str().as_bytes())
}
