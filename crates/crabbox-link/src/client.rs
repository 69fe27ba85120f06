//! Finding or starting the link, and handing it a job.

use std::fs::{self, DirBuilder, File, TryLockError};
use std::io::{self, Read, Write};
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::DirBuilderExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};
use std::{env, thread};

use crabbox_core::{Context, ErrorKind, Result, id};
use crabbox_runner::command::detach;
use crabbox_runner::frame;
use crabbox_runner::stamp::Stamp;

use crate::follow::Following;
use crate::job::{Job, Notice, Report, Synced, Task};
use crate::keeper::Keeper;
use crate::launch::Place;
use crate::server::{self, LINK_ARGUMENT, Order};
use crate::session::{NOTICEABLE, queue_timed_out};
use crate::transport::{INHERITED, socket_folder};

const TURN_POLL: Duration = Duration::from_millis(10);

/// The one client that a checkout's workspace has at a time.
pub struct Client {
    place: Place,
    /// `None` to do without a background process.
    idle_timeout: Option<Duration>,
    /// Names this checkout on this machine to the runner.
    owner: String,
    _turn: File,
}

pub struct Outcome {
    pub synced: Synced,
    pub command: Option<Following>,
}

impl Client {
    /// Waits until no other command of this checkout is using the workspace.
    pub fn new(
        place: Place,
        idle_timeout: Option<Duration>,
        patience: Duration,
        notify: &dyn Fn(Notice),
    ) -> Result<Self> {
        let cache = Path::new(&place.cache);
        let failed = |cause: io::Error| {
            let error = ErrorKind::Sync.error(format!("cannot use {}: {cause}", cache.display()));
            error.hint("set XDG_CACHE_HOME to a folder that you can write")
        };
        DirBuilder::new().recursive(true).mode(0o700).create(cache).map_err(failed)?;
        let mut turn =
            File::options().create(true).read(true).append(true).open(cache.join("turn")).map_err(failed)?;
        let (start, mut has_told) = (Instant::now(), false);
        loop {
            match turn.try_lock() {
                Ok(()) => break,
                Err(TryLockError::Error(cause)) => return Err(failed(cause)),
                Err(_) if start.elapsed() > patience => return Err(queue_timed_out("", patience)),
                Err(_) => thread::sleep(TURN_POLL),
            }
            if start.elapsed() > NOTICEABLE && !std::mem::replace(&mut has_told, true) {
                notify(Notice::Queued(String::new()));
            }
        }
        let mut token = Vec::new();
        if turn.read_to_end(&mut token).map_err(failed)? == 0 {
            token = fastrand::u128(..).to_le_bytes().into();
            turn.write_all(&token).map_err(failed)?;
        }
        // Machines made from one image have the same token.
        let owner = id::fingerprint(&[&token, rustix::system::uname().nodename().to_bytes()]);
        Ok(Self { place, idle_timeout, owner, _turn: turn })
    }

    /// `LinkLost` means that no command has started, or ever will under this run id.
    pub fn submit(&self, job: &Job, notify: &dyn Fn(Notice)) -> Result<Outcome> {
        let (mut synced, mut is_fresh) = (None, false);
        let failure = loop {
            let link = self.reach(job, is_fresh).context(ErrorKind::Other, || "start the link")?;
            let mut has_answered = false;
            let failure = loop {
                let Ok((report, mut files)) = frame::read_with(&link) else {
                    break ErrorKind::LinkLost.error("link lost: the background process ended");
                };
                has_answered = true;
                match report {
                    Report::Notice(notice) => notify(notice),
                    Report::Synced(announced) => synced = Some(announced),
                    Report::Failed(error) => break error,
                    Report::Done => {
                        return Ok(self.outcome(
                            job,
                            synced.unwrap_or_default(),
                            Some(link).zip(files.pop()),
                        ));
                    }
                }
            };
            // A link that is out of date, or was just leaving, hangs up without a word.
            if has_answered || std::mem::replace(&mut is_fresh, true) {
                break failure;
            }
        };
        let has_command = matches!(job.task, Task::Run { start: Some(_), .. });
        match synced.filter(|_| has_command && failure.kind == ErrorKind::LinkLost) {
            // It may have started, and only the runner can tell.
            Some(synced) if synced.has_helper => Ok(self.outcome(job, synced, None)),
            Some(_) => Err(crate::follow::unknown_result(failure)),
            None => Err(failure),
        }
    }

