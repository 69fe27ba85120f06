//! The protocol between the laptop and the helper, as frames on one stream.
//!
//! A *turn* begins with `Open`, which locks the workspace, and ends with `Close` or with the run that
//! `Start` begins. The helper then says `Idle`, and the stream is free for the next turn.

use std::borrow::Cow;
use std::io;
use std::time::Duration;

use bstr::{BStr, BString};
use crabbox_core::Error;
use serde::{Deserialize, Serialize};
use structured_zstd::decoding::FrameDecoder;
use structured_zstd::encoding::{CompressionLevel, compress_slice_to_vec};

use crate::frame::{self, garbled};
use crate::git::IndexRecipe;
use crate::tree::{Digest, Entry, Kind, Tree, TreeId};

/// Starts the line that opens the stream. Whatever a login script printed before it is skipped.
pub const GREETING: &str = "\u{1e}crabbox:";
/// Follows the greeting. The number changes with any change to the types here.
pub const HELLO: &str = "helper 6";

/// How much input may be on its way to a command that is not reading, so that signals get through.
pub const INPUT_WINDOW: u64 = 4 << 20;
pub const PING_INTERVAL: Duration = Duration::from_secs(15);
/// A laptop that says nothing for this long is taken to be disconnected.
pub const SILENCE_LIMIT: Duration = Duration::from_secs(60);

