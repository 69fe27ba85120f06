//! Sending the changes, their commit and the command in one flight.

use std::cell::Cell;
use std::path::Path;
use std::time::{Duration, Instant};

use bstr::{BString, ByteSlice};
use crabbox_core::{ErrorKind, Result, shell};
use crabbox_runner::tree::Entry;
use crabbox_runner::wire::{Request, Start};
use crabbox_sync::{Destination, Sent, Transfer};

use super::{Keeper, Turn, expect_committed};
use crate::job::{Notice, ROOT_VARIABLE, Sync, Synced};

const PROGRESS_INTERVAL: Duration = Duration::from_millis(50);

type Upload = (BString, BString);

impl Keeper {
    pub(super) fn run(
        &mut self,
        turn: &mut Turn,
        mut is_assuming: bool,
        sync: Option<&Sync>,
        upload: Option<&Upload>,
        start: Option<&Start>,
    ) -> Result<()> {
        if !turn.session.has_helper && start.is_some_and(|start| start.grace.is_none()) {
            let error = ErrorKind::Usage.error("--detach needs the helper, and this runner is in plain mode");
            return Err(error.hint("run in the foreground, or give crabbox a helper for this runner"));
        }
        let is_committing = loop {
            let was_interrupted = !is_assuming && self.await_workspace(turn)?.interrupted;
            if was_interrupted && sync.is_none() {
                let error = ErrorKind::Sync.error("the last sync to this workspace was interrupted");
                return Err(error.hint("run once without --no-sync"));
            }
            if is_assuming {
                turn.record.ledger.begin();
            }
            let must_commit = was_interrupted || sync.is_some_and(|sync| sync.discard);
            let flight = self.send(turn, sync, upload, start, must_commit);
            match flight.and_then(|is_committing| Ok((turn.session.test_assumption()?, is_committing))) {
                Ok((true, is_committing)) => break is_committing,
                Err(error) if !turn.session.assumed_wrongly() => return Err(error),
                _ => {}
            }
            turn.record.ledger.roll_back();
            turn.caller.cut_if_gone(&turn.session.connection);
            is_assuming = false;
        };
        turn.record.save();
        if let (Some(sync), Some(scan)) = (sync, &mut self.scan) {
            scan.settle();
            (turn.record.harmed, turn.record.is_new) = Default::default();
            (self.last.options, self.last.uploads) = (Some(sync.options.clone()), Vec::new());
        }
        self.last.uploads.extend(upload.map(|(path, _)| path.clone()));
        if is_committing { expect_committed(&mut turn.session) } else { Ok(()) }
    }

    /// Returns whether there was anything to commit.
    fn send(
        &mut self,
        turn: &mut Turn,
        sync: Option<&Sync>,
        upload: Option<&Upload>,
        start: Option<&Start>,
        must_commit: bool,
    ) -> Result<bool> {
        let sent = self.transfer(turn, sync, upload)?;
        let Turn { caller, session, record, .. } = turn;
        let is_committing = sent.changed || must_commit;
        if is_committing {
            session.flush()?;
            session.request(&Request::Commit(record.tree()))?;
            caller.notify(Notice::Step("applying the changes".into()));
        }
        let digest =
            self.scan.as_ref().filter(|_| sync.is_some()).map(|scan| scan.digest(record.ledger.tree()));
        let (workdir, boot, has_helper) = (self.last.workdir.clone(), self.last.boot, session.has_helper);
        caller.announce(Synced { workdir, sent: sync.map(|_| sent), digest, boot, has_helper })?;
        session.request(&start.map_or(Request::Close, |start| {
            let root = shell::quote(&self.last.workdir);
            let script = bstr::concat([ROOT_VARIABLE.as_bytes(), b"=", &root, b"\n", &start.script]).into();
            Request::Start(record.tree(), Start { script, ..*start })
        }))?;
        Ok(is_committing)
    }

    fn transfer(&mut self, turn: &mut Turn, sync: Option<&Sync>, upload: Option<&Upload>) -> Result<Sent> {
        let Turn { caller, session, record, .. } = turn;
        let upload = upload.map(|(path, content)| (path.as_bstr(), content));
        let mut work = self.scan.as_mut().zip(sync);
        match &mut work {
            Some((scan, sync)) if record.is_new || self.last.options.as_ref() != Some(&sync.options) => {
                scan.suspect_all();
            }
            Some((scan, _)) => {
                record.harmed.keys().chain(&self.last.uploads).for_each(|it| scan.suspect(it.as_bstr()))
            }
            // Nothing has checked the copy of the script that an earlier run left.
            None => upload.iter().for_each(|(path, _)| record.ledger.set(path, Some(Entry::default()))),
        }
        let told = Cell::new(Instant::now());
        let progress = |sent: &Sent| {
            if told.get().elapsed() > PROGRESS_INTERVAL {
                told.set(Instant::now());
                caller.notify(Notice::Sending { files: sent.written, bytes: sent.bytes });
            }
        };
        let mut transfer = Transfer::new(
            &mut record.ledger,
            &mut record.cuts,
            session,
            Path::new(&self.place.cache),
            &progress,
        );
        if let Some((scan, sync)) = work {
            transfer.checkout(scan, &sync.options, upload.map(|(path, _)| path))?;
        }
        upload.iter().try_for_each(|(path, content)| transfer.generate(path, 0o700, content))?;
        Ok(transfer.sent)
    }
}
