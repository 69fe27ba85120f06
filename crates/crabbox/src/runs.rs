//! The local record of each run: lines of JSON, of which each adds fields to the first.

use std::fs::{self, DirBuilder, File};
use std::io::Write;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use crabbox_core::{Context, ErrorKind, Result, id};
use crabbox_link::Address;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

const KEPT_FOR: Duration = Duration::from_secs(30 * 24 * 3600);

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Record {
    pub run_id: String,
    pub lease_id: String,
    pub slug: String,
    pub provider: String,
    pub repo_root: String,
    pub address: Address,
    pub work_root: String,
    pub command: Vec<String>,
    pub detached: bool,
    pub started_at: String,
    /// Set once the runner has told how it ended.
    #[serde(skip_serializing)]
    pub exit_code: Option<u8>,
}

pub struct Runs(PathBuf);

pub fn now() -> String {
    humantime::format_rfc3339_millis(SystemTime::now()).to_string()
}

impl Runs {
    pub fn of(state: &Path) -> Self {
        Self(state.join("runs"))
    }

    fn file(&self, run_id: &str) -> PathBuf {
        self.0.join(format!("{run_id}.jsonl"))
    }

    pub fn add(&self, run_id: &str, fields: &impl Serialize) -> Result<()> {
        let append = || {
            DirBuilder::new().recursive(true).mode(0o700).create(&self.0)?;
            let line = serde_json::to_string(fields)? + "\n";
            File::options().create(true).append(true).open(self.file(run_id))?.write_all(line.as_bytes())
        };
        (append().context(ErrorKind::Other, || format!("record the run in {}", self.0.display())))
            .map_err(|error| error.hint("set XDG_STATE_HOME to a folder that you can write"))
    }

    /// The folder for the files that a run's pull replaces.
    pub fn backups(&self, run_id: &str) -> PathBuf {
        self.0.join(format!("{run_id}.replaced"))
    }

    /// For a run that never started.
    pub fn forget(&self, run_id: &str) {
        _ = fs::remove_file(self.file(run_id));
    }

    pub fn find(&self, run_id: &str) -> Result<Record> {
        let unknown = || {
            let error = ErrorKind::NotFound.error(format!("this machine has no record of a run {run_id:?}"));
            error.hint("give the id that `crabbox run` printed, such as run_0123456789ab")
        };
        let text = id::is_run_id(run_id).then(|| fs::read_to_string(self.file(run_id)).ok()).flatten();
        let text = text.ok_or_else(unknown)?;
        // A line that a crash cut short adds nothing.
        let lines = text.lines().filter_map(|line| serde_json::from_str::<Map<_, _>>(line).ok());
        serde_json::from_value(Value::Object(lines.flatten().collect()))
            .context(ErrorKind::Other, || format!("read {}", self.file(run_id).display()))
    }

    /// Removes old records, once in some hundred calls, so that no usual run pays for it.
    pub fn prune_sometimes(&self) {
        let entries = (fastrand::u8(..) == 0).then(|| fs::read_dir(&self.0).ok()).flatten();
        for entry in entries.into_iter().flatten().flatten() {
            let age = entry.metadata().and_then(|it| it.modified()).ok().and_then(|time| time.elapsed().ok());
            if age.is_some_and(|age| age > KEPT_FOR) {
                _ = fs::remove_file(entry.path()).or_else(|_| fs::remove_dir_all(entry.path()));
            }
        }
    }
}
