//! The commits that a runner needs so that `git merge-base` and `git diff <base>...` agree with the laptop.

use std::collections::{BTreeMap, BTreeSet, HashSet};

use bstr::{BString, ByteSlice};
use crabbox_core::Result;
use gix_hash::ObjectId;

use crate::git::{Checkout, Loose, parse_ids};
use crate::scan::Repository;

/// A base further away than this is left out.
const MOST_COMMITS: usize = 100_000;
/// In a longer history, only the tips and merge bases get their files.
const MOST_COMPLETE_COMMITS: usize = 1000;
/// How many commits the refs that are merely useful may add.
const MOST_OPTIONAL_COMMITS: usize = 300;
const MOST_ROUNDS: usize = 8;

/// Where history starts and ends.
#[derive(Debug, Default, Hash, PartialEq)]
pub(super) struct Tips {
    head: Option<ObjectId>,
    bases: BTreeSet<ObjectId>,
    /// The refs worth having, by full name. Those that are not `HEAD` or a base are optional.
    refs: BTreeMap<BString, ObjectId>,
    /// Where a shallow clone ends. Deepening it changes the history and moves no ref.
    cut: BTreeSet<ObjectId>,
}

impl Tips {
    pub fn choose(
        repository: &Repository,
        base_ref: Option<&str>,
        warnings: &mut Vec<String>,
    ) -> Result<Self> {
        let Repository { checkout, refs, .. } = repository;
        let cut = parse_ids(&std::fs::read(checkout.common_folder.join("shallow")).unwrap_or_default())?;
        let mut tips = Self { head: refs.head, cut: cut.into_iter().collect(), ..Self::default() };
        let mut want = |names: &[&[u8]]| {
            let found = names.iter().filter_map(|name| refs.all.get_key_value(name.as_bstr()));
            found.map(|(name, id)| *tips.refs.entry(name.clone()).or_insert(*id)).collect::<Vec<_>>()
        };
        want(refs.branch.as_ref().map(|name| name.as_slice()).as_slice());
        // A submodule is usually pinned far from its branches, and nobody compares it with them.
        if !repository.prefix.is_empty() {
            return Ok(tips);
        }
        let mut branches = |short: &[u8]| {
            let local = [b"refs/heads/", short.strip_prefix(b"origin/").unwrap_or(short)].concat();
            let [origin, remote] =
                ["refs/remotes/origin/", "refs/remotes/"].map(|at| [at.as_bytes(), short].concat());
            want(&[&origin, &remote, &local, short])
        };
        let default = refs.origin_head.as_ref().and_then(|name| name.strip_prefix(b"refs/remotes/origin/"));
        let usual = default.map_or_else(Vec::new, &mut branches);
        let bases = match (base_ref, default) {
            // A tag's ref may name a tag object, where history needs the commit.
            (Some(base), _) if base.starts_with("refs/tags/") => Vec::from_iter(checkout.commit(base)?),
            (Some(base), _) => match branches(base.as_bytes()) {
                found if found.is_empty() => Vec::from_iter(checkout.commit(base)?),
                found => found,
            },
            (None, Some(_)) => usual.into_iter().take(1).collect(),
            (None, None) => [branches(b"main"), branches(b"master")].concat().into_iter().take(1).collect(),
        };
        if let Some(base) = base_ref.filter(|_| bases.is_empty()) {
            warnings.push(format!(
                "sync.baseRef names {base:?}, which this checkout lacks; fetch it to diff against it"
            ));
        }
        if let Some(branch) = refs.short_branch() {
            let setting =
                |name: &str| checkout.config.get(bstr::concat([b"branch.", branch, b".", name.as_bytes()]));
            let upstream =
                setting("merge").and_then(|merge| merge.strip_prefix(b"refs/heads/")).unwrap_or(branch);
            let remote = setting("remote").map_or(&b"origin"[..], |remote| remote.as_bytes());
            match remote {
                b"." => want(&[&[b"refs/heads/", upstream].concat()]),
                _ => want(&[&bstr::concat([b"refs/remotes/", remote, b"/", upstream])]),
            };
        }
        Ok(Self { bases: bases.into_iter().collect(), ..tips })
    }

    pub fn refs(&self) -> impl Iterator<Item = (BString, ObjectId)> {
        self.refs.iter().map(|(name, id)| (name.clone(), *id))
    }
}

#[derive(Clone, Debug)]
pub(super) struct Commit {
    pub id: ObjectId,
    pub tree: ObjectId,
    pub parents: Vec<ObjectId>,
    /// Whether its trees and blobs travel too.
    pub complete: bool,
}

#[derive(Debug, Default)]
pub(super) struct History {
    pub commits: Vec<Commit>,
    /// The commits whose parents stay behind.
    pub shallow: BTreeSet<ObjectId>,
}

