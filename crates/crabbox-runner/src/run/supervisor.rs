//! The process that runs one command, and ends everything that it started.

use std::fs::{self, File};
use std::hash::{BuildHasher, RandomState};
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Condvar, Mutex, PoisonError, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use bstr::BString;
use crabbox_core::{Context, ErrorKind, Result};
use rustix::process::Pid;
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use signal_hook::iterator::Signals;

use super::followers::Followers;
use super::gauge::Gauge;
use super::memory::Kills;
use super::spool::Spool;
use super::{Order, RunFiles};
use crate::command::process::{Process, pump, signal_group, wait};
use crate::command::{INTERRUPTED, KILLED, OWN_GRACE, adopt_orphans, end_descendants, terminal};
use crate::lock::{EVICTION, Lock};
use crate::wire::{Control, Ending, Event, Exit, Follow, Reply, Role, Signal, Start, Stream, Streams};
use crate::{frame, locked};

/// How long a process has to terminate when nobody is waiting for what it says.
const PARTING_GRACE: Duration = Duration::from_millis(300);

pub(super) struct Run {
    pub spool: Spool,
    /// `None` if it is detached.
    pub grace: Option<Duration>,
    gauge: Gauge,
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
pub(super) struct State {
    pub followers: Followers,
    /// The command's process group, until it has exited.
    leader: Option<Pid>,
    terminal: Option<File>,
    input: Option<mpsc::Sender<BString>>,
    controls_obeyed: u64,
    /// Why it is being stopped.
    ending: Option<Ending>,
    timeout_at: Option<Instant>,
    kill_at: Option<Instant>,
}

impl State {
    fn stop(&mut self, ending: Ending, signal: Signal, grace: Duration) {
        if let Some(leader) = self.leader {
            signal_group(leader, signal);
            (self.ending, self.timeout_at) = (self.ending.or(Some(ending)), None);
            self.kill_at = self.kill_at.into_iter().chain(Instant::now().checked_add(grace)).min();
        }
    }
}

/// Starts a login shell, and then waits for an order from the helper on its input.
pub(crate) fn supervise() -> io::Result<()> {
    let helper = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    let family = format!("{:016x}", RandomState::new().hash_one(std::process::id()));
    adopt_orphans();
    let shell = Process::spawn(&family, frame::read(&helper)?, true)?;
    let (leader, kills) = (shell.leader, Kills::now());
    let signals = Signals::new([SIGHUP, SIGINT, SIGTERM, EVICTION.as_raw()])?;
    let accept = || {
        let (order, mut passed): (Order, _) = frame::read_with(&helper).ok()?;
        let (output, lock) = (File::from(passed.pop()?), Lock(passed.pop()?.into()));
        let files = RunFiles::of(&order.run_id).ok()?;
        // The socket comes first, so that whoever sees the mark can reach us.
        let listener = UnixListener::bind(&files.socket);
        if let Err(cause) = files.mark(&family) {
            _ = fs::remove_file(&files.socket);
            let error = ErrorKind::Workspace.error(match cause.kind() {
                io::ErrorKind::AlreadyExists => "the run was canceled before it started".into(),
                _ => format!("cannot record the run on the runner: {cause}"),
            });
            _ = frame::write(&output, &Reply::Failed(error));
            return None;
        }
        Some((order, output, lock, files, listener))
    };
    let Some((order, output, lock, files, listener)) = accept() else {
        end_descendants(leader, PARTING_GRACE);
        return Ok(());
    };
    lock.sign(&order.owner, &order.run_id);
    // On a full disk, a command that frees space must still be able to run.
    _ = fs::write(&order.running, &family);

    let (input, pending_input) = mpsc::channel();
    let state = State { leader: Some(leader), input: Some(input), ..State::default() }.into();
    let (spool, gauge, changed) = Default::default();
    let run = Run { spool, grace: order.start.grace, gauge, state, changed };
    let run: &'static Run = Box::leak(run.into());
    let started = run.start(shell, &family, &order.start, || {
        run.serve(
            helper,
            Follow { run_id: order.run_id.clone(), role: Role::Driver, from: 0 },
            output,
            false,
        );
        thread::spawn(|| listener.map(|listener| run.admit_followers(listener)));
        thread::spawn(|| run.keep_time());
        thread::spawn(|| run.heed(signals));
        thread::spawn(|| run.gauge.keep_sampling());
    });
    let mut lock = Some(lock);
    let exit = started.map(|process| {
        run.attend(process, pending_input, kills, || {
            _ = fs::remove_file(&order.running);
            lock.take_if(|_| !order.start.holds).into_iter().for_each(Lock::release);
        })
    });
    let last = exit.map(|exit| Reply::Event(Event::Exited(exit, run.gauge.finish())));
    run.spool.finish(&last.unwrap_or_else(Reply::Failed));
    if let Some(lock) = lock {
        drop(run.changed.wait_while(locked(&run.state), |state| state.followers.has(Role::Driver)));
        lock.release();
    }

    let is_followed = |state: &mut State| state.followers.alone_since.is_none();
    if run.grace.is_some() {
        drop(run.changed.wait_while(locked(&run.state), is_followed));
    }
    let is_collected = locked(&run.state).followers.is_collected;
    if !is_collected {
        run.spool.save(&files.result);
    }
    _ = fs::remove_file(&files.socket);
    let _no_more_followers = run.changed.wait_while(locked(&run.state), is_followed);
    std::process::exit(0)
}

impl Run {
    pub fn change<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        let result = change(&mut locked(&self.state));
        self.changed.notify_all();
        result
    }

