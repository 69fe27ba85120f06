//! The packs on the runner, and the laptop's note of what is in each.

use std::collections::{HashMap, HashSet};
use std::fs::{self, File};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use bstr::{BString, ByteSlice};
use crabbox_core::{Context, ErrorKind, Result};
use crabbox_runner::folder::{Access, Cursor};
use crabbox_runner::git::{Mapped, PackWriter, map, pack_paths};
use crabbox_runner::locked;
use crabbox_runner::tree::{Entry, Kind, split_name};
use crabbox_runner::wire::Change;
use gix_hash::ObjectId;
use xxhash_rust::xxh3::xxh3_128;

use crate::git::{Indexed, Loose};
use crate::scan::{Repository, Scan, State};
use crate::transfer::Transfer;

/// Git slows down with many packs, so past this they are made anew.
const MOST_PACKS: usize = 200;
const LONG_NOTE: u64 = 32 << 10;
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

/// The long notes that have been checked. A note's name tells its content, so none gets out of date.
#[derive(Default)]
pub(crate) struct LongNotes(Mutex<HashMap<PathBuf, Arc<Mapped>>>);

/// What the runner's packs hold. A pack's note is the length of an id, and then the ids in order.
#[derive(Default)]
pub(super) struct Held {
    /// Searched where they lie, so that a commit's cost does not grow with them.
    long_notes: Vec<Arc<Mapped>>,
    /// Object ids are hashes already, so this set does not hash them again.
    others: gix_hashtable::HashSet<ObjectId>,
}

impl Held {
    pub fn is_empty(&self) -> bool {
        self.long_notes.is_empty() && self.others.is_empty()
    }

    /// `None` if the note is missing, or is not the one that its name says.
    fn add(&mut self, note: &Path, checked: &LongNotes) -> Option<()> {
        let is_whole = |bytes: &[u8]| note.as_os_str().as_bytes().ends_with(name_of(bytes).as_bytes());
        if note.metadata().ok()?.len() > LONG_NOTE {
            let mut checked = locked(&checked.0);
            let check = || map(&File::open(note).ok()?).ok().filter(|mapped| is_whole(mapped)).map(Arc::new);
            let mapped = checked.get(note).cloned().or_else(check)?;
            checked.insert(note.into(), mapped.clone());
            self.long_notes.push(mapped);
            return Some(());
        }
        let bytes = fs::read(note).ok().filter(|bytes| is_whole(bytes))?;
        let (&width, ids) = bytes.split_first()?;
        self.others.extend(ids.chunks(width.into()).map(ObjectId::from_bytes_or_panic));
        Some(())
    }

    pub fn contains(&self, id: &ObjectId) -> bool {
        self.others.contains(id)
            || self.long_notes.iter().any(|note| match id {
                ObjectId::Sha1(id) => has(&note[1..], id),
                id => id.as_bytes().try_into().is_ok_and(|id| has::<32>(&note[1..], id)),
            })
    }
}

