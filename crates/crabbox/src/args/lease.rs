//! The arguments of the commands that make, use and end leases.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use clap::{Args, Subcommand, ValueEnum};
use crabbox_core::units;

/// Which lease a run uses, and what becomes of it.
#[derive(Args, Default)]
#[command(next_help_heading = "Lease")]
pub struct Terms {
    /// Use this live lease, by id or slug, and leave it running
    #[arg(long, value_name = "LEASE", conflicts_with_all = ["slug", "reuse"])]
    pub id: Option<String>,
    /// Use this checkout's matching lease or make one; it is released when idle
    #[arg(long, conflicts_with_all = ["keep", "keep_on_failure", "stop_after"])]
    pub reuse: bool,
    /// With `reuse`, for a lease that is released like one but is always new.
    #[arg(skip)]
    pub must_be_new: bool,
    /// Keep a new lease afterwards
    #[arg(long)]
    pub keep: bool,
    /// Whether `keep` is only the command's default.
    #[arg(skip)]
    pub is_keep_implied: bool,
    /// Keep it if the run fails
    #[arg(long)]
    pub keep_on_failure: bool,
    /// When to release the lease, whatever the other flags say
    #[arg(long, value_name = "WHEN")]
    pub stop_after: Option<StopAfter>,
    /// A name for a new lease
    #[arg(long)]
    pub slug: Option<String>,
    /// Write the ids of a lease that stays to this file, as JSON
    #[arg(long, value_name = "FILE")]
    pub lease_output: Option<PathBuf>,
    /// Take over a lease that another checkout has claimed
    #[arg(long)]
    pub reclaim: bool,
}

impl Terms {
    /// For a new lease that goes unless its preparation succeeds, and then too unless it is to be kept.
    pub fn on_probation(keep: bool) -> Self {
        Self { stop_after: keep.then_some(StopAfter::Failure), ..Self::default() }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum StopAfter {
    Always,
    Success,
    Failure,
    Never,
}

/// Without one, this checkout's only lease is meant.
#[derive(Args)]
#[group(multiple = false)]
pub struct LeaseName {
    /// The lease's id or slug
    lease: Option<String>,
    /// The same, as a flag
    #[arg(long, value_name = "LEASE")]
    id: Option<String>,
}

impl LeaseName {
    pub fn get(&self) -> Option<&str> {
        self.lease.as_deref().or(self.id.as_deref())
    }
}

#[derive(Args)]
pub struct Json {
    /// Print JSON
    #[arg(long = "json")]
    pub is_wanted: bool,
}

#[derive(Args)]
pub struct Warmup {
    /// A name for the lease
    #[arg(long)]
    pub slug: Option<String>,
    /// Use this id, so that repeating the command gives the same lease
    #[arg(long, value_name = "ID")]
    pub lease_id: Option<String>,
    /// Keep it until it is stopped, as by default; with =false it is released when idle
    #[arg(long, num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    pub keep: Option<bool>,
    /// Take over a lease that another checkout has claimed
    #[arg(long)]
    pub reclaim: bool,
    /// Print timings as one line of JSON on standard error
    #[arg(long)]
    pub timing_json: bool,
    #[command(flatten)]
    pub json: Json,
}

#[derive(Args)]
pub struct Prewarm {
    /// A name for the lease
    #[arg(long)]
    pub slug: Option<String>,
    /// Shell text that must succeed there, or the lease is released
    #[arg(long, value_name = "TEXT")]
    pub probe_command: Option<String>,
    /// No lease is hydrated, so this holds already
    #[arg(long = "no-hydrate", hide = true)]
    _no_hydrate: bool,
    /// Only check the settings, and show the steps
    #[arg(long)]
    pub dry_run: bool,
    /// Take over a lease that another checkout has claimed
    #[arg(long)]
    pub reclaim: bool,
    /// Print timings as one line of JSON on standard error
    #[arg(long)]
    pub timing_json: bool,
}

#[derive(Args)]
#[group(required = true, multiple = false)]
pub struct Stop {
    /// Ids or slugs
    pub leases: Vec<String>,
    /// One of those, as a flag
    #[arg(long, value_name = "LEASE")]
    pub id: Option<String>,
    /// Every lease of yours, or of --provider
    #[arg(long)]
    pub all: bool,
}

#[derive(Args)]
pub struct List {
    /// Ask the providers for each machine's state
    #[arg(long)]
    pub refresh: bool,
    /// That, and also show their machines that have no claim here
    #[arg(long)]
    pub all: bool,
    #[command(flatten)]
    pub json: Json,
}

#[derive(Args)]
pub struct Status {
    #[command(flatten)]
    pub lease: LeaseName,
    /// Wait until it is ready
    #[arg(long)]
    pub wait: bool,
    /// For at most this long
    #[arg(long, value_name = "DURATION", default_value = "5m", value_parser = units::parse_duration)]
    pub wait_timeout: Duration,
    #[command(flatten)]
    pub json: Json,
}

#[derive(Args)]
pub struct Look {
    #[command(flatten)]
    pub lease: LeaseName,
    #[command(flatten)]
    pub json: Json,
}

#[derive(Args)]
pub struct Enter {
    #[command(flatten)]
    pub lease: LeaseName,
    /// Take over a lease that another checkout has claimed
    #[arg(long)]
    pub reclaim: bool,
}

#[derive(Args)]
pub struct Copy {
    /// The lease's id or slug
    #[arg(long, value_name = "LEASE")]
    pub id: Option<String>,
    /// Send what the links in a folder lead to
    #[arg(short = 'L')]
    pub follow_links: bool,
    /// A path. One of the two starts with SANDBOX:, and is from the workspace
    pub from: OsString,
    pub to: OsString,
}

#[derive(Args)]
pub struct Tunnel {
    /// The lease's id or slug
    #[arg(long, value_name = "LEASE")]
    pub id: Option<String>,
    /// The port here, in place of any free one
    #[arg(long, value_name = "PORT", default_value = "0")]
    pub local_port: u16,
    /// Take over a lease that another checkout has claimed
    #[arg(long)]
    pub reclaim: bool,
    /// The loopback port on the runner
    #[arg(value_parser = clap::value_parser!(u16).range(1..))]
    pub port: u16,
}

#[derive(Subcommand)]
pub enum ClaimsAction {
    /// Show the claims on this machine, without asking any provider
    List(Json),
}

#[derive(Subcommand)]
pub enum ProvidersAction {
    /// Show a provider's features, guarantee and flags
    Describe { name: String },
    /// Show the sizes that a provider has on offer, with their prices
    Sizes(Sizes),
}

#[derive(Args)]
pub struct Sizes {
    pub name: String,
    /// Also those that no region has just now
    #[arg(long)]
    pub all: bool,
    /// Ask the provider afresh, as is always done
    #[arg(long = "refresh")]
    _refresh: bool,
    /// With --json, add the size and region that the settings choose
    #[arg(long)]
    pub with_context: bool,
}
