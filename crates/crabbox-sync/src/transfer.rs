//! Turning the tree that a workspace holds into the checkout's, one change at a time.

use std::path::Path;
use std::{io, thread};

use bstr::{BStr, BString, ByteSlice};
use crabbox_core::{Error, ErrorKind, Result};
use crabbox_runner::folder::{Cursor, unless_missing};
use crabbox_runner::ledger::Ledger;
use crabbox_runner::parallel::{join, map_slices};
use crabbox_runner::stamp::Time;
use crabbox_runner::tree::{Digester, Entry, Kind, Tree};
use crabbox_runner::wire::Change;
use serde::{Deserialize, Serialize};

use crate::delta::{Cuts, Cutter, SMALLEST_CUT, Sources};
use crate::mirror::{self, Foresight};
use crate::scan::{Found, Scan, unreadable};

/// How often a file that changes while it is read is sent again.
const ATTEMPTS: usize = 3;

/// Where changes go.
pub trait Destination {
    fn send(&mut self, change: &Change) -> Result<()>;
    /// Has what was sent so far travel while more is worked out.
    fn flush(&mut self) -> Result<()>;
    /// Whether it understands `Change::Pack`, `Change::Copy` and `Change::Again`.
    fn has_helper(&self) -> bool;
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Options {
    /// Remove what an earlier sync placed and the checkout no longer has.
    pub delete: bool,
    /// Read every file instead of trusting its stamp.
    pub checksum: bool,
    /// Give the workspace a Git repository.
    pub git: bool,
    pub base_ref: Option<String>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Sent {
    /// Files of the checkout that were written or removed.
    pub written: u64,
    pub removed: u64,
    /// How much of their content and of Git's files had to travel.
    pub bytes: u64,
    /// Whether anything at all was sent.
    pub changed: bool,
    pub warnings: Vec<String>,
}

/// Sends changes, and keeps the ledger equal to what the workspace will hold after them.
pub struct Transfer<'a> {
    ledger: &'a mut Ledger,
    cuts: &'a mut Cuts,
    pub(crate) destination: &'a mut dyn Destination,
    /// This workspace's folder in the laptop's cache.
    pub(crate) cache: &'a Path,
    progress: &'a dyn Fn(&Sent),
    sources: Sources,
    pub sent: Sent,
}

enum Failure {
    Reading(io::Error),
    Sending(Error),
}

impl From<io::Error> for Failure {
    fn from(cause: io::Error) -> Self {
        Self::Reading(cause)
    }
}

impl<'a> Transfer<'a> {
    pub fn new(
        ledger: &'a mut Ledger,
        cuts: &'a mut Cuts,
        destination: &'a mut dyn Destination,
        cache: &'a Path,
        progress: &'a dyn Fn(&Sent),
    ) -> Self {
        Self {
            ledger,
            cuts,
            destination,
            cache,
            progress,
            sources: Sources::default(),
            sent: Sent::default(),
        }
    }

    pub(crate) fn tree(&self) -> &Tree {
        self.ledger.tree()
    }

    /// Makes the workspace equal to the checkout. `spared` is a path that `generate` will write.
    pub fn checkout(&mut self, scan: &mut Scan, options: &Options, spared: Option<&BStr>) -> Result<()> {
        scan.doubt_touched();
        let indexes = thread::scope(|scope| {
            let (scan, outermost) = (&*scan, &scan.repositories[0]);
            let foresight = (options.git && outermost.refs_moved)
                .then(|| scope.spawn(Foresight::task(self, scan, options)));
            let outdated = if options.git { mirror::outdated(scan, self.tree()) } else { Vec::new() };
            let rewritten = self.files(scan, options, spared)?;
            if !outdated.is_empty() {
                self.destination.flush()?;
            }
            mirror::mirror(self, scan, &outdated, options, &rewritten, foresight.and_then(join))
        })?;
        for (position, regular) in indexes {
            scan.repositories[position].sent_as_regular = regular;
        }
        Ok(())
    }

