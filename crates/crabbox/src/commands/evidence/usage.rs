//! `crabbox usage`: a coordinator's leases, or those that this machine has made, all of which are its user's.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::time::{Duration, SystemTime};

use crabbox_api::account::{self, Limits, UsageReport};
use crabbox_api::{Client, http};
use crabbox_core::{ErrorKind, Result, units};
use crabbox_leases::{Leases, Tally};
use serde_json::{Value, json};

use crate::args::evidence::Usage;
use crate::runs::{Identity, or, without_nulls};
use crate::ui::{print_json, print_lines};

/// In micro-dollars an hour times seconds, so that nothing is rounded before it is shown.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
struct Cost(u128);

impl Cost {
    fn add(&mut self, tally: &Tally, seconds: u64) {
        self.0 = self.0.saturating_add(u128::from(tally.micro_usd_per_hour) * u128::from(seconds));
    }

    fn rounded(self, micro_usd: u128) -> u128 {
        self.0.saturating_add(1800 * micro_usd) / (3600 * micro_usd)
    }

    fn dollars(self) -> f64 {
        self.rounded(1) as f64 / 1e6
    }

    fn text(self) -> String {
        let cents = self.rounded(10_000);
        format!("${}.{:02}", cents / 100, cents % 100)
    }
}

#[derive(Default)]
struct Totals {
    leases: u64,
    active: u64,
    seconds: u64,
    estimated: Cost,
    reserved: Cost,
}

impl Totals {
    fn add(&mut self, tally: &Tally) {
        self.leases += 1;
        self.active += u64::from(tally.reserved_seconds.is_some());
        self.seconds = self.seconds.saturating_add(tally.seconds);
        self.estimated.add(tally, tally.seconds);
        self.reserved.add(tally, tally.reserved_seconds.unwrap_or(tally.seconds));
    }

    /// Adds its fields to the object.
    fn json(&self, mut object: Value) -> Value {
        (object["leases"], object["activeLeases"]) = (self.leases.into(), self.active.into());
        object["runtimeSeconds"] = self.seconds.into();
        object["estimatedUSD"] = self.estimated.dollars().into();
        object["reservedUSD"] = self.reserved.dollars().into();
        object
    }

    fn text(&self) -> String {
        let (Self { leases, active, .. }, runtime) =
            (self, units::duration(Duration::from_secs(self.seconds)));
        let [estimated, reserved] = [self.estimated, self.reserved].map(Cost::text);
        format!("leases={leases} active={active} runtime={runtime} estimated={estimated} reserved={reserved}")
    }
}

/// The largest reservation first.
fn grouped<'a>(tallies: &'a [Tally], key: impl Fn(&'a Tally) -> &'a str) -> Vec<(&'a str, Totals)> {
    let mut groups = BTreeMap::<_, Totals>::new();
    tallies.iter().for_each(|tally| groups.entry(or(key(tally), "unknown")).or_default().add(tally));
    let mut groups = Vec::from_iter(groups);
    groups.sort_by_key(|(_, totals)| Reverse(totals.reserved));
    groups
}

fn month(given: Option<&str>) -> Result<String> {
    match given {
        None => Ok(units::timestamp(SystemTime::now())[.."YYYY-MM".len()].into()),
        Some(month) if humantime::parse_rfc3339(&format!("{month}-01T00:00:00Z")).is_ok() => Ok(month.into()),
        Some(text) => {
            Err(ErrorKind::Usage.error(format!("{text:?} is not a month")).hint("write it as 2027-01"))
        }
    }
}

