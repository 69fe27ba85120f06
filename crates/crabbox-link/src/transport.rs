//! Ways to have a runner's `sh` run a script, with its streams connected to ours.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::process::Command;

use crabbox_core::{Error, ErrorKind, shell};
use crabbox_runner::command::detach;

use crate::ssh::Ssh;

#[derive(Clone, Debug)]
pub enum Transport {
    /// This machine, with only these variables set.
    Local(Vec<(OsString, OsString)>),
    Ssh(Ssh),
}

impl Transport {
    pub(crate) fn command(&self, script: &[u8], terminal: bool) -> Command {
        let mut command = match self {
            Self::Local(environment) => {
                let mut command = Command::new("/bin/sh");
                command.arg("-c").arg(OsStr::from_bytes(script));
                command.env_clear().envs(environment.iter().cloned());
                command
            }
            Self::Ssh(ssh) => ssh.command(&shell::for_any_login_shell(script), terminal),
        };
        detach(&mut command);
        command
    }

    /// Whether bytes cost enough to be worth compressing.
    pub(crate) fn is_remote(&self) -> bool {
        !matches!(self, Self::Local(_))
    }

    /// Names the runner in messages.
    pub fn name(&self) -> &str {
        match self {
            Self::Local(_) => "this machine",
            Self::Ssh(ssh) => &ssh.destination,
        }
    }

    /// The error for a connection that ended, with these words, before the runner said anything.
    pub(crate) fn unreachable(&self, reason: &str) -> Error {
        let error = ErrorKind::Unreachable.error(format!("cannot reach {}: {reason}", self.name()));
        match self {
            Self::Local(_) => error,
            Self::Ssh(ssh) => error.hint(ssh.hint(reason)),
        }
    }
}
