//! A stateful fake of the Hetzner Cloud API on a loopback port, with a project that a test can read, change and spoil.

mod guests;
mod project;
mod shapes;
pub(crate) mod wire;

use std::fs::File;
use std::io::{BufReader, Write};
use std::net::{Shutdown, TcpStream};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread;
use std::time::Duration;

use rustix::process::Signal;
use serde_json::{Value, json};

use self::guests::Guests;
use self::project::Project;
use self::wire::{Reply, Request, refusal};
use crate::listener::Listener;
use crate::{World, installed, signal};

/// What happens to a call, in place of the usual.
#[derive(Clone, Debug)]
pub enum HetznerFault {
    /// It has no effect, and gets this status and error code. The message quotes the token, as a careless proxy's might.
    Refuse(u16, &'static str),
    /// It has its effect, and is answered so all the same.
    FailLate(u16, &'static str),
    /// It has no effect, and gets this status and body.
    Answer(u16, Value),
    /// It has its effect, and the connection ends.
    LoseReply,
    /// It has its effect at once, and the reply comes late.
    Delay(Duration),
    /// Both its effect and the reply come late.
    Stall(Duration),
    /// The calling process is killed, and the call has no effect.
    CrashBefore,
    /// The calling process is killed, and the call has its effect this much later.
    CrashDuring(Duration),
    /// It has its effect, and the calling process is killed.
    CrashAfter,
}

#[derive(Default)]
struct State {
    project: Project,
    /// Each strikes the calls that start so, this many more times.
    faults: Vec<(String, usize, HetznerFault)>,
    calls: Vec<String>,
}

pub struct Hetzner {
    state: Arc<Mutex<State>>,
    listener: Listener,
    folder: PathBuf,
}

fn lock(state: &Mutex<State>) -> MutexGuard<'_, State> {
    state.lock().unwrap_or_else(PoisonError::into_inner)
}

impl State {
    fn note(&mut self, request: &Request) -> Option<HetznerFault> {
        let call = format!("{} {}", request.method, request.target);
        let planned = self.faults.iter_mut().find(|(start, times, _)| *times > 0 && call.starts_with(start));
        self.calls.push(call);
        let (_, times, fault) = planned?;
        *times -= 1;
        Some(fault.clone())
    }

    fn answer(&mut self, request: &Request) -> Reply {
        let answer = match request.token.as_str() {
            Hetzner::TOKEN | Hetzner::SECOND_TOKEN => self.project.answer(request),
            Hetzner::FOREIGN_TOKEN => Project::default().answer(request),
            _ => Err(refusal(401, "unauthorized", "unable to authenticate")),
        };
        answer.unwrap_or_else(|refusal| refusal)
    }
}

/// `None` ends the connection.
fn respond(state: &Mutex<State>, request: &Request, stream: &TcpStream) -> Option<Reply> {
    let (fault, act) = (lock(state).note(request), || lock(state).answer(request));
    let refuse = |status, code| refusal(status, code, &format!("refused for {}", request.token));
    let crash = || wire::caller(stream).into_iter().for_each(|pid| signal(pid, Signal::KILL));
    let Some(fault) = fault else { return Some(act()) };
    match fault {
        HetznerFault::Refuse(status, code) => return Some(refuse(status, code)),
        HetznerFault::Answer(status, body) => return Some((status, body)),
        HetznerFault::CrashBefore => {
            crash();
            return None;
        }
        HetznerFault::CrashDuring(wait) => {
            crash();
            thread::sleep(wait);
        }
        HetznerFault::Stall(wait) => thread::sleep(wait),
        _ => {}
    }
    let reply = act();
    match fault {
        HetznerFault::FailLate(status, code) => return Some(refuse(status, code)),
        HetznerFault::LoseReply => return None,
        HetznerFault::Delay(wait) => thread::sleep(wait),
        HetznerFault::CrashAfter => crash(),
        _ => {}
    }
    Some(reply)
}

impl Hetzner {
    pub const TOKEN: &str = "hetzner-test-token";
    /// Of the same project.
    pub const SECOND_TOKEN: &str = "hetzner-second-token";
    /// Of another project, which is always empty.
    pub const FOREIGN_TOKEN: &str = "hetzner-foreign-token";

    /// Guests keep their files in `folder`, which [`crate::Sshd::USER`] must be able to reach.
    pub fn start(folder: &Path, has_guests: bool) -> Self {
        let state = Arc::new(Mutex::new(State::default()));
        lock(&state).project.guests = has_guests.then(|| Guests::new(folder));
        let shared = state.clone();
        let listener = Listener::start(move |stream| {
            let state = shared.clone();
            thread::spawn(move || {
                let mut input = BufReader::new(&stream);
                while let Some(reply) = Request::read(&mut input).and_then(|it| respond(&state, &it, &stream))
                {
                    wire::write(&stream, &reply);
                }
                _ = stream.shutdown(Shutdown::Both);
            });
        });
        let hetzner = Self { state, listener, folder: folder.into() };
        hetzner.set_hourly_eur("0.5");
        hetzner
    }

