//! One module for each command.

pub mod config;
pub mod run;
pub mod sync_plan;
