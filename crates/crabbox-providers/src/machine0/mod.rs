//! Machine0's virtual machines, through its own CLI, which alone knows the credentials.

mod cli;
mod images;
mod keys;
mod machines;
mod sizes;

use std::path::{Path, PathBuf};
use std::time::Duration;

use crabbox_core::money::Micros;
use crabbox_core::settings::{Reach, Setting, Shape};
use crabbox_core::{ErrorKind, Result};
use serde_json::Value;

use self::cli::Cli;
use self::machines::Attempt;
use crate::contract::{
    Adapter, Endpoint, Feature, Identity, Kind, Machine, Pace, Power, Provider, Request, Rules,
};
use crate::images::Images;
use crate::sizes::Size;
use crate::ssh::SSH_KEY;

const DYNAMIC_ROOT: &str = "<dynamic:/home/<resolved-ssh-user>/crabbox>";
const KEY_FOLDER: &str = "SSH_KEY_PATH";

/// The CLI would take one that starts with a dash for an option.
fn is_name(text: &str) -> Result<(), String> {
    if text.starts_with('-') { Err(format!("`{text}` is not a name")) } else { Ok(()) }
}

const fn selector(key: &'static str, help: &'static str) -> Setting {
    Setting::new(key, Shape::Text, help).checked(is_name).reach(Reach::Creation)
}

static CLI: Setting = Setting::new("machine0.cliPath", Shape::Text, "Machine0's CLI")
    .default("machine0")
    .variable("CRABBOX_MACHINE0_CLI")
    .flag("machine0-cli")
    .needs_trust(|name| name != "machine0")
    .reach(Reach::Live);
static IMAGE: Setting = selector("machine0.image", "The image of a new machine")
    .default("ubuntu-24-04-loaded")
    .variable("CRABBOX_MACHINE0_IMAGE")
    .flag("machine0-image");
static IMAGE_VERSION: Setting =
    Setting::new("machine0.imageVersion", Shape::Count, "Its version; 0 is the active one")
        .default("0")
        .variable("CRABBOX_MACHINE0_IMAGE_VERSION")
        .flag("machine0-image-version")
        .clearable()
        .reach(Reach::Creation);
static DESKTOP_IMAGE: Setting =
    selector("machine0.desktopImage", "The image for --desktop, which this version lacks")
        .variable("CRABBOX_MACHINE0_DESKTOP_IMAGE")
        .flag("machine0-desktop-image");
static SIZE: Setting = selector("machine0.size", "Any size of the live catalogue; it beats the class")
    .default("large")
    .variable("CRABBOX_MACHINE0_SIZE")
    .flag("machine0-size");
static REGION: Setting = selector("machine0.region", "The region of a new machine")
    .default("eu")
    .variable("CRABBOX_MACHINE0_REGION")
    .flag("machine0-region");
static KEY: Setting = selector("machine0.key", "A registered SSH key, in place of the account's default")
    .variable("CRABBOX_MACHINE0_KEY")
    .flag("machine0-key");
static WORK_ROOT: Setting =
    Setting::new("machine0.workRoot", Shape::Text, "The folder on it that holds workspaces")
        .default(DYNAMIC_ROOT)
        .variable("CRABBOX_MACHINE0_WORK_ROOT")
        .flag("machine0-work-root")
        .reach(Reach::Live);
static RELEASE_POLICY: Setting =
    Setting::new("machine0.releasePolicy", Shape::Text, "What a release does to the machine")
        .choices(&["destroy", "suspend"])
        .default("destroy")
        .variable("CRABBOX_MACHINE0_RELEASE_POLICY")
        .flag("machine0-release-policy")
        .reach(Reach::Current);
static CREATE_TIMEOUT: Setting = Setting::new(
    "machine0.createTimeout",
    Shape::Duration,
    "How long a create, resume, suspend or snapshot may take",
)
.default("15m")
.variable("CRABBOX_MACHINE0_CREATE_TIMEOUT")
.flag("machine0-create-timeout")
.reach(Reach::Live);
static POLL_INTERVAL: Setting =
    Setting::new("machine0.pollInterval", Shape::Duration, "The pause between two reads while waiting")
        .default("60s")
        .variable("CRABBOX_MACHINE0_POLL_INTERVAL")
        .flag("machine0-poll-interval")
        .reach(Reach::Live);

