//! A network between two loopback ports, with latency and failures on demand.

use std::io::{Read, Write};
use std::net::{Ipv4Addr, Shutdown, TcpStream};
use std::sync::{Arc, Mutex, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use crate::listener::Listener;

/// Enough in flight that delay does not limit throughput before ssh's own window does.
const PIECES_IN_FLIGHT: usize = 4096;

pub struct Relay {
    listener: Listener,
    conditions: Arc<Mutex<Conditions>>,
}

#[derive(Default)]
struct Conditions {
    round_trip: Duration,
    bits_a_second: Option<u64>,
    is_down: bool,
    /// Replies wait once more than this was sent.
    holds_past: Option<u64>,
    last_byte: Option<Instant>,
    sent: u64,
    cut_at: Option<u64>,
}

#[derive(Clone, Copy, PartialEq)]
enum Towards {
    Server,
    Client,
}

impl Relay {
    pub fn to(server_port: u16) -> Self {
        let conditions = Arc::new(Mutex::new(Conditions::default()));
        let shared = conditions.clone();
        let listener = Listener::start(move |client| {
            if shared.lock().unwrap().is_down {
                return drop(client.shutdown(Shutdown::Both));
            }
            let server = TcpStream::connect((Ipv4Addr::LOCALHOST, server_port)).expect("reach the server");
            _ = server.set_nodelay(true);
            carry(client.try_clone().unwrap(), server.try_clone().unwrap(), Towards::Server, shared.clone());
            carry(server, client, Towards::Client, shared.clone());
        });
        Self { listener, conditions }
    }

    pub fn port(&self) -> u16 {
        self.listener.port
    }

    /// Each byte arrives half of this late, however many others are on their way.
    pub fn set_delay(&self, round_trip: Duration) {
        self.conditions.lock().unwrap().round_trip = round_trip;
    }

    /// Limits each direction of each connection.
    pub fn set_rate(&self, bits_a_second: Option<u64>) {
        self.conditions.lock().unwrap().bits_a_second = bits_a_second;
    }

    /// While it is down, new connections end at once.
    pub fn set_down(&self, is_down: bool) {
        self.conditions.lock().unwrap().is_down = is_down;
    }

    /// From the client's next byte on, keeps what the server says from it.
    pub fn hold_replies_after_next_request(&self) {
        let mut conditions = self.conditions.lock().unwrap();
        conditions.holds_past = Some(conditions.sent);
    }

    pub fn release_replies(&self) {
        self.conditions.lock().unwrap().holds_past = None;
    }

    pub fn is_quiet_for(&self, time: Duration) -> bool {
        self.conditions.lock().unwrap().last_byte.is_none_or(|last| last.elapsed() > time)
    }

    /// Ends the open connections. New ones work.
    pub fn cut(&self) {
        self.listener.cut();
    }

    /// Ends one connection, once this many more bytes have gone towards the server.
    pub fn cut_after(&self, bytes: u64) {
        let mut conditions = self.conditions.lock().unwrap();
        conditions.cut_at = Some(conditions.sent + bytes);
    }

    /// Towards the server, since the start.
    pub fn bytes_sent(&self) -> u64 {
        self.conditions.lock().unwrap().sent
    }
}

impl Conditions {
    fn holds_replies(&self) -> bool {
        self.holds_past.is_some_and(|sent| self.sent > sent)
    }

    /// Counts what may pass of `length` bytes. Returns that, and whether the connection ends there.
    fn admit(&mut self, length: usize) -> (usize, bool) {
        let cut_at = self.cut_at.take_if(|limit| self.sent + length as u64 >= *limit);
        let length = cut_at.map_or(length, |limit| (limit - self.sent) as usize);
        self.sent += length as u64;
        (length, cut_at.is_some())
    }
}

/// One thread reads and stamps, another waits and writes, so that delays overlap as on a real link.
fn carry(mut from: TcpStream, mut to: TcpStream, towards: Towards, conditions: Arc<Mutex<Conditions>>) {
    let (send, in_flight) = mpsc::sync_channel(PIECES_IN_FLIGHT);
    let source = from.try_clone().unwrap();
    thread::spawn(move || {
        let (mut buffer, mut wire_free_at) = (vec![0; 64 << 10], Instant::now());
        while let Ok(length @ 1..) = from.read(&mut buffer) {
            while towards == Towards::Client && conditions.lock().unwrap().holds_replies() {
                thread::sleep(Duration::from_millis(5));
            }
            let mut conditions = conditions.lock().unwrap();
            conditions.last_byte = Some(Instant::now());
            let (length, is_cut) =
                if towards == Towards::Server { conditions.admit(length) } else { (length, false) };
            let on_wire = conditions.bits_a_second.map_or(0.0, |rate| (length * 8) as f64 / rate as f64);
            wire_free_at = wire_free_at.max(Instant::now()) + Duration::from_secs_f64(on_wire);
            let due = wire_free_at + conditions.round_trip / 2;
            drop(conditions);
            if send.send((due, buffer[..length].to_vec())).is_err() || is_cut {
                break;
            }
        }
    });
    thread::spawn(move || {
        for (due, bytes) in in_flight {
            thread::sleep(due.saturating_duration_since(Instant::now()));
            if to.write_all(&bytes).is_err() {
                break;
            }
        }
        _ = to.shutdown(Shutdown::Both);
        _ = source.shutdown(Shutdown::Both);
    });
}
