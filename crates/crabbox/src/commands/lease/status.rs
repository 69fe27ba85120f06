//! `crabbox status`, `inspect` and `heartbeat`.

use std::thread;
use std::time::{Duration, Instant, SystemTime};

use crabbox_core::labels::Labels;
use crabbox_core::settings::Source;
use crabbox_core::{ErrorKind, Result, units};
use crabbox_leases::{Claim, Sighting};
use crabbox_link::{Address, CHANGED_HOST_KEY, Transport};
use serde::Serialize;
use serde_json::{Value, json};

use super::{claim_of, claim_or_draft};
use crate::args::lease::{Look, Status};
use crate::config::keys;
use crate::project::Project;
use crate::ui::{Ui, or_dash, print_json, print_lines};

const POLL: Duration = Duration::from_secs(5);
/// The state of a lease whose provider has no such machine.
pub const MISSING: &str = "missing";

#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct View {
    pub id: String,
    pub slug: String,
    pub provider: String,
    target: String,
    state: String,
    pub server_id: String,
    pub server_type: String,
    pub host: String,
    pub network: &'static str,
    ssh_host: String,
    ssh_user: String,
    ssh_port: String,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    ssh_fallback_ports: Vec<String>,
    ssh_key: String,
    last_touched_at: String,
    idle_for: String,
    pub idle_timeout: String,
    #[serde(skip_serializing_if = "String::is_empty")]
    pub expires_at: String,
    labels: Labels,
    #[serde(skip_serializing_if = "Value::is_null")]
    provider_metadata: Value,
    has_host: bool,
    ready: bool,
    /// Why it did not let us in.
    #[serde(skip)]
    refusal: Option<String>,
}

impl View {
    pub fn of(claim: &Claim, transport: Option<&Transport>, ready: bool) -> Self {
        let (labels, touched) = (&claim.labels, claim.labels.time("last_touched_at"));
        let idle_for = touched.and_then(|at| SystemTime::now().duration_since(at).ok()).unwrap_or_default();
        let mut view = Self {
            id: claim.lease_id.clone(),
            slug: claim.slug.clone(),
            provider: claim.provider.clone(),
            target: Some(labels.get("target")).filter(|it| !it.is_empty()).unwrap_or("linux").into(),
            state: claim.state().into(),
            server_id: claim.cloud_id.clone(),
            server_type: labels.get("server_type").into(),
            network: "local",
            last_touched_at: touched.map(units::timestamp).unwrap_or_default(),
            idle_for: units::duration(Duration::from_secs(idle_for.as_secs())),
            idle_timeout: labels.idle_timeout().map(units::duration).unwrap_or_default(),
            expires_at: labels.expires_at().map(units::timestamp).unwrap_or_default(),
            labels: labels.clone(),
            has_host: transport.is_some(),
            ready,
            ..Self::default()
        };
        if let Some(Transport::Ssh(ssh)) = transport {
            (view.host, view.ssh_host, view.network) = (ssh.host.clone(), ssh.host.clone(), "public");
            (view.ssh_user, view.ssh_port) = (ssh.user.clone(), ssh.port.clone());
            view.ssh_key = ssh.target.key.clone().unwrap_or_default();
        }
        view
    }

    /// Asks the provider and the machine, and starts nothing.
    fn observe(mut claim: Claim, project: &Project, was_seen: bool) -> Result<Self> {
        let (leases, is_released) = (project.leases(), claim.state() == "released");
        let sighting = (!claim.is_tombstone())
            .then(|| leases.sight(&mut claim, &project.settings, was_seen))
            .transpose()?;
        let Some(Sighting { machine, endpoint }) = sighting.flatten() else {
            let state = if claim.is_ready() { MISSING } else { claim.state() };
            return Ok(Self { state: state.into(), ..Self::of(&claim, None, false) });
        };
        let transport = endpoint.as_ref().map(|endpoint| leases.transport(&claim.lease_id, endpoint));
        // Such a provider may not have fetched the key yet, and another laptop's lease has none here.
        let transport = if machine.is_some() || claim.draft_of.is_some() {
            transport.and_then(Result::ok)
        } else {
            transport.transpose()?
        };
        let check = endpoint.as_ref().and_then(|it| it.ready_check.as_deref()).unwrap_or(":");
        let probed = transport.as_ref().filter(|_| !is_released).map(|transport| transport.probe(check));
        let mut view = Self::of(&claim, transport.as_ref(), matches!(probed, Some(Ok(()))));
        view.refusal = probed.and_then(Result::err).map(|error| error.cause);
        if let Some(endpoint) = endpoint {
            view.ssh_fallback_ports = endpoint.fallback_ports.iter().map(u16::to_string).collect();
            if let (Address::Ssh(target), None) = (endpoint.address, transport) {
                (view.ssh_host, view.host) = (target.host.clone(), target.host);
                (view.has_host, view.network) = (true, "public");
                (view.ssh_user, view.ssh_port) =
                    (target.user.unwrap_or_default(), target.port.unwrap_or(22).to_string());
            }
        }
        if let Some(machine) = machine {
            (view.provider_metadata, view.network) = (machine.metadata, "public");
            view.state = if is_released { view.state } else { machine.status };
        }
        if claim.draft_of.is_some() && !claim.is_brokered() {
            view.id.clone_from(&claim.slug);
            view.labels.0.retain(|name, _| {
                !["lease", "crabbox", "created_by", "created_at", "keep"].contains(&&**name)
            });
        }
        Ok(view)
    }

