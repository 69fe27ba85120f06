//! The helper as a quicker `gzip`, for workspace archives. Each piece is a member, so all cores can work.

use std::fs::File;
use std::io::{self, BufReader, Read, Write};
use std::os::fd::AsFd;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::sync::mpsc;
use std::thread;
use std::time::{Duration, Instant};

use flate2::Compression;
use flate2::bufread::{GzEncoder, MultiGzDecoder};

const PIECE: usize = 1 << 20;
const MOST_THREADS: usize = 16;
const SLOW_WRITE: Duration = Duration::from_millis(15);

static LEVEL: AtomicU32 = AtomicU32::new(2);

/// As `gzip`, or with `unpacks` as `gzip -d`, from standard input to standard output.
pub(crate) fn filter(unpacks: bool) -> io::Result<()> {
    let (input, mut output) =
        (io::stdin().as_fd().try_clone_to_owned()?, File::from(io::stdout().as_fd().try_clone_to_owned()?));
    [input.as_fd(), output.as_fd()].into_iter().for_each(|pipe| crate::widen_pipe(pipe, PIECE, &mut false));
    let mut input = BufReader::with_capacity(PIECE, File::from(input));
    if unpacks {
        return io::copy(&mut BufReader::with_capacity(PIECE / 4, MultiGzDecoder::new(input)), &mut output)
            .map(drop);
    }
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
        let mut piece = Vec::with_capacity(PIECE);
        let is_last = (&mut input).take(PIECE as u64).read_to_end(&mut piece)? < PIECE;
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
