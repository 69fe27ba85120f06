//! A command line for each operation, for tools that know nothing of Crabbox.

use std::collections::BTreeMap;
use std::sync::OnceLock;

use crabbox_core::labels::Labels;
use crabbox_core::money::Micros;
use crabbox_core::{Context, ErrorKind, Result, id};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::reply::{Described, Login, endpoint_of};
use super::template::{Values, uses_env};
use super::{Setup, text_of};
use crate::contract::{Endpoint, Identity, Machine, Provider};
use crate::program::{CREATE_TIMEOUT, Call};

const RESOURCE_NAME: &str = "externalResourceName";

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Lifecycle {
    acquire: Operation,
    list: Operation,
    release: Operation,
    resolve: Option<Operation>,
    touch: Option<Operation>,
    cleanup: Option<Operation>,
    doctor: Option<Operation>,
}

#[derive(Clone, Default, Deserialize)]
#[serde(from = "Value")]
struct Template(String);

impl From<Value> for Template {
    fn from(value: Value) -> Self {
        Self(text_of(&value))
    }
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Operation {
    argv: Vec<Template>,
    steps: Vec<Vec<Template>>,
    env: BTreeMap<String, Template>,
    output: Option<Output>,
    name_prefix: String,
    allow_env_argv: bool,
    rollback_on_failure: bool,
}

#[derive(Clone, Copy, PartialEq, Deserialize)]
enum Output {
    #[serde(rename = "json-lease")]
    Lease,
    #[serde(rename = "json-lease-array")]
    Leases,
    #[serde(rename = "json-name-array")]
    Names,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct Connection {
    resource_name: Option<String>,
    cloud_id: Option<String>,
    server_type: String,
    labels: BTreeMap<String, Template>,
    allow_env_resource_name: bool,
    ssh: Login,
}

struct Commands {
    setup: Setup,
    lifecycle: Lifecycle,
    connection: Connection,
    repository: OnceLock<Value>,
}

pub(super) fn open(setup: Setup, lifecycle: Lifecycle, connection: Connection) -> Result<Box<dyn Provider>> {
    let refuse = |cause: &str| Err(ErrorKind::Usage.error(cause).hint("docs/external.md shows the form"));
    let Lifecycle { acquire, list, release, resolve, touch, cleanup, doctor } = &lifecycle;
    let operations: Vec<_> =
        [resolve, touch, cleanup, doctor].into_iter().flatten().chain([acquire, list, release]).collect();
    if operations
        .iter()
        .any(|it| it.argv.is_empty() == it.steps.is_empty() || it.steps.iter().any(Vec::is_empty))
    {
        return refuse("each operation of external.lifecycle needs either argv or steps");
    }
    if !matches!(list.output, Some(Output::Leases | Output::Names)) {
        return refuse("external.lifecycle.list.output must be json-name-array or json-lease-array");
    }
    if connection.ssh.user.is_empty() {
        return refuse("external.connection.ssh.user is missing");
    }
    if resolve.iter().chain([acquire]).any(|it| it.output == Some(Output::Lease)) {
        setup.require_trust()?;
    }
    Ok(Box::new(Commands { setup, lifecycle, connection, repository: OnceLock::new() }))
}

fn parse<T: DeserializeOwned>(output: &[u8], kind: ErrorKind) -> Result<T> {
    serde_json::from_slice(output).context(kind, || "read what the external provider printed")
}

impl Commands {
    fn values(&self, lease: &Identity) -> Result<Values> {
        let Identity { lease_id, slug, cloud_id, labels, public_key, .. } = lease;
        let mut values = Values {
            known: json!({
                "leaseId": lease_id, "leaseIdSlug": id::slug(lease_id), "slug": slug, "name": lease.name(), "id": lease_id,
                "cloudId": cloud_id, "state": labels.get("state"), "keep": labels.is_kept(),
                "serverType": labels.get("server_type"), "sshPublicKey": public_key,
                "reclaim": false, "releaseOnly": false, "force": false, "all": true, "refresh": true, "dryRun": false,
                "repo": self.repository.get_or_init(|| self.setup.repository()), "config": self.setup.config,
            }),
            name_is_from_env: false,
        };
        let template = self.connection.resource_name.as_deref().unwrap_or("{{name}}");
        let opt_in = ("connection.allowEnvResourceName", self.connection.allow_env_resource_name);
        // The stored name holds, as what it was made from may have changed.
        values.known["resourceName"] = match labels.get(RESOURCE_NAME) {
            "" => values.fill(template, Some(opt_in))?.into(),
            stored => stored.into(),
        };
        Ok(Values { name_is_from_env: uses_env(template), ..values })
    }

