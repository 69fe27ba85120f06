//! The helper that runs on the runner, and everything that both ends of its stream must agree on.

pub mod command;
pub mod folder;
mod forward;
pub mod frame;
pub mod git;
mod gzip;
pub mod ledger;
mod lock;
pub mod parallel;
mod run;
mod serve;
mod stage;
pub mod stamp;
mod strays;
mod survey;
pub mod tree;
pub mod watch;
pub mod wire;
mod workspace;

pub use run::FRAME_COST;
pub use serve::serve;

/// Locks a mutex. A panic elsewhere leaves none of ours in a broken state.
pub fn locked<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}

/// Lets a pipe hold more once a piece this long passes, so that its ends take turns less often.
///
/// Not from the start, because all of a user's pipes share one allowance. Anything else is left as it is.
pub fn widen_pipe(_pipe: impl std::os::fd::AsFd, piece: usize, is_wide: &mut bool) {
    if piece >= 32 << 10 && !std::mem::replace(is_wide, true) {
        #[cfg(target_os = "linux")]
        let _ = rustix::pipe::fcntl_setpipe_size(_pipe, 1 << 20);
    }
}
