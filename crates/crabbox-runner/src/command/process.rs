//! The process that becomes the user's command, and its streams.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use rustix::buffer::spare_capacity;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::process::{self, Pid, WaitOptions};

use super::{LINGER, detach, login, terminal};
use crate::wire::{Signal, Stream, Streams};

/// How much more than a pipe can hold is read once the command has exited.
const LINGER_BYTES: usize = 16 << 20;
const PIECE: usize = 1 << 20;

/// A login shell that is starting up, or waiting for its script.
pub(crate) struct Process {
    pub leader: Pid,
    channel: UnixStream,
    pub stdin: File,
    pub stdout: File,
    pub stderr: Option<File>,
}

impl Process {
    pub fn spawn(family: &str, streams: Streams, read_login_files: bool) -> io::Result<Self> {
        let mut command = Command::new("sh");
        command.arg("-c").arg(OsStr::from_bytes(&login::launcher(read_login_files)));
        detach(command.env("CRABBOX_FAMILY", family));
        let (stdin, stdout, stderr) = match streams {
            Streams::Terminal(size) => {
                let terminal = terminal::attach(&mut command, size)?;
                (terminal.try_clone()?, terminal, None)
            }
            Streams::Pipes => {
                let (stdin, stdout, stderr) = (io::pipe()?, io::pipe()?, io::pipe()?);
                command.stdin(stdin.0).stdout(stdout.1).stderr(stderr.1);
                let file = |end: OwnedFd| File::from(end);
                (file(stdin.1.into()), file(stdout.0.into()), Some(file(stderr.0.into())))
            }
        };
        let (channel, theirs) = UnixStream::pair()?;
        let theirs = rustix::io::fcntl_dupfd_cloexec(theirs, 5)?;
        let pass_channel = move || {
            // SAFETY: in the child, whatever had these numbers was going to be closed by the exec.
            let failed = [3, 4].iter().any(|&number| unsafe { libc::dup2(theirs.as_raw_fd(), number) } < 0);
            if failed { Err(io::Error::last_os_error()) } else { Ok(()) }
        };
        // SAFETY: `dup2` is async-signal-safe.
        let child = unsafe { command.pre_exec(pass_channel) }.spawn()?;
        Ok(Self { leader: Pid::from_child(&child), channel, stdin, stdout, stderr })
    }

    /// Whether `is_ready` would answer at once.
    pub fn is_waiting(&self) -> bool {
        poll(&mut [PollFd::new(&self.channel, PollFlags::IN)], Some(&Timespec::default())) == Ok(1)
    }

    /// Whether the shell got through the login files. They may exit, hang or become another shell.
    pub fn is_ready(&mut self) -> bool {
        let mut said = [0; login::READY.len()];
        self.channel
            .set_read_timeout(Some(login::PATIENCE))
            .and_then(|()| self.channel.read_exact(&mut said))
            .is_ok()
    }

    pub fn start(&mut self, script: &[u8]) -> io::Result<()> {
        self.channel.write_all(&login::line(script))
    }
}

pub(crate) fn signal_group(leader: Pid, signal: Signal) {
    let signal = match signal {
        Signal::Hangup => process::Signal::HUP,
        Signal::Interrupt => process::Signal::INT,
        Signal::Quit => process::Signal::QUIT,
        Signal::Terminate => process::Signal::TERM,
        Signal::Kill => process::Signal::KILL,
    };
    _ = process::kill_process_group(leader, signal);
}

/// Reaps children until `leader` exits, and returns its status as a shell would.
pub(crate) fn wait(leader: Pid) -> io::Result<u8> {
    loop {
        match process::wait(WaitOptions::empty()) {
            Ok(Some((pid, status))) if pid == leader => {
                let by_signal = status.terminating_signal().map(|signal| 128 + signal);
                return Ok(status.exit_status().or(by_signal).unwrap_or(255) as u8);
            }
            Ok(_) | Err(Errno::INTR) => {}
            Err(error) => return Err(error.into()),
        }
    }
}

/// Hands on everything that the command writes to one stream, as frames.
pub(crate) fn pump(file: File, stream: Stream, exited: &AtomicBool, deliver: impl Fn(Vec<u8>)) {
    let (mut waited, mut late_bytes, mut is_wide) = (Duration::ZERO, 0, false);
    while waited < LINGER && late_bytes < LINGER_BYTES {
        let (late, start) = (exited.load(Ordering::Acquire), Instant::now());
        let tick = Timespec { tv_sec: 0, tv_nsec: 100_000_000 };
        let readable = poll(&mut [PollFd::new(&file, PollFlags::IN)], Some(&tick));
        if late {
            waited += start.elapsed();
        }
        if readable.is_ok_and(|count| count > 0) {
            // Knowing the length first, the bytes can be read straight into their frame.
            let expected =
                rustix::io::ioctl_fionread(&file).map_or(1, |length| (length as usize).clamp(1, PIECE));
            let header = stream.header(expected);
            let mut frame = Vec::with_capacity(header.len() + expected);
            frame.extend(&header);
            // A terminal reports its end as an error.
            let Ok(length @ 1..) = rustix::io::read(&file, spare_capacity(&mut frame)) else { return };
            crate::widen_pipe(&file, length, &mut is_wide);
            late_bytes += if late { length } else { 0 };
            deliver(if length == expected { frame } else { stream.frame(&frame[header.len()..]) });
        }
    }
}
