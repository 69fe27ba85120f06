//! What a client and the link say to each other. Both are the same program.

use std::ffi::OsString;
use std::time::Duration;

use bstr::BString;
use crabbox_core::Error;
use crabbox_runner::wire::Start;
use crabbox_sync::{Limits, Options, Pulled, Rules, Sent};
use serde::{Deserialize, Serialize};

/// The shell variable that holds the workspace's path when a command's script begins.
pub const ROOT_VARIABLE: &str = "crabbox_root";

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Job {
    pub run_id: String,
    pub queue_timeout: Duration,
    pub sync_timeout: Duration,
    pub task: Task,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Task {
    Run {
        sync: Option<Box<Sync>>,
        /// A script's path in the workspace, and its content.
        upload: Option<(BString, BString)>,
        start: Option<Start>,
    },
    /// Brings back what the run has changed.
    Pull {
        rules: Rules,
        /// Where the files go that it replaces and that Git has no copy of.
        backups: OsString,
    },
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Sync {
    pub rules: Rules,
    pub options: Options,
    pub limits: Limits,
    /// Empty the workspace first.
    pub discard: bool,
    /// Use what this side knows from the last sync.
    pub remember: bool,
}

/// What is going on, for whoever draws it.
#[derive(Debug, Serialize, Deserialize)]
pub enum Notice {
    Step(String),
    Warning(String),
    /// With the reason.
    Plain(String),
    /// With the id of the run that has the workspace, if that is known.
    Queued(String),
    Sending {
        files: u64,
        bytes: u64,
    },
    Pulled(BString, Pulled),
    /// The connection broke, for this reason, and is being made again.
    Reconnecting(String),
    Reconnected,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Synced {
    pub workdir: BString,
    /// `None` without a sync.
    pub sent: Option<Sent>,
    /// Of the synced files' paths, permissions and content.
    pub digest: Option<String>,
    pub(crate) boot: u64,
    pub(crate) has_helper: bool,
}

/// From the link to its client.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Report {
    Notice(Notice),
    /// Sent just before the command is asked for. A client that has not had this knows that it never started.
    Synced(Synced),
    /// If a command was asked for, the runner's stream comes with this.
    Done,
    Failed(Error),
}
