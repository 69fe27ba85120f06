//! The shell that holds the workspace's lock and does what it is asked.

use std::io::{BufReader, Write};
use std::os::unix::net::UnixStream;

use bstr::ByteSlice;
use crabbox_core::{Context, ErrorKind, Result, shell};
use crabbox_runner::command::{END_RUN_SCRIPT, login};
use crabbox_runner::wire::Reply;

use super::{Replies, new_mark};
use crate::connection::{Connection, pass_until, rest_of_line};

pub(super) struct Control {
    connection: Connection,
    reader: BufReader<UnixStream>,
    mark: String,
}

impl Control {
    /// Waits for the workspace's lock.
    pub fn lock(connection: Connection, name: &[u8], replies: &Replies) -> Result<Self> {
        let output = connection.output.try_clone().context(ErrorKind::Other, || "share the connection")?;
        let mut control = Self { connection, reader: BufReader::new(output), mark: new_mark() };
        let call = shell::call("control", [control.mark.as_bytes(), name]);
        control.tell(
            &[END_RUN_SCRIPT.as_bytes(), include_bytes!("../lock.sh"), include_bytes!("control.sh"), &call]
                .concat(),
        );
        let mut was_queued = false;
        while control.answer()?.1 == "queued" {
            if !std::mem::replace(&mut was_queued, true) {
                replies.send(&Reply::Queued(String::new()));
            }
        }
        if was_queued {
            replies.send(&Reply::Admitted);
        }
        Ok(control)
    }

    /// Sends a script without waiting. A lost link shows in the next answer.
    pub fn tell(&mut self, script: &[u8]) {
        _ = self.connection.input.write_all(&login::line(script));
    }

    fn answer(&mut self) -> Result<(Vec<u8>, String)> {
        let (reader, mut output) = (&mut self.reader, Vec::new());
        let status = pass_until(reader, self.mark.as_bytes(), |bytes| output.extend(bytes))
            .and_then(|()| rest_of_line(reader))
            .map_err(|_| self.connection.lost())?;
        Ok((output, status))
    }

    /// Runs a script, which stops at its first failure, and returns its output.
    pub fn ask(&mut self, script: &[u8]) -> Result<Vec<u8>> {
        self.tell(script);
        match self.answer()? {
            (output, status) if status == "0" => Ok(output),
            (output, _) => Err(failed(&output.trim_ascii().to_str_lossy())),
        }
    }
}

pub(super) fn failed(reason: &str) -> crabbox_core::Error {
    ErrorKind::Sync
        .error(format!("the sync failed on the runner: {reason}"))
        .hint("fix that and run again; --full-resync rebuilds the workspace from nothing")
}