    /// Stops the command for a reason of our own.
    pub fn end(&self, ending: Ending) {
        self.change(|state| state.stop(ending, Signal::Terminate, OWN_GRACE));
    }

    /// Ends a foreground run whose driver is known to be gone, unless somebody else is watching it.
    pub fn evict(&self) {
        self.change(|state| {
            if self.grace.is_some()
                && !state.followers.has(Role::Viewer)
                && state.ending != Some(Ending::Abandoned)
            {
                state.stop(Ending::Abandoned, Signal::Terminate, PARTING_GRACE);
            }
        });
    }

    fn heed(&self, mut signals: Signals) {
        for signal in signals.forever() {
            if signal == EVICTION.as_raw() { self.evict() } else { self.end(Ending::Canceled) }
        }
    }

    pub fn obey(&self, number: u64, control: Control) {
        self.change(|state| {
            if number < state.controls_obeyed {
                return;
            }
            state.controls_obeyed = number + 1;
            match control {
                Control::Input(bytes) => _ = state.input.as_ref().map(|input| input.send(bytes)),
                Control::EndOfInput => state.input = None,
                Control::Resize(size) => _ = state.terminal.as_ref().map(|ours| terminal::resize(ours, size)),
                Control::Stop { signal, grace } => state.stop(Ending::Stopped, signal, grace),
            }
        });
    }

    fn keep_time(&self) {
        let mut state = locked(&self.state);
        loop {
            let is_due = |at: &mut Instant| *at <= Instant::now();
            let alone =
                state.followers.alone_since.filter(|_| state.leader.is_some() && state.ending.is_none());
            let mut abandon_at = alone.zip(self.grace).map(|(since, grace)| since + grace);
            if state.timeout_at.take_if(is_due).is_some() {
                state.stop(Ending::TimedOut, Signal::Terminate, OWN_GRACE);
            } else if abandon_at.take_if(is_due).is_some() {
                state.stop(Ending::Abandoned, Signal::Terminate, OWN_GRACE);
            } else if state.kill_at.take_if(is_due).is_some() {
                state.leader.inspect(|leader| signal_group(*leader, Signal::Kill));
            }
            let next = [state.timeout_at, abandon_at, state.kill_at].into_iter().flatten().min();
            let patience = next.map_or(Duration::MAX, |at| at.saturating_duration_since(Instant::now()));
            state = self.changed.wait_timeout(state, patience).unwrap_or_else(PoisonError::into_inner).0;
        }
    }

    /// Hands the command to the shell. `open_up` lets the outside in, which a waiting shell need not wait for.
    fn start(
        &self,
        mut shell: Process,
        family: &str,
        start: &Start,
        open_up: impl FnOnce(),
    ) -> Result<Process> {
        let (mut open_up, failed) = (Some(open_up), || "start the command");
        if !shell.is_waiting() {
            open_up.take().into_iter().for_each(|open_up| open_up());
        }
        let is_stopped = || locked(&self.state).ending.is_some();
        if !shell.is_ready() && !is_stopped() {
            open_up.take().into_iter().for_each(|open_up| open_up());
            end_descendants(shell.leader, Duration::ZERO);
            self.spool.push(frame::encode(&Reply::Event(Event::LoginSkipped)));
            shell = Process::spawn(family, start.streams, false).context(ErrorKind::Workspace, failed)?;
            self.change(|state| state.leader = Some(shell.leader));
            if !shell.is_ready() && !is_stopped() {
                return Err(ErrorKind::Workspace.error("the runner's shell exits before it runs anything"));
            }
        }
        let started = self.change(|state| {
            state.terminal = shell.stdout.try_clone().ok().filter(|_| start.streams != Streams::Pipes);
            state.timeout_at = start.timeout.map(|timeout| Instant::now() + timeout);
            if state.ending.is_some() {
                signal_group(shell.leader, Signal::Kill);
                Ok(())
            } else {
                shell.start(&start.script)
            }
        });
        open_up.into_iter().for_each(|open_up| open_up());
        started.context(ErrorKind::Workspace, failed).map(|()| shell)
    }

    /// Carries the command's streams until it has exited, and calls `release` as soon as it has.
    fn attend(
        &'static self,
        process: Process,
        input: mpsc::Receiver<BString>,
        kills: Option<Kills>,
        release: impl FnOnce(),
    ) -> Exit {
        let Process { leader, mut stdin, stdout, stderr, .. } = process;
        let (is_terminal, exited) = (stderr.is_none(), &AtomicBool::new(false));
        thread::spawn(move || {
            // Input that the command will not take is not acknowledged, which ends the flow.
            for bytes in input {
                stdin.write_all(&bytes)?;
                self.spool.note_input(bytes.len());
            }
            stdin.write_all(if is_terminal { terminal::END_OF_INPUT } else { b"" })
        });
        thread::scope(|scope| {
            for (file, stream) in
                [(stdout, Stream::Stdout)].into_iter().chain(stderr.map(|it| (it, Stream::Stderr)))
            {
                scope.spawn(move || pump(file, stream, exited, |frame| self.spool.push(frame)));
            }
            let status = wait(leader).unwrap_or(KILLED);
            let stopped = self.change(|state| state.leader.take().and(state.ending));
            // What a command that ended by itself left in the background stays, as it would locally.
            if stopped.is_some() || (is_terminal && status == INTERRUPTED) {
                end_descendants(leader, PARTING_GRACE);
            }
            release();
            exited.store(true, Ordering::Release);
            self.spool.drain();
            let lacked_memory = kills.is_some_and(|kills| kills.explain(status));
            Exit {
                status,
                ending: stopped.unwrap_or(if lacked_memory { Ending::OutOfMemory } else { Ending::Exited }),
            }
        })
    }
}
