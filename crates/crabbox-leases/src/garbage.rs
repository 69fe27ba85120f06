//! What `cleanup` may release.

use std::time::{Duration, SystemTime};

use crabbox_core::Result;
use crabbox_core::settings::Settings;
use crabbox_providers::Power;

use crate::claim::{Claim, RELEASED};
use crate::release::Released;
use crate::store::{Leases, Lock};

/// How long past its expiry a lease that says it is busy is believed.
const BUSY_GRACE: Duration = Duration::from_secs(12 * 3600);

impl Claim {
    fn has_ended(&self, now: SystemTime) -> bool {
        let grace =
            if matches!(self.state(), "running" | "provisioning") { BUSY_GRACE } else { Duration::ZERO };
        matches!(self.state(), "failed" | "expired") || self.is_overdue(now - grace)
    }

    /// What cannot be read never qualifies.
    fn is_idle_past(&self, grace: Duration, now: SystemTime) -> bool {
        let (used, idle) = (humantime::parse_rfc3339(self.last_used_at.trim()), self.idle_timeout_seconds);
        let end = used.ok().and_then(|used| used.checked_add(Duration::from_secs(idle).checked_add(grace)?));
        idle > 0 && end.is_some_and(|end| now > end)
    }
}

impl Leases {
    pub fn is_garbage(&self, claim: &Claim, current: &Settings) -> Result<bool> {
        if claim.state() == RELEASED {
            return Ok(true);
        }
        let is_spared = claim.hold.is_some() || claim.is_unfinished_fixed() || !claim.is_managed();
        if is_spared || !self.is_free(&claim.lease_id, Lock::Users)? {
            return Ok(false);
        }
        if claim.is_due() || claim.labels.get("keep") != "false" || !claim.detached_runs.is_empty() {
            return Ok(claim.is_due());
        }
        let now = SystemTime::now();
        let Some(grace) = claim.adapter().ok().and_then(|adapter| adapter.rules.cleanup_grace) else {
            return Ok(claim.has_ended(now));
        };
        let provider = self.provider(claim, Some(current))?.expect("it is managed");
        Ok(match self.look(&*provider, &mut claim.clone())? {
            None => !claim.is_fixed_once(),
            Some(machine) => {
                matches!(machine.power, Power::Stopped | Power::Suspended | Power::Failed)
                    || claim.is_idle_past(grace, now)
            }
        })
    }

    /// Releases it if it is garbage and unused at this moment.
    pub fn collect(&self, claim: &Claim, current: &Settings) -> Result<Option<Released>> {
        if !self.is_garbage(claim, current)? {
            return Ok(None);
        }
        let is_still = |now: &Claim| {
            let is_untouched = (&now.last_used_at, now.release) == (&claim.last_used_at, claim.release);
            Ok(now.state() == RELEASED || (is_untouched && self.is_free(&now.lease_id, Lock::Users)?))
        };
        self.release_if(&claim.lease_id, Some(current), false, is_still)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_lease_is_idle_only_strictly_past_its_timeout_and_the_grace() {
        let at = |seconds| std::time::UNIX_EPOCH + Duration::from_secs(seconds);
        let is_idle = |last_used: &str, idle_timeout_seconds, now| {
            let claim = Claim { last_used_at: last_used.into(), idle_timeout_seconds, ..Claim::default() };
            claim.is_idle_past(Duration::from_secs(100), at(now))
        };
        let used = " 1970-01-01T00:00:10Z\n";
        assert!(is_idle(used, 5, 116) && !is_idle(used, 5, 115));
        assert!(!is_idle(used, 0, 999) && !is_idle(used, u64::MAX, 999) && !is_idle("yesterday", 5, 999));
    }
}
