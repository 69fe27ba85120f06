//! A server at Hetzner Cloud, made through its HTTP API and reached over SSH.

mod api;
mod images;
mod keys;
mod prices;
mod servers;

use crabbox_api::http::check_base_url;
use crabbox_core::settings::{Reach, Setting, Settings, Shape};
use crabbox_core::{ErrorKind, Result};

use self::api::Api;
use crate::WORK_ROOT;
use crate::bootstrap::{self, Bootstrap};
use crate::contract::{Adapter, Brokering, Feature, Folders, Kind, Provider, Request, Rules};
use crate::machine::{ARCH, OS, asked_type};
use crate::ssh::{FALLBACK_PORTS, SSH_PORT, SSH_USER};

const ENDPOINT: &str = "HCLOUD_ENDPOINT";

const fn text(key: &'static str, variable: &'static str, help: &'static str) -> Setting {
    Setting::new(key, Shape::Text, help).variable(variable).reach(Reach::Creation)
}

static LOCATION: Setting =
    text("hetzner.location", "CRABBOX_HETZNER_LOCATION", "Where a new server is made").default("fsn1");
static IMAGE: Setting =
    text("hetzner.image", "CRABBOX_HETZNER_IMAGE", "An image's name or a snapshot's id, in place of `os`");
static SSH_KEY: Setting = text(
    "hetzner.sshKey",
    "CRABBOX_HETZNER_SSH_KEY",
    "A key of the project to give root, in place of adding one for each lease",
);

static BROKERING: Brokering = Brokering {
    fields: &[
        ("location", &LOCATION),
        ("image", &IMAGE),
        ("os", &OS),
        ("sshUser", &SSH_USER),
        ("sshPort", &SSH_PORT),
        ("sshFallbackPorts", &FALLBACK_PORTS),
        ("workRoot", &WORK_ROOT),
    ],
    missing: || Vec::from_iter(api::token().is_none().then_some("HETZNER_TOKEN")),
    check: || prices::euro().map(drop),
    needs_admin: |field, value| field == "image" && is_id(value),
    billing_period: 3600,
    usual_price: prices::usual,
};

pub static ADAPTER: Adapter = Adapter {
    name: "hetzner",
    aliases: &[],
    summary: "A Linux server at Hetzner Cloud",
    guarantee: "Nothing at Hetzner ends it, so it is billed until this machine or a coordinator deletes it",
    targets: &["linux"],
    features: &[Feature::Ssh, Feature::Sizes, Feature::Platforms, Feature::ProviderSnapshot],
    settings: &[&LOCATION, &IMAGE, &SSH_KEY],
    variables: &[ENDPOINT],
    claim_fields: &[],
    implied_by: None,
    kind: Kind::Managed(open),
    rules: Rules {
        borrowed: &bootstrap::SETTINGS,
        brokering: Some(&BROKERING),
        fork: images::fork,
        ..Rules::USUAL
    },
};

struct Project {
    api: Api,
    /// In the order in which they are tried.
    locations: Vec<String>,
    image: String,
    ssh_key: Option<String>,
    bootstrap: Bootstrap,
    folders: Folders,
}

/// One that is given yields only to another in its country and network zone, and only Germany has two.
fn locations(settings: &Settings) -> Result<Vec<String>> {
    let wanted = settings.text(&LOCATION)?.unwrap_or(LOCATION.default).to_lowercase();
    let others: &[&str] = match wanted.as_str() {
        _ if !settings.is_given(&LOCATION) => &["nbg1", "hel1"],
        "fsn1" => &["nbg1"],
        "nbg1" => &["fsn1"],
        _ => &[],
    };
    Ok([wanted].into_iter().chain(others.iter().map(|other| other.to_string())).collect())
}

fn image(settings: &Settings) -> Result<String> {
    match (settings.text(&IMAGE)?, settings.text(&OS)?.unwrap_or("ubuntu:26.04")) {
        (Some(_), _) if settings.is_flag(&OS) && !settings.is_flag(&IMAGE) => {
            Err(ErrorKind::Usage.error("--os and hetzner.image both name the image").hint("leave one out"))
        }
        (Some(image), _) => Ok(image.into()),
        (None, os @ ("ubuntu:26.04" | "ubuntu:24.04")) => Ok(os.replace(':', "-")),
        (None, os) => Err(ADAPTER
            .lacks(format!("the os {os:?}"))
            .hint("use ubuntu:26.04 or ubuntu:24.04, or set hetzner.image")),
    }
}

fn is_id(name: &str) -> bool {
    name.trim().parse::<u64>().is_ok()
}

/// The type's name decides the price and the architecture, and the classes have only amd64.
fn check_type(settings: &Settings) -> Result<()> {
    if let Some(id) = asked_type(settings)?.filter(|name| is_id(name)) {
        return Err(ErrorKind::Usage
            .error(format!("{id} is a type's id"))
            .hint("give its name, such as cpx22"));
    }
    let is_arm = asked_type(settings)?.is_some_and(|name| name.starts_with("cax"));
    match settings.text(&ARCH)? {
        Some(wanted) if matches!(wanted, "arm64" | "aarch64") != is_arm => Err(ADAPTER
            .lacks(format!("{wanted} on this class or type"))
            .hint("arm64 goes with a --type such as cax31, and amd64 with the others")),
        _ => Ok(()),
    }
}

fn open(request: &Request) -> Result<Box<dyn Provider>> {
    let (settings, variables) = (request.settings, request.variables(&ADAPTER));
    let base =
        variables.get(ENDPOINT).map(|url| url.trim().trim_end_matches('/')).filter(|url| !url.is_empty());
    let base = base.unwrap_or("https://api.hetzner.cloud/v1");
    check_base_url(base).map_err(|cause| ErrorKind::Usage.error(format!("{ENDPOINT}: {cause}")))?;
    check_type(settings)?;
    Ok(Box::new(Project {
        api: Api { base: base.into(), token: api::token(), caller: request.caller.clone() },
        locations: locations(settings)?,
        image: image(settings)?,
        ssh_key: settings.text(&SSH_KEY)?.map(String::from),
        bootstrap: Bootstrap::new(settings)?,
        folders: request.folders.clone(),
    }))
}
