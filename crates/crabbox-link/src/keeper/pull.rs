//! Fetching what a run has changed and made.

use std::io::BufReader;

use bstr::{BString, ByteSlice};
use crabbox_core::Result;
use crabbox_runner::frame;
use crabbox_runner::tree::Kind;
use crabbox_runner::wire::{Reply, Request};

use super::{Keeper, Turn};
use crate::job::{Notice, Synced};
use crate::session::out_of_turn;

impl Keeper {
    pub(super) fn pull(&mut self, turn: &mut Turn) -> Result<()> {
        self.await_workspace(turn)?;
        let (Turn { job, caller, session, record }, Some(scan)) = (turn, &self.scan) else {
            return Err(out_of_turn());
        };
        caller.notify(Notice::Step("pulling the changes".into()));
        let harmed =
            record.harmed.iter().filter(|(_, synced)| matches!(synced.kind, Kind::File | Kind::Link));
        // These come first, so that a file that is gone can make way for a folder.
        let mut paths = scan.pullable(harmed.map(|(path, _)| path.clone()).collect(), false)?;
        let mut folders = vec![BString::default()];
        while !folders.is_empty() {
            session.request(&Request::Browse { run_id: job.run_id.clone(), folders })?;
            let Reply::Strays { files, folders: deeper } = session.receive()? else {
                return Err(out_of_turn());
            };
            paths.extend(scan.pullable(files, false)?);
            folders = scan
                .pullable(deeper, true)?
                .iter()
                .map(|path| [path.as_slice(), b"/"].concat().into())
                .collect();
        }
        session.request(&Request::Fetch(paths.clone()))?;
        // Nothing follows the last file until we ask again, so reading ahead takes nothing away.
        let mut stream = BufReader::new(&session.connection.output);
        for path in paths {
            let theirs = match frame::read(&mut stream).map_err(|_| session.connection.lost())? {
                Reply::File(entry) => entry,
                Reply::Failed(error) => return Err(error),
                _ => return Err(out_of_turn()),
            };
            let synced = record.harmed.get(&path);
            if let Some(pulled) =
                scan.pull(path.as_bstr(), synced, &theirs, &mut stream, |it| frame::read(it))?
            {
                caller.notify(Notice::Pulled(path, pulled));
            }
        }
        record.save();
        caller.announce(Synced::default())?;
        session.request(&Request::Close)
    }
}
