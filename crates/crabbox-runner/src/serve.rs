//! The helper's main loop: turn after turn on one workspace, for the laptop on its stdio.

use std::fs::File;
use std::io::{self, BufReader, BufWriter, Read, Write};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::process::{self, ExitCode};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Mutex, mpsc};
use std::thread;
use std::time::Duration;

use bstr::BString;
use crabbox_core::{Context, Error, ErrorKind, Result};
use rustix::event::{PollFd, PollFlags, poll};
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};

use crate::frame::{self, garbled};
use crate::lock::{EVICTION, Lock};
use crate::run::{self, Order, RunFiles, Spare};
use crate::stamp::Metadata;
use crate::watch::ALWAYS_AUDITED;
use crate::wire::{self, Open, Reply, Request, Streams};
use crate::workspace::Workspace;
use crate::{gzip, locked, strays};

const LOCK_POLL: Duration = Duration::from_millis(10);

/// Held while the workspace is between two trees.
static COMMITTING: Mutex<()> = Mutex::new(());
/// Whether the next turn has been asked for.
static IS_WANTED: AtomicBool = AtomicBool::new(false);

enum Wake {
    Request(Request),
    /// The supervisor has written its last frame to our stream.
    StreamReturned,
}

struct Server {
    output: File,
    inbox: mpsc::Receiver<Wake>,
    waker: mpsc::SyncSender<Wake>,
    spare: Option<Spare>,
    /// The run that the laptop follows, or last followed.
    supervisor: Option<UnixStream>,
}

pub fn serve() -> ExitCode {
    let argument =
        |position| std::env::args_os().nth(position).unwrap_or_default().to_string_lossy().into_owned();
    let complain = |cause: &io::Error| _ = writeln!(io::stderr(), "{}: {cause}", argument(1));
    let alone = match &*argument(1) {
        run::SUPERVISE => Some(run::supervise()),
        "gzip" => Some(gzip::deflate().inspect_err(complain)),
        "gunzip" => Some(gzip::inflate(argument(2).parse().unwrap_or(0)).inspect_err(complain)),
        _ => None,
    };
    if let Some(outcome) = alone {
        return outcome.map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS);
    }
    let Ok(mut server) = Server::start() else { return ExitCode::FAILURE };
    let Err(error) = server.serve();
    server.send(&Reply::Failed(error));
    leave()
}

/// Exits without leaving a commit half done. A run goes on without us.
fn leave() -> ! {
    let _between_commits = (locked(&COMMITTING), crate::git::SEALING.write());
    process::exit(1)
}

fn out_of_turn() -> Error {
    ErrorKind::Other.error(garbled("a request out of turn"))
}

/// The laptop's stream, which counts as ended when it has been silent for too long.
struct Laptop(File);

impl Read for Laptop {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let limit = wire::SILENCE_LIMIT.try_into().map_err(io::Error::other)?;
        match poll(&mut [PollFd::new(&self.0, PollFlags::IN)], Some(&limit))? {
            0 => Ok(0),
            _ => self.0.read(buffer),
        }
    }
}

impl Server {
    fn start() -> io::Result<Self> {
        let mut output = File::from(io::stdout().as_fd().try_clone_to_owned()?);
        output.write_all(format!("{}{}\n", wire::GREETING, wire::HELLO).as_bytes())?;
        let mut signals = signal_hook::iterator::Signals::new([SIGHUP, SIGINT, SIGTERM, EVICTION.as_raw()])?;
        thread::spawn(move || signals.forever().next().map(|_| leave()));
        thread::spawn(run::prune);

        let (waker, inbox) = mpsc::sync_channel(6);
        let mut laptop = BufReader::new(Laptop(io::stdin().as_fd().try_clone_to_owned()?.into()));
        let (requests, replies) = (waker.clone(), output.try_clone()?);
        thread::spawn(move || {
            let mut is_feedback = false;
            loop {
                match frame::read(&mut laptop) {
                    Ok(Request::Ping) => {}
                    Ok(Request::Forward(port)) => {
                        let input = io::Cursor::new(laptop.buffer().to_vec()).chain(laptop.into_inner().0);
                        _ = crate::forward::forward(port, input, replies);
                        leave()
                    }
                    Ok(request) => {
                        is_feedback = matches!(request, Request::Run(_));
                        IS_WANTED.fetch_or(matches!(request, Request::Open(_)), Relaxed);
                        _ = requests.send(Wake::Request(request));
                    }
                    Err(_) => {
                        // The laptop's last words may be for the run, and not passed on yet.
                        thread::sleep(if is_feedback { Duration::from_millis(200) } else { Duration::ZERO });
                        leave()
                    }
                }
            }
        });
        Ok(Self { output, inbox, waker, spare: None, supervisor: None })
    }