    /// Returns the paths that it has sent, in order.
    fn files<'s>(
        &mut self,
        scan: &'s Scan,
        options: &Options,
        spared: Option<&BStr>,
    ) -> Result<Vec<&'s BStr>> {
        let Comparison { mut different, doubtful, surplus } = match &scan.touched {
            None => compare(scan.found(), self.tree().iter(), options.checksum),
            Some(touched) => {
                let paths = touched.keys().map(|path| path.as_bstr());
                let found = paths.clone().filter_map(|path| Some((path, scan.get(path)?))).collect();
                compare(
                    found,
                    paths.filter_map(|path| Some((path, self.tree().get(path)?))),
                    options.checksum,
                )
            }
        };
        let digests = map_slices(&doubtful, |slice| {
            let mut cursor = scan.cursor()?;
            let digest =
                |(path, _): &(&BStr, _)| cursor.digest(path).map_err(|e| unreadable(&scan.root, path, e));
            slice.iter().map(digest).collect()
        })?;
        for ((path, entry), digest) in doubtful.into_iter().zip(digests) {
            match digest == Some(entry.digest) {
                true if self.tree().get(path) != Some(&entry) => self.ledger.set(path, Some(entry)),
                true => {}
                false => different.push(path),
            }
        }
        different.sort();

        if self.destination.has_helper() && !(different.is_empty() && surplus.is_empty()) {
            let departing =
                surplus.iter().map(|path| path.as_bstr()).filter(|path| mirror::owner(path).is_none());
            self.sources = Sources::new(
                self.cache,
                self.cuts,
                self.ledger.tree(),
                departing.chain(different.iter().copied()),
            );
        }
        for path in surplus.iter().map(|path| path.as_bstr()).filter(|&path| Some(path) != spared) {
            match mirror::owner(path) {
                Some(prefix) if options.git && scan.repositories[scan.owner(path)].prefix == prefix => {}
                Some(_) => self.remove(path)?,
                None if options.delete => {
                    self.remove(path)?;
                    self.sent.removed += 1;
                }
                None if self.tree().get(path) == Some(&Entry::default()) => {}
                None => self.record(&Change::Abandon(path), path, Some(Entry::default()))?,
            }
        }
        let mut cursor = scan.cursor()?;
        for &path in &different {
            match self.copy(&mut cursor, &scan.root, path, path, None)? {
                true => self.sent.written += 1,
                false if self.tree().get(path).is_some() => self.remove(path)?,
                false => {}
            }
        }
        Ok(different)
    }

    /// Writes a file that exists only in memory, unless the workspace has it already.
    pub fn generate(&mut self, path: &BStr, permissions: u16, content: &[u8]) -> Result<()> {
        let (kind, size, digest) = (Kind::File, content.len() as u64, Digester::of(content));
        let entry = Entry { kind, permissions, size, digest, stamp: None };
        if self.tree().get(path) != Some(&entry) {
            self.record(&Change::Write { path, kind, permissions, size }, path, Some(entry))?;
            if size > 0 {
                self.destination.send(&Change::Data(content.as_bstr()))?;
            }
        }
        Ok(())
    }

    pub(crate) fn remove(&mut self, path: &BStr) -> Result<()> {
        self.record(&Change::Remove(path), path, None)
    }

    /// Sends a change, and notes what it makes of `path`.
    pub(crate) fn record(&mut self, change: &Change, path: &BStr, entry: Option<Entry>) -> Result<()> {
        self.note(path, entry);
        self.destination.send(change)
    }

    pub(crate) fn note(&mut self, path: &BStr, entry: Option<Entry>) {
        self.sent.changed = true;
        self.ledger.set(path, entry);
    }

    /// Sends what is at `from` now, which may not be what the scan saw. Returns whether there was anything.
    pub(crate) fn copy(
        &mut self,
        cursor: &mut Cursor,
        root: &Path,
        from: &[u8],
        path: &BStr,
        kind: Option<Kind>,
    ) -> Result<bool> {
        match self.try_copy(cursor, from, path, kind) {
            Ok(copied) => Ok(copied),
            Err(Failure::Reading(cause)) => Err(unreadable(root, from, cause)),
            Err(Failure::Sending(error)) => Err(error),
        }
    }

    /// Has the runner copy the file from a path that it has, if there is one.
    fn send_if_held(&mut self, cursor: &mut Cursor, path: &BStr, found: &Found) -> Result<bool, Failure> {
        let Found { kind, permissions, size, stamp, .. } = *found;
        let digest =
            if kind == Kind::File && self.sources.may_hold(size) { cursor.digest(path)? } else { None };
        let Some((digest, content)) =
            digest.and_then(|digest| Some((digest, self.sources.holder(&digest, size)?)))
        else {
            return Ok(false);
        };
        for change in [Change::Write { path, kind, permissions, size }, content] {
            self.destination.send(&change).map_err(Failure::Sending)?;
        }
        self.note(path, Some(Entry { kind, permissions, size, digest, stamp }));
        Ok(true)
    }

    fn try_copy(
        &mut self,
        cursor: &mut Cursor,
        from: &[u8],
        path: &BStr,
        kind: Option<Kind>,
    ) -> Result<bool, Failure> {
        let now = Time::now();
        let Some((mut metadata, mut content)) = unless_missing(cursor.open(from))? else { return Ok(false) };
        if let Some(found) = Found::new(&metadata, now).filter(|_| kind.is_none())
            && self.send_if_held(cursor, path, &found)?
        {
            return Ok(true);
        }
        for attempt in 1..=ATTEMPTS {
            let Some(found) = Found::new(&metadata, now) else { return Ok(false) };
            let Found { permissions, size, stamp, .. } = found;
            let kind = kind.unwrap_or(found.kind);
            let permissions = if kind == Kind::Pack { 0 } else { permissions };
            self.destination
                .send(&Change::Write { path, kind, permissions, size })
                .map_err(Failure::Sending)?;
            let mut digester = Digester::new(size);
            let is_cut = kind == Kind::File && size >= SMALLEST_CUT && self.destination.has_helper();
            let (mut cutter, mut left) = (is_cut.then(|| Cutter::new(&self.sources, size)), size);
            let mut send = |change: &Change| {
                if let Change::Data(bytes) = change {
                    self.sent.bytes += bytes.len() as u64;
                    (self.progress)(&self.sent);
                }
                self.destination.send(change)
            };
            let complete = cursor.read(&mut content, size, |piece| {
                digester.update(piece);
                left -= piece.len() as u64;
                let sent = match &mut cutter {
                    Some(cutter) => cutter.push(piece, left == 0, &mut send),
                    None => send(&Change::Data(piece.as_bstr())),
                };
                sent.map_err(Failure::Sending)
            })?;
            let after =
                content.rewind()?.filter(|after| kind != Kind::Folder && after.stamp() != metadata.stamp());
            // A file that never holds still, such as a log, is taken as a local command would read it.
            if complete && (after.is_none() || attempt == ATTEMPTS) {
                let digest =
                    if matches!(kind, Kind::File | Kind::Link) { digester.finish() } else { [0; 20] };
                cutter.into_iter().for_each(|cutter| cutter.note(&digest, self.cuts));
                let entry = Entry { kind, permissions, size, digest, stamp };
                if self.destination.has_helper() {
                    self.sources.note_sent(path, &entry);
                }
                self.note(path, Some(entry));
                return Ok(true);
            }
            metadata = after.unwrap_or(metadata);
        }
        let cause = ErrorKind::Sync.error(format!("{path} keeps shrinking while it is read"));
        Err(Failure::Sending(cause.hint("stop what is writing it, or add it to .crabboxignore")))
    }
}

