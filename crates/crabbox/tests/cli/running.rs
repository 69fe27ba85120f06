//! Watching a run while it lasts.

use std::fs::{self, File};
use std::io::Read;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::sync::{Arc, Mutex};
use std::thread;

use crabbox_runner::command::{detach, terminal};
use crabbox_runner::wire::WindowSize;
use crabbox_testkit::{World, wait_until};
use rustix::process::{Pid, Signal, kill_process_group};

/// Starts a child, an orphan and a process in a group of its own that ignores signals, and lists them.
pub const FAMILY: &str = r#"
    sleep 100 & echo $$ $! >pids
    (sleep 100 & echo $! >>pids)
    (set -m; trap '' HUP INT TERM; sleep 100 & echo $! >>pids)
"#;
/// Says so, and waits until its input ends.
pub const HOLD: &[&str] = &["--stdin", "--shell", "echo ready; cat"];

/// A `crabbox run` that the test watches while it runs.
pub struct Run {
    pub child: Child,
    output: Arc<Mutex<Vec<u8>>>,
    readers: Vec<thread::JoinHandle<()>>,
}

impl Run {
    pub fn command(world: &World, args: &[&str]) -> Command {
        let mut command = world.crabbox(&[&["run"], args].concat());
        Self::piped(&mut command);
        command
    }

    pub fn piped(command: &mut Command) -> &mut Command {
        detach(command).stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped())
    }

    pub fn of(command: &mut Command) -> Self {
        Self { child: command.spawn().unwrap(), output: Arc::default(), readers: Vec::new() }
    }

    pub fn watched(mut self) -> Self {
        let (stdout, stderr) = (self.child.stdout.take(), self.child.stderr.take());
        stdout.into_iter().for_each(|stream| self.watch(stream));
        stderr.into_iter().for_each(|stream| self.watch(stream));
        self
    }

    pub fn start(world: &World, args: &[&str]) -> Self {
        Self::of(&mut Self::command(world, args)).watched()
    }

    /// Also returns the terminal's other end, which is the keyboard.
    pub fn on_terminal(world: &World, args: &[&str]) -> (Self, File) {
        let mut command = Self::command(world, args);
        let terminal = terminal::attach(&mut command, WindowSize { rows: 30, columns: 100 }).unwrap();
        let mut run = Self::of(command.env("TERM", "xterm"));
        run.watch(terminal.try_clone().unwrap());
        (run, terminal)
    }

    fn watch(&mut self, mut stream: impl Read + Send + 'static) {
        let (output, mut piece) = (self.output.clone(), [0; 4096]);
        self.readers.push(thread::spawn(move || {
            while let Ok(length @ 1..) = stream.read(&mut piece) {
                output.lock().unwrap().extend(&piece[..length]);
            }
        }));
    }

    pub fn output(&self) -> String {
        String::from_utf8_lossy(&self.output.lock().unwrap()).into()
    }

    pub fn says(&self, text: &str) {
        wait_until(&format!("the run says {text:?}"), || self.output().contains(text));
    }

    pub fn signal(&self, signal: Signal) {
        kill_process_group(Pid::from_child(&self.child), signal).unwrap();
    }

    /// Returns all that it wrote.
    pub fn exits(&mut self, code: i32) -> String {
        wait_until("the run exits", || self.child.try_wait().unwrap().is_some());
        wait_until("its streams close", || self.readers.iter().all(|reader| reader.is_finished()));
        assert_eq!(self.child.wait().unwrap().code(), Some(code));
        self.output()
    }
}

impl Drop for Run {
    #[expect(clippy::print_stderr, reason = "the test harness shows it beside the failure")]
    fn drop(&mut self) {
        _ = self.child.kill();
        _ = self.child.wait();
        if thread::panicking() {
            eprintln!("the run wrote: {}", self.output());
        }
    }
}

pub fn is_alive(pid: &str) -> bool {
    let state = Command::new("ps").args(["-o", "stat=", "-p", pid]).output().unwrap().stdout;
    state.trim_ascii().first().is_some_and(|&letter| letter != b'Z')
}

/// The file in which `FAMILY` lists itself.
pub struct Family(PathBuf);

impl Family {
    pub fn of(world: &World) -> Self {
        Self(world.sync().join("pids"))
    }

    pub fn ends(&self) {
        let pids = fs::read_to_string(&self.0).unwrap();
        assert_eq!(pids.split_whitespace().count(), 4);
        wait_until("every process of the command ends", || !pids.split_whitespace().any(is_alive));
    }
}