    fn state(&self) -> MutexGuard<'_, State> {
        lock(&self.state)
    }

    /// For `HCLOUD_ENDPOINT`.
    pub fn endpoint(&self) -> String {
        format!("http://127.0.0.1:{}/v1", self.listener.port)
    }

    /// Has the ssh of a world with a runner over ssh find the guests, and nothing else at their addresses.
    pub fn route(&self, world: &World) {
        let mut config = File::options().append(true).open(world.home.join(".ssh/config")).unwrap();
        let (busybox, folder) = (installed("busybox"), self.folder.display());
        let route = format!("{} nc 127.0.0.1 $(cat {folder}/hosts/%h:%p)", busybox.display());
        writeln!(config, "Host 127.2.*\nProxyCommand {route}").unwrap();
    }

    pub fn servers(&self) -> Vec<Value> {
        self.state().project.servers.rows.values().cloned().collect()
    }

    pub fn keys(&self) -> Vec<Value> {
        self.state().project.keys.rows.values().cloned().collect()
    }

    pub fn snapshots(&self) -> Vec<Value> {
        self.state().project.images.rows.values().cloned().collect()
    }

    /// The request that made this server.
    pub fn order(&self, server: &Value) -> Value {
        self.state().project.orders[server["name"].as_str().unwrap()].clone()
    }

    /// As if by the console, so it has no guest.
    pub fn add_server(&self, name: &str, labels: Value) -> u64 {
        let project = &mut self.state().project;
        let server = shapes::server(project.next_id(), name, "cx23", "fsn1", labels);
        project.servers.add(server).unwrap()
    }

    pub fn remove_server(&self, id: u64) {
        self.state().project.delete_server(id).unwrap();
    }

    pub fn add_key(&self, name: &str, public_key: &str) {
        self.state().project.create_key(&json!({ "name": name, "public_key": public_key })).unwrap();
    }

    /// One price for all types.
    pub fn set_hourly_eur(&self, price: &str) {
        self.state().project.pricing = shapes::pricing(price);
    }

    pub fn sell_out(&self, server_type: &str, locations: &[&str]) {
        self.state().project.sold_out.extend(locations.iter().map(|it| (server_type.into(), it.to_string())));
    }

    /// Snapshots stay `creating` for this many reads.
    pub fn slow_snapshots(&self, reads: usize) {
        self.state().project.pending_reads = reads;
    }

    /// New guests let their login in, and never get to the end of their set-up.
    pub fn stall_boots(&self) {
        self.state().project.guests.as_mut().unwrap().is_stuck = true;
    }

    pub fn replace_host_key(&self, server: &Value) {
        self.state().project.guests.as_ref().unwrap().sshd(server["id"].as_u64().unwrap()).replace_host_key();
    }

    /// How many calls have started so. One looks like `POST /servers` or `GET /servers?label_selector=...`.
    pub fn calls(&self, start: &str) -> usize {
        self.state().calls.iter().filter(|call| call.starts_with(start)).count()
    }

    /// Has the next calls that start so meet the fault. An earlier plan goes first.
    pub fn plan(&self, start: &str, times: usize, fault: HetznerFault) {
        self.state().faults.push((start.into(), times, fault));
    }

    pub fn heal(&self) {
        self.state().faults.clear();
    }

    /// How the calls start that make up a step of the behaviour tests.
    pub(crate) fn calls_of(step: &str) -> &'static [&'static str] {
        match step {
            "create" => &["POST /servers"],
            "delete" => &["DELETE /servers"],
            "list" => &["GET /servers?label_selector", "GET /servers/"],
            _ => panic!("Hetzner has no step {step}"),
        }
    }

    /// What the saboteur does to a provider's program.
    pub(crate) fn sabotage(&self, step: &str, fault: &str) {
        let (starts, second) = (Self::calls_of(step), Duration::from_secs(1));
        self.state().faults.retain(|(start, ..)| !starts.contains(&start.as_str()));
        let (name, times) = fault.strip_suffix(" once").map_or((fault, usize::MAX), |name| (name, 1));
        let fault = match name {
            "" => return,
            "refuse" => HetznerFault::Refuse(403, "forbidden"),
            "fail-late" => HetznerFault::FailLate(403, "forbidden"),
            "lose-reply" => HetznerFault::LoseReply,
            "slow" => HetznerFault::Stall(second),
            "crash-before" => HetznerFault::CrashBefore,
            "crash-during" => HetznerFault::CrashDuring(second),
            "crash-after" => HetznerFault::CrashAfter,
            _ => panic!("there is no fault {name}"),
        };
        starts.iter().for_each(|start| self.plan(start, times, fault.clone()));
    }
}

impl Drop for Hetzner {
    fn drop(&mut self) {
        self.listener.close();
        self.state().project.guests = None;
    }
}
