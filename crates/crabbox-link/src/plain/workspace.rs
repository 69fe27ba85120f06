//! A workspace that is kept through the runner's shell.
//!
//! The runner holds the same ledger as the helper would, so the two modes can take turns. Beside it,
//! `plain/seen` has a `stat` line for each synced path, and `plain/token` the tree id that those vouch for.

use std::collections::{BTreeMap, BTreeSet};

use bstr::{BStr, BString, ByteSlice};
use crabbox_core::{Context, ErrorKind, Result, shell};
use crabbox_runner::frame;
use crabbox_runner::git::{IndexRecipe, LEFTOVERS, git_folders};
use crabbox_runner::ledger::{self, Condition, Ledger};
use crabbox_runner::tree::{Digester, Entry, Kind, Tree, TreeId, ancestors, split_name};
use crabbox_runner::wire::{Change, Check, Open, Opened, Reply, take_change};
use tar::EntryType;

use super::archive::Archive;
use super::control::{Control, failed};
use super::plan::{Plan, dotted, plan};
use crate::launch::Place;
use crate::session::out_of_turn;

/// A ledger with more bytes an entry than this is mostly history, and is written anew.
const LEDGER_BYTES_AN_ENTRY: usize = 400;

pub(super) struct Workspace<'a> {
    place: &'a Place,
    open: &'a Open,
    pub tree: Tree,
    /// Paths whose `stat` lines no longer hold, folders included.
    outdated: BTreeSet<BString>,
    rewrites_ledger: bool,
    archive: Option<Archive>,
    incoming: Option<Incoming>,
    edits: BTreeMap<BString, Option<Entry>>,
    indexes: Vec<IndexRecipe>,
}

struct Incoming {
    path: BString,
    entry: Entry,
    missing: u64,
    digester: Digester,
    link_target: Vec<u8>,
}

fn token(tree: TreeId) -> String {
    format!("{:032x}", tree.0)
}

fn staged(path: &[u8]) -> Vec<u8> {
    [b"files/", path].concat()
}

/// A name with a newline cannot be listed, so it is never vouched for.
fn lines<'a>(paths: impl Iterator<Item = &'a BString>) -> Vec<u8> {
    bstr::concat(paths.filter(|path| !path.contains(&b'\n')).flat_map(|path| [dotted(path), b"\n".into()]))
}

/// The frames with which the helper would answer for this path.
pub(super) fn fetch(control: &mut Control, path: &[u8]) -> Result<Vec<u8>> {
    let (folder, name) = split_name(path);
    let answer = control.ask(&shell::call("show", [&dotted(folder)[..], name]))?;
    let Some((mode, content)) = answer.split_once_str("\n") else {
        return Ok(frame::encode(&Reply::File(Entry::default())));
    };
    let permissions = mode.to_str().ok().and_then(|mode| u16::from_str_radix(mode, 8).ok());
    let kind = Entry::of_kind(permissions.map_or(Kind::Link, |_| Kind::File));
    let entry = Entry { permissions: permissions.unwrap_or(0) & 0o777, size: content.len() as u64, ..kind };
    Ok([&frame::encode(&Reply::File(entry)), content, &frame::encode(&true)].concat())
}