#[derive(Debug, Serialize, Deserialize)]
pub enum Request {
    /// Answered by `Opened`, after `Queued` and `Admitted` if it has to wait.
    Open(Open),
    /// Ends what was sent on an assumption that turned out wrong. The helper skips all of that.
    Retry,
    /// Answers a `Queued` that names a run, which shows that this turn is newer than that run.
    Waiting,
    /// Answered by `Listing`.
    List,
    Changes(Batch),
    /// Applies the changes so far, if they lead to this tree. Answered by `Committed`.
    Commit(TreeId),
    /// Runs a command, if the workspace holds this tree, and follows it as its driver.
    Start(TreeId, Start),
    /// Asks what a run has made beside the synced files, at and below these folders. Answered by `Strays`.
    Browse {
        run_id: String,
        folders: Vec<BString>,
    },
    /// Each path is answered by `File`.
    Fetch(Vec<BString>),
    Close,
    /// Answered by the run's events, or by `NeverStarted`. It needs no turn.
    Follow(Follow),
    Run(Feedback),
    /// As the first request, makes the rest of the stream a connection to this loopback port.
    Forward(u16),
    Ping,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Open {
    /// The workspace's folder name, inside the lease's folder.
    pub name: BString,
    pub run_id: String,
    /// The checkout that asks. It has one foreground run at a time, so any earlier one is abandoned.
    pub owner: String,
    pub check: Check,
    /// Set if a command will follow, so that its login shell starts up during the sync.
    pub streams: Option<Streams>,
    /// Set if the requests after this one do not wait for the answer, but take the workspace to be so.
    pub assumed: Option<TreeId>,
    /// Whether more turns will follow, so that watching the workspace pays.
    pub stays: bool,
}

/// How to find out what happened to the workspace since the last sync.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Check {
    /// Take it as it is.
    Nothing,
    Stamps,
    Content,
    /// Report it as empty, and empty it on commit.
    Discard,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Streams {
    Pipes,
    Terminal(WindowSize),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct WindowSize {
    pub rows: u16,
    pub columns: u16,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Start {
    /// For the login shell.
    pub script: BString,
    pub streams: Streams,
    pub timeout: Option<Duration>,
    /// How long the run lasts with nobody following it. A detached run has no such limit.
    pub grace: Option<Duration>,
    /// Whether the workspace stays locked until the driver leaves, so that it can fetch the run's files.
    pub holds: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Follow {
    pub run_id: String,
    pub role: Role,
    /// How many of the run's numbered events the follower has.
    pub from: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Role {
    /// The client that started the run.
    Driver,
    Viewer,
    /// Ends the run, and gets only its last event.
    Canceller,
}

/// From a follower to its run.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Feedback {
    /// Numbered from zero, so that one that is sent again after a reconnect takes effect once.
    Control(u64, Control),
    /// The follower has this many numbered events.
    Received(u64),
    /// The follower has all that it came for.
    Collected,
    /// The driver has died, and the link that carried its stream says so.
    Deserted,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Control {
    Input(BString),
    EndOfInput,
    Resize(WindowSize),
    /// Signals the command. Once it exits, or after the grace, its whole process tree is ended.
    Stop {
        signal: Signal,
        grace: Duration,
    },
}

/// Signal numbers differ between systems.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Signal {
    Hangup,
    Interrupt,
    Quit,
    Terminate,
    Kill,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Reply {
    /// With the id of the run that has the workspace, if that is known.
    Queued(String),
    Admitted,
    Opened(Opened),
    Listing(Vec<(BString, Entry)>),
    Committed,
    Strays {
        files: Vec<BString>,
        folders: Vec<BString>,
    },
    /// `Kind::Unknown` if no file or link is there. Else its raw content follows, and whether that was whole.
    File(Entry),
    /// With the paths that have changed since the sync. They now count as `Kind::Unknown`.
    Idle(Vec<BString>),
    /// The run did not start, and now never will.
    NeverStarted {
        boot: u64,
    },
    /// The run has started. Its numbered events follow from `at`, before which `dropped` bytes are gone.
    Following {
        at: u64,
        dropped: u64,
    },
    /// How much input the command has taken in all.
    InputTaken(u64),
    Event(Event),
    /// The helper's last words.
    Failed(Error),
}

impl Reply {
    pub fn listing(tree: &Tree) -> Self {
        Self::Listing(tree.iter().map(|(path, entry)| (path.to_owned(), *entry)).collect())
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Opened {
    pub workdir: BString,
    /// The tree as the laptop last heard of it, if no other has synced since.
    pub tree: TreeId,
    /// The paths that have changed since. They now count as `Kind::Unknown`.
    pub damaged: Vec<BString>,
    pub interrupted: bool,
    /// The run that had the workspace last.
    pub previous_run: String,
    /// If something was assumed and this is false, the helper is waiting for `Retry`.
    pub is_as_assumed: bool,
    /// Differs after a restart of the runner.
    pub boot: u64,
}

/// The numbered events of a run.
#[derive(Debug, Serialize, Deserialize)]
pub enum Event {
    /// The login files did not return, so the command runs without them.
    LoginSkipped,
    /// Followed by this many raw bytes.
    Output(Stream, usize),
    Exited(Exit, Vec<Sample>),
}

/// The runner's state at one moment.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Sample {
    /// Over 1, 5 and 15 minutes.
    pub load: [f64; 3],
    pub uptime_seconds: f64,
    /// The used and the total bytes.
    pub memory: [u64; 2],
    pub disk: [u64; 2],
    /// Zero if that is not known.
    pub cpus: u64,
}

impl Sample {
    /// From the loads and the uptime as Linux prints them, and from sizes in KiB.
    pub fn new<'a>(
        mut numbers: impl Iterator<Item = &'a str>,
        [memory, available, disk, disk_used, cpus]: [u64; 5],
    ) -> Option<Self> {
        let mut next = || numbers.next()?.parse().ok().filter(|number: &f64| number.is_finite());
        Some(Self {
            load: [next()?, next()?, next()?],
            uptime_seconds: next()?,
            memory: [memory.checked_sub(available)? << 10, memory << 10],
            disk: [disk_used << 10, disk << 10],
            cpus,
        })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Stream {
    Stdout,
    Stderr,
}

impl Stream {
    pub(crate) fn header(self, length: usize) -> Vec<u8> {
        frame::encode(&Reply::Event(Event::Output(self, length)))
    }

    pub fn frame(self, bytes: &[u8]) -> Vec<u8> {
        [&self.header(bytes.len()), bytes].concat()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Exit {
    /// As a shell reports it.
    pub status: u8,
    pub ending: Ending,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Ending {
    /// By itself.
    Exited,
    /// By its driver.
    Stopped,
    Canceled,
    TimedOut,
    OutOfMemory,
    /// Because its driver was gone.
    Abandoned,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Change<'a> {
    Remove(#[serde(borrow)] &'a BStr),
    /// Leaves a path in place, but stops vouching for it.
    Abandon(&'a BStr),
    /// Followed by `size` bytes of `Data` and `Copy`. Writing a path again replaces the earlier attempt.
    Write {
        path: &'a BStr,
        kind: Kind,
        permissions: u16,
        size: u64,
    },
    Data(&'a BStr),
    /// Content that the workspace holds, as it was before these changes.
    Copy {
        from: &'a BStr,
        offset: u64,
        length: u64,
    },
    /// All the content of a file that these changes have written.
    Again(&'a BStr),
    /// Makes `<stem>.pack` and `<stem>.idx` from synced files, so their content travels only once.
    Pack {
        stem: &'a BStr,
        files: Vec<&'a BStr>,
    },
    Index {
        digest: Digest,
        recipe: Cow<'a, IndexRecipe>,
    },
}

/// Consecutive encoded changes.
#[derive(Debug, Serialize, Deserialize)]
pub enum Batch {
    Raw(BString),
    Zstd { length: usize, bytes: BString },
}

impl Batch {
    pub fn compressed(changes: &[u8], level: i32) -> Self {
        Self::Zstd {
            length: changes.len(),
            bytes: compress_slice_to_vec(changes, CompressionLevel::Level(level)).into(),
        }
    }

    pub fn unpack(self) -> io::Result<Vec<u8>> {
        match self {
            Self::Raw(changes) => Ok(changes.into()),
            Self::Zstd { length, bytes } => {
                let mut changes = Vec::with_capacity(length.min(frame::LARGEST));
                FrameDecoder::new().decode_all_to_vec(&bytes, &mut changes).map_err(garbled)?;
                Ok(changes)
            }
        }
    }
}

pub fn take_change<'a>(changes: &mut &'a [u8]) -> io::Result<Change<'a>> {
    let (change, rest) = postcard::take_from_bytes(changes).map_err(garbled)?;
    *changes = rest;
    Ok(change)
}
