//! Runs, which outlive the connection that started them.
//!
//! Each has a process of its own, the supervisor. A helper lends it the stream to the laptop, so output
//! takes no detour, and passes on what the laptop says. A later helper finds it by its socket.

mod files;
mod followers;
mod gauge;
mod memory;
mod spool;
mod supervisor;

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, SystemTime};

use crabbox_core::{ErrorKind, Result};
use serde::{Deserialize, Serialize};

pub(crate) use self::files::{RunFiles, prune};
pub use self::spool::FRAME_COST;
use self::spool::Spool;
pub(crate) use self::supervisor::supervise;
use crate::command::{detach, end_abandoned_run, login};
use crate::frame;
use crate::lock::Lock;
use crate::wire::{Follow, Reply, Role, Start, Streams};

/// The helper's argument that makes it a supervisor.
pub(crate) const SUPERVISE: &str = "supervise";
/// Login files can read anything, so a shell that has waited for longer than this is not used.
const SHELF_LIFE: Duration = Duration::from_secs(60);

/// Comes with the workspace's lock and the stream to the laptop.
#[derive(Serialize, Deserialize)]
pub(crate) struct Order {
    pub run_id: String,
    pub owner: String,
    /// Names the command's processes while it runs, in case its supervisor is killed.
    pub running: PathBuf,
    pub start: Start,
}

/// A supervisor whose login shell is starting up, or waiting for a command.
pub(crate) struct Spare {
    process: Child,
    socket: UnixStream,
    made_for: (Streams, u64),
    made_at: SystemTime,
}

impl Spare {
    pub fn spawn(streams: Streams) -> io::Result<Self> {
        let (socket, theirs) = UnixStream::pair()?;
        let (program, made_for) = (std::env::current_exe()?, (streams, login::files_stamp()));
        // This name still leads to the program after its file has been removed.
        let mut command =
            Command::new(if cfg!(target_os = "linux") { "/proc/self/exe".as_ref() } else { &*program });
        command.arg0(&program).arg(SUPERVISE);
        command.stdin(OwnedFd::from(theirs)).stdout(Stdio::null()).stderr(Stdio::null());
        frame::write(&socket, &streams)?;
        Ok(Self { process: detach(&mut command).spawn()?, socket, made_for, made_at: SystemTime::now() })
    }

    /// The spare if its shell is what a new one would be, and else a new one.
    pub fn renew(spare: Option<Self>, streams: Streams) -> io::Result<Self> {
        let Some(mut spare) = spare else { return Self::spawn(streams) };
        let is_recent = spare.made_at.elapsed().is_ok_and(|age| age < SHELF_LIFE);
        if is_recent
            && spare.made_for == (streams, login::files_stamp())
            && spare.process.try_wait()?.is_none()
        {
            return Ok(spare);
        }
        spare.dismiss();
        Self::spawn(streams)
    }

    pub fn dismiss(self) {
        reap(self.process);
    }

    /// Returns the socket for the run's feedback, on which the supervisor says when `output` is ours again.
    pub fn start(self, order: &Order, lock: Lock, output: BorrowedFd) -> io::Result<UnixStream> {
        frame::write_with(&self.socket, order, &[lock.0.as_fd(), output])?;
        reap(self.process);
        Ok(self.socket)
    }
}

fn reap(mut process: Child) {
    std::thread::spawn(move || process.wait());
}

/// Has a run's events written to `output`. Returns the supervisor's socket, if it is that which writes.
pub(crate) fn follow(follow: &Follow, output: &File) -> Result<Option<UnixStream>> {
    let files = RunFiles::of(&follow.run_id)?;
    let join = || {
        let socket = UnixStream::connect(&files.socket)?;
        frame::write_with(&socket, follow, &[output.as_fd()])?;
        // A supervisor that is just leaving has saved the result.
        frame::read::<()>(&socket).map(|()| socket)
    };
    if let Ok(socket) = join() {
        return Ok(Some(socket));
    }
    // Once this mark is there, a start that is still on its way is refused.
    if follow.role != Role::Viewer {
        _ = files.mark(RunFiles::VOID);
    }
    let family = files.family();
    if family.as_deref().is_none_or(|family| family == RunFiles::VOID) {
        _ = frame::write(output, &Reply::NeverStarted { boot: crate::stamp::boot() });
        return Ok(None);
    }
    if let Ok(socket) = join() {
        return Ok(Some(socket));
    }
    let Ok(spool) = Spool::load(&files.result) else {
        family.inspect(|family| end_abandoned_run(family));
        let cause = "runner gone: the runner was restarted, or the run's supervisor was killed";
        return Err(ErrorKind::RunnerGone.error(cause));
    };
    _ = spool.feed(follow, output, &false.into());
    Ok(None)
}
