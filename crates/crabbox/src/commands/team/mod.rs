//! The commands that need a coordinator.

mod browser;
pub mod login;
pub mod onlooker;

use crabbox_api::account::Identity;
use crabbox_api::lease::{Lease, Leases, OneLease, Release, Role, Share, Shared, Unshare};
use crabbox_api::{Client, http};
use crabbox_core::{ErrorKind, Result};
use crabbox_providers::broker::{self, lease_path};
use serde::Serialize;

use crate::args::lease::{Json, LeaseName};
use crate::args::team::{AdminAction, TeamCommand, Whom};
use crate::project::Project;
use crate::tenancy;
use crate::ui::{Ui, or_dash, print_json, print_lines};

pub fn coordinator(project: &Project) -> Result<Client> {
    let lacking = || ErrorKind::Usage.error("no coordinator is set").hint("run `crabbox login --url URL`");
    broker::client(&project.settings)?.ok_or_else(lacking)
}

fn show(json: &Json, value: &impl Serialize, lines: impl IntoIterator<Item = String>) -> Result<()> {
    if json.is_wanted { print_json(value) } else { print_lines(lines) }
}

pub fn act(command: TeamCommand, project: &Project, ui: &Ui) -> Result<()> {
    match command {
        TeamCommand::Login(arguments) => login::login(&arguments, project, ui),
        TeamCommand::Logout(json) => login::logout(&json, project, ui),
        TeamCommand::Whoami(json) => {
            let client = coordinator(project)?;
            let who: Identity = client.get("/whoami")?;
            let expiry = who.token_expires_at.map(|at| format!(" token_expires={at}")).unwrap_or_default();
            show(
                &json,
                &who,
                [format!(
                    "user={} org={} auth={} broker={}{expiry}",
                    who.owner, who.org, who.auth, client.url
                )],
            )
        }
        TeamCommand::Share { whom, role, list } => {
            let (client, path) = (coordinator(project)?, path_of(&whom.lease, project)? + "/share");
            let (mut shared, role) =
                (client.get::<Shared>(&path)?, if role == "manage" { Role::Manage } else { Role::Use });
            if !list {
                shared.share.users.extend(whom.user.iter().map(|user| (user.trim().to_lowercase(), role)));
                shared.share.org = whom.org.then_some(role).or(shared.share.org);
                shared = client.send("PUT", &path, &shared.share)?;
            }
            show_share(&whom, &shared.share)
        }
        TeamCommand::Unshare { whom, all } => {
            let (client, path) = (coordinator(project)?, path_of(&whom.lease, project)? + "/share");
            let users = whom
                .user
                .iter()
                .filter(|user| !user.trim().is_empty())
                .map(|user| Unshare { user: user.clone(), org: false });
            let mut shared: Shared = client.get(&path)?;
            for request in
                users.chain((all || whom.org).then(|| Unshare { user: String::new(), org: whom.org }))
            {
                shared = client.send("DELETE", &path, &request)?;
            }
            show_share(&whom, &shared.share)
        }
        TeamCommand::Admin(action) => admin(action, &coordinator(project)?.as_admin()),
    }
}

fn path_of(lease: &LeaseName, project: &Project) -> Result<String> {
    let own = || {
        tenancy::named(project, None)?
            .ok_or_else(|| ErrorKind::Usage.error("name the lease").hint("`crabbox list` shows them"))
    };
    lease.get().map_or_else(|| own().map(|claim| lease_path(&claim.lease_id)), |name| Ok(lease_path(name)))
}

fn show_share(whom: &Whom, share: &Share) -> Result<()> {
    let name = |role: Role| format!("{role:?}").to_lowercase();
    let org = format!("org={}", share.org.map_or("off".into(), name));
    let users = share.users.iter().map(|(user, role)| format!("user={user} role={}", name(*role)));
    let none = share.users.is_empty().then(|| "users=none".into());
    show(&whom.json, &serde_json::json!({ "share": share }), [org].into_iter().chain(users).chain(none))
}

fn admin(action: AdminAction, client: &Client) -> Result<()> {
    let (name, verb, delete, json) = match &action {
        AdminAction::Leases { state, owner, org, limit, json } => {
            let [state, owner, org] = [state, owner, org].map(|it| it.as_deref().unwrap_or_default());
            let query = http::query(&[
                ("state", state),
                ("owner", owner),
                ("org", org),
                ("limit", &limit.to_string()),
            ]);
            let Leases { leases } = client.get(&format!("/admin/leases{query}"))?;
            let line = |Lease {
                            id,
                            slug,
                            provider,
                            state,
                            server_type,
                            host,
                            owner,
                            org,
                            idle_timeout_seconds,
                            expires_at,
                            ..
                        }: &_| {
                let (state, host) = (state.name(), or_dash(host));
                format!(
                    "{id:16} {slug:16} {provider:8} {state:12} {server_type:10} {host:15} owner={owner} org={org} idle={idle_timeout_seconds}s expires={expires_at}"
                )
            };
            return show(json, &leases, leases.iter().map(line));
        }
        AdminAction::Release { lease, delete, json } => (lease.get(), "release", *delete, json),
        AdminAction::Delete { lease, json, .. } => (lease.get(), "delete", true, json),
    };
    let name = name
        .ok_or_else(|| ErrorKind::Usage.error("name the lease").hint("`crabbox admin leases` shows them"))?;
    let (release, path) = (
        Release { delete: Some(delete), ..Release::default() },
        format!("/admin{}/{verb}", lease_path(name)),
    );
    let OneLease { lease } = client.with_timeout(client.timeout * 3).send("POST", &path, &release)?;
    let tail = if verb == "release" { format!(" delete={delete}") } else { String::new() };
    show(
        json,
        &lease,
        [format!("{verb}d {} slug={} state={}{tail}", lease.id, or_dash(&lease.slug), lease.state.name())],
    )
}
