//! What sync knows of a workspace, kept beside a checkpoint.
//!
//! With the runner's ledger, the first run afterwards removes what the checkout has dropped since. With that and
//! this side's notes, it sends only what differs.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use bstr::{BStr, ByteSlice};
use crabbox_runner::folder::unless_missing;
use crabbox_runner::ledger::{self, Condition, Ledger};
use crabbox_runner::tree::{Entry, Tree};
use flate2::Compression;
use flate2::read::MultiGzDecoder;
use flate2::write::GzEncoder;

use crate::client::{dismiss_one, folders_of};

const LEDGER: &str = "ledger";
/// Names the archived folder, from the workspace.
const ORIGIN: &str = "origin";
const NOTES: &str = "notes";
/// Several times that of the largest checkout.
pub(super) const LARGEST_LEDGER: u64 = 1 << 30;

/// From what the runner sends, which is nothing if it has none.
pub(super) fn unpack_ledger(packed: &[u8]) -> io::Result<Ledger> {
    if packed.is_empty() {
        return Ok(Ledger::new(PathBuf::new(), Tree::default()));
    }
    let mut bytes = Vec::new();
    MultiGzDecoder::new(packed).take(LARGEST_LEDGER).read_to_end(&mut bytes)?;
    Ledger::parse(PathBuf::new(), &bytes)
}

/// Stamps mean nothing on another disk, or of another copy.
fn encode<'a>(interrupted: bool, entries: impl Iterator<Item = (&'a BStr, &'a Entry)>) -> Vec<u8> {
    let entries = Vec::from_iter(entries.map(|(path, entry)| (path, Entry { stamp: None, ..*entry })));
    ledger::encode(Condition { interrupted, boot: 0 }, entries.iter().map(|(path, entry)| (*path, entry)))
}

fn write(file: &Path, bytes: &[u8]) -> io::Result<()> {
    File::create(file).and_then(|mut file| file.write_all(bytes).and_then(|()| file.sync_all()))
}

/// Keeps what the ledger says of `folder`, which is from the workspace.
pub(super) fn keep_ledger(ledger: &Ledger, folder: &Path, kept: &Path) -> io::Result<()> {
    let prefix = folder.join("");
    let entries = ledger.tree().starting_with(prefix.as_os_str().as_bytes());
    write(&kept.join(LEDGER), &encode(ledger.condition().interrupted, entries))?;
    write(&kept.join(ORIGIN), folder.as_os_str().as_bytes())
}

/// The ledger of the archive's files, if they go where they came from. Anywhere else they are a user's copy.
pub(super) fn kept_ledger(kept: &Path, folder: &Path) -> io::Result<Option<Ledger>> {
    let origin =
        unless_missing(fs::read(kept.join(ORIGIN)))?.filter(|it| it == folder.as_os_str().as_bytes());
    origin.map(|_| Ledger::parse(PathBuf::new(), &fs::read(kept.join(LEDGER))?)).transpose()
}

/// The start of a tar stream, with the ledger for after a restore and the batch that completes it until then.
pub(super) fn preamble(current: Ledger, restored: Option<Ledger>, replaces_all: bool) -> io::Result<Vec<u8>> {
    let unknown = Entry::default();
    let (after, meanwhile) = match restored {
        Some(restored) if replaces_all => {
            let leaving = current.tree().iter().filter(|(path, _)| restored.tree().get(path).is_none());
            let meanwhile = Vec::from_iter(leaving.map(|(path, _)| path.to_owned()));
            (restored, meanwhile)
        }
        restored => {
            let mut merged = current;
            // One that goes back to other content keeps its old time, under build output that may be newer.
            for (path, entry) in restored.iter().flat_map(|restored| restored.tree().iter()) {
                let is_same =
                    merged.tree().get(path).is_some_and(|it| *entry == Entry { stamp: None, ..*it });
                merged.set(path, Some(if is_same { *entry } else { unknown }));
            }
            (merged, Vec::new())
        }
    };
    let meanwhile = meanwhile.iter().map(|path| (path.as_bstr(), Some(&unknown)));
    let mut stream = GzEncoder::new(Vec::new(), Compression::fast());
    for (name, mut bytes) in [
        (".crabbox-ledger", encode(after.condition().interrupted && replaces_all, after.tree().iter())),
        (".crabbox-meanwhile", ledger::encode_batch(Condition { interrupted: true, boot: 0 }, meanwhile)),
    ] {
        let mut header = tar::Header::new_ustar();
        header.set_path(name)?;
        header.set_size(bytes.len() as u64);
        header.set_mode(0o600);
        header.set_mtime(1);
        header.set_cksum();
        bytes.resize(bytes.len().next_multiple_of(512), 0);
        stream.write_all(header.as_bytes()).and_then(|()| stream.write_all(&bytes))?;
    }
    stream.finish()
}

/// Copies this side's notes on the lease's last sync into a checkpoint's folder. Without them, a fork is only sent more.
pub fn keep_notes(cache: &Path, lease_id: &str, kept: &Path) {
    let synced = |folder: &PathBuf| folder.join(LEDGER).metadata().and_then(|it| it.modified()).ok();
    if let Some(latest) = folders_of(cache, lease_id).max_by_key(synced) {
        _ = copy_notes(&latest, &kept.join(NOTES)).inspect_err(|_| _ = fs::remove_dir_all(kept.join(NOTES)));
    }
}

pub(super) fn take_notes(kept: &Path, cache: &Path) {
    dismiss_one(cache);
    _ = copy_notes(&kept.join(NOTES), cache).inspect_err(|_| _ = fs::remove_dir_all(cache.join("packs")));
}

fn copy_notes(from: &Path, to: &Path) -> io::Result<()> {
    fs::create_dir_all(to)?;
    for entry in fs::read_dir(from)? {
        let (from, to) = entry.map(|entry| (entry.path(), to.join(entry.file_name())))?;
        if from.is_dir() {
            copy_notes(&from, &to)?;
        } else if !from.ends_with("turn") {
            // A note may be mapped, so it is never written over.
            _ = fs::remove_file(&to);
            fs::copy(&from, &to)?;
        }
    }
    Ok(())
}
