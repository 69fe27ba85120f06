//! The helper that runs on the runner, and everything that both ends of its stream must agree on.

pub mod command;
pub mod folder;
pub mod git;
pub mod ledger;
pub mod parallel;
mod serve;
mod stage;
pub mod stamp;
pub mod tree;
pub mod wire;
mod workspace;

pub use serve::serve;

/// Locks a mutex. A panic elsewhere leaves none of ours in a broken state.
pub fn locked<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}
