//! The warden: a background process that releases one lease when it falls due, whatever became of its user.
//!
//! It holds the lock on a file that is named after the lease. A file that nobody has locked is a warden's
//! work left undone, which the next command of any kind hands to a new one.

use std::process::{Command, Stdio};
use std::time::{Duration, Instant, SystemTime};
use std::{env, fs, thread};

use crabbox_core::Result;
use crabbox_runner::command::detach;

use crate::claim::{Claim, RELEASED};
use crate::store::{Leases, Lock};

/// The first argument of `crabbox` as a warden. The second is the lease, and the third names the folder for `ps`.
pub const WARDEN_ARGUMENT: &str = "background-warden";
const FOLDER: &str = "wardens";
/// Short, because the clock of a sleeping laptop stands still for a sleeping process.
const LONGEST_NAP: Duration = Duration::from_secs(5);
const LONGEST_PAUSE: Duration = Duration::from_secs(60);
/// After failing for this long, it leaves the rest to the next command.
const PERSEVERANCE: Duration = Duration::from_secs(2 * 3600);

/// How often it looks again for the effect of a release that it may not repeat.
const MOST_LOOKS: u32 = 2;

impl Leases {
    /// The leases that have a warden, or need one.
    pub(crate) fn watched(&self) -> Vec<String> {
        let entries = fs::read_dir(self.folders.state.join(FOLDER)).into_iter().flatten().flatten();
        entries.filter_map(|entry| entry.file_name().into_string().ok()).collect()
    }

    /// Called under the claim's guard, as is a warden's decision to leave, so neither misses the other.
    pub(crate) fn post_warden(&self, lease_id: &str, claim: &Claim) -> Result<()> {
        let post = self.open(FOLDER, lease_id)?;
        // For one that only its user can take further, the file just has later commands warn.
        if !claim.awaits_user || claim.release_error.is_empty() {
            self.staff(post, WARDEN_ARGUMENT, lease_id);
        }
        Ok(())
    }

    /// Starts a background process that holds the lock on `post`, unless one does.
    pub(crate) fn staff(&self, post: fs::File, argument: &str, lease_id: &str) {
        // Where no process can stay behind, the file waits for a command that can leave one.
        let Some(program) = post.try_lock().ok().and_then(|()| env::current_exe().ok()) else { return };
        let mut command = Command::new(program);
        command.args([argument, lease_id]).arg(&self.folders.state).current_dir("/");
        if let Ok(mut child) = detach(command.stdin(post).stdout(Stdio::null()).stderr(Stdio::null())).spawn()
        {
            thread::spawn(move || child.wait());
        }
    }

    /// Replaces the wardens that have died, and returns the leases whose release has been failing.
    pub fn rouse_wardens(&self) -> Vec<Claim> {
        let rouse = |lease_id: String| {
            let _guard = self.lock(&lease_id, Lock::Guard).ok()?;
            let claim = self.get(&lease_id).ok().flatten().unwrap_or_default();
            self.post_warden(&lease_id, &claim).ok()?;
            Some(claim).filter(|claim| !claim.release_error.is_empty())
        };
        self.watched().into_iter().filter_map(rouse).collect()
    }

    /// The warden's own work.
    pub fn watch_over(&self, lease_id: &str) -> Result<()> {
        crabbox_link::close_inherited_files();
        let (mut pause, mut failing_since, mut looks) = (Duration::from_millis(200), None, 0);
        loop {
            let guard = self.lock(lease_id, Lock::Guard)?;
            let claim = self.get(lease_id)?;
            let Some((due, claim)) = claim.and_then(|claim| Some((claim.due_at()?, claim))) else {
                _ = fs::remove_file(self.folders.state.join(FOLDER).join(lease_id));
                return Ok(());
            };
            if looks > MOST_LOOKS {
                return Ok(());
            }
            drop(guard);
            if let Ok(left) = due.duration_since(SystemTime::now()) {
                thread::sleep(left.min(LONGEST_NAP));
            } else if !self.is_free(lease_id, Lock::Users)?
                && (claim.state() != RELEASED || claim.release_error.is_empty())
            {
                self.lock(lease_id, Lock::Users)?;
            } else {
                // Whoever marked it is still at work, or has only just failed.
                if claim.state() == RELEASED || failing_since.is_some() {
                    thread::sleep(pause);
                    let pace =
                        self.provider(&claim, None).ok().flatten().and_then(|provider| provider.pace());
                    pause =
                        (pause * 2).min(LONGEST_PAUSE).max(pace.map_or(Duration::ZERO, |pace| pace.interval));
                }
                if let Err(error) = self.release_if_due(lease_id) {
                    looks +=
                        u32::from(self.note_failure(lease_id, &error).is_some_and(|claim| claim.awaits_user));
                    if failing_since.get_or_insert_with(Instant::now).elapsed() > PERSEVERANCE {
                        return Ok(());
                    }
                }
            }
        }
    }
}