#[derive(Default)]
struct Comparison<'a> {
    different: Vec<&'a BStr>,
    /// Only the content can tell. Each has the entry to keep if that turns out equal.
    doubtful: Vec<(&'a BStr, Entry)>,
    /// In the workspace, but not in the checkout.
    surplus: Vec<BString>,
}

fn compare<'a, 'w>(
    checkout: Vec<(&'a BStr, &Found)>,
    workspace: impl Iterator<Item = (&'w BStr, &'w Entry)>,
    checksum: bool,
) -> Comparison<'a> {
    let mut result = Comparison::default();
    let mut held = workspace.peekable();
    for (path, found) in checkout {
        while let Some((surplus, _)) = held.next_if(|(next, _)| *next < path) {
            result.surplus.push(surplus.to_owned());
        }
        let same_shape =
            |e: &&Entry| (e.kind, e.permissions, e.size) == (found.kind, found.permissions, found.size);
        match held.next_if(|(next, _)| *next == path).map(|(_, entry)| entry).filter(same_shape) {
            None => result.different.push(path),
            Some(_) if found.kind == Kind::Folder => {}
            Some(entry) if !checksum && entry.stamp.is_some() && entry.stamp == found.stamp => {}
            Some(entry) => result.doubtful.push((path, Entry { stamp: found.stamp, ..*entry })),
        }
    }
    result.surplus.extend(held.map(|(path, _)| path.to_owned()));
    result
}
