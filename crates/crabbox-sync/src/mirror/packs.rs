//! The packs on the runner, and the laptop's note of what is in each.

use std::collections::HashSet;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use bstr::{BString, ByteSlice};
use crabbox_core::{Context, ErrorKind, Result};
use crabbox_runner::folder::{Access, Cursor};
use crabbox_runner::git::{PackWriter, pack_paths};
use crabbox_runner::tree::{Entry, Kind, split_name};
use crabbox_runner::wire::Change;
use gix_hash::ObjectId;
use xxhash_rust::xxh3::xxh3_128;

use crate::scan::{Repository, Scan};
use crate::transfer::Transfer;

/// Git slows down with many packs, so past this they are made anew.
const MOST_PACKS: usize = 200;
const FEW_OBJECTS: usize = 500;
/// Keeps `git pack-objects` small in memory, and its output to one pack and one index.
const PACK_SETTINGS: [&str; 9] = [
    "core.bigFileThreshold=8m",
    "core.deltaBaseCacheLimit=8m",
    "core.packedGitLimit=16m",
    "core.packedGitWindowSize=4m",
    "core.fsync=none",
    "pack.compression=1",
    "pack.packSizeLimit=0",
    "pack.threads=1",
    "pack.windowMemory=8m",
];

/// Object ids are hashes already, so this set does not hash them again.
pub(super) type Held = gix_hashtable::HashSet<ObjectId>;
/// Each object with a path that it has, which helps Git to find deltas, and whether it is a blob.
pub(super) type Named = gix_hashtable::HashMap<ObjectId, (BString, bool)>;

pub(super) struct Packs {
    /// The workspace's pack folder and the start of a pack's name, which names the exclude rules.
    stem: BString,
    pub paths: Vec<BString>,
    pub objects: Held,
}

fn notes(transfer: &Transfer) -> PathBuf {
    transfer.cache.join("packs")
}

/// The name of a pack's note, from the path of either of its files.
fn note_name(path: &[u8]) -> &std::ffi::OsStr {
    let name = split_name(path).1;
    std::ffi::OsStr::from_bytes(name.rsplit_once_str(".").map_or(name, |(stem, _)| stem))
}

impl Packs {
    /// The packs in `folder`, or none if any is damaged, unknown or made under other rules.
    pub fn held(transfer: &Transfer, folder: BString, rules: u32) -> Self {
        let stem = BString::from([folder.as_slice(), format!("pack-{rules:08x}").as_bytes()].concat());
        let usable = || {
            let (mut paths, mut objects) = (Vec::new(), Held::default());
            for (path, entry) in transfer.tree().starting_with(&folder) {
                paths.push(path.to_owned());
                if entry.kind != Kind::Pack || !path.starts_with(&stem) || paths.len() > 2 * MOST_PACKS {
                    return None;
                }
                if path.ends_with(b".pack") {
                    let note = fs::read(notes(transfer).join(note_name(path))).ok()?;
                    let (&width, ids) = note.split_first().filter(|_| path.contains_str(name_of(&note)))?;
                    objects.reserve(ids.len() / usize::from(width));
                    objects.extend(ids.chunks(width.into()).map(ObjectId::from_bytes_or_panic));
                }
            }
            Some((paths, objects))
        };
        let (paths, objects) = usable().unwrap_or_default();
        Self { stem, paths, objects }
    }

    /// Sends the objects that are not held yet. A blob that equals a synced file is not sent again.
    pub fn add(&mut self, transfer: &mut Transfer, repository: &Repository, mut wanted: Named) -> Result<()> {
        wanted.retain(|id, _| !self.objects.contains(id));
        let (mut ids, mut files) = (Vec::new(), Vec::new());
        let can_copy = transfer.destination.has_helper() && !wanted.is_empty();
        for (entry, _) in repository.tracked.present().take_while(|_| can_copy) {
            if wanted.contains_key(&entry.id)
                && transfer.tree().get(&entry.path).is_some_and(|file| file.digest == entry.id.as_bytes())
            {
                wanted.remove(&entry.id);
                ids.push(entry.id);
                files.push(entry.path.as_bstr());
            }
        }
        if !files.is_empty() {
            let stem = self.register(transfer, ids)?;
            pack_paths(&stem)
                .iter()
                .for_each(|path| transfer.note(path.as_bstr(), Some(Entry::of_kind(Kind::Pack))));
            transfer.destination.send(&Change::Pack { stem: stem.as_bstr(), files })?;
        }
        let is_slight = wanted.len() <= FEW_OBJECTS && !wanted.values().any(|(_, is_blob)| *is_blob);
        match repository.checkout.hash {
            _ if wanted.is_empty() => Ok(()),
            gix_hash::Kind::Sha1 if is_slight => self.send_unpacked(transfer, repository, wanted),
            _ => self.send_from_git(transfer, repository, wanted),
        }
    }

