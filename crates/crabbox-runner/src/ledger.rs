//! A tree on disk: a header, then checksummed batches of edits, so that saving costs what changed.

use std::borrow::Cow;
use std::fs::{self, File};
use std::io::{self, Write};
use std::path::PathBuf;

use bstr::{BStr, BString, ByteSlice};
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64;

use crate::folder::unless_missing;
use crate::stamp::Stamp;
use crate::tree::{Entry, Tree};

const HEADER: &[u8] = b"crabbox ledger 1\n";

/// What holds for the tree as a whole.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Condition {
    /// A sync began to change the workspace and did not finish.
    pub interrupted: bool,
    /// Identifies the boot in which the stamps were taken. A crash can lose content but keep stamps.
    pub boot: u64,
}

#[derive(Serialize, Deserialize)]
struct Batch<'a> {
    condition: Condition,
    #[serde(borrow)]
    edits: Vec<(&'a BStr, Option<Cow<'a, Entry>>)>,
}

pub struct Ledger {
    file: PathBuf,
    tree: Tree,
    condition: Condition,
    unsaved: Vec<BString>,
    /// How many edits the file holds, or `None` if it cannot be appended to.
    stored: Option<usize>,
    /// The file as we last read or wrote it.
    stamp: Option<Stamp>,
    /// What `roll_back` restores, oldest first.
    undo: Option<Vec<(BString, Option<Entry>)>>,
}

impl Ledger {
    /// A ledger that replaces whatever the file holds when it is saved.
    pub fn new(file: PathBuf, tree: Tree) -> Self {
        let (condition, unsaved, stored, stamp, undo) = Default::default();
        Self { file, tree, condition, unsaved, stored, stamp, undo }
    }

    /// A missing file is an empty ledger. A damaged one is `InvalidData`.
    pub fn load(file: PathBuf) -> io::Result<Self> {
        let stamp = Stamp::of(&file);
        match unless_missing(fs::read(&file))? {
            Some(bytes) => Ok(Self { stamp, ..Self::parse(file, &bytes)? }),
            None => Ok(Self::new(file, Tree::default())),
        }
    }

    pub fn parse(file: PathBuf, bytes: &[u8]) -> io::Result<Self> {
        let damaged = || io::Error::new(io::ErrorKind::InvalidData, "the record of synced files is damaged");
        let mut rest = bytes.strip_prefix(HEADER).ok_or_else(damaged)?;
        let first = take_batch(&mut rest).flatten().ok_or_else(damaged)?;
        let mut stored = first.edits.len();
        let entries = first.edits.into_iter().filter_map(|(path, entry)| Some((path.to_owned(), *entry?)));
        let mut ledger = Self { condition: first.condition, ..Self::new(file, entries.collect()) };
        while !rest.is_empty() {
            // A last batch that is cut short was never acted on.
            let Some(batch) = take_batch(&mut rest) else { return Ok(ledger) };
            let batch = batch.ok_or_else(damaged)?;
            ledger.condition = batch.condition;
            stored += batch.edits.len() + 1;
            batch
                .edits
                .into_iter()
                .for_each(|(path, entry)| _ = ledger.tree.set(path, entry.map(Cow::into_owned)));
        }
        Ok(Self { stored: Some(stored), ..ledger })
    }

    pub fn tree(&self) -> &Tree {
        &self.tree
    }

    pub fn into_tree(self) -> Tree {
        self.tree
    }

    pub fn condition(&self) -> Condition {
        self.condition
    }

    pub fn set(&mut self, path: &BStr, entry: Option<Entry>) {
        let old = self.tree.set(path, entry);
        self.undo.iter_mut().for_each(|undo| undo.push((path.to_owned(), old)));
        if self.stored.is_some() {
            self.unsaved.push(path.to_owned());
        }
    }

    /// Whether no other process has written the file since we read or wrote it.
    pub fn is_current(&self) -> bool {
        self.stamp.is_some() && self.stamp == Stamp::of(&self.file)
    }

    /// Makes the edits from here to the next save ones that `roll_back` can undo.
    pub fn begin(&mut self) {
        self.undo = Some(Vec::new());
    }

    pub fn roll_back(&mut self) {
        for (path, old) in self.undo.take().into_iter().flatten().rev() {
            self.tree.set(path.as_bstr(), old);
        }
    }

