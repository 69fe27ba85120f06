//! Following a run across broken connections, so that no byte is lost or repeated in either direction.

use std::collections::VecDeque;
use std::io::{self, Read};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

use crabbox_core::{Error, ErrorKind, Result, units};
use crabbox_runner::wire::{
    self, Control, Event, Exit, Feedback, Follow, Reply, Request, Role, Sample, Start, Stream,
};
use crabbox_runner::{FRAME_COST, frame, locked};

use crate::job::{Notice, Synced};
use crate::launch::{Launch, Place};
use crate::session::{Sender, noise, out_of_turn};

/// Well below the size of the runner's spool, so that the command does not wait for the receipt.
const RECEIPT_BYTES: usize = 2 << 20;
const LARGEST_PIECE: usize = 16 << 20;
const LONGEST_PAUSE: Duration = Duration::from_secs(3);
/// How long a viewer tries to reconnect. A driver tries for the run's grace, unless its timeout is shorter.
const PATIENCE: Duration = Duration::from_secs(15 * 60);
const LEAST_PATIENCE: Duration = Duration::from_secs(60);

pub enum Happening<'a> {
    Started,
    /// The command did not start, and never will under this run id.
    NeverStarted,
    /// About this much output is no longer on the runner.
    Dropped(u64),
    LoginSkipped,
    Output(Stream, &'a [u8]),
    Exited(Exit, Vec<Sample>),
}

/// Reaches the command from any thread.
#[derive(Clone, Default)]
pub struct Controller(Arc<(Mutex<Outbox>, Condvar)>);

#[derive(Default)]
struct Outbox {
    sender: Option<Sender>,
    /// What the run may not have had, each with the length of the input up to its end.
    unconfirmed: VecDeque<(u64, Request)>,
    count: u64,
    input_sent: u64,
    input_taken: u64,
}

impl Controller {
    /// Input waits until the command has room for it. Without a connection, it is sent on the next.
    pub fn send(&self, control: Control) {
        let length = if let Control::Input(bytes) = &control { bytes.len() as u64 } else { 0 };
        let is_full =
            |outbox: &mut Outbox| length > 0 && outbox.input_sent - outbox.input_taken >= wire::INPUT_WINDOW;
        let mut outbox =
            self.0.1.wait_while(locked(&self.0.0), is_full).unwrap_or_else(PoisonError::into_inner);
        let request = Request::Run(Feedback::Control(outbox.count, control));
        (outbox.count, outbox.input_sent) = (outbox.count + 1, outbox.input_sent + length);
        _ = outbox.sender.as_ref().map(|sender| sender.send(&request));
        let end = outbox.input_sent;
        outbox.unconfirmed.push_back((end, request));
    }

    fn confirm_input(&self, taken: u64) {
        let mut outbox = locked(&self.0.0);
        outbox.input_taken = taken.min(outbox.input_sent);
        // What came after the last byte that was taken may still be on its way.
        let is_taken = |(end, request): &mut (u64, Request)| {
            *end < taken
                || (*end == taken && matches!(request, Request::Run(Feedback::Control(_, Control::Input(_)))))
        };
        while outbox.unconfirmed.pop_front_if(is_taken).is_some() {}
        self.0.1.notify_all();
    }

    fn connect(&self, sender: Option<Sender>) {
        let mut outbox = locked(&self.0.0);
        sender
            .iter()
            .for_each(|sender| _ = outbox.unconfirmed.iter().try_for_each(|(_, it)| sender.send(it)));
        outbox.sender = sender;
    }
}

struct Streams {
    sender: Sender,
    output: UnixStream,
    /// The socket to the link, if that passes on what we send.
    link: Option<UnixStream>,
}

pub struct Following {
    place: Place,
    follow: Follow,
    streams: Option<Streams>,
    controller: Controller,
    patience: Duration,
    can_resume: bool,
    /// The runner's boot, until the run is known to have started.
    unstarted_on: Option<u64>,
    lost_since: Option<Instant>,
    unreceipted: usize,
    buffer: Vec<u8>,
}

