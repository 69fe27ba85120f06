//! Which key opens a machine, and where its host key is kept.

use std::fs::{self, DirBuilder, Permissions};
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::PathBuf;
use std::process::Command;

use crabbox_core::labels::Labels;
use crabbox_core::{Context, ErrorKind, Result, id};
use crabbox_link::{Address, SshTarget};
use serde::Deserialize;
use sha2::{Digest, Sha256};

use super::Machine0;
use super::cli::or_default;
use crate::contract::{Endpoint, Machine};
use crate::program::Call;

const HOST_KEYS: &str = "crabbox/machine0/known_hosts.d";

#[derive(Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct Key {
    #[serde(deserialize_with = "or_default")]
    pub name: String,
    #[serde(rename = "type", deserialize_with = "or_default")]
    pub kind: String,
    #[serde(deserialize_with = "or_default")]
    file_name: String,
    #[serde(deserialize_with = "or_default")]
    public_key: String,
    #[serde(deserialize_with = "or_default")]
    is_default: bool,
}

impl Key {
    pub fn recorded(labels: &Labels) -> Self {
        let [name, kind, file_name] =
            ["ssh_key", "ssh_key_type", "ssh_key_file"].map(|it| labels.get(it).into());
        Self { name, kind, file_name, ..Self::default() }
    }

    pub fn contradicts(&self, other: &Self) -> bool {
        let differs = |a: &str, b: &str| !a.is_empty() && !b.is_empty() && a != b;
        differs(&self.name, &other.name) || differs(&self.kind.to_uppercase(), &other.kind.to_uppercase())
    }

    /// With what it omits taken from another account of the same key.
    pub fn completed_by(self, other: Self) -> Self {
        if self.contradicts(&other) {
            return self;
        }
        let either = |own: String, other| if own.is_empty() { other } else { own };
        let (name, kind) = (either(self.name, other.name), either(self.kind, other.kind));
        Self { name, kind, file_name: either(self.file_name, other.file_name), ..self }
    }

    fn is_public(&self) -> bool {
        self.kind.eq_ignore_ascii_case("PUBLIC")
    }

    pub fn file_name(&self) -> Option<String> {
        match self.file_name.trim() {
            "" => (!self.is_public() && !self.name.is_empty()).then(|| format!("machine0__{}", self.name)),
            name => Some(name.into()),
        }
    }
}

/// Its type and its data, without the comment.
fn essence(public_key: &str) -> Option<[&str; 2]> {
    let mut words = public_key.split_whitespace();
    Some([words.next()?, words.next()?])
}

impl Machine0 {
    fn key_file(&self, name: &str) -> Result<PathBuf> {
        if name.contains(['/', '\\']) || matches!(name, "" | "." | "..") {
            let error = ErrorKind::Usage.error(format!("Machine0 gives its key the file name {name:?}"));
            return Err(error.hint("choose a key with a plain file name, with --machine0-key"));
        }
        Ok(self.key_folder.join(name))
    }

    /// Refuses a create whose machine could not be logged in to, as far as that can be told.
    pub(super) fn check_key(&self) -> Result<()> {
        let refuse = |cause: String| {
            let hint = "choose a registered key with --machine0-key, or point SSH_KEY_PATH at your keys";
            Err(ErrorKind::Usage.error(cause).hint(hint))
        };
        let name = match self.wanted.key.as_str() {
            "" => self
                .cli
                .read::<Vec<Key>>(&["keys", "ls"])?
                .into_iter()
                .find(|key| key.is_default)
                .map(|key| key.name),
            name => Some(name.into()),
        };
        let Some(name) = name else {
            // The CLI then registers this pair.
            return match ["id_rsa", "id_rsa.pub"]
                .map(|name| self.key_folder.join(name))
                .iter()
                .find(|it| !it.is_file())
            {
                Some(file) => {
                    refuse(format!("Machine0 has no default key, and {} is no file", file.display()))
                }
                None => Ok(()),
            };
        };
        if name.trim().is_empty() || name.starts_with('-') {
            return refuse("Machine0's default key has no usable name".into());
        }
        let key: Key = self.cli.read(&["keys", "get", &name])?;
        if key.name != name {
            return refuse(format!("asked for the key {name}, Machine0 described {:?}", key.name));
        }
        if !key.is_public() {
            return Ok(());
        }
        let file = self.key_file(key.file_name.trim())?;
        if !file.exists() {
            return refuse(format!("the key {name} needs its private half at {}", file.display()));
        }
        // With an empty passphrase, so an encrypted key is only left unverified.
        let mut derive = Command::new("ssh-keygen");
        derive.args(["-y", "-P", "", "-f"]).arg(&file);
        let derived = file.is_file().then(|| Call::of(derive).output().ok()).flatten().unwrap_or_default();
        match (essence(&String::from_utf8_lossy(&derived)), essence(&key.public_key)) {
            (Some(ours), Some(theirs)) if ours != theirs => refuse(format!(
                "{} does not match the public key that Machine0 has as {name}",
                file.display()
            )),
            _ => Ok(()),
        }
    }

    pub(super) fn login(&self, machine: &Machine, address: &str) -> Endpoint {
        let own = self.key_file(machine.labels.get("ssh_key_file")).ok();
        let hash = id::hex(&Sha256::digest(&machine.cloud_id)[..8]);
        let target = SshTarget {
            host: address.into(),
            user: Some(machine.labels.get("ssh_user").into()),
            port: Some(22),
            key: own.or(self.generic_key.clone()).map(|key| key.to_string_lossy().into()),
            known_hosts: self.key_folder.join(HOST_KEYS).join(hash).to_string_lossy().into(),
            proxy_command: None,
            is_disposable: true,
            host_key: None,
        };
        Endpoint {
            ready_check: Some(":".into()),
            ..Endpoint::new(Address::Ssh(target), machine.labels.get("work_root"))
        }
    }

    /// The CLI fetches a managed key when it first logs in. With the file there, its own host trust is never needed.
    pub(super) fn prepare_login(&self, machine: &Machine) -> Result<Endpoint> {
        let no_address = || {
            ErrorKind::NotReady
                .error(format!("{} is {} with no IP address", machine.name, machine.diagnostic))
        };
        let (endpoint, folder) =
            (machine.endpoint.clone().ok_or_else(no_address)?, self.key_folder.join(HOST_KEYS));
        (DirBuilder::new().recursive(true).mode(0o700).create(&folder))
            .and_then(|()| fs::set_permissions(&folder, Permissions::from_mode(0o700)))
            .context(ErrorKind::Other, || format!("make {}", folder.display()))?;
        let Some(name) = machine.labels.0.get("ssh_key_file") else { return Ok(endpoint) };
        let file = self.key_file(name)?;
        // The login itself may fail on a machine that has only just started, and still leave the key.
        let primed = (!file.exists()).then(|| self.cli.send(&["ssh", &machine.name, "true"]));
        if file.is_file() {
            return Ok(endpoint);
        }
        primed.transpose()?;
        let error =
            ErrorKind::Usage.error(format!("the key of {} is not at {}", machine.name, file.display()));
        Err(error.hint("point SSH_KEY_PATH at the folder in which Machine0 keeps keys"))
    }
}
