//! Reaching paths below a root without ever following a symlink.

use std::fs::File;
use std::io::{self, Read};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::Path;

use bstr::ByteSlice;
use rustix::fs::{self, AtFlags, Mode, OFlags};
use rustix::io::Errno;

use crate::stamp::Metadata;
use crate::tree::{Digest, Digester, Kind, split_name};

/// Each level holds a file descriptor.
const DEEPEST: usize = 200;
const CHUNK: usize = 128 << 10;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Access {
    Read,
    /// Also gives the owner back access to folders that a command has locked.
    Unlock,
    /// Also creates missing folders.
    Create,
    /// Unlocks and creates, in place of whatever is in the way.
    Force,
}

/// Keeps the last path's folders open, so sorted paths cost one system call each.
pub struct Cursor {
    root: OwnedFd,
    access: Access,
    deepest: usize,
    /// The open folders, and where each one's name ends in `folder`.
    open: Vec<(usize, OwnedFd)>,
    folder: Vec<u8>,
    buffer: Vec<u8>,
}

impl Cursor {
    pub fn new(root: &Path, access: Access) -> io::Result<Self> {
        let root = fs::open(root, OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())?;
        Ok(Self { root, access, deepest: DEEPEST, open: Vec::new(), folder: Vec::new(), buffer: Vec::new() })
    }

    /// For a root that has a whole tree one folder down.
    pub(crate) fn one_deeper(self) -> Self {
        Self { deepest: DEEPEST + 1, ..self }
    }

    /// The folder that holds `path`, and the name in it.
    ///
    /// Fails with `NotFound` if anything on the way is missing or is not a real folder.
    pub fn locate<'p>(&mut self, path: &'p [u8]) -> io::Result<(BorrowedFd<'_>, &'p [u8])> {
        let (folder, name) = split_name(path);
        while !folder.starts_with(&self.folder) {
            self.open.pop();
            self.folder.truncate(self.open.last().map_or(0, |(end, _)| *end));
        }
        for step in folder[self.folder.len()..].split_inclusive(|&byte| byte == b'/') {
            if self.open.len() == self.deepest {
                return Err(io::Error::other(format!("it is more than {DEEPEST} folders deep")));
            }
            let next = open_folder(self.innermost(), checked(&step[..step.len() - 1])?, self.access)?;
            self.folder.extend(step);
            self.open.push((self.folder.len(), next));
        }
        Ok((self.innermost(), checked(name)?))
    }

    fn innermost(&self) -> BorrowedFd<'_> {
        self.open.last().map_or(&self.root, |(_, folder)| folder).as_fd()
    }

    pub fn metadata(&mut self, path: &[u8]) -> io::Result<Option<Metadata>> {
        unless_missing(self.locate(path).and_then(|(folder, name)| metadata_in(folder, name)))
    }

    /// Opens whatever is at `path` now. A link's content is its target, and a folder has none.
    pub fn open(&mut self, path: &[u8]) -> io::Result<(Metadata, Content)> {
        let (folder, name) = self.locate(path)?;
        // Without NONBLOCK, a pipe that took the file's place would block forever.
        let flags = OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
        match fs::openat(folder, name, flags, Mode::empty()) {
            Ok(file) => Ok((fs::fstat(&file)?.into(), Content::File(file.into()))),
            Err(Errno::LOOP | Errno::MLINK) => {
                let metadata = metadata_in(folder, name)?;
                let target = fs::readlinkat(folder, name, Vec::new())?.into_bytes();
                Ok((Metadata { size: target.len() as u64, ..metadata }, Content::Link(target)))
            }
            Err(error) => Err(error.into()),
        }
    }

    /// Hands `size` bytes of content to `consume` in pieces. Returns whether there were that many.
    pub fn read<E: From<io::Error>>(
        &mut self,
        content: &mut Content,
        size: u64,
        mut consume: impl FnMut(&[u8]) -> Result<(), E>,
    ) -> Result<bool, E> {
        let file = match content {
            Content::Link(target) => return consume(target).map(|()| true),
            Content::File(file) => file,
        };
        self.buffer.resize(CHUNK, 0);
        let (mut left, mut complete) = (size, true);
        while left > 0 {
            let piece = &mut self.buffer[..left.min(CHUNK as u64) as usize];
            // A file that shrank is padded, because its size has been announced.
            match file.read_exact(piece) {
                Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => {
                    piece.fill(0);
                    complete = false;
                }
                other => other?,
            }
            left -= piece.len() as u64;
            consume(piece)?;
        }
        Ok(complete)
    }

    /// The digest of the file or link at `path`, or `None` if there is none to read to its end.
    pub fn digest(&mut self, path: &[u8]) -> io::Result<Option<Digest>> {
        let Some((metadata, mut content)) = unless_missing(self.open(path))? else { return Ok(None) };
        if !matches!(metadata.kind(), Some(Kind::File | Kind::Link)) {
            return Ok(None);
        }
        let mut digester = Digester::new(metadata.size);
        let complete = self.read(&mut content, metadata.size, |piece| {
            digester.update(piece);
            io::Result::Ok(())
        })?;
        Ok(complete.then(|| digester.finish()))
    }
}

