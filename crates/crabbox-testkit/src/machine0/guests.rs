//! What is behind the stand-in's machines: a real sshd for each, whose home is its disk.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::{Outcome, Sshd};

pub struct Guests {
    pub(super) folder: PathBuf,
    by_id: BTreeMap<String, Sshd>,
}

fn copy(from: &Path, to: &Path) {
    Outcome::of(Command::new("cp").arg("-aT").args([from, to])).success();
}

impl Guests {
    pub(super) fn new(folder: PathBuf) -> Self {
        Self { folder, by_id: BTreeMap::new() }
    }

    pub fn get(&self, id: &str) -> &Sshd {
        &self.by_id[id]
    }

    pub(super) fn make(&mut self, id: &str, public_key: &Path, snapshot: Option<&str>) {
        let sshd = Sshd::start(&self.folder.join(id), "/bin/sh", public_key);
        snapshot.inspect(|snapshot| copy(&self.folder.join(snapshot), &sshd.home));
        self.by_id.insert(id.into(), sshd);
    }

    pub(super) fn save(&self, id: &str, snapshot: &str) {
        copy(&self.get(id).home, &self.folder.join(snapshot));
    }

    fn host(&self, address: &str) -> PathBuf {
        self.folder.join(format!("hosts/{address}:22"))
    }

    pub(super) fn connect(&self, id: &str, address: &str) {
        fs::write(self.host(address), self.get(id).port().to_string()).unwrap();
    }

    /// It comes back with another host key.
    pub(super) fn disconnect(&self, id: &str, address: &str) {
        _ = fs::remove_file(self.host(address));
        self.by_id.get(id).inspect(|sshd| sshd.replace_host_key());
    }

    pub(super) fn end_all(&mut self) {
        self.by_id.clear();
    }
}
