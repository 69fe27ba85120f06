//! A run's numbered events, kept so that a follower can go on from any of them.

use std::collections::VecDeque;
use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};

use bstr::{BString, ByteSlice};

use crate::wire::{Follow, Reply, Role};
use crate::{frame, locked};

/// Past this, the oldest events go. If a follower still needs them, the command waits instead.
const LIMIT: usize = 32 << 20;
/// What an event counts for beside its bytes.
pub const FRAME_COST: usize = 64;
/// Small events are sent together, up to this much.
const GATHERED: usize = 64 << 10;

#[derive(Default)]
pub(super) struct Spool {
    state: Mutex<State>,
    has_news: Condvar,
    has_room: Condvar,
}

#[derive(Default)]
struct State {
    frames: VecDeque<Arc<BString>>,
    size: usize,
    /// The number of the first frame, and the size of those before it.
    first: u64,
    dropped: u64,
    needed_from: u64,
    input_taken: u64,
    /// The command has exited, so what is left of its output is bounded and need not wait.
    is_draining: bool,
    is_finished: bool,
}

impl State {
    fn end(&self) -> u64 {
        self.first + self.frames.len() as u64
    }

    fn make_room(&mut self) -> bool {
        while self.size > LIMIT && self.first < self.needed_from {
            let length = self.frames.pop_front().map_or(0, |frame| frame.len());
            (self.size, self.first) = (self.size - length - FRAME_COST, self.first + 1);
            self.dropped += length as u64;
        }
        self.size <= LIMIT
    }
}

fn wait<'a>(
    on: &Condvar,
    state: MutexGuard<'a, State>,
    until: impl Fn(&mut State) -> bool,
) -> MutexGuard<'a, State> {
    on.wait_while(state, |state| !until(state)).unwrap_or_else(PoisonError::into_inner)
}

impl Spool {
    pub fn push(&self, frame: Vec<u8>) {
        self.add(frame, false);
    }

    pub fn finish(&self, last: &Reply) {
        self.drain();
        self.add(frame::encode(last), true);
    }

    fn add(&self, frame: Vec<u8>, is_last: bool) {
        let mut state =
            wait(&self.has_room, locked(&self.state), |state| state.make_room() || state.is_draining);
        state.size += frame.len() + FRAME_COST;
        state.frames.push_back(Arc::new(frame.into()));
        state.is_finished = is_last;
        drop(state);
        self.has_news.notify_all();
    }

    pub fn drain(&self) {
        locked(&self.state).is_draining = true;
        self.has_room.notify_all();
    }

    pub fn keep_from(&self, number: u64) {
        locked(&self.state).needed_from = number;
        self.has_room.notify_all();
    }

    pub fn note_input(&self, length: usize) {
        locked(&self.state).input_taken += length as u64;
        self.has_news.notify_all();
    }

    /// Ends the `feed` that has this flag, so that it lets go of its stream.
    pub fn hang_up(&self, is_gone: &AtomicBool) {
        let _no_feed_is_deciding = locked(&self.state);
        is_gone.store(true, Relaxed);
        self.has_news.notify_all();
    }

    /// Writes the events that the follower lacks, as they come, up to the last.
    pub fn feed(&self, follow: &Follow, output: &File, is_gone: &AtomicBool) -> io::Result<()> {
        let (mut output, mut is_wide) = (BufWriter::with_capacity(GATHERED, output), false);
        let (mut next, mut input_told, mut is_greeted) = (follow.from, 0, false);
        if follow.role == Role::Canceller {
            next = wait(&self.has_news, locked(&self.state), |state| state.is_finished).end() - 1;
        }
        loop {
            let has_news =
                |state: &mut State| !is_greeted || next < state.end() || state.input_taken > input_told;
            let state =
                wait(&self.has_news, locked(&self.state), |state| has_news(state) || is_gone.load(Relaxed));
            if is_gone.load(Relaxed) {
                return Err(io::ErrorKind::BrokenPipe.into());
            }
            let mut notices = Vec::new();
            if !is_greeted || next < state.first {
                let dropped = if next < state.first { state.dropped } else { 0 };
                (next, is_greeted) = (next.clamp(state.first, state.end()), true);
                notices.push(Reply::Following { at: next, dropped });
            }
            if std::mem::replace(&mut input_told, state.input_taken) < input_told {
                notices.push(Reply::InputTaken(input_told));
            }
            let frames: Vec<_> =
                state.frames.range((next - state.first) as usize..).take(64).cloned().collect();
            next += frames.len() as u64;
            let is_done = state.is_finished && next == state.end();
            drop(state);
            notices.iter().try_for_each(|notice| frame::write(&mut output, notice))?;
            frames.iter().for_each(|frame| crate::widen_pipe(output.get_ref(), frame.len(), &mut is_wide));
            frames.iter().try_for_each(|frame| output.write_all(frame))?;
            output.flush()?;
            if is_done {
                return Ok(());
            }
        }
    }

    /// Saves a finished spool. On a full disk, only the last event is kept.
    pub fn save(&self, file: &Path) {
        let state = locked(&self.state);
        let save_from = |skipped: usize| {
            let draft = file.with_extension("draft");
            let mut options = File::options();
            let mut writer =
                BufWriter::new(options.create(true).write(true).truncate(true).mode(0o600).open(&draft)?);
            let dropped = state.frames.range(..skipped).map(|frame| frame.len() as u64).sum::<u64>();
            frame::write(
                &mut writer,
                &(state.first + skipped as u64, state.dropped + dropped, state.frames.len() - skipped),
            )?;
            state
                .frames
                .range(skipped..)
                .try_for_each(|frame| frame::write(&mut writer, &frame.as_bstr()))?;
            writer.flush().and_then(|()| fs::rename(draft, file))
        };
        if save_from(0).is_err() {
            _ = save_from(state.frames.len() - 1);
        }
    }

    pub fn load(file: &Path) -> io::Result<Self> {
        let mut file = io::BufReader::new(File::open(file)?);
        let (first, dropped, count): (_, _, usize) = frame::read(&mut file)?;
        let frames = (0..count).map(|_| frame::read(&mut file).map(Arc::new)).collect::<io::Result<_>>()?;
        let state = State { frames, first, dropped, is_finished: true, ..State::default() };
        Ok(Self { state: state.into(), ..Self::default() })
    }
}
