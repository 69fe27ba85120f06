//! One module for each command.

pub mod attach;
pub mod checkpoint;
pub mod config;
pub mod doctor;
pub mod evidence;
pub mod init;
pub mod job;
pub mod lease;
pub mod providers;
pub mod run;
mod sizes;
pub mod sync_plan;
pub mod team;
pub mod watch;