/// Ids are evenly spread, so a few guesses come closer than many halvings, each of which misses the cache.
fn has<const WIDTH: usize>(ids: &[u8], id: &[u8; WIDTH]) -> bool {
    let ids = ids.as_chunks::<WIDTH>().0;
    let place = |id: &[u8; WIDTH]| {
        (i64::from(u32::from_be_bytes([id[0], id[1], id[2], id[3]])) * ids.len() as i64) >> 32
    };
    let closer = |at: i64| (at + place(id) - place(&ids[at as usize])).clamp(0, ids.len() as i64 - 1);
    let (before, after) = ids.split_at(closer(closer(place(id))) as usize);
    after.iter().find(|it| *it >= id) == Some(id) || before.iter().rfind(|it| *it <= id) == Some(id)
}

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
    /// The repository's packs, or none if any is damaged, unknown or made under other rules.
    pub fn held(transfer: &Transfer, scan: &Scan, repository: &Repository) -> Self {
        let (folder, rules) = (repository.full_path(b".git/objects/pack/"), scan.rules.fingerprint());
        let stem = BString::from([folder.as_slice(), format!("pack-{rules:08x}").as_bytes()].concat());
        let usable = || {
            let (mut paths, mut objects) = (Vec::new(), Held::default());
            for (path, entry) in transfer.tree().starting_with(&folder) {
                paths.push(path.to_owned());
                if entry.kind != Kind::Pack || !path.starts_with(&stem) || paths.len() > 2 * MOST_PACKS {
                    return None;
                }
                if path.ends_with(b".pack") {
                    objects.add(&notes(transfer).join(note_name(path)), &scan.long_notes)?;
                }
            }
            Some((paths, objects))
        };
        let (paths, objects) = usable().unwrap_or_default();
        Self { stem, paths, objects }
    }

    /// Has the runner pack the wanted blobs that equal a synced file, so that those are not sent again.
    pub fn add_synced(
        &mut self,
        transfer: &mut Transfer,
        entries: &[(&Indexed, &State)],
        wanted: &mut Named,
    ) -> Result<()> {
        let (mut ids, mut files) = (Vec::new(), Vec::new());
        for (entry, _) in entries.iter().take_while(|_| transfer.destination.has_helper()) {
            if wanted.contains_key(&entry.id)
                && transfer.tree().get(&entry.path).is_some_and(|file| file.digest == entry.id.as_bytes())
            {
                wanted.remove(&entry.id);
                ids.push(entry.id);
                files.push(entry.path.as_bstr());
            }
        }
        if files.is_empty() {
            return Ok(());
        }
        let stem = self.register(transfer, ids)?;
        pack_paths(&stem)
            .iter()
            .for_each(|path| transfer.note(path.as_bstr(), Some(Entry::of_kind(Kind::Pack))));
        transfer.destination.send(&Change::Pack { stem: stem.as_bstr(), files })
    }

    /// Sends the objects that are not held yet.
    pub fn add(
        &mut self,
        transfer: &mut Transfer,
        repository: &Repository,
        mut wanted: Named,
        loose: &mut Loose,
    ) -> Result<()> {
        wanted.retain(|id, _| !self.objects.contains(id));
        if wanted.is_empty() {
            return Ok(());
        }
        // A new commit and its trees are packed here, since `pack-objects` takes several times longer.
        let mut bytes = Vec::new();
        let mut pack = PackWriter::new(&mut bytes, wanted.len());
        let mut add = |id: &ObjectId| {
            let (kind, content) = loose.read(*id)?;
            pack.add(id.as_bytes().try_into().ok()?, kind, content.len() as u64, |write| write(content)).ok()
        };
        if wanted.values().any(|(_, is_blob)| *is_blob) || !wanted.keys().all(|id| add(id).is_some()) {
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
        let (folder, file) = (notes(transfer), notes(transfer).join(note_name(&stem)));
        // Another repository's note can have the same name, and be mapped.
        _ = fs::remove_file(&file);
        let written = fs::create_dir_all(&folder).and_then(|()| fs::write(&file, note));
        let added = written.and_then(|()| {
            self.objects.add(&file, &LongNotes::default()).ok_or(io::ErrorKind::InvalidData.into())
        });
        added.context(ErrorKind::Sync, || format!("write in {}", folder.display()))?;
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
    locked(&scan.long_notes.0).retain(|note, _| note.file_name().is_some_and(|name| used.contains(name)));
    for entry in fs::read_dir(notes(transfer)).into_iter().flatten().flatten() {
        if !used.contains(entry.file_name().as_os_str()) {
            _ = fs::remove_file(entry.path()).or_else(|_| fs::remove_dir_all(entry.path()));
        }
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn an_id_is_found_exactly_if_it_is_there() {
        let mut random = fastrand::Rng::with_seed(1);
        for (count, spread) in [(1, 255), (2, 255), (50, 1), (3000, 255), (3000, 3)] {
            let mut make = |_| [(); 6].map(|()| random.u8(..=spread));
            let (mut held, others) =
                (Vec::from_iter((0..count).map(&mut make)), Vec::from_iter((0..500).map(make)));
            held.sort();
            for id in held.iter().chain(&others) {
                assert_eq!(super::has(held.as_flattened(), id), held.binary_search(id).is_ok());
            }
        }
    }
}
