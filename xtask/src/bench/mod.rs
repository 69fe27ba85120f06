//! The benchmark. `docs/performance.md` explains the method.

mod checkpoints;
mod contender;
mod coordinator;
mod leases;
mod project;
mod resources;
mod routes;
mod speed;
mod table;

use std::path::{Path, PathBuf};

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
    Commit,
    Switch,
    SyncPlan,
    Output,
    Memory,
    Checkpoint,
    BigFile,
    Insertion,
    Container,
    List,
    Coordinator,
    Routes,
}

#[derive(Args)]
pub struct Options {
    /// Measure only these cases
    #[arg(long, value_delimiter = ',', value_name = "CASES")]
    only: Vec<Case>,
    /// Sizes of the checkout
    #[arg(long, value_delimiter = ',', default_value = "2000,50000", value_parser = clap::value_parser!(u32).range(100..))]
    files: Vec<u32>,
    /// Measure a clone of this repository, in place of generated checkouts
    #[arg(long, value_name = "PATH", value_parser = existing, conflicts_with = "files")]
    repository: Option<PathBuf>,
    /// Limit the link to this many Mbit/s
    #[arg(long)]
    mbits: Option<u64>,
    /// Leave rsync out, which takes minutes on the largest checkouts
    #[arg(long)]
    alone: bool,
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
    /// Another coordinator to compare with. It is started as ours is, on PostgreSQL
    #[arg(long, value_name = "PATH", value_parser = existing)]
    peer_coordinator: Option<PathBuf>,
    /// Measure this binary, and the coordinator beside it, instead of building them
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
    let program = options.program.clone().unwrap_or_else(crate::build);
    let mut runs = speed::runs_table(&options);
    let (mut duels, mut costs) =
        (Table::new(&["Case", "crabbox", "Standard tool"]), Table::new(&["Case", "Cost"]));
    let own_project = [Case::Output, Case::BigFile, Case::Insertion, Case::Container, Case::List];
    let needs_sizes = |case| !own_project.contains(case) && !matches!(case, Case::Coordinator | Case::Routes);
    if options.only.is_empty() || options.only.iter().any(needs_sizes) {
        let real = options.repository.iter().map(|repository| Project::clone_of(&program, repository));
        let sizes = options.files.iter().filter(|_| options.repository.is_none());
        for project in real.chain(sizes.map(|&files| Project::generate(&program, files))) {
            for &round_trip in &options.round_trip {
                speed::runs(&project, round_trip, &options, &mut runs);
            }
            if options.wants(Case::SyncPlan) {
                speed::sync_plan(&project, &options, &mut duels);
            }
            if options.wants(Case::Checkpoint) {
                checkpoints::archive(&project, &options, &mut duels, &mut costs);
            }
            if options.wants(Case::Memory) {
                resources::many_files(&project, &mut costs);
            }
        }
    }
    for case in own_project.into_iter().filter(|case| options.wants(*case)) {
        let project = || Project::generate(&program, 100);
        match case {
            Case::Output => speed::output(&project(), &options, &mut duels),
            Case::BigFile => resources::big_file(&project(), &mut costs),
            Case::Container => leases::container(&program, &options, &mut duels),
            Case::List => leases::list(&program, &options, &mut costs),
            _ => resources::insertion(&project(), &mut costs),
        }
    }
    print!("{runs}{duels}{costs}");
    let coordinator = program.with_file_name("crabbox-coordinator");
    if options.wants(Case::Coordinator) {
        print!("{}", coordinator::throughput(&coordinator, &options));
    }
    if options.wants(Case::Routes) {
        print!("{}", routes::growth(&coordinator));
    }
}
