//! What is known of one run.

use std::ffi::OsString;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use crabbox_core::shell::quote;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::junit::Results;

/// Times are in Unix milliseconds.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Record {
    pub run_id: String,
    pub lease_id: String,
    pub slug: String,
    pub provider: String,
    pub class: String,
    pub server_type: String,
    /// Empty for whoever reads the history.
    pub owner: String,
    pub org: String,
    pub repo_root: String,
    /// Left unread until it is needed, so that a kind of runner that this version lacks spoils nothing else.
    pub address: Value,
    pub work_root: String,
    pub command: Vec<String>,
    pub label: String,
    pub detached: bool,
    /// Whether its output may hold values that only the process that started it can mask.
    pub has_secrets: bool,
    pub collection: Collection,
    pub started_at: u64,
    pub leased_at: u64,

    pub command_at: Option<u64>,
    pub workdir: String,
    pub tree_digest: Option<String>,

    pub command_ms: Option<u64>,
    pub log_bytes: u64,
    pub log_truncated: bool,
    pub has_whole_log: bool,
    /// As `history --json` shows them.
    pub samples: Vec<Value>,
    pub results: Option<Results>,
    /// A failure of Crabbox's own. Without an exit code, the command's end is not known.
    pub error: Option<String>,
    pub exit_code: Option<u8>,
    pub ending: Option<String>,
    pub ended_at: Option<u64>,
    pub released_at: Option<u64>,
    /// Whether the process that was recording it has died.
    #[serde(skip)]
    pub is_deserted: bool,
}

/// The files to fetch when the command has ended.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Collection {
    pub reports: Vec<String>,
    pub finds_reports: bool,
    pub fails_with_tests: bool,
    pub downloads: Vec<Download>,
    pub globs: Vec<String>,
    pub required_globs: Vec<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Download {
    pub remote: String,
    pub local: OsString,
}

impl Download {
    /// The two sides of `REMOTE=LOCAL`.
    pub fn sides(text: &str) -> Option<(&str, &str)> {
        let sides = text.split_once('=').map(|(remote, local)| (remote.trim(), local.trim()));
        sides.filter(|(remote, local)| !remote.is_empty() && !local.is_empty())
    }
}

impl Collection {
    pub fn has_reports(&self) -> bool {
        self.finds_reports || !self.reports.is_empty()
    }

    pub fn has_artifacts(&self) -> bool {
        !(self.downloads.is_empty() && self.globs.is_empty() && self.required_globs.is_empty())
    }

    pub fn is_empty(&self) -> bool {
        !self.has_reports() && !self.has_artifacts()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    Running,
    Succeeded,
    Failed,
}

impl State {
    pub const ALL: [Self; 3] = [Self::Running, Self::Succeeded, Self::Failed];

    pub fn name(self) -> &'static str {
        ["running", "succeeded", "failed"][self as usize]
    }
}

impl Record {
    pub fn state(&self) -> State {
        match self.exit_code {
            Some(0) => State::Succeeded,
            None if self.error.is_none() && !self.is_deserted => State::Running,
            _ => State::Failed,
        }
    }

    /// As one would type it.
    pub fn command_line(&self) -> String {
        let is_bare = |word: &str| {
            let consists_of = |is_in: fn(char) -> bool| !word.is_empty() && word.chars().all(is_in);
            self.command.len() == 1
                || consists_of(|c| c.is_alphanumeric() || "_@%+=:,./-".contains(c))
                || consists_of(|c| "&|;<>2".contains(c))
        };
        let show = |word: &String| match is_bare(word) {
            true => word.clone(),
            false => String::from_utf8_lossy(&quote(word)).into(),
        };
        self.command.iter().map(show).collect::<Vec<_>>().join(" ")
    }
}

pub fn now() -> u64 {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_millis() as u64
}

/// RFC 3339, to the millisecond.
pub fn timestamp(millis: u64) -> String {
    const END_OF_YEAR_9999: u64 = 253_402_300_799_999;
    let time = UNIX_EPOCH + Duration::from_millis(millis.min(END_OF_YEAR_9999));
    humantime::format_rfc3339_millis(time).to_string()
}
