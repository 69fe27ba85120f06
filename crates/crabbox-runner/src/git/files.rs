//! The files in `.git` that the runner makes by itself during a commit: packs of synced files, and indexes.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::{Mutex, RwLock};
use std::thread::{self, JoinHandle};

use bstr::{BStr, BString, ByteSlice};

use super::large::{Stretch, seal};
use super::pack::write_pack;
use super::records::map_lazily;
use super::{IndexRecipe, Mapped, pack_paths};
use crate::folder::{Access, Content, Cursor};
use crate::stage::Stage;
use crate::stamp::{Metadata, Stamp};
use crate::tree::Tree;
use crate::{locked, parallel};

/// Shared by the threads that work out checksums, so that the helper can wait for them before it exits.
pub(crate) static SEALING: RwLock<()> = RwLock::new(());

#[derive(Default)]
pub(crate) struct GitFiles {
    /// Large indexes with no checksum yet, each with whether that is a SHA-256.
    unsealed: Vec<(BString, File, bool)>,
    /// The large indexes that this helper has written.
    sealed: HashMap<BString, JoinHandle<io::Result<Sealed>>>,
}

struct Sealed {
    file: File,
    stamp: Stamp,
    stretches: Vec<Stretch>,
}

/// An index that an earlier commit wrote.
pub(crate) struct Earlier {
    bytes: Mapped,
    sealed: Option<Sealed>,
}

impl GitFiles {
    /// For each recipe, the index that it replaces, if that is as it was written.
    pub fn intact_indexes(
        &mut self,
        root: &Path,
        tree: &Tree,
        recipes: &[IndexRecipe],
    ) -> Vec<Option<Earlier>> {
        let intact = |recipe: &IndexRecipe| {
            let path = recipe.git_path("index");
            let sealed = self.sealed.remove(&path).and_then(|sealing| sealing.join().ok()?.ok());
            let (metadata, Content::File(file)) = Cursor::new(root, Access::Read).ok()?.open(&path).ok()?
            else {
                return None;
            };
            let stamp = tree.get(&path)?.stamp.filter(|stamp| *stamp == metadata.index_stamp())?;
            let sealed = sealed.filter(|sealed| sealed.stamp == stamp && !metadata.has_other_names);
            Some(Earlier { bytes: map_lazily(&file).ok()?, sealed })
        };
        recipes.iter().map(intact).collect()
    }

    /// `rewritten` are the sorted paths that this commit has placed.
    ///
    /// The packs take longest, which leaves time for something `meanwhile`.
    pub fn make<T>(
        &mut self,
        root: &Path,
        tree: &Tree,
        stage: &mut Stage,
        earlier: Vec<Option<Earlier>>,
        rewritten: &[&BStr],
        meanwhile: impl FnOnce() -> io::Result<T>,
    ) -> io::Result<T> {
        let (recipes, packs) = (std::mem::take(&mut stage.indexes), std::mem::take(&mut stage.packs));
        let shared = Mutex::new(&mut *stage);
        let create = |path: &BString| locked(&shared).create_own(path.as_bstr());
        self.unsealed.clear();
        let done = thread::scope(|scope| {
            let packing = scope.spawn(|| {
                let mut cursor = Cursor::new(root, Access::Read)?;
                packs.into_iter().try_for_each(|(stem, files)| {
                    let [pack, index] = pack_paths(&stem);
                    let files: Vec<_> = files.iter().map(|path| path.as_bstr()).collect();
                    let contents = write_pack(create(&pack)?, &files, tree, &mut cursor)?;
                    create(&index)?.write_all(&contents)
                })
            });
            let mut cursor = Cursor::new(root, Access::Read)?;
            for (recipe, earlier) in recipes.iter().zip(earlier) {
                let (path, (bytes, sealed)) =
                    (recipe.git_path("index"), earlier.map(|it| (it.bytes, it.sealed)).unzip());
                let (own, stretches) = sealed.flatten().map(|it| (it.file, it.stretches)).unzip();
                let earlier =
                    (bytes.as_deref().unwrap_or_default(), stretches.as_deref().unwrap_or_default());
                let index =
                    recipe.render(tree, earlier, rewritten.iter().copied(), |path| cursor.metadata(path))?;
                if let Some((file, patches)) = own.and_then(|file| Some((file, index.patches()?))) {
                    drop(bytes);
                    patches.iter().try_for_each(|(offset, patch)| file.write_all_at(patch, *offset))?;
                    self.unsealed.push((path, file, recipe.sha256));
                } else if index.is_large() {
                    let file = create(&path)?;
                    index.write_unsealed(&file)?;
                    self.unsealed.push((path, file, recipe.sha256));
                } else {
                    index.write(create(&path)?)?;
                }
            }
            let done = meanwhile();
            parallel::join(packing).and(done)
        })?;
        stage.place(root).map(|()| done)
    }

    /// Once the indexes are stamped, has their checksums worked out in the background.
    pub fn seal(&mut self) {
        for (path, file, sha256) in self.unsealed.drain(..) {
            let sealing = thread::spawn(move || {
                let _sealing = SEALING.read();
                let stamp = Metadata::from(rustix::fs::fstat(&file)?).index_stamp();
                Ok(Sealed { stretches: seal(&file, sha256)?, file, stamp })
            });
            self.sealed.insert(path, sealing);
        }
    }
}
