//! Starting the user's command in a login shell, and ending everything that it started.

mod family;
pub mod login;
pub(crate) mod process;
pub mod terminal;

use std::os::unix::process::CommandExt;
use std::process::Command;

pub use family::END_RUN_SCRIPT;
pub(crate) use family::{adopt_orphans, end_abandoned_run, end_descendants};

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
