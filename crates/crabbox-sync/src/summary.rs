//! How big a sync is, and the guards against one that looks like an accident.

use std::collections::{BTreeMap, HashSet};

use bstr::{BStr, BString, ByteSlice};
use crabbox_core::{ErrorKind, Result, units};
use crabbox_runner::git::git_mode;
use crabbox_runner::parallel::map_slices;
use crabbox_runner::tree::{Kind, ancestors};
use serde::{Deserialize, Serialize};

use crate::rules::{Decision, Rule};
use crate::scan::{Scan, State};

const MASS_DELETION: u64 = 200;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Size {
    pub files: u64,
    pub bytes: u64,
}

impl FromIterator<u64> for Size {
    fn from_iter<I: IntoIterator<Item = u64>>(sizes: I) -> Self {
        sizes
            .into_iter()
            .fold(Self::default(), |sum, size| Self { files: sum.files + 1, bytes: sum.bytes + size })
    }
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Limits {
    pub warn: Size,
    pub fail: Size,
    pub allow_large: bool,
    pub allow_mass_deletion: bool,
}

#[derive(Debug)]
pub struct Breach {
    pub fails: bool,
    /// `files`, `bytes` or `deletions`.
    pub metric: &'static str,
    pub actual: u64,
    pub limit: u64,
}

/// The limits apply to what is dirty, or in a clean checkout to everything.
#[derive(Debug)]
pub struct Guardrail {
    pub dirty: Size,
    pub measured: Size,
    /// Failures first.
    pub breaches: Vec<Breach>,
}

impl Limits {
    fn breaches(&self, size: Size) -> Vec<Breach> {
        let levels = [(true, self.fail), (false, self.warn)].into_iter().skip(self.allow_large.into());
        let checks = levels.flat_map(|(fails, limit)| {
            [("files", size.files, limit.files), ("bytes", size.bytes, limit.bytes)]
                .map(|(metric, actual, limit)| Breach { fails, metric, actual, limit })
        });
        checks.filter(|check| check.actual >= check.limit).collect()
    }
}

impl Scan {
    /// Each file and link that syncs, with its size, in path order.
    pub fn files(&self) -> impl Iterator<Item = (&BStr, u64)> {
        self.found()
            .into_iter()
            .filter(|(_, found)| found.kind != Kind::Folder)
            .map(|(path, found)| (path, found.size))
    }

    pub fn size(&self) -> Size {
        let untracked = self.repositories.iter().flat_map(|repository| repository.untracked.values());
        let untracked =
            untracked.filter(|found| found.kind != Kind::Folder).map(|found| found.size).collect();
        let tracked = self.repositories.iter().map(|repository| repository.tracked.size());
        tracked.fold(untracked, |sum, size| Size {
            files: sum.files + size.files,
            bytes: sum.bytes + size.bytes,
        })
    }

    /// Sizes by folder, two levels deep.
    pub fn folders(&self) -> BTreeMap<&BStr, Size> {
        let mut folders = BTreeMap::<_, Size>::new();
        for (path, bytes) in self.files() {
            let size = folders.entry(ancestors(path).take(2).last().unwrap_or(b".").as_bstr()).or_default();
            *size = Size { files: size.files + 1, bytes: size.bytes + bytes };
        }
        folders
    }

    /// Tracked files that sync although a built-in exclude matches them.
    pub fn protected(&self) -> Vec<(&BStr, &Rule)> {
        let tracked = self.repositories.iter().flat_map(|repository| repository.tracked.present());
        let matched = tracked
            .filter_map(|(entry, ..)| Some((entry.path.as_bstr(), self.rules.built_in_match(&entry.path)?)));
        matched.filter(|(path, _)| matches!(self.rules.decide(path, true), Decision::NoRule)).collect()
    }

    /// Tracked paths that are gone, staged or not. A staged move is no deletion.
    pub fn deleted(&self) -> Vec<BString> {
        let mut deleted = Vec::new();
        for repository in &self.repositories {
            let missing = repository.tracked.unusual().filter(|(_, state)| matches!(state, State::Deleted));
            deleted.extend(missing.map(|(entry, _)| entry.path.clone()));
            let added: HashSet<_> =
                repository.staged.iter().filter_map(|change| Some(change.new?.id)).collect();
            let removed = repository.staged.iter().filter(|change| change.new.is_none());
            let removed = removed.filter(|change| change.old.is_some_and(|old| !added.contains(&old.id)));
            let is_gone = |path: &BString| {
                let on_disk =
                    || path.to_path().is_ok_and(|path| self.root.join(path).symlink_metadata().is_ok());
                repository.tracked.state(path).is_none() && self.rules.selects(path, true) && !on_disk()
            };
            deleted.extend(removed.map(|change| repository.full_path(&change.path)).filter(is_gone));
        }
        deleted
    }

