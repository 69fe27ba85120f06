//! The helper's main loop: one workspace and at most one command, for the laptop on its stdio.

use std::fs::{self, File};
use std::io::{self, BufReader, Read, Write};
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::process::{self, ExitCode};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use bstr::BString;
use crabbox_core::{Context, Error, ErrorKind, Result};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::process::Pid;
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};

use crate::command::process::{Process, pump, signal_group, wait};
use crate::command::{INTERRUPTED, adopt_orphans, end_abandoned_run, end_descendants, terminal};
use crate::locked;
use crate::wire::{self, Control, Event, Open, Reply, Request, Signal, Streams, garbled};
use crate::workspace::Workspace;

/// How long a process has to terminate when nobody is waiting for what it says.
const PARTING_GRACE: Duration = Duration::from_millis(300);

/// The command's process group, from the start of its shell until it has exited.
static RUNNING: Mutex<Option<Pid>> = Mutex::new(None);
/// Held while the workspace is between two trees.
static COMMITTING: Mutex<()> = Mutex::new(());

enum Wake {
    Request(Request),
    Exited(io::Result<u8>),
}

struct Server {
    output: Mutex<File>,
    inbox: Mutex<mpsc::Receiver<Wake>>,
    waker: mpsc::SyncSender<Wake>,
}

pub fn serve() -> ExitCode {
    let Ok(server) = Server::start() else { return ExitCode::FAILURE };
    let Err(error) = server.session() else { return ExitCode::SUCCESS };
    server.send(&Reply::Failed(error));
    leave()
}

