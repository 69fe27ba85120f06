//! How long each lease has lasted, and at what price. A released one is a line in the file of its month.

use std::collections::BTreeMap;
use std::fs::{self, DirBuilder, File};
use std::io::Write;
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::PathBuf;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use crabbox_core::labels::unix_seconds;
use crabbox_core::units;
use serde::{Deserialize, Serialize};

use crate::claim::Claim;
use crate::store::Leases;

/// Times are in Unix seconds.
#[derive(Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Tally {
    pub lease_id: String,
    pub provider: String,
    pub server_type: String,
    pub started_at: u64,
    pub seconds: u64,
    pub micro_usd_per_hour: u64,
    /// How long it may come to last, if it is not released yet.
    #[serde(skip)]
    pub reserved_seconds: Option<u64>,
}

impl Tally {
    /// `None` if no machine was made for it.
    fn of(claim: &Claim) -> Option<Self> {
        let (labels, now) = (&claim.labels, SystemTime::now());
        let start = labels.time("created_at").filter(|start| *start <= now + Duration::from_secs(86_400))?;
        let since_start = |time: SystemTime| time.duration_since(start).unwrap_or_default().as_secs();
        (claim.is_managed() && !claim.cloud_id.is_empty()).then(|| Self {
            lease_id: claim.lease_id.clone(),
            provider: claim.provider.clone(),
            server_type: labels.get("server_type").into(),
            started_at: unix_seconds(start),
            seconds: since_start(now),
            micro_usd_per_hour: labels.hourly_price().unwrap_or_default().0,
            reserved_seconds: Some(since_start(labels.end_of_life().map_or(now, |end| end.max(now)))),
        })
    }

    fn month(&self) -> String {
        units::timestamp(UNIX_EPOCH + Duration::from_secs(self.started_at))[.."YYYY-MM".len()].into()
    }
}

impl Leases {
    fn tally_file(&self, month: &str) -> PathBuf {
        self.folders.state.join(format!("usage/{month}.v1.jsonl"))
    }

    /// A release matters more than its tally, so a failure here is let pass.
    pub(crate) fn note_end(&self, claim: &Claim) {
        let Some(tally) = Tally::of(claim) else { return };
        // Each line starts afresh, in case a full disk cut the last one short.
        let line = format!("\n{}", serde_json::json!(tally));
        _ = DirBuilder::new().mode(0o700).create(self.folders.state.join("usage"));
        let file =
            File::options().create(true).append(true).mode(0o600).open(self.tally_file(&tally.month()));
        _ = file.and_then(|mut file| file.write_all(line.as_bytes()));
    }

    /// The leases that were made in this month, given as `YYYY-MM` in UTC.
    pub fn tallies(&self, month: &str) -> Vec<Tally> {
        // In this order, one that is just being released is seen twice rather than never.
        let (claims, text) = (self.all().0, fs::read(self.tally_file(month)).unwrap_or_default());
        let active = claims.iter().filter_map(Tally::of).filter(|tally| tally.month() == month);
        let ended = text.split(|&byte| byte == b'\n').filter_map(|line| serde_json::from_slice(line).ok());
        let keyed = active.chain(ended).map(|tally| ((tally.lease_id.clone(), tally.started_at), tally));
        keyed.collect::<BTreeMap<_, _>>().into_values().collect()
    }
}