pub static ADAPTER: Adapter = Adapter {
    name: "machine0",
    aliases: &[],
    summary: "A virtual machine at Machine0, through its CLI",
    guarantee: "None: the machine runs, and is billed, until something releases it",
    targets: &["linux"],
    features: &[
        Feature::Ssh,
        Feature::FixedLeaseId,
        Feature::Sizes,
        Feature::PauseResume,
        Feature::ProviderSnapshot,
    ],
    settings: &[
        &CLI,
        &IMAGE,
        &IMAGE_VERSION,
        &DESKTOP_IMAGE,
        &SIZE,
        &REGION,
        &KEY,
        &WORK_ROOT,
        &RELEASE_POLICY,
        &CREATE_TIMEOUT,
        &POLL_INTERVAL,
    ],
    variables: &[KEY_FOLDER],
    claim_fields: &[],
    implied_by: None,
    kind: Kind::Managed(open),
    rules: Rules {
        sends_once: true,
        longest_name: Some(31),
        cleanup_grace: Some(Duration::from_secs(12 * 3600)),
        sizing: Some(&sizes::SIZING),
        borrowed: &[&SSH_KEY],
        brokering: None,
        fork: images::fork,
    },
};

struct Machine0 {
    cli: Cli,
    /// With no size yet.
    wanted: Attempt,
    /// `None` for the login's home.
    work_root: Option<String>,
    key_folder: PathBuf,
    /// For a machine that Machine0 names no key for.
    generic_key: Option<PathBuf>,
}

fn open(request: &Request) -> Result<Box<dyn Provider>> {
    let (settings, home) = (request.settings, &request.folders.home);
    let text = |setting| Ok::<_, crabbox_core::Error>(settings.text(setting)?.unwrap_or_default().to_owned());
    let pace = Pace {
        timeout: settings.duration(&CREATE_TIMEOUT),
        interval: settings.duration(&POLL_INTERVAL),
        suspends: text(&RELEASE_POLICY)? == "suspend",
    };
    let key_folder = std::env::var(KEY_FOLDER).ok().or(request.variables(&ADAPTER).remove(KEY_FOLDER));
    let key_folder = key_folder.filter(|folder| !folder.trim().is_empty()).map(|folder| {
        let folder = Path::new(folder.trim());
        folder.strip_prefix("~").map_or(request.checkout.join(folder), |rest| home.join(rest))
    });
    let program = text(&CLI)?;
    let program = request.path(&CLI)?.filter(|_| program.contains('/')).unwrap_or(program.into());
    if settings.is_flag(&DESKTOP_IMAGE) {
        let warning = "--machine0-desktop-image counts only with --desktop, which this version lacks";
        request.caller.notify(crabbox_link::Notice::Warning(warning.into()));
    }
    let wanted = Attempt {
        region: text(&REGION)?,
        image: text(&IMAGE)?,
        image_version: settings.count(&IMAGE_VERSION).unwrap_or_default(),
        key: text(&KEY)?,
        ..Attempt::default()
    };
    Ok(Box::new(Machine0 {
        cli: Cli { program, key_folder: key_folder.clone(), pace, caller: request.caller.clone() },
        wanted,
        work_root: Some(text(&WORK_ROOT)?).filter(|root| root != DYNAMIC_ROOT),
        key_folder: key_folder.unwrap_or(home.join(".ssh")),
        generic_key: request.path(&SSH_KEY)?,
    }))
}

impl Provider for Machine0 {
    /// Asking would cost each command a read. `account` does, where it matters.
    fn scope(&self) -> Result<String> {
        Ok(String::new())
    }

    fn account(&self) -> Result<Option<String>> {
        // The answer has personal and billing data, so no error may quote it.
        let answer: Value = self.cli.read(&["whoami"]).unwrap_or_default();
        let unknown = ErrorKind::NotReady.error("`machine0 whoami --json` names no account");
        let id = answer["user"]["id"].as_str().filter(|id| !id.is_empty() && id.trim() == *id);
        id.map(|id| Some(id.into())).ok_or(unknown.hint("run `machine0 login`, or try again later"))
    }

