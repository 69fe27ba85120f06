//! A stand-in for Machine0's CLI, with an account that a test can read, change and spoil.

mod account;
mod guests;

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Write};
use std::panic::catch_unwind;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread;

pub use self::account::Account;
use crate::{Outcome, World, installed, script};

/// What happens to a call, in place of the usual.
pub enum Fault {
    /// It has no effect, and this shell text runs.
    Instead(String),
    /// It has its effect, and then this shell text runs, with the usual output in `$output`.
    After(String),
    /// The account changes just before it.
    Meanwhile(Box<dyn Fn(&mut Account) + Send>),
}

impl Fault {
    pub fn refusal(words: &str) -> Self {
        Self::Instead(format!("echo {} >&2; exit 1", quote(words)))
    }

    pub fn answer(text: impl ToString) -> Self {
        Self::Instead(format!("say {}", quote(&text.to_string())))
    }

    pub fn lost_reply() -> Self {
        Self::After("echo 'socket hang up' >&2; exit 1".into())
    }

    /// Kills the caller, before or after the call has its effect.
    pub fn crash(is_after: bool) -> Self {
        (if is_after { Self::After } else { Self::Instead })("kill -KILL $PPID".into())
    }

    pub fn meanwhile(change: impl Fn(&mut Account) + Send + 'static) -> Self {
        Self::Meanwhile(Box::new(change))
    }
}

/// It strikes the calls that start so, after `spared` of them, this many `times`.
struct Planned {
    start: String,
    spared: usize,
    times: usize,
    fault: Fault,
}

struct State {
    account: Account,
    faults: Vec<Planned>,
    calls: Vec<String>,
}

pub struct Machine0 {
    state: Arc<Mutex<State>>,
    requests: PathBuf,
}

fn quote(text: &str) -> String {
    format!("'{}'", text.replace('\'', r"'\''"))
}

impl State {
    fn answer(&mut self, words: &[&str]) -> String {
        let call = words.join(" ");
        let mut struck = None;
        for planned in self.faults.iter_mut().filter(|it| call.starts_with(&it.start) && it.times > 0) {
            match planned.spared.checked_sub(1) {
                Some(spared) => planned.spared = spared,
                None if struck.is_none() => {
                    (planned.times, struck) = (planned.times - 1, Some(&planned.fault))
                }
                None => {}
            }
        }
        self.calls.push(call);
        match struck {
            Some(Fault::Instead(text)) => return text.clone(),
            Some(Fault::Meanwhile(change)) => change(&mut self.account),
            _ => {}
        }
        match (self.account.call(words), struck) {
            (output, Some(Fault::After(text))) => {
                format!("output={}; {text}", quote(&output.unwrap_or_default()))
            }
            (Ok(key), _) if words[0] == "ssh" => {
                format!("to=${{SSH_KEY_PATH:-$HOME/.ssh}}; mkdir -p \"$to\"; cp {} \"$to\"", quote(&key))
            }
            (Ok(output), _) => format!("say {}", quote(&output)),
            (Err(words), _) => format!("echo {} >&2; exit 1", quote(&words)),
        }
    }
}

impl Machine0 {
    /// Puts `machine0` on the world's PATH, and has its ssh find the guests, which are all on loopback.
    pub(crate) fn start(world: &World) -> Self {
        let folder = world.root.join("machine0");
        fs::create_dir_all(folder.join("hosts")).unwrap();
        script(
            world.root.join("bin/machine0"),
            &include_str!("machine0.sh").replace("FOLDER", folder.to_str().unwrap()),
        );
        let mut config = File::options().append(true).open(world.home.join(".ssh/config")).unwrap();
        let route = format!(
            "{} nc 127.0.0.1 $(cat {}/hosts/%h:%p)",
            installed("busybox").display(),
            folder.display()
        );
        writeln!(config, "Host 127.0.1.*\nProxyCommand {route}").unwrap();

        let requests = folder.join("calls");
        Outcome::of(Command::new("mkfifo").arg(&requests)).success();
        let state = Arc::new(Mutex::new(State {
            account: Account::new(folder),
            faults: Vec::new(),
            calls: Vec::new(),
        }));
        let (shared, fifo) =
            (Arc::downgrade(&state), File::options().read(true).write(true).open(&requests).unwrap());
        thread::spawn(move || {
            for call in BufReader::new(fifo).lines().map_while(Result::ok).take_while(|call| !call.is_empty())
            {
                let (Some(state), Ok(words)) =
                    (shared.upgrade(), fs::read_to_string(Path::new(&call).join("words")))
                else {
                    break;
                };
                let words = Vec::from_iter(words.split_terminator('\0'));
                // With no answer, the test would hang and not fail.
                let answer =
                    catch_unwind(|| state.lock().unwrap_or_else(PoisonError::into_inner).answer(&words))
                        .unwrap_or("echo 'the stand-in has panicked' >&2; exit 1".into());
                // A caller that was killed never reads it.
                thread::spawn(move || fs::write(Path::new(&call).join("answer"), answer));
            }
        });
        Self { state, requests }
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn with<T>(&self, work: impl FnOnce(&mut Account) -> T) -> T {
        work(&mut self.state().account)
    }

    /// Has the next call that starts so meet the fault.
    pub fn once(&self, start: &str, fault: Fault) {
        self.plan(start, 0, 1, fault);
    }

    pub fn plan(&self, start: &str, spared: usize, times: usize, fault: Fault) {
        self.state().faults.push(Planned { start: start.into(), spared, times, fault });
    }

    pub fn heal(&self) {
        self.state().faults.clear();
    }

    /// The calls that start so, each as one line.
    pub fn calls(&self, start: &str) -> Vec<String> {
        self.state().calls.iter().filter(|call| call.starts_with(start)).cloned().collect()
    }

    /// The calls since this was last asked.
    pub fn take_calls(&self) -> Vec<String> {
        std::mem::take(&mut self.state().calls)
    }
}

impl Drop for Machine0 {
    fn drop(&mut self) {
        _ = File::options().read(true).write(true).open(&self.requests).and_then(|mut fifo| writeln!(fifo));
        self.state().account.guests.end_all();
    }
}
