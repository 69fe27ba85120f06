//! What is behind the fake's servers: a real sshd for each, set up from its cloud-config. Its home is its disk.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::Value;

use super::shapes::address;
use crate::{Outcome, Sshd, script};

pub(super) struct Guests {
    folder: PathBuf,
    /// With the files that route its ports.
    by_id: BTreeMap<u64, (Sshd, Vec<PathBuf>)>,
    /// Whether a new one lets its login in and never gets to the end of its set-up.
    pub is_stuck: bool,
}

fn copy(from: &Path, to: &Path) {
    Outcome::of(Command::new("cp").arg("-aT").args([from, to])).success();
}

impl Guests {
    pub fn new(folder: &Path) -> Self {
        fs::create_dir_all(folder.join("hosts")).unwrap();
        Self { folder: folder.into(), by_id: BTreeMap::new(), is_stuck: false }
    }

    pub fn boot(&mut self, id: u64, user_data: &str, snapshot: Option<u64>) {
        let config: Value = serde_json::from_str(user_data.strip_prefix("#cloud-config\n").unwrap()).unwrap();
        let file = |end: &str| {
            let mut files = config["write_files"].as_array().unwrap().iter();
            files.find(|it| it["path"].as_str().unwrap().ends_with(end)).unwrap()["content"].as_str().unwrap()
        };
        let (own, key) = (self.folder.join(id.to_string()), self.folder.join(format!("{id}.pub")));
        fs::write(&key, config["users"][0]["ssh_authorized_keys"][0].as_str().unwrap()).unwrap();
        let sshd = Sshd::start(&own, "/bin/sh", &key);
        sshd.set_host_key(config["ssh_keys"]["ed25519_private"].as_str().unwrap());
        snapshot.inspect(|id| copy(&self.folder.join(format!("snapshot-{id}")), &sshd.home));

        // The real ready check runs. The first login makes the work root, so that it is the login's own.
        fs::create_dir(own.join("bin")).unwrap();
        let ready = file("/crabbox-ready").replace("/var/lib/crabbox", own.to_str().unwrap());
        script(own.join("bin/crabbox-ready"), &ready);
        let work_root = config["runcmd"][0].as_array().unwrap().last().unwrap().as_str().unwrap();
        fs::write(own.join("work-root"), if work_root.starts_with('/') { "." } else { work_root }).unwrap();
        let profile = format!("PATH={own:?}/bin:$PATH\nmkdir -p -- \"$HOME/$(cat {own:?}/work-root)\"\n");
        fs::write(sshd.home.join(".profile"), profile).unwrap();
        fs::write(own.join("bootstrapped"), if self.is_stuck { "" } else { "done" }).unwrap();

        let ports = file("/00-crabbox.conf").lines().filter_map(|line| line.strip_prefix("Port "));
        let routes =
            Vec::from_iter(ports.map(|port| self.folder.join(format!("hosts/{}:{port}", address(id)))));
        routes.iter().for_each(|route| fs::write(route, sshd.port().to_string()).unwrap());
        self.by_id.insert(id, (sshd, routes));
    }

    pub fn sshd(&self, id: u64) -> &Sshd {
        &self.by_id[&id].0
    }

    pub fn save(&self, id: u64, snapshot: u64) {
        copy(&self.sshd(id).home, &self.folder.join(format!("snapshot-{snapshot}")));
    }

    pub fn end(&mut self, id: u64) {
        for route in self.by_id.remove(&id).into_iter().flat_map(|guest| guest.1) {
            _ = fs::remove_file(route);
        }
    }
}
