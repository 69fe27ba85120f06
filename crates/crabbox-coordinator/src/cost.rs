//! Prices, caps and usage. Money is in millionths of a dollar, and rounded only to be shown.

use std::collections::{BTreeMap, HashMap};
use std::sync::Mutex;
use std::time::{Duration, Instant};

use crabbox_api::Time;
use crabbox_api::account::{Group, Limits, Totals, Usage, UsageReport};
use crabbox_api::lease::Lease;
use crabbox_core::money::Micros;

use crate::app::locked;
use crate::db::{Cell, Sql};
use crate::http::{Call, Reply};
use crate::leases::Stored;
use crate::refusal::{Outcome, Refusal, given, or};

const LEVELS: [&str; 3] = ["fleet", "owner", "org"];
const PRICE_LIFE: Duration = Duration::from_secs(3600);
/// How long a provider that could not tell a price is not asked again.
const GUESS_LIFE: Duration = Duration::from_secs(60);
/// A lease that is ended within this many seconds of its TTL begins no new period, since its machine came later too.
const PUNCTUAL: u64 = 2;
const MOST_PRICES: usize = 10_000;
pub const ACTIVE: &str = "active";
pub const UNDELETED: &str = "undeleted";

/// Each for the fleet, an owner and an org. Zero is no limit.
pub struct Caps {
    pub counts: [i64; 3],
    pub budgets: [i64; 3],
    pub capacity_admins: Vec<String>,
    pub capacity_admin_count: i64,
}

#[derive(Default)]
pub struct Prices(Mutex<HashMap<String, (Instant, Micros)>>);

impl Prices {
    /// A price that was once live beats the `usual` one.
    pub fn get(&self, key: String, live: impl FnOnce() -> Option<Micros>, usual: Micros) -> Micros {
        let known = locked(&self.0).get(&key).copied();
        if let Some((_, price)) = known.filter(|(until, _)| *until > Instant::now()) {
            return price;
        }
        let (life, price) =
            live().map_or((GUESS_LIFE, known.map_or(usual, |(_, price)| price)), |price| (PRICE_LIFE, price));
        let mut prices = locked(&self.0);
        (prices.len() >= MOST_PRICES).then(|| prices.clear());
        prices.insert(key, (Instant::now() + life, price));
        price
    }
}

/// Rounded up, so that no sum of small leases passes a budget.
pub fn cost(hourly: i64, seconds: i64) -> i64 {
    (hourly.saturating_mul(seconds).saturating_add(3599)) / 3600
}

pub fn dollars(micros: i64) -> f64 {
    micros as f64 / 1e6
}

pub fn to_cents(micros: i64) -> f64 {
    (micros.saturating_add(5000) / 10_000) as f64 / 100.0
}

/// The names of the counters that a lease's caps read: its counts, then its months. It counts for as long as it costs.
fn counter_names(lease: &Lease) -> [[String; 3]; 2] {
    let whose = [String::new(), format!("\nowner\n{}", lease.owner), format!("\norg\n{}", lease.org)];
    [ACTIVE.into(), format!("spent {}", lease.created_at.month())]
        .map(|kind: String| whose.clone().map(|whose| kind.clone() + &whose))
}

impl Caps {
    /// Refuses what would add to these `counts` and `spent` amounts beyond a cap.
    fn check(
        &self,
        owner: &str,
        [counts, spent]: [[i64; 3]; 2],
        (leases, micros): (i64, i64),
    ) -> Result<(), String> {
        let mut caps = self.counts;
        if caps[1] > 0 && self.capacity_admins.contains(&owner.to_lowercase()) {
            caps[1] = caps[1].max(self.capacity_admin_count);
        }
        let over = |caps: [i64; 3], has: [i64; 3], more: i64| {
            let wanted = (0..3).map(|level| (LEVELS[level], has[level].saturating_add(more), caps[level]));
            wanted.into_iter().find(|(_, wanted, cap)| more > 0 && *cap > 0 && wanted > cap)
        };
        let money = |micros: i64| Micros(micros as u64);
        match (over(caps, counts, leases), over(self.budgets, spent, micros)) {
            (Some((level, wanted, cap)), _) => {
                Err(format!("active lease limit for {level} exceeded: {wanted}/{cap}"))
            }
            (_, Some((level, wanted, cap))) => {
                Err(format!("monthly budget for {level} exceeded: {}/{}", money(wanted), money(cap)))
            }
            _ => Ok(()),
        }
    }

