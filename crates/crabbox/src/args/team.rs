//! The commands that need a coordinator.

use clap::{Args, Subcommand};

use super::lease::{Json, LeaseName};

#[derive(Subcommand)]
pub enum TeamCommand {
    /// Log in to a coordinator, through GitHub or with a token
    Login(Login),
    /// Revoke and forget your coordinator token
    Logout(Json),
    /// Show who the coordinator takes you for
    Whoami(Json),
    /// Let others see or manage a lease
    Share {
        #[command(flatten)]
        whom: Whom,
        /// What they may do
        #[arg(long, default_value = "use", value_parser = ["use", "manage"])]
        role: String,
        /// Only show who may
        #[arg(long, conflicts_with_all = ["user", "org"], required_unless_present_any = ["user", "org"])]
        list: bool,
    },
    /// Take that back
    Unshare {
        #[command(flatten)]
        whom: Whom,
        /// From everybody
        #[arg(long, conflicts_with_all = ["user", "org"], required_unless_present_any = ["user", "org"])]
        all: bool,
    },
    /// See and end everybody's leases
    #[command(subcommand)]
    Admin(AdminAction),
}

#[derive(Args)]
pub struct Broker {
    /// The coordinator, unless it is set already
    #[arg(long)]
    pub url: Option<String>,
    /// Also make this your usual provider
    #[arg(id = "usual_provider", long = "provider", value_name = "PROVIDER")]
    pub provider: Option<String>,
    /// Read your token from standard input
    #[arg(long)]
    pub token_stdin: bool,
    #[command(flatten)]
    pub json: Json,
}

#[derive(Args)]
pub struct Login {
    #[command(flatten)]
    pub broker: Broker,
    /// Only print the address to visit
    #[arg(long)]
    pub no_browser: bool,
}

#[derive(Args)]
pub struct SetBroker {
    #[command(flatten)]
    pub broker: Broker,
    /// Whether it makes the machines, or is only told of them
    #[arg(long, value_parser = ["managed", "registered"])]
    pub mode: Option<String>,
    /// Read the admin token from standard input
    #[arg(long, conflicts_with = "token_stdin")]
    pub admin_token_stdin: bool,
}

#[derive(Args)]
pub struct Whom {
    #[command(flatten)]
    pub lease: LeaseName,
    /// An owner as `whoami` shows it; may be repeated
    #[arg(long, value_delimiter = ',')]
    pub user: Vec<String>,
    /// The lease's whole org
    #[arg(long)]
    pub org: bool,
    #[command(flatten)]
    pub json: Json,
}

#[derive(Subcommand)]
pub enum AdminAction {
    /// List leases, newest first
    Leases {
        /// Only those in this state
        #[arg(long, value_parser = ["provisioning", "active", "released", "expired", "failed"])]
        state: Option<String>,
        /// Only this owner's
        #[arg(long)]
        owner: Option<String>,
        /// Only this organization's
        #[arg(long)]
        org: Option<String>,
        /// How many at most
        #[arg(long, default_value = "100", value_parser = clap::value_parser!(u16).range(1..=500))]
        limit: u16,
        #[command(flatten)]
        json: Json,
    },
    /// End a lease; its machine stays until its TTL
    Release {
        #[command(flatten)]
        lease: LeaseName,
        /// Delete the machine too
        #[arg(long)]
        delete: bool,
        #[command(flatten)]
        json: Json,
    },
    /// End a lease, and wait until its machine is deleted
    Delete {
        #[command(flatten)]
        lease: LeaseName,
        /// Confirm that
        #[arg(long, required = true)]
        force: bool,
        #[command(flatten)]
        json: Json,
    },
}
