//! Incoming files wait in a folder of their own, so that a broken transfer changes nothing.
//!
//! Files for new folders are laid out as they will be, so such a folder moves in with one rename however
//! full it is. The others are numbered, which spares making their folders twice.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Seek, SeekFrom, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::path::{Path, PathBuf};

use bstr::{BStr, BString, ByteSlice};
use rustix::fs::{self, Mode, OFlags};
use rustix::io::Errno;

use crate::folder::{
    Access, Content, Cursor, metadata_in, names_in, open_folder, remove_all, unless_missing,
};
use crate::frame::garbled;
use crate::git::{IndexRecipe, pack_paths};
use crate::tree::{Digester, Entry, Kind, Tree, ancestors};
use crate::wire::Change;

const LAID_OUT: &[u8] = b"new";
/// Past this many replaced files, their folders are too close together for reading ahead to matter.
const MOST_READ_AHEAD: usize = 1000;
const LONGEST_LINK: u64 = 1 << 16;

pub(crate) struct Stage {
    folder: PathBuf,
    cursor: Cursor,
    /// Where the numbered files go.
    numbered: BTreeMap<BString, usize>,
    count: usize,
    announced: usize,
    incoming: Option<Incoming>,
    /// How the tree will change.
    pub edits: BTreeMap<BString, Option<Entry>>,
    /// Whether any of it has come from a file in the workspace.
    pub has_copied: bool,
    /// Stems and files.
    pub packs: Vec<(BString, Vec<BString>)>,
    pub indexes: Vec<IndexRecipe>,
}

struct Incoming {
    path: BString,
    entry: Entry,
    missing: u64,
    digester: Digester,
    file: Option<File>,
    link_target: Vec<u8>,
}

impl Stage {
    pub fn create(folder: &Path) -> io::Result<Self> {
        std::fs::create_dir(folder)?;
        let cursor = Cursor::new(folder, Access::Create)?.one_deeper();
        Ok(Self {
            folder: folder.into(),
            cursor,
            numbered: BTreeMap::new(),
            count: 0,
            announced: 0,
            incoming: None,
            edits: BTreeMap::new(),
            has_copied: false,
            packs: Vec::new(),
            indexes: Vec::new(),
        })
    }

    pub fn accept(&mut self, change: Change, tree: &Tree, workspace: &mut Cursor) -> io::Result<()> {
        match (change, self.incoming.take()) {
            (Change::Data(bytes), Some(incoming)) => return self.receive(incoming, bytes),
            (Change::Copy { from, offset, length }, Some(incoming)) => {
                self.incoming = Some(incoming);
                self.has_copied = true;
                let copied = self.copy(workspace, from, offset, length);
                return copied.map_err(|error| {
                    if error.kind() == io::ErrorKind::NotFound { overtaken() } else { at(from, error) }
                });
            }
            (Change::Again(from), Some(incoming)) => {
                let (mut stage, length) =
                    (Cursor::new(&self.folder, Access::Read)?.one_deeper(), incoming.missing);
                self.incoming = Some(incoming);
                return self.copy(&mut stage, &self.staged(from), 0, length).map_err(|error| at(from, error));
            }
            (Change::Data(_) | Change::Copy { .. } | Change::Again(_), None) | (_, Some(_)) => {
                return Err(garbled("content out of place"));
            }
            (Change::Remove(path), _) => self.edit(path, None),
            (Change::Abandon(path), _) => self.edit(path, Some(Entry::default())),
            (Change::Write { path, kind, permissions, size }, _) => {
                let entry = Entry { kind, permissions, size, ..Entry::default() };
                let has_folder = || ancestors(path).next_back().is_some_and(|folder| tree.has_below(folder));
                if kind != Kind::Folder
                    && !self.edits.contains_key(path)
                    && (tree.get(path).is_some() || has_folder())
                {
                    self.number(path);
                }
                let file = self.begin(path, &entry).map_err(|error| at(path, error))?;
                let (path, digester) = (path.to_owned(), Digester::new(size));
                let incoming =
                    Incoming { path, entry, missing: size, digester, file, link_target: Vec::new() };
                return self.receive(incoming, b"");
            }
            (Change::Pack { stem, files }, _) => {
                for path in pack_paths(stem) {
                    self.edits.insert(path, Some(Entry::of_kind(Kind::Pack)));
                }
                self.packs.push((stem.to_owned(), files.into_iter().map(BStr::to_owned).collect()));
            }
            (Change::Index { digest, recipe }, _) => {
                self.edits
                    .insert(recipe.git_path("index"), Some(Entry { digest, ..Entry::of_kind(Kind::Index) }));
                self.indexes.push(recipe.into_owned());
            }
        }
        Ok(())
    }

