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
use crabbox_runner::wire::{Event, Reply, Request};
use crabbox_runner::{frame, locked};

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
        self.send_frames(&frame::encode(reply));
    }

    fn send_frames(&self, frames: &[u8]) {
        _ = locked(&self.0).write_all(frames);
    }
}

/// Text that no command or file name will hold by chance.
pub(crate) fn new_mark() -> String {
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
    let mut next = || frame::read(&mut requests).context(ErrorKind::Other, || "read a request");
    let Request::Open(open) = next()? else {
        return Err(ErrorKind::RunnerGone.error("runner gone: the helper that had this run no longer starts"));
    };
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
            Request::Browse { .. } => replies.send(&workspace.strays(&mut control)?),
            Request::Fetch(paths) => {
                paths.iter().try_for_each(|path| {
                    workspace::fetch(&mut control, path).map(|it| replies.send_frames(&it))
                })?;
            }
            Request::Close => return Ok(()),
            Request::Start(tree, start) if tree == workspace.tree.id() => {
                let (streams, login) = (start.streams, login.take().ok_or_else(out_of_turn)?);
                replies.send(&Reply::Following { at: 0, dropped: 0 });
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
                return shell.run(&start, control, requests, replies);
            }
            _ => return Err(out_of_turn()),
        }
    }
}
