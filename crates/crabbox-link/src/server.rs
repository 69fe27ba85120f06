//! The link: it takes one client's job at a time, and exits when none has come for a while.

use std::io;
use std::net::Shutdown;
use std::os::fd::AsFd;
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::Mutex;
use std::thread;
use std::time::{Duration, Instant};

use crabbox_core::{Context, ErrorKind, Result};
use crabbox_runner::parallel::join;
use crabbox_runner::wire::{Feedback, Request};
use crabbox_runner::{frame, locked};
use rustix::event::{PollFd, PollFlags, poll};
use serde::{Deserialize, Serialize};

use crate::connection::Connection;
use crate::job::{Job, Notice, Report, Synced, Task};
use crate::keeper::Keeper;
use crate::launch::Place;

/// The first argument of `crabbox` as the link. Its input is the socket, which the second names for `ps`.
pub const LINK_ARGUMENT: &str = "background-link";
/// How long after a job the memory that it took is handed back, and the checkout is looked over.
const SETTLING: Duration = Duration::from_secs(1);

/// Follows the link's identity, which is a frame of its own so that any version can read it.
#[derive(Serialize, Deserialize)]
pub(crate) struct Order {
    pub place: Place,
    pub owner: String,
    pub job: Job,
    /// `None` for a link that ends with this job.
    pub idle_timeout: Option<Duration>,
}

/// The client whose job is being done.
pub(crate) struct Caller {
    socket: UnixStream,
    /// Whether it has left, and the streams to cut when it does, so that no wait outlasts it.
    leash: Mutex<(bool, Vec<UnixStream>)>,
}

impl Caller {
    pub fn notify(&self, notice: Notice) {
        _ = frame::write(&self.socket, &Report::Notice(notice));
    }

    pub fn cut_if_gone(&self, connection: &Connection) {
        let streams =
            [&connection.input, &connection.output].into_iter().filter_map(|it| it.try_clone().ok());
        self.tug(|(_, held)| *held = streams.collect());
    }

    fn tug(&self, change: impl FnOnce(&mut (bool, Vec<UnixStream>))) {
        let leash = &mut *locked(&self.leash);
        change(leash);
        leash.1.iter().filter(|_| leash.0).for_each(|stream| _ = stream.shutdown(Shutdown::Both));
    }

    /// From here on, the connection is needed to end the command if the client leaves.
    pub fn announce(&self, synced: Synced) -> Result<()> {
        self.tug(|(_, held)| held.clear());
        frame::write(&self.socket, &Report::Synced(synced)).context(ErrorKind::Other, || "reach the client")
    }
}

/// The background process. It holds nothing of its caller's, and returns when it is idle or out of date.
pub fn serve() -> io::Result<()> {
    close_inherited_files();
    let listener = UnixListener::from(io::stdin().as_fd().try_clone_to_owned()?);
    let (mut identity, mut keeper, mut idle_timeout) = (None, None::<Keeper>, Duration::ZERO);
    loop {
        if !await_client(&listener, keeper.as_mut(), idle_timeout)? {
            return Ok(());
        }
        let (socket, _) = listener.accept()?;
        let Ok(wanted) = frame::read::<String>(&socket) else { continue };
        if *identity.get_or_insert_with(|| wanted.clone()) != wanted {
            return Ok(());
        }
        let Ok(order) = frame::read::<Order>(&socket) else { continue };
        idle_timeout = order.idle_timeout.unwrap_or_default();
        answer(keeper.get_or_insert_with(|| Keeper::new(order.place.clone(), true)), &order, socket);
    }
}

/// Returns whether one has come. Meanwhile, the keeper keeps up with Git, and looks the checkout over once.
fn await_client(
    listener: &UnixListener,
    mut keeper: Option<&mut Keeper>,
    patience: Duration,
) -> io::Result<bool> {
    let (start, mut is_settled) = (Instant::now(), false);
    loop {
        let bell = keeper.as_ref().and_then(|keeper| keeper.bell()).map(UnixStream::try_clone).transpose()?;
        let listen = |time: Duration| {
            let sources = [listener.as_fd()].into_iter().chain(bell.as_ref().map(AsFd::as_fd));
            let mut ready = Vec::from_iter(sources.map(|it| PollFd::from_borrowed_fd(it, PollFlags::IN)));
            let count = poll(&mut ready, Some(&time.try_into().map_err(io::Error::other)?))?;
            io::Result::Ok((count > 0, !ready[0].revents().is_empty()))
        };
        let left = patience.max(SETTLING).saturating_sub(start.elapsed());
        match (listen(if is_settled { left } else { SETTLING.saturating_sub(start.elapsed()) })?, &mut keeper)
        {
            ((_, true), _) => return Ok(true),
            ((has_rung, _), Some(keeper)) if start.elapsed() < patience => {
                has_rung.then(|| keeper.anticipate());
                // A Git that never rests must not put the audit off for ever.
                let yields = start.elapsed() < 3 * SETTLING;
                let should_stop =
                    || listen(Duration::ZERO).map_or(true, |(any, client)| client || (any && yields));
                if !is_settled && start.elapsed() >= SETTLING {
                    keeper.audit(should_stop);
                    is_settled = !should_stop();
                    release_memory();
                }
            }
            _ => return Ok(false),
        }
    }
}

/// A build tool's or an agent's pipe would otherwise stay open for as long as a background process lives.
/// It must be the first thing that such a process does.
pub fn close_inherited_files() {
    let entries = std::fs::read_dir("/dev/fd").into_iter().flatten().flatten();
    let numbers: Vec<i32> = entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect();
    for number in numbers.into_iter().filter(|&number| number > 2) {
        // SAFETY: nothing in this process has opened a file yet, so none has an owner.
        unsafe { libc::close(number) };
    }
}

fn release_memory() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    // SAFETY: it only returns free pages to the system.
    let _ = unsafe { libc::malloc_trim(0) };
}

pub(crate) fn answer(keeper: &mut Keeper, order: &Order, socket: UnixStream) {
    let caller = Caller { socket, leash: Mutex::default() };
    let has_command = matches!(order.job.task, Task::Run { start: Some(_), .. });
    // The client says nothing until its command runs, so the first read also tells if it leaves early.
    let mut heard = thread::scope(|scope| {
        let first =
            scope.spawn(|| frame::read(&caller.socket).inspect_err(|_| caller.tug(|leash| leash.0 = true)));
        _ = match (keeper.work(&order.job, &order.owner, &caller), &mut keeper.session) {
            (Err(error), _) => frame::write(&caller.socket, &Report::Failed(error)),
            (Ok(()), Some(session)) if has_command => {
                session.lift_limit();
                frame::write_with(&caller.socket, &Report::Done, &[session.connection.output.as_fd()])
            }
            (Ok(()), _) => frame::write(&caller.socket, &Report::Done),
        };
        join(first)
    });
    while let Some(session) = keeper.session.as_ref().filter(|_| has_command) {
        let request = heard.unwrap_or(Request::Run(Feedback::Deserted));
        // A client that died may have read half a frame.
        if session.sender.send(&request).is_err() || matches!(request, Request::Run(Feedback::Deserted)) {
            keeper.session = None;
        }
        if keeper.session.is_none() || matches!(request, Request::Run(Feedback::Collected)) {
            break;
        }
        heard = frame::read(&caller.socket);
    }
    drop(caller);
    keeper.rest(&order.job);
}