    fn outcome(&self, job: &Job, synced: Synced, streams: Option<(UnixStream, OwnedFd)>) -> Outcome {
        let Task::Run { start: Some(start), .. } = &job.task else {
            return Outcome { synced, command: None };
        };
        let command = Following::driver(self.place.clone(), &job.run_id, start, &synced, streams);
        Outcome { synced, command: Some(command) }
    }

    /// A stream to a link that has been sent the job.
    fn reach(&self, job: &Job, is_fresh: bool) -> io::Result<UnixStream> {
        let (place, owner) = (self.place.clone(), self.owner.clone());
        let order = Order { place, owner, job: job.clone(), idle_timeout: self.idle_timeout };
        let background = || {
            let socket = socket(self.place.cache.as_ref()).ok()?;
            let running = (!is_fresh).then(|| UnixStream::connect(&socket).ok()).flatten();
            let mut link = running.or_else(|| spawn(&socket).ok())?;
            _ = link.write_all(&[frame::encode(&self.identity()), frame::encode(&order)].concat());
            Some(link)
        };
        // Where no process can stay behind, as in some sandboxes, the run is only slower.
        if let Some(link) = self.idle_timeout.and_then(|_| background()) {
            return Ok(link);
        }
        _ = hang_up(self.place.cache.as_ref());
        let (ours, theirs) = UnixStream::pair()?;
        thread::spawn(move || server::answer(&mut Keeper::new(order.place.clone(), false), &order, theirs));
        Ok(ours)
    }

    /// Everything that a link takes in at its start.
    fn identity(&self) -> String {
        let matters = |name: &[u8]| {
            let named =
                INHERITED.iter().chain(&["SSH_AUTH_SOCK", "XDG_CONFIG_HOME"]).any(|it| it.as_bytes() == name);
            named || name.starts_with(b"GIT_CONFIG")
        };
        let mut variables: Vec<_> = env::vars_os().filter(|(name, _)| matters(name.as_bytes())).collect();
        variables.sort();
        let program = env::current_exe().unwrap_or_default();
        let programs = [Stamp::of(&program), Stamp::of(program.with_file_name("crabbox-runner"))];
        id::fingerprint(&[&frame::encode(&(programs, variables, &self.place))])
    }
}

/// Holds a folder for each checkout, root and standing host that the lease has been used with.
pub fn cache_folder(cache: &Path, lease_id: &str) -> PathBuf {
    cache.join("sync").join(lease_id)
}

fn socket(folder: &Path) -> io::Result<PathBuf> {
    let name = id::fingerprint(&[folder.as_os_str().as_bytes()]) + ".link";
    socket_folder().map(|sockets| sockets.join(name)).map_err(io::Error::other)
}

/// A link leaves when it is asked for an identity that is not its own.
fn hang_up(folder: &Path) -> io::Result<()> {
    frame::write(UnixStream::connect(socket(folder)?)?, &"none")
}

pub(crate) fn folders_of(cache: &Path, lease_id: &str) -> impl Iterator<Item = PathBuf> {
    fs::read_dir(cache_folder(cache, lease_id)).into_iter().flatten().flatten().map(|entry| entry.path())
}

pub fn is_linked(cache: &Path, lease_id: &str) -> bool {
    folders_of(cache, lease_id).any(|folder| socket(&folder).and_then(UnixStream::connect).is_ok())
}

pub(crate) fn dismiss_one(folder: &Path) {
    _ = hang_up(folder);
    _ = socket(folder).map(fs::remove_file);
}

/// Ends a lease's links, and drops what they knew if its machine goes too.
pub fn dismiss(cache: &Path, lease_id: &str, is_machine_gone: bool) {
    folders_of(cache, lease_id).for_each(|folder| dismiss_one(&folder));
    if is_machine_gone {
        _ = fs::remove_dir_all(cache_folder(cache, lease_id));
    }
}

/// The socket is bound here, so there is no start to wait for.
fn spawn(socket: &Path) -> io::Result<UnixStream> {
    _ = fs::remove_file(socket);
    let listener = UnixListener::bind(socket)?;
    let link = UnixStream::connect(socket)?;
    let mut command = Command::new(env::current_exe()?);
    command.arg(LINK_ARGUMENT).arg(socket).current_dir("/");
    command.stdin(OwnedFd::from(listener)).stdout(Stdio::null()).stderr(Stdio::null());
    let mut process = detach(&mut command).spawn()?;
    thread::spawn(move || process.wait());
    Ok(link)
}
