//! Development tasks: `cargo xtask --help`.

#![expect(clippy::print_stdout, clippy::print_stderr, reason = "this is a command-line tool")]

mod bench;
mod smoke;

use std::env;
use std::path::PathBuf;
use std::process::{Command, ExitCode};

use clap::Parser;

#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Measure crabbox beside rsync and ssh, and print Markdown tables
    Bench(bench::Options),
    /// Make, use and delete a real machine on each provider in CRABBOX_LIVE_PROVIDERS, if CRABBOX_LIVE=1
    Smoke,
}

fn main() -> ExitCode {
    match Task::parse() {
        Task::Bench(options) => bench::run(options),
        Task::Smoke => return smoke::run(),
    }
    ExitCode::SUCCESS
}

/// Returns the release binary.
fn build() -> PathBuf {
    let mut cargo = Command::new(env!("CARGO"));
    let status = cargo
        .args(["build", "--release", "-p", "crabbox", "-p", "crabbox-coordinator"])
        .status()
        .expect("run cargo");
    assert!(status.success(), "the build failed");
    let own = env::current_exe().expect("find the target folder");
    own.ancestors().nth(2).expect("xtask is in target/PROFILE").join("release/crabbox")
}
