//! The lease engine: acquiring, using and releasing machines, with claim files as its journal.
//!
//! Three rules keep a machine from leaking and a stranger's from being deleted:
//! the intent is on disk before a create, a create whose outcome is unknown is looked up and not resent,
//! and only the immutable id that a claim is bound to is ever deleted.

mod access;
mod acquire;
mod claim;
mod held;
mod release;
mod route;
mod sizes;
mod store;
mod tally;
mod warden;

pub use acquire::Order;
pub use claim::{Claim, Release};
pub use held::Held;
pub use release::Released;
pub use store::{Leases, Problem};
pub use tally::Tally;
pub use warden::WARDEN_ARGUMENT;