impl<'a> Workspace<'a> {
    pub fn open(control: &mut Control, place: &'a Place, open: &'a Open) -> Result<(Self, Opened)> {
        let survey = if open.check == Check::Stamps { "survey" } else { "skip" };
        let answer = control.ask(&shell::call("open_workspace", [survey, &open.run_id]))?;
        let &[state, previous_run, workdir, changed] = &answer.splitn_str(4, "\0").collect::<Vec<_>>()[..]
        else {
            return Err(out_of_turn());
        };
        let state = state.to_str_lossy();
        let (held, size) = state.split_once(' ').ok_or_else(out_of_turn)?;
        let size: usize = size.trim().parse().map_err(|_| out_of_turn())?;

        let ours = Ledger::load(place.ledger_file()).ok().filter(|ours| token(ours.tree().id()) == held);
        let is_remembered = ours.is_some();
        let ledger = match ours {
            _ if size == 0 || open.check == Check::Discard => {
                Ledger::new(place.ledger_file(), Tree::default())
            }
            Some(ours) => ours,
            None => Ledger::parse(place.ledger_file(), &control.ask(br#"cat "$state/ledger""#)?)
                .map_err(|cause| failed(&cause.to_string()))?,
        };
        let (interrupted, mut tree) = (ledger.condition().interrupted, ledger.into_tree());
        let before = tree.id();

        let mut outdated: BTreeSet<BString> = BTreeSet::new();
        for path in changed.split_str("\n").filter_map(|path| path.strip_prefix(b"./")) {
            outdated.insert(path.into());
            outdated.extend(tree.starting_with(&[path, b"/"].concat()).map(|(path, _)| path.to_owned()));
        }
        let doubts_all = open.check == Check::Content || token(before) != held;
        let doubted = tree.iter().filter(|(path, _)| doubts_all || path.contains(&b'\n'));
        outdated.extend(doubted.map(|(path, _)| path.to_owned()));
        if open.check != Check::Nothing {
            let tidy = |folder| {
                shell::call("tidy_git", [dotted(folder)].into_iter().chain(LEFTOVERS.map(Vec::from)))
            };
            control.ask(&git_folders(&tree).flat_map(tidy).collect::<Vec<_>>())?;
        }
        let is_known = |path: &&BString| tree.get(path).is_some_and(|entry| entry.kind != Kind::Unknown);
        let damaged: Vec<_> = outdated.iter().filter(is_known).cloned().collect();
        damaged.iter().for_each(|path| _ = tree.set(path.as_bstr(), Some(Entry::default())));

        let rewrites_ledger = !is_remembered || size == 0 || size > LEDGER_BYTES_AN_ENTRY * tree.iter().len();
        let (archive, incoming, edits, indexes) = Default::default();
        let workspace =
            Self { place, open, tree, outdated, rewrites_ledger, archive, incoming, edits, indexes };
        let (workdir, previous_run, is_as_assumed, boot) =
            (workdir.into(), previous_run.to_str_lossy().into(), false, 0);
        Ok((
            workspace,
            Opened { workdir, previous_run, tree: before, damaged, interrupted, is_as_assumed, boot },
        ))
    }

    /// Lists every folder at once, as a round trip here costs more than the walk.
    pub fn strays(&self, control: &mut Control) -> Result<Reply> {
        let listing = control.ask(b"list_fresh")?;
        let mut paths = listing.split_str("\0").map(|path| path.strip_prefix(b"./"));
        let all: Vec<_> = paths.by_ref().map_while(|path| path).collect();
        let fresh: BTreeSet<_> = paths.flatten().collect();
        // What is in a folder that was moved keeps its own times.
        let is_moved = |folder: &[u8]| fresh.contains(folder) && !self.tree.has_below(folder);
        let is_new = |path: &&[u8]| {
            self.tree.get(path).is_none() && (fresh.contains(path) || ancestors(path).any(is_moved))
        };
        let files = all.into_iter().filter(is_new).map(BString::from).collect();
        Ok(Reply::Strays { files, folders: Vec::new() })
    }

    fn take_archive(&mut self) -> Result<Archive> {
        let Open { name, run_id, .. } = self.open;
        // A folder for each run, because a killed run's tar may still be writing.
        let stage = bstr::concat([b".crabbox/", name.as_slice(), b"/stage/", run_id.as_bytes()]);
        self.archive.take().map_or_else(|| Archive::open(self.place, &stage), Ok)
    }

    pub fn accept(&mut self, mut changes: &[u8]) -> Result<()> {
        let mut archive = self.take_archive()?;
        while !changes.is_empty() {
            match take_change(&mut changes).context(ErrorKind::Sync, || "read a change")? {
                Change::Remove(path) => _ = self.edits.insert(path.into(), None),
                Change::Abandon(path) => _ = self.edits.insert(path.into(), Some(Entry::default())),
                Change::Write { path, kind, permissions, size } => {
                    let mode = if kind == Kind::File { permissions.into() } else { 0o644 };
                    match kind {
                        Kind::Link => {}
                        Kind::Folder => archive.begin(EntryType::Directory, &staged(path), b"", 0o755, 0)?,
                        _ => archive.begin(EntryType::Regular, &staged(path), b"", mode, size)?,
                    }
                    let (path, entry) = (path.into(), Entry { kind, permissions, size, ..Entry::default() });
                    let (digester, link_target) = (Digester::new(size), Vec::new());
                    self.incoming = Some(Incoming { path, entry, missing: size, digester, link_target });
                    self.receive(&mut archive, b"".into())?;
                }
                Change::Data(bytes) => self.receive(&mut archive, bytes)?,
                Change::Index { digest, recipe } => {
                    let entry = Entry { digest, ..Entry::of_kind(Kind::Index) };
                    self.edits.insert(recipe.git_path("index"), Some(entry));
                    self.indexes.push(recipe.into_owned());
                }
                Change::Pack { .. } | Change::Copy { .. } | Change::Again(_) => return Err(out_of_turn()),
            }
        }
        self.archive = Some(archive);
        Ok(())
    }

    fn receive(&mut self, archive: &mut Archive, bytes: &BStr) -> Result<()> {
        let incoming = self.incoming.as_mut().ok_or_else(out_of_turn)?;
        incoming.missing -= bytes.len() as u64;
        incoming.digester.update(bytes);
        match incoming.entry.kind {
            Kind::Link => incoming.link_target.extend(bytes.as_bytes()),
            _ => archive.write(bytes)?,
        }
        if let Some(Incoming { path, mut entry, digester, link_target, .. }) =
            self.incoming.take_if(|incoming| incoming.missing == 0)
        {
            if entry.kind == Kind::Link {
                archive.begin(EntryType::Symlink, &staged(&path), &link_target, 0o777, 0)?;
            }
            if matches!(entry.kind, Kind::File | Kind::Link) {
                entry.digest = digester.finish();
            }
            self.edits.insert(path, Some(entry));
        }
        Ok(())
    }

    pub fn commit(&mut self, control: &mut Control, target: TreeId) -> Result<()> {
        let (mut archive, edits) = (self.take_archive()?, std::mem::take(&mut self.edits));
        if self.tree.id_after(&edits) != target {
            return Err(failed("the changes do not add up to the checkout"));
        }
        let tree = &mut self.tree;
        edits.keys().for_each(|path| _ = tree.set(path.as_bstr(), Some(Entry::default())));
        self.outdated.extend(edits.keys().cloned());
        let under_way = Condition { interrupted: true, boot: 0 };
        let batch = |condition, tree: &Tree| {
            ledger::encode_batch(condition, self.outdated.iter().map(|path| (path.as_bstr(), tree.get(path))))
        };
        let before = if self.rewrites_ledger {
            ledger::encode(under_way, tree.iter())
        } else {
            batch(under_way, tree)
        };
        archive.add_file(b"before", &before)?;
        edits.iter().for_each(|(path, entry)| _ = tree.set(path.as_bstr(), *entry));
        archive.add_file(b"after", &batch(Condition::default(), tree))?;

        for recipe in self.indexes.drain(..) {
            let mut index = Vec::new();
            (recipe
                .render(tree, Default::default(), std::iter::empty(), |_| Ok(None))
                .and_then(|it| it.write(&mut index)))
            .context(ErrorKind::Sync, || "write Git's index")?;
            archive.add_file(&staged(&recipe.git_path("index")), &index)?;
        }
        let Plan { script, placed, files } = plan(&edits, tree);
        archive.add_file(b"placed", &lines(placed.iter()))?;
        archive.add_file(b"dropped", &lines(self.outdated.iter().filter(|path| !tree.has_below(path))))?;
        archive.add_file(b"plan", &script)?;
        archive.finish()?;

        let manner = match self.open.check {
            Check::Discard => "discard",
            _ if self.rewrites_ledger => "whole",
            _ => "",
        };
        let arguments = [&self.open.run_id, &files.to_string(), &token(target), manner];
        control.ask(&shell::call("commit", arguments)).map(drop)
    }
}
