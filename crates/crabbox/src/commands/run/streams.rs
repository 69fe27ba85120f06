//! Connecting our streams to the command's.

use std::io::{self, IsTerminal};
use std::thread;

use crabbox_core::{Context, ErrorKind, Result, units};
use crabbox_link::{Controller, Following, Happening};
use crabbox_runner::wire::{Control, Exit, Stream, Streams, WindowSize};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::Errno;
use rustix::stdio::{stderr, stdin, stdout};
use signal_hook::consts::SIGWINCH;
use signal_hook::iterator::Signals;

use super::notices::Notices;
use super::report::Report;
use super::stop::Stopper;
use crate::args::Run;
use crate::ui::Ui;

pub fn wanted(arguments: &Run) -> Streams {
    if arguments.tty { Streams::Terminal(window_size()) } else { Streams::Pipes }
}

fn window_size() -> WindowSize {
    let sizes = [stdout(), stderr(), stdin()].map(rustix::termios::tcgetwinsize);
    let size = sizes.into_iter().flatten().find(|size| size.ws_col > 0);
    size.map_or(WindowSize { rows: 24, columns: 80 }, |size| WindowSize {
        rows: size.ws_row,
        columns: size.ws_col,
    })
}

/// Passes our input and our window's size on, as far as the arguments ask for that.
pub fn connect_input(controller: &Controller, arguments: &Run, stopper: &Stopper, ui: &Ui) -> Result<()> {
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
        let (controller, ui) = (controller.clone(), ui.clone());
        thread::spawn(move || feed(&controller, &ui));
    } else if arguments.tty {
        controller.send(Control::EndOfInput);
    }
    Ok(())
}

/// Prints and records the command's output until it ends.
pub fn relay(
    command: &mut Following,
    ui: &Ui,
    notices: &Notices,
    report: &mut Report,
    on_closed_output: impl Fn(),
) -> Result<Exit> {
    let (mut failure, mut is_wide) = (None, false);
    loop {
        let (stream, bytes) = match command.next(&|notice| notices.show(notice))? {
            Happening::Output(stream, bytes) => (stream, bytes),
            Happening::Exited(exit, samples) => {
                report.recording.iter_mut().for_each(|recording| recording.note_exit(&samples));
                return failure
                    .map_or(Ok(exit), Err)
                    .context(ErrorKind::Other, || "write the command's output");
            }
            Happening::LoginSkipped => {
                ui.warn("the runner's login files did not return, so the command runs without them");
                continue;
            }
            Happening::Dropped(bytes) => {
                report.recording.iter_mut().for_each(|recording| recording.note_dropped_output());
                ui.warn(format!("the runner no longer has the first {} of the output", units::bytes(bytes)));
                continue;
            }
            Happening::Started | Happening::NeverStarted => continue,
        };
        crabbox_runner::widen_pipe(stdout(), bytes.len(), &mut is_wide);
        report.phases.iter_mut().for_each(|phases| phases.read(stream as usize, bytes));
        let captured = report.recording.as_mut().and_then(|recording| recording.capture(stream, bytes));
        let shown = captured.is_none().then_some(bytes.len());
        let written = captured.unwrap_or_else(|| match stream {
            Stream::Stdout => ui.command_stdout(bytes),
            Stream::Stderr => ui.command_stderr(bytes),
        });
        if let Some((recording, length)) = report.recording.as_mut().zip(shown) {
            recording.log(stream, command.buffer(), length);
        }
        if let Err(cause) = written {
            failure = failure.or(Some(cause).filter(|cause| cause.kind() != io::ErrorKind::BrokenPipe));
            on_closed_output();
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