pub enum Content {
    File(File),
    Link(Vec<u8>),
}

impl Content {
    /// Goes back to the start, and returns the metadata as it is now. A link cannot have changed.
    pub fn rewind(&mut self) -> io::Result<Option<Metadata>> {
        let Self::File(file) = self else { return Ok(None) };
        io::Seek::rewind(file)?;
        Ok(Some(fs::fstat(file)?.into()))
    }
}

fn checked(name: &[u8]) -> io::Result<&[u8]> {
    match name {
        b"" | b"." | b".." => Err(io::Error::other(format!("{:?} is not a file name", name.as_bstr()))),
        _ => Ok(name),
    }
}

pub fn unless_missing<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        other => other.map(Some),
    }
}

pub(crate) fn metadata_in(folder: BorrowedFd, name: &[u8]) -> io::Result<Metadata> {
    Ok(fs::statat(folder, name, AtFlags::SYMLINK_NOFOLLOW)?.into())
}

pub(crate) fn open_folder(parent: BorrowedFd, name: &[u8], access: Access) -> io::Result<OwnedFd> {
    match access {
        Access::Read => {}
        Access::Force => {
            let Some(folder) = unless_missing(open_folder(parent, name, Access::Unlock))? else {
                return remove_all(parent, name).and_then(|()| open_folder(parent, name, Access::Create));
            };
            return Ok(folder);
        }
        Access::Unlock => {
            let metadata = metadata_in(parent, name)?;
            if metadata.kind() == Some(Kind::Folder) && metadata.mode & 0o700 != 0o700 {
                // If it is another user's folder, the open or the write that follows says so.
                let mode = Mode::from_raw_mode(metadata.mode as _) | Mode::RWXU;
                _ = fs::chmodat(parent, name, mode, AtFlags::empty());
            }
        }
        Access::Create => match fs::mkdirat(parent, name, Mode::from_raw_mode(0o777)) {
            Ok(()) | Err(Errno::EXIST) => {}
            Err(error) => return Err(error.into()),
        },
    }
    match fs::openat(parent, name, OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC, Mode::empty()) {
        Err(Errno::NOTDIR | Errno::LOOP | Errno::MLINK) => Err(io::ErrorKind::NotFound.into()),
        other => Ok(other?),
    }
}

pub(crate) fn names_in(folder: BorrowedFd) -> io::Result<Vec<Vec<u8>>> {
    let names = fs::Dir::read_from(folder)?.map(|entry| Ok(entry?.file_name().to_bytes().to_vec()));
    names.filter(|name| !matches!(name.as_deref(), Ok(b"." | b".."))).collect()
}

/// Removes whatever has this name, read-only folders included.
pub(crate) fn remove_all(parent: BorrowedFd, name: &[u8]) -> io::Result<()> {
    let Some(folder) = unless_missing(open_folder(parent, name, Access::Unlock))? else {
        return unless_missing(fs::unlinkat(parent, name, AtFlags::empty()).map_err(Into::into)).map(drop);
    };
    for child in names_in(folder.as_fd())? {
        remove_all(folder.as_fd(), &child)?;
    }
    Ok(fs::unlinkat(parent, name, AtFlags::REMOVEDIR)?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_path_leads_out_of_the_root() {
        let outer = tempfile::tempdir().unwrap();
        let root = outer.path().join("root");
        std::fs::create_dir(&root).unwrap();
        std::fs::write(outer.path().join("secret"), "x").unwrap();
        std::os::unix::fs::symlink("..", root.join("up")).unwrap();
        for access in [Access::Read, Access::Unlock, Access::Create] {
            let mut cursor = Cursor::new(&root, access).unwrap();
            for path in ["../secret", "up/secret", "/etc/passwd", "up/..", "./x", ""] {
                assert!(cursor.locate(path.as_bytes()).is_err(), "{path}");
            }
        }
    }
}