    /// For a new commit and its trees, which `pack-objects` takes several times longer over.
    fn send_unpacked(
        &mut self,
        transfer: &mut Transfer,
        repository: &Repository,
        wanted: Named,
    ) -> Result<()> {
        let ids: String = wanted.keys().map(|id| format!("{id}\n")).collect();
        let objects =
            repository.checkout.git(["cat-file", "--batch=%(objecttype) %(objectsize)", "--buffer"]);
        let (objects, mut bytes) = (objects.input(ids).output()?, Vec::new());
        let (mut rest, mut pack) = (objects.as_slice(), PackWriter::new(&mut bytes, wanted.len()));
        let mut add = |id: &ObjectId| {
            let (header, after) = rest.split_once_str("\n")?;
            let (kind, size) = header.to_str().ok()?.split_once(' ')?;
            let kind = 1 + ["commit", "tree", "blob", "tag"].iter().position(|known| *known == kind)? as u8;
            let (content, after) = after.split_at_checked(size.parse().ok()?)?;
            rest = after.get(1..)?;
            pack.add(id.as_bytes().try_into().ok()?, kind, content.len() as u64, |write| write(content)).ok()
        };
        if !wanted.keys().all(|id| add(id).is_some()) {
            // It names what is missing.
            return self.send_from_git(transfer, repository, wanted);
        }
        let index = pack.finish().context(ErrorKind::Sync, || "write a Git pack")?;
        let stem = self.register(transfer, wanted.into_keys().collect())?;
        for (path, content) in pack_paths(&stem).iter().zip([bytes, index]) {
            let (path, kind, size) = (path.as_bstr(), Kind::Pack, content.len() as u64);
            let entry = Entry { size, ..Entry::of_kind(kind) };
            transfer.record(&Change::Write { path, kind, permissions: 0, size }, path, Some(entry))?;
            transfer.destination.send(&Change::Data(content.as_bstr()))?;
        }
        Ok(())
    }

    fn send_from_git(
        &mut self,
        transfer: &mut Transfer,
        repository: &Repository,
        wanted: Named,
    ) -> Result<()> {
        let stem = self.register(transfer, wanted.keys().copied().collect())?;
        let cannot = || format!("write a Git pack in {}", transfer.cache.display());
        // Git drafts a pack in its object folder. Ours borrows the user's objects and leaves them alone.
        let scratch = tempfile::tempdir_in(notes(transfer)).context(ErrorKind::Sync, cannot)?;
        let (folder, objects) = (scratch.path(), repository.checkout.common_folder.join("objects"));
        fs::create_dir(folder.join("info"))
            .and_then(|()| fs::create_dir(folder.join("pack")))
            .and_then(|()| fs::write(folder.join("info/alternates"), objects.as_os_str().as_bytes()))
            .context(ErrorKind::Sync, cannot)?;
        let mut list = Vec::new();
        for (id, (path, _)) in wanted {
            list.extend(bstr::concat([id.to_string().as_bytes(), b" ", &path.replace("\n", " "), b"\n"]));
        }
        let settings = PACK_SETTINGS.into_iter().flat_map(|setting| ["-c", setting]);
        let mut git = repository.checkout.git(settings.chain(["pack-objects", "-q", "--delta-base-offset"]));
        git.command.arg(folder.join("made")).env("GIT_OBJECT_DIRECTORY", folder);
        let made = [b"made-", git.input(list).output()?.trim_ascii()].concat();
        let mut cursor = Cursor::new(folder, Access::Read).context(ErrorKind::Sync, cannot)?;
        for (from, to) in pack_paths(&made).iter().zip(pack_paths(&stem)) {
            if !transfer.copy(&mut cursor, folder, from, to.as_bstr(), Some(Kind::Pack))? {
                return Err(ErrorKind::Sync.error(format!("git pack-objects did not write {from}")));
            }
        }
        Ok(())
    }

    /// Notes a new pack's objects, and returns its path without an extension.
    fn register(&mut self, transfer: &Transfer, mut ids: Vec<ObjectId>) -> Result<BString> {
        ids.sort_unstable();
        let mut note = vec![ids[0].as_bytes().len() as u8];
        note.extend(ids.iter().flat_map(|id| id.as_bytes()));
        let stem = BString::from([&self.stem, name_of(&note).as_bytes()].concat());
        let folder = notes(transfer);
        fs::create_dir_all(&folder)
            .and_then(|()| fs::write(folder.join(note_name(&stem)), note))
            .context(ErrorKind::Sync, || format!("write in {}", folder.display()))?;
        self.objects.extend(ids);
        self.paths.extend(pack_paths(&stem));
        Ok(stem)
    }
}

fn name_of(note: &[u8]) -> String {
    format!("{:032x}", xxh3_128(note))
}

/// Removes the notes of packs that the workspace no longer has, and what killed runs left beside them.
pub(super) fn forget_unused(transfer: &Transfer, scan: &Scan) {
    let folders: Vec<_> =
        scan.repositories.iter().map(|repository| repository.full_path(b".git/objects/pack/")).collect();
    let packs = folders.iter().flat_map(|folder| transfer.tree().starting_with(folder));
    let used: HashSet<_> = packs.map(|(path, _)| note_name(path)).collect();
    for entry in fs::read_dir(notes(transfer)).into_iter().flatten().flatten() {
        if !used.contains(entry.file_name().as_os_str()) {
            _ = fs::remove_file(entry.path()).or_else(|_| fs::remove_dir_all(entry.path()));
        }
    }
}