    fn send(&self, reply: &Reply) {
        if frame::write(&self.output, reply).is_err() {
            leave();
        }
    }

    /// The next thing for the helper itself. Feedback goes to the run.
    fn next(&self) -> Wake {
        loop {
            match self.inbox.recv() {
                Ok(Wake::Request(Request::Run(feedback))) => {
                    _ = self.supervisor.as_ref().map(|supervisor| frame::write(supervisor, &feedback));
                }
                Ok(wake) => return wake,
                Err(_) => leave(),
            }
        }
    }

    fn next_request(&self) -> Result<Request> {
        if let Wake::Request(request) = self.next() { Ok(request) } else { Err(out_of_turn()) }
    }

    fn serve(&mut self) -> Result<std::convert::Infallible> {
        let mut kept: Option<Workspace> = None;
        loop {
            match self.next_request()? {
                Request::Open(open) => {
                    IS_WANTED.store(false, Relaxed);
                    let workspace = match kept.take().filter(|workspace| workspace.name == open.name) {
                        Some(workspace) => Ok(workspace),
                        None => Workspace::new(&open.name),
                    };
                    let workspace =
                        kept.insert(workspace.context(ErrorKind::Workspace, || "find the workspace")?);
                    let is_free = self.turn(&open, workspace)?;
                    let damaged = if open.stays && is_free { workspace.look_around() } else { Vec::new() };
                    self.send(&Reply::Idle(damaged));
                    if open.stays && self.spare.is_none() {
                        self.spare = Spare::spawn(Streams::Pipes).ok();
                    }
                    if workspace.tree().iter().len() > ALWAYS_AUDITED {
                        workspace.audit(|| IS_WANTED.load(Relaxed));
                    }
                }
                Request::Follow(follow) => {
                    if let Some(supervisor) = run::follow(&follow, &self.output)? {
                        self.lend_stream(supervisor)?;
                    }
                }
                _ => return Err(out_of_turn()),
            }
        }
    }

    fn skip_to_retry(&self) -> Result<()> {
        while !matches!(self.next_request()?, Request::Retry) {}
        Ok(())
    }

    /// Waits for the workspace's lock. Returns whether that took waiting, which voids any assumption.
    fn lock(&self, open: &Open, workspace: &Workspace) -> Result<(Lock, bool)> {
        let cannot = || "lock the workspace";
        let lock = Lock::open(&workspace.state).context(ErrorKind::Workspace, cannot)?;
        let take = |older| lock.take(&open.owner, &open.run_id, older).context(ErrorKind::Workspace, cannot);
        let Err(holder) = take(None)? else { return Ok((lock, false)) };
        self.send(&Reply::Queued(holder.clone()));
        if open.assumed.is_some() {
            self.skip_to_retry()?;
        }
        // A request from a link that has died can arrive late, and must not end the run that replaced it.
        if !holder.is_empty() && !matches!(self.next_request()?, Request::Waiting) {
            return Err(out_of_turn());
        }
        while take(Some(&holder))?.is_err() {
            thread::sleep(LOCK_POLL);
        }
        self.send(&Reply::Admitted);
        Ok((lock, true))
    }

    fn spare_for(&mut self, streams: Streams) -> Result<Spare> {
        Spare::renew(self.spare.take(), streams)
            .context(ErrorKind::Workspace, || "start a shell on the runner")
    }

