//! Running a provider's own program.

use std::fs::File;
use std::io::{self, Read, Seek, Write};
use std::process::Command;
use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use crabbox_core::{Context, ErrorKind, Result, units};
use crabbox_runner::command::detach;
use rustix::process::{Pid, Signal, kill_process_group};

/// How long a create may take. A machine whose create was cut off is looked for until then.
pub const CREATE_TIMEOUT: Duration = Duration::from_secs(30 * 60);
pub(crate) const CALL_TIMEOUT: Duration = Duration::from_secs(5 * 60);
/// `EX_TEMPFAIL` of sysexits(3).
const TEMPORARY_FAILURE: i32 = 75;
const MOST_OUTPUT: u64 = 16 << 20;

pub(crate) struct Call {
    pub command: Command,
    pub input: Vec<u8>,
    pub timeout: Duration,
    /// Whether its stderr is meant for the user, and not just for an error.
    pub speaks: bool,
}

pub(crate) struct Answer {
    pub stdout: Vec<u8>,
    /// `Err` if it exited with a failure.
    pub status: Result<()>,
}

fn contents(mut file: &File) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    file.rewind().and_then(|()| file.take(MOST_OUTPUT).read_to_end(&mut bytes)).map(|_| bytes)
}

impl Call {
    /// The streams are unlinked files, so that a daemon that it leaves behind holds up nothing.
    ///
    /// It has a session of its own: a create that Ctrl-C cut short could leave what no lookup finds.
    pub fn answer(mut self) -> Result<Answer> {
        let name = self.command.get_program().to_string_lossy().into_owned();
        let mut start = || {
            let (mut stdin, stdout, stderr) =
                (tempfile::tempfile()?, tempfile::tempfile()?, tempfile::tempfile()?);
            stdin.write_all(&self.input).and_then(|()| stdin.rewind())?;
            self.command.stdin(stdin).stdout(stdout.try_clone()?);
            if !self.speaks {
                self.command.stderr(stderr.try_clone()?);
            }
            io::Result::Ok((detach(&mut self.command).spawn()?, stdout, stderr))
        };
        let (mut child, stdout, stderr) = (start().context(ErrorKind::Provider, || format!("run {name}")))
            .map_err(|error| error.hint("install it, or correct the provider's settings"))?;
        let (group, (exited, exit)) = (Pid::from_child(&child), mpsc::channel());
        thread::spawn(move || exited.send(child.wait()));
        let Ok(Ok(status)) = exit.recv_timeout(self.timeout) else {
            _ = kill_process_group(group, Signal::KILL);
            return Err(ErrorKind::ResultUnknown
                .error(format!("{name} gave no answer in {}", units::duration(self.timeout))));
        };
        let read =
            |file| contents(file).context(ErrorKind::ResultUnknown, || format!("read the answer of {name}"));
        let words = String::from_utf8_lossy(&read(&stderr)?).trim().to_owned();
        let kind = match status.code() {
            Some(TEMPORARY_FAILURE) => ErrorKind::NoCapacity,
            Some(_) => ErrorKind::Provider,
            None => ErrorKind::ResultUnknown,
        };
        let failure = kind
            .error(format!("{name} failed ({status}){}{words}", if words.is_empty() { "" } else { ": " }));
        Ok(Answer { stdout: read(&stdout)?, status: if status.success() { Ok(()) } else { Err(failure) } })
    }

    pub fn output(self) -> Result<Vec<u8>> {
        let Answer { stdout, status } = self.answer()?;
        status.map(|()| stdout)
    }
}
