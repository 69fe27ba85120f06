//! Bringing a scan up to date from what its watcher saw. Whatever is unusual gets a new scan instead.

use std::collections::{BTreeMap, BTreeSet};
use std::os::unix::net::UnixStream;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use bstr::{BStr, BString, ByteSlice};
use crabbox_core::Result;
use crabbox_runner::parallel::{join, map_slices};
use crabbox_runner::stamp::Time;
use crabbox_runner::tree::{Kind, ancestors, below, split_name};
use crabbox_runner::watch::ALWAYS_AUDITED;

use super::explore::{Explorer, Watch};
use super::repository::{Tracked, positions, positions_below};
use super::{Found, Scan};
use crate::git::{Checkout, GITLINK, Refs, Reindexed};
use crate::rules::Rules;

/// How often a checkout without a watcher is looked at by `await_change`.
const POLL: Duration = Duration::from_secs(1);

/// Paths whose state changed, each with whether it was as indexed before.
type Touched = Vec<(BString, bool)>;

impl Scan {
    /// The checkout as it is at this moment.
    pub fn refresh(mut self, rules: Rules) -> Result<Self> {
        let is_current = rules == self.rules && self.settings.are_unchanged();
        if is_current && self.audit_if_few().and_then(|()| self.apply_changes()).is_some() {
            return Ok(self);
        }
        let (root, failure) = (self.root.clone(), self.watch.failure.take());
        drop(self);
        let checkout = Checkout::find(&root)?;
        let failed = |reason: String| Watch { failure: reason.into(), ..Watch::none() };
        Self::with(&checkout, rules, failure.map_or_else(|| Watch::new(&checkout), failed))
    }

    /// Readable when Git has been at work.
    pub fn bell(&self) -> Option<&UnixStream> {
        self.watch.watcher.as_ref().map(|watcher| &watcher.bell)
    }

    /// Answers the bell, so that the next refresh has less to do. `None` if that has to be a whole scan.
    pub fn anticipate(mut self) -> Option<Self> {
        _ = std::io::copy(&mut self.bell()?, &mut std::io::sink());
        self.settings.are_unchanged().then(|| self.apply_changes())?.map(|()| self)
    }

    /// Why every refresh is a whole scan, if it is.
    pub fn unwatched(&self) -> Option<&str> {
        self.watch.failure.get().map(String::as_str)
    }

    /// Returns when something may have changed, or after `patience`.
    pub fn await_change(&self, patience: Duration) {
        match &self.watch.watcher {
            Some(watcher) => watcher.wait(patience),
            None => std::thread::sleep(patience.min(POLL)),
        }
    }

    /// Has the next sync look at a path, although it has not changed here.
    pub fn suspect(&mut self, path: &BStr) {
        self.touched.iter_mut().for_each(|touched| _ = touched.entry(path.into()).or_default());
    }

    /// Has the next sync look at every path.
    pub fn suspect_all(&mut self) {
        self.touched = None;
    }

    /// Notes that the workspace is equal to this scan.
    pub fn settle(&mut self) {
        self.touched = Some(BTreeMap::new());
        for repository in &mut self.repositories {
            (repository.git_changed, repository.refs_moved) = (false, false);
            repository.tracked.set_regular(std::mem::take(&mut repository.sent_as_regular), true);
        }
    }

    /// Looks for files that have changed with no event, unless each refresh does that anyway.
    pub fn audit(&mut self, should_stop: &dyn Fn() -> bool) {
        if self.size().files > ALWAYS_AUDITED as u64 {
            let files = self.watched_files().enumerate();
            let files =
                files.take_while(|(count, _)| count % 256 != 0 || !should_stop()).map(|(_, file)| file);
            let changed = self.changed_among(files);
            self.overlooked.extend(changed.into_iter().flatten());
        }
    }

    fn watched_files(&self) -> impl Iterator<Item = (&BString, &Found)> {
        let all = self.repositories.iter().filter(|_| self.watch.watcher.is_some()).flat_map(|repository| {
            repository
                .tracked
                .present()
                .map(|(entry, found)| (&entry.path, found))
                .chain(&repository.untracked)
        });
        all.filter(|(_, found)| found.kind == Kind::File)
    }