    fn calls(&self, operation: &Operation, values: &Values) -> Result<Vec<Call>> {
        let call = |words: &Vec<Template>| {
            let fill =
                |word: &Template| values.fill(&word.0, Some(("allowEnvArgv", operation.allow_env_argv)));
            let mut command = self.setup.command(&fill(&words[0])?);
            command.args(words[1..].iter().map(fill).collect::<Result<Vec<_>>>()?);
            for (name, value) in &operation.env {
                command.env(name, values.fill(&value.0, None)?);
            }
            Ok(Call { speaks: true, ..Call::of(command) })
        };
        operation.steps.iter().chain([&operation.argv]).filter(|words| !words.is_empty()).map(call).collect()
    }

    /// Returns what the last step printed.
    fn run(&self, operation: &Operation, values: &Values) -> Result<Vec<u8>> {
        self.calls(operation, values)?.into_iter().try_fold(Vec::new(), |_, call| call.output())
    }

    /// The lease as the templates describe it.
    fn described(&self, lease: &Identity, values: &Values) -> Result<Described> {
        let (connection, name) =
            (&self.connection, values.known["resourceName"].as_str().unwrap_or_default());
        let fill = |template: &str| {
            values.fill(template, Some(("connection.ssh.allowEnv", connection.ssh.allow_env)))
        };
        let ssh = &connection.ssh;
        let port = if ssh.port.is_null() { String::new() } else { fill(&text_of(&ssh.port))? };
        let login = Login {
            user: fill(&ssh.user)?,
            host: fill(if ssh.host.is_empty() { "{{resourceName}}" } else { &ssh.host })?,
            port: port.into(),
            key: fill(&ssh.key)?,
            proxy_command: fill(&ssh.proxy_command)?,
            ready_check: fill(&ssh.ready_check)?,
            ..ssh.clone()
        };
        let labels = connection.labels.iter().map(|(key, value)| Ok((key.clone(), fill(&value.0)?)));
        Ok(Described {
            cloud_id: connection.cloud_id.as_deref().map_or(Ok(name.into()), fill)?,
            server_type: fill(&connection.server_type)?,
            labels: Some(Labels(
                labels.chain([Ok((RESOURCE_NAME.into(), name.into()))]).collect::<Result<_>>()?,
            )),
            status: "ready".into(),
            ssh: Some(login),
            ..Described::of(lease)
        })
    }

    fn answer(
        &self,
        operation: &Operation,
        output: &[u8],
        lease: &Identity,
        templated: Described,
    ) -> Result<Machine> {
        match operation.output {
            Some(Output::Lease) => parse::<Described>(output, ErrorKind::ResultUnknown)?,
            _ => templated,
        }
        .answer_for(lease, &self.setup)
    }
}

impl Provider for Commands {
    fn scope(&self) -> Result<String> {
        Ok(self.setup.scope.clone())
    }

    fn create(&self, lease: &Identity) -> Result<Machine> {
        let (acquire, values) = (&self.lifecycle.acquire, self.values(lease)?);
        // Every template is filled first, so that no mistake in one strands a machine.
        let (calls, described) = (self.calls(acquire, &values)?, self.described(lease, &values)?);
        self.calls(&self.lifecycle.release, &values)?;
        let (mut output, has_steps) = (Vec::new(), calls.len() > 1);
        for (done, call) in calls.into_iter().enumerate() {
            output = Call { timeout: CREATE_TIMEOUT, ..call }.output().map_err(|error| {
                let rolls_back = done > 0 && acquire.rollback_on_failure && !lease.labels.is_kept();
                let made = Identity { cloud_id: described.cloud_id.clone(), ..lease.clone() };
                match has_steps && (done > 0 || error.kind == ErrorKind::ResultUnknown) {
                    _ if rolls_back && self.delete(&made).is_ok() => ErrorKind::Provider.error(error.cause),
                    true => ErrorKind::HalfMade.error(error.cause),
                    false => error,
                }
            })?;
        }
        self.answer(acquire, &output, lease, described)
    }

