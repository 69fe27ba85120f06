//! A `.tar.gz` that appears under its name only once it is whole.

use std::collections::HashSet;
use std::ffi::OsStr;
use std::io::{BufWriter, Read};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use crabbox_core::Result;
use flate2::Compression;
use flate2::write::GzEncoder;
use tempfile::NamedTempFile;

use super::destination::{cannot_write, draft_in, folder_of};

pub struct Archive {
    path: PathBuf,
    builder: tar::Builder<BufWriter<GzEncoder<NamedTempFile>>>,
    names: HashSet<Vec<u8>>,
}

impl Archive {
    /// The draft lies in `folder`, and the archive will at `name` below that.
    pub fn new(folder: &Path, name: &str) -> Result<Self> {
        let draft = GzEncoder::new(cannot_write(draft_in(folder), folder)?, Compression::fast());
        Ok(Self {
            path: folder.join(name),
            builder: tar::Builder::new(BufWriter::new(draft)),
            names: HashSet::new(),
        })
    }

    /// It holds only plain files, each once, and refuses a name that would lead out of it.
    pub fn add(&mut self, name: &[u8], is_program: bool, size: u64, content: impl Read) -> Result<()> {
        if !self.names.insert(name.into()) {
            return Ok(());
        }
        let mut header = tar::Header::new_gnu();
        header.set_size(size);
        header.set_mode(if is_program { 0o755 } else { 0o644 });
        header.set_mtime(crabbox_evidence::now() / 1000);
        cannot_write(self.builder.append_data(&mut header, OsStr::from_bytes(name), content), &self.path)
    }

    /// Returns its path and size.
    pub fn finish(self) -> Result<(PathBuf, u64)> {
        let Self { path, builder, .. } = self;
        let finish = || {
            folder_of(&path)?;
            let file = builder.into_inner()?.into_inner()?.finish()?.persist(&path)?;
            Ok(file.metadata()?.len())
        };
        cannot_write(finish(), &path).map(|size| (path, size))
    }
}
