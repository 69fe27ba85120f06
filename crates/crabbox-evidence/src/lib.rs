//! What runs leave behind: their history and logs, test results and signed receipts.
//!
//! Each format names its version. Within one, fields are only ever added, and unknown ones are ignored.

mod history;
mod index;
pub mod junit;
pub mod log;
mod mask;
pub mod receipt;
mod record;

pub use history::{Filter, History, Journal};
pub use mask::Mask;
pub use record::{Collection, Download, Record, State, now, timestamp};
