//! A run's output, as far as it is kept: its start, written as it comes, and its end, held in memory until then.

use std::collections::VecDeque;
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::time::Instant;

use crabbox_core::{Context, ErrorKind, Result};
use crabbox_runner::wire::Stream;

use crate::mask::Mask;

/// Then come pieces: a byte for the kind, the milliseconds and the length as 32 bits little-endian, the bytes.
const MAGIC: &[u8] = b"crabbox log 1\n";
const HEADER: usize = 9;
const STREAMS: [Stream; 2] = [Stream::Stdout, Stream::Stderr];
/// The kind of a piece that holds, as 64 bits, how many bytes are left out there.
const GAP: u8 = 2;
const HEAD: usize = 2 << 20;
const TAIL: usize = 1 << 20;
/// A piece this long is kept by taking its buffer.
const WORTH_A_SWAP: usize = 16 << 10;

struct Held {
    stream: Stream,
    millis: u32,
    buffer: Vec<u8>,
    length: usize,
}

pub struct Writer {
    path: PathBuf,
    /// Made with the first output. After a failure, nothing more is written.
    file: Option<io::Result<File>>,
    start: Instant,
    masks: [Mask; 2],
    head_room: usize,
    tail: VecDeque<Held>,
    tail_size: usize,
    most_tail: usize,
    /// Fresh memory would cost more than a copy.
    spares: Vec<Vec<u8>>,
    /// For each stream.
    omitted: [u64; 2],
    total: u64,
}

impl Writer {
    pub fn new(path: PathBuf, mask: &Mask) -> Self {
        let (file, tail, tail_size, spares, omitted, total) = Default::default();
        let (start, masks) = (Instant::now(), [mask.clone(), mask.clone()]);
        Self {
            path,
            file,
            start,
            masks,
            head_room: HEAD,
            tail,
            tail_size,
            most_tail: TAIL,
            spares,
            omitted,
            total,
        }
    }

    fn millis(&self) -> u32 {
        self.start.elapsed().as_millis().try_into().unwrap_or(u32::MAX)
    }

    fn write(&mut self, kind: u8, millis: u32, bytes: &[u8]) {
        if bytes.is_empty() {
            return;
        }
        let file = self.file.get_or_insert_with(|| {
            let mut file =
                File::options().create(true).write(true).truncate(true).mode(0o600).open(&self.path)?;
            file.write_all(MAGIC).map(|()| file)
        });
        let header = [&[kind][..], &millis.to_le_bytes(), &(bytes.len() as u32).to_le_bytes()].concat();
        if let Ok(Err(cause)) =
            file.as_mut().map(|file| file.write_all(&header).and_then(|()| file.write_all(bytes)))
        {
            *file = Err(cause);
        }
    }

    fn write_masked(&mut self, stream: Stream, millis: u32, bytes: &[u8], is_last: bool) {
        match &mut self.masks[stream as usize] {
            mask if mask.is_empty() => self.write(stream as u8, millis, bytes),
            mask => {
                let safe = mask.pass(bytes, is_last);
                self.write(stream as u8, millis, &safe);
            }
        }
    }

    /// Records the first `length` bytes of the buffer, and may leave another buffer in its place.
    pub fn add(&mut self, stream: Stream, buffer: &mut Vec<u8>, length: usize) {
        let (millis, in_head) = (self.millis(), length.min(self.head_room));
        self.total += length as u64;
        if in_head > 0 {
            self.head_room = self.head_room.saturating_sub(in_head + HEADER);
            self.write_masked(stream, millis, &buffer[..in_head], false);
        }
        if in_head == length {
            return;
        }
        let buffer = match in_head == 0 && length >= WORTH_A_SWAP {
            true => std::mem::replace(buffer, self.spares.pop().unwrap_or_default()),
            false => buffer[in_head..length].into(),
        };
        self.tail.push_back(Held { stream, millis, buffer, length: length - in_head });
        self.tail_size += length - in_head + HEADER;
        while let Some(old) =
            self.tail.pop_front_if(|it| self.tail_size - it.length - HEADER >= self.most_tail)
        {
            self.tail_size -= old.length + HEADER;
            self.omitted[old.stream as usize] += old.length as u64;
            self.spares.extend((old.length >= WORTH_A_SWAP).then_some(old.buffer));
        }
    }

    /// Returns how much output there was, and whether some of it is not kept.
    pub fn finish(mut self) -> (u64, bool) {
        let (mut tail, has_gap) = (std::mem::take(&mut self.tail), self.omitted != [0, 0]);
        // After the gap may come the rest of a secret, which no mask would know.
        let mut doubtful = [0, 1].map(|it| if self.omitted[it] > 0 { self.masks[it].longest() } else { 0 });
        for Held { stream, buffer, length, .. } in &mut tail {
            let (stream, skipped) = (*stream as usize, doubtful[*stream as usize].min(*length));
            self.masks[stream].pass(buffer.drain(..skipped).as_slice(), false);
            (doubtful[stream], *length) = (doubtful[stream] - skipped, *length - skipped);
            self.omitted[stream] += skipped as u64;
        }
        if let Some(first) = tail.front().filter(|_| has_gap) {
            self.write(GAP, first.millis, &self.omitted.iter().sum::<u64>().to_le_bytes());
        }
        tail.iter().for_each(|it| self.write_masked(it.stream, it.millis, &it.buffer[..it.length], false));
        STREAMS.into_iter().for_each(|stream| self.write_masked(stream, self.millis(), b"", true));
        (self.total, has_gap || matches!(self.file, Some(Err(_))))
    }
}

