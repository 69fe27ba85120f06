//! How a lease's machine is logged in to: with a key of its own, on the port that answers.

use std::fs::{self, DirBuilder};
use std::os::unix::fs::DirBuilderExt;
use std::process::{Command, Stdio};

use crabbox_core::{Context, ErrorKind, Result};
use crabbox_link::{Address, SshTarget, Transport};
use crabbox_providers::Endpoint;

use crate::store::Leases;

impl Leases {
    /// The public half of the lease's key, which is made at the first call and goes with the lease.
    pub(crate) fn public_key(&self, lease_id: &str) -> Result<String> {
        let key = self.folders.lease_key(lease_id);
        let make = || {
            DirBuilder::new().recursive(true).mode(0o700).create(self.folders.keys.join(lease_id))?;
            let public = key.with_added_extension("pub");
            if !public.exists() {
                _ = fs::remove_file(&key);
                let mut keygen = Command::new("ssh-keygen");
                keygen.args(["-q", "-t", "ed25519", "-N", "", "-C", lease_id, "-f"]).arg(&key);
                keygen.stdin(Stdio::null()).stdout(Stdio::null()).status()?;
            }
            fs::read_to_string(public).map(|text| text.trim().into())
        };
        (make().context(ErrorKind::Other, || format!("make the key {}", key.display())))
            .map_err(|error| error.hint("install the OpenSSH client, which has ssh-keygen"))
    }

    /// Of several ports, it takes the first that lets us in, or the one that a live link uses.
    pub fn transport(&self, lease_id: &str, endpoint: &Endpoint) -> Result<Transport> {
        let (Address::Ssh(target), [_, ..]) = (&endpoint.address, &endpoint.fallback_ports[..]) else {
            return endpoint.address.clone().resolve();
        };
        let on = |port| Address::Ssh(SshTarget { port, ..target.clone() }).resolve();
        let ports: Vec<_> =
            [target.port].into_iter().chain(endpoint.fallback_ports.iter().copied().map(Some)).collect();
        let folder = crabbox_link::cache_folder(&self.folders.cache, lease_id);
        let noted = fs::read_to_string(folder.join("port")).unwrap_or_default();
        if let Some(&port) = ports.iter().find(|port| format!("{port:?}") == noted)
            && crabbox_link::is_linked(&self.folders.cache, lease_id)
        {
            return on(port);
        }
        for port in ports {
            let transport = on(port)?;
            match transport.probe(":") {
                // Another port may be another server, so a refusal by this one is the answer.
                Err(error)
                    if !["denied", "verification failed"].iter().any(|it| error.cause.contains(it)) => {}
                _ => {
                    _ = DirBuilder::new().recursive(true).mode(0o700).create(&folder);
                    _ = fs::write(folder.join("port"), format!("{port:?}"));
                    return Ok(transport);
                }
            }
        }
        on(target.port)
    }
}
