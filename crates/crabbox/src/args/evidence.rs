//! The flags and commands that keep and show evidence of a run.

use std::collections::BTreeMap;
use std::num::NonZeroUsize;
use std::path::PathBuf;

use clap::builder::{PossibleValuesParser, TypedValueParser};
use clap::{Args, Subcommand};
use crabbox_evidence::State;

use super::RunId;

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
    #[arg(long, value_name = "REMOTE=LOCAL", conflicts_with = "sync_only")]
    pub download: Vec<String>,
    /// Archive the files that match
    #[arg(long, value_name = "GLOB", conflicts_with = "sync_only")]
    pub artifact_glob: Vec<String>,
    /// The same, and fail unless a file matches
    #[arg(long, value_name = "GLOB", conflicts_with = "sync_only")]
    pub require_artifact: Vec<String>,
    /// Send the command's stdout to this file
    #[arg(long, value_name = "FILE", conflicts_with_all = ["sync_only", "detach", "tty"])]
    pub capture_stdout: Option<PathBuf>,
    /// Send its stderr to this file
    #[arg(long, value_name = "FILE", conflicts_with_all = ["sync_only", "detach", "tty"])]
    pub capture_stderr: Option<PathBuf>,
    /// A failure's bundle is always written, and older scripts still ask for it
    #[arg(long, hide = true)]
    capture_on_fail: bool,
    /// If the run passes, describe it in Markdown
    #[arg(long, value_name = "FILE", conflicts_with_all = ["sync_only", "detach"])]
    pub emit_proof: Option<PathBuf>,
    /// The config's template for --emit-proof
    #[arg(long, value_name = "NAME")]
    pub proof_template: Option<String>,
    #[arg(skip)]
    pub proof: ProofTemplate,
    /// If the run passes, write a signed receipt
    #[arg(long, value_name = "FILE", conflicts_with_all = ["sync_only", "detach"])]
    pub attest: Option<PathBuf>,
    /// Sign with this Ed25519 key
    #[arg(long, value_name = "PEM", requires = "attest")]
    pub attest_key: Option<PathBuf>,
    /// Append the timings to a file, or to `default`
    #[arg(long, value_name = "FILE")]
    pub timing_record: Option<PathBuf>,
}

/// An empty field gets the usual wording.
#[derive(Clone, Debug, Default)]
pub struct ProofTemplate {
    pub behavior_addressed: String,
    pub real_environment_tested: String,
    pub exact_steps: String,
    pub observed_result: String,
    pub not_tested: String,
    /// Those of `--preset-var` and `--scenario`.
    pub values: BTreeMap<String, String>,
}

/// The flags here that make no sense in a loop.
pub const NOT_IN_WATCH: &[&str] = &[
    "label",
    "download",
    "capture_stdout",
    "capture_stderr",
    "emit_proof",
    "proof_template",
    "attest",
    "attest_key",
];

#[derive(Subcommand)]
pub enum EvidenceCommand {
    /// List past runs, newest first
    History(Search),
    /// Print a run's recorded output
    Logs {
        #[command(flatten)]
        run: RunId,
        /// Print only this many last lines; 0 is all
        #[arg(long, value_name = "LINES", default_value = "0")]
        tail: usize,
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// List a run's steps and output, with their times
    Events(Events),
    /// Show a run's test results
    Results {
        #[command(flatten)]
        run: RunId,
        /// Show only the failed tests
        #[arg(long)]
        failed_only: bool,
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Show a month's leases, runtime and cost
    Usage(Usage),
    /// Check a receipt from `run --attest`
    Verify {
        /// The receipt's file
        receipt: PathBuf,
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
}

fn states() -> impl TypedValueParser<Value = State> {
    let named =
        |name: String| State::ALL.into_iter().find(|state| state.name() == name).ok_or("no such state");
    PossibleValuesParser::new(State::ALL.map(State::name)).try_map(named)
}

#[derive(Args)]
pub struct Search {
    /// Only runs on this lease, by id or slug
    #[arg(long)]
    pub lease: Option<String>,
    /// Only this owner's
    #[arg(long)]
    pub owner: Option<String>,
    /// Only this organization's
    #[arg(long)]
    pub org: Option<String>,
    /// Only those in this state
    #[arg(long, value_parser = states())]
    pub state: Option<State>,
    /// How many at most
    #[arg(long, default_value = "50")]
    pub limit: NonZeroUsize,
    /// Print JSON
    #[arg(long)]
    pub json: bool,
}

#[derive(Args)]
pub struct Events {
    #[command(flatten)]
    pub run: RunId,
    /// Only those after this number
    #[arg(long, value_name = "SEQ", default_value = "0")]
    pub after: usize,
    /// How many at most
    #[arg(long, default_value = "500")]
    pub limit: NonZeroUsize,
    /// Only those of this type, such as stderr
    #[arg(long = "type", value_name = "TYPE")]
    pub kind: Option<String>,
    /// Only those in this phase, such as command
    #[arg(long)]
    pub phase: Option<String>,
    /// Print JSON
    #[arg(long)]
    pub json: bool,
}

#[derive(Args)]
pub struct Usage {
    /// Whose leases count
    #[arg(long, default_value = "user", value_parser = ["user", "org", "all"])]
    pub scope: String,
    /// The owner, if not you
    #[arg(long)]
    pub user: Option<String>,
    /// The organization, if not yours
    #[arg(long)]
    pub org: Option<String>,
    /// In UTC, if not this one
    #[arg(long, value_name = "YYYY-MM")]
    pub month: Option<String>,
    /// Count the leases that this machine has made, and not the coordinator's
    #[arg(long)]
    pub local: bool,
    /// Print JSON
    #[arg(long)]
    pub json: bool,
}
