//! This side of the helper's protocol: one workspace, and at most one command.

use std::io::{self, Write};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

use crabbox_core::{Context, Error, ErrorKind, Result, units};
use crabbox_runner::locked;
use crabbox_runner::tree::TreeId;
use crabbox_runner::wire::{self, Batch, Change, Control, Event, Open, Opened, Reply, Request, garbled};
use crabbox_sync::{Destination, Sent};

use crate::connection::Connection;
use crate::launch::{Launch, Place};

/// Large enough to compress well, and small enough that both ends work at once.
const BATCH: usize = 512 << 10;
/// A wait for the lock that is shorter than this is just the last run leaving.
const NOTICEABLE: Duration = Duration::from_millis(300);

/// What a session is doing, for whoever draws it.
pub enum Notice<'a> {
    Installing,
    /// With the reason.
    Plain(&'a str),
    Queued,
    Sending(&'a Sent),
}

pub struct Connecting(Launch, Place);

pub struct Session {
    pub(crate) place: Place,
    connection: Connection,
    controller: Controller,
    has_helper: bool,
    changes: Vec<u8>,
    /// When the step at hand fails, and with what.
    deadline: Option<(Instant, Error)>,
    started: bool,
}

/// Reaches the command from any thread.
#[derive(Clone)]
pub struct Controller(Arc<Sender>);

struct Sender {
    stream: Mutex<UnixStream>,
    untaken_input: Mutex<usize>,
    input_taken: Condvar,
}

impl Controller {
    fn request(&self, request: &Request) -> io::Result<()> {
        let frame = wire::frame(request);
        let mut stream = locked(&self.0.stream);
        // Nothing may follow half a frame.
        stream.write_all(&frame).inspect_err(|_| _ = stream.shutdown(Shutdown::Write))
    }

    /// Input waits until the command has room for it. A lost link is reported by `next_event`.
    pub fn send(&self, control: Control) {
        if let Control::Input(bytes) = &control {
            let untaken = locked(&self.0.untaken_input);
            let room = self.0.input_taken.wait_while(untaken, |untaken| *untaken >= wire::INPUT_WINDOW);
            *room.unwrap_or_else(PoisonError::into_inner) += bytes.len();
        }
        _ = self.request(&Request::Control(control));
    }
}

impl Connecting {
    pub fn finish(self, notify: &dyn Fn(Notice)) -> Result<Session> {
        let Self(launch, place) = self;
        let (connection, has_helper) = launch.finish(&place, notify)?;
        let stream = connection.input.try_clone().context(ErrorKind::Other, || "share the connection")?;
        let sender =
            Arc::new(Sender { stream: stream.into(), untaken_input: 0.into(), input_taken: Condvar::new() });
        let pinger = Arc::downgrade(&sender);
        thread::spawn(move || {
            loop {
                thread::sleep(wire::PING_INTERVAL);
                if pinger.upgrade().is_none_or(|sender| Controller(sender).request(&Request::Ping).is_err()) {
                    return;
                }
            }
        });
        let (controller, changes) = (Controller(sender), Vec::new());
        Ok(Session { place, connection, controller, has_helper, changes, deadline: None, started: false })
    }
}

impl Session {
    /// Starts to connect and to open the workspace, and returns at once.
    pub fn connect(place: Place, open: Open) -> Result<Connecting> {
        Ok(Connecting(Launch::begin(&place, wire::frame(&Request::Open(open)))?, place))
    }

    /// Waits for the workspace, and tells whether another run had it first.
    pub fn opened(
        &mut self,
        queue: Duration,
        sync: Duration,
        notify: &dyn Fn(Notice),
    ) -> Result<(Opened, bool)> {
        let mut was_queued = false;
        loop {
            self.limit_sync(sync);
            match self.receive()? {
                Reply::Opened(opened) => return Ok((opened, was_queued)),
                Reply::Queued => was_queued = true,
                _ => return Err(out_of_turn()),
            }
            let cause = format!("another run has had the workspace for over {}", units::duration(queue));
            let hint = "wait for it or stop it, raise run.queueTimeout, or run from a second Git worktree";
            let gave_up = ErrorKind::Workspace.error(cause).hint(hint);
            let start = Instant::now();
            self.deadline = Some((start + NOTICEABLE.min(queue), gave_up.clone()));
            let mut turn = self.receive();
            if turn.as_ref().is_err_and(|error| error.cause == gave_up.cause) {
                notify(Notice::Queued);
                self.deadline = Some((start + queue, gave_up));
                turn = self.receive();
            }
            let Reply::Admitted = turn? else { return Err(out_of_turn()) };
        }
    }

    fn limit_sync(&mut self, limit: Duration) {
        let cause = format!("the sync did not finish in {}", units::duration(limit));
        let hint = "see what is large with `crabbox sync-plan`, or raise sync.timeout";
        self.deadline = Some((Instant::now() + limit, ErrorKind::Sync.error(cause).hint(hint)));
    }

    fn time_left(&self) -> Result<Option<Duration>> {
        let Some((deadline, error)) = &self.deadline else { return Ok(None) };
        let left = deadline.checked_duration_since(Instant::now()).filter(|left| !left.is_zero());
        left.map(Some).ok_or_else(|| error.clone())
    }

    pub(crate) fn request(&mut self, request: &Request) -> Result<()> {
        _ = self.connection.input.set_write_timeout(self.time_left()?);
        if self.controller.request(request).is_ok() {
            return Ok(());
        }
        // The runner's last words say more than a broken pipe does.
        loop {
            self.receive()?;
        }
    }

    pub(crate) fn receive(&mut self) -> Result<Reply> {
        if self.deadline.is_some() {
            _ = self.connection.output.get_ref().set_read_timeout(self.time_left()?);
        }
        let error = match wire::read_frame(&mut self.connection.output) {
            Ok(Reply::Failed(error)) => error,
            Ok(reply) => return Ok(reply),
            Err(cause) => match (cause.kind(), &self.deadline) {
                (io::ErrorKind::WouldBlock, Some((_, error))) => error.clone(),
                (io::ErrorKind::InvalidData, _) => ErrorKind::LinkLost
                    .error(cause)
                    .hint("a startup file on the runner may have left something running that prints"),
                _ => self.connection.lost(),
            },
        };
        Err(match error.kind {
            ErrorKind::LinkLost if error.hint.is_some() => error,
            ErrorKind::LinkLost if self.started => {
                error.hint("the command's result is unknown, and it was not started a second time")
            }
            ErrorKind::LinkLost => error.hint("the command did not start; run again"),
            _ => error,
        })
    }

    pub(crate) fn flush_changes(&mut self) -> Result<()> {
        let batch = match std::mem::take(&mut self.changes) {
            changes if changes.is_empty() => return Ok(()),
            changes if self.has_helper && self.place.transport.is_remote() => Batch::compressed(&changes),
            changes => Batch::Raw(changes.into()),
        };
        self.request(&Request::Changes(batch))
    }

    /// Asks for the command. It may follow a commit that is still on its way: the runner checks the tree.
    pub fn start(&mut self, tree: TreeId, script: Vec<u8>) -> Result<Controller> {
        self.started = true;
        self.request(&Request::Start { tree, script: script.into() })?;
        _ = self.connection.input.set_write_timeout(None);
        Ok(self.controller.clone())
    }

    pub fn next_event(&mut self) -> Result<Event> {
        if self.deadline.take().is_some() {
            _ = self.connection.output.get_ref().set_read_timeout(None);
        }
        loop {
            match self.receive()? {
                Reply::Event(event) => return Ok(event),
                Reply::InputTaken(length) => {
                    let mut untaken = locked(&self.controller.0.untaken_input);
                    *untaken = untaken.saturating_sub(length);
                    self.controller.0.input_taken.notify_all();
                }
                _ => return Err(out_of_turn()),
            }
        }
    }
}

impl Drop for Session {
    /// Tells the runner that we are gone, even while a controller lives on.
    fn drop(&mut self) {
        _ = self.connection.input.shutdown(Shutdown::Write);
    }
}

impl Destination for Session {
    fn send(&mut self, change: &Change) -> Result<()> {
        self.changes = wire::append(change, std::mem::take(&mut self.changes));
        if self.changes.len() < BATCH { Ok(()) } else { self.flush_changes() }
    }

    fn makes_packs(&self) -> bool {
        self.has_helper
    }
}

pub(crate) fn out_of_turn() -> Error {
    ErrorKind::Other.error(garbled("a message out of turn"))
}
