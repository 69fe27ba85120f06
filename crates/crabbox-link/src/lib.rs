//! Reaching a runner, and having it hold a tree and run a command.
//!
//! A client hands a `Job` to the *link*, which keeps the connection, the scan and the ledger between
//! runs. The link is a background process, or else a thread. Once the command has started, the client
//! reads the runner's stream itself, and connects again by itself if that breaks.
//!
//! The link always speaks the helper's protocol. Where no helper fits, a thread on this side answers in
//! its place and drives the runner's shell.

mod access;
mod archive;
mod client;
mod connection;
mod follow;
mod gather;
mod job;
mod keeper;
mod launch;
mod plain;
mod record;
mod server;
mod session;
mod ssh;
mod transport;

pub use archive::{Site, keep_notes};
pub use client::{Client, Outcome, cache_folder, dismiss, is_linked};
pub use follow::{Controller, Following, Happening};
pub use gather::{Found, MOST_GATHERED_BYTES, Wanted, starting_line};
pub use job::{Job, Notice, ROOT_VARIABLE, Sync, Synced, Task};
pub use launch::Place;
pub use server::{LINK_ARGUMENT, close_inherited_files, serve};
pub use ssh::{CHANGED_HOST_KEY, Ssh, SshTarget};
pub use transport::{Address, Container, Transport};
