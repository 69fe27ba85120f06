//! The helper as a quicker `gzip`, for workspace archives. Each piece is a member, so all cores can work.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Cursor, Read, Write};
use std::os::fd::AsFd;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::sync::mpsc;
use std::thread;
use std::time::{Duration, Instant};

use flate2::Compression;
use flate2::bufread::{GzEncoder, MultiGzDecoder};

const PIECE: usize = 1 << 20;
const MOST_THREADS: usize = 16;
/// How many pieces may arrive while `tar` is busy with small files.
const READ_AHEAD: usize = 48;
const SLOW_WRITE: Duration = Duration::from_millis(15);

static LEVEL: AtomicU32 = AtomicU32::new(2);

fn pipes() -> io::Result<[File; 2]> {
    let pipes = [io::stdin().as_fd().try_clone_to_owned()?, io::stdout().as_fd().try_clone_to_owned()?];
    pipes.iter().for_each(|pipe| crate::widen_pipe(pipe.as_fd(), PIECE, &mut false));
    Ok(pipes.map(File::from))
}

fn piece(input: impl Read) -> io::Result<Vec<u8>> {
    let mut piece = Vec::with_capacity(PIECE);
    input.take(PIECE as u64).read_to_end(&mut piece).map(|_| piece)
}

/// What another thread has read.
struct Pieces(mpsc::Receiver<io::Result<Vec<u8>>>, Cursor<Vec<u8>>);

impl Read for Pieces {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.1.fill_buf()?.is_empty() {
            self.1 = Cursor::new(self.0.recv().unwrap_or(Ok(Vec::new()))?);
        }
        self.1.read(buffer)
    }
}

/// As `head -c LENGTH | gzip -d`.
pub(crate) fn inflate(length: u64) -> io::Result<()> {
    let ([input, mut output], (queue, pieces)) = (pipes()?, mpsc::sync_channel(READ_AHEAD));
    let mut input = input.take(length);
    thread::spawn(move || {
        let pieces = std::iter::repeat_with(|| piece(&mut input));
        pieces.take_while(|it| !it.as_ref().is_ok_and(Vec::is_empty)).try_for_each(|it| queue.send(it))
    });
    let input = BufReader::with_capacity(PIECE / 16, Pieces(pieces, Cursor::default()));
    io::copy(&mut BufReader::with_capacity(PIECE / 4, MultiGzDecoder::new(input)), &mut output).map(drop)
}

pub(crate) fn deflate() -> io::Result<()> {
    let [input, mut output] = pipes()?;
    let threads = thread::available_parallelism().map_or(1, usize::from).min(MOST_THREADS);
    let (queue, members) = mpsc::sync_channel::<thread::JoinHandle<io::Result<Vec<u8>>>>(threads);
    let writer = thread::spawn(move || {
        members.into_iter().try_for_each(|member| {
            let start = Instant::now();
            let (member, waited) = (member.join().expect("compressing does not panic")?, start.elapsed());
            output.write_all(&member)?;
            // Where the link is what limits us, the time goes into fewer bytes.
            let step = if start.elapsed() - waited > SLOW_WRITE.max(waited) { 1 } else { -1 };
            LEVEL.store(LEVEL.load(Relaxed).saturating_add_signed(step).clamp(2, 6), Relaxed);
            Ok(())
        })
    });
    loop {
        let piece = piece(&input)?;
        let is_last = piece.len() < PIECE;
        let member = thread::spawn(move || {
            let mut member = Vec::with_capacity(PIECE / 2);
            GzEncoder::new(&piece[..], Compression::new(LEVEL.load(Relaxed)))
                .read_to_end(&mut member)
                .map(|_| member)
        });
        if queue.send(member).is_err() || is_last {
            drop(queue);
            return writer.join().expect("writing does not panic");
        }
    }
}
