//! Ways to have a runner's `sh` run a script, with its streams connected to ours.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fs::DirBuilder;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use crabbox_core::{Error, ErrorKind, Result, shell};
use crabbox_runner::command::detach;
use crabbox_runner::wire::GREETING;
use serde::{Deserialize, Serialize};

use crate::connection::Connection;
use crate::ssh::{Ssh, SshTarget};

/// What a fresh login has, so that only allowlisted variables reach a command on this machine too.
pub(crate) const INHERITED: [&str; 8] =
    ["HOME", "LANG", "LOGNAME", "PATH", "SHELL", "TMPDIR", "USER", "XDG_CACHE_HOME"];
/// How ssh tells of a connection that broke, such as a shared one after a sleep. Nothing refused us.
const CUT: [&str; 7] = [
    "connection closed",
    "connection reset",
    "broken pipe",
    "closed by remote host",
    "not responding",
    "master hello exchange failed",
    "read from master failed",
];
const PROBE_TIMEOUT: Duration = Duration::from_secs(30);
/// A socket's path holds about 100 bytes, of which ssh and our file name take 30.
const LONGEST_SOCKET_FOLDER: usize = 70;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Transport {
    Local,
    Ssh(Box<Ssh>),
    Container(Container),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Container {
    /// A CLI that takes Docker's `exec`.
    pub runtime: String,
    /// Those that choose its engine.
    pub variables: BTreeMap<String, String>,
    pub user: Option<String>,
    pub id: String,
}

impl Container {
    pub const ENGINE_VARIABLES: [&str; 5] =
        ["DOCKER_HOST", "DOCKER_CONTEXT", "CONTAINER_HOST", "CONTAINER_CONNECTION", "CONTAINERS_CONF"];

    /// The CLI, aimed at this container's engine whatever our own environment says.
    pub fn engine(&self) -> Command {
        let mut command = Command::new(&self.runtime);
        Self::ENGINE_VARIABLES.iter().for_each(|name| _ = command.env_remove(name));
        command.envs(&self.variables);
        command
    }

    fn exec(&self, terminal: bool) -> Vec<String> {
        let user = self.user.iter().map(|user| format!("--user={user}"));
        let start = ["exec", if terminal { "-it" } else { "-i" }].map(String::from);
        // Or else Ctrl-P, Ctrl-Q in the stream would end it.
        start
            .into_iter()
            .chain(["--detach-keys=".into()])
            .chain(user)
            .chain([self.id.clone(), "sh".into()])
            .collect()
    }
}

/// What it takes to make a transport again later. Run records store it.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Address {
    Local,
    Ssh(SshTarget),
    Container(Container),
}

impl Address {
    pub fn resolve(self) -> Result<Transport> {
        match self {
            Self::Local => Ok(Transport::Local),
            Self::Container(container) => Ok(Transport::Container(container)),
            Self::Ssh(target) => Ssh::resolve(target).map(|ssh| Transport::Ssh(ssh.into())),
        }
    }
}

impl Transport {
    pub fn address(&self) -> Address {
        match self {
            Self::Local => Address::Local,
            Self::Container(container) => Address::Container(container.clone()),
            Self::Ssh(ssh) => Address::Ssh(ssh.target.clone()),
        }
    }

    /// What a user would type for a shell there.
    pub fn login_words(&self) -> Vec<String> {
        match self {
            Self::Local => vec!["sh".into()],
            Self::Ssh(ssh) => ssh.login_words(),
            Self::Container(container) => [vec![container.runtime.clone()], container.exec(true)].concat(),
        }
    }