pub fn show(leases: &Leases, arguments: &Usage) -> Result<()> {
    let (month, scope) = (month(arguments.month.as_deref())?, &arguments.scope);
    let (given, usual) = (Identity::given(), Identity::usual());
    let (our_owner, our_org) = (or(&given.owner, &usual.owner), or(&given.org, &usual.org));
    let owner = arguments.user.as_deref().or((scope == "user").then_some(our_owner));
    let org = arguments.org.as_deref().or((scope == "org").then_some(our_org));
    let is_ours = owner.is_none_or(|it| it == our_owner) && org.is_none_or(|it| it == our_org);
    let (tallies, mut totals) =
        (if is_ours { leases.tallies(&month) } else { Vec::new() }, Totals::default());
    tallies.iter().for_each(|tally| totals.add(tally));
    let groups = [
        ("byOwner", grouped(&tallies, |_| our_owner)),
        ("byOrg", grouped(&tallies, |_| our_org)),
        ("byProvider", grouped(&tallies, |tally| &tally.provider)),
        ("byServerType", grouped(&tallies, |tally| &tally.server_type)),
    ];
    if arguments.json {
        let mut usage = totals.json(json!({ "month": month, "scope": scope, "owner": owner, "org": org }));
        for (field, rows) in groups {
            usage[field] = rows.iter().map(|(key, totals)| totals.json(json!({ "key": key }))).collect();
        }
        // Zero is no limit, and only a coordinator has any.
        let limits = ["maxActiveLeases", "maxMonthlyUSD"]
            .map(|name| ["", "PerOwner", "PerOrg"].map(|whose| (format!("{name}{whose}"), 0)));
        return print_json(
            &json!({ "usage": without_nulls(usage), "limits": Value::from_iter(limits.concat()) }),
        );
    }
    print_lines(lines([&month, scope], [owner, org], &totals, groups.map(|(_, rows)| rows)))
}

fn lines(
    [month, scope]: [&str; 2],
    [owner, org]: [Option<&str>; 2],
    totals: &Totals,
    groups: [Vec<(&str, Totals)>; 4],
) -> Vec<String> {
    let whose = [("user", owner), ("org", org)].map(|(name, it)| it.map(|it| format!(" {name}={it}")));
    let whose: String = whose.into_iter().flatten().collect();
    let mut lines =
        vec![format!("usage month={month} scope={scope}{whose}"), format!("total {}", totals.text())];
    for (title, rows) in ["owners", "orgs", "providers", "server types"]
        .iter()
        .zip(groups)
        .filter(|(_, rows)| !rows.is_empty())
    {
        lines.push(format!("{title}:"));
        lines.extend(rows.iter().map(|(key, totals)| format!("  {key:24} {}", totals.text())));
    }
    lines
}

impl From<&account::Totals> for Totals {
    fn from(told: &account::Totals) -> Self {
        let [leases, active, seconds] =
            [told.leases, told.active_leases, told.runtime_seconds].map(|it| it.max(0) as u64);
        let [estimated, reserved] =
            [told.estimated_usd, told.reserved_usd].map(|dollars| Cost((dollars * 3600e6) as u128));
        Self { leases, active, seconds, estimated, reserved }
    }
}

pub fn show_teams(client: &Client, arguments: &Usage) -> Result<()> {
    let [owner, org] = [&arguments.user, &arguments.org].map(|it| it.as_deref().unwrap_or_default());
    let query = http::query(&[
        ("scope", &arguments.scope),
        ("owner", owner),
        ("org", org),
        ("month", &month(arguments.month.as_deref())?),
    ]);
    // Only an admin sees beyond its own.
    let client =
        if arguments.scope == "user" && owner.is_empty() { client.clone() } else { client.as_admin() };
    let report: UsageReport = client.get(&format!("/usage{query}"))?;
    if arguments.json {
        return print_json(&report);
    }
    let UsageReport { usage, limits } = &report;
    let groups = [&usage.by_owner, &usage.by_org, &usage.by_provider, &usage.by_server_type];
    let groups =
        groups.map(|groups| groups.iter().map(|group| (&*group.key, (&group.totals).into())).collect());
    let whose = [usage.owner.as_deref(), usage.org.as_deref()];
    print_lines(
        lines([&usage.month, &usage.scope], whose, &(&usage.totals).into(), groups)
            .into_iter()
            .chain(caps(limits)),
    )
}

fn caps(limits: &Limits) -> [String; 3] {
    let line = |title, [fleet, user, org]: [Option<String>; 3]| {
        let [fleet, user, org] = [fleet, user, org].map(|cap| cap.unwrap_or("off".into()));
        format!("  {title} fleet={fleet} user={user} org={org}")
    };
    let counts =
        [limits.max_active_leases, limits.max_active_leases_per_owner, limits.max_active_leases_per_org];
    let budgets = [limits.max_monthly_usd, limits.max_monthly_usd_per_owner, limits.max_monthly_usd_per_org];
    [
        "limits:".into(),
        line("active leases:", counts.map(|cap| (cap > 0).then(|| cap.to_string()))),
        line("monthly usd:  ", budgets.map(|cap| (cap > 0.0).then(|| format!("${cap:.2}")))),
    ]
}
