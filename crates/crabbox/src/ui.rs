//! Everything that Crabbox itself prints.

use std::fmt::Display;
use std::io::{self, IsTerminal};
use std::os::fd::BorrowedFd;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

use crabbox_core::{Context, Error, ErrorKind, Result};
use crabbox_runner::locked;
use indicatif::{ProgressBar, ProgressDrawTarget, ProgressStyle};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::Errno;
use rustix::stdio::{stderr, stdout};

/// A step that is quicker than this shows no progress.
const NOTICEABLE: Duration = Duration::from_millis(200);

#[derive(Clone)]
pub struct Ui {
    pub is_terminal: bool,
    progress: Arc<Mutex<Option<ProgressBar>>>,
    /// Whether the command's output left the line that standard error shows unfinished.
    is_mid_line: Arc<AtomicBool>,
    shows_stdout: bool,
    is_muted: bool,
}

/// Unbuffered, and patient with a descriptor that another process made non-blocking.
fn write(stream: BorrowedFd, mut bytes: &[u8]) -> io::Result<()> {
    while !bytes.is_empty() {
        match rustix::io::write(stream, bytes) {
            Ok(written) => bytes = &bytes[written..],
            Err(Errno::AGAIN | Errno::INTR) => _ = poll(&mut [PollFd::new(&stream, PollFlags::OUT)], None),
            Err(cause) => return Err(cause.into()),
        }
    }
    Ok(())
}

/// Prints a result. A reader that has seen enough is no failure.
pub fn print(text: impl AsRef<[u8]>) -> Result<()> {
    match write(stdout(), text.as_ref()) {
        Err(cause) if cause.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        written => written.context(ErrorKind::Other, || "write to standard output"),
    }
}

pub fn print_json(value: &impl serde::Serialize) -> Result<()> {
    print(serde_json::to_string_pretty(value).context(ErrorKind::Other, || "write JSON")? + "\n")
}

pub fn print_lines(lines: impl IntoIterator<Item = String>) -> Result<()> {
    print(lines.into_iter().map(|line| printable(line) + "\n").collect::<String>())
}

/// Keeps a file name or a config value from steering the terminal.
pub fn printable(text: impl Display) -> String {
    let escape = |c: char| if c.is_control() { c.escape_default().to_string() } else { c.into() };
    let text = text.to_string();
    if text.contains(char::is_control) { text.chars().map(escape).collect() } else { text }
}

impl Ui {
    pub fn new() -> Self {
        let file = |stream| rustix::fs::fstat(stream).ok().map(|status| (status.st_dev, status.st_ino));
        Self {
            is_terminal: io::stderr().is_terminal(),
            progress: Arc::default(),
            is_mid_line: Arc::default(),
            shows_stdout: file(stdout()) == file(stderr()),
            is_muted: false,
        }
    }

    /// One that gives no warnings, for work that has given them before.
    pub fn muted(&self) -> Self {
        Self { is_muted: true, ..self.clone() }
    }

    pub fn line(&self, text: impl Display) {
        let mut lines = String::from(if self.is_mid_line.swap(false, Relaxed) { "\n" } else { "" });
        lines.extend(text.to_string().lines().map(|line| printable(line) + "\n"));
        let show = || _ = write(stderr(), lines.as_bytes());
        match &*locked(&self.progress) {
            Some(bar) => bar.suspend(show),
            None => show(),
        }
    }

    pub fn warn(&self, text: impl Display) {
        if !self.is_muted {
            self.line(format!("warning: {text}"));
        }
    }

    /// Prints the final error, and returns the exit status for it.
    pub fn error(&self, error: &Error) -> u8 {
        self.end_progress();
        self.line(error);
        error.kind.exit_code()
    }

    /// Says, on a terminal, what is being waited for.
    pub fn progress(&self, step: impl Display) {
        if !self.is_terminal {
            return;
        }
        let start = || {
            let progress = Arc::clone(&self.progress);
            thread::spawn(move || {
                thread::sleep(NOTICEABLE);
                if let Some(bar) = &*locked(&progress) {
                    bar.set_draw_target(ProgressDrawTarget::stderr());
                    bar.enable_steady_tick(Duration::from_millis(100));
                }
            });
            let style = ProgressStyle::with_template("{spinner} {wide_msg} {elapsed}");
            ProgressBar::hidden().with_style(style.expect("the template is valid"))
        };
        locked(&self.progress).get_or_insert_with(start).set_message(printable(step));
    }

    pub fn end_progress(&self) {
        if let Some(bar) = locked(&self.progress).take() {
            bar.finish_and_clear();
        }
    }

    pub fn command_stdout(&self, bytes: &[u8]) -> io::Result<()> {
        if self.shows_stdout {
            self.is_mid_line.store(!bytes.ends_with(b"\n"), Relaxed);
        }
        write(stdout(), bytes)
    }

    pub fn command_stderr(&self, bytes: &[u8]) -> io::Result<()> {
        self.is_mid_line.store(!bytes.ends_with(b"\n"), Relaxed);
        write(stderr(), bytes)
    }
}

pub fn or_dash(text: &str) -> &str {
    if text.is_empty() { "-" } else { text }
}
