//! Connecting our streams to the command's.

use std::io::{self, IsTerminal};
use std::thread;

use crabbox_core::{Context, ErrorKind, Result};
use crabbox_link::{Controller, Session};
use crabbox_runner::wire::{Control, Event, Streams, WindowSize};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::Errno;
use rustix::stdio::{stderr, stdin, stdout};
use signal_hook::consts::SIGWINCH;
use signal_hook::iterator::Signals;

use super::report::Phases;
use super::stop::{Reason, Stopper};
use crate::args::Run;
use crate::ui::Ui;

pub fn wanted(arguments: &Run) -> Streams {
    if arguments.tty { Streams::Terminal(window_size()) } else { Streams::Pipes { input: arguments.stdin } }
}

fn window_size() -> WindowSize {
    let sizes = [stdout(), stderr(), stdin()].map(rustix::termios::tcgetwinsize);
    let size = sizes.into_iter().flatten().find(|size| size.ws_col > 0);
    size.map_or(WindowSize { rows: 24, columns: 80 }, |size| WindowSize {
        rows: size.ws_row,
        columns: size.ws_col,
    })
}

/// Returns the command's status.
pub fn relay(
    session: &mut Session,
    controller: Controller,
    arguments: &Run,
    stopper: &Stopper,
    ui: &Ui,
    phases: &mut Phases,
) -> Result<u8> {
    let is_interactive = arguments.tty && io::stdin().is_terminal();
    if is_interactive {
        stopper.make_terminal_raw();
    }
    if arguments.tty {
        let mut resizes = Signals::new([SIGWINCH]).context(ErrorKind::Other, || "listen for resizes")?;
        let controller = controller.clone();
        // The first one covers a resize during the sync.
        let resize = move |_| controller.send(Control::Resize(window_size()));
        thread::spawn(move || [SIGWINCH].into_iter().chain(resizes.forever()).for_each(resize));
    }
    if arguments.stdin || is_interactive {
        let ui = ui.clone();
        thread::spawn(move || feed(&controller, &ui));
    } else if arguments.tty {
        controller.send(Control::EndOfInput);
    }
    let mut failure = None;
    loop {
        let written = match session.next_event()? {
            Event::Exited(status) => {
                let written = failure.map_or(Ok(status), Err);
                return written.context(ErrorKind::Other, || "write the command's output");
            }
            Event::LoginSkipped => {
                ui.warn("the runner's login files did not return, so the command runs without them");
                continue;
            }
            Event::Stdout(bytes) => ui.command_stdout(&bytes).map(|()| (0, bytes)),
            Event::Stderr(bytes) => ui.command_stderr(&bytes).map(|()| (1, bytes)),
        };
        match written {
            Ok((stream, bytes)) if arguments.timing_json => phases.read(stream, &bytes),
            Ok(_) => {}
            Err(cause) => {
                failure = failure.or(Some(cause).filter(|cause| cause.kind() != io::ErrorKind::BrokenPipe));
                stopper.stop(Reason::OutputClosed);
            }
        }
    }
}

fn feed(controller: &Controller, ui: &Ui) {
    let mut buffer = vec![0; 256 << 10];
    loop {
        match rustix::io::read(stdin(), &mut buffer[..]) {
            Ok(0) => break,
            Ok(length) => controller.send(Control::Input(buffer[..length].into())),
            Err(Errno::AGAIN | Errno::INTR) => _ = poll(&mut [PollFd::new(&stdin(), PollFlags::IN)], None),
            Err(cause) => break ui.warn(format!("cannot read standard input: {cause}")),
        }
    }
    controller.send(Control::EndOfInput);
}
