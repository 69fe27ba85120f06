//! What a run keeps on the runner's disk, in the lease's folder.

use std::cmp::Reverse;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{fs, io};

use crabbox_core::{ErrorKind, Result, id};

const FOLDER: &str = ".crabbox/.runs";
const KEPT_FOR: Duration = Duration::from_secs(7 * 24 * 3600);
const MOST_RESULT_BYTES: u64 = 1 << 30;

pub(crate) struct RunFiles {
    /// A link, because making one is atomic and needs no space. Whoever makes it decides if the run starts.
    pub mark: PathBuf,
    pub socket: PathBuf,
    /// The events of a run that ended with its driver away.
    pub result: PathBuf,
}

impl RunFiles {
    /// In place of a family, marks a run that must not start.
    pub const VOID: &str = "void";

    pub fn of(run_id: &str) -> Result<Self> {
        if !id::is_run_id(run_id) {
            return Err(ErrorKind::Usage.error(format!("{run_id:?} is not a run id")));
        }
        _ = fs::create_dir(FOLDER);
        let mark = Path::new(FOLDER).join(run_id);
        Ok(Self { socket: mark.with_extension("socket"), result: mark.with_extension("result"), mark })
    }

    pub fn mark(&self, family: &str) -> io::Result<()> {
        std::os::unix::fs::symlink(family, &self.mark)
    }

    /// What the environment of the run's processes is marked with.
    pub fn family(&self) -> Option<String> {
        fs::read_link(&self.mark).ok()?.into_os_string().into_string().ok()
    }
}

/// Removes the files of old runs, and the oldest results once they take too much room.
pub(crate) fn prune() {
    let entries = fs::read_dir(FOLDER).into_iter().flatten().flatten();
    let mut files: Vec<_> =
        entries.filter_map(|entry| Some((entry.path(), entry.metadata().ok()?))).collect();
    files.sort_by_key(|(_, metadata)| Reverse(metadata.modified().ok()));
    let mut total = 0;
    for (path, metadata) in files {
        total += metadata.len();
        let is_old = metadata.modified().is_ok_and(|time| time.elapsed().is_ok_and(|age| age > KEPT_FOR));
        if (is_old || total > MOST_RESULT_BYTES)
            && UnixStream::connect(path.with_extension("socket")).is_err()
        {
            _ = fs::remove_file(path);
        }
    }
}
