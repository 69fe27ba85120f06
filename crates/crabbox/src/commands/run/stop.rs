//! Ending a run early: on a signal, or when nobody reads its output.

use std::sync::{Arc, Mutex};
use std::time::Duration;
use std::{process, thread};

use crabbox_core::{Context, ErrorKind, Result};
use crabbox_link::Controller;
use crabbox_runner::command::{OWN_GRACE, is_ignored};
use crabbox_runner::locked;
use crabbox_runner::wire::{Control, Signal};
use rustix::termios::{OptionalActions, Termios, tcgetattr, tcsetattr};
use signal_hook::consts::{SIGHUP, SIGINT, SIGPIPE, SIGQUIT, SIGTERM};
use signal_hook::iterator::Signals;

use crate::ui::Ui;

/// How long a command has to clean up after a signal from the user.
const USER_GRACE: Duration = Duration::from_secs(10);
/// How long the runner has, after the grace, to report the end.
const PATIENCE: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reason {
    Signal(i32),
    OutputClosed,
}

impl Reason {
    pub fn exit_code(self) -> u8 {
        match self {
            Self::Signal(number) => 128 + number as u8,
            Self::OutputClosed => 128 + SIGPIPE as u8,
        }
    }
}

/// Holds what must be given back however the run ends.
#[derive(Clone)]
pub struct Stopper(Arc<Mutex<State>>, Ui);

#[derive(Default)]
struct State {
    farewell: Option<Box<dyn FnOnce() + Send>>,
    ignores_interrupts: bool,
    terminal: Option<Termios>,
    controller: Option<Controller>,
    reason: Option<Reason>,
}

impl Stopper {
    pub fn listen(ui: &Ui) -> Result<Self> {
        let wanted = [SIGINT, SIGTERM, SIGQUIT].into_iter().chain((!is_ignored(SIGHUP)).then_some(SIGHUP));
        let mut signals = Signals::new(wanted).context(ErrorKind::Other, || "listen for signals")?;
        let stopper = Self(Arc::default(), ui.clone());
        let listener = stopper.clone();
        thread::spawn(move || signals.forever().for_each(|number| listener.stop(Reason::Signal(number))));
        Ok(stopper)
    }

    /// What to do if a signal ends us before the usual end. A further signal cuts it short.
    pub fn before_exit(&self, farewell: impl FnOnce() + Send + 'static) {
        locked(&self.0).farewell = Some(Box::new(farewell));
    }

    /// For while a child has the terminal.
    pub fn leave_interrupts_to_child(&self) {
        locked(&self.0).ignores_interrupts = true;
    }

    /// From here on, there is a command to stop.
    pub fn watch(&self, controller: Controller) {
        let mut state = locked(&self.0);
        if state.reason.is_some() {
            controller.send(Control::Stop { signal: Signal::Kill, grace: Duration::ZERO });
        }
        state.controller = Some(controller);
    }

    /// Has keys go to the command's terminal as they are typed, until `end_command`.
    pub fn make_terminal_raw(&self) {
        let mut state = locked(&self.0);
        state.terminal = tcgetattr(rustix::stdio::stdin()).ok();
        if let Some(mut raw) = state.terminal.clone() {
            raw.make_raw();
            _ = tcsetattr(rustix::stdio::stdin(), OptionalActions::Now, &raw);
        }
    }

    pub fn reason(&self) -> Option<Reason> {
        locked(&self.0).reason
    }

    pub fn output_closed(&self) {
        self.stop(Reason::OutputClosed);
    }

    fn stop(&self, reason: Reason) {
        let mut state = locked(&self.0);
        if state.ignores_interrupts && matches!(reason, Reason::Signal(SIGINT | SIGQUIT)) {
            return;
        }
        let is_repeat = state.reason.is_some();
        let first = *state.reason.get_or_insert(reason);
        let controller = state.controller.clone();
        drop(state);
        let Some(controller) = controller else {
            let stopper = self.clone();
            thread::spawn(move || stopper.exit(first));
            return;
        };
        let (signal, grace) = match reason {
            Reason::Signal(_) if is_repeat => (Signal::Kill, Duration::ZERO),
            Reason::Signal(SIGINT) => (Signal::Interrupt, USER_GRACE),
            Reason::Signal(SIGHUP) => (Signal::Hangup, USER_GRACE),
            Reason::Signal(SIGQUIT) => (Signal::Quit, USER_GRACE),
            Reason::Signal(_) => (Signal::Terminate, USER_GRACE),
            _ if is_repeat => return,
            Reason::OutputClosed => (Signal::Terminate, OWN_GRACE),
        };
        // Sending can block on a stalled link. Leaving ends the command too, once the runner notices.
        thread::spawn(move || controller.send(Control::Stop { signal, grace }));
        let stopper = self.clone();
        thread::spawn(move || {
            thread::sleep(if is_repeat { OWN_GRACE } else { grace + PATIENCE });
            stopper.exit(first);
        });
    }

    /// From here on, there is no command to stop, and the terminal is ours again.
    pub fn end_command(&self) {
        let mut state = locked(&self.0);
        state.controller = None;
        if let Some(terminal) = state.terminal.take() {
            _ = tcsetattr(rustix::stdio::stdin(), OptionalActions::Now, &terminal);
        }
    }

    pub fn release(&self) {
        self.1.end_progress();
        self.end_command();
    }

    fn exit(&self, reason: Reason) -> ! {
        self.release();
        super::evidence::discard_drafts();
        let farewell = locked(&self.0).farewell.take();
        farewell.into_iter().for_each(|farewell| farewell());
        process::exit(reason.exit_code().into())
    }
}