/// For a connection that broke where the run cannot be found again.
pub(crate) fn unknown_result(error: Error) -> Error {
    let hint = "the command's result is unknown, and it was not started a second time";
    Error { kind: ErrorKind::ResultUnknown, ..error.hint(hint) }
}

impl Following {
    fn new(place: Place, run_id: &str, role: Role) -> Self {
        let follow = Follow { run_id: run_id.into(), role, from: 0 };
        let (streams, controller, unstarted_on, lost_since, unreceipted, buffer) = Default::default();
        let (patience, can_resume) = (PATIENCE, true);
        Self {
            place,
            follow,
            streams,
            controller,
            patience,
            can_resume,
            unstarted_on,
            lost_since,
            unreceipted,
            buffer,
        }
    }

    pub(crate) fn driver(
        place: Place,
        run_id: &str,
        start: &Start,
        synced: &Synced,
        streams: Option<(UnixStream, OwnedFd)>,
    ) -> Self {
        let mut following = Self::new(place, run_id, Role::Driver);
        let bound = start.timeout.map_or(Duration::MAX, |timeout| timeout.max(LEAST_PATIENCE));
        following.patience = start.grace.unwrap_or(LEAST_PATIENCE).min(bound);
        (following.can_resume, following.unstarted_on) = (synced.has_helper, Some(synced.boot));
        following.use_streams(streams.and_then(|(link, output)| {
            Some(Streams {
                sender: Sender::new(link.try_clone().ok()?),
                output: output.into(),
                link: Some(link),
            })
        }));
        following
    }

    /// Joins a run that is under way or has ended. Fails at once if the runner cannot be reached.
    pub fn join(place: Place, run_id: &str, role: Role, notify: &dyn Fn(Notice)) -> Result<Self> {
        let mut following = Self::new(place, run_id, role);
        following.connect(notify).map(|()| following)
    }

    pub fn controller(&self) -> Controller {
        self.controller.clone()
    }

    fn use_streams(&mut self, streams: Option<Streams>) {
        if let Some(old) = std::mem::replace(&mut self.streams, streams) {
            // This also frees a thread that is stuck in sending.
            old.sender.close();
        }
        self.controller.connect(self.streams.as_ref().map(|streams| streams.sender.clone()));
    }

    fn connect(&mut self, notify: &dyn Fn(Notice)) -> Result<()> {
        let launch = Launch::begin(&self.place, frame::encode(&Request::Follow(self.follow.clone())))?;
        let (connection, _) = launch.finish(&self.place, notify)?;
        connection.lift_timeouts();
        self.use_streams(Some(Streams {
            sender: Sender::new(connection.input),
            output: connection.output,
            link: None,
        }));
        Ok(())
    }

    fn reconnect(&mut self, notify: &dyn Fn(Notice)) -> Result<()> {
        self.use_streams(None);
        let mut failure = ErrorKind::LinkLost.error("link lost: the connection closed");
        if !self.can_resume {
            return Err(unknown_result(failure));
        }
        let mut pause = if self.lost_since.is_some() { LONGEST_PAUSE / 30 } else { Duration::ZERO };
        let since = *self.lost_since.get_or_insert_with(Instant::now);
        while since.elapsed() < self.patience {
            notify(Notice::Reconnecting(failure.cause));
            thread::sleep(pause);
            failure = match self.connect(notify) {
                Err(error) if matches!(error.kind, ErrorKind::Unreachable | ErrorKind::LinkLost) => error,
                other => return other,
            };
            pause = (pause * 2).clamp(LONGEST_PAUSE / 30, LONGEST_PAUSE);
        }
        let cause = format!("link lost for {}: {}", units::duration(self.patience), failure.cause);
        let hint = format!(
            "the command was not started again; `crabbox attach {}` tells its end",
            self.follow.run_id
        );
        Err(ErrorKind::ResultUnknown.error(cause).hint(hint))
    }

