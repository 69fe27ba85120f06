//! One workspace on the runner, and the record of what sync has placed in it.
//!
//! The helper starts in the lease's folder. There, `<name>` is the workspace, and `.crabbox/<name>`
//! holds its lock, ledger and stage. Plain mode keeps the same layout.

use std::ffi::OsStr;
use std::fs;
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use bstr::{BStr, BString, ByteSlice};
use rustix::fs::{AtFlags, CWD};

use crate::command::end_abandoned_run;
use crate::folder::{Access, Cursor, open_folder, remove_all, unless_missing};
use crate::frame::garbled;
use crate::git::GitFiles;
use crate::ledger::{Condition, Ledger};
use crate::stage::{Stage, at, overtaken};
use crate::stamp::{Time, boot};
use crate::survey::Surveyor;
use crate::tree::{Entry, Kind, Tree, TreeId, ancestors};
use crate::wire::{Check, Open, Opened, take_change};
use crate::{git, parallel};

pub(crate) struct Workspace {
    pub name: BString,
    pub root: PathBuf,
    pub state: PathBuf,
    ledger: Ledger,
    surveyor: Surveyor,
    /// The `.git` folders in the tree, if they are known.
    git_folders: Option<Vec<BString>>,
    git_files: GitFiles,
    stage: Option<Stage>,
    discard: bool,
    boot: u64,
}

impl Workspace {
    pub fn new(name: &[u8]) -> io::Result<Self> {
        let lease = std::env::current_dir()?;
        Cursor::new(&lease, Access::Read)?.locate(name)?;
        let [root, state] =
            [lease.clone(), lease.join(".crabbox")].map(|it| it.join(OsStr::from_bytes(name)));
        let ledger = Ledger::new(state.join("ledger"), Tree::default());
        let (surveyor, git_folders, git_files, stage, discard) = Default::default();
        Ok(Self {
            name: name.into(),
            root,
            state,
            ledger,
            surveyor,
            git_folders,
            git_files,
            stage,
            discard,
            boot: boot(),
        })
    }

    pub fn tree(&self) -> &Tree {
        self.ledger.tree()
    }

    /// The file that names the processes of the command that is running.
    pub fn running(&self) -> PathBuf {
        self.state.join("running")
    }

    /// With the lock held, any run that is still named there has lost its supervisor.
    pub fn end_abandoned_run(&self) {
        if let Some(family) = fs::read_to_string(self.running()).unwrap_or_default().split_whitespace().next()
        {
            end_abandoned_run(family);
            _ = fs::remove_file(self.running());
        }
    }

    /// With the lock held, finds what has changed since the last sync.
    pub fn open(&mut self, &Open { check, stays, ref run_id, .. }: &Open) -> io::Result<Opened> {
        let previous_run = fs::read_to_string(self.state.join("began")).unwrap_or_default().trim().into();
        // Ids have one length, so nothing need be cut off. That would have ext4 wait for the disk.
        let began =
            fs::File::options().create(true).write(true).truncate(false).open(self.state.join("began"));
        _ = began.and_then(|mut file| file.write_all(format!("{run_id}\n").as_bytes()));
        for leftover in ["stage", "trash", "plain"] {
            remove_path(&self.state.join(leftover))?;
        }
        self.ensure_root()?;
        self.discard = check == Check::Discard;
        if self.discard || !self.ledger.is_current() {
            let file = self.state.join("ledger");
            self.ledger = if self.discard { Ledger::new(file, Tree::default()) } else { Ledger::load(file)? };
            self.surveyor.forget();
            self.git_folders = None;
        }
        let (tree, before) = (self.tree().id(), self.ledger.condition());
        let mut damaged = Vec::new();
        if matches!(check, Check::Stamps | Check::Content) {
            damaged = self.survey(check == Check::Stamps && before.boot == self.boot, stays)?;
            self.clear_git_leftovers()?;
            self.ledger.save(Condition { boot: self.boot, ..before })?;
        }
        let (workdir, interrupted) = (self.root.as_os_str().as_bytes().into(), before.interrupted);
        Ok(Opened {
            workdir,
            previous_run,
            tree,
            damaged,
            interrupted,
            is_as_assumed: false,
            boot: self.boot,
        })
    }

    /// Between turns, finds what the command has changed, so that the next turn can repair it unasked.
    pub fn look_around(&mut self) -> Vec<BString> {
        // Whatever stands in the way here, the next turn puts right or reports.
        let is_possible = self.ledger.condition().boot == self.boot && !self.root.is_symlink();
        is_possible.then(|| self.survey(true, true).ok()).flatten().unwrap_or_default()
    }

    /// Between turns, looks for what no event told of, until `should_stop`.
    pub fn audit(&mut self, should_stop: impl Fn() -> bool) {
        self.surveyor.audit(&self.root, self.ledger.tree(), should_stop);
    }

    /// Corrects the ledger, and returns the paths that it no longer vouches for.
    fn survey(&mut self, trust_stamps: bool, should_watch: bool) -> io::Result<Vec<BString>> {
        let mut damaged = Vec::new();
        for (path, entry) in
            self.surveyor.survey(&self.root, self.ledger.tree(), trust_stamps, should_watch)?
        {
            self.ledger.set(path.as_bstr(), Some(entry));
            damaged.extend((entry.kind == Kind::Unknown).then_some(path));
        }
        Ok(damaged)
    }

