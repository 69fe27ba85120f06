//! The lease engine: acquiring, using and releasing machines, with claim files as its journal.
//!
//! Three rules keep a machine from leaking and a stranger's from being deleted:
//! the intent is on disk before a create, a create whose outcome is unknown is looked up and not resent,
//! and only the immutable id that a claim is bound to is ever deleted.

mod access;
mod acquire;
mod checkpoint;
mod claim;
mod create;
mod garbage;
mod held;
mod outbox;
mod power;
mod release;
mod route;
mod sight;
pub mod steps;
mod store;
mod tally;
mod warden;

pub use acquire::Order;
pub use checkpoint::{Capturing, Checkpoint, Phase, Repo, Verdict};
pub use claim::{Claim, Release};
pub use held::Held;
pub use outbox::{COURIER_ARGUMENT, Errand};
pub use release::Released;
pub use sight::Sighting;
pub use store::{Leases, Problem, write_file};
pub use tally::Tally;
pub use warden::WARDEN_ARGUMENT;
