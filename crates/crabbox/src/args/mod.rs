//! The command line. Flags that stand for a setting come from its declaration.

pub mod checkpoint;
pub mod evidence;
pub mod job;
pub mod lease;
pub mod team;

use std::ffi::OsString;
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::time::Duration;

use clap::parser::ValueSource;
use clap::{Arg, ArgAction, Args, CommandFactory, FromArgMatches, Parser, Subcommand};
use crabbox_core::settings::{Reach, Setting, Shape};
use crabbox_core::{ErrorKind, Result, units};

use self::checkpoint::CheckpointAction;
use self::job::JobAction;
use self::lease::{
    ClaimsAction, Copy, Enter, Json, LeaseName, List, Look, Prewarm, ProvidersAction, Status, Stop, Terms,
    Tunnel, Warmup,
};
use crate::config::keys;
use crate::go_flags::{self, SettingFlags};
use crate::recipe::Recipe;

/// Sync a dirty checkout to a box and run a command there
#[derive(Parser)]
#[command(name = "crabbox", version, disable_version_flag = true, args_override_self = true)]
pub struct Cli {
    #[command(subcommand)]
    pub command: Command,
    /// Print the version
    #[arg(short, long, action = ArgAction::Version)]
    version: (),
}

#[derive(Subcommand)]
pub enum Command {
    /// Sync the checkout to a box and run a command there
    Run(Run),
    /// Run now, and again after each change to what syncs
    Watch(Watch),
    /// List or run the jobs of the config
    Job {
        #[command(subcommand)]
        action: Option<JobAction>,
    },
    /// Stream a run's output from its start, and exit with its status
    Attach {
        #[command(flatten)]
        run: RunId,
        /// Print how it ended as one line of JSON on standard error
        #[arg(long)]
        timing_json: bool,
    },
    /// End a run and everything that it started
    Cancel(RunId),
    #[command(flatten)]
    Evidence(evidence::EvidenceCommand),
    /// Make a lease and keep it, for `run --id`
    Warmup(Warmup),
    /// Make a lease, and keep it if it passes a probe
    Prewarm(Prewarm),
    /// Suspend a lease's machine, so that only its disk costs
    Pause(LeaseName),
    /// Start a lease's machine again
    Resume(LeaseName),
    /// Save a workspace or a machine, and start again from it
    Checkpoint {
        #[command(subcommand)]
        action: Option<CheckpointAction>,
    },
    /// End leases, and delete the machines that were made for them
    #[command(visible_alias = "release")]
    Stop(Stop),
    /// Show your leases on every provider
    List(List),
    /// Show a lease's state in one line
    Status(Status),
    /// Show all that is known of a lease
    Inspect(Look),
    /// Push a lease's idle deadline back
    Heartbeat(Look),
    /// Release the leases that have expired and are not kept
    Cleanup {
        /// Only show which those are
        #[arg(long)]
        dry_run: bool,
        #[command(flatten)]
        json: Json,
    },
    /// Show the claims that bind leases to checkouts
    #[command(subcommand)]
    Claims(ClaimsAction),
    /// Print the command that logs in to a lease
    Ssh {
        #[command(flatten)]
        lease: Enter,
        #[command(flatten)]
        json: Json,
    },
    /// Open a shell in a lease's workspace
    Connect(Enter),
    /// Copy a file or folder to or from a lease
    Cp(Copy),
    /// Reach a lease's loopback port from this machine
    Tunnel(Tunnel),
    #[command(flatten)]
    Team(team::TeamCommand),
    /// Check that a run would work
    Doctor(Doctor),
    /// Write a starter config and a skill for coding agents
    Init(Init),
    /// List the providers, or describe one with its flags
    Providers {
        #[command(subcommand)]
        action: Option<ProvidersAction>,
        /// Print JSON
        #[arg(long, global = true)]
        json: bool,
    },
    /// Show what would sync, without connecting
    SyncPlan(SyncPlan),
    /// Show the settings, or approve those of the repository
    Config {
        #[command(subcommand)]
        action: Option<ConfigAction>,
    },
    /// Print a shell's completion script
    Completions { shell: clap_complete::Shell },
    /// Print the version
    Version,
}

