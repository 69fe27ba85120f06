//! A lease's SSH key in the project. Hetzner mails out a root password for a server that is made without one.

use crabbox_core::labels::FLEET;
use crabbox_core::{ErrorKind, Result};
use serde_json::{Value, json};

use super::api::{self, Api, text};
use crate::bootstrap::bare_key;
use crate::contract::Identity;

fn name(lease: &Identity) -> String {
    format!("crabbox-{}", lease.lease_id.replace('_', "-"))
}

/// Returns the name that the key has there. A project holds each public key once, so that may be another's.
pub(super) fn register(api: &Api, lease: &Identity) -> Result<String> {
    let (name, public_key) = (name(lease), bare_key(&lease.public_key)?);
    let mut labels = json!({ "crabbox": "true", "created_by": "crabbox", "lease": lease.lease_id });
    lease.labels.0.get(FLEET).inspect(|fleet| labels[FLEET] = json!(fleet));
    let body = json!({ "name": name, "public_key": public_key, "labels": labels });
    let Err(failure) = api.call("POST", "/ssh_keys", Some(&body)) else { return Ok(name) };
    if failure.code == "uniqueness_error" || failure.error.kind == ErrorKind::ResultUnknown {
        let is_same = |key: &&Value| bare_key(&text(&key["public_key"])).is_ok_and(|it| it == public_key);
        if let Some(key) = api.all("ssh_keys", &[])?.iter().find(is_same) {
            return Ok(text(&key["name"]));
        }
    }
    // No server has been asked for, and another type would fare no better.
    Err(failure.error.into_kind(ErrorKind::Provider))
}

/// Returns whether the project had it. A key that was not made for this lease stays, whatever its name.
pub(super) fn remove(api: &Api, lease: &Identity) -> Result<bool> {
    let named = api.all("ssh_keys", &[("name", &name(lease))])?;
    let is_its = |labels: &Value| {
        labels["lease"] == *lease.lease_id && text(&labels[FLEET]) == lease.labels.get(FLEET)
    };
    let Some(key) = named.iter().find(|key| is_its(&key["labels"])) else {
        return Ok(false);
    };
    api.if_present("DELETE", &api::path("ssh_keys", &key["id"].to_string())?).map(|_| true)
}
