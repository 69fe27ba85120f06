//! The protocol between the laptop and the helper: length-prefixed postcard frames on one stream.

use std::borrow::Cow;
use std::io::{self, Read};
use std::time::Duration;

use bstr::{BStr, BString};
use crabbox_core::Error;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use structured_zstd::decoding::FrameDecoder;
use structured_zstd::encoding::{CompressionLevel, compress_slice_to_vec};

use crate::git::IndexRecipe;
use crate::tree::{Digest, Entry, Kind, Tree, TreeId};

/// Starts the line that opens the stream. Whatever a login script printed before it is skipped.
pub const GREETING: &str = "\u{1e}crabbox:";
/// Follows the greeting. The number changes with any change to the types here.
pub const HELLO: &str = "helper 1";

/// Room for a list of several million paths.
const LARGEST_FRAME: usize = 256 << 20;
/// How much input may be on its way to a command that is not reading, so that signals get through.
pub const INPUT_WINDOW: usize = 4 << 20;
pub const PING_INTERVAL: Duration = Duration::from_secs(5);
/// A laptop that says nothing for this long is taken to be gone.
pub const SILENCE_LIMIT: Duration = Duration::from_secs(60);

#[derive(Debug, Serialize, Deserialize)]
pub enum Request {
    /// Takes the workspace's lock. Answered by `Opened`, after `Queued` and `Admitted` if it has to wait.
    Open(Open),
    /// Answered by `Listing`.
    List,
    Changes(Batch),
    /// Applies the changes so far, if they lead to this tree. Answered by `Committed`.
    Commit(TreeId),
    /// Has the login shell run this script, if the workspace holds this tree. Ends with `Exited`.
    Start {
        tree: TreeId,
        script: BString,
    },
    Control(Control),
    Ping,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Open {
    /// The workspace's folder name, inside the lease's folder.
    pub name: BString,
    pub run_id: String,
    pub check: Check,
    /// Set if a command will follow, so that its login shell starts up during the sync.
    pub streams: Option<Streams>,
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
    Pipes { input: bool },
    Terminal(WindowSize),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct WindowSize {
    pub rows: u16,
    pub columns: u16,
}

#[derive(Debug, Serialize, Deserialize)]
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
    Queued,
    Admitted,
    Opened(Opened),
    Listing(Vec<(BString, Entry)>),
    Committed,
    InputTaken(usize),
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
    /// The tree as the last sync left it.
    pub tree: TreeId,
    /// The paths that have changed since. They now count as `Kind::Unknown`.
    pub damaged: Vec<BString>,
    pub interrupted: bool,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Event {
    /// The login files did not return, so the command runs without them.
    LoginSkipped,
    Stdout(BString),
    Stderr(BString),
    /// The status as a shell reports it.
    Exited(u8),
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Change<'a> {
    Remove(#[serde(borrow)] &'a BStr),
    /// Leaves a path in place, but stops vouching for it.
    Abandon(&'a BStr),
    /// Followed by `size` bytes of `Data`. Writing a path again replaces the earlier attempt.
    Write {
        path: &'a BStr,
        kind: Kind,
        permissions: u16,
        size: u64,
    },
    Data(&'a BStr),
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
    pub fn compressed(changes: &[u8]) -> Self {
        Self::Zstd {
            length: changes.len(),
            bytes: compress_slice_to_vec(changes, CompressionLevel::Level(1)).into(),
        }
    }

    pub fn unpack(self) -> io::Result<Vec<u8>> {
        match self {
            Self::Raw(changes) => Ok(changes.into()),
            Self::Zstd { length, bytes } => {
                let mut changes = Vec::with_capacity(length.min(LARGEST_FRAME));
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

pub fn append(message: &impl Serialize, mut bytes: Vec<u8>) -> Vec<u8> {
    postcard::to_io(message, &mut bytes).expect("our types encode, and a vector takes any write");
    bytes
}

pub fn frame(message: &impl Serialize) -> Vec<u8> {
    let mut frame = append(message, vec![0; 4]);
    let length = u32::try_from(frame.len() - 4).unwrap_or(u32::MAX);
    frame[..4].copy_from_slice(&length.to_le_bytes());
    frame
}

pub fn read_frame<T: DeserializeOwned>(stream: &mut impl Read) -> io::Result<T> {
    let mut length = [0; 4];
    stream.read_exact(&mut length)?;
    let length = u32::from_le_bytes(length) as usize;
    if length > LARGEST_FRAME {
        return Err(garbled(format!("a frame of {length} bytes")));
    }
    let mut body = vec![0; length];
    stream.read_exact(&mut body)?;
    postcard::from_bytes(&body).map_err(garbled)
}

pub fn garbled(what: impl std::fmt::Display) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, format!("the stream is garbled: {what}"))
}
