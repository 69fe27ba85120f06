//! Sending only the content that the workspace lacks: nothing for a rename or a duplicate, and little for an edit.
//!
//! A file is cut where its content says, so an insertion moves no later cut. The cuts are noted on
//! this side when the file is sent, which spares the runner a read and the run a round trip.

use std::collections::{HashMap, HashSet};
use std::fs;
use std::path::{Path, PathBuf};

use bstr::{BStr, BString, ByteSlice};
use crabbox_core::Result;
use crabbox_runner::frame;
use crabbox_runner::tree::{Digest, Entry, Kind, Tree};
use crabbox_runner::wire::Change;
use fastcdc::v2020::FastCDC;
use gix_hash::ObjectId;
use xxhash_rust::xxh3::xxh3_64;

/// Smaller files are sent whole.
pub(crate) const SMALLEST_CUT: u64 = 2 << 10;
/// From here on, a file's chunks are long, and noted on disk.
const LARGE: u64 = 256 << 10;
/// Compression finds smaller duplicates well enough.
const SMALLEST_DUPLICATE: u64 = 16 << 10;
/// The shortest, the usual and the longest.
const SHORT_CHUNKS: [usize; 3] = [256, 512, 2 << 10];
const LONG_CHUNKS: [usize; 3] = [16 << 10, 32 << 10, 128 << 10];
/// Bounds the memory of a sync that replaces very many small files.
const MOST_SHORT_CHUNKS: usize = 200_000;

/// Each chunk's hash and length. Should two collide, the runner finds that the file's digest is wrong.
type Chunks = Vec<(u64, u32)>;

/// The chunks of the files that are not large, by digest. A file for each would cost more than it saves.
#[derive(Default)]
pub struct Cuts(HashMap<Digest, Box<[u8]>>);

/// The files that this sync replaces or removes. The runner has them until the commit.
#[derive(Default)]
pub(crate) struct Sources {
    paths: Vec<BString>,
    sizes: HashSet<u64>,
    whole: HashMap<(Digest, u64), usize>,
    /// Where each chunk is: in which of the paths, at what offset.
    chunks: HashMap<u64, (usize, u64)>,
    has_large: bool,
    notes: PathBuf,
    /// The files that this sync has sent so far.
    sent: HashMap<Digest, BString>,
    sent_sizes: HashSet<u64>,
}

fn note_name(digest: &Digest) -> String {
    ObjectId::from_bytes_or_panic(digest).to_string()
}

impl Sources {
    pub fn new<'a>(
        cache: &Path,
        cuts: &mut Cuts,
        tree: &Tree,
        departing: impl Iterator<Item = &'a BStr>,
    ) -> Self {
        let mut sources = Self { notes: cache.join("chunks"), ..Self::default() };
        let is_source =
            |entry: &&Entry| entry.kind == Kind::File && entry.size > 0 && entry.permissions & 0o400 != 0;
        for (path, entry) in departing.filter_map(|path| Some((path, tree.get(path).filter(is_source)?))) {
            let source = sources.paths.len();
            sources.paths.push(path.into());
            sources.sizes.insert(entry.size);
            sources.whole.insert((entry.digest, entry.size), source);
            let note = match entry.size >= LARGE {
                true => fs::read(sources.notes.join(note_name(&entry.digest))).ok(),
                false => cuts
                    .0
                    .remove(&entry.digest)
                    .filter(|_| sources.chunks.len() < MOST_SHORT_CHUNKS)
                    .map(Vec::from),
            };
            sources.has_large |= entry.size >= LARGE && note.is_some();
            let chunks: Chunks = note.and_then(|note| frame::read(&note[..]).ok()).unwrap_or_default();
            let mut offset = 0;
            for (hash, length) in chunks {
                sources.chunks.insert(hash, (source, offset));
                offset += u64::from(length);
            }
        }
        if sources.has_large {
            sources.forget_unused(tree);
        }
        sources
    }

    fn forget_unused(&self, tree: &Tree) {
        let large = tree.iter().filter(|(_, entry)| entry.size >= LARGE);
        let used: HashSet<_> = large.map(|(_, entry)| note_name(&entry.digest)).collect();
        for note in fs::read_dir(&self.notes).into_iter().flatten().flatten() {
            if !note.file_name().to_str().is_some_and(|name| used.contains(name)) {
                _ = fs::remove_file(note.path());
            }
        }
    }

    /// Whether a file of this size is worth hashing before it is sent.
    pub fn may_hold(&self, size: u64) -> bool {
        self.sent_sizes.contains(&size) || (self.sizes.contains(&size) && (size < LARGE || !self.has_large))
    }

    /// The change that gives a file this content, if the runner has it somewhere.
    pub fn holder(&self, digest: &Digest, length: u64) -> Option<Change<'_>> {
        let copy = |&source: &usize| Change::Copy { from: self.paths[source].as_bstr(), offset: 0, length };
        self.whole
            .get(&(*digest, length))
            .map(copy)
            .or_else(|| Some(Change::Again(self.sent.get(digest)?.as_bstr())))
    }

    pub fn note_sent(&mut self, path: &BStr, entry: &Entry) {
        if entry.kind == Kind::File && entry.size >= SMALLEST_DUPLICATE && entry.permissions & 0o400 != 0 {
            self.sent.insert(entry.digest, path.into());
            self.sent_sizes.insert(entry.size);
        }
    }
}

