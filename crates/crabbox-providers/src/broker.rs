//! An adapter's machines as a coordinator makes them, with its credentials in place of ours.

use std::time::{Duration, Instant, SystemTime};
use std::{env, fs, thread};

use crabbox_api::http::check_base_url;
use crabbox_api::lease::{
    Cancel, Canceled, Create, Heartbeat, Lease, Leases, OneLease, Readiness, Release, State,
};
use crabbox_api::{Client, Credentials, Failure};
use crabbox_core::labels::Labels;
use crabbox_core::settings::{Setting, Settings, Shape, Value};
use crabbox_core::{Error, ErrorKind, Result, id};
use serde_json::json;

use crate::bootstrap;
use crate::contract::{Adapter, Endpoint, Folders, Identity, Machine, Provider, Request};
use crate::host_key::HostKey;
use crate::machine::{ARCH, CLASS};
use crate::program::CREATE_TIMEOUT;

const fn secret(key: &'static str, variable: &'static str, help: &'static str) -> Setting {
    Setting::new(key, Shape::Text, help).variable(variable).needs_trust(|_| true).secret()
}

pub static URL: Setting = Setting::new("broker.url", Shape::Text, "The coordinator")
    .alias("coordinator")
    .variable("CRABBOX_COORDINATOR")
    .needs_trust(|_| true)
    .checked(check_base_url);
pub static MODE: Setting =
    Setting::new("broker.mode", Shape::Text, "Whether it makes the machines, or is only told of them")
        .default("managed")
        .variable("CRABBOX_COORDINATOR_MODE")
        .choices(&["managed", "registered"]);
pub static TOKEN: Setting =
    secret("broker.token", "CRABBOX_COORDINATOR_TOKEN", "Your token for it").alias("coordinatorToken");
pub static ADMIN_TOKEN: Setting =
    secret("broker.adminToken", "CRABBOX_COORDINATOR_ADMIN_TOKEN", "The token for `crabbox admin`");
static ACCESS_ID: Setting =
    secret("broker.access.clientId", "CRABBOX_ACCESS_CLIENT_ID", "A Cloudflare Access service token's id");
static ACCESS_SECRET: Setting =
    secret("broker.access.clientSecret", "CRABBOX_ACCESS_CLIENT_SECRET", "Its secret");
static ACCESS_TOKEN: Setting =
    secret("broker.access.token", "CRABBOX_ACCESS_TOKEN", "A Cloudflare Access JWT");
pub(crate) static SETTINGS: [&Setting; 7] =
    [&URL, &MODE, &TOKEN, &ADMIN_TOKEN, &ACCESS_ID, &ACCESS_SECRET, &ACCESS_TOKEN];

const TOKEN_COMMAND: &str = "CRABBOX_COORDINATOR_TOKEN_COMMAND";
/// How long a create is repeated for a coordinator that has stopped answering.
const OUTAGE: Duration = Duration::from_secs(90);
const PAUSE: Duration = Duration::from_millis(500);
const SHORT_TIMEOUT: Duration = Duration::from_secs(15);

