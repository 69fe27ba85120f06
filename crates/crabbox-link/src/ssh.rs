//! The system `ssh`, with the user's own configuration underneath our few requirements.

use std::fs::{self, DirBuilder};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use crabbox_core::{Context, ErrorKind, Result, id};

/// What would prompt, hang, or put something else on our stream is turned off.
const REQUIRED: [&str; 13] = [
    "BatchMode=yes",
    "ClearAllForwardings=yes",
    "ControlMaster=auto",
    "ControlPersist=10m",
    "EscapeChar=none",
    "ForwardX11=no",
    "LogLevel=ERROR",
    "PermitLocalCommand=no",
    "RemoteCommand=none",
    "ServerAliveCountMax=3",
    "ServerAliveInterval=5",
    "UpdateHostKeys=no",
    "VisualHostKey=no",
];
/// A socket's path holds about 100 bytes, of which ssh and our file name take 30.
const LONGEST_SOCKET_FOLDER: usize = 70;

/// What is left out is whatever `ssh HOST` would use.
#[derive(Clone, Debug)]
pub struct SshTarget {
    pub host: String,
    pub user: Option<String>,
    pub port: Option<u16>,
    pub key: Option<PathBuf>,
    /// Where a host key that the user's own files lack is kept.
    pub known_hosts: PathBuf,
}

#[derive(Clone, Debug)]
pub struct Ssh {
    /// `user@host:port`, as ssh resolves them.
    pub(crate) destination: String,
    pub user: String,
    pub port: String,
    host: String,
    options: Vec<String>,
    /// The options that a user would type to try the same login.
    login: String,
}

impl Ssh {
    pub fn resolve(target: &SshTarget) -> Result<Self> {
        let mut options = target.login_options()?;
        let login = options.iter().chain([&target.host]).map(String::as_str).collect::<Vec<_>>().join(" ");
        let resolved = Command::new("ssh")
            .arg("-G")
            .args(&options)
            .args(["--", &target.host])
            .stdin(Stdio::null())
            .output()
            .context(ErrorKind::Unreachable, || "run ssh")
            .map_err(|error| error.hint("install the OpenSSH client and put it on the PATH"))?;
        if !resolved.status.success() {
            let reason = String::from_utf8_lossy(resolved.stderr.trim_ascii());
            let error = ErrorKind::Usage.error(format!("ssh refuses its configuration: {reason}"));
            return Err(error.hint(format!("correct it until `ssh -G {login}` works")));
        }
        let config = String::from_utf8_lossy(&resolved.stdout);
        let own = |key: &str| {
            config.lines().find_map(|line| line.strip_prefix(key)?.strip_prefix(' ')).unwrap_or_default()
        };

        let known_hosts = &target.known_hosts;
        known_hosts
            .parent()
            .map_or(Ok(()), fs::create_dir_all)
            .context(ErrorKind::Other, || format!("create the folder of {}", known_hosts.display()))?;
        // ssh adds a new key to the first file. It prints the user's unquoted, so a space may be part of one.
        let theirs = own("userknownhostsfile").replace(" /", "\n/").replace(" ~", "\n~");
        let files = [known_hosts.to_string_lossy()].into_iter().chain(theirs.lines().map(Into::into));
        let files: Vec<_> = files.filter(|file| file != "none").map(|file| quoted(&file)).collect();
        // Where the CPU has AES, this is several times faster than ssh's first choice.
        let mut ciphers: Vec<_> = own("ciphers").split(',').collect();
        ciphers.sort_by_key(|cipher| !cipher.contains("-gcm"));
        // A shared connection is reused only by what would have made the same one.
        let socket = id::fingerprint(&[config.as_bytes(), files.concat().as_bytes()]);

        let mut chosen = vec![
            format!("UserKnownHostsFile={}", files.join(" ")),
            format!("Ciphers={}", ciphers.join(",")),
            format!("ControlPath={}", quoted(&socket_folder()?.join(socket).to_string_lossy())),
        ];
        if own("stricthostkeychecking") != "true" {
            chosen.push("StrictHostKeyChecking=accept-new".into());
        }
        if own("connecttimeout") == "none" {
            chosen.push("ConnectTimeout=10".into());
        }
        options
            .extend(chosen.into_iter().chain(REQUIRED.map(String::from)).map(|option| format!("-o{option}")));
        let (user, port, host) = (own("user").to_owned(), own("port").to_owned(), target.host.clone());
        Ok(Self {
            destination: format!("{user}@{}:{port}", own("hostname")),
            user,
            port,
            host,
            options,
            login,
        })
    }

    pub(crate) fn command(&self, remote_command: &str, terminal: bool) -> Command {
        let mut command = Command::new("ssh");
        command.args(&self.options).args([
            if terminal { "-tt" } else { "-T" },
            "--",
            &self.host,
            remote_command,
        ]);
        command
    }

    pub(crate) fn hint(&self, reason: &str) -> String {
        if reason.contains("HOST IDENTIFICATION HAS CHANGED") {
            "if the host was rebuilt, remove the offending key that ssh names, with `ssh-keygen -R`".into()
        } else {
            format!("`ssh {}` must log in without a prompt; check the host, user, port and key", self.login)
        }
    }
}

impl SshTarget {
    fn login_options(&self) -> Result<Vec<String>> {
        // Both can end up in the shell text of a ProxyCommand.
        for (what, text) in [("host", Some(&self.host)), ("user", self.user.as_ref())] {
            let is_plain = |c: char| c.is_alphanumeric() || "._-:@%+".contains(c);
            if let Some(text) = text.filter(|text| text.starts_with('-') || !text.chars().all(is_plain)) {
                let error = ErrorKind::Usage.error(format!("{text:?} is not an SSH {what} name"));
                return Err(error.hint("give an unusual one an alias in ~/.ssh/config, and name the alias"));
            }
        }
        let mut options = Vec::new();
        options.extend(self.user.iter().map(|user| format!("-l{user}")));
        options.extend(self.port.map(|port| format!("-p{port}")));
        if let Some(key) = &self.key {
            fs::File::open(key)
                .context(ErrorKind::Usage, || format!("read the SSH key {}", key.display()))
                .map_err(|error| error.hint("correct ssh.key, or leave it out to use ssh's own keys"))?;
            options.push(format!("-oIdentityFile={}", quoted(&key.to_string_lossy())));
            options.push("-oIdentitiesOnly=yes".into());
        }
        Ok(options)
    }
}

/// A path as ssh_config(5) reads it.
fn quoted(path: &str) -> String {
    format!("\"{}\"", path.replace('%', "%%").replace('\\', r"\\").replace('"', "\\\""))
}

/// A folder with a short path that only this user can enter.
fn socket_folder() -> Result<PathBuf> {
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
