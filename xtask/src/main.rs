//! Development tasks: `cargo xtask --help`.

#![expect(clippy::print_stdout, clippy::print_stderr, reason = "this is a command-line tool")]

mod bench;

use clap::Parser;

#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Measure crabbox beside rsync and ssh, and print Markdown tables
    Bench(bench::Options),
}

fn main() {
    match Task::parse() {
        Task::Bench(options) => bench::run(options),
    }
}
