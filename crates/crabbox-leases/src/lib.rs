//! Claims, which bind a lease to the checkout that is using it.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use crabbox_core::{Context, ErrorKind, Result};
use crabbox_providers::Lease;
use serde_json::{Map, Value};

/// Held for the length of a run. When the last run of a lease drops it, its file goes.
pub struct Claim {
    file: PathBuf,
    /// Locked exclusively while the file is read or changed.
    guard: File,
    /// Locked in shared mode by every run that holds the claim, so a killed run holds nothing.
    users: File,
}

type Fields = Map<String, Value>;

/// Marks a claim that lasts only while a run holds it.
const TRANSIENT: &str = "transient";
/// The runs that hold it with no process here, until their results are collected.
const DETACHED_RUNS: &str = "detachedRuns";

impl Claim {
    pub fn take(state: &Path, lease: &Lease, provider: &str, checkout: &Path, reclaim: bool) -> Result<Self> {
        let root = checkout.to_string_lossy();
        Self::edit(state, &lease.id, |fields| {
            if let Some(other) = fields.get("repoRoot").and_then(Value::as_str).filter(|other| *other != root)
            {
                if !reclaim {
                    let error = ErrorKind::Usage
                        .error(format!("lease {} is claimed by the checkout {other}", lease.id));
                    return Err(error.hint("pass --reclaim to take it over"));
                }
                fields.remove(DETACHED_RUNS);
            }
            let now = humantime::format_rfc3339_seconds(SystemTime::now()).to_string();
            fields.entry("claimedAt").or_insert(now.as_str().into());
            let own = [
                ("leaseID", &*lease.id),
                ("slug", &lease.slug),
                ("provider", provider),
                ("repoRoot", &root),
                ("lastUsedAt", &now),
            ];
            let details = lease.details.iter().map(|(name, value)| (*name, value.as_str()));
            let filled = own.into_iter().chain(details).filter(|(_, value)| !value.is_empty());
            fields.extend(filled.map(|(name, value)| (name.into(), value.into())));
            Ok(())
        })
    }

    fn edit(state: &Path, lease_id: &str, change: impl FnOnce(&mut Fields) -> Result<()>) -> Result<Self> {
        let failed = |cause: io::Error| {
            let error =
                ErrorKind::Other.error(format!("cannot keep a claim in {}: {cause}", state.display()));
            error.hint("set XDG_STATE_HOME to a folder that you can write")
        };
        let (claims, locks) = (state.join("claims"), state.join("claim-locks"));
        fs::create_dir_all(&claims).and_then(|()| fs::create_dir_all(&locks)).map_err(failed)?;
        let open =
            |kind| File::options().create(true).append(true).open(locks.join(format!("{lease_id}.{kind}")));
        let (guard, users) = (open("lock").map_err(failed)?, open("users").map_err(failed)?);
        guard.lock().map_err(failed)?;

        let file = claims.join(format!("{lease_id}.json"));
        let mut fields = read(&file)?;
        if fields.is_empty() || is_unused(&fields, &users) {
            fields = Fields::from_iter([(TRANSIENT.into(), true.into())]);
        }
        change(&mut fields)?;
        let write = || {
            let mut draft = tempfile::NamedTempFile::new_in(&claims)?;
            draft.write_all(format!("{:#}\n", Value::Object(fields)).as_bytes())?;
            draft.persist(&file)?;
            users.lock_shared()?;
            guard.unlock()
        };
        write().map_err(failed)?;
        Ok(Self { file, guard, users })
    }
}

/// Has the lease's claim outlast this process for a detached run, or no longer.
pub fn note_detached_run(state: &Path, lease_id: &str, run_id: &str, is_pending: bool) -> Result<()> {
    let change = |fields: &mut Fields| {
        let known = fields.remove(DETACHED_RUNS).and_then(|runs| serde_json::from_value(runs).ok());
        let mut runs: Vec<String> = known.unwrap_or_default();
        runs.retain(|other| other != run_id);
        runs.extend(is_pending.then(|| run_id.into()));
        fields.extend((!runs.is_empty()).then(|| (DETACHED_RUNS.into(), runs.into())));
        Ok(())
    };
    Claim::edit(state, lease_id, change).map(drop)
}

fn is_unused(fields: &Fields, users: &File) -> bool {
    fields.contains_key(TRANSIENT) && !fields.contains_key(DETACHED_RUNS) && users.try_lock().is_ok()
}

fn read(file: &Path) -> Result<Fields> {
    let text = match fs::read(file) {
        Err(cause) if cause.kind() == io::ErrorKind::NotFound => Ok(Vec::new()),
        other => other,
    };
    let cannot = || format!("read the claim {}", file.display());
    match text.context(ErrorKind::Other, cannot)? {
        // A crash can leave a renamed file empty.
        text if text.is_empty() => Ok(Map::new()),
        text => serde_json::from_slice(&text)
            .context(ErrorKind::Other, cannot)
            .map_err(|error| error.hint("repair or remove that file")),
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        if self.guard.lock().is_ok() && read(&self.file).is_ok_and(|fields| is_unused(&fields, &self.users)) {
            _ = fs::remove_file(&self.file);
        }
        _ = self.users.unlock();
    }
}
