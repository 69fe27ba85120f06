//! Giving each synced repository a `.git` that agrees with the laptop's.
//!
//! Its files are entries of the synced tree like any other, so what a command does to them is found
//! and undone in the same way, and the runner needs no `git` to receive them.

mod foresight;
mod history;
mod index;
mod objects;
mod packs;

use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::hash::Hash;
use std::path::{Path, PathBuf};

use bstr::{BStr, BString, ByteSlice};
use crabbox_core::{Result, id};
use crabbox_runner::git::zlib_stored;
use crabbox_runner::tree::{Entry, Kind, Tree};
use crabbox_runner::wire::Change;
use gix_hash::ObjectId;
use xxhash_rust::xxh3::Xxh3;

pub(crate) use self::foresight::Foresight;
use self::history::{Commit, History, Tips};
use self::objects::Sorter;
pub(crate) use self::packs::LongNotes;
use self::packs::{Held, Packs};
use crate::git::{Loose, USER_ATTRIBUTES, parse_id, parse_ids};
use crate::scan::{Repository, Scan};
use crate::transfer::{Options, Transfer};

const REPLACEMENTS: &str = "refs/replace/";

/// The prefix of the repository whose `.git` holds this path, if one does.
pub(crate) fn owner(path: &[u8]) -> Option<&[u8]> {
    if path.starts_with(b".git/") { Some(b"") } else { path.find("/.git/").map(|slash| &path[..=slash]) }
}

/// The positions of the repositories whose `.git` on the runner may be out of date.
pub(crate) fn outdated(scan: &Scan, tree: &Tree) -> Vec<usize> {
    let Some(touched) = &scan.touched else { return (0..scan.repositories.len()).collect() };
    let mut is_outdated: Vec<_> = scan.repositories.iter().map(|repository| repository.git_changed).collect();
    for (path, &was_as_indexed) in touched {
        let at = scan.owner(path);
        is_outdated[at] = is_outdated[at]
            || owner(path).is_some()
            || index::depends_on(&scan.repositories[at], tree, path.as_bstr(), was_as_indexed);
    }
    (0..is_outdated.len()).filter(|&at| is_outdated[at]).collect()
}

/// `rewritten` are the checkout's paths that this transfer has just sent, in order.
///
/// Returns each repository that got a new index, with the entries that were newly found regular.
pub(crate) fn mirror(
    transfer: &mut Transfer,
    scan: &Scan,
    repositories: &[usize],
    options: &Options,
    rewritten: &[&BStr],
    mut foresight: Option<Foresight>,
) -> Result<Vec<(usize, Vec<usize>)>> {
    let mut rebuilt = Vec::new();
    for &position in repositories {
        let repository = &scan.repositories[position];
        let mirror = Mirror { scan, repository, git_folder: repository.full_path(b".git/") };
        rebuilt.extend(
            mirror
                .update(transfer, options, rewritten, foresight.take_if(|_| position == 0))?
                .map(|regular| (position, regular)),
        );
    }
    if !rebuilt.is_empty() {
        packs::forget_unused(transfer, scan);
    }
    Ok(rebuilt)
}

struct Mirror<'a> {
    scan: &'a Scan,
    repository: &'a Repository,
    git_folder: BString,
}

