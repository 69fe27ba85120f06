//! The `crabbox` command.

mod args;
mod commands;
mod config;
mod go_flags;
mod project;
mod ui;

use std::process::ExitCode;

use args::{Cli, Command};
use crabbox_core::Result;
use project::Project;
use ui::Ui;

fn main() -> ExitCode {
    let ui = Ui::new();
    ExitCode::from(dispatch(&ui).unwrap_or_else(|error| ui.error(&error)))
}

fn dispatch(ui: &Ui) -> Result<u8> {
    let (Cli { command, .. }, flags) = args::parse()?;
    let project = || Project::open(&flags, ui);
    match command {
        Command::Run(arguments) => return commands::run::run(&arguments, &project()?, ui),
        Command::SyncPlan(arguments) => commands::sync_plan::show(&arguments, &project()?)?,
        Command::Config { action } => commands::config::act(action, project, ui)?,
        Command::Version => ui::print(format!("crabbox {}\n", env!("CARGO_PKG_VERSION")))?,
    }
    Ok(0)
}
