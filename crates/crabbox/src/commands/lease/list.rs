//! `crabbox list` and `crabbox claims list`.

use std::collections::{BTreeMap, HashSet};
use std::time::{Duration, SystemTime};

use crabbox_api::Client;
use crabbox_api::lease::{self, Lease, Pool, PoolMachine};
use crabbox_core::labels::Labels;
use crabbox_core::{Result, units};
use crabbox_leases::{Claim, Leases};
use crabbox_link::Address;
use crabbox_providers::{Machine, broker};
use serde_json::{Value, json};

use super::status::MISSING;
use crate::args::lease::List;
use crate::project::Project;
use crate::tenancy::provider_filter;
use crate::ui::{Ui, or_dash, print_json, print_lines};

/// With no claim, the machine is somebody else's or a stray.
struct Row {
    provider: String,
    machine: Machine,
    host: String,
    is_claimed: bool,
    /// What the coordinator has, if it is from there.
    record: Option<Value>,
}

impl Row {
    fn of(claim: Claim) -> Self {
        let host = match claim.endpoint.as_ref().map(|endpoint| &endpoint.address) {
            Some(Address::Ssh(target)) => target.host.clone(),
            _ => String::new(),
        };
        let status = match () {
            () if !claim.release_error.is_empty() => "release-failed",
            () if claim.is_held() => "checkpointing",
            () => claim.state(),
        }
        .to_owned();
        let name = claim.identity().name();
        let Claim { cloud_id, mut labels, provider, lease_id, slug, .. } = claim;
        labels.0.extend([("lease".into(), lease_id), ("slug".into(), slug)]);
        let machine = Machine {
            cloud_id,
            name,
            status,
            server_type: labels.get("server_type").into(),
            labels,
            ..Machine::default()
        };
        Self { provider, machine, host, is_claimed: true, record: None }
    }

    fn is_overdue(&self) -> bool {
        self.machine.labels.expires_at().is_some_and(|expiry| expiry <= SystemTime::now())
    }

    fn line(&self) -> String {
        let Machine { cloud_id, name, status, server_type, labels, .. } = &self.machine;
        let id = cloud_id.get(..12).filter(|_| cloud_id.len() == 64).unwrap_or(cloud_id);
        let [id, status, kind, host] = [id, status, server_type, &self.host].map(or_dash);
        let [lease, slug, keep, target] =
            ["lease", "slug", "keep", "target"].map(|name| or_dash(labels.get(name)));
        let age = labels.time("created_at").and_then(|at| at.elapsed().ok());
        let age = age.map_or("-".into(), |age| units::duration(Duration::from_secs(age.as_secs())));
        let expires = labels.expires_at().map_or("-".into(), units::timestamp);
        let price = labels.hourly_price().map_or("-".into(), |price| format!("{price}/h"));
        let marks = [(self.is_overdue(), " overdue"), (!self.is_claimed, " unclaimed")]
            .map(|(is, mark)| if is { mark } else { "" });
        format!(
            "{id:<20} {name:<28} {status:<12} {kind:<14} {host:<15} lease={lease} slug={slug} keep={keep} target={target} \
             provider={} age={age} expires={expires} price={price}{}",
            self.provider,
            marks.concat()
        )
    }

    fn json(&self) -> Value {
        if let Some(record) = &self.record {
            return record.clone();
        }
        let Machine { cloud_id, name, status, server_type, labels, .. } = &self.machine;
        json!({
            "CloudID": cloud_id, "Provider": self.provider, "HostID": "", "id": cloud_id.parse().unwrap_or(0), "name": name,
            "status": status, "labels": labels, "public_net": { "ipv4": { "ip": self.host } }, "private_net": null,
            "server_type": { "name": server_type }, "overdue": self.is_overdue(), "claimed": self.is_claimed,
            "hourlyMicroUSD": labels.hourly_price().map(|price| price.0),
        })
    }
}

pub fn list(arguments: &List, project: &Project, ui: &Ui) -> Result<u8> {
    let (leases, filter) = (project.leases(), provider_filter(project)?);
    let (mut claims, problems) = leases.all();
    problems
        .iter()
        .for_each(|problem| ui.warn(format!("cannot read the claim {}: {}", problem.file, problem.message)));
    // A standing machine is leased only if it was asked to be kept.
    claims.retain(|claim| {
        filter.is_none_or(|it| it == claim.provider) && (claim.is_managed() || !claim.is_due())
    });
    let broker = crabbox_providers::select(&project.settings)
        .ok()
        .and_then(|(adapter, _)| Some((adapter.name, adapter.broker(&project.settings).ok()??)));
    let brokered = broker.map(|(provider, client)| {
        brokered(provider, &client, arguments.all, &claims)
            .inspect(|_| claims.retain(|it| !it.is_brokered() || it.coordinator() != Some(&client.url)))
    });
    let (mut rows, mut is_whole) = match arguments.refresh || arguments.all {
        true => refreshed(claims, arguments.all, project, ui),
        false => (claims.into_iter().map(Row::of).collect(), true),
    };
    match brokered {
        Some(Ok(more)) => rows.extend(more),
        Some(Err(error)) => {
            ui.warn(error);
            is_whole = false;
        }
        None => {}
    }
    if arguments.json.is_wanted {
        print_json(&Value::from_iter(rows.iter().map(Row::json)))
    } else {
        print_lines(rows.iter().map(Row::line))
    }?;
    Ok((!is_whole).into())
}

