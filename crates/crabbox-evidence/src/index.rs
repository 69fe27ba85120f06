//! The order of the runs, and just enough of each to filter and prune them without opening their records.
//!
//! A run has an entry when it begins and another when it ends. Each is a line of one width, appended in one write.

use std::collections::HashMap;
use std::ops::Range;

use crabbox_core::id;

use crate::record::{Record, State};

pub(crate) const WIDTH: usize = 34;
const ID: Range<usize> = 0..12;
const STATE: usize = 12;
const KIBIBYTES: Range<usize> = 13..17;
const KEYS: usize = 17;

/// A short hash, so a match must be checked against the record.
pub(crate) type Key = [u8; 4];

#[derive(Clone, Copy)]
pub(crate) enum Field {
    Lease,
    Slug,
    Owner,
    Org,
}

pub(crate) fn key(text: &str) -> Key {
    let hash = id::fingerprint(&[text.as_bytes()]);
    std::array::from_fn(|position| hash.as_bytes()[position])
}

#[derive(Clone, Copy)]
pub(crate) struct Entry<'a>(pub &'a [u8; WIDTH]);

impl Entry<'_> {
    pub fn encode(record: &Record, state: State, bytes: u64) -> Vec<u8> {
        let (id, state) = (record.run_id.trim_start_matches("run_"), &state.name()[..1]);
        let start = format!("{id}{state}{:04x}", bytes.div_ceil(1024).min(0xffff));
        let keys = [&record.lease_id, &record.slug, &record.owner, &record.org].map(|text| key(text));
        [start.as_bytes(), keys.as_flattened(), b"\n"].concat()
    }

    pub fn run_id(self) -> String {
        format!("run_{}", String::from_utf8_lossy(&self.0[ID]))
    }

    pub fn is(self, state: State) -> bool {
        self.0[STATE] == state.name().as_bytes()[0]
    }

    pub fn bytes(self) -> u64 {
        let digits = str::from_utf8(&self.0[KIBIBYTES]).unwrap_or_default();
        u64::from_str_radix(digits, 16).unwrap_or(0) * 1024
    }

    pub fn has(self, field: Field, key: Key) -> bool {
        self.0[KEYS + field as usize * key.len()..].first_chunk() == Some(&key)
    }
}

/// Newest first. What a full disk cut short has no line end, and is skipped.
pub(crate) fn entries(mut index: &[u8]) -> impl Iterator<Item = Entry<'_>> {
    std::iter::from_fn(move || {
        loop {
            let (before, entry) = index.split_last_chunk()?;
            if entry[WIDTH - 1] == b'\n' {
                index = before;
                return Some(Entry(entry));
            }
            index = &index[..index.len() - 1];
        }
    })
}

/// Each run's first entry with its last, if it has ended. The run that began last comes first.
pub(crate) fn runs<'a>(
    entries: impl Iterator<Item = Entry<'a>>,
) -> impl Iterator<Item = (Entry<'a>, Option<Entry<'a>>)> {
    let mut ends = HashMap::new();
    entries.filter_map(move |entry| {
        if entry.is(State::Running) {
            return Some((entry, ends.remove(&entry.0[ID])));
        }
        ends.entry(&entry.0[ID]).or_insert(entry);
        None
    })
}
