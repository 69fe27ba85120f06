//! The script that moves a stage into the workspace, as calls of the functions in `control.sh`.

use std::collections::{BTreeMap, BTreeSet};

use bstr::{BString, ByteSlice};
use crabbox_core::shell;
use crabbox_runner::tree::{Entry, Kind, Tree, ancestors, split_name};

/// Keeps a call within any system's limit on arguments.
const NAMES_A_CALL: usize = 200;

pub(super) struct Plan {
    pub script: Vec<u8>,
    /// The written paths and the folders that lead to them.
    pub placed: BTreeSet<BString>,
    /// How many files and links the stage holds.
    pub files: usize,
}

/// A path that no tool mistakes for an option.
pub(super) fn dotted(path: &[u8]) -> Vec<u8> {
    match path.strip_suffix(b"/").unwrap_or(path) {
        [] => b".".into(),
        path => [b"./", path].concat(),
    }
}

/// `tree` is what the workspace holds after the edits.
pub(super) fn plan(edits: &BTreeMap<BString, Option<Entry>>, tree: &Tree) -> Plan {
    let of_kind = |wanted: fn(Option<Kind>) -> bool| {
        let matching = edits.iter().filter(move |(_, entry)| wanted(entry.map(|entry| entry.kind)));
        matching.map(|(path, _)| path.as_slice())
    };
    let removed = of_kind(|kind| kind.is_none());
    let files = of_kind(|kind| !matches!(kind, None | Some(Kind::Unknown | Kind::Folder)));
    let mut script = by_folder("remove", removed.clone());

    // A removed path may be a folder by now, and goes like the others if it is empty.
    let emptied: BTreeSet<_> = removed.flat_map(|path| ancestors(path).chain([path])).collect();
    for folder in emptied.into_iter().rev() {
        let is_wanted = tree.get(folder).is_some_and(|entry| entry.kind == Kind::Folder);
        if !is_wanted && !tree.has_below(folder) {
            script.extend(shell::call("prune", [dotted(folder)]));
        }
    }
    let own_folders = of_kind(|kind| kind == Some(Kind::Folder));
    let leading = files.clone().chain(own_folders.clone()).flat_map(ancestors);
    let folders: BTreeSet<_> = leading.chain(own_folders).collect();
    script.extend(folders.iter().flat_map(|folder| shell::call("place_folder", [dotted(folder)])));
    script.extend(by_folder("place", files.clone()));
    for index in of_kind(|kind| kind == Some(Kind::Index)) {
        script.extend(shell::call("refresh_index", [dotted(&index[..index.len() - ".git/index".len()])]));
    }
    let placed = folders.into_iter().chain(files.clone()).map(|path| path.as_bstr().to_owned()).collect();
    Plan { script, placed, files: files.count() }
}

fn by_folder<'a>(function: &str, paths: impl Iterator<Item = &'a [u8]>) -> Vec<u8> {
    let mut folders = BTreeMap::<_, Vec<_>>::new();
    paths.map(split_name).for_each(|(folder, name)| folders.entry(folder).or_default().push(name));
    let mut script = Vec::new();
    for (folder, names) in folders {
        for names in names.chunks(NAMES_A_CALL) {
            script.extend(shell::call(function, [&dotted(folder)[..]].iter().chain(names)));
        }
    }
    script
}
