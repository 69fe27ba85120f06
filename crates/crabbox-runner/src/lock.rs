//! The workspace's lock. Its file names the holder, so that a checkout can end its own abandoned run.

use std::fs::{File, TryLockError};
use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;

use rustix::process::{Pid, Signal, kill_process};

/// Asks a holder to give up. Any other process ignores it, so a stale process id does no harm.
pub(crate) const EVICTION: Signal = Signal::URG;
const NOTE_LENGTH: usize = 128;

/// Released when the last process that has the file closes it.
pub(crate) struct Lock(pub File);

impl Lock {
    pub fn open(state: &Path) -> io::Result<Self> {
        std::fs::create_dir_all(state)?;
        File::options().create(true).truncate(false).read(true).write(true).open(state.join("lock")).map(Self)
    }

    /// Takes the lock, or else returns the holder's run id.
    /// The run `older` is asked to leave, if it is the holder and has the same owner.
    pub fn take(&self, owner: &str, run_id: &str, older: Option<&str>) -> io::Result<Result<(), String>> {
        match self.0.try_lock() {
            Ok(()) => {
                self.sign(owner, run_id);
                return Ok(Ok(()));
            }
            Err(TryLockError::Error(cause)) => return Err(cause),
            Err(TryLockError::WouldBlock) => {}
        }
        let mut note = [b' '; NOTE_LENGTH];
        self.0.read_at(&mut note, 0)?;
        let note = String::from_utf8_lossy(&note);
        let [theirs, pid, holder] = note.split_whitespace().collect::<Vec<_>>()[..] else {
            return Ok(Err(String::new()));
        };
        let is_abandoned = theirs == owner && older == Some(holder);
        if let Some(pid) = pid.parse().ok().and_then(Pid::from_raw).filter(|_| is_abandoned) {
            _ = kill_process(pid, EVICTION);
        }
        Ok(Err(holder.into()))
    }

    /// Names this process as the holder.
    pub fn sign(&self, owner: &str, run_id: &str) {
        let note = format!("{owner} {} {run_id}", std::process::id());
        _ = self.0.write_all_at(format!("{note:NOTE_LENGTH$}").as_bytes(), 0);
    }

    pub fn release(self) {
        _ = self.0.write_all_at(&[b' '; NOTE_LENGTH], 0);
        _ = self.0.unlock();
    }
}
