//! One sync: learning what the workspace holds, sending the difference, and committing it.

use std::fs::DirBuilder;
use std::os::unix::fs::DirBuilderExt;

use bstr::ByteSlice;
use crabbox_core::{Context, ErrorKind, Result};
use crabbox_runner::ledger::{Condition, Ledger};
use crabbox_runner::tree::{Entry, Tree, TreeId};
use crabbox_runner::wire::{Opened, Reply, Request};
use crabbox_sync::{Sent, Transfer};

use crate::launch::Place;
use crate::session::{Notice, Session, out_of_turn};

/// This side's copy of the workspace's ledger. It is believed only while the runner has the same tree id.
pub struct Update {
    ledger: Ledger,
    is_committing: bool,
}

impl Update {
    pub fn remembered(place: &Place) -> Self {
        let ledger = Ledger::load(place.ledger_file());
        ledger.map_or_else(|_| Self::unremembered(place), |ledger| Self { ledger, is_committing: false })
    }

    pub fn unremembered(place: &Place) -> Self {
        Self { ledger: Ledger::new(place.ledger_file(), Tree::default()), is_committing: false }
    }

    /// What the workspace will hold once the commit is through.
    pub fn tree(&self) -> TreeId {
        self.ledger.tree().id()
    }

    /// Sends what `fill` asks for, and then the commit, without waiting for that to finish.
    pub fn send(
        &mut self,
        session: &mut Session,
        opened: &Opened,
        must_commit: bool,
        notify: &dyn Fn(Notice),
        fill: impl FnOnce(&mut Transfer) -> Result<()>,
    ) -> Result<Sent> {
        let cache = session.place.cache.clone();
        (DirBuilder::new().recursive(true).mode(0o700).create(&cache))
            .context(ErrorKind::Sync, || format!("create {}", cache.display()))
            .map_err(|error| error.hint("set XDG_CACHE_HOME to a folder that you can write"))?;
        self.learn(session, opened)?;
        let progress = |sent: &Sent| notify(Notice::Sending(sent));
        let mut transfer = Transfer::new(&mut self.ledger, session, &cache, &progress);
        fill(&mut transfer)?;
        let sent = transfer.sent;
        self.is_committing = sent.changed || opened.interrupted || must_commit;
        if self.is_committing {
            session.flush_changes()?;
            session.request(&Request::Commit(self.tree()))?;
        }
        Ok(sent)
    }

    fn learn(&mut self, session: &mut Session, opened: &Opened) -> Result<()> {
        if opened.tree == self.tree() {
            opened.damaged.iter().for_each(|path| self.ledger.set(path.as_bstr(), Some(Entry::default())));
            return Ok(());
        }
        let mut entries = Vec::new();
        if opened.tree != TreeId::default() {
            session.request(&Request::List)?;
            let Reply::Listing(listed) = session.receive()? else { return Err(out_of_turn()) };
            entries = listed;
        }
        // The runner's stamps mean nothing here, but ours still vouch for the content that they were taken of.
        for (path, entry) in &mut entries {
            let ours = self.ledger.tree().get(path).filter(|ours| ours.digest == entry.digest);
            entry.stamp = ours.and_then(|ours| ours.stamp);
        }
        self.ledger = Ledger::new(session.place.ledger_file(), entries.into_iter().collect());
        Ok(())
    }

    /// Waits until the workspace holds the tree.
    pub fn finish(&mut self, session: &mut Session) -> Result<()> {
        // Without the copy, the next run asks the runner for its own.
        _ = self.ledger.save(Condition::default());
        if self.is_committing && !matches!(session.receive()?, Reply::Committed) {
            return Err(out_of_turn());
        }
        Ok(())
    }
}
