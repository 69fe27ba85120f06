//! A container on this machine's Docker or podman. It is reached through `exec`, so it needs no sshd.

mod images;

use std::env;
use std::path::Path;
use std::time::SystemTime;

use crabbox_core::labels::Labels;
use crabbox_core::settings::{Setting, Shape};
use crabbox_core::{Context, ErrorKind, Result, id};
use crabbox_link::{Address, Container};
use serde::Deserialize;

use crate::contract::{Adapter, Endpoint, Feature, Identity, Kind, Machine, Provider, Request, Rules};
use crate::images::Images;
use crate::machine::{ARCH, OS};
use crate::program::{CREATE_TIMEOUT, Call};

/// The shell stays as the first process, to reap orphans. It exits at the TTL, which removes the container.
const MAIN: &str = r#"mkdir -p "$1" 2>/dev/null; sleep "$2" & wait"#;

static RUNTIME: Setting = Setting::new(
    "localContainer.runtime",
    Shape::Text,
    "The engine's CLI, in place of docker or else podman",
)
.variable("CRABBOX_LOCAL_CONTAINER_RUNTIME")
.flag("local-container-runtime")
.needs_trust(|name| !matches!(name, "docker" | "podman"));
static IMAGE: Setting =
    Setting::new("localContainer.image", Shape::Text, "The image, which needs only a POSIX shell")
        .default("debian:bookworm")
        .variable("CRABBOX_LOCAL_CONTAINER_IMAGE")
        .flag("local-container-image");
static USER: Setting =
    Setting::new("localContainer.user", Shape::Text, "A user of the image to run as, in place of its own")
        .variable("CRABBOX_LOCAL_CONTAINER_USER")
        .flag("local-container-user");
static WORK_ROOT: Setting =
    Setting::new("localContainer.workRoot", Shape::Text, "The folder in it that holds workspaces")
        .variable("CRABBOX_LOCAL_CONTAINER_WORK_ROOT")
        .flag("local-container-work-root");
static CPUS: Setting = Setting::new("localContainer.cpus", Shape::Text, "A limit on its CPUs")
    .variable("CRABBOX_LOCAL_CONTAINER_CPUS")
    .flag("local-container-cpus");
static MEMORY: Setting =
    Setting::new("localContainer.memory", Shape::Text, "A limit on its memory, such as 8g")
        .variable("CRABBOX_LOCAL_CONTAINER_MEMORY")
        .flag("local-container-memory");
static NETWORK: Setting =
    Setting::new("localContainer.network", Shape::Text, "Its network, in place of the engine's default")
        .variable("CRABBOX_LOCAL_CONTAINER_NETWORK")
        .flag("local-container-network")
        .needs_trust(|name| !matches!(name, "bridge" | "none"));
static SOCKET: Setting = Setting::new(
    "localContainer.dockerSocket",
    Shape::Switch,
    "Mount the engine's socket, which hands it this machine",
)
.default("false")
.variable("CRABBOX_LOCAL_CONTAINER_DOCKER_SOCKET")
.flag("local-container-docker-socket")
.needs_trust(|is_on| is_on == "true");
static VOLUMES: Setting =
    Setting::new("localContainer.volumes", Shape::Words, "Folders to mount, as host:container[:ro]")
        .flag("local-container-volume")
        .needs_trust(|_| true);

pub static ADAPTER: Adapter = Adapter {
    name: "local-container",
    aliases: &["docker", "container", "local-docker"],
    summary: "A container on this machine's Docker or podman",
    guarantee: "The container removes itself at its TTL",
    targets: &["linux"],
    features: &[Feature::FixedLeaseId, Feature::Platforms, Feature::ProviderSnapshot],
    settings: &[&RUNTIME, &IMAGE, &USER, &WORK_ROOT, &CPUS, &MEMORY, &NETWORK, &SOCKET, &VOLUMES],
    variables: &Container::ENGINE_VARIABLES,
    claim_fields: &[],
    implied_by: None,
    kind: Kind::Managed(open),
    rules: Rules { fork: images::fork, ..Rules::USUAL },
};

struct Engine {
    /// With no container named yet.
    route: Container,
    image: String,
    work_root: String,
    options: Vec<String>,
}

