//! The `crabbox` command.

mod args;
mod commands;
mod config;
mod courier;
mod go_flags;
mod project;
mod recipe;
mod runs;
mod tenancy;
mod ui;

use std::cell::Cell;
use std::process::ExitCode;

use args::lease::ClaimsAction;
use args::{Cli, Command};
use commands::lease::{access, end, list, prewarm, status, warmup};
use crabbox_core::Result;
use crabbox_leases::Leases;
use crabbox_providers::Caller;
use project::Project;
use ui::Ui;

fn main() -> ExitCode {
    let argument = |position| std::env::args_os().nth(position).unwrap_or_default();
    let in_background = match argument(1).to_str() {
        Some(crabbox_link::LINK_ARGUMENT) => Some(crabbox_link::serve().is_ok()),
        Some(crabbox_leases::WARDEN_ARGUMENT) => Some(watch_over(&argument(2).to_string_lossy()).is_ok()),
        Some(crabbox_leases::COURIER_ARGUMENT) => {
            Some(courier::serve(&argument(2).to_string_lossy()).is_ok())
        }
        _ => None,
    };
    if let Some(has_succeeded) = in_background {
        return ExitCode::from(u8::from(!has_succeeded));
    }
    let ui = Ui::new();
    let status = dispatch(&ui).unwrap_or_else(|error| ui.error(&error));
    ui.end_progress();
    ExitCode::from(status)
}

fn watch_over(lease_id: &str) -> Result<()> {
    let folders = config::folders()?;
    let leases = Leases::new(&folders);
    let coordinator = leases.checkout_of(lease_id).and_then(|root| config::coordinator_for(&folders, &root));
    leases.for_caller(Caller { coordinator, ..Caller::default() }).watch_over(lease_id)?;
    runs::give_up_detached(&folders, lease_id);
    Ok(())
}

fn dispatch(ui: &Ui) -> Result<u8> {
    let (Cli { command, .. }, flags) = args::parse()?;
    let project = || Project::open(&flags, ui);
    match command {
        Command::Run(arguments) => return recipe::run(arguments, project()?, ui),
        Command::Watch(mut arguments) => {
            let first = project()?;
            recipe::expand(&mut arguments.run, &first, ui)?;
            let first = Cell::new(Some(first));
            return commands::watch::watch(&arguments, || first.take().map_or_else(project, Ok), ui);
        }
        Command::Job { action } => return commands::job::act(action, &flags, ui),
        Command::Init(arguments) => commands::init::init(&arguments, ui)?,
        Command::Attach { run, timing_json } => return commands::attach::attach(&run, timing_json, ui),
        Command::Evidence(command) => return commands::evidence::act(command, ui),
        Command::Team(command) => commands::team::act(command, &project()?, ui)?,
        Command::Cancel(run) => commands::attach::cancel(&run, ui)?,
        Command::Warmup(arguments) => warmup::warmup(&arguments, &project()?, ui)?,
        Command::Prewarm(arguments) => return prewarm::prewarm(&arguments, &flags, ui),
        Command::Pause(lease) => end::pause(lease.get(), &project()?, ui)?,
        Command::Resume(lease) => warmup::resume(lease.get(), &project()?, ui)?,
        Command::Checkpoint { action: None } => args::show_help("checkpoint"),
        Command::Checkpoint { action: Some(action) } => {
            return commands::checkpoint::act(action, project()?, ui);
        }
        Command::Stop(arguments) => return end::stop(&arguments, &Project::for_claims(&flags, ui)?, ui),
        Command::Cleanup { dry_run, json } => return end::cleanup(dry_run, json.is_wanted, &project()?, ui),
        Command::List(arguments) => return list::list(&arguments, &Project::for_claims(&flags, ui)?, ui),
        Command::Claims(ClaimsAction::List(json)) => {
            return list::claims(&Leases::new(&config::folders()?), json.is_wanted);
        }
        Command::Status(arguments) => status::status(&arguments, project()?, ui)?,
        Command::Inspect(arguments) => status::inspect(&arguments, &project()?, ui)?,
        Command::Heartbeat(arguments) => status::heartbeat(&arguments, &project()?, ui)?,
        Command::Ssh { lease, json } => access::ssh(&lease, json.is_wanted, &project()?, ui)?,
        Command::Connect(arguments) => return access::connect(&arguments, &project()?, ui),
        Command::Cp(arguments) => access::copy(&arguments, &project()?, ui)?,
        Command::Tunnel(arguments) => access::tunnel(&arguments, &project()?, ui)?,
        Command::Doctor(arguments) => return commands::doctor::doctor(&arguments, project(), ui),
        Command::Providers { action, json } => commands::providers::providers(action, json, project)?,
        Command::SyncPlan(arguments) => commands::sync_plan::show(&arguments, &project()?)?,
        Command::Config { action } => commands::config::act(action, project, ui)?,
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut args::command(), "crabbox", &mut script);
            ui::print(script)?;
        }
        Command::Version => ui::print(format!("crabbox {}\n", env!("CARGO_PKG_VERSION")))?,
    }
    Ok(0)
}
