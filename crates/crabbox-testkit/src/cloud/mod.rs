//! A world whose provider makes machines, with a saboteur between Crabbox and it.

use std::fs;
use std::path::Path;
use std::process::Command;
use std::sync::OnceLock;

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::{Hetzner, Machine0, Outcome, Runner, Sshd, World, installed, processes, script, signal};

const IMAGE: &str = "localhost/crabbox-test:1";
/// Hosts differ in their limits and cgroups. These settings work on the strictest.
const CONTAINERS_CONF: &str = "[engine]\nruntime = \"runc\"\nevents_logger = \"none\"\n\
    [containers]\ndefault_ulimits = [\"nofile=1024:1024\", \"nproc=4096:4096\"]\n";

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Vendor {
    /// Real podman.
    Container,
    /// The example adapter, with a real sshd as each machine.
    Protocol,
    /// A stand-in for a vendor's CLI, likewise.
    Declared,
    /// A stand-in for Machine0's CLI, with an sshd for each machine.
    Machine0,
    /// A fake of Hetzner's API, likewise.
    Hetzner,
}

pub struct Cloud {
    /// First, so that its guests stop before their files go.
    machine0: Option<Machine0>,
    hetzner: Option<Hetzner>,
    pub world: World,
    pub vendor: Vendor,
    /// The user's config, as it was last written.
    pub config: Value,
}

/// Busybox alone, so that no registry is needed.
fn ensure_image() {
    static IS_MADE: OnceLock<()> = OnceLock::new();
    IS_MADE.get_or_init(|| {
        let make = r#"podman image exists "$1" && exit; cd "$(mktemp -d)"; mkdir bin root; mkdir -m 1777 tmp; cp "$2" bin
            for name in $(bin/busybox --list); do [ -e "bin/$name" ] || ln -s busybox "bin/$name"; done
            tar -cf - . | podman import --change ENV=PATH=/bin --change ENV=HOME=/root - "$1"; rm -r "$PWD""#;
        Outcome::of(Command::new("sh").args(["-ec", make, "sh", IMAGE]).arg(installed("busybox"))).success();
    });
}

impl Cloud {
    pub const VENDORS: [Vendor; 5] =
        [Vendor::Container, Vendor::Protocol, Vendor::Declared, Vendor::Machine0, Vendor::Hetzner];

    pub fn new(program: impl AsRef<Path>, vendor: Vendor) -> Self {
        let mut world =
            World::new(program, if vendor == Vendor::Container { Runner::Local } else { Runner::Ssh });
        world.forget_provider();
        let (root, boxes) = (world.root.clone(), world.root.join("boxes"));
        fs::create_dir(&boxes).unwrap();
        let saboteur = script(root.join("saboteur"), include_str!("saboteur.sh"));
        let hetzner = (vendor == Vendor::Hetzner).then(|| Hetzner::start(&root.join("hetzner"), true));
        if let Some(hetzner) = &hetzner {
            hetzner.route(&world);
            world.set_variable("HCLOUD_ENDPOINT", hetzner.endpoint());
            world.set_variable("HCLOUD_TOKEN", Hetzner::TOKEN);
        }
        let ssh = || json!({ "host": "127.0.0.1", "user": Sshd::USER, "port": world.relay().port(), "trustProviderOutput": true });
        let config = match vendor {
            Vendor::Container => {
                ensure_image();
                let conf = script(root.join("containers.conf"), CONTAINERS_CONF);
                // The engine's own storage is in the real home, unless it is root's.
                let real = ["HOME", "XDG_RUNTIME_DIR"]
                    .map(|name| format!("{name}={:?}", std::env::var(name).unwrap_or_default()));
                let podman =
                    format!("#!/bin/sh\n{} CONTAINERS_CONF={conf:?} exec podman \"$@\"\n", real.join(" "));
                let podman = script(root.join("bin/engine"), &podman);
                let runtime = script(
                    root.join("runtime"),
                    &format!("#!/bin/sh\nexec {saboteur:?} {root:?} {podman:?} \"$@\"\n"),
                );
                json!({ "provider": "docker", "localContainer": { "runtime": runtime, "image": IMAGE, "network": "none" } })
            }
            Vendor::Machine0 => {
                let cli = script(
                    root.join("cli"),
                    &format!("#!/bin/sh\nexec {saboteur:?} {root:?} machine0 \"$@\"\n"),
                );
                json!({ "provider": "machine0", "machine0": { "cliPath": cli, "size": "large", "workRoot": "crabbox", "pollInterval": "30ms" } })
            }
            Vendor::Hetzner => {
                json!({ "provider": "hetzner", "ssh": { "user": Sshd::USER }, "workRoot": "crabbox" })
            }
            Vendor::Protocol => {
                let example =
                    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../examples/external/one-host.sh");
                json!({ "provider": "external", "external": {
                    "command": saboteur, "args": [root, example], "config": { "inventory": boxes, "ssh": ssh() }, "workRoot": "crabbox",
                    "connection": { "ssh": { "trustProviderOutput": true } }, "capabilities": { "idempotentLeaseId": true },
                } })
            }
            Vendor::Declared => {
                let tool = script(root.join("boxctl"), include_str!("boxctl.sh"));
                let call = |verb| json!({ "argv": [saboteur, root, tool, verb, "{{resourceName}}"], "env": { "BOXES": "{{config.boxes}}" } });
                let mut list = call("ls");
                list["output"] = "json-name-array".into();
                json!({ "provider": "external", "external": {
                    "lifecycle": { "acquire": call("new"), "release": call("rm"), "list": list }, "config": { "boxes": boxes },
                    "connection": { "resourceName": "{{leaseId}}", "ssh": ssh() }, "workRoot": "crabbox",
                } })
            }
        };
        let mut cloud = Self {
            machine0: (vendor == Vendor::Machine0).then(|| Machine0::start(&world)),
            hetzner,
            world,
            vendor,
            config,
        };
        // It marks this world's machines among those of the tests that run beside it. Hetzner has real classes.
        if vendor != Vendor::Hetzner {
            cloud.config["class"] = cloud.mark().into();
        }
        cloud.save_config();
        cloud
    }

