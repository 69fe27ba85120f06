//! `crabbox usage`: the leases that this machine has made, all of which are its user's.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::time::{Duration, SystemTime};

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
        ("byOwner", "owners", grouped(&tallies, |_| our_owner)),
        ("byOrg", "orgs", grouped(&tallies, |_| our_org)),
        ("byProvider", "providers", grouped(&tallies, |tally| &tally.provider)),
        ("byServerType", "server types", grouped(&tallies, |tally| &tally.server_type)),
    ];
    if arguments.json {
        let mut usage = totals.json(json!({ "month": month, "scope": scope, "owner": owner, "org": org }));
        for (field, _, rows) in groups {
            usage[field] = rows.iter().map(|(key, totals)| totals.json(json!({ "key": key }))).collect();
        }
        // Zero is no limit, and only a coordinator has any.
        let limits = ["maxActiveLeases", "maxMonthlyUSD"]
            .map(|name| ["", "PerOwner", "PerOrg"].map(|whose| (format!("{name}{whose}"), 0)));
        return print_json(
            &json!({ "usage": without_nulls(usage), "limits": Value::from_iter(limits.concat()) }),
        );
    }
    let whose = [("user", owner), ("org", org)].map(|(name, it)| it.map(|it| format!(" {name}={it}")));
    let whose: String = whose.into_iter().flatten().collect();
    let mut lines =
        vec![format!("usage month={month} scope={scope}{whose}"), format!("total {}", totals.text())];
    for (_, title, rows) in groups.iter().filter(|(_, _, rows)| !rows.is_empty()) {
        lines.push(format!("{title}:"));
        lines.extend(rows.iter().map(|(key, totals)| format!("  {key:24} {}", totals.text())));
    }
    print_lines(lines)
}
