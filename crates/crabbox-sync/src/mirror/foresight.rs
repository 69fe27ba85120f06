//! Reading the outermost repository's history and new trees while its files are still being sent.

use super::history::{History, Tips};
use super::packs::Packs;
use crate::git::Loose;
use crate::scan::Scan;
use crate::transfer::{Options, Transfer};

pub(crate) struct Foresight {
    pub(super) tips: Tips,
    pub(super) history: History,
    pub(super) warnings: Vec<String>,
    pub(super) packs: Packs,
    pub(super) loose: Loose,
}

impl Foresight {
    /// The work for another thread. It gives `None` after any failure, which reading in turn then reports.
    pub fn task<'a>(
        transfer: &Transfer,
        scan: &'a Scan,
        options: &'a Options,
    ) -> impl FnOnce() -> Option<Self> + use<'a> {
        let (repository, packs) = (&scan.repositories[0], Packs::held(transfer, scan, &scan.repositories[0]));
        move || {
            let (mut loose, mut warnings) = (Loose::of(&repository.checkout), Vec::new());
            let tips = Tips::choose(repository, options.base_ref.as_deref(), &mut Vec::new()).ok()?;
            let history = History::find(&repository.checkout, &tips, &mut warnings).ok()?;
            let is_new = |id: &_| !packs.objects.contains(id);
            let trees = history.commits.iter().map(|commit| commit.tree).filter(is_new);
            trees.map_while(|tree| loose.below(tree, is_new)).for_each(drop);
            Some(Self { tips, history, warnings, packs, loose })
        }
    }
}
