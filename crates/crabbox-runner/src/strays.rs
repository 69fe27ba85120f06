//! Showing the laptop what a run has made in the workspace.

use std::io::{self, Write};
use std::path::Path;

use bstr::BString;

use crate::folder::{Access, Cursor, metadata_in, names_in, unless_missing};
use crate::frame;
use crate::stamp::Time;
use crate::tree::{Entry, Kind, Tree, ancestors};
use crate::wire::Reply;

/// The files that are not synced and have changed `since`, and the folders that hold nothing synced.
///
/// Those are not entered unless they are asked for, because only the laptop knows which are ignored.
pub(crate) fn browse(root: &Path, tree: &Tree, since: Time, mut pending: Vec<BString>) -> io::Result<Reply> {
    let (mut cursor, mut files, mut folders) = (Cursor::new(root, Access::Read)?, Vec::new(), Vec::new());
    while let Some(prefix) = pending.pop() {
        // What is in a folder that was moved keeps its own times.
        let is_moved = |folder: &[u8]| {
            let metadata = cursor.metadata(folder).ok().flatten().unwrap_or_default();
            metadata.changed >= since && (metadata.modified < since || !tree.has_below(folder))
        };
        let since = if ancestors(&prefix).any(is_moved) { Time::default() } else { since };
        let Some((folder, _)) = unless_missing(cursor.locate(&[&prefix[..], b"x"].concat()))? else {
            continue;
        };
        for name in names_in(folder)?.into_iter().filter(|name| name != b".git") {
            let path = BString::from([&prefix[..], &name].concat());
            let metadata = unless_missing(metadata_in(folder, &name))?.unwrap_or_default();
            match metadata.kind() {
                Some(Kind::Folder) if tree.has_below(&path) => {
                    pending.push([&path[..], b"/"].concat().into())
                }
                Some(Kind::Folder) => folders.push(path),
                Some(_) if tree.get(&path).is_none() && metadata.changed >= since => files.push(path),
                _ => {}
            }
        }
    }
    Ok(Reply::Strays { files, folders })
}

pub(crate) fn fetch(root: &Path, paths: &[BString], mut output: impl Write) -> io::Result<()> {
    let mut cursor = Cursor::new(root, Access::Read)?;
    for path in paths {
        let opened = unless_missing(cursor.open(path)).map_err(|cause| crate::stage::at(path, cause))?;
        let kind =
            opened.as_ref().and_then(|(metadata, _)| metadata.kind()).filter(|kind| *kind != Kind::Folder);
        let (Some(kind), Some((metadata, mut content))) = (kind, opened) else {
            frame::write(&mut output, &Reply::File(Entry::default()))?;
            continue;
        };
        let entry =
            Entry { permissions: metadata.permissions(), size: metadata.size, ..Entry::of_kind(kind) };
        frame::write(&mut output, &Reply::File(entry))?;
        let is_whole = cursor.read(&mut content, entry.size, |piece| output.write_all(piece))?;
        frame::write(&mut output, &is_whole)?;
    }
    output.flush()
}
