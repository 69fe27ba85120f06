//! Fetching what a run has changed and made.

use std::io::BufReader;
use std::path::Path;

use bstr::{BString, ByteSlice};
use crabbox_core::{ErrorKind, Result};
use crabbox_runner::frame;
use crabbox_runner::tree::{Entry, Kind, split_name};
use crabbox_runner::wire::{Change, Reply, Request};
use crabbox_sync::{Destination, Pulled, Scan};

use super::{Keeper, Turn, expect_committed};
use crate::job::{Notice, Synced};
use crate::session::out_of_turn;

impl Keeper {
    pub(super) fn pull(&mut self, turn: &mut Turn, backups: &Path) -> Result<()> {
        if self.await_workspace(turn)?.previous_run != turn.job.run_id {
            let error =
                ErrorKind::Sync.error("nothing was pulled, because another run has had the workspace since");
            return Err(error.hint("run again, or use a lease that no other checkout shares"));
        }
        let scan = self.scan.as_mut().ok_or_else(out_of_turn)?;
        turn.caller.notify(Notice::Step("pulling the changes".into()));
        let harmed =
            turn.record.harmed.iter().filter(|(_, synced)| matches!(synced.kind, Kind::File | Kind::Link));
        // These come first, so that a file that is gone can make way for a folder.
        let mut added = fetch(turn, scan, harmed.map(|(path, _)| path.clone()).collect(), backups)?;
        let mut folders = vec![BString::default()];
        while !folders.is_empty() {
            turn.session.request(&Request::Browse { run_id: turn.job.run_id.clone(), folders })?;
            let Reply::Strays { files, folders: deeper } = turn.session.receive()? else {
                return Err(out_of_turn());
            };
            // The command's own ignore rules count too.
            let (rules, files) = files.into_iter().partition(|path| split_name(path).1 == b".gitignore");
            added.extend(fetch(turn, scan, rules, backups)?);
            added.extend(fetch(turn, scan, files, backups)?);
            let deeper = scan.pullable(deeper, true)?;
            folders = deeper.iter().map(|path| [path.as_slice(), b"/"].concat().into()).collect();
        }

        // They are the checkout's now, so the runner's copies must go if they are deleted here.
        let Turn { caller, session, record, .. } = turn;
        for path in added.iter().map(|path| path.as_bstr()) {
            record.ledger.set(path, Some(Entry::default()));
            scan.suspect(path);
            session.send(&Change::Abandon(path))?;
        }
        if !added.is_empty() {
            session.flush()?;
            session.request(&Request::Commit(record.tree()))?;
            expect_committed(session)?;
        }
        record.save();
        caller.announce(Synced::default())?;
        session.request(&Request::Close)
    }
}

/// Pulls those of the paths that could sync, and returns the ones that are new here.
fn fetch(turn: &mut Turn, scan: &Scan, paths: Vec<BString>, backups: &Path) -> Result<Vec<BString>> {
    let (Turn { caller, session, record, .. }, paths) = (turn, scan.pullable(paths, false)?);
    let mut added = Vec::new();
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
        if let Some(pulled) = scan.pull(path.as_bstr(), synced, &theirs, &mut stream, backups)? {
            added.extend((pulled == Pulled::Added).then(|| path.clone()));
            caller.notify(Notice::Pulled(path, pulled));
        }
    }
    Ok(added)
}
