//! The system `ssh`, with the user's own configuration underneath our few requirements.

use std::fs;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use crabbox_core::{Context, ErrorKind, Result, id};
use crabbox_runner::frame;
use crabbox_runner::stamp::{Time, Witnesses};
use serde::{Deserialize, Serialize};

use crate::transport::socket_folder;

/// What ssh says of a host key that is not the one it knows.
pub const CHANGED_HOST_KEY: &str = "HOST IDENTIFICATION HAS CHANGED";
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

/// What is left out is whatever `ssh HOST` would use.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct SshTarget {
    pub host: String,
    pub user: Option<String>,
    pub port: Option<u16>,
    pub key: Option<String>,
    /// Where a host key that the user's own files lack is kept.
    pub known_hosts: String,
    pub proxy_command: Option<String>,
    /// Its address may have been another machine's, so only its own file of host keys counts.
    #[serde(default)]
    pub is_disposable: bool,
    /// Its host key, as type and data, if that is known beforehand. No other is then ever accepted.
    #[serde(default)]
    pub host_key: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Ssh {
    /// `user@host:port`, as ssh resolves them.
    pub(crate) destination: String,
    pub user: String,
    pub port: String,
    pub host: String,
    pub target: SshTarget,
    options: Vec<String>,
    /// The options that a user would type to try the same login.
    login: String,
}

impl Ssh {
    pub fn resolve(target: SshTarget) -> Result<Self> {
        let mut options = target.login_options()?;
        let login = options.iter().chain([&target.host]).map(String::as_str).collect::<Vec<_>>().join(" ");
        let sockets = socket_folder()?;
        let config = configuration(&options, &target.host, &login, &sockets)?;
        let own = |key: &str| {
            config.lines().find_map(|line| line.strip_prefix(key)?.strip_prefix(' ')).unwrap_or_default()
        };

        let known_hosts = Path::new(&target.known_hosts);
        known_hosts
            .parent()
            .map_or(Ok(()), |folder| fs::DirBuilder::new().recursive(true).mode(0o700).create(folder))
            .context(ErrorKind::Other, || format!("create the folder of {}", known_hosts.display()))?;
        if let Some(line) =
            target.host_key.as_ref().map(|key| format!("* {}\n", key.replace(['\n', '\r'], " ")))
            && fs::read_to_string(known_hosts).ok().as_ref() != Some(&line)
        {
            fs::write(known_hosts, line)
                .context(ErrorKind::Other, || format!("write {}", known_hosts.display()))?;
        }
        // ssh adds a new key to the first file. It prints the user's unquoted, so a space may be part of one.
        let theirs = if target.is_disposable { "" } else { own("userknownhostsfile") };
        let theirs = theirs.replace(" /", "\n/").replace(" ~", "\n~");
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
            format!("ControlPath={}", quoted(&sockets.join(socket).to_string_lossy())),
        ];
        if target.host_key.is_some() {
            chosen.push("StrictHostKeyChecking=yes".into());
        } else if own("stricthostkeychecking") != "true" || target.is_disposable {
            chosen.push("StrictHostKeyChecking=accept-new".into());
        }
        if target.is_disposable {
            chosen.push("ControlPersist=15s".into());
        }
        if own("connecttimeout") == "none" {
            chosen.push("ConnectTimeout=10".into());
        }
        options
            .extend(chosen.into_iter().chain(REQUIRED.map(String::from)).map(|option| format!("-o{option}")));
        let (user, port) = (own("user").to_owned(), own("port").to_owned());
        Ok(Self {
            destination: format!("{user}@{}:{port}", own("hostname")),
            user,
            port,
            host: own("hostname").into(),
            target,
            options,
            login,
        })
    }

    pub(crate) fn command(&self, remote_command: &str, terminal: bool) -> Command {
        let mut command = Command::new("ssh");
        command.args(&self.options).args([
            if terminal { "-tt" } else { "-T" },
            "--",
            &self.target.host,
            remote_command,
        ]);
        command
    }

    pub(crate) fn forward(&self, port: u16) -> Command {
        let mut command = Command::new("ssh");
        command.args(&self.options).args(["-W", &format!("127.0.0.1:{port}"), "--", &self.target.host]);
        command
    }

    pub(crate) fn login_words(&self) -> Vec<String> {
        let is_ours = |option: &&String| {
            REQUIRED.iter().chain(&["Control", "Ciphers"]).any(|it| option[2..].starts_with(it))
        };
        let options = self.options.iter().filter(|option| !is_ours(option)).cloned();
        ["ssh".into()].into_iter().chain(options).chain([self.target.host.clone()]).collect()
    }

    pub(crate) fn hint(&self, reason: &str) -> String {
        if reason.contains(CHANGED_HOST_KEY) {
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
        options.extend(self.proxy_command.iter().map(|command| format!("-oProxyCommand={command}")));
        options.extend(self.port.map(|port| format!("-p{port}")));
        if let Some(key) = &self.key {
            fs::File::open(key)
                .context(ErrorKind::Usage, || format!("read the SSH key {key}"))
                .map_err(|error| error.hint("correct ssh.key, or leave it out to use ssh's own keys"))?;
            options.push(format!("-oIdentityFile={}", quoted(key)));
            options.push("-oIdentitiesOnly=yes".into());
        }
        Ok(options)
    }
}

