//! The laptop's index, told by how it differs from the synced files.

use std::collections::{BTreeSet, HashSet};

use bstr::{BStr, ByteSlice};
use crabbox_core::Result;
use crabbox_runner::git::{IndexEntry, IndexRecipe, git_mode};
use crabbox_runner::tree::Tree;
use xxhash_rust::xxh3::Xxh3;

use crate::git::{Checkout, GITLINK, nul_separated, records};
use crate::scan::{Repository, Scan, State};

pub(super) struct Described {
    pub recipe: IndexRecipe,
    /// Of the index that the recipe makes. Editing a file changes the recipe, but not this.
    pub fingerprint: u128,
    /// An unmodified file was just rewritten, so the runner's index no longer recognises it.
    pub stale_metadata: bool,
    /// The positions of the entries that were looked at. The others are as an earlier sync found them.
    pub examined: Vec<usize>,
    /// Those of them that say only what their synced files do.
    pub regular: Vec<usize>,
}

pub(super) fn describe(scan: &Scan, repository: &Repository, tree: &Tree, rewritten: &[&BStr]) -> Described {
    let Repository { checkout, prefix, tracked, .. } = repository;
    let sha256 = checkout.hash == gix_hash::Kind::Sha256;
    let mut recipe = IndexRecipe { prefix: prefix.clone(), sha256, ..IndexRecipe::default() };
    let sparse = checkout.config.switch("core.sparsecheckout") == Some(true);
    let (mut fingerprint, mut stale_metadata) = (Xxh3::new(), false);
    fingerprint.update(&tracked.fingerprint().to_le_bytes());
    let (examined, mut regular) = (tracked.doubted(), Vec::new());
    // Walking beside the entries is quicker than looking each one up, unless they are few.
    let are_few = examined.len() <= tracked.index.len() / 2;
    let mut synced = (!are_few).then(|| tree.starting_with(prefix).peekable());
    let touched = scan.touched.as_ref().filter(|_| are_few);
    recipe.changed =
        touched.map(|paths| paths.keys().filter(|path| path.starts_with(prefix)).cloned().collect());
    for &at in &examined {
        let (entry, state) = tracked.at(at);
        let file = synced.as_mut().map_or_else(
            || tree.get(&entry.path),
            |synced| {
                while synced.next_if(|(path, _)| *path < entry.path).is_some() {}
                synced.peek().filter(|(path, _)| *path == entry.path).map(|(_, file)| *file)
            },
        );
        let flags = match state {
            State::Excluded => entry.flags | IndexEntry::SKIP_WORKTREE,
            // In a sparse checkout, Git drops the flag of a file that turns out to exist.
            State::Present(_) if sparse => entry.flags & !IndexEntry::SKIP_WORKTREE,
            _ => entry.flags,
        };
        let same_bytes = file.is_some_and(|file| file.digest == entry.id.as_bytes());
        let converted = !same_bytes && entry.mode != GITLINK && state.is_as_indexed(entry);
        if flags != entry.flags || converted {
            let numbers = [at as u32, flags, converted.into()];
            fingerprint.update(numbers.map(u32::to_le_bytes).as_flattened());
        }
        stale_metadata |= (same_bytes || converted) && rewritten.binary_search(&entry.path.as_bstr()).is_ok();

        // Both repositories can track a file in a nested one, whose folder implies nothing here.
        let is_nested = || scan.repositories[scan.owner(&entry.path)].prefix != *prefix;
        if flags != 0
            || (scan.repositories.len() > 1 && is_nested())
            || !same_bytes
            || file.and_then(|file| git_mode(file.kind, file.permissions)) != Some(entry.mode)
        {
            recipe.omitted.extend(file.map(|_| entry.path.clone()));
            let (path, id) = (entry.path.clone(), entry.id.as_bytes().into());
            recipe.added.push(IndexEntry {
                path,
                mode: entry.mode,
                id,
                flags,
                unmodified: same_bytes || converted,
            });
        } else {
            regular.extend((flags == entry.flags && state.found().is_some()).then_some(at));
            recipe.changed.iter_mut().for_each(|changed| changed.push(entry.path.clone()));
        }
    }
    recipe.changed = recipe.changed.map(|paths| BTreeSet::from_iter(paths).into_iter().collect());
    recipe.omitted.extend(repository.untracked.keys().cloned());
    let inner = scan.repositories.iter().map(|inner| &inner.prefix);
    recipe
        .omitted
        .extend(inner.filter(|inner| inner.len() > prefix.len() && inner.starts_with(prefix)).cloned());
    recipe.omitted.extend([repository.full_path(b".git/"), ".crabbox/scripts/".into()]);
    recipe.omitted.sort();
    Described { recipe, fingerprint: fingerprint.digest128(), stale_metadata, examined, regular }
}

/// Whether the runner's index may have to change with a path that is about to be compared.
pub(super) fn depends_on(repository: &Repository, tree: &Tree, path: &BStr, was_as_indexed: bool) -> bool {
    repository.tracked.get(path).is_some_and(|(entry, state)| {
        let was_converted =
            was_as_indexed && tree.get(path).is_none_or(|file| file.digest != entry.id.as_bytes());
        entry.flags != 0 || was_converted || state.is_as_indexed(entry)
    })
}

/// Marks files that the laptop's Git has run through a filter such as LFS, and found unmodified.
///
/// The runner lacks the filter, so its Git would call them modified if it ever read them.
pub(super) fn trust_filtered_files(
    checkout: &Checkout,
    prefix: &[u8],
    recipe: &mut IndexRecipe,
) -> Result<()> {
    let mut unmodified: Vec<_> = recipe.added.iter_mut().filter(|entry| entry.unmodified).collect();
    if unmodified.is_empty() {
        return Ok(());
    }
    let paths = nul_separated(unmodified.iter().map(|entry| &entry.path[prefix.len()..]));
    let answer = checkout.git(["check-attr", "-z", "--stdin", "filter"]).input(paths).output()?;
    let fields: Vec<_> = records(&answer).collect();
    let has_filter = |value: &[u8]| !matches!(value, b"unspecified" | b"unset");
    let filtered: HashSet<_> =
        fields.chunks_exact(3).filter(|row| has_filter(row[2])).map(|row| row[0]).collect();
    for entry in unmodified.iter_mut().filter(|entry| filtered.contains(&entry.path[prefix.len()..])) {
        entry.flags |= IndexEntry::ASSUME_VALID;
    }
    Ok(())
}
