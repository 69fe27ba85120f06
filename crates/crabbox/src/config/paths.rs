//! Keeping the paths that a repository names inside its checkout.

use std::path::{Component, Path};

/// Whether the path's words alone lead out of the folder that it starts in.
pub fn leaves(path: impl AsRef<Path>) -> bool {
    let path = path.as_ref();
    path.starts_with("~")
        || !path.components().all(|part| matches!(part, Component::Normal(_) | Component::CurDir))
}

/// Whether writing to `path`, from `root`, stays in the checkout and out of `.git`, whose files Git would run.
pub fn is_writable_inside(root: &Path, path: &Path) -> bool {
    let is_gits = |path: &Path| path.iter().any(|name| name.eq_ignore_ascii_case(".git"));
    let full = root.join(path);
    // A dangling link is there too, and has no real path.
    let existing = full.ancestors().find(|part| part.symlink_metadata().is_ok());
    let real = existing.and_then(|part| part.canonicalize().ok()).zip(root.canonicalize().ok());
    let stays = real.is_some_and(|(real, root)| real.strip_prefix(root).is_ok_and(|rest| !is_gits(rest)));
    stays && !leaves(path) && !is_gits(path)
}
