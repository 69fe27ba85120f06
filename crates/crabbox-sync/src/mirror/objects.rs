//! Which Git objects travel. The content of an excluded path never does.

use std::collections::{BTreeSet, HashMap, HashSet};

use bstr::{BString, ByteSlice};
use crabbox_core::Result;
use gix_hash::ObjectId;

use super::history::{Commit, History};
use super::packs::{Held, Named};
use crate::git::{
    Checkout, Difference, GITLINK, Indexed, Loose, Object, TREE, parse_differences, parse_id, parse_listing,
};
use crate::scan::{Repository, Scan, State};

/// Past this, only the withheld blobs that a diff can meet get a stand-in. Each is a file.
const MOST_STAND_INS: usize = 1000;

#[derive(Default)]
pub(super) struct Wanted {
    pub objects: Named,
    /// Blobs that stay behind, and need a stand-in.
    pub withheld: BTreeSet<ObjectId>,
    pub warnings: Vec<String>,
}

/// Sorts the objects that the commits and the index name, less those that the runner has.
pub(super) struct Sorter<'a> {
    scan: &'a Scan,
    repository: &'a Repository,
    held: &'a Held,
    loose: &'a mut Loose,
    wanted: Named,
    /// Blobs at paths that the index lacks. They travel unless Git ignores the path by now.
    former: BTreeSet<(BString, ObjectId)>,
    secret: HashSet<ObjectId>,
    /// Blobs that a sparse checkout hides and no diff needs.
    unneeded: Vec<ObjectId>,
    in_diffs: HashSet<ObjectId>,
}

impl<'a> Sorter<'a> {
    pub fn new(scan: &'a Scan, repository: &'a Repository, held: &'a Held, loose: &'a mut Loose) -> Self {
        let (wanted, former, secret, unneeded, in_diffs) = Default::default();
        Self { scan, repository, held, loose, wanted, former, secret, unneeded, in_diffs }
    }

    fn sort(&mut self, path: &[u8], object: Object, in_diff: bool) {
        if !self.held.contains(&object.id) {
            self.sort_new(path, object, in_diff);
        }
    }

    fn sort_new(&mut self, path: &[u8], Object { mode, id }: Object, in_diff: bool) {
        if mode == GITLINK {
            return;
        }
        if in_diff {
            self.in_diffs.insert(id);
        }
        let full_path = self.repository.full_path(path);
        match (mode != TREE).then(|| self.repository.tracked.state(&full_path)).flatten() {
            _ if mode == TREE => _ = self.wanted.insert(id, (path.into(), false)),
            Some(State::Excluded) => _ = self.secret.insert(id),
            Some(State::Hidden) if !in_diff => self.unneeded.push(id),
            Some(_) => _ = self.wanted.entry(id).or_insert_with(|| (path.into(), true)),
            None if self.scan.rules.selects(&full_path, true) => _ = self.former.insert((path.into(), id)),
            None => _ = self.secret.insert(id),
        }
    }

    /// Sorts what a tree has beside the held ones, if that can be read with no `git`, as after a commit.
    fn sort_loose(&mut self, tree: ObjectId) -> Option<()> {
        for (path, object) in self.loose.below(tree, |id| !self.held.contains(id))? {
            self.sort_new(&path, object, true);
        }
        Some(())
    }

    /// One commit is held or listed whole. The others are told by their difference from a neighbour.
    fn sort_history(
        &mut self,
        history: &History,
        may_lack_blobs: bool,
        earlier_head: Option<&Commit>,
    ) -> Result<()> {
        let (Repository { checkout, refs, .. }, held) = (self.repository, self.held);
        self.wanted.extend(history.commits.iter().map(|commit| (commit.id, Default::default())));
        let complete: HashMap<_, _> =
            history.commits.iter().filter(|c| c.complete).map(|c| (c.id, c)).collect();
        let anchor = history.commits.iter().chain(earlier_head).find(|commit| held.contains(&commit.tree));
        let Some(anchor) = anchor.or_else(|| complete.get(&refs.head?).copied()) else { return Ok(()) };
        let is_anchored = held.contains(&anchor.tree);
        if !is_anchored {
            let listing = checkout.git(["ls-tree", "-r", "-t", "-z", &anchor.tree.to_string()]).output()?;
            parse_listing(&listing)
                .try_for_each(|it| it.map(|(path, object)| self.sort(path, object, false)))?;
        }
        let mut pairs = String::new();
        for commit in complete.values().filter(|commit| may_lack_blobs || !held.contains(&commit.tree)) {
            self.wanted.insert(commit.tree, Default::default());
            let parent = (commit.parents.first())
                .filter(|id| complete.contains_key(*id) && !history.shallow.contains(&commit.id));
            if commit.id != anchor.id
                && (may_lack_blobs || !is_anchored || self.sort_loose(commit.tree).is_none())
            {
                pairs += &format!("{} {}\n", commit.id, parent.unwrap_or(&anchor.id));
            }
        }
        if pairs.is_empty() {
            return Ok(());
        }
        let differences = checkout.diff_tree(&["--stdin", "--no-commit-id", "-t"]).input(pairs).output()?;
        parse_differences(&differences).try_for_each(|it| it.map(|difference| self.sort_sides(&difference)))
    }

