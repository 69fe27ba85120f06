//! The files here that a run writes to. Only the user names them, and never the runner.

use std::fs::{self, DirBuilder, File};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use crabbox_core::{Context, ErrorKind, Result};
use crabbox_runner::locked;
use rustix::fs::{Access, Mode, OFlags};
use tempfile::NamedTempFile;

static DRAFTS: Mutex<Vec<PathBuf>> = Mutex::new(Vec::new());

/// A file that goes when it is dropped. Its name never syncs, should we be killed.
pub fn draft_in(folder: &Path) -> io::Result<NamedTempFile> {
    let mut drafts = locked(&DRAFTS);
    NamedTempFile::with_prefix_in("._crabbox-", folder).inspect(|draft| drafts.push(draft.path().into()))
}

/// For an exit that drops nothing. No draft can be made after it.
pub fn discard_drafts() {
    let drafts = locked(&DRAFTS);
    drafts.iter().for_each(|draft| _ = fs::remove_file(draft));
    std::mem::forget(drafts);
}

pub fn cannot_write<T>(outcome: io::Result<T>, path: &Path) -> Result<T> {
    outcome.context(ErrorKind::Workspace, || format!("write {}", path.display()))
}

/// A device or a pipe is written to, where a file or a link is replaced.
pub fn is_stream(path: &Path) -> bool {
    path.starts_with("/dev") && !path.starts_with("/dev/shm")
        || path.symlink_metadata().is_ok_and(|it| !it.is_file() && !it.is_symlink())
}

/// Fails unless the file could be written, and returns the one name that it has. Makes nothing.
pub fn check(path: &Path) -> io::Result<PathBuf> {
    if path.is_dir() || path.file_name().is_none() || path.as_os_str().as_encoded_bytes().ends_with(b"/") {
        return Err(io::ErrorKind::IsADirectory.into());
    }
    let path = std::path::absolute(path)?;
    if is_stream(&path) {
        return Ok(rustix::fs::access(&path, Access::WRITE_OK).map(|()| path)?);
    }
    let existing = path.ancestors().skip(1).find(|it| it.symlink_metadata().is_ok()).unwrap_or(&path);
    rustix::fs::access(existing.join("."), Access::WRITE_OK)?;
    Ok(existing.canonicalize()?.join(path.strip_prefix(existing).unwrap_or(&path)))
}

/// Returns the folder of the file, which it makes if need be.
pub fn folder_of(path: &Path) -> io::Result<&Path> {
    let folder = path.parent().unwrap_or(path);
    DirBuilder::new().recursive(true).mode(0o700).create(folder).map(|()| folder)
}

pub fn create(path: &Path) -> io::Result<File> {
    if is_stream(path) {
        // A pipe that nobody reads is refused, and not waited for.
        let stream =
            rustix::fs::open(path, OFlags::WRONLY | OFlags::NONBLOCK | OFlags::CLOEXEC, Mode::empty())?;
        return Ok(rustix::fs::fcntl_setfl(&stream, OFlags::APPEND).map(|()| stream.into())?);
    }
    folder_of(path)?;
    _ = fs::remove_file(path);
    File::options().create_new(true).write(true).mode(0o600).open(path)
}

pub fn append(path: &Path, line: &str) -> Result<()> {
    let file = folder_of(path).and_then(|_| File::options().create(true).append(true).mode(0o600).open(path));
    cannot_write(file.and_then(|mut file| file.write_all(line.as_bytes())), path)
}

/// Makes `.crabbox/<name>` in the checkout, hidden from Git. A link that the checkout has there is refused.
pub fn own_folder(root: &Path, name: &str) -> Result<PathBuf> {
    let folder = root.join(".crabbox").join(name);
    for folder in [&root.join(".crabbox"), &folder] {
        let made = DirBuilder::new().mode(0o700).create(folder);
        match folder.symlink_metadata() {
            Ok(metadata) if metadata.is_dir() => {}
            Ok(_) => {
                let error = ErrorKind::Usage.error(format!("{} is a file or a link", folder.display()));
                return Err(error.hint("remove it, as Crabbox keeps a run's files in a folder there"));
            }
            Err(_) => cannot_write(made, folder)?,
        }
    }
    let ignore = File::options().create_new(true).write(true).mode(0o600).open(folder.join(".gitignore"));
    _ = ignore.and_then(|mut file| file.write_all(b"*\n"));
    Ok(folder)
}
