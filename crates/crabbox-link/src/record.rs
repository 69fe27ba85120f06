//! This side's copy of the workspace's ledger. It is believed only while the runner has the same tree id.

use std::collections::BTreeMap;

use bstr::{BString, ByteSlice};
use crabbox_core::Result;
use crabbox_runner::ledger::{Condition, Ledger};
use crabbox_runner::tree::{Entry, Kind, Tree, TreeId};
use crabbox_runner::wire::{Opened, Reply, Request};
use crabbox_sync::Cuts;

use crate::launch::Place;
use crate::session::{Session, out_of_turn};

pub(crate) struct Record {
    pub ledger: Ledger,
    pub cuts: Cuts,
    /// The paths that have changed on the runner since the last sync, each as it was synced.
    pub harmed: BTreeMap<BString, Entry>,
    /// Whether the ledger has changed in ways that `harmed` does not tell.
    pub is_new: bool,
}

impl Record {
    pub fn empty(place: &Place) -> Self {
        Self::of(Ledger::new(place.ledger_file(), Tree::default()))
    }

    pub fn load(place: &Place) -> Self {
        Ledger::load(place.ledger_file()).map_or_else(|_| Self::empty(place), Self::of)
    }

    fn of(ledger: Ledger) -> Self {
        Self { ledger, cuts: Cuts::default(), harmed: BTreeMap::new(), is_new: true }
    }

    pub fn tree(&self) -> TreeId {
        self.ledger.tree().id()
    }

    pub fn harm(&mut self, paths: &[BString]) {
        for path in paths {
            if let Some(&synced) = self.ledger.tree().get(path).filter(|entry| entry.kind != Kind::Unknown) {
                self.harmed.insert(path.clone(), synced);
            }
            self.ledger.set(path.as_bstr(), Some(Entry::default()));
        }
    }

    /// Makes the ledger equal to the runner's.
    pub fn learn(&mut self, place: &Place, session: &mut Session, opened: &Opened) -> Result<()> {
        if opened.tree == self.tree() {
            self.harm(&opened.damaged);
            return Ok(());
        }
        let mut entries = Vec::new();
        if opened.tree != TreeId::default() {
            session.request(&Request::List)?;
            let Reply::Listing(listed) = session.receive()? else { return Err(out_of_turn()) };
            entries = listed;
        }
        for (path, entry) in &mut entries {
            let ours = self.ledger.tree().get(path).filter(|ours| ours.kind != Kind::Unknown);
            self.harmed
                .extend(ours.filter(|_| entry.kind == Kind::Unknown).map(|ours| (path.clone(), *ours)));
            // The runner's stamps mean nothing here, but ours still vouch for the content that they were taken of.
            entry.stamp = ours.filter(|ours| ours.digest == entry.digest).and_then(|ours| ours.stamp);
        }
        (self.ledger, self.is_new) = (Ledger::new(place.ledger_file(), entries.into_iter().collect()), true);
        Ok(())
    }

    /// Without the copy, the next run asks the runner for its own.
    pub fn save(&mut self) {
        _ = self.ledger.save(Condition::default());
    }
}