/// Turns a file's bytes into `Data` and `Copy`.
pub(crate) struct Cutter<'a> {
    sources: &'a Sources,
    is_large: bool,
    uncut: Vec<u8>,
    chunks: Chunks,
    /// A copy that the next chunk may lengthen: its source, offset and length.
    copying: Option<(usize, u64, u64)>,
}

impl<'a> Cutter<'a> {
    pub fn new(sources: &'a Sources, size: u64) -> Self {
        Self { sources, is_large: size >= LARGE, uncut: Vec::new(), chunks: Vec::new(), copying: None }
    }

    pub fn push(
        &mut self,
        bytes: &[u8],
        is_last: bool,
        send: &mut impl FnMut(&Change) -> Result<()>,
    ) -> Result<()> {
        self.uncut.extend(bytes);
        let mut uncut = std::mem::take(&mut self.uncut);
        let [shortest, usual, longest] = if self.is_large { LONG_CHUNKS } else { SHORT_CHUNKS };
        let (cuts, mut start) = (FastCDC::new(&uncut, shortest, usual, longest), 0);
        while uncut.len() - start >= if is_last { 1 } else { longest } {
            let (_, end) = cuts.cut(start, uncut.len() - start);
            self.chunk(&uncut[start..end], send)?;
            start = end;
        }
        uncut.drain(..start);
        self.uncut = uncut;
        if is_last { self.end_copy(send) } else { Ok(()) }
    }

    fn chunk(&mut self, bytes: &[u8], send: &mut impl FnMut(&Change) -> Result<()>) -> Result<()> {
        let (hash, length) = (xxh3_64(bytes), bytes.len() as u64);
        self.chunks.push((hash, length as u32));
        match (self.sources.chunks.get(&hash), &mut self.copying) {
            (Some(&place), Some((source, offset, so_far))) if place == (*source, *offset + *so_far) => {
                *so_far += length
            }
            (Some(&(source, offset)), _) => {
                self.end_copy(send)?;
                self.copying = Some((source, offset, length));
            }
            (None, _) => self.end_copy(send).and_then(|()| send(&Change::Data(bytes.as_bstr())))?,
        }
        Ok(())
    }

    fn end_copy(&mut self, send: &mut impl FnMut(&Change) -> Result<()>) -> Result<()> {
        let Some((source, offset, length)) = self.copying.take() else { return Ok(()) };
        send(&Change::Copy { from: self.sources.paths[source].as_bstr(), offset, length })
    }

    /// Without the note, the file's next version is sent whole.
    pub fn note(self, digest: &Digest, cuts: &mut Cuts) {
        let (notes, note) = (&self.sources.notes, frame::encode(&self.chunks));
        match self.is_large {
            true => {
                _ = fs::create_dir_all(notes).and_then(|()| fs::write(notes.join(note_name(digest)), note))
            }
            false => _ = cuts.0.insert(*digest, note.into()),
        }
    }
}
