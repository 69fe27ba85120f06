//! One replica, and all that its requests and its upkeep share.

use std::collections::HashSet;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use crabbox_core::{Result, id};
use ring::rand::{SecureRandom, SystemRandom};
use tokio::sync::{broadcast, watch};

use crate::auth::Checks;
use crate::config::Config;
use crate::cost::Prices;
use crate::db::{Db, Place};
use crate::watch::Metrics;

pub struct App {
    pub config: Config,
    pub db: Db,
    pub metrics: Metrics,
    pub prices: Prices,
    pub checks: Checks,
    /// Labels the machines of this database.
    pub fleet: String,
    pub replica: String,
    /// The ids of the runs that get an event here.
    pub news: broadcast::Sender<String>,
    pub is_leaving: watch::Sender<bool>,
    /// The leases that this replica is making or deleting a machine for.
    at_work: Mutex<HashSet<String>>,
    nudge: (Mutex<bool>, Condvar),
}

/// A panic ends the process, so no lock is ever left over something broken.
pub fn locked<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

pub fn random<const LENGTH: usize>() -> [u8; LENGTH] {
    let mut bytes = [0; LENGTH];
    SystemRandom::new().fill(&mut bytes).expect("the system gives random bytes");
    bytes
}

pub fn random_hex<const BYTES: usize>() -> String {
    id::hex(&random::<BYTES>())
}

/// While this lives, the lease's worker is known to be at work.
pub struct AtWork {
    pub app: Arc<App>,
    pub lease_id: String,
}

impl Drop for AtWork {
    fn drop(&mut self) {
        locked(&self.app.at_work).remove(&self.lease_id);
        self.app.nudge();
    }
}

impl App {
    pub fn start(config: Config, place: &Place) -> Result<Arc<Self>> {
        let db = Db::open(place, true)?;
        let fleet = db.write(|sql| {
            sql.run(
                "INSERT INTO facts VALUES ('fleet', $1) ON CONFLICT DO NOTHING",
                &[random_hex::<8>().into()],
            )?;
            sql.fact("fleet")
        })?;
        let (prices, checks, at_work, nudge, is_leaving) = Default::default();
        let (metrics, replica, news) = (Metrics::new(), random_hex::<8>(), broadcast::Sender::new(1024));
        let app = Arc::new(Self {
            config,
            db,
            metrics,
            prices,
            checks,
            fleet,
            replica,
            news,
            is_leaving,
            at_work,
            nudge,
        });
        crate::upkeep::start(&app)?;
        Ok(app)
    }

    /// `None` if somebody here is at work on it already.
    pub fn begin_work(self: &Arc<Self>, lease_id: &str) -> Option<AtWork> {
        let is_ours = locked(&self.at_work).insert(lease_id.into());
        is_ours.then(|| AtWork { app: self.clone(), lease_id: lease_id.into() })
    }

    pub fn is_at_work(&self, lease_id: &str) -> bool {
        locked(&self.at_work).contains(lease_id)
    }

    pub fn workload(&self) -> usize {
        locked(&self.at_work).len()
    }

    /// Has the reconciler look at once.
    pub fn nudge(&self) {
        *locked(&self.nudge.0) = true;
        self.nudge.1.notify_one();
    }

    pub fn await_nudge(&self, patience: Duration) {
        let woken = self.nudge.1.wait_timeout_while(locked(&self.nudge.0), patience, |is_nudged| !*is_nudged);
        *woken.unwrap_or_else(PoisonError::into_inner).0 = false;
    }
}
