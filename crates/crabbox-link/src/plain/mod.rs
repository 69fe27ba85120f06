//! Plain mode: answering the helper's protocol on this side, with only `sh`, `tar` and `stat` on the runner.

mod archive;
mod command;
mod control;
mod plan;
mod workspace;

use std::io::{BufReader, Write};
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Mutex};

use crabbox_core::{Context, ErrorKind, Result};
use crabbox_runner::locked;
use crabbox_runner::wire::{self, Event, Reply, Request};

use self::command::Shell;
use self::control::Control;
use self::workspace::Workspace;
use crate::connection::Connection;
use crate::launch::Place;
use crate::session::out_of_turn;

#[derive(Clone)]
struct Replies(Arc<Mutex<UnixStream>>);

impl Replies {
    /// A session that is gone shows as the end of its requests.
    fn send(&self, reply: &Reply) {
        _ = locked(&self.0).write_all(&wire::frame(reply));
    }
}

/// Text that no command or file name will hold by chance.
fn new_mark() -> String {
    format!("\u{1e}{:032x}", fastrand::u128(..))
}

pub(crate) fn serve(place: &Place, shell: Connection, session: UnixStream) {
    let Ok(requests) = session.try_clone() else { return };
    let replies = Replies(Arc::new(session.into()));
    if let Err(error) = answer(place, shell, BufReader::new(requests), &replies) {
        replies.send(&Reply::Failed(error));
    }
    _ = locked(&replies.0).shutdown(std::net::Shutdown::Both);
}

fn answer(
    place: &Place,
    shell: Connection,
    mut requests: BufReader<UnixStream>,
    replies: &Replies,
) -> Result<()> {
    let mut next = || wire::read_frame(&mut requests).context(ErrorKind::Other, || "read a request");
    let Request::Open(open) = next()? else { return Err(out_of_turn()) };
    let mut control = Control::lock(shell, &open.name, replies)?;
    let mut login =
        open.streams.map(|streams| Shell::spawn(place, &open.run_id, streams, true)).transpose()?;
    let (mut workspace, opened) = Workspace::open(&mut control, place, &open)?;
    replies.send(&Reply::Opened(opened));
    loop {
        match next()? {
            Request::Ping => {}
            Request::List => replies.send(&Reply::listing(&workspace.tree)),
            Request::Changes(batch) => {
                workspace.accept(&batch.unpack().context(ErrorKind::Sync, || "unpack changes")?)?
            }
            Request::Commit(tree) => {
                workspace.commit(&mut control, tree)?;
                replies.send(&Reply::Committed);
            }
            Request::Start { tree, script } if tree == workspace.tree.id() => {
                let (Some(streams), Some(login)) = (open.streams, login.take()) else {
                    return Err(out_of_turn());
                };
                let shell = match login.ready(&mut control)? {
                    Some(shell) => shell,
                    None => {
                        replies.send(&Reply::Event(Event::LoginSkipped));
                        let bare = Shell::spawn(place, &open.run_id, streams, false)?.ready(&mut control)?;
                        bare.ok_or(
                            ErrorKind::Workspace.error("the runner's shell exits before it runs anything"),
                        )?
                    }
                };
                return shell.run(&script, control, requests, replies);
            }
            _ => return Err(out_of_turn()),
        }
    }
}
