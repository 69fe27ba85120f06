//! `HEAD` and the refs beside it.

use std::collections::BTreeMap;

use bstr::{BString, ByteSlice};
use crabbox_core::Result;
use gix_hash::ObjectId;

use super::{Checkout, parse_id, parse_ids};

#[derive(Debug, Default, PartialEq)]
pub(crate) struct Refs {
    /// `None` before the first commit.
    pub head: Option<ObjectId>,
    /// The full name of the current branch. `None` when detached.
    pub branch: Option<BString>,
    /// What `origin/HEAD` points to.
    pub origin_head: Option<BString>,
    pub all: BTreeMap<BString, ObjectId>,
}

impl Refs {
    pub fn read(checkout: &Checkout) -> Result<Self> {
        let format = "--format=%(HEAD) %(objectname) %(refname) %(symref)";
        let listing =
            checkout.git(["for-each-ref", format, "refs/heads", "refs/remotes", "refs/tags"]).output()?;
        let mut refs = Self::default();
        for line in listing.lines() {
            let fields: Vec<_> = line.get(2..).unwrap_or_default().split_str(" ").collect();
            let &[id, name, target] = &fields[..] else { continue };
            let id = parse_id(id)?;
            if line.starts_with(b"*") {
                (refs.head, refs.branch) = (Some(id), Some(name.into()));
            }
            if name == b"refs/remotes/origin/HEAD" && !target.is_empty() {
                refs.origin_head = Some(target.into());
            }
            refs.all.insert(name.into(), id);
        }
        if refs.head.is_none() {
            refs.head = checkout.commit("HEAD")?;
        }
        if refs.head.is_none() {
            refs.branch = Some(checkout.git(["symbolic-ref", "HEAD"]).output()?.trim_ascii().into());
        }
        Ok(refs)
    }

    pub fn short_branch(&self) -> Option<&[u8]> {
        self.branch.as_ref()?.strip_prefix(b"refs/heads/")
    }
}

impl Checkout {
    pub(crate) fn commit(&self, revision: &str) -> Result<Option<ObjectId>> {
        let commit = format!("{revision}^{{commit}}");
        Ok(parse_ids(&self.git(["rev-parse", "--quiet", "--verify", "--end-of-options", &commit]).answer()?)?
            .pop())
    }
}