    /// If the source has changed meanwhile, the digest shows it and the commit is refused.
    fn copy(&mut self, workspace: &mut Cursor, from: &[u8], offset: u64, length: u64) -> io::Result<()> {
        let (_, mut content) = workspace.open(from)?;
        if let Content::File(file) = &mut content {
            file.seek(SeekFrom::Start(offset))?;
        }
        let receive = |piece: &[u8]| {
            let incoming = self.incoming.take().ok_or_else(|| garbled("more content than announced"))?;
            self.receive(incoming, piece)
        };
        workspace.read(&mut content, length, receive).map(drop)
    }

    fn edit(&mut self, path: &BStr, entry: Option<Entry>) {
        self.edits.insert(path.to_owned(), entry);
    }

    fn number(&mut self, path: &BStr) {
        self.count += 1;
        self.numbered.insert(path.into(), self.count);
    }

    fn staged(&self, path: &[u8]) -> Vec<u8> {
        self.numbered
            .get(path.as_bstr())
            .map_or_else(|| [LAID_OUT, b"/", path].concat(), |number| number.to_string().into())
    }

    fn begin(&mut self, path: &BStr, entry: &Entry) -> io::Result<Option<File>> {
        let staged = self.staged(path);
        let (folder, name) = self.cursor.locate(&staged)?;
        if self.edits.contains_key(path) {
            remove_all(folder, name)?;
        }
        match entry.kind {
            Kind::Link if entry.size > LONGEST_LINK => Err(garbled("an endless link")),
            Kind::Link => Ok(None),
            Kind::Folder => open_folder(folder, name, Access::Create).map(|_| None),
            Kind::File => self.create_file(path, entry.permissions).map(Some),
            _ => self.create_file(path, 0o644).map(Some),
        }
    }

    /// For a file that the runner makes by itself.
    pub fn create_own(&mut self, path: &BStr) -> io::Result<File> {
        self.number(path);
        self.create_file(path, 0o644)
    }

    /// Has the disk fetch the folders of the files that have just been numbered, so that `place` need not wait for each in turn.
    pub fn read_ahead(&mut self, root: &Path) {
        let (root, known) = (root.to_owned(), std::mem::replace(&mut self.announced, self.count));
        if self.count <= MOST_READ_AHEAD && self.count - known > 1 {
            let fresh = Vec::from_iter(
                self.numbered.iter().filter(|(_, it)| **it > known).map(|(path, _)| path.clone()),
            );
            std::thread::spawn(move || {
                let mut cursor = Cursor::new(&root, Access::Read).ok()?;
                fresh.iter().try_for_each(|path| {
                    fs::Dir::read_from(cursor.locate(path).ok()?.0).ok()?.next().map(drop)
                })
            });
        }
    }