    pub fn login(&self) -> String {
        if self.ssh_host.is_empty() {
            "-".into()
        } else {
            format!("{}@{}:{}", self.ssh_user, self.ssh_host, self.ssh_port)
        }
    }
}

fn pairs<'a>(fields: impl IntoIterator<Item = (&'a str, &'a str)>) -> Vec<String> {
    fields.into_iter().map(|(name, value)| format!("{name}={}", or_dash(value))).collect()
}

pub fn status(arguments: &Status, mut project: Project, ui: &Ui) -> Result<()> {
    let start = Instant::now();
    project.caller.deadline = arguments.wait.then(|| start + arguments.wait_timeout);
    let (project, mut claim) = (&project, claim_or_draft(arguments.lease.get(), &project, ui)?);
    let mut was_seen = false;
    let view = loop {
        let view = View::observe(claim.clone(), project, was_seen)?;
        was_seen = !view.server_id.is_empty();
        let left = arguments.wait_timeout.saturating_sub(start.elapsed());
        if !arguments.wait
            || view.ready
            || left.is_zero()
            || view.refusal.as_ref().is_some_and(|words| words.contains(CHANGED_HOST_KEY))
            || matches!(&*view.state, MISSING | "released" | "failed")
        {
            break view;
        }
        ui.progress(format!("waiting for {}", claim.slug));
        let pace =
            project.leases().provider(&claim, Some(&project.settings))?.and_then(|provider| provider.pace());
        thread::sleep(pace.map_or(POLL, |pace| pace.interval).min(left));
        claim = claim_or_draft(Some(&view.id), project, ui)?;
    };
    ui.end_progress();
    let [ready, has_host] = [view.ready, view.has_host].map(|it| it.to_string());
    let fields = [
        ("slug", &*view.slug),
        ("provider", &view.provider),
        ("target", &view.target),
        ("windows_mode", ""),
        ("state", &view.state),
        ("type", &view.server_type),
        ("host", &view.host),
        ("pond", view.labels.get("pond")),
        ("network", view.network),
        ("ready", &ready),
        ("has_host", &has_host),
        ("idle_for", &view.idle_for),
        ("idle_timeout", &view.idle_timeout),
        ("expires", &view.expires_at),
    ];
    if arguments.json.is_wanted {
        print_json(&view)
    } else {
        print_lines([format!("{} {}", view.id, pairs(fields).join(" "))])
    }?;
    let reason = view.refusal.unwrap_or(format!("it is {}", view.state));
    let error = ErrorKind::Unreachable.error(format!("{} did not become ready; {reason}", view.slug));
    if arguments.wait && !view.ready { Err(error) } else { Ok(()) }
}

pub fn inspect(arguments: &Look, project: &Project, ui: &Ui) -> Result<()> {
    let view = View::observe(claim_or_draft(arguments.lease.get(), project, ui)?, project, false)?;
    if arguments.json.is_wanted {
        return print_json(&view);
    }
    let (login, fallback_ports) = (view.login(), view.ssh_fallback_ports.join(","));
    let fields = [
        ("id", &*view.id),
        ("slug", &view.slug),
        ("provider", &view.provider),
        ("target", &view.target),
        ("windows_mode", ""),
        ("state", &view.state),
        ("server", &view.server_id),
        ("host", &view.host),
        ("network", view.network),
        ("ssh", &login),
        ("ssh_fallback_ports", &fallback_ports),
        ("idle_for", &view.idle_for),
        ("idle_timeout", &view.idle_timeout),
        ("last_touched", &view.last_touched_at),
        ("expires", &view.expires_at),
    ];
    print_lines(
        pairs(fields)
            .into_iter()
            .chain(view.labels.0.iter().map(|(name, value)| format!("label.{name}={value}"))),
    )
}

pub fn heartbeat(arguments: &Look, project: &Project, ui: &Ui) -> Result<()> {
    let (claim, settings) = (claim_of(arguments.lease.get(), project, ui)?, &project.settings);
    let is_given = matches!(settings.source(&keys::IDLE_TIMEOUT), Some(Source::Flag(_)));
    let idle_timeout = is_given.then(|| settings.duration(&keys::IDLE_TIMEOUT));
    let view =
        View::of(&project.leases().heartbeat(&claim.lease_id, idle_timeout, Some(settings))?, None, true);
    let View { id, slug, provider, state, last_touched_at, idle_timeout, expires_at, .. } = &view;
    if arguments.json.is_wanted {
        return print_json(&json!({
            "id": id, "slug": slug, "provider": provider, "state": state,
            "lastTouchedAt": last_touched_at, "idleTimeout": idle_timeout, "expiresAt": expires_at,
        }));
    }
    let names = ["slug", "provider", "state", "idle_timeout", "last_touched", "expires"];
    let values = [slug, provider, state, idle_timeout, last_touched_at, expires_at].map(String::as_str);
    print_lines([format!("heartbeat lease={id} {}", pairs(names.into_iter().zip(values)).join(" "))])
}
