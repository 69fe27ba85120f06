//! The commands that show what past runs did.

use crabbox_core::Result;
use crabbox_core::settings::Setting;

use crate::args::evidence::EvidenceCommand;
use crate::project::Project;
use crate::ui::Ui;

pub static SETTINGS: &[&Setting] = &[];

pub fn act(command: EvidenceCommand, _project: impl Fn() -> Result<Project>, _ui: &Ui) -> Result<u8> {
    match command {}
}
