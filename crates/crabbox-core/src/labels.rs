//! A lease's labels. Its machine carries them, and its claim keeps them current.

use std::collections::BTreeMap;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use serde::{Deserialize, Serialize};

use crate::money::Micros;

const PRICE: &str = "price_micro_usd_per_hour";
/// On a machine, it names the coordinator's database that made it. Callers choose lease ids, so those can clash.
pub const FLEET: &str = "coordinator";
const LONGEST_VALUE: usize = 63;
pub const LONGEST_TTL: Duration = Duration::from_secs(24 * 3600);

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Labels(pub BTreeMap<String, String>);

pub fn unix_seconds(time: SystemTime) -> u64 {
    time.duration_since(UNIX_EPOCH).unwrap_or_default().as_secs()
}

impl Labels {
    /// Empty if it is not set.
    pub fn get(&self, name: &str) -> &str {
        self.0.get(name).map_or("", String::as_str)
    }

    /// The text as every provider takes it.
    pub fn plain(text: &str) -> String {
        let is_plain = |c: char| c.is_ascii_alphanumeric() || "_.-".contains(c);
        let plain: String =
            text.chars().map(|c| if is_plain(c) { c } else { '_' }).take(LONGEST_VALUE).collect();
        Some(plain.trim_matches(['_', '.', '-'])).filter(|it| !it.is_empty()).unwrap_or("unknown").into()
    }

    pub fn set(&mut self, name: &str, value: impl ToString) {
        self.0.insert(name.into(), Self::plain(&value.to_string()));
    }

    pub fn hourly_price(&self) -> Option<Micros> {
        self.get(PRICE).parse().ok().map(Micros)
    }

    pub fn set_hourly_price(&mut self, price: Option<Micros>) {
        self.0.remove(PRICE);
        price.inspect(|price| self.set(PRICE, price.0));
    }

    pub fn time(&self, name: &str) -> Option<SystemTime> {
        let text = self.get(name);
        let seconds =
            text.parse().ok().and_then(|seconds| UNIX_EPOCH.checked_add(Duration::from_secs(seconds)));
        seconds.or_else(|| humantime::parse_rfc3339(text).ok())
    }

    fn duration(&self, name: &str) -> Option<Duration> {
        self.get(name).parse::<u32>().ok().map(|seconds| Duration::from_secs(seconds.into()))
    }

    pub fn idle_timeout(&self) -> Option<Duration> {
        self.duration("idle_timeout_secs").or(self.duration("idle_timeout"))
    }

    pub fn set_idle_timeout(&mut self, timeout: Duration) {
        ["idle_timeout", "idle_timeout_secs"]
            .into_iter()
            .for_each(|name| self.set(name, timeout.as_secs().max(1)));
    }

    /// When the TTL ends, which no touch moves.
    pub fn end_of_life(&self) -> Option<SystemTime> {
        Some(self.time("created_at")? + self.duration("ttl_secs")?)
    }

    pub fn expires_at(&self) -> Option<SystemTime> {
        self.time("expires_at")
    }

    pub fn touch(&mut self, now: SystemTime) {
        self.set("last_touched_at", unix_seconds(now));
        // Rounded up, so that a lease never gets less than its idle timeout.
        let idle_at = self.idle_timeout().map(|timeout| now + timeout + Duration::from_millis(999));
        if let Some(expiry) = idle_at.into_iter().chain(self.end_of_life()).min() {
            self.set("expires_at", unix_seconds(expiry));
        }
    }

    pub fn is_kept(&self) -> bool {
        self.get("keep") == "true"
    }

    /// How often a lease in use is touched.
    pub fn heartbeat(&self) -> Duration {
        (self.idle_timeout().unwrap_or(Duration::MAX) / 3)
            .clamp(Duration::from_secs(5), Duration::from_secs(60))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_touch_moves_the_expiry_up_to_the_ttl() {
        let mut labels = Labels::default();
        labels.0.insert("created_at".into(), "1970-01-01T00:16:40Z".into());
        labels.set("ttl_secs", 100);
        labels.set_idle_timeout(Duration::from_secs(30));
        for (now, expiry) in [(1000, "1030"), (1060, "1090"), (1090, "1100")] {
            labels.touch(UNIX_EPOCH + Duration::from_secs(now));
            assert_eq!(labels.get("expires_at"), expiry);
        }
    }

    #[test]
    fn values_are_made_plain() {
        let mut labels = Labels::default();
        for (given, kept) in [("a b/c!", "a_b_c"), ("--", "unknown"), (&"x".repeat(80), &"x".repeat(63))] {
            labels.set("name", given);
            assert_eq!(labels.get("name"), kept);
        }
    }
}
