//! The user's approval of what a repository's config asks for. It is bound to the exact values.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use crabbox_core::settings::Settings;
use crabbox_core::{Context, ErrorKind, Result, id};
use crabbox_providers::Folders;
use sha2::{Digest, Sha256};

use super::scope::Scope;

type Values = BTreeMap<String, String>;

fn file(folders: &Folders, root: &Path) -> PathBuf {
    let name = id::hex(&Sha256::digest(root.as_os_str().as_bytes()));
    folders.state.join("trust").join(name + ".json")
}

fn asked(settings: &Settings) -> Values {
    let mut values = Values::new();
    Scope::top().walk(settings, &mut |owner, setting| {
        values.extend(
            owner.asks_for_trust(setting).map(|text| (format!("{}{}", owner.prefix, setting.key), text)),
        );
    });
    values
}

/// An approval that cannot be read approves nothing.
pub fn approved(settings: &Settings, folders: &Folders, root: &Path) -> Values {
    if std::env::var_os("CRABBOX_TRUST_REPO_CONFIG").is_some_and(|value| value == "1") {
        return asked(settings);
    }
    fs::read(file(folders, root)).ok().and_then(|text| serde_json::from_slice(&text).ok()).unwrap_or_default()
}

pub fn approve(settings: &Settings, folders: &Folders, root: &Path) -> Result<Values> {
    let (values, file) = (asked(settings), file(folders, root));
    (fs::create_dir_all(folders.state.join("trust")))
        .and_then(|()| fs::write(&file, serde_json::to_vec(&values)?))
        .context(ErrorKind::Other, || format!("write {}", file.display()))
        .map_err(|error| error.hint("set XDG_STATE_HOME to a folder that you can write"))?;
    Ok(values)
}