impl Mirror<'_> {
    fn path(&self, name: impl AsRef<[u8]>) -> BString {
        [&self.git_folder, name.as_ref()].concat().into()
    }

    /// `None` if nothing had to be done.
    fn update(
        &self,
        transfer: &mut Transfer,
        options: &Options,
        rewritten: &[&BStr],
        foresight: Option<Foresight>,
    ) -> Result<Option<Vec<usize>>> {
        let Repository { checkout, refs, prefix, tracked, .. } = self.repository;
        let tips = Tips::choose(self.repository, options.base_ref.as_deref(), &mut transfer.sent.warnings)?;
        let mut files = self.settings_files();
        let mut index = index::describe(self.scan, self.repository, transfer.tree(), rewritten);

        // The index's digest stands for everything that the repository is made from.
        let mut inputs = Xxh3::new();
        let tags: Vec<_> = refs.all.iter().filter(|(name, _)| name.starts_with(b"refs/tags/")).collect();
        (index.fingerprint, &files, &tips, &tags, &refs.origin_head, self.scan.rules.fingerprint())
            .hash(&mut inputs);
        let replacements = self.path(REPLACEMENTS);
        let has_stand_ins = transfer.tree().starting_with(&replacements).next().is_some();
        if has_stand_ins {
            let rules =
                transfer.tree().starting_with(prefix).filter(|(path, _)| path.ends_with(b".gitignore"));
            rules.for_each(|(_, entry)| entry.digest.hash(&mut inputs));
        }
        let mut digest = [0; 20];
        digest[..16].copy_from_slice(&inputs.digest128().to_le_bytes());
        let index_path = self.path("index");
        let mut held = transfer.tree().starting_with(&self.git_folder);
        if !index.stale_metadata
            && transfer.tree().get(&index_path).is_some_and(|entry| entry.digest == digest)
            && held.all(|(_, entry)| entry.kind != Kind::Unknown)
        {
            return Ok(None);
        }
        drop(held);

        let (history, mut packs, mut loose) = match foresight.filter(|it| it.tips == tips) {
            Some(Foresight { history, warnings, packs, loose, .. }) => {
                transfer.sent.warnings.extend(warnings);
                (history, packs, loose)
            }
            None => {
                let history = History::find(checkout, &tips, &mut transfer.sent.warnings)?;
                (history, Packs::held(transfer, self.scan, self.repository), Loose::of(checkout))
            }
        };
        let commits: HashSet<_> = history.commits.iter().map(|commit| commit.id).collect();
        let mut sent_refs: BTreeMap<_, _> = tips.refs().filter(|(_, id)| commits.contains(id)).collect();
        let tags = if tags.is_empty() { Vec::new() } else { self.tags_among(&commits)? };
        sent_refs.extend(tags);

        if packs.objects.is_empty() {
            index.examined = (0..tracked.index.len()).collect();
        }
        let examined: Vec<_> = index.examined.iter().map(|&at| tracked.at(at)).collect();
        let mut find = |earlier: Option<&_>| {
            Sorter::new(self.scan, self.repository, &packs.objects, &mut loose).wanted(
                &history,
                &examined,
                has_stand_ins,
                earlier,
            )
        };
        // The laptop's Git may have pruned the earlier commit by now.
        let mut wanted = find(self.swap_head(transfer, &history).as_ref()).or_else(|_| find(None))?;
        wanted.objects.extend(
            sent_refs.values().filter(|id| !commits.contains(*id)).map(|id| (*id, Default::default())),
        );
        // With a digest that no repository has, what could not be done is tried again.
        digest[19] = (!wanted.warnings.is_empty()).into();
        transfer.sent.warnings.append(&mut wanted.warnings);
        let earlier = transfer.tree().starting_with(&replacements).filter(|_| !packs.objects.is_empty());
        wanted.withheld.extend(earlier.filter_map(|(path, _)| parse_id(&path[replacements.len()..]).ok()));
        packs.add_synced(transfer, &examined, &mut wanted.objects)?;
        packs.add(transfer, self.repository, wanted.objects, &mut loose)?;

        // A blob that must not travel is replaced by the empty one, so that diffs still work.
        let empty = checkout.hash.empty_blob();
        for id in wanted.withheld.iter().filter(|id| **id != empty && !packs.objects.contains(id)) {
            files.insert(format!("{REPLACEMENTS}{id}").into(), format!("{empty}\n").into());
        }
        let hex = empty.to_string();
        files.insert(format!("objects/{}/{}", &hex[..2], &hex[2..]).into(), zlib_stored(b"blob 0\0"));
        if let Some(target) = refs.origin_head.as_ref().filter(|target| sent_refs.contains_key(*target)) {
            files.insert("refs/remotes/origin/HEAD".into(), symbolic(target));
        }
        files.extend(sent_refs.into_iter().map(|(name, id)| (name, format!("{id}\n").into())));
        let shallow = self.shallow(transfer, &history, &commits, &packs.objects);
        files.extend((!shallow.is_empty()).then(|| ("shallow".into(), shallow.into())));

        let refs_folder = self.path("refs");
        let mut keep: HashSet<_> =
            packs.paths.into_iter().chain([index_path.clone(), refs_folder.clone()]).collect();
        for (name, content) in files {
            let path = self.path(name);
            transfer.generate(path.as_bstr(), 0o644, &content)?;
            keep.insert(path);
        }
        if transfer.tree().get(&refs_folder).is_none_or(|entry| entry.kind != Kind::Folder) {
            let (path, kind) = (refs_folder.as_bstr(), Kind::Folder);
            transfer.record(
                &Change::Write { path, kind, permissions: 0, size: 0 },
                path,
                Some(Entry::of_kind(kind)),
            )?;
        }
        let held = transfer.tree().starting_with(&self.git_folder).map(|(path, _)| path.to_owned());
        for path in held.filter(|path| !keep.contains(path)).collect::<Vec<_>>() {
            transfer.remove(path.as_bstr())?;
        }
        // A command may have made the first commit, under a name that sync never placed.
        if let Some(unborn) = refs.branch.as_ref().filter(|_| refs.head.is_none()) {
            transfer.remove(self.path(unborn).as_bstr())?;
        }
        index::trust_filtered_files(checkout, prefix, &mut index.recipe)?;
        let change = Change::Index { digest, recipe: Cow::Owned(index.recipe) };
        transfer.record(
            &change,
            index_path.as_bstr(),
            Some(Entry { digest, ..Entry::of_kind(Kind::Index) }),
        )?;
        Ok(Some(index.regular))
    }

    fn note(&self, transfer: &Transfer, name: &str) -> PathBuf {
        transfer.cache.join(format!("{name}-{}", id::fingerprint(&[&self.git_folder])))
    }

    /// Notes `HEAD`, and returns the one noted before. A new commit is told by its difference from that.
    fn swap_head(&self, transfer: &Transfer, history: &History) -> Option<Commit> {
        let note = self.note(transfer, "head");
        let noted = parse_ids(&std::fs::read(&note).unwrap_or_default());
        let head = history.commits.iter().find(|commit| Some(commit.id) == self.repository.refs.head)?;
        replace(&note, &format!("{} {}", head.id, head.tree));
        let [id, tree] = noted.ok()?[..] else { return None };
        Some(Commit { id, tree, parents: Vec::new(), complete: true })
    }

    /// Where history ends. Earlier packs stay, so their ends are noted here and stay too.
    fn shallow(
        &self,
        transfer: &Transfer,
        history: &History,
        sent: &HashSet<ObjectId>,
        held: &Held,
    ) -> String {
        let note = self.note(transfer, "shallow");
        let noted = std::fs::read(&note).unwrap_or_default();
        let mut ends: BTreeSet<_> = parse_ids(&noted).into_iter().flatten().collect();
        ends.retain(|id| held.contains(id) && !sent.contains(id));
        let lines: String = ends.union(&history.shallow).map(|id| format!("{id}\n")).collect();
        if lines.as_bytes() != noted {
            replace(&note, &lines);
        }
        lines
    }

    /// The files that need no look at history, by their names in `.git`.
    fn settings_files(&self) -> BTreeMap<BString, Vec<u8>> {
        let Repository { checkout, refs, .. } = self.repository;
        let head = match (&refs.branch, refs.head) {
            (Some(branch), _) => symbolic(branch),
            (None, head) => format!("{}\n", head.unwrap_or(checkout.hash.null())).into(),
        };
        let config = checkout.config.for_runner(checkout.hash == gix_hash::Kind::Sha256, refs.short_branch());
        let own = |name| std::fs::read(checkout.common_folder.join(name)).unwrap_or_default();
        let exclude = [own("info/exclude"), b"\n/.crabbox/scripts/\n".into()].concat();
        let files = [
            ("HEAD", head),
            ("config", config),
            // Placed so that sync notices when a command packs refs, which would then outlive their files.
            ("packed-refs", b"# pack-refs with: sorted \n".into()),
            ("info/exclude", exclude),
            ("info/attributes", own("info/attributes")),
            (
                USER_ATTRIBUTES,
                std::fs::read(checkout.user_file("core.attributesfile", "attributes")).unwrap_or_default(),
            ),
        ];
        files
            .into_iter()
            .filter(|(_, content)| !content.is_empty())
            .map(|(name, content)| (name.into(), content))
            .collect()
    }

    fn tags_among(&self, commits: &HashSet<ObjectId>) -> Result<Vec<(BString, ObjectId)>> {
        let format = "--format=%(objectname) %(object) %(refname)";
        let listing = self.repository.checkout.git(["for-each-ref", format, "refs/tags"]).output()?;
        let tags = listing.lines().filter_map(|line| {
            let &[id, tagged, name] = &line.split_str(" ").collect::<Vec<_>>()[..] else { return None };
            let id = parse_id(id).ok()?;
            commits.contains(&parse_id(tagged).unwrap_or(id)).then(|| (name.into(), id))
        });
        Ok(tags.collect())
    }
}

/// A note that is lost only costs time. Writing over a file would have ext4 wait for the disk.
fn replace(note: &Path, text: &str) {
    _ = std::fs::remove_file(note);
    _ = std::fs::write(note, text);
}

fn symbolic(target: &[u8]) -> Vec<u8> {
    [b"ref: ", target, b"\n"].concat()
}
