//! The arguments of `crabbox job`.

use clap::builder::PossibleValuesParser;
use clap::{Args, Subcommand};

use super::lease::Json;
use crate::config::named::job::STOP;

#[derive(Subcommand)]
pub enum JobAction {
    /// Show the jobs
    List(Json),
    /// Run a job
    Run(JobRun),
}

#[derive(Args)]
pub struct JobRun {
    /// The job's name
    pub name: String,
    /// Use this live lease, by id or slug
    #[arg(long, value_name = "LEASE")]
    pub id: Option<String>,
    /// When to release the lease; auto releases only one that the job made
    #[arg(long, value_name = "WHEN", ignore_case = true, value_parser = PossibleValuesParser::new(STOP.choices))]
    pub stop: Option<String>,
    /// Run without the hydration that the job asks for
    #[arg(long)]
    pub no_hydrate: bool,
    /// Print the `crabbox run` that the job stands for, and run nothing
    #[arg(long)]
    pub dry_run: bool,
    /// With --dry-run, print JSON
    #[arg(long, requires = "dry_run")]
    pub json: bool,
}