    pub fn machine0(&self) -> &Machine0 {
        self.machine0.as_ref().expect("another vendor has no such account")
    }

    pub fn hetzner(&self) -> &Hetzner {
        self.hetzner.as_ref().expect("another vendor has no such project")
    }

    fn mark(&self) -> String {
        self.world.root.file_name().unwrap().to_str().unwrap().into()
    }

    pub fn save_config(&self) {
        let folder = self.world.home.join(".config/crabbox");
        fs::create_dir_all(&folder).unwrap();
        fs::write(folder.join("config.yaml"), self.config.to_string()).unwrap();
    }

    /// `step` is `create`, `list` or `delete`. A fault that ends in `once` passes by itself, and an empty one is none.
    pub fn sabotage(&self, step: &str, fault: &str) {
        match &self.hetzner {
            Some(hetzner) => hetzner.sabotage(step, fault),
            None => fs::write(self.world.root.join(step), fault).unwrap(),
        }
    }

    pub fn calls(&self, step: &str) -> usize {
        if let Some(hetzner) = &self.hetzner {
            return Hetzner::calls_of(step).iter().map(|start| hetzner.calls(start)).sum();
        }
        fs::read_to_string(self.world.root.join("calls"))
            .unwrap_or_default()
            .lines()
            .filter(|call| *call == step)
            .count()
    }

    /// What the provider itself has, by the ids that delete them.
    pub fn machines(&self) -> Vec<String> {
        let listing = match self.vendor {
            Vendor::Container => format!("engine ps -aq --filter label=class={}", self.mark()),
            Vendor::Machine0 => {
                let name = |machine: &Value| machine["name"].as_str().unwrap().into();
                return self.machine0().with(|account| account.machines.iter().map(name).collect());
            }
            Vendor::Hetzner => {
                return self.hetzner().servers().iter().map(|it| it["id"].to_string()).collect();
            }
            _ => "ls ../boxes".into(),
        };
        self.world.sh(&listing).lines().map(String::from).collect()
    }

    /// As if by the provider's own console.
    pub fn delete(&self, machine: &str) {
        self.world.sh(&match self.vendor {
            Vendor::Container => format!("engine rm -f {machine}"),
            Vendor::Machine0 => format!("machine0 rm {machine} --yes"),
            Vendor::Hetzner => return self.hetzner().remove_server(machine.parse().unwrap()),
            _ => format!("rm ../boxes/{machine}"),
        });
    }

    pub fn claims(&self) -> Vec<Value> {
        let listing = Outcome::of(&mut self.world.crabbox(&["claims", "list", "--json"])).success().stdout;
        serde_json::from_value(serde_json::from_str::<Value>(&listing).unwrap()["claims"].take()).unwrap()
    }

    pub fn wardens(&self) -> Vec<i32> {
        processes(&format!("background-warden .* {}/", self.world.home.display()))
    }
}

impl Drop for Cloud {
    #[expect(clippy::print_stderr, reason = "the test harness shows it beside the failure")]
    fn drop(&mut self) {
        let couriers = processes(&format!("background-courier .* {}/", self.world.home.display()));
        self.wardens().into_iter().chain(couriers).for_each(|pid| signal(pid, Signal::KILL));
        if self.vendor == Vendor::Container {
            let remove =
                format!("engine ps -aq --filter label=class={} | xargs -r engine rm -f", self.mark());
            _ = self.world.command("sh").args(["-c", &remove]).output();
        }
        if std::thread::panicking() {
            eprintln!("failed on the {:?} vendor", self.vendor);
        }
    }
}
