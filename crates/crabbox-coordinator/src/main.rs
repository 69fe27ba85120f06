//! The coordinator: a team's cloud credentials, budgets, cleanup and history, behind `/v1`.

mod app;
mod auth;
mod config;
mod cost;
mod db;
mod http;
mod leases;
mod refusal;
mod runs;
mod upkeep;
mod watch;

use std::io::Write;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::process::ExitCode;

use clap::{Parser, Subcommand};
use crabbox_core::{Context, ErrorKind, Result};

/// Share cloud credentials, budgets, cleanup and history. Its settings are variables: see docs/coordinator.md
#[derive(Parser)]
#[command(version)]
struct Cli {
    /// Where the SQLite database is, unless DATABASE_URL names a PostgreSQL one
    #[arg(long, global = true, value_name = "DIR")]
    state_dir: Option<PathBuf>,
    #[command(subcommand)]
    task: Task,
}

#[derive(Subcommand)]
enum Task {
    /// Answer /v1, and end the leases that expire
    Serve {
        /// In place of 127.0.0.1 and PORT
        #[arg(long, value_name = "ADDRESS:PORT")]
        listen: Option<SocketAddr>,
    },
    /// Write all that is stored to a new file, also while it is serving
    Backup { file: PathBuf },
    /// Fill an empty database, of either kind, from such a file
    Restore { file: PathBuf },
    /// Print the description of its routes
    Openapi,
}

fn main() -> ExitCode {
    let Err(error) = work(Cli::parse()) else { return ExitCode::SUCCESS };
    _ = writeln!(std::io::stderr(), "{error}");
    error.kind.exit_code().into()
}

fn work(Cli { state_dir, task }: Cli) -> Result<()> {
    let place = || config::place(state_dir.clone());
    match task {
        Task::Serve { listen } => {
            let config = config::Config::read(listen)?;
            leases::cloud::check_variables()?;
            http::serve(app::App::start(config, &place()?)?)
        }
        Task::Backup { file } => db::backup(&place()?, &file),
        Task::Restore { file } => db::restore(&place()?, &file),
        Task::Openapi => {
            writeln!(std::io::stdout(), "{:#}", http::openapi()).context(ErrorKind::Other, || "print")
        }
    }
}
