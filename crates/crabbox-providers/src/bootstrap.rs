//! How a new Linux machine is set up by cloud-init, and how it is then logged in to.

use crabbox_core::settings::{Setting, Settings};
use crabbox_core::{ErrorKind, Result, shell};
use crabbox_link::{Address, SshTarget};
use serde_json::json;

use crate::WORK_ROOT;
use crate::contract::{Endpoint, Folders, Identity};
use crate::host_key::HostKey;
use crate::ssh::{FALLBACK_PORTS, SSH_PORT, SSH_USER};

pub(crate) static SETTINGS: [&Setting; 3] = [&SSH_USER, &SSH_PORT, &FALLBACK_PORTS];

/// openclaw/crabbox waits for the same program, and its machines have it too.
const READY_CHECK: &str = "crabbox-ready";
const MARKER: &str = "/var/lib/crabbox/bootstrapped";
/// sshd refuses to start with more.
const MOST_PORTS: usize = 8;

pub(crate) struct Bootstrap {
    pub user: String,
    pub work_root: String,
    /// The usual one first.
    pub ports: Vec<u16>,
}

/// A public key's type and data, without its comment.
pub(crate) fn bare_key(text: &str) -> Result<String> {
    let is_kind = |word: &str| {
        ["ssh-", "ecdsa-", "sk-"].iter().any(|start| word.starts_with(start))
            && word.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-@.".contains(&byte))
    };
    let is_data =
        |word: &str| word.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"+/=".contains(&byte));
    match Vec::from_iter(text.split_whitespace())[..] {
        [kind, data, ..] if is_kind(kind) && is_data(data) && text.trim().lines().count() == 1 => {
            Ok(format!("{kind} {data}"))
        }
        _ => Err(ErrorKind::Usage.error("the SSH key is not one public key in OpenSSH's form")),
    }
}

impl Bootstrap {
    pub fn new(settings: &Settings) -> Result<Self> {
        let refuse = |cause: String, hint| Err(ErrorKind::Usage.error(cause).hint(hint));
        let user = settings.text(&SSH_USER)?.unwrap_or("crabbox");
        let is_plain = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit() || "_-".contains(c);
        let starts_well = user.starts_with(|c: char| c.is_ascii_lowercase() || c == '_');
        if !starts_well || user.len() > 32 || !user.chars().all(is_plain) {
            return refuse(
                format!("ssh.user {user:?} cannot name a Linux login"),
                "use a lowercase letter, then at most 31 more, digits, dashes or underscores",
            );
        }
        let work_root = settings.text(&WORK_ROOT)?.unwrap_or("/work/crabbox");
        // YAML reads some of these as line ends, even between quotes.
        let is_unfit = |c: char| c.is_control() || (c.is_whitespace() && c != ' ');
        let parts = Vec::from_iter(work_root.split('/').filter(|part| !["", "."].contains(part)));
        if work_root.contains(is_unfit) || parts.is_empty() || parts.contains(&"..") {
            return refuse(
                format!("workRoot {work_root:?} cannot be made for the login"),
                "name a folder such as /work/crabbox",
            );
        }
        let fallbacks = match settings.is_given(&FALLBACK_PORTS) {
            true => settings.list(&FALLBACK_PORTS).map(|(port, _)| port).collect(),
            false => vec!["22"],
        };
        let mut ports = vec![crate::port(settings.text(&SSH_PORT)?.unwrap_or("2222"))?];
        for port in fallbacks {
            let port = crate::port(port)?;
            ports.extend((!ports.contains(&port)).then_some(port));
        }
        if ports.len() > MOST_PORTS {
            return refuse(format!("sshd takes at most {MOST_PORTS} ports"), "shorten ssh.fallbackPorts");
        }
        Ok(Self { user: user.into(), work_root: work_root.into(), ports })
    }

    /// It holds the machine's private host key. JSON is YAML in which no value can become structure.
    pub fn user_data(&self, lease: &Identity) -> Result<String> {
        let key = bare_key(&lease.public_key)?;
        let from_home = match self.work_root.as_str() {
            "~" => ".",
            root => root.strip_prefix("~/").map_or(root, |rest| rest.trim_start_matches('/')),
        };
        let lines = |start: &str| String::from_iter(self.ports.iter().map(|port| format!("{start}{port}\n")));
        let quoted = String::from_utf8_lossy(&shell::quote(from_home)).into_owned();
        let file =
            |path, mode, content: String| json!({ "path": path, "permissions": mode, "content": content });
        let sshd = "HostKey /etc/ssh/ssh_host_ed25519_key\nPasswordAuthentication no\n";
        let socket = format!("[Socket]\nListenStream=\n{}", lines("ListenStream=0.0.0.0:"));
        let ready = format!("#!/bin/sh\ntest -s {MARKER} && cd && test -w {quoted}\n");
        let config = json!({
            "users": [{
                "name": self.user, "shell": "/bin/bash", "sudo": "ALL=(ALL) NOPASSWD:ALL", "ssh_authorized_keys": [key],
            }],
            "package_update": false,
            "package_upgrade": false,
            "ssh_deletekeys": true,
            "ssh_keys": {
                "ed25519_private": lease.private_host_key,
                "ed25519_public": bare_key(lease.labels.get(HostKey::LABEL))?,
            },
            "write_files": [
                // sshd goes by the first value that it reads, and systemd by the last.
                file("/etc/ssh/sshd_config.d/00-crabbox.conf", "0644", lines("Port ") + sshd),
                file("/etc/systemd/system/ssh.socket.d/zz-crabbox.conf", "0644", socket),
                file("/usr/local/bin/crabbox-ready", "0755", ready),
                // A snapshot's marker is emptied before the new key can log in.
                file(MARKER, "0644", String::new()),
            ],
            "runcmd": [["sh", "-c", include_str!("bootstrap.sh"), "bootstrap", self.user, key, from_home]],
        });
        Ok(format!("#cloud-config\n{config}\n"))
    }

    pub fn endpoint(&self, lease: &Identity, host: &str, folders: &Folders) -> Endpoint {
        let key = folders.lease_key(&lease.lease_id);
        let address = Address::Ssh(SshTarget {
            host: host.into(),
            user: Some(self.user.clone()),
            port: Some(self.ports[0]),
            known_hosts: key.with_file_name("known_hosts").to_string_lossy().into(),
            key: Some(key.to_string_lossy().into()),
            proxy_command: None,
            is_disposable: true,
            host_key: lease.labels.0.get(HostKey::LABEL).cloned(),
        });
        Endpoint {
            ready_check: Some(READY_CHECK.into()),
            fallback_ports: self.ports[1..].into(),
            ..Endpoint::new(address, &self.work_root)
        }
    }
}

#[cfg(test)]
mod tests {
    use super::bare_key;

    #[test]
    fn a_key_loses_its_comment_and_cannot_bring_options_or_another_key() {
        assert_eq!(bare_key(" ssh-ed25519 AAAA+/= it's $(me)\n").unwrap(), "ssh-ed25519 AAAA+/=");
        for unfit in
            ["", "ssh-rsa", "command=\"x\" ssh-rsa AAAA", "ssh-rsa AAAA\nssh-rsa BBBB", "ssh-rsa A'A"]
        {
            assert!(bare_key(unfit).is_err(), "{unfit}");
        }
    }
}
