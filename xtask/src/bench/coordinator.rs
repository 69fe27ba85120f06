//! The coordinator under load, on both databases and beside a peer, with a fake Hetzner that answers at once.

use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::thread;
use std::time::{Duration, Instant};

use crabbox_testkit::{Coordinator, Database, Hetzner};
use serde_json::{Value, json};

use super::Options;
use super::resources::{mebibytes, status};
use super::table::Table;

const CLIENTS: u64 = 16;
const OWNERS: u64 = 10;
const LOAD_TIME: Duration = Duration::from_secs(5);
const IDLE_TIME: Duration = Duration::from_secs(3);

pub type Engine = (&'static str, fn() -> Database);
pub const ENGINES: [Engine; 2] = [("SQLite", Database::sqlite), ("PostgreSQL", Database::postgresql)];

pub struct Service {
    /// First, so that it stops before its database does.
    api: Coordinator,
    _behind: (Database, Hetzner),
    serial: AtomicU64,
}

/// One connection. Its errors end the benchmark.
pub struct Client<'a> {
    service: &'a Service,
    agent: ureq::Agent,
}

impl Service {
    pub fn start(program: &Path, database: Database) -> Self {
        let hetzner = Hetzner::start("/nonexistent".as_ref(), false);
        let api = Coordinator::start(program, &database, &hetzner, &[]);
        Self { api, _behind: (database, hetzner), serial: 0.into() }
    }

    pub fn client(&self) -> Client<'_> {
        Client { service: self, agent: ureq::Agent::config_builder().proxy(None).build().into() }
    }

    /// A lease's number that has not been given out before.
    pub fn serial(&self) -> u64 {
        self.serial.fetch_add(1, Relaxed)
    }

    /// Has all clients repeat the `work` while `goes_on` holds for its number. Returns how long each took.
    pub fn load(
        &self,
        goes_on: impl Fn(u64) -> bool + Sync,
        work: impl Fn(&Client, u64) + Sync,
    ) -> Vec<Duration> {
        let next = AtomicU64::new(0);
        let repeat = || {
            let (client, numbers) = (self.client(), std::iter::repeat_with(|| next.fetch_add(1, Relaxed)));
            Vec::from_iter(
                numbers.take_while(|it| goes_on(*it)).map(|it| super::speed::timed(|| work(&client, it))),
            )
        };
        thread::scope(|scope| {
            let clients = Vec::from_iter((0..CLIENTS).map(|_| scope.spawn(repeat)));
            clients.into_iter().flat_map(|client| client.join().unwrap()).collect()
        })
    }

    /// In a second, and the 99th percentile in milliseconds.
    fn rate(&self, work: impl Fn(&Client, u64) + Sync) -> [f64; 2] {
        let start = Instant::now();
        let mut times = self.load(|_| start.elapsed() < LOAD_TIME, work);
        times.sort();
        [
            times.len() as f64 / start.elapsed().as_secs_f64(),
            times[times.len() * 99 / 100].as_secs_f64() * 1e3,
        ]
    }
}

impl Client<'_> {
    /// As the owner of that lease, or on an admin's route as the admin. `{lease}` in the request stands for its path.
    pub fn ask(&self, lease: u64, request: &str, body: &Value) -> String {
        let (method, path) = request.split_once(' ').unwrap();
        let url =
            self.service.api.url.clone() + &path.replace("{lease}", &format!("leases/{}", lease_id(lease)));
        let is_admins = path.starts_with("/v1/admin") || path == "/metrics";
        let who = if is_admins { "admin".into() } else { format!("owner{}@example.com", lease % OWNERS) };
        let start =
            ureq::http::Request::builder().method(method).uri(url).header("content-type", "application/json");
        let head = Coordinator::headers(&who)
            .into_iter()
            .fold(start, |head, (name, value)| head.header(name, value));
        let body = if body.is_null() { String::new() } else { body.to_string() };
        let answer = self.agent.run(head.body(body).unwrap());
        answer
            .and_then(|it| it.into_body().read_to_string())
            .unwrap_or_else(|cause| panic!("{request}: {cause}"))
    }

    pub fn create(&self) -> u64 {
        let lease = self.service.serial();
        self.ask(lease, "POST /v1/leases", &order(lease));
        lease
    }

    /// Returns the run's path.
    pub fn begin_run(&self, lease: u64) -> String {
        let run =
            self.ask(lease, "POST /v1/runs", &json!({ "leaseID": lease_id(lease), "command": ["true"] }));
        format!("/v1/runs/{}", serde_json::from_str::<Value>(&run).unwrap()["run"]["id"].as_str().unwrap())
    }
}

pub fn lease_id(number: u64) -> String {
    format!("cbx_{number:012x}")
}

pub fn order(lease: u64) -> Value {
    json!({
        "leaseID": lease_id(lease), "slug": format!("box{lease}"), "provider": "hetzner", "class": "standard",
        "sshPublicKey": format!("ssh-ed25519 AAAAC3NzaC1lZDI1NTE5AAAAIA{lease:042}"), "idleTimeoutSeconds": 5400,
    })
}

pub fn event() -> Value {
    json!({ "type": "stdout", "stream": "stdout", "data": "test tree::only_what_differs_is_sent ... ok\n" })
}

/// Heartbeats, events and creates, and then the idle memory in KiB.
fn measure(program: &Path, database: Database) -> ([[f64; 2]; 3], u64) {
    let service = Service::start(program, database);
    service.load(|number| number < 100, |client, _| _ = client.create());
    let runs = Vec::from_iter((0..100).map(|lease| service.client().begin_run(lease)));
    thread::sleep(IDLE_TIME);
    let (memory, event) = (status(service.api.pid(), "VmRSS"), event());
    let rates = [
        service.rate(|client, number| _ = client.ask(number % 100, "POST /v1/{lease}/heartbeat", &json!({}))),
        service.rate(|client, number| {
            client.ask(number % 100, &format!("POST {}/events", runs[number as usize % 100]), &event);
        }),
        service.rate(|client, _| _ = client.create()),
    ];
    (rates, memory)
}

pub fn throughput(program: &Path, options: &Options) -> Table {
    let peer = options.peer_coordinator.as_deref().map(|peer| measure(peer, Database::postgresql()));
    let ours = ENGINES.map(|(_, database)| measure(program, database()));
    let headings = ["Case"].into_iter().chain(ENGINES.map(|(name, _)| name)).chain(peer.map(|_| "Peer"));
    let mut table = Table::new(&Vec::from_iter(headings));
    for (row, case) in ["Heartbeats", "Event appends", "Creates"].into_iter().enumerate() {
        let cell = |[rate, slow]: [f64; 2]| format!("{rate:.0}/s, p99 {slow:.0} ms");
        let ratio = |rate: f64| {
            peer.map(|(theirs, _)| format!(" ({:.1}x)", rate / theirs[row][0])).unwrap_or_default()
        };
        let cells = ours.iter().map(|(rates, _)| cell(rates[row]) + &ratio(rates[row][0]));
        table.add(case.into(), cells.chain(peer.map(|(theirs, _)| cell(theirs[row]))).collect());
    }
    table.add(
        "Idle memory".into(),
        ours.into_iter().chain(peer).map(|(_, memory)| mebibytes(memory)).collect(),
    );
    table
}