    /// Returns whether the workspace is free afterwards.
    fn turn(&mut self, open: &Open, workspace: &mut Workspace) -> Result<bool> {
        let (lock, was_queued) = self.lock(open, workspace)?;
        workspace.end_abandoned_run();
        if was_queued {
            // The run that we waited for may have changed what a login does.
            self.spare.take().into_iter().for_each(Spare::dismiss);
        }
        let mut spare = open.streams.map(|streams| self.spare_for(streams)).transpose()?;
        let mut opened = workspace.open(open).map_err(sync_error)?;
        let assumed = open.assumed.filter(|_| !was_queued);
        opened.is_as_assumed =
            assumed == Some(opened.tree) && opened.damaged.is_empty() && !opened.interrupted;
        let must_skip = assumed.is_some() && !opened.is_as_assumed;
        self.send(&Reply::Opened(opened));
        if must_skip {
            self.skip_to_retry()?;
        }
        loop {
            let done = match self.next_request()? {
                Request::List => frame::write(&self.output, &Reply::listing(workspace.tree())),
                Request::Changes(batch) => batch.unpack().and_then(|changes| workspace.accept(&changes)),
                Request::Commit(tree) => {
                    let committing = locked(&COMMITTING);
                    let done = workspace.commit(tree);
                    drop(committing);
                    done.map(|()| self.send(&Reply::Committed))
                }
                Request::Browse { run_id, folders } => {
                    self.browse(workspace, &RunFiles::of(&run_id)?, folders)
                }
                Request::Fetch(paths) => strays::fetch(&workspace.root, &paths, BufWriter::new(&self.output)),
                Request::Close => {
                    lock.release();
                    return Ok(true);
                }
                Request::Start(tree, start) if tree == workspace.tree().id() => {
                    let (run_id, owner, is_detached) =
                        (open.run_id.clone(), open.owner.clone(), start.grace.is_none());
                    let order = Order { run_id, owner, running: workspace.running(), start };
                    let started =
                        spare.take().ok_or_else(out_of_turn)?.start(&order, lock, self.output.as_fd());
                    // If the spare has just died, the laptop learns that nothing started, and tries again.
                    self.lend_stream(started.unwrap_or_else(|_| leave()))?;
                    return Ok(!is_detached);
                }
                _ => return Err(out_of_turn()),
            };
            done.inspect_err(|_| workspace.abandon_stage()).map_err(sync_error)?;
        }
    }

    fn browse(&self, workspace: &Workspace, run: &RunFiles, folders: Vec<BString>) -> io::Result<()> {
        let started = Metadata::from(rustix::fs::lstat(&run.mark)?).changed;
        strays::browse(&workspace.root, workspace.tree(), started, folders).map(|strays| self.send(&strays))
    }

    /// Stays off the stream while a supervisor writes to it.
    fn lend_stream(&mut self, supervisor: UnixStream) -> Result<()> {
        let (reader, waker) = (supervisor.try_clone().unwrap_or_else(|_| leave()), self.waker.clone());
        self.supervisor = Some(supervisor);
        // A supervisor that died may have left half a frame, so the laptop has to connect again.
        thread::spawn(move || {
            frame::read(&reader).map_or_else(|_| leave(), |()| _ = waker.send(Wake::StreamReturned))
        });
        if let Wake::StreamReturned = self.next() { Ok(()) } else { leave() }
    }
}

fn sync_error(cause: io::Error) -> Error {
    let hint = match cause.kind() {
        io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded => "free space on the runner, or sync less",
        io::ErrorKind::PermissionDenied => "give the runner's user its files back: another user owns them",
        _ => "run again; if that fails too, --full-resync rebuilds the workspace from nothing",
    };
    let kind = if cause.kind() == io::ErrorKind::Interrupted { ErrorKind::LinkLost } else { ErrorKind::Sync };
    kind.error(format!("the sync failed on the runner: {cause}")).hint(hint)
}
