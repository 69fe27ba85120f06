//! A host that is already there. Nothing is created or deleted, so a lease is only a name for a workspace.

use crabbox_core::settings::{Setting, Shape};
use crabbox_core::{ErrorKind, Result, id};
use crabbox_link::{Address, SshTarget};

use crate::contract::{Adapter, Endpoint, Feature, Kind, Request, Rules, Standing};

const fn text(key: &'static str, variable: &'static str, help: &'static str) -> Setting {
    Setting::new(key, Shape::Text, help).variable(variable)
}

fn is_port(text: &str) -> Result<(), String> {
    crate::port(text).map(drop).map_err(|error| error.cause + " from 1 to 65535")
}

static HOST: Setting = text("static.host", "CRABBOX_STATIC_HOST", "The host or ssh alias to run on")
    .flag("static-host")
    .needs_trust(|_| true);
static USER: Setting =
    text("static.user", "CRABBOX_STATIC_USER", "The login on that host").flag("static-user");
static PORT: Setting =
    text("static.port", "CRABBOX_STATIC_PORT", "Its SSH port").flag("static-port").checked(is_port);
static WORK_ROOT: Setting =
    text("static.workRoot", "CRABBOX_STATIC_WORK_ROOT", "The folder on it that holds workspaces")
        .flag("static-work-root");
static ID: Setting = text("static.id", "CRABBOX_STATIC_ID", "A lease id, in place of one for each checkout")
    .needs_trust(|_| true);
static NAME: Setting = text("static.name", "CRABBOX_STATIC_NAME", "The lease's slug, in place of the host's");
pub(crate) static SSH_USER: Setting =
    text("ssh.user", "CRABBOX_SSH_USER", "The login, unless `static.user` is set");
pub(crate) static SSH_PORT: Setting =
    text("ssh.port", "CRABBOX_SSH_PORT", "The port, unless `static.port` is set")
        .flag("ssh-port")
        .checked(is_port);
pub(crate) static FALLBACK_PORTS: Setting =
    Setting::new("ssh.fallbackPorts", Shape::List, "The ports to try if that one does not answer")
        .variable("CRABBOX_SSH_FALLBACK_PORTS")
        .clearable();
pub(crate) static SSH_KEY: Setting = text("ssh.key", "CRABBOX_SSH_KEY", "The private key to log in with")
    .flag("ssh-key")
    .needs_trust(|_| true);

pub static ADAPTER: Adapter = Adapter {
    name: "ssh",
    aliases: &["static", "static-ssh"],
    summary: "A host that is already there, reached through your own ssh",
    guarantee: "There is no machine to end, and the workspace stays",
    targets: &["linux", "macos"],
    features: &[Feature::Ssh],
    variables: &[],
    claim_fields: &[
        ("staticHost", &HOST),
        ("staticUser", &USER),
        ("staticPort", &PORT),
        ("staticWorkRoot", &WORK_ROOT),
    ],
    settings: &[&HOST, &USER, &PORT, &WORK_ROOT, &ID, &NAME, &SSH_USER, &SSH_PORT, &FALLBACK_PORTS, &SSH_KEY],
    implied_by: Some(&HOST),
    kind: Kind::Standing(resolve),
    rules: Rules::USUAL,
};

fn resolve(request: &Request) -> Result<Standing> {
    let settings = request.settings;
    let either = |own: &Setting, general: &Setting| match settings.text(own)? {
        None => settings.text(general),
        given => Ok(given),
    };
    let host = settings.text(&HOST)?.ok_or_else(|| {
        ErrorKind::Usage
            .error("the ssh provider needs a host")
            .hint("pass --static-host HOST, or set static.host")
    })?;
    let id = match settings.text(&ID)? {
        None => format!("static_{}_{}", id::slug(host), request.checkout_fingerprint()),
        Some(id) if id::is_lease_id(id) => id.to_owned(),
        Some(id) => {
            let error = ErrorKind::Usage.error(format!("static.id {id:?} cannot name a folder"));
            return Err(error.hint("use at most 100 letters, digits, dots, dashes and underscores"));
        }
    };
    let address = Address::Ssh(SshTarget {
        host: host.to_owned(),
        user: either(&USER, &SSH_USER)?.map(String::from),
        port: either(&PORT, &SSH_PORT)?.map(crate::port).transpose()?,
        key: request.path(&SSH_KEY)?.map(|key| key.to_string_lossy().into()),
        known_hosts: request.folders.state.join("known_hosts").to_string_lossy().into(),
        proxy_command: None,
        is_disposable: false,
        host_key: None,
    });
    let endpoint = Endpoint {
        fallback_ports: settings
            .list(&FALLBACK_PORTS)
            .map(|(port, _)| crate::port(port))
            .collect::<Result<_>>()?,
        ..Endpoint::new(address, either(&WORK_ROOT, &crate::WORK_ROOT)?.unwrap_or_default())
    };
    Ok(Standing { lease_id: id, slug: id::slug(settings.text(&NAME)?.unwrap_or(host)), endpoint })
}
