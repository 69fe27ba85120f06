//! `crabbox config`.

use crabbox_core::Result;

use crate::args::{self, ConfigAction};
use crate::config::{self, keys, trust};
use crate::project::Project;
use crate::ui::{Ui, print, printable};

/// The project is opened only where needed, so that `path` works while a file is broken.
pub fn act(action: Option<ConfigAction>, project: impl Fn() -> Result<Project>, ui: &Ui) -> Result<()> {
    match action {
        None => {
            args::command().get_matches_from(["crabbox", "config", "--help"]);
            Ok(())
        }
        Some(ConfigAction::Path) => print(format!("{}\n", config::user_file(&config::folders()?).display())),
        Some(ConfigAction::Show) => {
            let settings = project()?.settings;
            let lines = keys::all().flat_map(|setting| {
                let note = if settings.approved(setting).is_err() { ", not trusted" } else { "" };
                let line = move |(value, source): &_| format!("{}={value} ({source}{note})", setting.key);
                settings.layers(setting).iter().map(line)
            });
            print(lines.map(|line| printable(line) + "\n").collect::<String>())
        }
        Some(ConfigAction::Trust) => {
            let project = project()?;
            let approved = trust::approve(&project.settings, &project.folders, &project.root)?;
            if approved.is_empty() {
                ui.line("nothing in this repository's config needs approval");
            }
            approved.iter().for_each(|(key, value)| ui.line(format!("trusted {key}={value:?}")));
            Ok(())
        }
    }
}
