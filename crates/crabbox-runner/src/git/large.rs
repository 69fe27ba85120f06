//! A large index, whose cost must not fall on the run that changes a few of its entries.
//!
//! It is patched where it lies if no entry moves. Its checksum is zero, as with Git's `index.skipHash`,
//! until a thread has worked it out beside the command.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use bstr::BString;

use super::index::{checksum, id_length};
use super::records::{Records, map};

/// A smaller index is written and summed in about a millisecond.
pub const LARGE: usize = 2 << 20;
const RECORDS_A_STRETCH: u32 = 64;

/// Consecutive records, which need not be read to be kept.
pub struct Stretch {
    pub(super) first_name: BString,
    pub(super) length: usize,
    pub(super) count: u32,
}

/// Fills in the checksum, and returns the stretches that make up the file.
pub fn seal(file: &File, sha256: bool) -> io::Result<Vec<Stretch>> {
    let (modified, bytes) = (file.metadata()?.modified()?, map(file)?);
    let end = bytes.len().saturating_sub(id_length(sha256));
    let sum = checksum(sha256, [&bytes[..end]]);
    let mut stretches = Vec::new();
    for record in Records::new(&bytes, sum.len()).into_iter().flatten() {
        let open = stretches.pop_if(|last: &mut Stretch| last.count < RECORDS_A_STRETCH);
        let open = open.unwrap_or_else(|| Stretch { first_name: record.name.into(), length: 0, count: 0 });
        stretches.push(Stretch { length: open.length + record.bytes.len(), count: open.count + 1, ..open });
    }
    drop(bytes);
    file.write_all_at(&sum, end as u64)?;
    // Git distrusts entries that are as new as the index, and the ledger knows the index by this time.
    file.set_modified(modified)?;
    Ok(stretches)
}
