//! The arguments of `crabbox checkpoint`.

use std::ffi::OsString;
use std::num::NonZeroU16;
use std::time::Duration;

use clap::{ArgAction, Args, Subcommand, ValueEnum};
use crabbox_core::units;

use super::lease::{Json, LeaseName};

#[derive(Subcommand)]
pub enum CheckpointAction {
    /// Save a lease's workspace, or its whole machine
    Create(Create),
    /// Show your checkpoints, newest first
    List {
        /// Check that each archive or image is still there
        #[arg(long)]
        verify: bool,
        #[command(flatten)]
        json: Json,
    },
    /// Show all that is known of a checkpoint
    Inspect {
        checkpoint: String,
        /// Check that its archive or image is still there
        #[arg(long)]
        verify: bool,
        #[command(flatten)]
        json: Json,
    },
    /// Put an archive's content on a lease
    Restore(Restore),
    /// Make new leases from a checkpoint
    Fork(Fork),
    /// Delete a checkpoint, and its image
    Delete {
        checkpoint: String,
        #[command(flatten)]
        removal: Removal,
        /// It never asks, so this holds already
        #[arg(long = "yes", hide = true)]
        _yes: bool,
    },
    /// Delete the checkpoints that are old or unused
    Prune(Prune),
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Mode {
    /// An archive, unless --strategy asks for an image that the provider can make
    Auto,
    /// The provider's own image of the machine
    #[value(aliases = ["provider-native", "vm", "image", "ami"])]
    Native,
    /// The workspace's files, kept here
    #[value(aliases = ["workspace", "workspace-archive"])]
    Archive,
    /// Only a record of the lease and the commit
    Recipe,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Strategy {
    Auto,
    #[value(aliases = ["ami", "machine-image", "managed-image"])]
    Image,
    #[value(aliases = ["snapshot", "disk", "disk_snapshot"])]
    DiskSnapshot,
}

#[derive(Args)]
pub struct Create {
    #[command(flatten)]
    pub lease: LeaseName,
    /// A name for it, and for its image
    #[arg(long, default_value = "", hide_default_value = true)]
    pub name: String,
    #[arg(long, default_value = "auto", ignore_case = true)]
    pub mode: Mode,
    /// The kind of native checkpoint
    #[arg(long, default_value = "auto", ignore_case = true)]
    pub strategy: Strategy,
    /// The same as --mode recipe
    #[arg(long)]
    pub recipe_only: bool,
    /// The folder on the runner, in place of the workspace
    #[arg(long, value_name = "DIR", default_value = "", hide_default_value = true)]
    pub workdir: String,
    /// With =false, a retirement returns whenever it would have to wait
    #[arg(long, num_args = 0..=1, require_equals = true, default_value = "true", default_missing_value = "true", action = ArgAction::Set)]
    pub wait: bool,
    /// How long the snapshot may take; 0 is the provider's own timeout
    #[arg(long, value_name = "DURATION", default_value = "45m", value_parser = units::parse_duration)]
    pub wait_timeout: Duration,
    /// No provider reboots a machine that it need not stop, so this holds already
    #[arg(long = "no-reboot", hide = true)]
    _no_reboot: bool,
    /// Delete the machine once its image is ready; repeat the command to go on
    #[arg(long, requires = "checkpoint_id", conflicts_with = "recipe_only")]
    pub retire_source: bool,
    /// The id for that, which you choose and keep
    #[arg(long, value_name = "ID", requires = "retire_source")]
    pub checkpoint_id: Option<String>,
    /// Take over a lease that another checkout has claimed
    #[arg(long)]
    pub reclaim: bool,
    #[command(flatten)]
    pub json: Json,
}

#[derive(Args)]
pub struct Placing {
    pub checkpoint: String,
    /// The folder on the runner, in place of the workspace
    #[arg(long, value_name = "DIR", default_value = "", hide_default_value = true)]
    pub workdir: String,
    /// With =false, an archive is laid over what is there
    #[arg(long, num_args = 0..=1, require_equals = true, default_value = "true", default_missing_value = "true", action = ArgAction::Set)]
    pub clear: bool,
    /// Take over a lease that another checkout has claimed
    #[arg(long)]
    pub reclaim: bool,
    /// Only show what would be done
    #[arg(long)]
    pub dry_run: bool,
}

#[derive(Args)]
pub struct Restore {
    #[command(flatten)]
    pub placing: Placing,
    /// The lease's id or slug
    #[arg(long, value_name = "LEASE")]
    pub id: Option<String>,
}

#[derive(Args)]
pub struct Fork {
    #[command(flatten)]
    pub placing: Placing,
    /// How many leases to make
    #[arg(long, default_value = "1")]
    pub count: NonZeroU16,
    /// A name for the lease, to which several add their numbers
    #[arg(long)]
    pub slug: Option<String>,
    /// With =false, each is released after the command
    #[arg(long, num_args = 0..=1, require_equals = true, default_value = "true", default_missing_value = "true", action = ArgAction::Set)]
    pub keep: bool,
    /// Print the leases as JSON
    #[arg(long, conflicts_with_all = ["dry_run", "command"])]
    pub json: bool,
    /// A command to run on each, with {{index}}, {{total}}, {{lease}} and {{slug}} filled in
    #[arg(last = true)]
    pub command: Vec<OsString>,
}

#[derive(Args)]
pub struct Removal {
    /// Drop only the record, and leave the image
    #[arg(long)]
    pub local_only: bool,
    /// Only show what would be deleted
    #[arg(long)]
    pub dry_run: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Family {
    Native,
    Archive,
}

#[derive(Args)]
#[command(group = clap::ArgGroup::new("age").args(["older_than", "unused_for"]).required(true).multiple(true))]
pub struct Prune {
    /// Made longer ago than this, such as 7d
    #[arg(long, value_name = "DURATION", value_parser = age)]
    pub older_than: Option<Duration>,
    /// Not restored or forked for this long
    #[arg(long, value_name = "DURATION", value_parser = age)]
    pub unused_for: Option<Duration>,
    /// Only of this kind
    #[arg(long, ignore_case = true)]
    pub kind: Option<Family>,
    #[command(flatten)]
    pub removal: Removal,
}

fn age(text: &str) -> Result<Duration, String> {
    humantime::parse_duration(text)
        .ok()
        .filter(|age| !age.is_zero())
        .ok_or("give a time above zero, such as 36h or 7d".into())
}