    /// Fails with the reason unless the shell text succeeds there.
    pub fn probe(&self, check: &str) -> Result<()> {
        let script = [&shell::call("sh -lc", [check]), format!("echo \"{GREETING}$?\"").as_bytes()].concat();
        let mut connection = Connection::open(self, &script)?;
        _ = connection.input.shutdown(std::net::Shutdown::Write);
        _ = connection.output.set_read_timeout(Some(PROBE_TIMEOUT));
        match connection.line_after(GREETING.as_bytes()) {
            Ok(status) if status == "0" => Ok(()),
            Ok(status) => Err(ErrorKind::Unreachable.error(format!("its ready check exits with {status}"))),
            Err(_) => Err(self.unreachable(&connection.last_words())),
        }
    }

    /// In a session of its own, so that Ctrl-C here does not cut it.
    pub(crate) fn command(&self, script: &[u8], terminal: bool) -> Command {
        let mut command = self.attached_command(script, terminal);
        detach(&mut command);
        command
    }

    pub(crate) fn attached_command(&self, script: &[u8], terminal: bool) -> Command {
        match self {
            Self::Container(container) => {
                let mut command = container.engine();
                command.args(container.exec(terminal)).arg("-c").arg(OsStr::from_bytes(script));
                command
            }
            Self::Local => {
                let mut command = Command::new("/bin/sh");
                command.arg("-c").arg(OsStr::from_bytes(script));
                let inherited =
                    INHERITED.into_iter().filter_map(|name| Some((name, std::env::var_os(name)?)));
                command.env_clear().envs(inherited);
                command
            }
            Self::Ssh(ssh) => ssh.command(&shell::for_any_login_shell(script), terminal),
        }
    }

    /// Whether bytes cost enough to be worth compressing.
    pub(crate) fn is_remote(&self) -> bool {
        matches!(self, Self::Ssh(_))
    }

    /// Names the runner in messages.
    pub fn name(&self) -> &str {
        match self {
            Self::Local => "this machine",
            Self::Ssh(ssh) => &ssh.destination,
            Self::Container(container) => container.id.get(..12).unwrap_or(&container.id),
        }
    }

    /// The error for a connection that ended, with these words, before the runner said anything.
    pub(crate) fn unreachable(&self, reason: &str) -> Error {
        let was_cut = CUT.iter().any(|words| reason.to_lowercase().contains(words));
        let (kind, what) = if was_cut {
            (ErrorKind::LinkLost, "link lost to")
        } else {
            (ErrorKind::Unreachable, "cannot reach")
        };
        let error = kind.error(format!("{what} {}: {reason}", self.name()));
        match self {
            Self::Local => error,
            Self::Container(_) => error.hint("`crabbox status` tells whether the container is still there"),
            Self::Ssh(ssh) => error.hint(ssh.hint(reason)),
        }
    }
}

/// A folder with a short path that only this user can enter.
pub(crate) fn socket_folder() -> Result<PathBuf> {
    let user = rustix::process::geteuid().as_raw();
    let runtime = std::env::var_os("XDG_RUNTIME_DIR").map(|folder| Path::new(&folder).join("crabbox"));
    let runtime =
        runtime.filter(|path| path.is_absolute() && path.as_os_str().len() <= LONGEST_SOCKET_FOLDER);
    let shared = PathBuf::from(format!("/tmp/crabbox-{user}"));
    let is_private = |folder: &PathBuf| {
        _ = DirBuilder::new().mode(0o700).create(folder);
        folder.symlink_metadata().is_ok_and(|it| it.is_dir() && it.uid() == user && it.mode() & 0o077 == 0)
    };
    runtime.into_iter().chain([shared.clone()]).find(is_private).ok_or_else(|| {
        let error = ErrorKind::Other.error(format!("{} is not a private folder of yours", shared.display()));
        error.hint("remove it, or set XDG_RUNTIME_DIR")
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_shared_connection_that_dies_as_it_starts_is_worth_another_try() {
        let kind = |words| Transport::Local.unreachable(words).kind;
        assert_eq!(kind("muxclient: master hello exchange failed"), ErrorKind::LinkLost);
        assert_eq!(kind("Permission denied (publickey)."), ErrorKind::Unreachable);
    }
}