    fn ensure_root(&self) -> io::Result<()> {
        if unless_missing(open_folder(CWD, self.root.as_os_str().as_bytes(), Access::Unlock))?.is_none() {
            remove_path(&self.root)?;
            fs::create_dir(&self.root)?;
        }
        Ok(())
    }

    fn clear_git_leftovers(&mut self) -> io::Result<()> {
        let mut cursor = Cursor::new(&self.root, Access::Unlock)?;
        let find = || git::git_folders(self.ledger.tree()).map(BString::from).collect();
        for folder in self.git_folders.get_or_insert_with(find) {
            if let Some((git_folder, _)) = unless_missing(cursor.locate(&[&folder[..], b"HEAD"].concat()))? {
                git::LEFTOVERS.iter().try_for_each(|name| remove_all(git_folder, name.as_bytes()))?;
            }
        }
        Ok(())
    }

    pub fn accept(&mut self, mut changes: &[u8]) -> io::Result<()> {
        let (mut stage, mut workspace) = (self.take_stage()?, Cursor::new(&self.root, Access::Read)?);
        while !changes.is_empty() {
            stage.accept(take_change(&mut changes)?, self.tree(), &mut workspace)?;
        }
        stage.read_ahead(&self.root);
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
            return Err(if stage.has_copied {
                overtaken()
            } else {
                garbled("the changes do not add up to the checkout")
            });
        }
        if std::mem::take(&mut self.discard) {
            fs::rename(&self.root, self.state.join("trash"))?;
            self.ensure_root()?;
        }
        // Recorded first, so that after a crash the next sync knows every path that it may find.
        let edits = std::mem::take(&mut stage.edits);
        let is_new_head = |path: &BString, entry: &Option<_>| {
            path.ends_with(b".git/HEAD") && self.tree().get(path).is_some() != entry.is_some()
        };
        if edits.iter().any(|(path, entry)| is_new_head(path, entry)) {
            self.git_folders = None;
        }
        self.surveyor.placed(edits.keys());
        let earlier_indexes = self.git_files.intact_indexes(&self.root, self.ledger.tree(), &stage.indexes);
        edits.keys().for_each(|path| self.ledger.set(path.as_bstr(), Some(Entry::default())));
        let before = self.ledger.condition();
        let was_empty = before == Condition::default() && self.tree().iter().len() == edits.len();
        self.ledger.save(Condition { interrupted: true, ..before })?;

        let mut cursor = Cursor::new(&self.root, Access::Unlock)?;
        for (path, _) in edits.iter().filter(|(_, entry)| entry.is_none()) {
            self.remove(&mut cursor, path).map_err(|error| at(path, error))?;
        }
        stage.place(&self.root)?;
        edits.iter().for_each(|(path, entry)| self.ledger.set(path.as_bstr(), *entry));
        let placed = edits.iter().filter_map(|(path, entry)| Some((path.as_bstr(), (*entry)?)));
        let (made, received): (Vec<_>, Vec<_>) =
            placed.partition(|(_, entry)| matches!(entry.kind, Kind::Pack | Kind::Index));
        let (root, tree) = (&self.root, self.ledger.tree());
        let stamped = match stage.packs.is_empty() && stage.indexes.is_empty() {
            true => stamp(root, &received)?,
            false => {
                let rewritten: Vec<_> = edits.keys().map(|path| path.as_bstr()).collect();
                self.git_files
                    .make(root, tree, &mut stage, earlier_indexes, &rewritten, || stamp(root, &received))?
            }
        };
        for (path, entry) in stamped.into_iter().chain(stamp(root, &made)?) {
            self.ledger.set(path, Some(entry));
        }
        // Stamps from before a reboot stay suspect until a survey has seen them.
        let boot = if was_empty { self.boot } else { before.boot };
        self.ledger.save(Condition { interrupted: false, boot })?;
        self.git_files.seal();
        self.discard_stage()?;
        remove_path(&self.state.join("trash"))
    }

    /// Frees what the commit replaced while the command runs.
    fn discard_stage(&self) -> io::Result<()> {
        let replaced = self.state.join("replaced");
        fs::create_dir_all(&replaced)?;
        fs::rename(self.state.join("stage"), replaced.join(Time::now().nanos().to_string()))?;
        // A helper that left too early may have had some too.
        std::thread::spawn(|| {
            fs::read_dir(replaced).into_iter().flatten().flatten().for_each(|it| _ = remove_path(&it.path()))
        });
        Ok(())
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
}

fn stamp<'a>(root: &Path, placed: &[(&'a BStr, Entry)]) -> io::Result<Vec<(&'a BStr, Entry)>> {
    let now = Time::now();
    parallel::map_slices(placed, |slice| {
        let mut cursor = Cursor::new(root, Access::Read)?;
        let stamp = |&(path, entry): &(&'a BStr, Entry)| {
            let metadata = cursor.metadata(path)?.unwrap_or_default();
            let entry = match entry.kind {
                Kind::File | Kind::Link => Entry { stamp: metadata.settled_stamp(now), ..entry },
                Kind::Index => Entry { stamp: Some(metadata.index_stamp()), ..entry },
                Kind::Pack => Entry { size: metadata.size, ..entry },
                Kind::Folder | Kind::Unknown => entry,
            };
            Ok((path, entry))
        };
        slice.iter().map(stamp).collect()
    })
}

fn remove_path(path: &Path) -> io::Result<()> {
    remove_all(CWD, path.as_os_str().as_bytes())
}