impl History {
    pub fn find(checkout: &Checkout, tips: &Tips, warnings: &mut Vec<String>) -> Result<Self> {
        let Some(head) = tips.head else { return Ok(Self::default()) };
        let mut chosen: BTreeSet<_> = tips.bases.iter().copied().chain([head]).collect();
        let mut walker = Walker { checkout, boundary: Vec::new() };
        let mut inner = match walker.connect(&chosen, MOST_COMMITS)? {
            Some(inner) => inner,
            None => {
                warnings.push("the base ref shares no nearby history with HEAD, so the runner's Git lacks it; set sync.baseRef".into());
                chosen = [head].into();
                Vec::new()
            }
        };
        for &optional in tips.refs.values().collect::<BTreeSet<_>>() {
            let all = chosen.iter().copied().chain([optional]).collect();
            if !chosen.contains(&optional)
                && !inner.iter().any(|commit| commit.id == optional)
                && let Some(wider) = walker.connect(&all, inner.len() + MOST_OPTIONAL_COMMITS)?
            {
                (chosen, inner) = (all, wider);
            }
        }

        let edge = walker.describe(edge(&chosen, &inner), &tips.cut)?;
        let sent: HashSet<_> = inner.iter().chain(&edge).map(|commit| commit.id).collect();
        let lacks_parent = |commit: &&Commit| !commit.parents.iter().all(|parent| sent.contains(parent));
        let mut shallow: BTreeSet<_> = edge.iter().filter(lacks_parent).map(|commit| commit.id).collect();
        let mut commits: Vec<_> = inner.into_iter().chain(edge).collect();
        shallow.extend(commits.iter().map(|commit| commit.id).filter(|id| tips.cut.contains(id)));
        if commits.len() > MOST_COMPLETE_COMMITS {
            for tip in chosen.clone() {
                chosen.extend(merge_bases(checkout, "--all", [head, tip])?);
            }
            commits.iter_mut().for_each(|commit| commit.complete = chosen.contains(&commit.id));
        }
        Ok(Self { commits, shallow })
    }
}

struct Walker<'a> {
    checkout: &'a Checkout,
    /// The commits at which walks have stopped.
    boundary: Vec<Commit>,
}

impl Walker<'_> {
    /// The commits between the tips and their common ancestor, or `None` if there are over `most`.
    fn connect(&mut self, tips: &BTreeSet<ObjectId>, most: usize) -> Result<Option<Vec<Commit>>> {
        // Two tips with one commit between them and the rest of history take a single `git`.
        if let [one, other] = Vec::from_iter(tips)[..] {
            let most = most.min(MOST_OPTIONAL_COMMITS);
            let inner = self.list(&format!("--max-count={}", most + 1), format!("{one}...{other}\n"))?;
            let has_root = inner.iter().any(|commit| commit.parents.is_empty());
            if inner.len() <= most && edge(tips, &inner).len() == 1 && !has_root {
                return Ok(Some(inner));
            }
        }
        let (mut inner, mut floors) = (Vec::new(), tips.clone());
        // A side branch can lead from a tip to below the common ancestor. The second round connects those
        // commits with it, or the runner would take them for further merge bases. Later ones make counts exact.
        for round in 0..MOST_ROUNDS {
            if floors.len() <= 1 || (round >= 2 && inner.len() > MOST_OPTIONAL_COMMITS) {
                break;
            }
            let floor = merge_bases(self.checkout, "--octopus", floors)?.pop();
            if floor.is_none() && round == 0 {
                return Ok(None);
            }
            let most = if round < 2 { most } else { most.min(MOST_COMPLETE_COMMITS) };
            let range = lines(tips) + &floor.map(|id| format!("^{id}\n")).unwrap_or_default();
            let wider = self.list(&format!("--max-count={}", most + 1), range)?;
            if wider.len() > most {
                return Ok((round >= 2).then_some(inner));
            }
            inner = wider;
            floors = edge(tips, &inner);
        }
        Ok(Some(inner))
    }

    /// Asks Git only about the commits that are neither known nor loose.
    fn describe(&mut self, mut ids: BTreeSet<ObjectId>, cut: &BTreeSet<ObjectId>) -> Result<Vec<Commit>> {
        let (mut commits, mut loose) = (Vec::new(), Loose::of(self.checkout));
        ids.retain(|&id| {
            let read =
                || loose.commit(id).map(|(tree, parents)| Commit { id, tree, parents, complete: true });
            let known = self.boundary.iter().find(|commit| commit.id == id).cloned().or_else(read);
            known.filter(|_| !cut.contains(&id)).map(|commit| commits.push(commit)).is_none()
        });
        if !ids.is_empty() {
            commits.extend(self.list("--no-walk", lines(&ids))?);
        }
        Ok(commits)
    }

    fn list(&mut self, option: &str, range: String) -> Result<Vec<Commit>> {
        let listing =
            self.checkout.git(["rev-list", "--format=%m %H %T %P", "--boundary", option, "--stdin"]);
        let mut commits = Vec::new();
        for line in listing.input(range).output()?.lines().filter(|line| !line.starts_with(b"commit ")) {
            if let [id, tree, parents @ ..] = &parse_ids(line.get(1..).unwrap_or_default())?[..] {
                let commit = Commit { id: *id, tree: *tree, parents: parents.to_vec(), complete: true };
                if line.starts_with(b"-") { &mut self.boundary } else { &mut commits }.push(commit);
            }
        }
        Ok(commits)
    }
}

fn lines(ids: &BTreeSet<ObjectId>) -> String {
    ids.iter().map(|id| format!("{id}\n")).collect()
}

/// The tips and parents that are not among the inner commits.
fn edge(tips: &BTreeSet<ObjectId>, inner: &[Commit]) -> BTreeSet<ObjectId> {
    let inside: HashSet<_> = inner.iter().map(|commit| commit.id).collect();
    let named = inner.iter().flat_map(|commit| &commit.parents).chain(tips);
    named.filter(|id| !inside.contains(*id)).copied().collect()
}

fn merge_bases(
    checkout: &Checkout,
    mode: &str,
    commits: impl IntoIterator<Item = ObjectId>,
) -> Result<Vec<ObjectId>> {
    let mut git = checkout.git(["merge-base", mode]);
    git.command.args(commits.into_iter().map(|id| id.to_string()));
    parse_ids(&git.answer()?)
}
