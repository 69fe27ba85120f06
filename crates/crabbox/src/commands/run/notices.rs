//! Drawing what the link says about its work.

use std::cell::Cell;

use crabbox_core::units;
use crabbox_link::Notice;
use crabbox_sync::Pulled;

use crate::ui::Ui;

pub struct Notices<'a> {
    ui: &'a Ui,
    is_verbose: bool,
    is_reconnecting: Cell<bool>,
    /// How many of the runner's changes were not pulled, because the file has changed here too.
    pub kept: Cell<u64>,
}

impl<'a> Notices<'a> {
    pub fn new(ui: &'a Ui, is_verbose: bool) -> Self {
        Self { ui, is_verbose, is_reconnecting: false.into(), kept: 0.into() }
    }

    pub fn show(&self, notice: Notice) {
        let ui = self.ui;
        match notice {
            Notice::Step(step) if self.is_verbose => ui.line(step),
            Notice::Step(_) if self.is_reconnecting.get() => {}
            Notice::Step(step) => ui.progress(step),
            Notice::Warning(warning) => ui.warn(warning),
            Notice::Plain(reason) => ui.line(format!("using plain mode, which is slower: {reason}")),
            Notice::Queued(holder) => {
                let holder = if holder.is_empty() { holder } else { format!(" ({holder})") };
                ui.line(format!("another run{holder} has this workspace; waiting for it to end"));
                ui.progress("queued");
            }
            Notice::Sending { files, bytes } => {
                ui.progress(format!("syncing: {}, {}", units::count(files, "file"), units::bytes(bytes)));
            }
            Notice::Pulled(path, Pulled::Kept) => {
                self.kept.set(self.kept.get() + 1);
                ui.warn(format!("not pulled, as it has changed here too: {path}"));
            }
            Notice::Pulled(path, pulled) => {
                ui.line(format!("pulled {}: {path}", format!("{pulled:?}").to_lowercase()))
            }
            Notice::Reconnecting(reason) if self.is_reconnecting.replace(true) => {
                ui.progress(format!("reconnecting: {}", reason.lines().last().unwrap_or_default()));
            }
            Notice::Reconnecting(_) => ui.line("link lost; reconnecting while the command goes on"),
            Notice::Reconnected => {
                self.is_reconnecting.set(false);
                ui.end_progress();
                ui.line("reconnected");
            }
        }
    }
}
