//! This side of the helper's protocol, up to the start of a command.

use std::io::{self, Write};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::{Duration, Instant};

use crabbox_core::{Context, Error, ErrorKind, Result, units};
use crabbox_runner::frame::{self, garbled};
use crabbox_runner::locked;
use crabbox_runner::wire::{self, Batch, Change, Opened, Reply, Request};
use crabbox_sync::Destination;
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use crate::connection::Connection;
use crate::job::{Job, Notice};

/// Large enough to compress well, and small enough that both ends work at once.
const BATCH: usize = 512 << 10;
/// A warm turn's first batches are this short, so that the runner writes a few files while the next are read.
const EARLY_BATCH: usize = 64 << 10;
/// On a link below this many bytes a second, long batches and more effort pay for themselves.
const SLOW_LINK: f64 = 8e6;
const SLOW_BATCH: usize = 4 << 20;
/// How much is sent on an assumption before the answer is awaited. ssh would wait about here anyway.
const MOST_ASSUMED_BYTES: usize = 2 << 20;
/// A wait for the lock that is shorter than this is just the last run leaving.
pub(crate) const NOTICEABLE: Duration = Duration::from_millis(500);

/// Writes whole requests from any thread, and a ping now and then.
#[derive(Clone)]
pub(crate) struct Sender(Arc<(UnixStream, Mutex<()>)>);

impl Sender {
    pub fn new(stream: UnixStream) -> Self {
        let sender = Self(Arc::new((stream, Mutex::new(()))));
        let pinger = Arc::downgrade(&sender.0);
        thread::spawn(move || {
            loop {
                thread::sleep(wire::PING_INTERVAL);
                if pinger.upgrade().is_none_or(|stream| Self(stream).send(&Request::Ping).is_err()) {
                    return;
                }
            }
        });
        sender
    }

    pub fn send(&self, request: &Request) -> io::Result<()> {
        let frame = frame::encode(request);
        let (mut stream, _writing) = (&self.0.0, locked(&self.0.1));
        // Nothing may follow half a frame.
        stream.write_all(&frame).inspect_err(|_| _ = stream.shutdown(Shutdown::Write))
    }

    pub fn close(&self) {
        _ = self.0.0.shutdown(Shutdown::Write);
    }
}

/// Whether the workspace is as the turn assumed.
enum Assumption {
    /// With the number of bytes sent on it.
    Untested(usize),
    Holds,
    /// With the reply that showed it.
    Wrong(Reply),
}

pub(crate) struct Session {
    pub connection: Connection,
    pub sender: Sender,
    pub has_helper: bool,
    compresses: bool,
    is_slow: bool,
    changes: Vec<u8>,
    assumption: Assumption,
    /// When the step at hand fails, and with what.
    deadline: Option<(Instant, Error)>,
}

pub(crate) fn queue_timed_out(holder: &str, limit: Duration) -> Error {
    let cause = format!("another run has had the workspace for over {}", units::duration(limit));
    let stop = if holder.is_empty() { "stop it".into() } else { format!("`crabbox cancel {holder}`") };
    ErrorKind::Workspace
        .error(cause)
        .hint(format!("wait for it or {stop}, raise run.queueTimeout, or run from a second Git worktree"))
}

impl Session {
    pub fn new(connection: Connection, has_helper: bool, is_remote: bool) -> Result<Self> {
        let stream = connection.input.try_clone().context(ErrorKind::Other, || "share the connection")?;
        let (sender, compresses, assumption) =
            (Sender::new(stream), has_helper && is_remote, Assumption::Holds);
        Ok(Self {
            connection,
            sender,
            has_helper,
            compresses,
            is_slow: false,
            changes: Vec::new(),
            assumption,
            deadline: None,
        })
    }

    /// Between turns, anything to read means that the connection has ended.
    pub fn is_quiet(&self) -> bool {
        poll(&mut [PollFd::new(&self.connection.output, PollFlags::IN)], Some(&Timespec::default())) == Ok(0)
    }

    pub fn assume(&mut self) {
        self.assumption = Assumption::Untested(0);
    }

    /// Waits to hear whether the assumption holds.
    pub fn test_assumption(&mut self) -> Result<bool> {
        if let Assumption::Untested(_) = self.assumption {
            self.assumption = match self.receive()? {
                Reply::Opened(Opened { is_as_assumed: true, .. }) => Assumption::Holds,
                reply => Assumption::Wrong(reply),
            };
        }
        Ok(!self.assumed_wrongly())
    }

    pub fn assumed_wrongly(&self) -> bool {
        matches!(self.assumption, Assumption::Wrong(_))
    }