    pub fn save(&mut self, condition: Condition) -> io::Result<()> {
        let (unsaved, length) = (std::mem::take(&mut self.unsaved), self.tree.iter().len());
        // Left as `None` if writing fails, since the file may then end in half a batch.
        self.stored = match self.stored.take() {
            Some(stored) if unsaved.is_empty() && condition == self.condition => Some(stored),
            Some(stored) if stored + unsaved.len() < length + length / 4 + 1000 => {
                let edits = unsaved.iter().map(|path| (path.as_bstr(), self.tree.get(path)));
                File::options().append(true).open(&self.file)?.write_all(&encode_batch(condition, edits))?;
                Some(stored + unsaved.len() + 1)
            }
            _ => {
                let temporary = self.file.with_extension("new");
                fs::write(&temporary, encode(condition, self.tree.iter()))?;
                fs::rename(temporary, &self.file)?;
                Some(length)
            }
        };
        (self.condition, self.stamp, self.undo) = (condition, Stamp::of(&self.file), None);
        Ok(())
    }
}

/// A whole ledger file.
pub fn encode<'a>(condition: Condition, entries: impl Iterator<Item = (&'a BStr, &'a Entry)>) -> Vec<u8> {
    [HEADER, &encode_batch(condition, entries.map(|(path, entry)| (path, Some(entry))))].concat()
}

/// Bytes to append to a ledger file.
pub fn encode_batch<'a>(
    condition: Condition,
    edits: impl Iterator<Item = (&'a BStr, Option<&'a Entry>)>,
) -> Vec<u8> {
    let edits = edits.map(|(path, entry)| (path, entry.map(Cow::Borrowed))).collect();
    let mut bytes = crate::frame::append(&Batch { condition, edits }, vec![0; 16]);
    let (length, checksum) = (bytes.len() as u64 - 16, xxh3_64(&bytes[16..]));
    bytes[..16].copy_from_slice([length, checksum].map(u64::to_le_bytes).as_flattened());
    bytes
}

/// `None` if the bytes end early, and `Some(None)` if the batch is damaged.
fn take_batch<'a>(bytes: &mut &'a [u8]) -> Option<Option<Batch<'a>>> {
    let (length, rest) = bytes.split_first_chunk()?;
    let (checksum, rest) = rest.split_first_chunk()?;
    let (body, rest) = rest.split_at_checked(u64::from_le_bytes(*length).try_into().ok()?)?;
    *bytes = rest;
    Some(postcard::from_bytes(body).ok().filter(|_| xxh3_64(body) == u64::from_le_bytes(*checksum)))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::tree::Kind;

    #[test]
    fn a_crash_at_any_byte_of_an_append_leaves_the_state_before_it() {
        let folder = tempfile::tempdir().unwrap();
        let file = folder.path().join("ledger");
        let mut ledger = Ledger::load(file.clone()).unwrap();
        ledger.set("old".into(), Some(Entry::of_kind(Kind::File)));
        ledger.save(Condition::default()).unwrap();
        let (before, length) = (ledger.tree().id(), fs::read(&file).unwrap().len());
        ledger.set("old".into(), None);
        ledger.set("new".into(), Some(Entry::of_kind(Kind::Link)));
        ledger.save(Condition { interrupted: true, boot: 1 }).unwrap();

        let bytes = fs::read(&file).unwrap();
        let whole = Ledger::load(file.clone()).unwrap();
        assert_eq!((whole.tree().id(), whole.condition()), (ledger.tree().id(), ledger.condition()));
        for cut in length..bytes.len() {
            fs::write(&file, &bytes[..cut]).unwrap();
            let mut torn = Ledger::load(file.clone()).unwrap();
            assert_eq!(torn.tree().id(), before);
            torn.set("later".into(), Some(Entry::default()));
            torn.save(Condition::default()).unwrap();
            assert_eq!(Ledger::load(file.clone()).unwrap().tree().id(), torn.tree().id());
        }
    }

    #[test]
    fn a_flipped_bit_is_damage() {
        let entry = Entry::default();
        let mut bytes = encode(Condition::default(), [("path".into(), &entry)].into_iter());
        *bytes.last_mut().unwrap() ^= 1;
        assert!(Ledger::parse(PathBuf::new(), &bytes).is_err());
    }
}
