//! The flags and commands that keep and show evidence of a run.

use clap::{Args, Subcommand};

#[derive(Args, Clone)]
#[command(next_help_heading = "Evidence")]
pub struct Evidence {
    /// Name the run in its history
    #[arg(long, value_name = "TEXT")]
    pub label: Option<String>,
    /// Read test results from these JUnit files
    #[arg(long, value_name = "PATHS", value_delimiter = ',')]
    pub junit: Vec<String>,
    /// Copy a file back afterwards
    #[arg(long, value_name = "REMOTE=LOCAL")]
    pub download: Vec<String>,
    /// Archive the files that match
    #[arg(long, value_name = "GLOB")]
    pub artifact_glob: Vec<String>,
    /// Fail unless a file matches
    #[arg(long, value_name = "GLOB")]
    pub require_artifact: Vec<String>,
    /// The config's template for --emit-proof
    #[arg(long, value_name = "NAME")]
    pub proof_template: Option<String>,
}

#[derive(Subcommand)]
pub enum EvidenceCommand {}

/// The flags here that make no sense in a loop.
pub const NOT_IN_WATCH: &[&str] = &["label", "download", "proof_template"];