#[derive(Args)]
pub struct Run {
    /// Run the words as shell text
    #[arg(long, conflicts_with = "any_script")]
    pub shell: bool,
    /// Upload this script and run it, with the words as its arguments
    #[arg(long, value_name = "FILE", group = "any_script")]
    pub script: Option<PathBuf>,
    /// Read such a script from standard input
    #[arg(long, group = "any_script", conflicts_with = "stdin")]
    pub script_stdin: bool,
    /// Run this preset of the config, in place of the words
    #[arg(long, value_name = "NAME")]
    pub preset: Option<String>,
    /// Fill {{NAME}} in the preset and the profile
    #[arg(long, value_name = "NAME=VALUE")]
    pub preset_var: Vec<String>,
    /// Fill {{scenario}}
    #[arg(long, value_name = "TEXT")]
    pub scenario: Option<String>,
    /// Report the runner's tools before the command
    #[arg(long)]
    pub preflight: bool,
    /// Pass standard input to the command
    #[arg(long)]
    pub stdin: bool,
    /// Give the command a terminal
    #[arg(long)]
    pub tty: bool,
    /// Run in this folder, given from the checkout's root
    #[arg(long, value_name = "DIR")]
    pub cwd: Option<PathBuf>,
    /// End the command after this long, with status 124
    #[arg(long, value_name = "DURATION", value_parser = units::parse_duration)]
    pub timeout: Option<Duration>,
    /// Also forward these variables; a final * matches a prefix
    #[arg(long, value_name = "NAMES", value_delimiter = ',')]
    pub allow_env: Vec<String>,
    /// Take allowed variables from this dotenv file
    #[arg(long, value_name = "FILE")]
    pub env_from_profile: Vec<PathBuf>,
    /// Leave that file's variables on the runner, behind .crabbox/env/NAME
    #[arg(long, value_name = "NAME", conflicts_with = "sync_only")]
    pub env_helper: Option<String>,
    /// Sync a pull request (owner/repo#N, URL or N) in place of the checkout
    #[arg(long, value_name = "PR", conflicts_with_all = ["no_sync", "sync_only", "full_resync", "pull"], help_heading = "Sync")]
    pub fresh_pr: Option<String>,
    /// Put your uncommitted changes on top of it
    #[arg(long, requires = "fresh_pr", help_heading = "Sync")]
    pub apply_local_patch: bool,
    /// No run is hydrated, so this holds already
    #[arg(long = "no-hydrate", hide = true)]
    _no_hydrate: bool,
    /// Run on the workspace as it is
    #[arg(long, conflicts_with_all = ["full_resync", "sync_only"], help_heading = "Sync")]
    pub no_sync: bool,
    /// Sync, print the workspace's path and run nothing
    #[arg(long, conflicts_with_all = ["any_script", "stdin", "tty", "cwd", "timeout"], help_heading = "Sync")]
    pub sync_only: bool,
    /// Empty the workspace first, build output included
    #[arg(long, visible_alias = "fresh-sync", help_heading = "Sync")]
    pub full_resync: bool,
    /// Bring back what the command changes in the checkout
    #[arg(long, conflicts_with_all = ["no_sync", "sync_only"], help_heading = "Sync")]
    pub pull: bool,
    /// Print the run's id and leave it running
    #[arg(long, conflicts_with_all = ["stdin", "tty", "pull", "sync_only", "keep_on_failure", "stop_after"])]
    pub detach: bool,
    /// With --detach, print the run's and the lease's ids as JSON
    #[arg(long, requires = "detach")]
    pub json: bool,
    /// Print timings as one line of JSON on standard error
    #[arg(long)]
    pub timing_json: bool,
    /// Print each step and the full summary
    #[arg(long, visible_alias = "debug")]
    pub verbose: bool,
    /// The command and its arguments
    #[arg(value_name = "COMMAND")]
    pub words: Vec<OsString>,
    #[arg(skip)]
    pub recipe: Recipe,
    #[command(flatten)]
    pub terms: Terms,
    #[command(flatten)]
    pub evidence: evidence::Evidence,
}

