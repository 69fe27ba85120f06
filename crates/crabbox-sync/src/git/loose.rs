//! Reading the few objects that a new commit leaves unpacked, which is quicker than starting `git` for them.

use std::io::Read;
use std::path::PathBuf;

use bstr::ByteSlice;
use flate2::read::ZlibDecoder;
use gix_hash::ObjectId;
use gix_hashtable::hash_map::Entry;

use super::{Checkout, Object, TREE, parse_id};

/// Past this many bytes in all, Git does better with its deltas.
const BUDGET: u64 = 1 << 20;

type Listing = Vec<(Vec<u8>, Object)>;

pub(crate) struct Loose {
    folder: PathBuf,
    /// Each with its type's number in a pack.
    objects: gix_hashtable::HashMap<ObjectId, (u8, Vec<u8>)>,
    walked: gix_hashtable::HashMap<ObjectId, Listing>,
    decoder: ZlibDecoder<Box<dyn Read + Send>>,
    budget: u64,
}

impl Loose {
    pub fn of(checkout: &Checkout) -> Self {
        let (folder, decoder) =
            (checkout.common_folder.join("objects"), ZlibDecoder::new(Box::new(&[][..]) as _));
        Self { folder, objects: Default::default(), walked: Default::default(), decoder, budget: BUDGET }
    }

    /// `None` for whatever is better left to Git.
    pub fn read(&mut self, id: ObjectId) -> Option<(u8, &[u8])> {
        let (kind, content) = match self.objects.entry(id) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(unknown) => {
                let (hex, mut bytes) = (id.to_string(), Vec::with_capacity(4096));
                self.decoder
                    .reset(Box::new(std::fs::File::open(self.folder.join(&hex[..2]).join(&hex[2..])).ok()?));
                self.budget -= (&mut self.decoder).take(self.budget).read_to_end(&mut bytes).ok()? as u64;
                let (header, content) = bytes.split_once_str("\0")?;
                let is_named = |kind: &&str| header == format!("{kind} {}", content.len()).as_bytes();
                let kind = 1 + ["commit", "tree", "blob", "tag"].iter().position(is_named)?;
                unknown.insert((kind as u8, content.to_vec()))
            }
        };
        Some((*kind, content))
    }

    /// A commit's tree, and then its parents.
    pub fn commit(&mut self, id: ObjectId) -> Option<(ObjectId, Vec<ObjectId>)> {
        let mut lines = self.read(id)?.1.lines();
        let tree = parse_id(lines.next()?.strip_prefix(b"tree ")?).ok()?;
        Some((tree, lines.map_while(|line| parse_id(line.strip_prefix(b"parent ")?).ok()).collect()))
    }

    /// Everything `wanted` that a tree leads to through wanted trees. The answer for a tree is remembered.
    pub fn below(&mut self, root: ObjectId, wanted: impl Fn(&ObjectId) -> bool) -> Option<Listing> {
        if let Some(known) = self.walked.get(&root) {
            return Some(known.clone());
        }
        let (mut pending, mut found) = (vec![(Vec::new(), root)], Vec::new());
        while let Some((folder, tree)) = pending.pop() {
            for (name, object) in self.tree(tree, &wanted)? {
                let path = [&folder[..], &name].concat();
                // A tree that is named many times is read once, so the budget alone would not end this.
                self.budget = self.budget.checked_sub(path.len() as u64)?;
                pending.extend((object.mode == TREE).then(|| ([&path[..], b"/"].concat(), object.id)));
                found.push((path, object));
            }
        }
        self.walked.insert(root, found.clone());
        Some(found)
    }

    fn tree(&mut self, id: ObjectId, wanted: impl Fn(&ObjectId) -> bool) -> Option<Listing> {
        let ((_, mut rest), mut entries) = (self.read(id)?, Vec::new());
        while let Some(end) = rest.find_byte(0) {
            let head = rest.split_off(..=end)?;
            let id = ObjectId::try_from(rest.split_off(..id.as_bytes().len())?).ok()?;
            if wanted(&id) {
                let (mode, name) = head[..end].split_once_str(" ")?;
                entries.push((
                    name.into(),
                    Object { mode: u32::from_str_radix(mode.to_str().ok()?, 8).ok()?, id },
                ));
            }
        }
        Some(entries)
    }
}
