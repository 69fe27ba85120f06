//! The real `crabbox` binary, used as a person would. One test binary, because each one costs a link.

mod command;
mod config;
mod git;
mod guards;
mod lifecycle;
mod random;
mod running;
mod ssh;
mod tidy;
mod tree;

use crabbox_testkit::{Runner, World};

const CRABBOX: &str = env!("CARGO_BIN_EXE_crabbox");

fn world(runner: Runner) -> World {
    World::new(CRABBOX, runner)
}

/// A world names its runner when a test fails in it.
fn on_every_runner(test: impl Fn(&World)) {
    for runner in Runner::ALL {
        test(&world(runner));
    }
}
