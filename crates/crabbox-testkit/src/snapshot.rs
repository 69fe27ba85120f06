//! A folder's content, in a form that can be compared.

use std::collections::BTreeMap;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::{fmt, fs};

#[derive(Clone, PartialEq)]
pub enum Node {
    File {
        content: Vec<u8>,
        executable: bool,
    },
    Link(PathBuf),
    /// A pipe, a socket or a device.
    Special,
}

/// Everything but folders and whatever is named `.git`, by relative path.
pub fn snapshot(folder: &Path) -> BTreeMap<PathBuf, Node> {
    let mut nodes = BTreeMap::new();
    let mut pending = vec![folder.to_owned()];
    while let Some(parent) = pending.pop() {
        let entries = fs::read_dir(&parent).unwrap_or_else(|error| panic!("list {parent:?}: {error}"));
        for entry in entries.map(Result::unwrap).filter(|entry| entry.file_name() != ".git") {
            let (path, metadata) = (entry.path(), entry.metadata().unwrap());
            let node = if metadata.is_dir() {
                pending.push(path);
                continue;
            } else if metadata.is_symlink() {
                Node::Link(fs::read_link(&path).unwrap())
            } else if metadata.is_file() {
                let executable = metadata.permissions().mode() & 0o100 != 0;
                Node::File { content: fs::read(&path).unwrap(), executable }
            } else {
                Node::Special
            };
            nodes.insert(path.strip_prefix(folder).unwrap().into(), node);
        }
    }
    nodes
}

impl fmt::Debug for Node {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::File { content, executable } => {
                let kind = if *executable { "executable" } else { "file" };
                write!(
                    f,
                    "{kind} of {} bytes \"{}\"",
                    content.len(),
                    content[..content.len().min(60)].escape_ascii()
                )
            }
            Self::Link(target) => write!(f, "link to {target:?}"),
            Self::Special => write!(f, "special file"),
        }
    }
}