pub fn credentials(settings: &Settings) -> Result<Credentials> {
    let text = |setting| settings.text(setting).map(|text| text.unwrap_or_default().to_owned());
    let token_command = match env::var(TOKEN_COMMAND).unwrap_or_default().trim() {
        "" => Vec::new(),
        words => serde_json::from_str(words).map_err(|_| {
            ErrorKind::Usage
                .error(format!("{TOKEN_COMMAND} is no JSON list"))
                .hint(r#"write it as ["program", "argument"]"#)
        })?,
    };
    let access = vec![
        ("cf-access-client-id", text(&ACCESS_ID)?),
        ("cf-access-client-secret", text(&ACCESS_SECRET)?),
        ("cf-access-token", text(&ACCESS_TOKEN)?),
    ];
    Ok(Credentials { token: text(&TOKEN)?, token_command, admin_token: text(&ADMIN_TOKEN)?, access })
}

/// The coordinator that the settings name. Nothing is sent to it yet.
pub fn client(settings: &Settings) -> Result<Option<Client>> {
    settings.text(&URL)?.map(|url| Ok(Client::new(url, credentials(settings)?))).transpose()
}

pub fn only_registers(settings: &Settings) -> bool {
    settings.text(&MODE).is_ok_and(|mode| mode == Some("registered"))
}

/// The path of a lease that a user has named.
pub fn lease_path(name: &str) -> String {
    format!("/leases/{}", if id::is_lease_id(name) { name.into() } else { id::slug(name) })
}

/// A coordinator's lease as a machine, with no address to log in to.
pub fn machine(lease: &Lease) -> Machine {
    let (mut labels, time) = (Labels::default(), |time: crabbox_api::Time| (time.0 / 1000).to_string());
    let named = [
        ("lease", &lease.id),
        ("slug", &lease.slug),
        ("target", &lease.target),
        ("class", &lease.class),
        ("owner", &lease.owner),
        ("keep", &lease.keep.to_string()),
        ("created_at", &time(lease.created_at)),
        ("expires_at", &time(lease.expires_at)),
        ("last_touched_at", &time(lease.last_touched_at)),
        ("ttl_secs", &lease.ttl_seconds.to_string()),
    ];
    named.into_iter().for_each(|(name, value)| labels.set(name, value));
    labels.set_idle_timeout(Duration::from_secs(lease.idle_timeout_seconds));
    labels.set_hourly_price(format!("{:.6}", lease.estimated_hourly_usd).parse().ok());
    labels.0.extend(lease.ssh_host_key.clone().map(|key| (HostKey::LABEL.into(), key)));
    Machine {
        cloud_id: lease.cloud_id.clone(),
        name: lease.server_name.clone(),
        status: lease.state.name().into(),
        server_type: lease.server_type.clone(),
        labels,
        metadata: json!({ "ip": lease.host }),
        ..Machine::default()
    }
}

impl Adapter {
    /// The coordinator that is to make its machines.
    pub fn broker(&self, settings: &Settings) -> Result<Option<Client>> {
        if self.rules.brokering.is_none() || only_registers(settings) { Ok(None) } else { client(settings) }
    }

    pub fn open_at(&self, client: Client, request: &Request) -> Result<Box<dyn Provider>> {
        let (settings, fields) = (request.settings, self.rules.brokering.map_or(&[][..], |it| it.fields));
        let text = |setting| settings.text(setting).map(|text| text.unwrap_or_default().to_owned());
        let mut order = Create {
            provider: self.name.into(),
            class: text(&CLASS)?,
            architecture: text(&ARCH)?,
            ..Create::default()
        };
        for (name, setting) in fields.iter().filter(|(_, setting)| settings.is_given(setting)) {
            let value = settings.approved(setting)?.layers(setting).last().map(|(value, _)| match value {
                Value::List(items) => json!(items),
                value => value.to_string().into(),
            });
            order.fields.insert(name.to_string(), value.into());
        }
        Ok(Box::new(Broker { client, order, folders: request.folders.clone() }))
    }
}

struct Broker {
    client: Client,
    /// What all its creates have in common.
    order: Create,
    folders: Folders,
}

impl Broker {
    /// The same for each create of a lease from here, so that any process can repeat or cancel it.
    fn attempt_id(&self, lease: &Identity) -> String {
        let key =
            fs::read(self.folders.lease_key(&lease.lease_id).with_added_extension("pub")).unwrap_or_default();
        let digits = [b"1", b"2", b"3"].map(|part| id::fingerprint(&[part, lease.lease_id.as_bytes(), &key]));
        format!("cat_{:.32}", digits.concat())
    }

    fn get(&self, name: &str) -> Result<Option<Lease>> {
        match self.client.get(&lease_path(name)) {
            Ok(OneLease { lease }) => Ok(Some(lease).filter(|lease| lease.state == State::Active)),
            Err(Failure { status: 404, .. }) => Ok(None),
            Err(failure) => Err(failure.into()),
        }
    }

    fn located(&self, lease: &Lease) -> Result<Machine> {
        let is_plain = |text: &str| {
            !text.starts_with('-')
                && text.bytes().all(|it| it.is_ascii_alphanumeric() || b"._-:".contains(&it))
        };
        if !id::is_lease_id(&lease.id) || !is_plain(&lease.host) || !is_plain(&lease.ssh_user) {
            return Err(
                ErrorKind::Provider.error("the coordinator gives an id, a host or a user that cannot be one")
            );
        }
        let ports = [&lease.ssh_port].into_iter().chain(lease.ssh_fallback_ports.iter().flatten());
        let ports = ports.map(|port| crate::port(port)).collect::<Result<_>>()?;
        let login =
            bootstrap::Bootstrap { user: lease.ssh_user.clone(), work_root: lease.work_root.clone(), ports };
        let mut machine = machine(lease);
        if let Some(key) = machine.labels.0.get_mut(HostKey::LABEL) {
            *key = bootstrap::bare_key(key)?;
        }
        let identity =
            Identity { lease_id: lease.id.clone(), labels: machine.labels.clone(), ..Identity::default() };
        Ok(Machine { endpoint: Some(login.endpoint(&identity, &lease.host, &self.folders)), ..machine })
    }
}

impl Provider for Broker {
    fn coordinator(&self) -> Option<&Client> {
        Some(&self.client)
    }

    fn scope(&self) -> Result<String> {
        Ok(id::fingerprint(&[self.client.url.as_bytes()]))
    }

    /// Its attempt id makes it safe to repeat, which is also how one that is still under way is waited for.
    fn create(&self, lease: &Identity) -> Result<Machine> {
        let label = |name| lease.labels.get(name).to_owned();
        let order = Create {
            lease_id: lease.lease_id.clone(),
            create_attempt_id: self.attempt_id(lease),
            slug: lease.slug.clone(),
            ssh_public_key: lease.public_key.clone(),
            target: label("target"),
            profile: label("profile"),
            server_type: label("server_type"),
            server_type_explicit: !label("server_type").is_empty(),
            ttl_seconds: label("ttl_secs").parse().unwrap_or(0),
            idle_timeout_seconds: label("idle_timeout_secs").parse().unwrap_or(0),
            keep: lease.labels.is_kept(),
            ..self.order.clone()
        };
        let (client, start, mut failing_since) =
            (self.client.with_timeout(CREATE_TIMEOUT), Instant::now(), None);
        let is_outage = |failure: &Failure| failure.may_pass() && failure.status != 500;
        for attempt in 0.. {
            match client.send("POST", "/leases", &order) {
                Ok(OneLease { lease: made }) if made.id != lease.lease_id => break,
                Ok(OneLease { lease: made }) if made.state == State::Active => return self.located(&made),
                Ok(_) if start.elapsed() < CREATE_TIMEOUT => failing_since = None,
                Ok(_) => break,
                Err(failure) if attempt == 0 && failure.error.kind == ErrorKind::Unreachable => {
                    return Err(failure.error.into_kind(ErrorKind::Other));
                }
                Err(failure) if !is_outage(&failure) => return Err(failure.into()),
                Err(failure) if failing_since.get_or_insert_with(Instant::now).elapsed() > OUTAGE => {
                    return Err(failure.error.into_kind(ErrorKind::HalfMade));
                }
                Err(_) => {}
            }
            thread::sleep(PAUSE);
        }
        Err(ErrorKind::HalfMade.error(format!("the coordinator has not made lease {}", lease.lease_id)))
    }

    fn list(&self) -> Result<Vec<Machine>> {
        let Leases { leases } = self.client.get("/leases?state=active&limit=500")?;
        Ok(leases.iter().filter(|lease| lease.provider == self.order.provider).map(machine).collect())
    }

    fn find(&self, lease: &Identity) -> Result<Option<Machine>> {
        self.named(&lease.lease_id)
    }

    fn named(&self, name: &str) -> Result<Option<Machine>> {
        self.get(name)?
            .filter(|lease| lease.provider == self.order.provider)
            .map(|lease| self.located(&lease))
            .transpose()
    }

    fn endpoint(&self, _: &Identity, machine: &Machine) -> Result<Endpoint> {
        machine
            .endpoint
            .clone()
            .ok_or_else(|| ErrorKind::NotReady.error(format!("{} has no address", machine.name)))
    }

    /// Once the coordinator has answered, the deletion is its duty.
    fn delete(&self, lease: &Identity) -> Result<()> {
        let (client, path) = (self.client.with_timeout(SHORT_TIMEOUT), lease_path(&lease.lease_id));
        if lease.cloud_id.is_empty() {
            let cancel = Cancel { create_attempt_id: self.attempt_id(lease) };
            return Ok(client
                .send::<Canceled>("POST", &format!("{path}/cancel-create"), &cancel)
                .map(drop)?);
        }
        let release = Release { expected_provider: self.order.provider.clone(), delete: Some(true) };
        match client.send::<OneLease>("POST", &format!("{path}/release"), &release) {
            // Until its TTL, this may only mean that we are asking as somebody else.
            Err(Failure { status: 404, .. })
                if lease.labels.end_of_life().is_some_and(|end| end < SystemTime::now()) =>
            {
                Ok(())
            }
            Err(failure @ Failure { status: 404, .. }) => {
                Err(Error::from(failure).hint("ask as its owner; see `crabbox whoami`"))
            }
            released => Ok(released.map(drop)?),
        }
    }

    fn touch(&self, lease: &Identity) -> Result<()> {
        let idle_timeout_seconds = lease.labels.get("idle_timeout_secs").parse().ok();
        let beat = Heartbeat {
            expected_provider: self.order.provider.clone(),
            idle_timeout_seconds,
            telemetry: None,
        };
        let path = format!("{}/heartbeat", lease_path(&lease.lease_id));
        Ok(self.client.with_timeout(SHORT_TIMEOUT).send::<OneLease>("POST", &path, &beat).map(drop)?)
    }

    fn check(&self) -> Result<String> {
        let Readiness { configured, message, .. } =
            self.client.get(&format!("/providers/{}/readiness", self.order.provider))?;
        if configured {
            Ok(format!("{} answers: {message}", self.client.url))
        } else {
            Err(ErrorKind::Provider.error(message))
        }
    }

    fn takes_key(&self) -> bool {
        true
    }
}