/// Exits without leaving a command running or a commit half done.
fn leave() -> ! {
    let _between_commits = locked(&COMMITTING);
    let running = locked(&RUNNING);
    if let Some(group) = *running {
        end_descendants(group, PARTING_GRACE);
    }
    process::exit(1)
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
        adopt_orphans();
        let mut signals = signal_hook::iterator::Signals::new([SIGHUP, SIGINT, SIGTERM])?;
        thread::spawn(move || signals.forever().next().map(|_| leave()));

        let (waker, inbox) = mpsc::sync_channel(8);
        let mut laptop = BufReader::new(Laptop(io::stdin().as_fd().try_clone_to_owned()?.into()));
        let requests = waker.clone();
        thread::spawn(move || {
            loop {
                match wire::read_frame(&mut laptop) {
                    Ok(Request::Ping) => {}
                    Ok(request) => _ = requests.send(Wake::Request(request)),
                    Err(_) => leave(),
                }
            }
        });
        Ok(Self { output: Mutex::new(output), inbox: Mutex::new(inbox), waker })
    }

    fn send(&self, reply: &Reply) {
        let frame = wire::frame(reply);
        if locked(&self.output).write_all(&frame).is_err() {
            leave();
        }
    }

    fn next_request(&self) -> Option<Request> {
        if let Ok(Wake::Request(request)) = locked(&self.inbox).recv() { Some(request) } else { None }
    }

    fn session(&self) -> Result<()> {
        let out_of_turn = || ErrorKind::Other.error(garbled("a request out of turn"));
        let Some(Request::Open(open)) = self.next_request() else { return Err(out_of_turn()) };
        let mut workspace = Workspace::lock(&open.name, |reply| self.send(reply))
            .context(ErrorKind::Workspace, || "lock the workspace")?;
        let marker = workspace.state.join("running");
        if let Some(run_id) = fs::read_to_string(&marker).unwrap_or_default().split_whitespace().next() {
            end_abandoned_run(run_id);
            _ = fs::remove_file(&marker);
        }
        let mut shell = open.streams.map(|streams| spawn(&open, streams, true)).transpose()?;
        self.send(&Reply::Opened(workspace.open(open.check).map_err(sync_error)?));
        loop {
            let done = match self.next_request() {
                Some(Request::List) => {
                    self.send(&Reply::listing(workspace.tree()));
                    Ok(())
                }
                Some(Request::Changes(batch)) => {
                    batch.unpack().and_then(|changes| workspace.accept(&changes))
                }
                Some(Request::Commit(tree)) => {
                    let committing = locked(&COMMITTING);
                    let done = workspace.commit(tree);
                    drop(committing);
                    done.map(|()| self.send(&Reply::Committed))
                }
                Some(Request::Start { tree, script }) if tree == workspace.tree().id() => {
                    let (Some(streams), Some(shell)) = (open.streams, shell.take()) else {
                        return Err(out_of_turn());
                    };
                    let process = self.start_command(&open, streams, shell, &script, &marker)?;
                    return self.supervise(process, streams, workspace, marker);
                }
                _ => return Err(out_of_turn()),
            };
            done.inspect_err(|_| workspace.abandon_stage()).map_err(sync_error)?;
        }
    }

    fn start_command(
        &self,
        open: &Open,
        streams: Streams,
        mut shell: Process,
        script: &[u8],
        marker: &Path,
    ) -> Result<Process> {
        if !shell.is_ready() {
            end_descendants(shell.leader, Duration::ZERO);
            self.send(&Reply::Event(Event::LoginSkipped));
            shell = spawn(open, streams, false)?;
            if !shell.is_ready() {
                return Err(ErrorKind::Workspace.error("the runner's shell exits before it runs anything"));
            }
        }
        // On a full disk, a command that frees space must still be able to run.
        _ = fs::write(marker, &open.run_id);
        shell.start(script).context(ErrorKind::Workspace, || "start the command")?;
        Ok(shell)
    }

    fn supervise(
        &self,
        process: Process,
        streams: Streams,
        workspace: Workspace,
        marker: PathBuf,
    ) -> Result<()> {
        let Process { leader, stdin, stdout, stderr, .. } = process;
        let terminal = matches!(streams, Streams::Terminal(_)).then(|| stdout.try_clone().ok()).flatten();
        let (input, pending_input) = mpsc::channel::<BString>();
        let (exited, mut input) = (&AtomicBool::new(false), Some(input));
        thread::scope(|scope| {
            let outputs = [(Some(stdout), Event::Stdout as fn(_) -> _), (stderr, Event::Stderr)];
            let pumps = outputs.map(|(stream, event)| {
                let deliver = move |bytes: &[u8]| self.send(&Reply::Event(event(bytes.into())));
                stream.map(|stream| scope.spawn(move || pump(stream, exited, deliver)))
            });
            scope.spawn(|| self.waker.send(Wake::Exited(wait(leader))));
            if let Some(mut stdin) = stdin {
                scope.spawn(move || {
                    // Input that the command will not take is not acknowledged, which ends the flow.
                    for bytes in
                        pending_input.iter().map_while(|bytes| stdin.write_all(&bytes).ok().map(|()| bytes))
                    {
                        self.send(&Reply::InputTaken(bytes.len()));
                    }
                });
            }

            let (mut stopped, mut deadline) = (false, None::<Instant>);
            let status = loop {
                let patience =
                    deadline.map_or(Duration::MAX, |at| at.saturating_duration_since(Instant::now()));
                match locked(&self.inbox).recv_timeout(patience) {
                    Ok(Wake::Exited(status)) => break status.unwrap_or(u8::MAX),
                    Ok(Wake::Request(Request::Control(control))) => match control {
                        Control::Input(bytes) => _ = input.as_ref().map(|input| input.send(bytes)),
                        Control::EndOfInput => {
                            let last = input.take().filter(|_| terminal.is_some());
                            _ = last.map(|input| input.send(terminal::END_OF_INPUT.into()));
                        }
                        Control::Resize(size) => {
                            _ = terminal.as_ref().map(|ours| terminal::resize(ours, size))
                        }
                        Control::Stop { signal, grace } => {
                            signal_group(leader, signal);
                            (stopped, deadline) = (true, Instant::now().checked_add(grace));
                        }
                    },
                    Ok(Wake::Request(_)) => leave(),
                    Err(_) => {
                        signal_group(leader, Signal::Kill);
                        deadline = None;
                    }
                }
            };
            // What a command that ended by itself left in the background stays, as it would locally.
            if stopped || (terminal.is_some() && status == INTERRUPTED) {
                end_descendants(leader, PARTING_GRACE);
            }
            // If `leave` ended the command, it holds this lock, and no status is reported.
            *locked(&RUNNING) = None;
            _ = fs::remove_file(marker);
            workspace.unlock();
            exited.store(true, Ordering::Release);
            pumps.into_iter().flatten().for_each(crate::parallel::join);
            self.send(&Reply::Event(Event::Exited(status)));
            // The input thread may be stuck on a process that was left behind.
            process::exit(0)
        })
    }
}

fn spawn(open: &Open, streams: Streams, read_login_files: bool) -> Result<Process> {
    let mut running = locked(&RUNNING);
    let shell = Process::spawn(&open.run_id, streams, read_login_files);
    let shell = shell.context(ErrorKind::Workspace, || "start a shell on the runner")?;
    *running = Some(shell.leader);
    Ok(shell)
}

fn sync_error(cause: io::Error) -> Error {
    let hint = match cause.kind() {
        io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded => "free space on the runner, or sync less",
        io::ErrorKind::PermissionDenied => "give the runner's user its files back: another user owns them",
        _ => "run again; if that fails too, --full-resync rebuilds the workspace from nothing",
    };
    ErrorKind::Sync.error(format!("the sync failed on the runner: {cause}")).hint(hint)
}
