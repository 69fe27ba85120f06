//! Starting the user's command in a login shell, and ending everything that it started.

mod family;
pub mod login;
pub(crate) mod process;
pub mod terminal;

use std::os::unix::process::CommandExt;
use std::process::Command;
use std::time::Duration;

pub use family::END_RUN_SCRIPT;
pub(crate) use family::{adopt_orphans, end_abandoned_run, end_descendants};

/// The status of a command that Ctrl-C ended.
pub const INTERRUPTED: u8 = 130;
pub const KILLED: u8 = 137;
/// How long a command has to clean up after a signal that the user did not send.
pub const OWN_GRACE: Duration = Duration::from_secs(2);
/// How long output is awaited after the command exits. What it left behind may hold that open for good.
pub const LINGER: Duration = Duration::from_millis(500);

/// Whether our parent had this signal ignored, as `nohup` does.
pub fn is_ignored(signal: i32) -> bool {
    // SAFETY: all zeroes is a valid `sigaction`, and without a new action the call only reads.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(signal, std::ptr::null(), &mut action) == 0 && action.sa_sigaction == libc::SIG_IGN
    }
}

/// Has `command` start in a session of its own, with every signal at its default and none blocked.
///
/// A Ctrl-C at the caller's terminal then reaches it only when we pass it on.
pub fn detach(command: &mut Command) -> &mut Command {
    let reset = || {
        rustix::process::setsid()?;
        for signal in 1..32 {
            // SAFETY: installs no handler. The standard library clears the mask.
            unsafe { libc::signal(signal, libc::SIG_DFL) };
        }
        Ok(())
    };
    // SAFETY: `setsid` and `signal` are async-signal-safe.
    unsafe { command.pre_exec(reset) }
}