#[derive(Args)]
pub struct Watch {
    /// How long the files must be quiet before a run
    #[arg(long, value_name = "DURATION", default_value = "250ms", value_parser = units::parse_duration)]
    pub debounce: Duration,
    /// Exit when nothing has changed for this long
    #[arg(long, value_name = "DURATION", default_value = "30m", value_parser = units::parse_duration)]
    pub idle_exit: Duration,
    #[command(flatten)]
    pub run: Run,
}

/// The flags of `run` that make no sense in a loop.
const NOT_IN_WATCH: [&str; 13] = [
    "fresh_pr",
    "apply_local_patch",
    "script",
    "script_stdin",
    "stdin",
    "tty",
    "no_sync",
    "sync_only",
    "detach",
    "json",
    "stop_after",
    "keep_on_failure",
    "lease_output",
];

fn not_in_watch() -> impl Iterator<Item = &'static str> {
    NOT_IN_WATCH.iter().chain(evidence::NOT_IN_WATCH).copied()
}

#[derive(Args)]
#[group(required = true, multiple = false)]
pub struct RunId {
    /// The run's id
    run: Option<String>,
    /// The same, as a flag
    #[arg(long, value_name = "RUN")]
    id: Option<String>,
}

impl RunId {
    pub fn get(&self) -> &str {
        self.run.as_deref().or(self.id.as_deref()).unwrap_or_default()
    }
}

#[derive(Args)]
pub struct SyncPlan {
    /// How many of the largest files and folders to list
    #[arg(long, default_value = "20")]
    pub limit: NonZeroUsize,
    /// Print JSON
    #[arg(long)]
    pub json: bool,
    /// Name the rule that decides whether this path syncs
    #[arg(long, value_name = "PATH")]
    pub why: Option<PathBuf>,
}

#[derive(Args)]
pub struct Doctor {
    /// Also try this lease, with the profile's checks
    #[arg(long, value_name = "LEASE")]
    pub id: Option<String>,
    #[command(flatten)]
    pub json: Json,
}

#[derive(Args)]
pub struct Init {
    /// Replace files that are there
    #[arg(long)]
    pub force: bool,
    /// Add a job `detected`, with the test commands of this checkout
    #[arg(long)]
    pub detect: bool,
    /// Where the config goes, from the checkout's root
    #[arg(long, value_name = "FILE", default_value = ".crabbox.yaml")]
    pub config: PathBuf,
    /// Where the skill goes; may be repeated
    #[arg(long, value_name = "FILE", default_value = ".agents/skills/crabbox/SKILL.md")]
    pub skill: Vec<PathBuf>,
}

#[derive(Subcommand)]
pub enum ConfigAction {
    /// Print the path of your config file
    Path(Json),
    /// Print each setting's value and where it comes from
    Show(Json),
    /// Print the JSON Schema of a config file
    Schema,
    /// Approve the hosts, keys and folders that this repository's config names
    Trust,
    /// Store a coordinator and its token, without trying them
    SetBroker(team::SetBroker),
}

/// The commands that choose a provider, and so take every provider's flags.
const WITH_PROVIDER: [&str; 27] = [
    "run",
    "job run",
    "config show",
    "watch",
    "warmup",
    "stop",
    "list",
    "status",
    "inspect",
    "heartbeat",
    "cleanup",
    "ssh",
    "connect",
    "cp",
    "tunnel",
    "doctor",
    "prewarm",
    "pause",
    "resume",
    "providers sizes",
    "checkpoint create",
    "checkpoint list",
    "checkpoint inspect",
    "checkpoint restore",
    "checkpoint fork",
    "checkpoint delete",
    "checkpoint prune",
];