    fn sort_sides(&mut self, Difference { path, old, new }: &Difference) {
        old.iter().chain(new).for_each(|side| self.sort(path, *side, true));
    }

    /// `examined` has every index entry whose blob the runner may lack.
    pub fn wanted(
        mut self,
        history: &History,
        examined: &[(&Indexed, &State)],
        has_stand_ins: bool,
        earlier_head: Option<&Commit>,
    ) -> Result<Wanted> {
        let Repository { checkout, prefix, staged, .. } = self.repository;
        // In a sparse checkout, a held tree lacks the hidden blobs that no diff needed at the time.
        // The reason for a stand-in may have passed, too.
        let may_lack_blobs =
            has_stand_ins || examined.iter().any(|(_, state)| matches!(state, State::Hidden));
        self.sort_history(history, may_lack_blobs, earlier_head)?;
        staged.iter().for_each(|difference| self.sort_sides(difference));
        for (Indexed { path, mode, id, .. }, _) in examined {
            self.sort(&path[prefix.len()..], Object { mode: *mode, id: *id }, false);
        }

        let Self { mut wanted, former, mut secret, unneeded, in_diffs, .. } = self;
        // As when a secret was committed, then removed and ignored.
        let ignored = checkout.ignored(former.iter().map(|(path, _)| path.as_slice()))?;
        // The same bytes at an excluded path and at one that is gone stay behind. Not so at one that syncs.
        secret.extend(former.iter().filter(|(path, _)| ignored.contains(path)).map(|(_, id)| *id));
        secret.retain(|id| !wanted.contains_key(id));
        for (path, id) in former.into_iter().filter(|(_, id)| !secret.contains(id)) {
            wanted.entry(id).or_insert((path, true));
        }
        let mut warnings = Vec::new();
        let missing = fill_partial_clone(checkout, &wanted)?;
        if !missing.is_empty() {
            warnings.push(format!("this partial clone cannot fetch {} earlier versions of files; the runner's Git sees them as empty", missing.len()));
            wanted.retain(|id, _| !missing.contains(id));
        }
        let mut withheld: BTreeSet<_> = secret.into_iter().chain(unneeded).chain(missing).collect();
        if withheld.len() > MOST_STAND_INS {
            // One stays in any case, to tell later syncs that blobs are lacking.
            let token = withheld.iter().copied().find(|id| !id.is_empty_blob());
            withheld.retain(|id| in_diffs.contains(id) || Some(*id) == token);
        }
        Ok(Wanted { objects: wanted, withheld, warnings })
    }
}

/// Fetches what a partial clone lacks in one go, as `git diff` would. Returns what is still missing.
fn fill_partial_clone(checkout: &Checkout, wanted: &Named) -> Result<HashSet<ObjectId>> {
    let Some(remote) = checkout.config.promisor() else { return Ok(HashSet::new()) };
    let lines =
        |ids: &mut dyn Iterator<Item = &ObjectId>| ids.map(|id| format!("{id}\n")).collect::<String>();
    let mut check = checkout
        .git(["cat-file", "--batch-check=%(objectname)", "--buffer"])
        .input(lines(&mut wanted.keys()));
    check.command.env("GIT_NO_LAZY_FETCH", "1");
    let missing = check.output()?;
    let missing = missing.lines().filter_map(|line| line.strip_suffix(b" missing")).map(parse_id);
    let missing = missing.collect::<Result<HashSet<_>>>()?;
    let fetch = "-c fetch.negotiationAlgorithm=noop fetch --quiet --no-tags --no-write-fetch-head \
        --recurse-submodules=no --filter=blob:none --stdin --";
    let fetch = checkout.git(fetch.split_whitespace().chain([remote.to_str().unwrap_or("origin")]));
    let filled = missing.is_empty() || fetch.input(lines(&mut missing.iter())).output().is_ok();
    Ok(if filled { HashSet::new() } else { missing })
}
