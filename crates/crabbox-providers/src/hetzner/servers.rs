//! Making, finding and deleting servers.

use std::collections::BTreeMap;

use crabbox_core::labels::Labels;
use crabbox_core::money::Micros;
use crabbox_core::{ErrorKind, Result, id, units};
use crabbox_link::Notice;
use serde_json::{Value, json};

use super::api::{self, text, unreadable};
use super::{Project, keys, prices};
use crate::contract::{Endpoint, Identity, Machine, Power, Provider};
use crate::host_key::HostKey;
use crate::images::Images;

fn machine(server: &Value) -> Result<Machine> {
    let status = text(&server["status"]);
    Ok(Machine {
        cloud_id: server["id"].as_u64().ok_or_else(|| unreadable("a server"))?.to_string(),
        name: text(&server["name"]),
        server_type: text(&server["server_type"]["name"]),
        labels: serde_json::from_value(server["labels"].clone()).map_err(|_| unreadable("a server"))?,
        power: match status.as_str() {
            "initializing" | "starting" => Power::Starting,
            "running" | "migrating" => Power::Running,
            "stopping" => Power::Stopping,
            "off" => Power::Stopped,
            "deleting" => Power::Deleting,
            _ => Power::Unknown,
        },
        metadata: json!({ "ip": server["public_net"]["ipv4"]["ip"], "location": server["location"]["name"] }),
        status,
        ..Machine::default()
    })
}

fn labels(lease: &Identity, key_name: &str) -> Labels {
    let mut labels = Labels::default();
    let wanted = lease.labels.0.iter().filter(|(name, value)| *name != HostKey::LABEL && !value.is_empty());
    wanted.for_each(|(name, value)| labels.set(&Labels::plain(name), value));
    // `list` and `find` go by the first two.
    for (name, value) in [("crabbox", "true"), ("lease", &lease.lease_id), ("provider_key", key_name)] {
        labels.set(name, value);
    }
    labels
}

impl Project {
    fn located(&self, lease: &Identity, machine: Machine) -> Machine {
        Machine { endpoint: self.endpoint(lease, &machine).ok(), ..machine }
    }

    fn labelled(&self, selector: &str) -> Result<Vec<Machine>> {
        self.api.all("servers", &[("label_selector", selector)])?.iter().map(machine).collect()
    }

    /// Asks each location in turn, for as long as the answer is that it has no room.
    fn place(&self, mut order: Value) -> Result<Machine> {
        let (server_type, mut refusals) = (text(&order["server_type"]), Vec::new());
        for location in &self.locations {
            order["location"] = location.as_str().into();
            let failure = match self.api.call("POST", "/servers", Some(&order)) {
                Ok(made) => {
                    let moved = format!("{} has no {server_type}, so it is in {location}", self.locations[0]);
                    (!refusals.is_empty()).then(|| self.api.caller.notify(Notice::Warning(moved)));
                    return machine(&made["server"]).map_err(|it| it.into_kind(ErrorKind::ResultUnknown));
                }
                Err(failure) if failure.error.kind == ErrorKind::NoCapacity => failure,
                Err(failure) => return Err(failure.error),
            };
            refusals.push(format!("{server_type} in {location}: {}", failure.error.cause));
            // A quota is the same everywhere.
            if failure.code == "resource_limit_exceeded" {
                break;
            }
        }
        Err(ErrorKind::NoCapacity.error(refusals.join("; ")))
    }
}

impl Provider for Project {
    fn scope(&self) -> Result<String> {
        Ok(id::fingerprint(&[self.api.base.as_bytes()]))
    }

    fn account(&self) -> Result<Option<String>> {
        self.api.token_digest().map(Some)
    }

    /// This also tries the token before there is a claim, which a bad one could never settle.
    fn admit(&self, lease: &Identity) -> Result<()> {
        match self.api.all("servers", &[("name", &lease.name())])?.is_empty() {
            true => Ok(()),
            false => Err(ErrorKind::Usage.error(format!("Hetzner has a server {} already", lease.name()))),
        }
    }

    fn create(&self, lease: &Identity) -> Result<Machine> {
        let user_data = self.bootstrap.user_data(lease)?;
        let key_name = self.ssh_key.clone().map_or_else(|| keys::register(&self.api, lease), Ok)?;
        let made = self.place(json!({
            "name": lease.name(), "server_type": lease.labels.get("server_type"), "image": self.image,
            "labels": labels(lease, &key_name), "ssh_keys": [key_name], "user_data": user_data,
            "start_after_create": true, "public_net": { "enable_ipv4": true, "enable_ipv6": true },
        }));
        if made.as_ref().is_err_and(|error| error.kind != ErrorKind::ResultUnknown) {
            // If this fails too, the lease's release sweeps again.
            _ = self.sweep(lease);
        }
        made.map(|machine| self.located(lease, machine))
    }

    fn list(&self) -> Result<Vec<Machine>> {
        self.labelled("crabbox=true")
    }

    fn find(&self, lease: &Identity) -> Result<Option<Machine>> {
        let found = if lease.cloud_id.is_empty() {
            self.pick(lease, self.labelled(&format!("lease={}", lease.lease_id))?)?
        } else {
            let answer = self.api.if_present("GET", &api::path("servers", &lease.cloud_id)?)?;
            answer.map(|answer| machine(&answer["server"])).transpose()?
        };
        Ok(found.map(|machine| self.located(lease, machine)))
    }

    fn endpoint(&self, lease: &Identity, machine: &Machine) -> Result<Endpoint> {
        let lacking = || ErrorKind::NotReady.error(format!("{} has no IPv4 address", machine.name));
        Ok(self.bootstrap.endpoint(
            lease,
            machine.metadata["ip"].as_str().ok_or_else(lacking)?,
            &self.folders,
        ))
    }

    fn delete(&self, lease: &Identity) -> Result<()> {
        let had_server = self.api.if_present("DELETE", &api::path("servers", &lease.cloud_id)?)?.is_some();
        // Another project lacks the server too, but only the right one can have the lease's key.
        match keys::remove(&self.api, lease)? || had_server {
            true => Ok(()),
            false => Err(ErrorKind::NotFound.error(format!("this project has no server {}", lease.cloud_id))),
        }
    }

    fn sweep(&self, lease: &Identity) -> Result<()> {
        keys::remove(&self.api, lease).map(drop)
    }

    fn check(&self) -> Result<String> {
        let servers = units::count(self.list()?.len() as u64, "server");
        if let Some(name) = &self.ssh_key
            && self.api.all("ssh_keys", &[("name", name)])?.is_empty()
        {
            let error = ErrorKind::Usage.error(format!("the project has no SSH key {name:?}"));
            return Err(error.hint("correct hetzner.sshKey, or leave it out"));
        }
        Ok(format!("Hetzner answers, with {servers} of ours"))
    }

    fn images(&self) -> Option<&dyn Images> {
        Some(self)
    }

    fn classes(&self) -> BTreeMap<String, Vec<String>> {
        let owned = |types: &[&str]| types.iter().map(|name| name.to_string()).collect();
        prices::CLASSES.into_iter().map(|(class, types)| (class.into(), owned(types))).collect()
    }

    fn hourly_price(&self, server_type: &str) -> Result<Option<Micros>> {
        prices::hourly(&self.api, server_type, &self.locations)
    }

    fn takes_key(&self) -> bool {
        true
    }

    fn takes_host_key(&self) -> bool {
        true
    }

    fn is_idempotent(&self) -> bool {
        false
    }
}
