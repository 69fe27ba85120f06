//! Sealed surroundings for the real `crabbox` binary: a checkout, a private sshd and a relay between them.
//!
//! Everything listens on loopback only, and every function panics on failure.

mod cloud;
mod coordinator;
mod github;
mod hetzner;
mod listener;
mod machine0;
mod outcome;
mod relay;
mod smoke;
mod snapshot;
mod sshd;
mod world;

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::time::{Duration, Instant};
use std::{env, thread};

use rustix::process::{Pid, Signal, kill_process};

pub use cloud::{Cloud, Vendor};
pub use coordinator::{Coordinator, Database};
pub use github::GitHub;
pub use hetzner::{Hetzner, HetznerFault};
pub use machine0::{Account, Fault, Machine0};
pub use outcome::Outcome;
pub use relay::Relay;
pub use smoke::Smoke;
pub use snapshot::{Node, snapshot};
pub use sshd::{Sshd, generate_key};
pub use world::{Runner, World};

pub fn wait_until(what: &str, mut condition: impl FnMut() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(20);
    while !condition() {
        assert!(Instant::now() < deadline, "gave up waiting until {what}");
        thread::sleep(Duration::from_millis(10));
    }
}

fn script(path: PathBuf, text: &str) -> PathBuf {
    fs::write(&path, text).unwrap();
    fs::set_permissions(&path, Permissions::from_mode(0o755)).unwrap();
    path
}

/// The full path of an installed program.
pub fn installed(program: &str) -> PathBuf {
    let path = env::var_os("PATH").unwrap_or_default();
    let folders = env::split_paths(&path).chain(["/usr/sbin".into()]);
    let found = folders.map(|folder| folder.join(program)).find(|path| path.is_file());
    found.unwrap_or_else(|| {
        panic!("{program} is not installed; the README says how to get what the tests need")
    })
}

/// The processes whose command line matches. Patterns name a test's own folder, so these are its own.
pub fn processes(pattern: &str) -> Vec<i32> {
    let found = Outcome::of(std::process::Command::new("pgrep").args(["-f", "--", pattern])).stdout;
    found.lines().map(|pid| pid.parse().unwrap()).collect()
}

/// The process may have exited by now.
pub fn signal(pid: i32, signal: Signal) {
    _ = kill_process(Pid::from_raw(pid).unwrap(), signal);
}

/// Bytes that do not compress, and are the same each time.
pub fn noise(length: usize) -> Vec<u8> {
    let mut bytes = vec![0; length];
    fastrand::Rng::with_seed(1).fill(&mut bytes);
    bytes
}