/// What `ssh -G` prints. That takes as long as the rest of a warm run, so it is kept while ssh's files stay.
fn configuration(options: &[String], host: &str, login: &str, folder: &Path) -> Result<String> {
    let key = frame::encode(&(options, host, std::env::var_os("PATH"), std::env::var_os("HOME")));
    let kept = folder.join(id::fingerprint(&[&key]) + ".ssh");
    let known = fs::read(&kept).and_then(|bytes| frame::read::<(Witnesses, String)>(&bytes[..]));
    if let Some((_, config)) = known.ok().filter(|(files, _)| files.are_unchanged()) {
        return Ok(config);
    }
    let read_at = Time::now();
    let resolved =
        (Command::new("ssh").args(["-G", "-v"]).args(options).args(["--", host]).stdin(Stdio::null()))
            .output()
            .context(ErrorKind::Unreachable, || "run ssh")
            .map_err(|error| error.hint("install the OpenSSH client and put it on the PATH"))?;
    let [config, log] =
        [resolved.stdout, resolved.stderr].map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
    if !resolved.status.success() {
        let reason: Vec<_> = log.lines().skip(1).filter(|line| !line.starts_with("debug")).collect();
        let error = ErrorKind::Usage.error(format!("ssh refuses its configuration: {}", reason.join("\n")));
        return Err(error.hint(format!("correct it until `ssh -G {login}` works")));
    }
    let home = std::env::home_dir().unwrap_or_default();
    let files = log.lines().filter_map(|line| line.strip_prefix("debug1: Reading configuration data "));
    let patterns =
        log.lines().filter_map(|line| line.split_once(": include ")?.1.strip_suffix(" matched no files"));
    let mut is_fixed = config.contains("\ncanonicalizehostname false");
    let mut witnesses = Witnesses::default();
    for file in files.chain(patterns).chain(["~/.ssh/config"]) {
        let file = file.strip_prefix("~/").map_or(PathBuf::from(file), |rest| home.join(rest));
        let text = fs::read_to_string(&file).unwrap_or_default().to_lowercase();
        let asks_outside = |line: &str| {
            let line = line.trim_start();
            (line.starts_with("match") && (line.contains("exec") || line.contains("localnetwork")))
                || line.contains("${")
        };
        let folder = file.parent().unwrap_or(&file).to_owned();
        is_fixed &= !text.lines().any(asks_outside) && !folder.to_string_lossy().contains(['*', '?', '[']);
        // A new file in the folder may match an `Include`.
        [folder, file].into_iter().for_each(|path| witnesses.add(path, read_at));
    }
    if is_fixed {
        _ = fs::write(kept, frame::encode(&(witnesses, &config)));
    }
    Ok(config)
}

/// A path as ssh_config(5) reads it.
fn quoted(path: &str) -> String {
    format!("\"{}\"", path.replace('%', "%%").replace('\\', r"\\").replace('"', "\\\""))
}