    /// What differs from `HEAD`: changed, new and deleted files.
    fn dirty(&self) -> Result<Size> {
        let mut sizes = vec![0; self.deleted().len()];
        for repository in &self.repositories {
            let staged: HashSet<_> =
                repository.staged.iter().map(|change| repository.full_path(&change.path)).collect();
            let has_modes = repository.checkout.config.switch("core.filemode") != Some(false);
            let is_missed = |(entry, state): &(&_, &State)| state.is_as_indexed(entry);
            let only_staged = staged.iter().filter_map(|path| repository.tracked.get(path)).filter(is_missed);
            let suspects: Vec<_> = (repository.tracked.unusual().chain(only_staged))
                .filter_map(|(entry, state)| {
                    Some((entry, state.found().filter(|found| found.kind != Kind::Folder)?))
                })
                .collect();
            sizes.extend(map_slices(&suspects, |slice| {
                let mut cursor = self.cursor()?;
                let changed = slice.iter().filter(|(entry, found)| {
                    staged.contains(&entry.path)
                        || (entry.size != 0 && entry.size != found.size as u32)
                        || (has_modes && git_mode(found.kind, found.permissions) != Some(entry.mode))
                        || !cursor
                            .digest(&entry.path)
                            .is_ok_and(|digest| digest.is_some_and(|d| d == entry.id.as_bytes()))
                });
                Result::Ok(changed.map(|(_, found)| found.size).collect())
            })?);
            let untracked = repository.untracked.iter().filter(|(_, found)| found.kind != Kind::Folder);
            sizes.extend(untracked.map(|(_, found)| found.size));
        }
        Ok(sizes.into_iter().collect())
    }

    pub fn guardrail(&self, limits: &Limits) -> Result<Guardrail> {
        let dirty = self.dirty()?;
        let measured = if dirty.files > 0 { dirty } else { self.size() };
        let breaches =
            self.mass_deletion(limits, &self.deleted()).into_iter().chain(limits.breaches(measured));
        Ok(Guardrail { dirty, measured, breaches: breaches.collect() })
    }

    fn mass_deletion(&self, limits: &Limits, deleted: &[BString]) -> Option<Breach> {
        let breach =
            Breach { fails: true, metric: "deletions", actual: deleted.len() as u64, limit: MASS_DELETION };
        (breach.actual >= breach.limit && !limits.allow_mass_deletion && !self.rules.narrows())
            .then_some(breach)
    }

    /// Refuses a sync that is too large or deletes too much. Returns a warning for one that is large.
    pub fn guard(&self, limits: &Limits) -> Result<Option<String>> {
        let deleted = self.deleted();
        if self.mass_deletion(limits, &deleted).is_some() {
            let cause = format!(
                "{} tracked files are deleted in the checkout, such as {}",
                deleted.len(),
                deleted[0]
            );
            let hint = "restore them or commit the deletion, or set CRABBOX_ALLOW_MASS_DELETIONS=1";
            return Err(ErrorKind::Sync.error(cause).hint(hint));
        }
        let all = self.size();
        if all.files == 0 && self.rules.narrows() {
            return Ok(Some("no file matches sync.include; `crabbox sync-plan --why PATH` tells why".into()));
        }
        if limits.breaches(Size { files: all.files + deleted.len() as u64, ..all }).is_empty() {
            return Ok(None);
        }
        let Some(Breach { fails, metric, actual, limit }) =
            self.guardrail(limits)?.breaches.into_iter().next()
        else {
            return Ok(None);
        };
        let (amount, key): (fn(u64) -> String, _) = match metric {
            "files" => (|files| units::count(files, "file"), "Files"),
            _ => (units::bytes, "Bytes"),
        };
        let level = if fails { "fail" } else { "warn" };
        let cause = format!("a large sync: {} (sync.{level}{key} is {})", amount(actual), amount(limit));
        if !fails {
            return Ok(Some(format!("{cause}; `crabbox sync-plan` shows what is large")));
        }
        let hint = "find what to exclude with `crabbox sync-plan`, or pass --force-sync-large";
        Err(ErrorKind::Sync.error(format!("refusing {cause}")).hint(hint))
    }
}