    /// Fails unless a change from `before`, or a new lease, fits.
    pub fn admit(&self, sql: &mut Sql, before: Option<&Stored>, after: &Stored) -> Outcome<()> {
        let names = counter_names(&after.lease);
        let parameters = Vec::from_iter(names.as_flattened().iter().map(Cell::from));
        let rows = sql
            .rows("SELECT name, amount FROM counters WHERE name IN ($1, $2, $3, $4, $5, $6)", &parameters)?;
        let amount =
            |name: String| rows.iter().find(|row| row[0].text() == name).map_or(0, |row| row[1].integer());
        let more = (before.is_none().into(), after.committed() - before.map_or(0, Stored::committed));
        let checked = self.check(&after.lease.owner, names.map(|names| names.map(amount)), more);
        checked.map_err(|message| Refusal::new(429, "cost_limit_exceeded", message))
    }

    fn shown(&self) -> Limits {
        let [max_active_leases, max_active_leases_per_owner, max_active_leases_per_org] = self.counts;
        let [max_monthly_usd, max_monthly_usd_per_owner, max_monthly_usd_per_org] = self.budgets.map(dollars);
        Limits {
            max_active_leases,
            max_active_leases_per_owner,
            max_active_leases_per_org,
            capacity_admin_owners: self.capacity_admins.clone(),
            max_active_leases_per_capacity_admin: self.capacity_admin_count,
            max_monthly_usd,
            max_monthly_usd_per_owner,
            max_monthly_usd_per_org,
        }
    }
}

/// As the columns of `tallies`: leases, active, running, seconds, rate, cost and committed.
///
/// One that is running has its start taken off, so that adding the time since the month began gives its amounts now.
type Tally = [i64; 7];

impl Stored {
    /// Its whole TTL while its machine runs, and afterwards the time that it had one.
    fn billed_seconds(&self) -> i64 {
        let seconds = match self.paid_until {
            None => self.lease.ttl_seconds,
            Some(_) if self.lease.cloud_id.is_empty() => 0,
            Some(end) => match end.since(self.lease.created_at).as_secs().max(1) {
                ran if ran <= self.lease.ttl_seconds + PUNCTUAL => ran.min(self.lease.ttl_seconds),
                ran => ran,
            },
        };
        seconds.next_multiple_of(self.billing_period.max(1) as u64) as i64
    }

    pub fn committed(&self) -> i64 {
        cost(self.hourly, self.billed_seconds())
    }

    fn tally(&self) -> Tally {
        let start = self.lease.created_at;
        let into_month = start.since(Time::start_of(&start.month()).unwrap_or(start)).as_secs() as i64;
        let (running, seconds) =
            self.paid_until.map_or((1, -into_month), |end| (0, end.since(start).as_secs() as i64));
        [
            1,
            self.lease.state.is_live().into(),
            running,
            seconds,
            running * self.hourly,
            if running == 1 { seconds } else { self.billed_seconds() } * self.hourly,
            self.committed(),
        ]
    }
}

/// Brings the sums from what `before` added to them to what `after` does.
pub fn account(sql: &mut Sql, before: Option<&Stored>, after: &Stored) -> Outcome<()> {
    let (mut counters, mut tallies) = (BTreeMap::<String, i64>::new(), BTreeMap::<_, Tally>::new());
    for (stored, sign) in
        before.map(|it| (it, -1)).into_iter().chain([(after, 1)]).filter(|(it, _)| it.is_managed())
    {
        let (lease, tally) = (&stored.lease, stored.tally());
        let [_, _, running, .., committed] = tally;
        for (names, amount) in counter_names(lease).into_iter().zip([running, committed]) {
            names.into_iter().for_each(|name| *counters.entry(name).or_default() += sign * amount);
        }
        *counters.entry(UNDELETED.into()).or_default() += sign * i64::from(lease.cleanup_error.is_some());
        let sums =
            tallies.entry([&lease.owner, &lease.org, &lease.provider, &lease.server_type]).or_default();
        sums.iter_mut().zip(tally).for_each(|(sum, amount)| *sum += sign * amount);
    }
    let changes = Vec::from_iter(
        counters.into_iter().filter(|(_, it)| *it != 0).flat_map(|(name, it)| [name.into(), it.into()]),
    );
    if !changes.is_empty() {
        let rows = Vec::from_iter((1..changes.len()).step_by(2).map(|at| format!("(${at}, ${})", at + 1)))
            .join(", ");
        let add = "ON CONFLICT (name) DO UPDATE SET amount = counters.amount + excluded.amount";
        sql.run(&format!("INSERT INTO counters VALUES {rows} {add}"), &changes)?;
    }
    for (key, tally) in tallies.into_iter().filter(|(_, tally)| *tally != Tally::default()) {
        let row = [after.lease.created_at.month().into()]
            .into_iter()
            .chain(key.map(Cell::from))
            .chain(tally.map(Cell::from));
        let statement = "INSERT INTO tallies AS t VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11, $12) \
            ON CONFLICT (month, owner, org, provider, server_type) DO UPDATE SET leases = t.leases + $6, active = t.active + $7, \
            running = t.running + $8, seconds = t.seconds + $9, rate = t.rate + $10, cost = t.cost + $11, committed = t.committed + $12";
        sql.run(statement, &Vec::from_iter(row))?;
    }
    Ok(())
}