    fn changed_among<'a>(
        &self,
        files: impl Iterator<Item = (&'a BString, &'a Found)>,
    ) -> Result<Vec<BString>> {
        let (mut cursor, now) = (self.cursor()?, Time::now());
        let mut look = |path: &[u8]| Found::new(&cursor.metadata(path).ok()??, now);
        Ok(files.filter(|(path, found)| look(path) != Some(**found)).map(|(path, _)| path.clone()).collect())
    }

    fn audit_if_few(&mut self) -> Option<()> {
        if self.size().files <= ALWAYS_AUDITED as u64 {
            let files = Vec::from_iter(self.watched_files());
            let changed = map_slices(&files, |slice| self.changed_among(slice.iter().copied())).ok()?;
            self.overlooked.extend(changed);
        }
        Some(())
    }

    /// `None` if it takes a new scan, which also reports any lasting error.
    fn apply_changes(&mut self) -> Option<()> {
        // Each repository with whether it has a new index.
        let (mut in_git, mut paths) = (BTreeMap::<usize, bool>::new(), BTreeSet::new());
        for path in
            self.watch.watcher.as_ref()?.take()?.into_iter().chain(std::mem::take(&mut self.overlooked))
        {
            let name = split_name(&path).1;
            match path.strip_prefix(b"/").and_then(|path| path.split_once_str("/")) {
                Some((position, file)) if is_index_or_ref(file) => {
                    *in_git.entry(position.to_str().ok()?.parse().ok()?).or_default() |= file == b"index";
                }
                Some(_) => {}
                None if name == b".gitignore" || name == b".git" => return None,
                // It is or holds a repository.
                None if self.owners.range(below(&path)).next().is_some() => return None,
                None => {
                    in_git.extend((name == b".gitattributes").then(|| (self.owner(&path), true)));
                    paths.insert(path);
                }
            }
        }
        let mut touched = Touched::new();
        for (&position, &has_new_index) in in_git.range(..self.repositories.len()) {
            paths.extend(self.reread_git(position, has_new_index, &mut touched)?);
        }
        let mut by_owner = BTreeMap::<_, Vec<_>>::new();
        for path in
            paths.iter().filter(|path| !ancestors(path).any(|folder| paths.contains(folder.as_bstr())))
        {
            by_owner.entry(self.owner(path)).or_default().push(path.as_bstr());
        }
        for (position, mut paths) in by_owner {
            self.recheck_tracked(position, &paths, &mut touched)?;
            paths.retain(|path| !self.repositories[position].has_only_tracked_file(path));
            self.recheck_untracked(position, &paths, &mut touched)?;
        }
        if let Some(all) = &mut self.touched {
            touched
                .into_iter()
                .for_each(|(path, was_as_indexed)| *all.entry(path).or_default() |= was_as_indexed);
        }
        (self.watch.failure.get().is_none() && !self.watch.has_new_link.load(Relaxed)).then_some(())
    }

    /// Returns the paths that have entered or left the index, whose states are yet to be found.
    fn reread_git(
        &mut self,
        position: usize,
        has_new_index: bool,
        touched: &mut Touched,
    ) -> Option<BTreeSet<BString>> {
        let repository = &mut self.repositories[position];
        let (checkout, watch) = (&repository.checkout, &self.watch);
        watch.git(checkout, position);
        let (changes, refs) = std::thread::scope(|scope| {
            let refs = scope.spawn(|| Refs::read(checkout).ok());
            let Tracked { index, blocks, .. } = &repository.tracked;
            let is_due = has_new_index || repository.indexed_tree.is_none();
            is_due
                .then(|| Reindexed::read(checkout, &repository.prefix, index, blocks))
                .transpose()
                .ok()
                .zip(join(refs))
        })?;
        changes.as_ref().inspect(|changes| repository.indexed_tree = changes.tree);
        repository.staged = checkout.staged_since(refs.head, repository.indexed_tree).ok()?;
        repository.refs_moved |= repository.refs != refs;
        (repository.refs, repository.git_changed) = (refs, true);
        let Some(changes) = changes else { return Some(BTreeSet::new()) };
        touched.extend(changes.new.iter().map(|(_, entry)| (entry.path.clone(), true)));
        let strangers = repository.tracked.reindex(changes)?;
        touched.extend(strangers.iter().map(|path| (path.clone(), true)));
        // A file can be added from a folder that is ignored, and so has no watch yet.
        for folder in strangers.iter().flat_map(|path| ancestors(path)).collect::<BTreeSet<_>>() {
            watch.add(&self.path(folder), &[folder, b"/"].concat());
        }
        Some(strangers)
    }

    fn recheck_untracked(&mut self, position: usize, paths: &[&BStr], touched: &mut Touched) -> Option<()> {
        let (now, repository, mut cursor) = (Time::now(), &self.repositories[position], self.cursor().ok()?);
        let (checkout, prefix, index) = (&repository.checkout, &repository.prefix, &repository.tracked.index);
        let explorer = Explorer { scan: self, checkout, prefix, index, is_tracked: repository.is_tracked };
        let is_submodule =
            |folder| repository.tracked.get(folder).is_some_and(|(entry, _)| entry.mode == GITLINK);
        let (mut edits, mut candidates, mut files) = (BTreeMap::new(), Vec::new(), Vec::new());
        for &path in paths.iter().filter(|path| !ancestors(path).any(is_submodule)) {
            let known = repository.untracked.get_key_value(path);
            edits.extend(
                known
                    .into_iter()
                    .chain(repository.untracked.range(below(path)))
                    .map(|(path, _)| (path.clone(), None)),
            );
            match cursor.metadata(path).ok()?.and_then(|metadata| metadata.kind()) {
                Some(Kind::File | Kind::Link)
                    if known.is_some() && repository.tracked.get(path).is_none() =>
                {
                    files.push(path.to_owned());
                }
                Some(kind) => candidates.push((path.to_owned(), kind == Kind::Folder)),
                None => {}
            }
        }
        let new = explorer.explore(candidates, true).ok()?;
        let folders: BTreeSet<_> = new.iter().map(|path| split_name(path).0).collect();
        if new.iter().any(|path| split_name(path).1 == b".git")
            || folders.iter().any(|it| explorer.is_in_other_repository(it))
        {
            return None;
        }
        for path in files.into_iter().chain(new) {
            let found =
                self.metadata(&mut cursor, &path).ok()?.and_then(|metadata| Found::new(&metadata, now));
            edits.insert(path, found.filter(|found| found.kind != Kind::Folder));
        }
        let untracked = &mut self.repositories[position].untracked;
        for (path, found) in edits {
            _ = found.map_or(untracked.remove(&path), |found| untracked.insert(path.clone(), found));
            touched.push((path, false));
        }
        Some(())
    }

    fn recheck_tracked(&mut self, position: usize, paths: &[&BStr], touched: &mut Touched) -> Option<()> {
        let (now, mut cursor) = (Time::now(), self.cursor().ok()?);
        for path in paths {
            let index = &self.repositories[position].tracked.index;
            for at in positions(index, path).chain(positions_below(index, path)) {
                let repository = &self.repositories[position];
                let (entry, old) = repository.tracked.at(at);
                if entry.mode == GITLINK {
                    return None;
                }
                let new = self.state(&mut cursor, entry, repository.is_tracked, now).ok()?;
                if new != *old || new.found().is_some_and(|found| found.stamp.is_none()) {
                    touched.push((entry.path.clone(), old.is_as_indexed(entry)));
                    self.repositories[position].tracked.set(at, new);
                }
            }
        }
        Some(())
    }
}

fn is_index_or_ref(file: &[u8]) -> bool {
    let named = [&b"index"[..], b"HEAD", b"packed-refs", b"common/packed-refs", b"reftable"];
    named.contains(&file) || (file.starts_with(b"refs/") && !file.ends_with(b".lock"))
}
