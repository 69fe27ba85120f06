//! What a run leaves on this machine: its record, its files, and proof that it passed.

mod archive;
mod bundle;
mod collect;
mod destination;
mod plan;
mod proof;
mod recording;

pub use self::destination::append;
pub use self::destination::discard_drafts;
pub use self::plan::Plan;
pub use self::recording::{Artifact, Recording};
