//! Packs and their indexes, as described in gitformat-pack(5).
//!
//! Objects are stored, not deflated: the runner's disk is cheaper than the user's time.

use std::fs::File;
use std::io::{self, Write};

use bstr::{BStr, BString};
use sha1::{Digest as _, Sha1};
use simd_adler32::Adler32;

use crate::folder::Cursor;
use crate::tree::{Digest, Tree};

const BLOB: u8 = 3;
const FLUSH_AT: usize = 256 << 10;

/// The two files of a pack.
pub fn pack_paths(stem: &[u8]) -> [BString; 2] {
    [".pack", ".idx"].map(|extension| [stem, extension.as_bytes()].concat().into())
}

/// Appends a zlib stream of stored blocks to a buffer, piece by piece.
struct Stored(Adler32);

impl Stored {
    fn begin(out: &mut Vec<u8>) -> Self {
        out.extend([0x78, 0x01]);
        Self(Adler32::new())
    }

    fn write(&mut self, bytes: &[u8], out: &mut Vec<u8>) {
        self.0.write(bytes);
        for block in bytes.chunks(u16::MAX.into()) {
            let length = block.len() as u16;
            out.push(0);
            out.extend([length, !length].map(u16::to_le_bytes).as_flattened());
            out.extend(block);
        }
    }

    fn end(self, out: &mut Vec<u8>) {
        out.extend([1, 0, 0, 0xff, 0xff]);
        out.extend(self.0.finish().to_be_bytes());
    }
}

pub fn zlib_stored(bytes: &[u8]) -> Vec<u8> {
    let mut out = Vec::new();
    let mut stream = Stored::begin(&mut out);
    stream.write(bytes, &mut out);
    stream.end(&mut out);
    out
}

pub struct PackWriter<W> {
    file: W,
    buffer: Vec<u8>,
    flushed: u64,
    checksum: Sha1,
    /// The current object's CRC, which covers the buffer up to `summed`.
    crc: crc32fast::Hasher,
    summed: usize,
    /// Each with its CRC and offset.
    objects: Vec<(Digest, u32, u64)>,
}

impl<W: Write> PackWriter<W> {
    pub fn new(file: W, count: usize) -> Self {
        let buffer = [*b"PACK", 2u32.to_be_bytes(), (count as u32).to_be_bytes()].concat();
        let (checksum, crc, objects) = (Sha1::new(), crc32fast::Hasher::new(), Vec::with_capacity(count));
        Self { file, summed: buffer.len(), buffer, flushed: 0, checksum, crc, objects }
    }

    /// Adds an object of one of the format's types. `fill` hands over its content in pieces.
    pub fn add(
        &mut self,
        id: Digest,
        kind: u8,
        size: u64,
        fill: impl FnOnce(&mut dyn FnMut(&[u8]) -> io::Result<()>) -> io::Result<()>,
    ) -> io::Result<()> {
        let offset = self.flushed + self.buffer.len() as u64;
        let (mut byte, mut rest) = (kind << 4 | (size & 15) as u8, size >> 4);
        while rest > 0 {
            self.buffer.push(byte | 0x80);
            (byte, rest) = ((rest & 0x7f) as u8, rest >> 7);
        }
        self.buffer.push(byte);
        let mut stream = Stored::begin(&mut self.buffer);
        fill(&mut |piece| {
            stream.write(piece, &mut self.buffer);
            if self.buffer.len() < FLUSH_AT { Ok(()) } else { self.flush() }
        })?;
        stream.end(&mut self.buffer);
        let crc = self.take_crc();
        self.objects.push((id, crc, offset));
        Ok(())
    }

    /// Returns the pack's index.
    pub fn finish(mut self) -> io::Result<Vec<u8>> {
        self.flush()?;
        let checksum = self.checksum.finalize();
        self.file.write_all(&checksum)?;
        Ok(pack_index(self.objects, &checksum))
    }

    fn sum(&mut self) {
        self.crc.update(&self.buffer[self.summed..]);
        self.summed = self.buffer.len();
    }

    fn take_crc(&mut self) -> u32 {
        self.sum();
        std::mem::take(&mut self.crc).finalize()
    }

    fn flush(&mut self) -> io::Result<()> {
        self.sum();
        self.checksum.update(&self.buffer);
        self.file.write_all(&self.buffer)?;
        self.flushed += self.buffer.len() as u64;
        self.buffer.clear();
        self.summed = 0;
        Ok(())
    }
}

/// Packs synced files, which must have distinct digests, and returns the pack's index.
pub(crate) fn write_pack(
    file: File,
    paths: &[&BStr],
    tree: &Tree,
    workspace: &mut Cursor,
) -> io::Result<Vec<u8>> {
    let mut pack = PackWriter::new(file, paths.len());
    for path in paths {
        let changed = || io::Error::other(format!("{path} changed on the runner during the sync"));
        let entry = tree.get(path).ok_or_else(changed)?;
        let (metadata, mut content) = workspace.open(path)?;
        if metadata.size != entry.size || entry.stamp.is_some_and(|stamp| stamp != metadata.stamp()) {
            return Err(changed());
        }
        pack.add(entry.digest, BLOB, entry.size, |write| {
            workspace.read(&mut content, entry.size, write)?.then_some(()).ok_or_else(changed)
        })?;
    }
    pack.finish()
}

fn pack_index(mut objects: Vec<(Digest, u32, u64)>, pack_checksum: &[u8]) -> Vec<u8> {
    const LARGE: u32 = 1 << 31;
    objects.sort_unstable();
    let mut index = b"\xfftOc\0\0\0\x02".to_vec();
    for first_byte in 0..=u8::MAX {
        index.extend((objects.partition_point(|(id, ..)| id[0] <= first_byte) as u32).to_be_bytes());
    }
    index.extend(objects.iter().flat_map(|(id, ..)| id));
    index.extend(objects.iter().flat_map(|(_, crc, _)| crc.to_be_bytes()));
    let mut large_offsets = Vec::new();
    for &(.., offset) in &objects {
        if offset < LARGE.into() {
            index.extend((offset as u32).to_be_bytes());
        } else {
            index.extend((LARGE | (large_offsets.len() / 8) as u32).to_be_bytes());
            large_offsets.extend(offset.to_be_bytes());
        }
    }
    index.extend(large_offsets);
    index.extend(pack_checksum);
    index.extend(Sha1::digest(&index));
    index
}

/// Whether a pack or its index ends with the checksum of all before. A crash or a copy then lost nothing of it.
pub(crate) fn has_right_checksum(cursor: &mut Cursor, path: &[u8]) -> io::Result<bool> {
    Ok(ends_with_sum::<Sha1>(cursor, path)? || ends_with_sum::<sha2::Sha256>(cursor, path)?)
}

fn ends_with_sum<D: sha1::Digest>(cursor: &mut Cursor, path: &[u8]) -> io::Result<bool> {
    let ((metadata, mut content), length) = (cursor.open(path)?, <D as sha1::Digest>::output_size() as u64);
    let (mut sum, mut last) = (D::new(), Vec::new());
    cursor.read(&mut content, metadata.size.saturating_sub(length), |piece| {
        sum.update(piece);
        io::Result::Ok(())
    })?;
    cursor.read(&mut content, length, |piece| last.write_all(piece))?;
    Ok(sum.finalize()[..] == last)
}
