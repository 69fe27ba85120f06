//! A lease as the user's program describes it.

use crabbox_core::labels::Labels;
use crabbox_core::{ErrorKind, Result};
use crabbox_link::{Address, SshTarget};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{Setup, text_of};
use crate::contract::{Endpoint, Identity, Machine};

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct Described {
    pub lease_id: String,
    pub slug: String,
    pub name: String,
    pub cloud_id: String,
    pub status: String,
    pub server_type: String,
    pub labels: Option<Labels>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ssh: Option<Login>,
}

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct Login {
    pub user: String,
    pub host: String,
    /// Quoted or bare.
    pub port: Value,
    pub fallback_ports: Option<Vec<Value>>,
    pub key: String,
    pub proxy_command: String,
    pub ready_check: String,
    pub ssh_config_proxy: bool,
    pub auth_secret: bool,
    pub allow_env: bool,
}

impl Described {
    pub fn of(lease: &Identity) -> Self {
        let Identity { lease_id, slug, cloud_id, labels, .. } = lease.clone();
        let name = Some(labels.get("name"))
            .filter(|name| !name.is_empty())
            .map_or_else(|| lease.name(), String::from);
        Self { lease_id, slug, name, cloud_id, labels: Some(labels), ..Self::default() }
    }

    /// The machine of one lease. An answer about another is refused.
    pub fn answer_for(mut self, lease: &Identity, setup: &Setup) -> Result<Machine> {
        let is_whole =
            ![&self.lease_id, &self.slug, &self.name, &self.cloud_id].iter().any(|field| field.is_empty());
        let differs = |theirs: &str, ours: &str| !theirs.is_empty() && !ours.is_empty() && theirs != ours;
        if differs(&self.lease_id, &lease.lease_id)
            || differs(&self.cloud_id, &lease.cloud_id)
            || (setup.is_idempotent && !is_whole)
        {
            let cause = format!(
                "asked about {}, the external provider described {:?} ({:?})",
                lease.lease_id, self.lease_id, self.cloud_id
            );
            return Err(ErrorKind::NotFound
                .error(cause)
                .hint("it must repeat the leaseId, slug and name, and give a lasting cloudId"));
        }
        if self.name.is_empty() {
            self.name = lease.name();
        }
        let endpoint = self.ssh.take().map(|login| login.endpoint(lease, setup)).transpose()?;
        Ok(Machine { endpoint, ..self.machine() })
    }

    pub fn machine(self) -> Machine {
        let Self { lease_id, slug, name, cloud_id, status, server_type, labels, .. } = self;
        let mut labels = labels.unwrap_or_default();
        let named = [("lease", lease_id), ("slug", slug), ("name", name.clone())];
        labels.0.extend(
            named.into_iter().filter(|(_, value)| !value.is_empty()).map(|(key, value)| (key.into(), value)),
        );
        let cloud_id = if cloud_id.is_empty() { name.clone() } else { cloud_id };
        Machine { cloud_id, name, status, server_type, labels, ..Machine::default() }
    }
}

impl Login {
    fn endpoint(self, lease: &Identity, setup: &Setup) -> Result<Endpoint> {
        let port = text_of(&self.port);
        let port = if self.port.is_null() || port.is_empty() { Ok(None) } else { port.parse().map(Some) };
        let (Ok(port), false, false) = (port, self.host.is_empty(), self.auth_secret) else {
            let error = ErrorKind::Provider.error("the external provider gave no usable SSH login");
            return Err(
                error.hint("it needs a host, a numeric port if any, and a user name that is no secret")
            );
        };
        let given = |text: String| Some(text).filter(|text| !text.is_empty());
        let address = Address::Ssh(SshTarget {
            host: self.host,
            user: given(self.user),
            port,
            key: setup
                .takes_key
                .then(|| setup.folders.lease_key(&lease.lease_id).to_string_lossy().into())
                .or(given(self.key)),
            known_hosts: setup
                .folders
                .keys
                .join(&lease.lease_id)
                .join("known_hosts")
                .to_string_lossy()
                .into(),
            proxy_command: given(self.proxy_command),
            is_disposable: true,
            host_key: None,
        });
        Ok(Endpoint {
            address,
            work_root: setup.work_root.clone(),
            ready_check: given(self.ready_check).or(Some(":".into())),
            fallback_ports: self
                .fallback_ports
                .iter()
                .flatten()
                .map(|port| crate::port(&text_of(port)))
                .collect::<Result<_>>()?,
        })
    }
}

pub(super) fn endpoint_of(machine: Machine) -> Result<Endpoint> {
    machine
        .endpoint
        .ok_or_else(|| ErrorKind::Provider.error("the external provider's lease has no ssh details"))
}
