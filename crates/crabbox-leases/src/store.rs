//! Claim files, and the locks through which processes share them.

use std::fs::{self, DirBuilder, File};
use std::io::{self, Read, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use crabbox_core::{Error, ErrorKind, Result, id};
use crabbox_providers::Folders;
use crabbox_runner::parallel::map_slices;
use serde::Serialize;

use crate::claim::Claim;

const LARGEST_CLAIM: u64 = 1 << 20;

/// This user's leases.
#[derive(Clone)]
pub struct Leases {
    pub(crate) folders: Folders,
}

/// A file among the claims that is none.
#[derive(Debug, Serialize)]
pub struct Problem {
    pub file: String,
    pub code: &'static str,
    pub message: String,
}

/// The locks of one lease. All end with their process, so a killed one holds nothing.
#[derive(Clone, Copy)]
pub(crate) enum Lock {
    /// Exclusive, while the claim is read and changed.
    Guard,
    /// Shared, by each command that is using the lease.
    Users,
    /// Exclusive, for the length of a create.
    Create,
}

fn read(file: &Path) -> Result<Option<Claim>, Problem> {
    let name = file.file_name().unwrap_or_default().to_string_lossy();
    let problem = |code, message: String| Problem { file: name.to_string(), code, message };
    let mut text = Vec::with_capacity(4096);
    match File::open(file).and_then(|file| file.take(LARGEST_CLAIM + 1).read_to_end(&mut text)) {
        Err(cause) if cause.kind() == io::ErrorKind::NotFound => return Ok(None),
        Err(cause) => return Err(problem("read_error", cause.to_string())),
        Ok(length) if length as u64 > LARGEST_CLAIM => {
            return Err(problem("claim_too_large", "it is over 1 MiB".into()));
        }
        // A crash can leave that of a standing host empty.
        Ok(0) => return Ok(None),
        Ok(_) => {}
    }
    match serde_json::from_slice::<Claim>(&text)
        .map_err(|cause| problem("invalid_json", cause.to_string()))?
    {
        claim if claim.lease_id.is_empty() => Err(problem("empty_lease_id", "it names no lease".into())),
        claim if name != format!("{}.json", claim.lease_id) => {
            Err(problem("lease_id_mismatch", "it names another lease".into()))
        }
        claim if !id::is_lease_id(&claim.lease_id) => {
            Err(problem("invalid_filename", "that is no lease id".into()))
        }
        claim => Ok(Some(claim)),
    }
}

impl Leases {
    pub fn new(folders: &Folders) -> Self {
        Self { folders: folders.clone() }
    }

    fn claims(&self) -> PathBuf {
        self.folders.state.join("claims")
    }

    pub(crate) fn failed(&self, cause: io::Error) -> Error {
        let error = ErrorKind::Other
            .error(format!("cannot keep a claim in {}: {cause}", self.folders.state.display()));
        error.hint("set XDG_STATE_HOME to a folder that you can write")
    }

    /// Opens a file below the state folder, with nothing locked yet.
    pub(crate) fn open(&self, folder: &str, name: &str) -> Result<File> {
        let folder = self.folders.state.join(folder);
        let created = DirBuilder::new().recursive(true).mode(0o700).create(&folder);
        created
            .and_then(|()| File::options().create(true).append(true).open(folder.join(name)))
            .map_err(|it| self.failed(it))
    }

    pub(crate) fn lock_file(&self, lease_id: &str, lock: Lock) -> Result<File> {
        self.open("claim-locks", &format!("{lease_id}.{}", ["lock", "users", "create"][lock as usize]))
    }

    pub(crate) fn lock(&self, lease_id: &str, lock: Lock) -> Result<File> {
        let file = self.lock_file(lease_id, lock)?;
        file.lock().map(|()| file).map_err(|cause| self.failed(cause))
    }

    pub(crate) fn is_free(&self, lease_id: &str, lock: Lock) -> Result<bool> {
        Ok(self.lock_file(lease_id, lock)?.try_lock().is_ok())
    }

    /// Tombstones too.
    pub(crate) fn read(&self, lease_id: &str) -> Result<Option<Claim>> {
        read(&self.claims().join(format!("{lease_id}.json"))).map_err(|Problem { file, message, .. }| {
            let error = ErrorKind::Usage
                .error(format!("cannot read the claim {}: {message}", self.claims().join(file).display()));
            error.hint("repair that file, or remove it and delete its machine yourself")
        })
    }

    pub fn get(&self, lease_id: &str) -> Result<Option<Claim>> {
        Ok(self.read(lease_id)?.filter(|claim| !claim.is_tombstone()))
    }

    /// Every claim in the order of its id, and the files that could not be read.
    pub fn all(&self) -> (Vec<Claim>, Vec<Problem>) {
        let entries = fs::read_dir(self.claims()).into_iter().flatten().flatten().map(|entry| entry.path());
        let mut files: Vec<_> =
            entries.filter(|path| path.extension().is_some_and(|it| it == "json")).collect();
        files.sort_unstable_by(|a, b| a.as_os_str().cmp(b.as_os_str()));
        let Ok(read) = map_slices(&files, |slice| {
            Ok::<_, std::convert::Infallible>(slice.iter().map(|file| read(file)).collect())
        });
        let (mut claims, mut problems) = (Vec::with_capacity(files.len()), Vec::new());
        for outcome in read {
            match outcome {
                Ok(claim) => claims.extend(claim.filter(|claim| !claim.is_tombstone())),
                Err(problem) => problems.push(problem),
            }
        }
        (claims, problems)
    }

    /// The claim with this id or slug. Among several with one slug, the one of `checkout` is meant.
    pub fn find(&self, name: &str, provider: Option<&str>, checkout: &Path) -> Result<Claim> {
        let is_offered = |claim: &Claim| provider.is_none_or(|provider| provider == claim.provider);
        if let Some(claim) =
            id::is_lease_id(name).then(|| self.get(name)).transpose()?.flatten().filter(is_offered)
        {
            return Ok(claim);
        }
        let (slug, mut found) = (id::slug(name), self.all().0);
        found.retain(|claim| {
            is_offered(claim) && !slug.is_empty() && (id::slug(&claim.slug) == slug || claim.cloud_id == name)
        });
        if found.iter().any(|claim| claim.repo_root == checkout.to_string_lossy()) {
            found.retain(|claim| claim.repo_root == checkout.to_string_lossy());
        }
        let ids: Vec<_> = found.iter().map(|claim| claim.lease_id.clone()).collect();
        match found.pop() {
            Some(claim) if found.is_empty() => Ok(claim),
            Some(_) => Err(ErrorKind::Usage
                .error(format!("{name} could be {}", ids.join(" or ")))
                .hint("give the id")),
            None => Err(ErrorKind::NotFound
                .error(format!("no lease here is called {name:?}"))
                .hint("`crabbox list` shows them")),
        }
    }

    /// Changes, makes or removes a claim as one step. One that has a warden's work to do gets a warden.
    pub(crate) fn update<T>(
        &self,
        lease_id: &str,
        change: impl FnOnce(&mut Option<Claim>) -> Result<T>,
    ) -> Result<T> {
        let _guard = self.lock(lease_id, Lock::Guard)?;
        let before = self.read(lease_id)?;
        let (mut claim, file) = (before.clone(), self.claims().join(format!("{lease_id}.json")));
        let result = change(&mut claim)?;
        let Some(claim) = claim else {
            return before
                .map_or(Ok(()), |_| fs::remove_file(file))
                .map(|()| result)
                .map_err(|it| self.failed(it));
        };
        let text = serde_json::to_vec_pretty(&claim).expect("a claim is JSON");
        let is_managed = claim.is_managed();
        // What tells of a machine must outlast a power cut. A touch need not.
        let facts = |claim: &Claim| (claim.cloud_id.clone(), claim.state().to_owned(), claim.release);
        let must_last = is_managed && before.as_ref().map(facts) != Some(facts(&claim));
        let write = || {
            DirBuilder::new().recursive(true).mode(0o700).create(self.claims())?;
            let mut draft = tempfile::NamedTempFile::new_in(self.claims())?;
            draft.write_all(&text)?;
            if must_last {
                draft.as_file().sync_data()?;
            }
            draft.persist(&file)?;
            if must_last { File::open(self.claims())?.sync_all() } else { Ok(()) }
        };
        if before.is_none_or(|before| serde_json::to_vec_pretty(&before).is_ok_and(|old| old != text)) {
            write().map_err(|cause| self.failed(cause))?;
        }
        if is_managed && !claim.is_tombstone() && claim.due_at().is_some() {
            self.post_warden(lease_id)?;
        }
        Ok(result)
    }

    /// Changes a claim that must be there, and returns it.
    pub fn edit(&self, lease_id: &str, change: impl FnOnce(&mut Claim) -> Result<()>) -> Result<Claim> {
        self.update(lease_id, |claim| {
            let gone = || ErrorKind::NotFound.error(format!("lease {lease_id} has been released"));
            let claim = claim.as_mut().filter(|claim| !claim.is_tombstone()).ok_or_else(gone)?;
            change(claim).map(|()| claim.clone())
        })
    }
}
