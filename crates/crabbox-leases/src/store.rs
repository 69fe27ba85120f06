//! Claim files, and the locks through which processes share them.

use std::fs::{self, DirBuilder, File};
use std::io::{self, Read, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use crabbox_core::{Error, ErrorKind, Result, id};
use crabbox_providers::{Caller, Folders};
use crabbox_runner::parallel::map_slices;
use serde::Serialize;

use crate::claim::{Claim, RELEASED};

const LARGEST_CLAIM: u64 = 1 << 20;
/// Follows the provider's name in a fixed claim, so that a program that would erase one does not know it.
const FIXED: &str = "-fixed-v1";

/// This user's leases.
#[derive(Clone)]
pub struct Leases {
    pub(crate) folders: Folders,
    pub(crate) caller: Caller,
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
    /// Exclusive, while its machine is started, stopped, saved or deleted.
    Fence,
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
        claim
            if claim.is_malformed_tombstone()
                || (claim.provider.ends_with(FIXED) && claim.fixed_create_intent.is_none()) =>
        {
            Err(problem("invalid_fixed_intent", "its fixed intent or tombstone is malformed".into()))
        }
        mut claim => {
            let known = claim.provider.strip_suffix(FIXED).and_then(crabbox_providers::named);
            claim.provider =
                known.filter(|it| it.rules.sends_once).map_or(claim.provider, |it| it.name.into());
            Ok(Some(claim))
        }
    }
}

fn encode(claim: &Claim) -> Vec<u8> {
    let marked =
        claim.is_fixed_once().then(|| Claim { provider: claim.provider.clone() + FIXED, ..claim.clone() });
    serde_json::to_vec_pretty(marked.as_ref().unwrap_or(claim)).expect("a claim is JSON")
}

/// Replaces a private file as one step, which if it `must_last` also outlasts a power cut.
pub fn write_file(file: &Path, text: &[u8], must_last: bool) -> io::Result<()> {
    let folder = file.parent().unwrap_or(file);
    DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
    let mut draft = tempfile::NamedTempFile::new_in(folder)?;
    draft.write_all(text)?;
    if must_last {
        draft.as_file().sync_data()?;
    }
    draft.persist(file)?;
    if must_last { File::open(folder)?.sync_all() } else { Ok(()) }
}

impl Leases {
    pub fn new(folders: &Folders) -> Self {
        Self { folders: folders.clone(), caller: Caller::default() }
    }

    pub fn for_caller(self, caller: Caller) -> Self {
        Self { caller, ..self }
    }

    pub(crate) fn file_of(&self, lease_id: &str) -> PathBuf {
        self.claims().join(format!("{lease_id}.json"))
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
        self.open(
            "claim-locks",
            &format!("{lease_id}.{}", ["lock", "users", "create", "fence"][lock as usize]),
        )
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
        read(&self.file_of(lease_id)).map_err(|Problem { file, message, .. }| {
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

    /// The claim with this id, slug or machine, or the tombstone with this id. Among several with one slug, the one of `checkout` is meant.
    pub fn find(&self, name: &str, provider: Option<&str>, checkout: &Path) -> Result<Claim> {
        let is_offered = |claim: &Claim| provider.is_none_or(|provider| provider == claim.provider);
        if let Some(claim) =
            id::is_lease_id(name).then(|| self.read(name)).transpose()?.flatten().filter(is_offered)
        {
            return Ok(claim);
        }
        let (slug, mut found) = (id::slug(name), self.all().0);
        found.retain(|claim| {
            let is_machine = claim.cloud_id.eq_ignore_ascii_case(name)
                || (claim.is_managed() && claim.identity().name() == name);
            is_offered(claim) && !slug.is_empty() && (id::slug(&claim.slug) == slug || is_machine)
        });
        if found.iter().any(|claim| claim.state() != RELEASED) {
            found.retain(|claim| claim.state() != RELEASED);
        }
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
        let (mut claim, file) = (before.clone(), self.file_of(lease_id));
        let result = change(&mut claim)?;
        // Its courier cannot look before the guard is gone.
        self.post_change(before.as_ref(), claim.as_ref().filter(|claim| !claim.is_tombstone()))?;
        let Some(claim) = claim else {
            return before
                .map_or(Ok(()), |_| fs::remove_file(file))
                .map(|()| result)
                .map_err(|it| self.failed(it));
        };
        let (text, is_managed) = (encode(&claim), claim.is_managed());
        // What tells of a machine must outlast a power cut. A touch need not.
        let facts = |it: &Claim| {
            let under_way = (it.settled_by, it.hold.is_some(), it.is_restarting, it.awaits_user);
            (it.cloud_id.clone(), it.state().to_owned(), it.release, under_way)
        };
        let must_last = is_managed && before.as_ref().map(facts) != Some(facts(&claim));
        if before.is_none_or(|before| encode(&before) != text) {
            write_file(&file, &text, must_last).map_err(|cause| self.failed(cause))?;
        }
        if is_managed && !claim.is_tombstone() && claim.due_at().is_some() {
            self.post_warden(lease_id, &claim)?;
        }
        Ok(result)
    }

    /// Changes a claim that has not been released, and brings our copy up to date.
    pub(crate) fn change(&self, claim: &mut Claim, change: impl FnOnce(&mut Claim)) -> Result<()> {
        self.edit(&claim.lease_id, |stored| stored.refuse_released().map(|()| change(stored)))
            .map(|it| *claim = it)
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