    /// Moves what is staged into the workspace. What that replaces may be left in the stage.
    pub fn place(&mut self, root: &Path) -> io::Result<()> {
        let stage = File::open(&self.folder)?;
        if let Some(laid_out) = unless_missing(open_folder(stage.as_fd(), LAID_OUT, Access::Read))? {
            merge(laid_out.as_fd(), File::open(root)?.as_fd())?;
            remove_all(stage.as_fd(), LAID_OUT)?;
        }
        let mut workspace = Cursor::new(root, Access::Force)?;
        for (path, number) in std::mem::take(&mut self.numbered) {
            let (from, staged) = (stage.as_fd(), number.to_string());
            let mut step = || {
                let (to, name) = workspace.locate(&path)?;
                // On ext4, replacing by a plain rename waits for the disk. A restart is checked for anyway.
                #[cfg(any(target_os = "linux", target_os = "macos"))]
                if fs::renameat_with(from, &staged, to, name, fs::RenameFlags::EXCHANGE).is_ok() {
                    return Ok(());
                }
                fs::renameat(from, &staged, to, name).or_else(|_| {
                    remove_all(to, name).and_then(|()| Ok(fs::renameat(from, &staged, to, name)?))
                })
            };
            step().map_err(|error| at(&path, error))?;
        }
        Ok(())
    }

    fn create_file(&mut self, path: &[u8], permissions: u16) -> io::Result<File> {
        let staged = self.staged(path);
        let (folder, name) = self.cursor.locate(&staged)?;
        let mode = Mode::from_raw_mode((permissions & 0o777).into());
        match fs::openat(folder, name, OFlags::RDWR | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC, mode) {
            Ok(file) => Ok(fs::fchmod(&file, mode).map(|()| file.into())?),
            Err(Errno::EXIST) => {
                Err(io::Error::other("the runner's disk cannot tell it from another synced name"))
            }
            Err(error) => Err(error.into()),
        }
    }

    fn receive(&mut self, mut incoming: Incoming, bytes: &[u8]) -> io::Result<()> {
        let missing = incoming.missing.checked_sub(bytes.len() as u64);
        incoming.missing = missing.ok_or_else(|| garbled("more content than announced"))?;
        incoming.digester.update(bytes);
        match &mut incoming.file {
            Some(file) => file.write_all(bytes).map_err(|error| at(&incoming.path, error))?,
            None => incoming.link_target.extend(bytes),
        }
        if incoming.missing > 0 {
            self.incoming = Some(incoming);
            return Ok(());
        }
        let Incoming { path, mut entry, digester, link_target, .. } = incoming;
        if entry.kind == Kind::Link {
            let staged = self.staged(&path);
            let (folder, name) = self.cursor.locate(&staged)?;
            fs::symlinkat(link_target, folder, name).map_err(|error| at(&path, error.into()))?;
        }
        if matches!(entry.kind, Kind::File | Kind::Link) {
            entry.digest = digester.finish();
        }
        self.edits.insert(path, Some(entry));
        Ok(())
    }
}

/// Moves everything in `from` into `to`, replacing whatever is in the way. Folders are merged.
fn merge(from: BorrowedFd, to: BorrowedFd) -> io::Result<()> {
    for name in names_in(from)? {
        let name = name.as_slice();
        let is_folder = |parent| {
            io::Result::Ok(unless_missing(metadata_in(parent, name))?.map(|m| m.kind() == Some(Kind::Folder)))
        };
        let step = || {
            match (is_folder(from)?, is_folder(to)?) {
                (Some(true), Some(true)) => {
                    let (from, to) =
                        (open_folder(from, name, Access::Read)?, open_folder(to, name, Access::Unlock)?);
                    return merge(from.as_fd(), to.as_fd());
                }
                (Some(true), Some(false)) | (_, Some(true)) => remove_all(to, name)?,
                _ => {}
            }
            Ok(fs::renameat(from, name, to, name)?)
        };
        step().map_err(|error| at(name, error))?;
    }
    Ok(())
}

/// A sync that starts over will find the change.
pub(crate) fn overtaken() -> io::Error {
    io::Error::new(io::ErrorKind::Interrupted, "a file has changed there meanwhile")
}

pub(crate) fn at(path: &[u8], error: io::Error) -> io::Error {
    io::Error::new(error.kind(), format!("{}: {error}", path.as_bstr()))
}
