//! What an operator sees: a line of JSON for each event, and metrics.

use std::io::Write;
use std::time::Duration;

use crabbox_api::Time;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::Registry;
use serde_json::{Value, json};

type Labels<const COUNT: usize> = [(&'static str, String); COUNT];

pub fn log(level: &str, event: &str, mut fields: Value) {
    let mut line = json!({ "time": Time::now(), "level": level, "event": event });
    if let (Some(line), Some(fields)) = (line.as_object_mut(), fields.as_object_mut()) {
        line.extend(std::mem::take(fields).into_iter().filter(|(_, value)| !value.is_null()));
    }
    _ = std::io::stderr().write_all(format!("{line}\n").as_bytes());
}

pub struct Metrics {
    registry: Registry,
    requests: Family<Labels<2>, Counter>,
    durations: Family<Labels<1>, Histogram>,
    events: Family<Labels<1>, Counter>,
    pub active_leases: Gauge,
    pub undeleted_machines: Gauge,
}

impl Metrics {
    pub fn new() -> Self {
        let (requests, events, active_leases, undeleted_machines) = Default::default();
        let durations = Family::new_with_constructor(
            (|| Histogram::new(exponential_buckets(0.001, 4.0, 9))) as fn() -> _,
        );
        let mut it = Self {
            registry: Registry::with_prefix("crabbox"),
            requests,
            durations,
            events,
            active_leases,
            undeleted_machines,
        };
        it.registry.register("requests", "Answered requests", it.requests.clone());
        it.registry.register("request_seconds", "How long they took", it.durations.clone());
        it.registry.register(
            "events",
            "What this replica has done to leases and machines",
            it.events.clone(),
        );
        it.registry.register(
            "active_leases",
            "The fleet's leases that count against its cap",
            it.active_leases.clone(),
        );
        it.registry.register(
            "undeleted_machines",
            "Machines whose deletion has failed",
            it.undeleted_machines.clone(),
        );
        it
    }

    pub fn note_request(&self, route: String, status: u16, took: Duration) {
        self.durations.get_or_create(&[("route", route.clone())]).observe(took.as_secs_f64());
        self.requests.get_or_create(&[("route", route), ("status", status.to_string())]).inc();
    }

    /// Counts and logs it.
    pub fn note(&self, level: &str, event: &str, fields: Value) {
        self.events.get_or_create(&[("event", event.into())]).inc();
        log(level, event, fields);
    }

    pub fn text(&self) -> String {
        let mut text = String::new();
        prometheus_client::encoding::text::encode(&mut text, &self.registry)
            .expect("a string takes any text");
        text
    }
}