fn setting_flags(command: &str) -> impl Iterator<Item = Arg> {
    let is_providers = |setting: &Setting| crabbox_providers::settings().any(|it| it.key == setting.key);
    let applies = move |setting: &&Setting| match command {
        _ if is_providers(setting) => true,
        "run" | "watch" | "job run" => true,
        "providers sizes" => setting.reach == Reach::Creation,
        "warmup" | "prewarm" | "checkpoint fork" => {
            !["sync.", "run.", "results."].iter().any(|section| setting.key.starts_with(section))
        }
        "doctor" | "config show" => setting.key == keys::PROFILE.key,
        "heartbeat" => setting.key == keys::IDLE_TIMEOUT.key,
        _ => false,
    };
    keys::all().filter(applies).filter_map(move |setting| {
        // A provider's own are shown by `providers describe`.
        let is_hidden = is_providers(setting) && setting.key != crabbox_providers::PROVIDER.key;
        let flag = Arg::new(setting.key)
            .long(setting.flag?)
            .help(setting.help)
            .hide(is_hidden)
            .help_heading("Settings");
        Some(if setting.shape == Shape::Switch {
            flag.action(ArgAction::SetTrue)
        } else {
            flag.value_name("VALUE")
        })
    })
}

pub fn command() -> clap::Command {
    with_setting_flags(None)
}

/// Building them takes time that a warm run would notice, so a known `first` word gets only its own.
fn with_setting_flags(first: Option<&OsString>) -> clap::Command {
    let is_named = |path: &&str| first.is_some_and(|first| path.split(' ').next() == first.to_str());
    let is_known = WITH_PROVIDER.iter().any(is_named);
    let add = |all: clap::Command, path: &str| {
        let with_flags = |command: clap::Command| command.args(setting_flags(path));
        match path.split_once(' ') {
            Some((group, name)) => all.mut_subcommand(group, |group| group.mut_subcommand(name, with_flags)),
            None => all.mut_subcommand(path, with_flags),
        }
    };
    let hide = |command: clap::Command, id| command.mut_arg(id, |flag| flag.hide(true));
    WITH_PROVIDER
        .into_iter()
        .filter(|path| !is_known || is_named(path))
        .fold(Cli::command(), add)
        .mut_subcommand("watch", |watch| not_in_watch().fold(watch, hide))
}

/// What a group's name alone gives. Exits by itself.
pub fn show_help(group: &str) {
    command().get_matches_from(["crabbox", group, "--help"]);
}

/// Exits by itself after help, the version or bad usage.
pub fn parse() -> Result<(Cli, SettingFlags)> {
    parse_words(std::env::args_os())
}

/// The arguments of `crabbox run WORDS`. Flags that stand for a setting are passed over.
pub fn parse_run(words: impl IntoIterator<Item = impl Into<OsString>>) -> Result<Run> {
    let words = ["crabbox", "run"].map(OsString::from).into_iter().chain(words.into_iter().map(Into::into));
    let Command::Run(run) = parse_words(words)?.0.command else { unreachable!("the words start with `run`") };
    Ok(run)
}

fn parse_words(words: impl Iterator<Item = OsString>) -> Result<(Cli, SettingFlags)> {
    let words = Vec::from_iter(words);
    let command = with_setting_flags(words.get(1));
    let (words, flags) = go_flags::rewrite(&command, words.into_iter())?;
    let matches = command.get_matches_from(words);
    let is_given = |id: &&str| {
        matches.subcommand_matches("watch").and_then(|it| it.value_source(id))
            == Some(ValueSource::CommandLine)
    };
    if let Some(id) = not_in_watch().find(is_given) {
        let error = ErrorKind::Usage.error(format!("watch does not take --{}", id.replace('_', "-")));
        return Err(error.hint("use it with `crabbox run`"));
    }
    let cli = Cli::from_arg_matches(&matches);
    Ok((cli.unwrap_or_else(|error| error.exit()), flags))
}
