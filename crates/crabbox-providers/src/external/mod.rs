//! Machines that the user's own program provides, through a JSON protocol or through argument templates.

mod declared;
mod protocol;
mod reply;
mod template;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::process::Command;

use crabbox_core::money::Micros;
use crabbox_core::settings::{Setting, Shape};
use crabbox_core::{Context, ErrorKind, Result, id};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::contract::{Adapter, Feature, Folders, Kind, Provider, Request, Rules};
use crate::text_of;

/// Each of these can start a program or choose a host.
const fn guarded(key: &'static str, shape: Shape, help: &'static str) -> Setting {
    Setting::new(key, shape, help).needs_trust(|_| true)
}

static COMMAND: Setting = guarded("external.command", Shape::Text, "The program that speaks the protocol")
    .variable("CRABBOX_EXTERNAL_COMMAND")
    .flag("external-command");
static ARGS: Setting = guarded("external.args", Shape::Words, "Its arguments")
    .variable("CRABBOX_EXTERNAL_ARG")
    .flag("external-arg");
static CONFIG: Setting =
    guarded("external.config", Shape::Json, "Any values, passed on to it").flag("external-config-json");
static LIFECYCLE: Setting =
    guarded("external.lifecycle", Shape::Json, "A command for each operation, in place of the protocol");
static CONNECTION: Setting =
    guarded("external.connection", Shape::Json, "How its machines are named and reached");
static WORK_ROOT: Setting =
    Setting::new("external.workRoot", Shape::Text, "The folder on them that holds workspaces")
        .variable("CRABBOX_EXTERNAL_WORK_ROOT")
        .flag("external-work-root");
static IDEMPOTENT: Setting = guarded(
    "external.capabilities.idempotentLeaseId",
    Shape::Switch,
    "Acquiring one lease id twice gives one machine",
)
.default("false")
.variable("CRABBOX_EXTERNAL_IDEMPOTENT_LEASE_ID")
.flag("external-idempotent-lease-id");

static TAKES_KEY: Setting =
    guarded("external.capabilities.leaseKey", Shape::Switch, "It lets in a key that is made for each lease")
        .default("false");
static CLASSES: Setting =
    guarded("external.classes", Shape::Json, "Each class with its machine types, best first");
static PRICES: Setting = guarded("external.prices", Shape::Json, "Each type's price in US dollars an hour");

pub static ADAPTER: Adapter = Adapter {
    name: "external",
    aliases: &["exec-provider"],
    summary: "Machines from a program of your own, reached over SSH",
    guarantee: "None, unless your program ends its machines by itself",
    targets: &["linux", "macos"],
    features: &[Feature::Ssh, Feature::FixedLeaseId, Feature::ExactSlug, Feature::Sizes],
    settings: &[
        &COMMAND,
        &ARGS,
        &CONFIG,
        &LIFECYCLE,
        &CONNECTION,
        &WORK_ROOT,
        &IDEMPOTENT,
        &TAKES_KEY,
        &CLASSES,
        &PRICES,
    ],
    variables: &[],
    claim_fields: &[],
    implied_by: None,
    kind: Kind::Managed(open),
    rules: Rules::USUAL,
};

/// What both forms go by.
struct Setup {
    config: Value,
    checkout: PathBuf,
    folders: Folders,
    takes_key: bool,
    classes: BTreeMap<String, Vec<String>>,
    prices: BTreeMap<String, Micros>,
    work_root: String,
    is_idempotent: bool,
    trusts_output: bool,
    scope: String,
}

fn structure<T: DeserializeOwned>(request: &Request, setting: &Setting) -> Result<Option<T>> {
    let parsed = request.settings.text(setting)?.map(serde_json::from_str).transpose();
    (parsed.context(ErrorKind::Usage, || format!("read {}", setting.key)))
        .map_err(|error| error.hint("docs/external.md shows its form"))
}

fn prices(request: &Request) -> Result<BTreeMap<String, Micros>> {
    let read = |(server_type, price)| Ok::<_, String>((server_type, text_of(&price).parse()?));
    let prices: BTreeMap<String, Value> = structure(request, &PRICES)?.unwrap_or_default();
    prices
        .into_iter()
        .map(read)
        .collect::<Result<_, _>>()
        .context(ErrorKind::Usage, || "read external.prices")
}

fn open(request: &Request) -> Result<Box<dyn Provider>> {
    let (settings, connection) =
        (request.settings, structure::<Value>(request, &CONNECTION)?.unwrap_or_default());
    let (command, arguments) = (settings.text(&COMMAND)?, settings.words(&ARGS)?);
    let (config, lifecycle) = (structure(request, &CONFIG)?.unwrap_or_default(), settings.text(&LIFECYCLE)?);
    let setup = Setup {
        scope: id::fingerprint(&[json!([command, arguments, lifecycle, config]).to_string().as_bytes()]),
        config,
        checkout: request.checkout.into(),
        folders: request.folders.clone(),
        takes_key: settings.approved(&TAKES_KEY)?.switch(&TAKES_KEY),
        classes: structure(request, &CLASSES)?.unwrap_or_default(),
        prices: prices(request)?,
        work_root: settings
            .text(&WORK_ROOT)?
            .or(settings.text(&crate::WORK_ROOT)?)
            .unwrap_or_default()
            .into(),
        is_idempotent: settings.approved(&IDEMPOTENT)?.switch(&IDEMPOTENT),
        trusts_output: connection["ssh"]["trustProviderOutput"] == true,
    };
    match (command, structure(request, &LIFECYCLE)?) {
        (Some(command), None) => protocol::open(setup, command, arguments),
        (None, Some(lifecycle)) => {
            declared::open(setup, lifecycle, structure(request, &CONNECTION)?.unwrap_or_default())
        }
        _ => Err(ErrorKind::Usage
            .error("the external provider needs either external.command or external.lifecycle")
            .hint("docs/external.md shows both forms")),
    }
}

impl Setup {
    /// Relative paths are from the checkout, for as long as that exists.
    fn command(&self, program: &str) -> Command {
        let mut command =
            Command::new(if program.contains('/') { self.checkout.join(program) } else { program.into() });
        command.current_dir(if self.checkout.is_dir() { &self.checkout } else { std::path::Path::new("/") });
        command
    }

    fn require_trust(&self) -> Result<()> {
        let error = ErrorKind::Usage
            .error("the external provider's program would choose the host that gets your files");
        self.trusts_output.then_some(()).ok_or_else(|| {
            error.hint("if you trust it, set external.connection.ssh.trustProviderOutput: true")
        })
    }

    fn repository(&self) -> Value {
        let facts = crabbox_sync::Checkout::find(&self.checkout)
            .and_then(|checkout| checkout.facts())
            .unwrap_or_default();
        let (root, name) = (self.checkout.to_string_lossy(), &facts.name);
        json!({ "root": root, "name": name, "remoteUrl": facts.remote_url, "head": facts.head, "baseRef": facts.base_ref })
    }
}
