//! The benchmark. `docs/performance.md` explains the method.

mod contender;
mod memory;
mod project;
mod speed;
mod table;

use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;

use clap::{Args, ValueEnum};

use project::Project;
use table::Table;

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Case {
    Cold,
    Unchanged,
    #[value(name = "1-edit")]
    OneEdit,
    #[value(name = "100-edits")]
    HundredEdits,
    SyncPlan,
    Output,
    Memory,
    BigFile,
}

#[derive(Args)]
pub struct Options {
    /// Measure only these cases
    #[arg(long, value_delimiter = ',', value_name = "CASES")]
    only: Vec<Case>,
    /// Sizes of the checkout
    #[arg(long, value_delimiter = ',', default_value = "2000,50000", value_parser = clap::value_parser!(u32).range(100..))]
    files: Vec<u32>,
    /// Round trips, in milliseconds
    #[arg(long, value_delimiter = ',', default_value = "0,50", value_name = "MS")]
    round_trip: Vec<u64>,
    /// Runs behind each median
    #[arg(long, default_value = "7", value_parser = clap::value_parser!(u32).range(1..))]
    repeats: u32,
    /// The same for cold runs, which are slow
    #[arg(long, default_value = "3", value_parser = clap::value_parser!(u32).range(1..))]
    cold_repeats: u32,
    /// Another crabbox binary to compare with
    #[arg(long, value_name = "PATH", value_parser = existing)]
    peer: Option<PathBuf>,
    /// Measure this binary instead of building one
    #[arg(long, value_name = "PATH", value_parser = existing)]
    program: Option<PathBuf>,
}

impl Options {
    fn wants(&self, case: Case) -> bool {
        self.only.is_empty() || self.only.contains(&case)
    }
}

fn existing(path: &str) -> std::io::Result<PathBuf> {
    Path::new(path).canonicalize()
}

pub fn run(options: Options) {
    let program = options.program.clone().unwrap_or_else(build);
    let mut times = speed::table(&options);
    let mut peaks = Table::new(&["Peak memory", "Laptop", "Runner"]);
    let on_projects =
        [Case::Cold, Case::Unchanged, Case::OneEdit, Case::HundredEdits, Case::SyncPlan, Case::Memory];
    if on_projects.into_iter().any(|case| options.wants(case)) {
        for &files in &options.files {
            let project = Project::generate(&program, files);
            for &round_trip in &options.round_trip {
                speed::runs(&project, round_trip, &options, &mut times);
            }
            if options.wants(Case::SyncPlan) {
                speed::sync_plan(&project, &options, &mut times);
            }
            if options.wants(Case::Memory) {
                memory::many_files(&project, &mut peaks);
            }
        }
    }
    if options.wants(Case::Output) {
        speed::output(&Project::generate(&program, 100), &options, &mut times);
    }
    if options.wants(Case::BigFile) {
        memory::big_file(&Project::generate(&program, 100), &mut peaks);
    }
    print!("{times}{peaks}");
}

fn build() -> PathBuf {
    let mut cargo = Command::new(env!("CARGO"));
    let status = cargo.args(["build", "--release", "--package", "crabbox"]).status().expect("run cargo");
    assert!(status.success(), "the build failed");
    let own = env::current_exe().expect("find the target folder");
    own.ancestors().nth(2).expect("xtask is in target/PROFILE").join("release/crabbox")
}
