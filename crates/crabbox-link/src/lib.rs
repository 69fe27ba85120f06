//! Reaching a runner, and having it hold a tree and run a command.
//!
//! A `Session` always speaks the helper's protocol. Where no helper fits, a thread on this side
//! answers in its place and drives the runner's shell.

mod connection;
mod launch;
mod plain;
mod session;
mod ssh;
mod transport;
mod update;

pub use launch::Place;
pub use session::{Connecting, Controller, Notice, Session};
pub use ssh::{Ssh, SshTarget};
pub use transport::Transport;
pub use update::Update;
