//! The tracked paths, with what Git remembers of each file.

use std::fs::File;

use bstr::{BString, ByteSlice};
use crabbox_core::{Context, ErrorKind, Result};
use crabbox_runner::git::{IndexEntry, Record, Records, map_lazily};
use crabbox_runner::parallel::map_slices;
use crabbox_runner::stamp::{Metadata, Time};
use gix_hash::ObjectId;
use xxhash_rust::xxh3::xxh3_128;

use super::{Checkout, TREE, parse_listing};

const KEPT_FLAGS: u32 =
    IndexEntry::STAGE | IndexEntry::ASSUME_VALID | IndexEntry::INTENT_TO_ADD | IndexEntry::SKIP_WORKTREE;

#[derive(Clone, Debug, PartialEq)]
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
    /// `path` is that of the entry before, whose memory is used again.
    #[inline]
    fn of(record: &Record, mut path: BString, prefix: &[u8], written: [u32; 2]) -> Option<Self> {
        let kept = record.cut.map_or(Some(prefix.len()), |cut| path.len().checked_sub(cut));
        path.truncate(kept.filter(|&kept| kept >= prefix.len())?);
        path.extend_from_slice(record.name);
        let time = |at| [record.number(at), record.number(at + 1)];
        let (changed, modified, size) = (time(0), time(2), record.number(Record::SIZE));
        Some(Self {
            path,
            id: record.id.try_into().map(ObjectId::Sha1).or_else(|_| record.id.try_into()).ok()?,
            mode: record.number(Record::MODE),
            flags: record.flags & KEPT_FLAGS,
            size,
            stamp: index_stamp(size, modified, changed),
            racy: modified >= written,
        })
    }

    pub fn is_conflicted(&self) -> bool {
        self.flags & IndexEntry::STAGE != 0
    }

    fn place(&self) -> (&[u8], u32) {
        (&self.path, self.flags & IndexEntry::STAGE)
    }
}

/// How the index differs from the entries that were read earlier.
#[derive(Default)]
pub(crate) struct Reindexed {
    /// The positions of those that are gone or have changed, in order.
    pub gone: Vec<usize>,
    /// Each with the position of the earlier entry that it goes before, or replaces.
    pub new: Vec<(usize, Indexed)>,
    /// The tree that the index amounts to, if Git has noted one, as it does for a commit or a switch.
    pub tree: Option<ObjectId>,
    pub blocks: Vec<Block>,
    compared: usize,
}

/// Consecutive entries as the file held them. Hashing their bytes is several times quicker than reading them.
#[derive(Clone, Copy)]
pub(crate) struct Block {
    first: usize,
    count: u32,
    offset: usize,
    length: usize,
    hash: u128,
    /// The latest modification time among them.
    newest: [u32; 2],
}

const ENTRIES_A_BLOCK: u32 = 64;

impl Reindexed {
    pub fn read(checkout: &Checkout, prefix: &[u8], earlier: &[Indexed], blocks: &[Block]) -> Result<Self> {
        let mut changes = match Self::skim(checkout, prefix, earlier, blocks) {
            Some(changes) => changes,
            None => decode(checkout, prefix)?.iter().fold(Self::default(), |mut changes, entry| {
                changes.compare(earlier, entry);
                changes
            }),
        };
        changes.gone.extend(changes.compared..earlier.len());
        Ok(changes)
    }

