//! Going through an index file without copying it, which is what makes a small change to a large one cheap.

use std::fs::File;
use std::io;

use bstr::ByteSlice;
pub use memmap2::Mmap as Mapped;

pub(super) const EXTENDED: u32 = 0x4000;
pub(super) const LONGEST_COUNTED_NAME: usize = 0xfff;

/// For files that are only ever replaced whole, as Git's are.
pub fn map(file: &File) -> io::Result<Mapped> {
    map_with(memmap2::MmapOptions::new().populate(), file)
}

/// For one of which little will be read, or which several threads will.
pub fn map_lazily(file: &File) -> io::Result<Mapped> {
    map_with(&memmap2::MmapOptions::new(), file)
}

fn map_with(options: &memmap2::MmapOptions, file: &File) -> io::Result<Mapped> {
    // SAFETY: a writer renames a new file into place, so these bytes do not change. Git relies on the same.
    unsafe { options.map(file) }
}

/// One entry, as it is stored.
pub struct Record<'a> {
    /// Two times of two numbers each, then device, inode, mode, user, group and size.
    pub numbers: &'a [[u8; 4]; 10],
    pub id: &'a [u8],
    /// With the extended ones in the upper half.
    pub flags: u32,
    /// In version 4, how many bytes to cut from the last name before `name` is appended to it.
    pub cut: Option<usize>,
    pub name: &'a [u8],
    pub bytes: &'a [u8],
}

impl Record<'_> {
    pub const MODE: usize = 6;
    pub const SIZE: usize = 9;

    #[inline]
    pub fn number(&self, position: usize) -> u32 {
        u32::from_be_bytes(self.numbers[position])
    }
}

#[derive(Default)]
pub struct Records<'a> {
    rest: &'a [u8],
    left: u32,
    version: u32,
    id_length: usize,
}

impl<'a> Records<'a> {
    pub fn new(file: &'a [u8], id_length: usize) -> Option<Self> {
        let (version, rest) = file.strip_prefix(b"DIRC")?.split_first_chunk()?;
        let (count, rest) = rest.split_first_chunk()?;
        let (version, left) = (u32::from_be_bytes(*version), u32::from_be_bytes(*count));
        let rest = &rest[..rest.len().checked_sub(id_length)?];
        (2..=4).contains(&version).then_some(Self { rest, left, version, id_length })
    }

    /// Whatever has not been read, without the checksum.
    pub fn rest(&self) -> &'a [u8] {
        self.rest
    }

    /// Passes over records whose length is known.
    pub fn leap(&mut self, count: u32, length: usize) -> Option<&'a [u8]> {
        let left = self.left.checked_sub(count)?;
        self.rest.split_off(..length).inspect(|_| self.left = left)
    }

    /// What follows the last entry, by signature. `None` if the file is damaged.
    pub fn extensions(mut self) -> Option<Vec<(&'a [u8; 4], &'a [u8])>> {
        let mut extensions = Vec::new();
        while !self.rest.is_empty() && self.left == 0 {
            let (signature, rest) = self.rest.split_first_chunk()?;
            let (length, rest) = rest.split_first_chunk()?;
            let (content, rest) = rest.split_at_checked(u32::from_be_bytes(*length) as usize)?;
            extensions.push((signature, content));
            self.rest = rest;
        }
        (self.left == 0).then_some(extensions)
    }
}

impl<'a> Iterator for Records<'a> {
    type Item = Record<'a>;

    fn size_hint(&self) -> (usize, Option<usize>) {
        (0, Some((self.left as usize).min(self.rest.len() / 62)))
    }

    #[inline]
    fn next(&mut self) -> Option<Record<'a>> {
        let left = self.left.checked_sub(1)?;
        let (numbers, mut rest) = self.rest.split_at_checked(40)?;
        let id = rest.split_off(..self.id_length)?;
        let mut half = || Some(u32::from(u16::from_be_bytes(rest.split_off(..2)?.try_into().ok()?)));
        let mut flags = half()?;
        if flags & EXTENDED != 0 {
            flags |= half()? << 16;
        }
        let cut = if self.version == 4 { Some(take_varint(&mut rest)?) } else { None };
        let length = match flags as usize & LONGEST_COUNTED_NAME {
            length if length < LONGEST_COUNTED_NAME && cut.is_none() => length,
            _ => rest.find_byte(0)?,
        };
        let end = self.rest.len() - rest.len() + length + 1;
        let bytes = self.rest.split_off(..if cut.is_some() { end } else { end.next_multiple_of(8) })?;
        self.left = left;
        let flags = flags & !(EXTENDED | LONGEST_COUNTED_NAME as u32);
        Some(Record {
            numbers: numbers.as_chunks().0.try_into().ok()?,
            id,
            flags,
            cut,
            name: &rest[..length],
            bytes,
        })
    }
}

fn take_varint(bytes: &mut &[u8]) -> Option<usize> {
    let mut value = 0_usize;
    loop {
        let byte = bytes.split_off_first()?;
        value = value.checked_mul(128)? | usize::from(byte & 127);
        if byte & 128 == 0 {
            return Some(value);
        }
        value = value.checked_add(1)?;
    }
}