    fn admit(&self, lease: &Identity) -> Result<()> {
        let name = self.values(lease)?.known["resourceName"].take();
        let own = [lease.lease_id.clone(), id::slug(&lease.lease_id), lease.name()];
        let is_unique = own.iter().any(|own| name.as_str().is_some_and(|name| name.contains(own)));
        if !is_unique && self.find(lease)?.is_some() {
            let error = ErrorKind::Usage.error(format!("the provider has a machine called {name} already"));
            return Err(error.hint("choose another slug, or put {{leaseIdSlug}} in connection.resourceName"));
        }
        Ok(())
    }

    fn list(&self) -> Result<Vec<Machine>> {
        let (list, values) = (&self.lifecycle.list, self.values(&Identity::default())?);
        let output = self.run(list, &values)?;
        if list.output == Some(Output::Leases) {
            return Ok(parse::<Vec<Described>>(&output, ErrorKind::Provider)?
                .into_iter()
                .map(Described::machine)
                .collect());
        }
        let (names, prefix) =
            (parse::<Vec<String>>(&output, ErrorKind::Provider)?, values.fill(&list.name_prefix, None)?);
        Ok(names
            .into_iter()
            .filter(|name| name.starts_with(&prefix))
            .map(|name| Described { name, ..Described::default() }.machine())
            .collect())
    }

    fn pick(&self, lease: &Identity, machines: Vec<Machine>) -> Result<Option<Machine>> {
        let values = self.values(lease)?;
        let is_by_name = self.lifecycle.list.output == Some(Output::Names);
        let is_ours = |machine: &Machine| match lease.cloud_id.as_str() {
            cloud_id if !is_by_name && !cloud_id.is_empty() && self.lifecycle.acquire.output.is_some() => {
                machine.cloud_id == cloud_id
            }
            _ => {
                machine.labels.get("lease") == lease.lease_id || values.known["resourceName"] == *machine.name
            }
        };
        match machines.into_iter().find(is_ours) {
            Some(listed) if self.lifecycle.acquire.output.is_none() => {
                Ok(Some(Machine { name: listed.name, ..self.described(lease, &values)?.machine() }))
            }
            found => Ok(found),
        }
    }

    fn endpoint(&self, lease: &Identity, _: &Machine) -> Result<Endpoint> {
        let (values, absent) = (self.values(lease)?, Operation::default());
        let resolve = self.lifecycle.resolve.as_ref().unwrap_or(&absent);
        let mut templated = self.described(lease, &values)?;
        templated.cloud_id.clone_from(&lease.cloud_id);
        endpoint_of(self.answer(resolve, &self.run(resolve, &values)?, lease, templated)?)
    }

    fn delete(&self, lease: &Identity) -> Result<()> {
        self.run(&self.lifecycle.release, &self.values(lease)?).map(drop)
    }

    fn touch(&self, lease: &Identity) -> Result<()> {
        self.lifecycle.touch.iter().try_for_each(|touch| self.run(touch, &self.values(lease)?).map(drop))
    }

    fn tidy(&self, is_dry_run: bool) -> Result<()> {
        // Most tools have no dry run, so theirs is left out.
        let cleanup = self.lifecycle.cleanup.iter().filter(|_| !is_dry_run);
        cleanup
            .into_iter()
            .try_for_each(|cleanup| self.run(cleanup, &self.values(&Identity::default())?).map(drop))
    }

    fn check(&self) -> Result<String> {
        let doctor = self.lifecycle.doctor.as_ref().unwrap_or(&self.lifecycle.list);
        self.run(doctor, &self.values(&Identity::default())?).map(|_| "its commands answer".into())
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