/// The coordinator's live leases, or for an admin who wants `all` the machines that its provider has.
fn brokered(provider: &str, client: &Client, all: bool, claims: &[Claim]) -> Result<Vec<Row>> {
    let row = |machine: Machine, host: String, record| {
        let is_claimed = claims.iter().any(|claim| claim.lease_id == machine.labels.get("lease"));
        Row { provider: provider.into(), machine, host, is_claimed, record: Some(record) }
    };
    match all.then(|| client.as_admin().get(&format!("/pool?provider={provider}"))) {
        Some(Ok(Pool { machines })) => {
            let of_machine = |machine: PoolMachine| {
                let (record, PoolMachine { cloud_id, name, status, server_type, host, labels, .. }) =
                    (json!(machine), machine);
                row(
                    Machine {
                        cloud_id,
                        name,
                        status,
                        server_type,
                        labels: Labels(labels),
                        ..Machine::default()
                    },
                    host,
                    record,
                )
            };
            return Ok(machines.into_iter().map(of_machine).collect());
        }
        Some(Err(failure)) if !matches!(failure.status, 401 | 403) => return Err(failure.into()),
        _ => {}
    }
    let mut rows = Vec::new();
    for state in ["active", "provisioning"] {
        let lease::Leases { leases } =
            client.get(&format!("/leases?state={state}&provider={provider}&limit=500"))?;
        rows.extend(
            leases.iter().map(|lease: &Lease| row(broker::machine(lease), lease.host.clone(), json!(lease))),
        );
    }
    Ok(rows)
}

/// Asks each account once. Also returns whether all answered.
fn refreshed(claims: Vec<Claim>, with_unclaimed: bool, project: &Project, ui: &Ui) -> (Vec<Row>, bool) {
    let (leases, mut rows, mut is_whole) = (project.leases(), Vec::new(), true);
    let (mut inventories, mut claimed) = (BTreeMap::new(), HashSet::new());
    let mut warn = |error| {
        ui.warn(error);
        is_whole = false;
    };
    for claim in claims {
        let status = leases.provider(&claim, Some(&project.settings)).and_then(|provider| {
            let Some(provider) = provider else { return Ok(None) };
            let inventory = inventories
                .entry((claim.provider.clone(), provider.scope()?))
                .or_insert_with(|| provider.list());
            let machine = provider.pick(&claim.identity(), inventory.clone()?)?;
            claimed.extend(machine.as_ref().map(|machine| machine.name.clone()));
            Ok(claim.is_ready().then(|| machine.map_or(MISSING.into(), |machine| machine.status)))
        });
        let mut row = Row::of(claim);
        row.machine.status = status.map_err(&mut warn).ok().flatten().unwrap_or(row.machine.status);
        rows.push(row);
    }
    let mut add_configured = || {
        let (adapter, _) = crabbox_providers::select(&project.settings)?;
        let provider = adapter.open(&project.request())?;
        let Some(provider) = provider.filter(|it| it.coordinator().is_none()) else { return Ok(()) };
        inventories
            .entry((adapter.name.into(), provider.scope()?))
            .or_insert_with(|| provider.list())
            .clone()
            .map(drop)
    };
    if with_unclaimed {
        _ = add_configured().map_err(warn);
        for ((provider, _), machines) in inventories {
            let strays = machines.into_iter().flatten().filter(|machine| !claimed.contains(&machine.name));
            rows.extend(strays.map(|machine| Row {
                provider: provider.clone(),
                host: machine.metadata["ip"].as_str().unwrap_or_default().into(),
                machine,
                is_claimed: false,
                record: None,
            }));
        }
    }
    (rows, is_whole)
}

pub fn claims(leases: &Leases, as_json: bool) -> Result<u8> {
    let (claims, problems) = leases.all();
    if as_json {
        let public = |claim: &Claim| {
            let other = |name| claim.others.get(name).cloned().unwrap_or("".into());
            json!({
                "leaseId": claim.lease_id, "slug": claim.slug, "provider": claim.provider, "repoRoot": claim.repo_root,
                "pond": other("pond"), "targetOS": other("targetOS"), "windowsMode": other("windowsMode"),
                "claimedAt": claim.claimed_at, "lastUsedAt": claim.last_used_at, "idleTimeoutSeconds": claim.idle_timeout_seconds,
            })
        };
        let claims = Value::from_iter(claims.iter().map(public));
        print_json(
            &json!({ "version": 1, "source": "local-claims", "claims": claims, "problems": problems }),
        )?;
    } else {
        let line = |Claim { lease_id, slug, provider, repo_root, last_used_at, .. }: &_| {
            format!(
                "{lease_id} slug={} provider={provider} repo={repo_root} last_used={last_used_at}",
                or_dash(slug)
            )
        };
        let problems = problems.iter().map(|problem| {
            format!("problem file={} code={}: {}", problem.file, problem.code, problem.message)
        });
        print_lines(
            ["unverified local state".into()].into_iter().chain(claims.iter().map(line)).chain(problems),
        )?;
    }
    Ok(if problems.is_empty() { 0 } else { 2 })
}