    fn admit(&self, lease: &Identity) -> Result<()> {
        self.check_key()?;
        match self.inventory()?.iter().find(|row| row.name == lease.name()) {
            None => Ok(()),
            Some(row) => {
                let error =
                    ErrorKind::NotFound.error(format!("Machine0 has a machine called {} already", row.name));
                Err(error.hint("a name proves nothing, so inspect it, or use another lease id"))
            }
        }
    }

    fn attempt(&self, server_type: &str) -> Value {
        serde_json::json!(Attempt { size: server_type.into(), ..self.wanted.clone() })
    }

    fn create(&self, lease: &Identity) -> Result<Machine> {
        let (name, Attempt { region, image, image_version, key, .. }) = (lease.name(), &self.wanted);
        let (size, version) = (lease.labels.get("server_type"), image_version.to_string());
        let mut words = vec!["new", &name, "--size", size, "--region", region, "--image", image];
        words.extend((*image_version > 0).then_some(["--image-version", &version]).into_iter().flatten());
        words.extend((!key.is_empty()).then_some(["--key", key]).into_iter().flatten());
        self.cli.send(&words).map_err(|error| match error.kind {
            ErrorKind::ResultUnknown => error,
            _ => error.into_kind(ErrorKind::HalfMade),
        })?;
        self.poll(lease).map_err(|error| error.into_kind(ErrorKind::ResultUnknown))
    }

    fn list(&self) -> Result<Vec<Machine>> {
        Ok(self.inventory()?.iter().map(|row| row.summary()).collect())
    }

    fn pick(&self, lease: &Identity, machines: Vec<Machine>) -> Result<Option<Machine>> {
        Ok(machines.into_iter().find(|machine| machines::is_of(lease, &machine.cloud_id, &machine.name)))
    }

    fn find(&self, lease: &Identity) -> Result<Option<Machine>> {
        self.look_up(lease)
    }

    fn named(&self, name: &str) -> Result<Option<Machine>> {
        let mut lease = Identity::default();
        match machines::is_uuid(name) {
            true => self.look_up(&Identity { cloud_id: name.into(), ..lease }),
            false if !machines::is_machine_name(name) => Ok(None),
            false => {
                lease
                    .labels
                    .0
                    .extend([("provider".into(), ADAPTER.name.into()), (machines::NAME.into(), name.into())]);
                self.poll(&lease).map(Some)
            }
        }
    }

    fn poll(&self, lease: &Identity) -> Result<Machine> {
        self.describe(lease, &lease.name(), None)
    }

    fn endpoint(&self, _: &Identity, machine: &Machine) -> Result<Endpoint> {
        self.prepare_login(machine)
    }

    fn pace(&self) -> Option<Pace> {
        Some(self.cli.pace)
    }

    fn switch(&self, lease: &Identity, wanted: Power) -> Result<()> {
        match wanted {
            Power::Suspended => self.cli.send(&["suspend", &lease.name(), "--yes"]),
            Power::Stopped => self.cli.send(&["stop", &lease.name()]),
            _ => self.cli.send(&["start", &lease.name()]),
        }
    }

    fn delete(&self, lease: &Identity) -> Result<()> {
        self.cli.send(&["rm", &lease.name(), "--yes"])
    }

    fn check(&self) -> Result<String> {
        let (version, machines, sizes) = (self.cli.version()?, self.inventory()?.len(), self.sizes()?.len());
        self.check_key()?;
        Ok(format!(
            "cli=ready auth=ready control_plane=ready inventory=ready ssh_key_prerequisites=checked mutation=false \
             leases={machines} sizes={sizes} runtime=unchecked version={version}"
        ))
    }

    fn sizes(&self) -> Result<Vec<Size>> {
        sizes::read(&self.cli)
    }

    fn hourly_price(&self, server_type: &str) -> Result<Option<Micros>> {
        sizes::price(self.sizes()?, server_type, &self.wanted.region).map(Some)
    }

    fn images(&self) -> Option<&dyn Images> {
        Some(self)
    }

    fn is_idempotent(&self) -> bool {
        false
    }
}