    /// Waits for the workspace, and tells whether another run had it first.
    pub fn opened(&mut self, job: &Job, notify: &dyn Fn(Notice)) -> Result<(Opened, bool)> {
        self.limit_sync(job.sync_timeout);
        let reply = match std::mem::replace(&mut self.assumption, Assumption::Holds) {
            Assumption::Wrong(reply) => {
                self.changes.clear();
                self.request(&Request::Retry).map(|()| reply)
            }
            _ => self.receive(),
        };
        let holder = match reply? {
            Reply::Opened(opened) => return Ok((opened, false)),
            Reply::Queued(holder) => holder,
            _ => return Err(out_of_turn()),
        };
        if !holder.is_empty() {
            self.request(&Request::Waiting)?;
        }
        let (start, gave_up) = (Instant::now(), queue_timed_out(&holder, job.queue_timeout));
        self.deadline = Some((start + NOTICEABLE.min(job.queue_timeout), gave_up.clone()));
        let mut turn = self.receive();
        if turn.as_ref().is_err_and(|error| error.cause == gave_up.cause) {
            notify(Notice::Queued(holder));
            self.deadline = Some((start + job.queue_timeout, gave_up));
            turn = self.receive();
        }
        let Reply::Admitted = turn? else { return Err(out_of_turn()) };
        self.opened(job, notify).map(|(opened, _)| (opened, true))
    }

    pub fn limit_sync(&mut self, limit: Duration) {
        let cause = format!("the sync did not finish in {}", units::duration(limit));
        let hint = "see what is large with `crabbox sync-plan`, or raise sync.timeout";
        self.deadline = Some((Instant::now() + limit, ErrorKind::Sync.error(cause).hint(hint)));
    }

    /// For as long as a command runs.
    pub fn lift_limit(&mut self) {
        self.deadline = None;
        self.connection.lift_timeouts();
    }

    fn time_left(&self) -> Result<Option<Duration>> {
        let Some((deadline, error)) = &self.deadline else { return Ok(None) };
        let left = deadline.checked_duration_since(Instant::now()).filter(|left| !left.is_zero());
        left.map(Some).ok_or_else(|| error.clone())
    }

    pub fn request(&mut self, request: &Request) -> Result<()> {
        _ = self.connection.input.set_write_timeout(self.time_left()?);
        if self.sender.send(request).is_ok() {
            return Ok(());
        }
        // The runner's last words say more than a broken pipe does.
        loop {
            self.receive()?;
        }
    }

    pub fn receive(&mut self) -> Result<Reply> {
        _ = self.connection.output.set_read_timeout(self.time_left()?);
        match frame::read(&self.connection.output) {
            Ok(Reply::Failed(error)) => Err(error),
            Ok(reply) => Ok(reply),
            Err(cause) => Err(match (cause.kind(), &self.deadline) {
                (io::ErrorKind::WouldBlock, Some((_, error))) => error.clone(),
                (io::ErrorKind::InvalidData, _) => noise(cause),
                _ => self.connection.lost(),
            }),
        }
    }
}

impl Drop for Session {
    /// Tells the runner that we are gone, even while a sender lives on.
    fn drop(&mut self) {
        self.sender.close();
    }
}

impl Destination for Session {
    fn send(&mut self, change: &Change) -> Result<()> {
        self.changes = frame::append(change, std::mem::take(&mut self.changes));
        let batch = match self.assumption {
            _ if self.is_slow => SLOW_BATCH,
            Assumption::Untested(sent) if sent < BATCH => EARLY_BATCH,
            _ => BATCH,
        };
        if self.changes.len() < batch {
            return Ok(());
        }
        if let Assumption::Untested(sent) = &mut self.assumption {
            *sent += self.changes.len();
            if *sent > MOST_ASSUMED_BYTES && !self.test_assumption()? {
                return Err(ErrorKind::Sync.error("the workspace is not as it was left"));
            }
        }
        self.flush()
    }

    fn flush(&mut self) -> Result<()> {
        let batch = match std::mem::take(&mut self.changes) {
            changes if changes.is_empty() => return Ok(()),
            changes if self.compresses => Batch::compressed(&changes, if self.is_slow { 3 } else { 1 }),
            changes => Batch::Raw(changes.into()),
        };
        let (Batch::Raw(bytes) | Batch::Zstd { bytes, .. }) = &batch;
        let (length, start) = (bytes.len(), Instant::now());
        self.request(&Request::Changes(batch))?;
        // A short one only fills a buffer, and tells nothing.
        if length > BATCH / 8 {
            self.is_slow = self.compresses && (length as f64) < SLOW_LINK * start.elapsed().as_secs_f64();
        }
        Ok(())
    }

    fn has_helper(&self) -> bool {
        self.has_helper
    }
}

pub(crate) fn noise(cause: io::Error) -> Error {
    ErrorKind::Other
        .error(cause)
        .hint("a startup file on the runner may have left something running that prints")
}

pub(crate) fn out_of_turn() -> Error {
    ErrorKind::Other.error(garbled("a message out of turn"))
}