pub enum Piece<'a> {
    Output(Stream, &'a [u8]),
    /// This many bytes are not kept.
    Gap(u64),
}

pub struct Log(Vec<u8>);

impl Log {
    /// A run that has printed nothing has no file.
    pub fn read(path: &Path) -> Result<Self> {
        match fs::read(path) {
            Err(cause) if cause.kind() == io::ErrorKind::NotFound => Ok(Self(Vec::new())),
            read => read.map(Self).context(ErrorKind::Other, || format!("read {}", path.display())),
        }
    }

    /// Each with the milliseconds since the command's start.
    pub fn pieces(&self) -> impl Iterator<Item = (u64, Piece<'_>)> {
        let mut rest = self.0.strip_prefix(MAGIC).unwrap_or_default();
        std::iter::from_fn(move || {
            let header = rest.split_off(..HEADER)?;
            let number = |at: usize| header[at..].first_chunk().copied().map(u32::from_le_bytes);
            let bytes = rest.split_off(..number(5)? as usize)?;
            let piece = match STREAMS.get(header[0] as usize) {
                Some(stream) => Piece::Output(*stream, bytes),
                None => Piece::Gap(u64::from_le_bytes(*bytes.first_chunk()?)),
            };
            Some((number(1)?.into(), piece))
        })
    }

    /// One stream, or both in the order in which they came.
    pub fn bytes(&self, only: Option<Stream>) -> Vec<u8> {
        let wanted = self.pieces().filter_map(|(_, piece)| match piece {
            Piece::Output(stream, bytes) if only.is_none_or(|only| only == stream) => Some(bytes),
            _ => None,
        });
        wanted.collect::<Vec<_>>().concat()
    }
}

pub fn last_lines(bytes: &[u8], count: usize) -> &[u8] {
    let lines = bytes.split_inclusive(|&byte| byte == b'\n').rev().take(count);
    &bytes[bytes.len() - lines.map(<[u8]>::len).sum::<usize>()..]
}

#[cfg(test)]
mod tests {
    use bstr::ByteSlice;

    use super::*;

    /// With small bounds, and in pieces of random lengths that alternate with another stream's.
    fn record(output: &[u8], mask: &Mask, random: &mut fastrand::Rng) -> (Log, bool) {
        let (file, mut rest, mut buffer) = (tempfile::NamedTempFile::new().unwrap(), output, Vec::new());
        let mut writer = Writer::new(file.path().into(), mask);
        (writer.head_room, writer.most_tail) = (random.usize(..20_000), random.usize(100..20_000));
        while !rest.is_empty() {
            let longest = if random.u8(..20) == 0 { 2 * WORTH_A_SWAP } else { 20 };
            let piece = rest.split_off(..random.usize(1..longest).min(rest.len())).unwrap();
            buffer.resize(buffer.len().max(piece.len()), 0);
            buffer[..piece.len()].copy_from_slice(piece);
            writer.add(Stream::Stdout, &mut buffer, piece.len());
            writer.add(Stream::Stderr, &mut vec![b'!'], random.usize(..2));
        }
        let (_, is_truncated) = writer.finish();
        (Log::read(file.path()).unwrap(), is_truncated)
    }

    #[test]
    fn a_log_is_the_start_and_the_end_of_the_output_with_the_gap_told() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..100 {
            let mut output = vec![0; random.usize(..150_000)];
            random.fill(&mut output);
            let (log, is_truncated) = record(&output, &Mask::default(), &mut random);
            let (mut sides, mut gaps) = ([Vec::new(), Vec::new()], 0);
            for (_, piece) in log.pieces() {
                match piece {
                    Piece::Output(Stream::Stdout, bytes) => sides[gaps].extend(bytes),
                    Piece::Output(..) => {}
                    Piece::Gap(_) => gaps += 1,
                }
            }
            assert!(output.starts_with(&sides[0]) && output.ends_with(&sides[1]));
            assert_eq!(is_truncated, gaps == 1);
            assert!(if is_truncated { !sides[1].is_empty() } else { sides[0] == output });
            assert!(log.0.len() < 41_000 + 2 * WORTH_A_SWAP);
        }
    }

    #[test]
    fn no_part_of_a_secret_is_left_at_the_edges_of_the_gap() {
        let (mut random, secret) = (fastrand::Rng::with_seed(2), "abcdefghijklmnop");
        for _ in 0..100 {
            let output = format!("{secret} ").repeat(random.usize(1..5000));
            let kept = record(output.as_bytes(), &Mask::new([secret]), &mut random).0.bytes(None);
            assert!(kept.contains_str("***") && kept.find_byteset(secret).is_none(), "{}", kept.as_bstr());
        }
    }
}
