//! Checkpoints' records, each in a folder of its own with whatever else is kept here for it.

mod capture;
mod image;

use std::fs::{self, DirBuilder, File};
use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use crabbox_core::{Context, ErrorKind, Result, id, units};
use crabbox_providers::Native;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

pub use self::capture::Capturing;
pub use self::image::Verdict;
use crate::claim::{Claim, Route, is_default};
use crate::store::{Leases, Lock, write_file};

const RECORD: &str = "checkpoint.json";

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Checkpoint {
    pub id: String,
    #[serde(skip_serializing_if = "is_default")]
    pub name: String,
    pub kind: String,
    pub created_at: String,
    pub last_used_at: String,
    pub crabbox_version: String,
    pub provider: String,
    pub lease_id: String,
    pub slug: String,
    #[serde(rename = "targetOS")]
    pub target_os: String,
    #[serde(skip_serializing_if = "is_default")]
    pub server_type: String,
    pub workdir: String,
    #[serde(skip_serializing_if = "is_default")]
    pub archive_path: String,
    #[serde(skip_serializing_if = "is_default")]
    pub archive_bytes: u64,
    pub native: Native,
    pub repo: Repo,
    /// While its image is being made. It stays for one that failed, and for one that retires its source.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub capture: Option<Capture>,
    #[serde(flatten)]
    route: Route,
    #[serde(flatten)]
    others: Map<String, Value>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Repo {
    pub root: String,
    pub name: String,
    pub remote_url: String,
    pub head: String,
    pub base_ref: String,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Capture {
    /// `retire` or `keep`.
    pub source_disposition: String,
    pub phase: Phase,
    source_id: String,
    source_name: String,
    #[serde(skip_serializing_if = "is_default")]
    pub error: String,
    /// Until when, in Unix seconds, a step that gave no answer may still have an effect.
    settled_by: u64,
    #[serde(flatten)]
    others: Map<String, Value>,
}

/// Each is on disk before its effect is asked for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Phase {
    #[default]
    Prepared,
    Stopping,
    Submitting,
    Pending,
    Ready,
    Retiring,
    Retired,
    #[serde(alias = "abandoned")]
    Failed,
}

/// Keeps others from deleting a checkpoint, or from doing anything with it.
pub struct Reservation {
    _lock: File,
}

impl Checkpoint {
    pub const ARCHIVE: &str = "workspace-archive";
    pub const RECIPE: &str = "recipe";

    /// With no kind yet.
    pub fn of(claim: &Claim, id: Option<&str>, repo: Repo) -> Self {
        let now = units::timestamp(SystemTime::now());
        Self {
            id: id.map_or_else(|| id::checkpoint_id(fastrand::u64(..)), String::from),
            created_at: now.clone(),
            last_used_at: now,
            crabbox_version: env!("CARGO_PKG_VERSION").into(),
            provider: claim.provider.clone(),
            lease_id: claim.lease_id.clone(),
            slug: claim.slug.clone(),
            target_os: claim.labels.get("target").into(),
            server_type: claim.labels.get("server_type").into(),
            repo,
            ..Self::default()
        }
    }

    pub fn is_native(&self) -> bool {
        ![Self::ARCHIVE, Self::RECIPE].contains(&self.kind.as_str())
    }

    pub fn phase(&self) -> Option<Phase> {
        self.capture.as_ref().map(|capture| capture.phase)
    }

    pub fn retires(&self) -> bool {
        self.capture.as_ref().is_some_and(|capture| capture.source_disposition == "retire")
    }
}

impl Leases {
    fn checkpoints_folder(&self) -> PathBuf {
        self.folders.state.join("checkpoints")
    }

    pub fn checkpoint_folder(&self, id: &str) -> PathBuf {
        self.checkpoints_folder().join(id)
    }

    /// Only the last part of the recorded path counts, so that a record cannot lead elsewhere.
    pub fn archive_of(&self, checkpoint: &Checkpoint) -> PathBuf {
        self.checkpoint_folder(&checkpoint.id)
            .join(Path::new(&checkpoint.archive_path).file_name().unwrap_or_default())
    }

    pub fn checkpoint(&self, id: &str) -> Result<Option<Checkpoint>> {
        if !id::is_checkpoint_id(id) {
            let error = ErrorKind::Usage.error(format!("{id:?} is no checkpoint id"));
            return Err(error.hint("one starts with chk_, and `crabbox checkpoint list` shows them"));
        }
        let file = self.checkpoint_folder(id).join(RECORD);
        let read = || {
            let mut checkpoint: Checkpoint = serde_json::from_slice(&fs::read(&file)?)?;
            if checkpoint.last_used_at.is_empty() {
                checkpoint.last_used_at.clone_from(&checkpoint.created_at);
            }
            if checkpoint.id == id {
                Ok(checkpoint)
            } else {
                Err(io::Error::other("it names another checkpoint"))
            }
        };
        (crabbox_runner::folder::unless_missing(read())
            .context(ErrorKind::Usage, || format!("read {}", file.display())))
        .map_err(|error| error.hint("repair that file, or remove its folder and delete its image yourself"))
    }

    /// Newest first, after those that cannot be read.
    pub fn checkpoints(&self) -> Vec<Result<Checkpoint>> {
        let ids = self.checkpoint_folders().filter(|name| id::is_checkpoint_id(name));
        let mut all = Vec::from_iter(ids.filter_map(|id| self.checkpoint(&id).transpose()));
        all.sort_by_cached_key(|it| {
            it.as_ref().ok().map(|it| std::cmp::Reverse((it.created_at.clone(), it.id.clone())))
        });
        all
    }

    fn checkpoint_folders(&self) -> impl Iterator<Item = String> {
        let entries = fs::read_dir(self.checkpoints_folder()).into_iter().flatten().flatten();
        entries.filter_map(|entry| entry.file_name().into_string().ok())
    }

    /// Several can use a checkpoint at once, and only one can change it.
    pub fn reserve(&self, id: &str, is_only_used: bool) -> Result<Reservation> {
        self.checkpoint(id)?;
        let lock = self.lock_file(id, Lock::Guard)?;
        let busy = ErrorKind::Usage
            .error(format!("checkpoint {id} is busy"))
            .hint("wait for the command that is using it");
        if is_only_used { lock.try_lock_shared() } else { lock.try_lock() }.map_err(|_| busy)?;
        Ok(Reservation { _lock: lock })
    }

    /// Removes the folders whose command died before it wrote a record.
    pub fn sweep_checkpoints(&self) {
        let is_bare =
            |id: &String| id::is_checkpoint_id(id) && !self.checkpoint_folder(id).join(RECORD).exists();
        for other in self.checkpoint_folders().filter(is_bare) {
            if self.reserve(&other, false).is_ok_and(|_held| is_bare(&other)) {
                _ = fs::remove_dir_all(self.checkpoint_folder(&other));
            }
        }
    }

    /// Makes the folder for a new checkpoint's files.
    pub fn begin_checkpoint(&self, id: &str) -> Result<Reservation> {
        self.sweep_checkpoints();
        let reservation = self.reserve(id, false)?;
        let made = DirBuilder::new().recursive(true).mode(0o700).create(self.checkpoint_folder(id));
        made.map(|()| reservation).map_err(|cause| self.failed(cause))
    }

    pub fn save_checkpoint(&self, checkpoint: &Checkpoint) -> Result<()> {
        let text = serde_json::to_string_pretty(checkpoint).expect("a record is JSON") + "\n";
        let file = self.checkpoint_folder(&checkpoint.id).join(RECORD);
        let written = write_file(&file, text.as_bytes(), true)
            .and_then(|()| File::open(self.checkpoints_folder())?.sync_all());
        written.context(ErrorKind::Other, || format!("write {}", file.display()))
    }

    pub fn note_use(&self, checkpoint: &mut Checkpoint) -> Result<()> {
        checkpoint.last_used_at = units::timestamp(SystemTime::now());
        self.save_checkpoint(checkpoint)
    }

    /// The record goes first, so that no half of a checkpoint is ever listed.
    pub fn drop_checkpoint(&self, id: &str) -> Result<()> {
        let folder = self.checkpoint_folder(id);
        _ = fs::remove_file(folder.join(RECORD));
        fs::remove_dir_all(&folder).context(ErrorKind::Other, || format!("remove {}", folder.display()))
    }
}
