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
    /// Whether an earlier command left the claim there to stay.
    is_kept: bool,
}

/// Marks a claim that lasts only while a run holds it.
const TRANSIENT: &str = "transient";

impl Claim {
    pub fn take(state: &Path, lease: &Lease, provider: &str, checkout: &Path, reclaim: bool) -> Result<Self> {
        let failed = |cause: io::Error| {
            let error =
                ErrorKind::Other.error(format!("cannot keep a claim in {}: {cause}", state.display()));
            error.hint("set XDG_STATE_HOME to a folder that you can write")
        };
        let (claims, locks) = (state.join("claims"), state.join("claim-locks"));
        fs::create_dir_all(&claims).and_then(|()| fs::create_dir_all(&locks)).map_err(failed)?;
        let open =
            |kind| File::options().create(true).append(true).open(locks.join(format!("{}.{kind}", lease.id)));
        let (guard, users) = (open("lock").map_err(failed)?, open("users").map_err(failed)?);
        guard.lock().map_err(failed)?;

        let file = claims.join(format!("{}.json", lease.id));
        let mut fields = read(&file)?;
        if fields.contains_key(TRANSIENT) && users.try_lock().is_ok() {
            fields.clear();
        }
        let root = checkout.to_string_lossy();
        if let Some(other) =
            fields.get("repoRoot").and_then(Value::as_str).filter(|other| *other != root && !reclaim)
        {
            let error =
                ErrorKind::Usage.error(format!("lease {} is claimed by the checkout {other}", lease.id));
            return Err(error.hint("pass --reclaim to take it over"));
        }
        let is_kept = !fields.is_empty() && !fields.contains_key(TRANSIENT);
        if !is_kept {
            fields.insert(TRANSIENT.into(), true.into());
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

        let write = || {
            let mut draft = tempfile::NamedTempFile::new_in(&claims)?;
            draft.write_all(format!("{:#}\n", Value::Object(fields)).as_bytes())?;
            draft.persist(&file)?;
            users.lock_shared()?;
            guard.unlock()
        };
        write().map_err(failed)?;
        Ok(Self { file, guard, users, is_kept })
    }
}

fn read(file: &Path) -> Result<Map<String, Value>> {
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
        if !self.is_kept && self.guard.lock().is_ok() && self.users.try_lock().is_ok() {
            _ = fs::remove_file(&self.file);
        }
        _ = self.users.unlock();
    }
}