fn open(request: &Request) -> Result<Box<dyn Provider>> {
    let settings = request.settings;
    let is_installed = |name| {
        env::split_paths(&env::var_os("PATH").unwrap_or_default()).any(|folder| folder.join(name).is_file())
    };
    let runtime = match settings.text(&RUNTIME)? {
        None | Some("docker") if !is_installed("docker") && is_installed("podman") => "podman",
        given => given.unwrap_or("docker"),
    };
    let variables = request.variables(&ADAPTER);
    // A distribution's name is also that of its image.
    let is_named = |setting| settings.is_given(setting);
    let image =
        settings.text(if is_named(&OS) && !is_named(&IMAGE) { &OS } else { &IMAGE })?.unwrap_or_default();
    if is_named(&IMAGE) && settings.is_flag(&OS) {
        return Err(ErrorKind::Usage
            .error("--os and localContainer.image both name the image")
            .hint("pass --local-container-image"));
    }
    let user = settings.text(&USER)?.map(String::from);
    if image.starts_with('-') {
        return Err(ErrorKind::Usage
            .error(format!("{image:?} is not an image"))
            .hint("correct localContainer.image"));
    }
    let mut options = Vec::from_iter(settings.text(&ARCH)?.map(|arch| format!("--platform=linux/{arch}")));
    for (option, setting) in [("cpus", &CPUS), ("memory", &MEMORY), ("network", &NETWORK), ("user", &USER)] {
        options.extend(
            settings.text(setting)?.filter(|value| *value != "0").map(|value| format!("--{option}={value}")),
        );
    }
    options.extend(settings.words(&VOLUMES)?.iter().map(|volume| format!("--volume={volume}")));
    if settings.approved(&SOCKET)?.switch(&SOCKET) {
        let host = variables.get("DOCKER_HOST").cloned().unwrap_or("unix:///var/run/docker.sock".into());
        let socket =
            host.strip_prefix("unix://").filter(|path| Path::new(path).exists()).ok_or_else(|| {
                ErrorKind::Usage
                    .error(format!("{host} is no socket to mount"))
                    .hint("point DOCKER_HOST at the engine's unix:// socket")
            })?;
        options.push(format!("--volume={socket}:/var/run/docker.sock"));
    }
    let work_root =
        settings.text(&WORK_ROOT)?.or(settings.text(&crate::WORK_ROOT)?).unwrap_or_default().into();
    let route = Container { runtime: runtime.into(), variables, user, id: String::new() };
    Ok(Box::new(Engine { route, image: image.into(), work_root, options }))
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Inspected {
    id: String,
    name: String,
    state: InspectedState,
    config: InspectedConfig,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct InspectedState {
    status: String,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct InspectedConfig {
    image: String,
    labels: Option<Labels>,
}

impl Engine {
    fn call<A: AsRef<str>>(&self, arguments: impl IntoIterator<Item = A>) -> Call {
        let mut command = self.route.engine();
        arguments.into_iter().for_each(|argument| _ = command.arg(argument.as_ref()));
        Call::of(command)
    }

    fn matching(&self, filter: &str) -> Result<Vec<Machine>> {
        let ids = self.call(["ps", "--all", "--quiet", "--no-trunc", "--filter", filter]).output()?;
        let ids = String::from_utf8_lossy(&ids);
        if ids.trim().is_empty() {
            return Ok(Vec::new());
        }
        // This fails if one has gone since, and still describes the others.
        let answer =
            self.call(["container", "inspect"].into_iter().chain(ids.split_whitespace())).answer()?;
        let found: Vec<Inspected> = serde_json::from_slice(&answer.stdout)
            .context(ErrorKind::Provider, || "read the list of containers")?;
        if answer.status.is_err()
            && self
                .call(["ps", "--all", "--quiet", "--filter", filter])
                .output()?
                .split(|&b| b == b'\n')
                .count()
                > found.len() + 1
        {
            answer.status?;
        }
        let machine = |Inspected { id, name, state, config }| Machine {
            cloud_id: id,
            name: name.trim_start_matches('/').into(),
            status: state.status,
            server_type: config.image,
            labels: config.labels.unwrap_or_default(),
            ..Machine::default()
        };
        Ok(found.into_iter().map(machine).collect())
    }
}

impl Provider for Engine {
    fn scope(&self) -> Result<String> {
        Ok(id::fingerprint(&[format!("{} {:?}", self.route.runtime, self.route.variables).as_bytes()]))
    }

    fn create(&self, lease: &Identity) -> Result<Machine> {
        let life = lease
            .labels
            .end_of_life()
            .and_then(|end| end.duration_since(SystemTime::now()).ok())
            .unwrap_or_default();
        let mut call = self.call([
            "run",
            "--detach",
            "--rm",
            "--stop-timeout=0",
            "--entrypoint=sh",
            "--name",
            &lease.name(),
        ]);
        call.command
            .args(lease.labels.0.iter().map(|(name, value)| format!("--label={name}={value}")))
            .args(&self.options);
        let work_root = if self.work_root.starts_with('/') { &self.work_root } else { "/work/crabbox" };
        call.command.args([&self.image, "-c", MAIN, "crabbox", work_root, &(life.as_secs() + 1).to_string()]);
        let printed = Call { timeout: CREATE_TIMEOUT, ..call }.output()?;
        let cloud_id =
            String::from_utf8_lossy(&printed).split_whitespace().last().unwrap_or_default().to_owned();
        if cloud_id.len() < 12 || !cloud_id.bytes().all(|byte| byte.is_ascii_hexdigit()) {
            return Err(
                ErrorKind::ResultUnknown.error(format!("{} run printed no container id", self.route.runtime))
            );
        }
        let (name, status, server_type) = (lease.name(), "running".into(), self.image.clone());
        Ok(Machine { cloud_id, name, status, server_type, ..Machine::default() })
    }

    fn list(&self) -> Result<Vec<Machine>> {
        self.matching("label=crabbox=true")
    }

    fn find(&self, lease: &Identity) -> Result<Option<Machine>> {
        self.pick(lease, self.matching(&format!("label=lease={}", lease.lease_id))?)
    }

    fn endpoint(&self, lease: &Identity, _: &Machine) -> Result<Endpoint> {
        let address = Address::Container(Container { id: lease.cloud_id.clone(), ..self.route.clone() });
        Ok(Endpoint::new(address, &self.work_root))
    }

    fn delete(&self, lease: &Identity) -> Result<()> {
        self.call(["rm", "--force", "--volumes", "--", &lease.cloud_id]).output().map(drop)
    }

    fn images(&self) -> Option<&dyn Images> {
        Some(self)
    }

    fn check(&self) -> Result<String> {
        Ok(format!(
            "{} answers, with {} of ours",
            self.route.runtime,
            crabbox_core::units::count(self.list()?.len() as u64, "container")
        ))
    }
}
