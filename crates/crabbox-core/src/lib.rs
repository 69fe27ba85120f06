//! What every part of Crabbox shares. Nothing here does I/O.

mod error;
pub mod id;
pub mod labels;
pub mod money;
pub mod settings;
pub mod shell;
pub mod units;

pub use error::{Context, Error, ErrorKind, Result};
