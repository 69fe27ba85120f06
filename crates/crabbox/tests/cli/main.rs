//! The real `crabbox` binary, used as a person would. One test binary, because each one costs a link.

mod access;
mod checkpoints;
mod command;
mod config;
mod everyday;
mod evidence;
mod faults;
mod git;
mod guards;
mod hetzner;
mod leases;
mod lifecycle;
mod link;
mod machine0;
mod machines;
mod pull;
mod random;
mod resume;
mod running;
mod ssh;
mod team;
mod tidy;
mod tree;
mod watch;

use crabbox_testkit::{Runner, World};

const CRABBOX: &str = env!("CARGO_BIN_EXE_crabbox");

fn world(runner: Runner) -> World {
    World::new(CRABBOX, runner)
}

/// A number from the environment, with which a seeded test can be run wider.
fn setting(variable: &str, default: u64) -> u64 {
    std::env::var(variable).map_or(default, |value| value.parse().expect("a number"))
}

/// A world names its runner when a test fails in it.
fn on_every_runner(test: impl Fn(&World)) {
    for runner in Runner::ALL {
        test(&world(runner));
    }
}
