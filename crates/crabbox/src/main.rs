//! The `crabbox` command.

mod args;
mod commands;
mod config;
mod go_flags;
mod project;
mod runs;
mod ui;

use std::process::ExitCode;

use args::{Cli, Command};
use commands::run::stop::Stopper;
use crabbox_core::Result;
use project::Project;
use ui::Ui;

fn main() -> ExitCode {
    if std::env::args_os().nth(1).is_some_and(|argument| argument == crabbox_link::LINK_ARGUMENT) {
        return crabbox_link::serve().map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS);
    }
    let ui = Ui::new();
    ExitCode::from(dispatch(&ui).unwrap_or_else(|error| ui.error(&error)))
}

fn dispatch(ui: &Ui) -> Result<u8> {
    let (Cli { command, .. }, flags) = args::parse()?;
    let project = || Project::open(&flags, ui);
    match command {
        Command::Run(arguments) => {
            return Ok(commands::run::run(&arguments, &project()?, ui, &Stopper::listen(ui)?).0);
        }
        Command::Watch(arguments) => return commands::watch::watch(&arguments, project, ui),
        Command::Attach { run, timing_json } => return commands::attach::attach(&run, timing_json, ui),
        Command::Cancel(run) => commands::attach::cancel(&run, ui)?,
        Command::SyncPlan(arguments) => commands::sync_plan::show(&arguments, &project()?)?,
        Command::Config { action } => commands::config::act(action, project, ui)?,
        Command::Version => ui::print(format!("crabbox {}\n", env!("CARGO_PKG_VERSION")))?,
    }
    Ok(0)
}