    /// Copies only what has changed. `None` for an index that is split, sparse or damaged.
    fn skim(checkout: &Checkout, prefix: &[u8], earlier: &[Indexed], blocks: &[Block]) -> Option<Self> {
        let file = File::open(checkout.git_folder.join("index")).ok()?;
        let (written, bytes) =
            (Metadata::from(rustix::fs::fstat(&file).ok()?).modified.split(), map_lazily(&file).ok()?);
        let id_length = checkout.hash.len_in_bytes();
        let (mut records, mut changes) = (Records::new(&bytes, id_length)?, Self::default());
        changes.new.reserve_exact(records.size_hint().1?.saturating_sub(earlier.len()));
        let (mut path, mut position) = (BString::from(prefix), 0);
        let hash = |offset: usize, length: usize| bytes.get(offset..offset + length).map(xxh3_128);
        // Most are where they were, and those can be hashed side by side.
        let in_place =
            |some: &[Block]| Ok::<_, ()>(some.iter().map(|it| (*it, hash(it.offset, it.length))).collect());
        let mut blocks = map_slices(blocks, in_place).ok()?.into_iter().peekable();
        while records.size_hint().1? > 0 {
            while blocks.next_if(|(block, _)| block.first < changes.compared).is_some() {}
            let end = |records: &Records| bytes.len() - id_length - records.rest().len();
            // In version 4, what the bytes mean depends on the path before them.
            let (offset, context) = (end(&records), xxh3_128(&path));
            let is_unchanged = |(known, in_place): &(Block, Option<u128>)| {
                let found = if known.offset == offset { *in_place } else { hash(offset, known.length) };
                known.newest < written && found == Some(known.hash ^ context)
            };
            let mut block = Block { first: position, count: 0, offset, length: 0, hash: 0, newest: [0; 2] };
            match blocks.next_if(|(known, _)| known.first == changes.compared).filter(is_unchanged) {
                Some((known, _)) => {
                    records.leap(known.count, known.length)?;
                    block = Block { first: position, offset, ..known };
                    changes.compared += known.count as usize;
                    path.clone_from(&earlier[changes.compared - 1].path);
                }
                _ => {
                    for record in &mut records {
                        let entry = Indexed::of(&record, path, prefix, written)?;
                        changes.compare(earlier, &entry);
                        (path, block.count) = (entry.path, block.count + 1);
                        block.newest = block.newest.max([record.number(2), record.number(3)]);
                        let is_at_known = blocks.peek().is_some_and(|(it, _)| it.first <= changes.compared);
                        if is_at_known || block.count == ENTRIES_A_BLOCK {
                            break;
                        }
                    }
                    block.length = Some(end(&records) - offset).filter(|&it| it > 0)?;
                    block.hash = hash(offset, block.length)? ^ context;
                }
            }
            position += block.count as usize;
            changes.blocks.extend((block.newest < written).then_some(block));
        }
        for (signature, content) in records.extensions()? {
            if signature == b"TREE" {
                // The root's empty name, its counts, of which the first is negative if it is out of date, and its id.
                let root = content.split_once_str("\n").filter(|(counts, _)| !counts.starts_with(b"\0-"));
                changes.tree = root.and_then(|(_, rest)| ObjectId::try_from(rest.get(..id_length)?).ok());
            }
            // One in lower case changes what the entries mean.
            signature[0].is_ascii_uppercase().then_some(())?;
        }
        // Unmapping a large one takes milliseconds.
        (bytes.len() > 4 << 20).then(|| std::thread::spawn(|| drop(bytes)));
        Some(changes)
    }

    #[inline]
    fn compare(&mut self, earlier: &[Indexed], entry: &Indexed) {
        while let Some(old) = earlier.get(self.compared) {
            if old == entry {
                return self.compared += 1;
            }
            if old.place() >= entry.place() {
                break;
            }
            self.gone.push(self.compared);
            self.compared += 1;
        }
        self.new.push((self.compared, entry.clone()));
    }
}

/// A hash of the metadata by which Git recognises an unmodified file.
pub(crate) fn index_stamp(size: u32, modified: [u32; 2], changed: [u32; 2]) -> u64 {
    let pack = |[seconds, nanos]: [u32; 2]| u128::from(seconds) << 32 | u128::from(nanos);
    let times = pack(modified) << 64 | pack(changed);
    xxhash_rust::xxh3::xxh3_64_with_seed(&times.to_le_bytes(), size.into())
}

/// The index's entries in path order, each behind `prefix`.
pub(crate) fn read_index(checkout: &Checkout, prefix: &[u8]) -> Result<(Vec<Indexed>, Vec<Block>)> {
    match Reindexed::skim(checkout, prefix, &[], &[]) {
        Some(all) => Ok((all.new.into_iter().map(|(_, entry)| entry).collect(), all.blocks)),
        None => Ok((decode(checkout, prefix)?, Vec::new())),
    }
}

/// The same for every form of index.
fn decode(checkout: &Checkout, prefix: &[u8]) -> Result<Vec<Indexed>> {
    let file = checkout.git_folder.join("index");
    let options = gix_index::decode::Options { thread_limit: Some(1), ..Default::default() };
    let index = gix_index::File::at_or_default(&file, checkout.hash, true, options)
        .context(ErrorKind::Sync, || format!("read {}", file.display()))?;
    let written = Time::new(index.timestamp().unix_seconds(), index.timestamp().nanoseconds().into()).split();
    let time = |time: gix_index::entry::stat::Time| [time.secs, time.nsecs];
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
