//! Running a provider's own program.

use std::fs::File;
use std::io::{self, Read, Seek, Write};
use std::process::{Command, ExitStatus};
use std::sync::mpsc;
use std::thread;
use std::time::{Duration, Instant};

use crabbox_core::{Context, ErrorKind, Result, units};
use crabbox_runner::command::detach;
use rustix::process::{Pid, Signal, kill_process_group};

/// How long a create may take. A machine whose create was cut off is looked for until then.
pub const CREATE_TIMEOUT: Duration = Duration::from_secs(30 * 60);
pub(crate) const CALL_TIMEOUT: Duration = Duration::from_secs(5 * 60);
/// `EX_TEMPFAIL` of sysexits(3).
const TEMPORARY_FAILURE: i32 = 75;
const MOST_OUTPUT: u64 = 16 << 20;
const LOOK: Duration = Duration::from_millis(20);
/// How long after the program's exit its children may still have its streams.
const LINGERING: Duration = Duration::from_millis(500);

pub(crate) struct Call {
    pub command: Command,
    pub input: Vec<u8>,
    pub timeout: Duration,
    /// Whether its stderr is meant for the user, and not just for an error.
    pub speaks: bool,
    /// Whether it is a failure that something which it leaves behind could still add to its output.
    pub must_be_whole: bool,
}

pub(crate) struct Answer {
    pub stdout: Vec<u8>,
    pub stderr: String,
    /// `Err` if it exited with a failure.
    pub status: Result<()>,
}

/// An unlinked file, opened twice. The writer is locked, for as long as any process has it.
fn capture() -> io::Result<(File, File)> {
    let named = tempfile::NamedTempFile::new()?;
    let (reader, writer) = (named.reopen()?, named.into_file());
    writer.lock().map(|()| (reader, writer))
}

fn contents(file: &File) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    file.take(MOST_OUTPUT).read_to_end(&mut bytes).map(|_| bytes)
}

/// Fails with what is wrong, once it has been.
fn await_exit(
    exit: &mpsc::Receiver<io::Result<ExitStatus>>,
    streams: [&File; 2],
    (timeout, must_be_whole): (Duration, bool),
) -> Result<ExitStatus, String> {
    let (start, mut exited) = (Instant::now(), None);
    loop {
        match exited {
            None => exited = exit.recv_timeout(LOOK).ok().and_then(Result::ok).map(|it| (it, Instant::now())),
            Some(_) => thread::sleep(LOOK),
        }
        let is_over = exited.is_some() && (!must_be_whole || streams.iter().all(|it| it.try_lock().is_ok()));
        if streams.iter().any(|stream| stream.metadata().is_ok_and(|it| it.len() > MOST_OUTPUT)) {
            return Err(format!("printed more than {}", units::bytes(MOST_OUTPUT)));
        }
        match exited {
            Some((status, _)) if is_over => return Ok(status),
            Some((_, at)) if at.elapsed() > LINGERING => {
                return Err(
                    "left a process behind that has its output open, so the capture is incomplete".into()
                );
            }
            None if start.elapsed() > timeout => {
                return Err(format!("gave no answer in {}", units::duration(timeout)));
            }
            _ => {}
        }
    }
}

impl Call {
    pub fn of(command: Command) -> Self {
        Self { command, input: Vec::new(), timeout: CALL_TIMEOUT, speaks: false, must_be_whole: false }
    }

    /// The streams are files, so that a daemon that it leaves behind holds up nothing, and no write is lost at its exit.
    ///
    /// It has a session of its own: a create that Ctrl-C cut short could leave what no lookup finds.
    pub fn answer(self) -> Result<Answer> {
        let Self { mut command, input, timeout, speaks, must_be_whole } = self;
        let name = command.get_program().to_string_lossy().into_owned();
        // The command goes with this, and our copies of the writers with it.
        let start = move || {
            let (mut stdin, stdout, stderr) = (tempfile::tempfile()?, capture()?, capture()?);
            stdin.write_all(&input).and_then(|()| stdin.rewind())?;
            command.stdin(stdin).stdout(stdout.1);
            if !speaks {
                command.stderr(stderr.1);
            }
            let child = detach(&mut command).spawn();
            drop(command);
            io::Result::Ok((child?, stdout.0, stderr.0))
        };
        let (mut child, stdout, stderr) = (start().context(ErrorKind::Provider, || format!("run {name}")))
            .map_err(|error| error.hint("install it, or correct the provider's settings"))?;
        let (group, (exited, exit)) = (Pid::from_child(&child), mpsc::channel());
        thread::spawn(move || exited.send(child.wait()));
        let status = await_exit(&exit, [&stdout, &stderr], (timeout, must_be_whole)).map_err(|fault| {
            _ = kill_process_group(group, Signal::KILL);
            ErrorKind::ResultUnknown.error(format!("{name} {fault}"))
        })?;
        let read =
            |file| contents(file).context(ErrorKind::ResultUnknown, || format!("read the answer of {name}"));
        let stderr = String::from_utf8_lossy(&read(&stderr)?).trim().to_owned();
        let kind = match status.code() {
            Some(TEMPORARY_FAILURE) => ErrorKind::NoCapacity,
            Some(_) => ErrorKind::Provider,
            None => ErrorKind::ResultUnknown,
        };
        let failure = kind
            .error(format!("{name} failed ({status}){}{stderr}", if stderr.is_empty() { "" } else { ": " }));
        Ok(Answer {
            stdout: read(&stdout)?,
            stderr,
            status: if status.success() { Ok(()) } else { Err(failure) },
        })
    }

    pub fn output(self) -> Result<Vec<u8>> {
        let Answer { stdout, status, .. } = self.answer()?;
        status.map(|()| stdout)
    }
}