fn totals<'a>(rows: impl Iterator<Item = &'a Vec<Cell>>, into_month: i64) -> Totals {
    let sum = |sums: Tally, row: &Vec<Cell>| std::array::from_fn(|at| sums[at] + row[4 + at].integer());
    let [leases, active_leases, running, seconds, rate, cost, committed] = rows.fold(Tally::default(), sum);
    let so_far = (i128::from(cost) + i128::from(rate) * i128::from(into_month)) / 3600;
    let (estimated_usd, reserved_usd) = (to_cents(so_far as i64), to_cents(committed));
    Totals {
        leases,
        active_leases,
        runtime_seconds: seconds + running * into_month,
        estimated_usd,
        reserved_usd,
    }
}

pub fn usage(call: &Call) -> Outcome<Reply> {
    let (who, month) = (call.who(), or(call.query("month"), &Time::now().month()));
    let start = Time::start_of(&month).ok_or_else(|| Refusal::bad("invalid_month", "write it as 2027-01"))?;
    let asked = |name, own: &str| Some(or(call.query(name), own));
    let (scope, owner, org) = match or(call.query("scope"), "user").as_str() {
        "user" | "org" | "all" if !who.admin => ("user", Some(who.owner.clone()), Some(who.org.clone())),
        "user" => ("user", asked("owner", &who.owner), given(call.query("org"))),
        "org" => ("org", None, asked("org", &who.org)),
        "all" => ("all", None, None),
        _ => return Err(Refusal::bad("invalid_scope", "it is user, org or all")),
    };
    let select = "SELECT owner, org, provider, server_type, leases, active, running, seconds, rate, cost, committed FROM tallies WHERE month = $1";
    let mut rows = call.app.db.read(|sql| match &owner {
        Some(owner) => sql.rows(&format!("{select} AND owner = $2"), &[Cell::from(&month), owner.into()]),
        None => sql.rows(select, &[Cell::from(&month)]),
    })?;
    rows.retain(|row| row[4].integer() > 0 && org.as_ref().is_none_or(|org| org == row[1].text()));
    let into_month = Time::now().since(start).as_secs() as i64;
    let [by_owner, by_org, by_provider, by_server_type] = [0, 1, 2, 3].map(|column| {
        let mut groups = BTreeMap::<_, Vec<_>>::new();
        rows.iter().for_each(|row| groups.entry(row[column].text()).or_default().push(row));
        let group = |(key, rows): (&str, Vec<_>)| Group {
            key: key.into(),
            totals: totals(rows.into_iter(), into_month),
        };
        let mut groups = Vec::from_iter(groups.into_iter().map(group));
        groups.sort_by(|a, b| b.totals.reserved_usd.total_cmp(&a.totals.reserved_usd));
        groups
    });
    let totals = totals(rows.iter(), into_month);
    let usage = Usage {
        month,
        scope: scope.into(),
        totals,
        by_owner,
        by_org,
        by_provider,
        by_server_type,
        owner,
        org,
    };
    Reply::ok(&UsageReport { usage, limits: call.app.config.caps.shown() })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn counts_come_before_budgets_and_a_cap_may_be_met_exactly() {
        let caps = Caps {
            counts: [9, 2, 0],
            budgets: [0, 0, 1_000_000],
            capacity_admins: vec!["ops".into()],
            capacity_admin_count: 5,
        };
        let check = |owner, count, spent| {
            caps.check(owner, [[count; 3], [spent; 3]], (1, 250_000)).err().unwrap_or_default()
        };
        assert_eq!(check("a", 1, 750_000), "");
        assert_eq!(check("a", 1, 750_001), "monthly budget for org exceeded: $1.000001/$1.00");
        assert_eq!(check("a", 2, 999_999), "active lease limit for owner exceeded: 3/2");
        assert_eq!(
            [check("Ops", 4, 0), check("Ops", 9, 0)],
            ["", "active lease limit for fleet exceeded: 10/9"]
        );
    }
}
