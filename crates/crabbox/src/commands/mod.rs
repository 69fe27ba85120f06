//! One module for each command.

pub mod attach;
pub mod config;
pub mod run;
pub mod sync_plan;
pub mod watch;
