//! Each of the coordinator's routes with a bounded reply, on a small database and on a large one.

use std::collections::BTreeMap;
use std::path::Path;
use std::time::Duration;

use serde_json::{Value, json};

use super::coordinator::{Client, ENGINES, Service, event, lease_id, order};
use super::speed::{Race, timed};
use super::table::Table;

/// How many leases are stored, and how many of them are active.
const SIZES: [(u64, u64); 2] = [(100, 50), (100_000, 10_000)];
/// Each stores three more leases.
const LAPS: usize = 60;
/// Until the threads that the filling has started are gone, and PostgreSQL has vacuumed, as it does each minute.
const REST: Duration = Duration::from_secs(70);
/// Short enough that both databases fill each list.
const READS: [&str; 13] = [
    "GET /v1/leases?limit=5",
    "GET /v1/leases?state=active&limit=5",
    "GET /v1/leases?state=released&provider=ssh&limit=5",
    "GET /v1/admin/leases?limit=5",
    "GET /v1/admin/leases?state=active&owner=owner1@example.com&limit=5",
    "GET /v1/runs?limit=5",
    "GET /v1/runs?state=running&limit=5",
    "GET /v1/usage",
    "GET /v1/providers/hetzner/readiness",
    "GET /v1/whoami",
    "GET /v1/health",
    "GET /v1/ready",
    "GET /metrics",
];

fn registration() -> Value {
    json!({ "provider": "ssh", "target": "linux", "host": "127.0.0.1" })
}

/// Active leases have a machine and a run. The others were registered, which is quicker.
fn fill(service: &Service, (stored, active): (u64, u64)) {
    let register_and_release = |client: &Client, _| {
        let lease = service.serial();
        client.ask(lease, "PUT /v1/{lease}/registration", &registration());
        client.ask(lease, "POST /v1/{lease}/release", &json!({}));
    };
    service.load(|number| number < active, |client, _| _ = client.begin_run(client.create()));
    service.load(|number| number < stored - active, register_and_release);
}

/// Takes new leases and a run through their lives, on both services by turns.
fn lap(services: &[Service; 2], clients: &[Client; 2], races: &mut BTreeMap<String, Race>) {
    let [own, fixed, canceled, registered] = [(); 4].map(|()| services.each_ref().map(Service::serial));
    let runs = std::cell::OnceCell::<[String; 2]>::new();
    let mut step = |leases: [u64; 2], request: &str, body: &dyn Fn(u64) -> Value| {
        races.entry(request.into()).or_default().lap(&[0, 1], |&side| {
            let (lease, run) = (leases[side], runs.get().map_or("", |runs| &runs[side]));
            let request = request.replace("/v1/{run}", run).replace("{slug}", &format!("box{lease}"));
            let (request, body) = (request.replace("{id}", &lease_id(lease)), body(lease));
            timed(|| _ = clients[side].ask(lease, &request, &body))
        });
    };
    let (none, empty) = (&|_| Value::Null, &|_| json!({}));
    step(own, "POST /v1/leases", &order);
    step(fixed, "PUT /v1/{lease}", &order);
    step(registered, "PUT /v1/{lease}/registration", &|_| registration());
    step(
        canceled,
        "POST /v1/{lease}/cancel-create",
        &|lease| json!({ "createAttemptID": format!("cat_{lease:032x}") }),
    );
    step(own, "POST /v1/{lease}/heartbeat", empty);
    step(own, "PUT /v1/{lease}/share", &|_| json!({ "users": { "guest@example.com": "use" } }));
    step(own, "POST /v1/runs", &|lease| json!({ "leaseID": lease_id(lease), "command": ["true"] }));
    runs.get_or_init(|| [0, 1].map(|side| clients[side].begin_run(own[side])));
    step(own, "POST /v1/{run}/events", &|_| event());
    step(own, "POST /v1/{run}/telemetry", &|_| json!({ "telemetry": { "load1": 1 } }));
    step(own, "POST /v1/{run}/finish", &|_| json!({ "exitCode": 0, "log": "ok" }));
    let own_reads =
        ["GET /v1/{lease}", "GET /v1/leases/{slug}", "GET /v1/{lease}/share", "GET /v1/runs?leaseID={id}"];
    let run_reads = ["GET /v1/{run}", "GET /v1/{run}/events", "GET /v1/{run}/logs"];
    READS.into_iter().chain(own_reads).chain(run_reads).for_each(|request| step(own, request, none));
    step(own, "DELETE /v1/{lease}/share", empty);
    step(registered, "POST /v1/admin/{lease}/release", empty);
    step(own, "POST /v1/{lease}/release", &|_| json!({ "delete": true }));
    step(fixed, "POST /v1/admin/{lease}/delete", none);
}

pub fn growth(program: &Path) -> Table {
    let mut table = Table::new(&["Database", "Requests", "Median growth", "Most growth"]);
    for (name, database) in ENGINES {
        let services = SIZES.map(|_| Service::start(program, database()));
        services.iter().zip(SIZES).for_each(|(service, size)| fill(service, size));
        rustix::fs::sync();
        std::thread::sleep(REST);
        let (clients, mut races) = (services.each_ref().map(Service::client), BTreeMap::new());
        (0..LAPS).for_each(|_| lap(&services, &clients, &mut races));
        let mut routes = Vec::from_iter(races.into_iter().map(|(request, race)| (race.medians(), request)));
        routes.sort_by(|(a, _), (b, _)| (a[1] / a[0]).total_cmp(&(b[1] / b[0])));
        let show = |(ms, request): &(Vec<f64>, String)| {
            format!("{:.2}x (`{request}`, {:.2} to {:.2} ms)", ms[1] / ms[0], ms[0], ms[1])
        };
        routes.iter().for_each(|route| eprintln!("  {}", show(route)));
        let cells =
            vec![routes.len().to_string(), show(&routes[routes.len() / 2]), show(&routes[routes.len() - 1])];
        table.add(name.into(), cells);
    }
    table
}
