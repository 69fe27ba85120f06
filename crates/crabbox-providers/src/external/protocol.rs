//! One process for each operation, with a JSON request on its input and a JSON reply on its output.

use std::collections::BTreeMap;

use crabbox_core::money::Micros;
use crabbox_core::{Context, ErrorKind, Result};
use serde::Deserialize;
use serde_json::{Value, json};

use super::Setup;
use super::reply::{Described, endpoint_of};
use crate::contract::{Endpoint, Identity, Machine, Provider};
use crate::program::{CALL_TIMEOUT, CREATE_TIMEOUT, Call};

struct Program {
    setup: Setup,
    command: String,
    arguments: Vec<String>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Reply {
    protocol_version: u32,
    error: String,
    message: String,
    lease: Option<Described>,
    leases: Option<Vec<Described>>,
}

pub(super) fn open(setup: Setup, command: &str, arguments: &[String]) -> Result<Box<dyn Provider>> {
    setup.require_trust()?;
    Ok(Box::new(Program { setup, command: command.into(), arguments: arguments.into() }))
}

/// False and empty fields are left out.
fn without_blanks(value: &mut Value) {
    if let Value::Object(fields) = value {
        fields.values_mut().for_each(without_blanks);
        fields
            .retain(|_, value| !(value.is_null() || *value == false || *value == "" || *value == json!({})));
    }
}

fn desired(lease: &Identity) -> Value {
    json!({ "leaseId": lease.lease_id, "slug": lease.slug, "name": lease.name() })
}

impl Program {
    fn ask(&self, operation: &str, mut request: Value) -> Result<Reply> {
        without_blanks(&mut request);
        (request["protocolVersion"], request["operation"]) = (1.into(), operation.into());
        if !self.setup.config.is_null() {
            request["config"] = self.setup.config.clone();
        }
        let mut command = self.setup.command(&self.command);
        command.args(&self.arguments);
        let timeout = if operation == "acquire" { CREATE_TIMEOUT } else { CALL_TIMEOUT };
        let answer =
            Call { input: format!("{request}\n").into(), timeout, speaks: true, ..Call::of(command) }
                .answer()?;
        let reply = serde_json::from_slice::<Reply>(&answer.stdout);
        if let Some(reply) = reply.as_ref().ok().filter(|reply| !reply.error.is_empty()) {
            let kind =
                answer.status.err().map(|error| error.kind).filter(|kind| *kind == ErrorKind::NoCapacity);
            return Err(kind
                .unwrap_or(ErrorKind::Provider)
                .error(format!("the external provider's {operation} failed: {}", reply.error)));
        }
        answer.status?;
        match reply.context(ErrorKind::ResultUnknown, || {
            format!("read the external provider's reply to {operation}")
        })? {
            reply if reply.protocol_version == 1 => Ok(reply),
            _ => Err(ErrorKind::ResultUnknown
                .error(format!("the reply to {operation} lacks \"protocolVersion\": 1"))),
        }
    }

    fn lease(&self, operation: &str, lease: &Identity, request: Value) -> Result<Machine> {
        let described = self.ask(operation, request)?.lease;
        let missing = || ErrorKind::ResultUnknown.error(format!("the reply to {operation} has no lease"));
        described.ok_or_else(missing)?.answer_for(lease, &self.setup)
    }
}

impl Provider for Program {
    fn scope(&self) -> Result<String> {
        Ok(self.setup.scope.clone())
    }

    fn create(&self, lease: &Identity) -> Result<Machine> {
        let request = json!({
            "desired": desired(lease), "keep": lease.labels.is_kept(), "repo": self.setup.repository(),
            "serverType": lease.labels.get("server_type"), "sshPublicKey": lease.public_key,
        });
        self.lease("acquire", lease, request)
    }

    fn list(&self) -> Result<Vec<Machine>> {
        match self.ask("list", json!({ "all": true, "refresh": true }))?.leases {
            None if self.setup.is_idempotent => {
                Err(ErrorKind::Provider.error("the reply to list has no leases array"))
            }
            leases => Ok(leases.into_iter().flatten().map(Described::machine).collect()),
        }
    }

    fn endpoint(&self, lease: &Identity, _: &Machine) -> Result<Endpoint> {
        let request =
            json!({ "id": lease.lease_id, "desired": desired(lease), "repo": self.setup.repository() });
        endpoint_of(self.lease("resolve", lease, request)?)
    }

    fn delete(&self, lease: &Identity) -> Result<()> {
        let Identity { lease_id, slug, cloud_id, .. } = lease;
        let expected =
            json!({ "leaseId": lease_id, "attemptLeaseId": lease_id, "slug": slug, "cloudId": cloud_id });
        self.ask("release", json!({ "lease": Described::of(lease), "expected": expected })).map(drop)
    }

    fn touch(&self, lease: &Identity) -> Result<()> {
        self.ask("touch", json!({ "lease": Described::of(lease), "state": lease.labels.get("state") }))
            .map(drop)
    }

    fn tidy(&self, is_dry_run: bool) -> Result<()> {
        self.ask("cleanup", json!({ "dryRun": is_dry_run })).map(drop)
    }

    fn check(&self) -> Result<String> {
        let message = self.ask("doctor", json!({}))?.message;
        Ok(if message.is_empty() { format!("{} answers", self.command) } else { message })
    }

    fn classes(&self) -> BTreeMap<String, Vec<String>> {
        self.setup.classes.clone()
    }

    fn hourly_price(&self, server_type: &str) -> Result<Option<Micros>> {
        Ok(self.setup.prices.get(server_type).copied())
    }

    fn takes_key(&self) -> bool {
        self.setup.takes_key
    }

    fn is_idempotent(&self) -> bool {
        self.setup.is_idempotent
    }
}