    /// The next reply, with its raw bytes in the buffer.
    fn read(&mut self) -> io::Result<Reply> {
        let mut output = &self.streams.as_ref().ok_or(io::ErrorKind::NotConnected)?.output;
        let reply = frame::read(output)?;
        if let Reply::Event(Event::Output(_, length)) = reply {
            if length > LARGEST_PIECE {
                return Err(frame::garbled("an endless piece of output"));
            }
            self.buffer.resize(self.buffer.len().max(length), 0);
            output.read_exact(&mut self.buffer[..length])?;
        }
        Ok(reply)
    }

    fn tell(&self, feedback: Feedback) {
        _ = self.streams.as_ref().map(|streams| streams.sender.send(&Request::Run(feedback)));
    }

    pub fn next(&mut self, notify: &dyn Fn(Notice)) -> Result<Happening<'_>> {
        if self.unreceipted >= RECEIPT_BYTES {
            self.unreceipted = 0;
            self.tell(Feedback::Received(self.follow.from));
        }
        let event = loop {
            match self.read() {
                Ok(Reply::Event(event)) => break event,
                Ok(Reply::InputTaken(taken)) => self.controller.confirm_input(taken),
                Ok(Reply::Following { at, dropped }) => {
                    self.lost_since.take().inspect(|_| notify(Notice::Reconnected));
                    let (has_gap, is_news) = (at > self.follow.from, self.unstarted_on.take().is_some());
                    self.follow.from = at;
                    match has_gap && self.follow.role != Role::Canceller {
                        true => return Ok(Happening::Dropped(dropped)),
                        false if is_news => return Ok(Happening::Started),
                        false => {}
                    }
                }
                Ok(Reply::NeverStarted { boot }) if self.unstarted_on == Some(boot) => {
                    return Ok(Happening::NeverStarted);
                }
                Ok(Reply::NeverStarted { .. }) if self.follow.role != Role::Driver => {
                    return Err(
                        ErrorKind::NotFound.error("that run has not started, or the runner has forgotten it")
                    );
                }
                Ok(Reply::NeverStarted { .. }) => {
                    return Err(
                        ErrorKind::RunnerGone.error("runner gone: the runner has no trace of this run")
                    );
                }
                Ok(Reply::Failed(error)) if error.kind == ErrorKind::LinkLost => {
                    return Err(unknown_result(error));
                }
                Ok(Reply::Failed(error)) => return Err(error),
                Ok(_) => return Err(out_of_turn()),
                Err(cause) if cause.kind() == io::ErrorKind::InvalidData => return Err(noise(cause)),
                Err(_) => self.reconnect(notify)?,
            }
        };
        self.follow.from += 1;
        Ok(match event {
            Event::LoginSkipped => Happening::LoginSkipped,
            Event::Exited(exit, samples) => Happening::Exited(exit, samples),
            Event::Output(stream, length) => {
                self.unreceipted += length + FRAME_COST;
                Happening::Output(stream, &self.buffer[..length])
            }
        })
    }

    /// Starts with the last output. To keep that without a copy, swap it for any other.
    pub fn buffer(&mut self) -> &mut Vec<u8> {
        &mut self.buffer
    }

    /// Says that we have what we came for, which frees the link for the next run.
    pub fn leave(mut self) {
        self.controller.connect(None);
        self.tell(Feedback::Collected);
        // A link in this process must pass that on before we exit.
        if let Some(mut link) = self.streams.as_mut().and_then(|streams| streams.link.take()) {
            _ = link.set_read_timeout(Some(LONGEST_PAUSE)).and_then(|()| link.read(&mut [0]));
        }
    }
}

impl Drop for Following {
    fn drop(&mut self) {
        self.use_streams(None);
    }
}
