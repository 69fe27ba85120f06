//! `crabbox checkpoint`: saving a workspace or a machine, and starting again from it.

mod create;
mod fork;
mod remove;
mod show;

use crabbox_core::{ErrorKind, Result};
use crabbox_leases::{Checkpoint, Held};
use crabbox_link::Site;

use super::run::job::place;
use crate::args::checkpoint::CheckpointAction;
use crate::config::keys;
use crate::project::Project;
use crate::ui::Ui;

pub fn act(action: CheckpointAction, project: Project, ui: &Ui) -> Result<u8> {
    match action {
        CheckpointAction::Create(arguments) => create::create(&arguments, &project, ui)?,
        CheckpointAction::List { verify, json } => return show::list(verify, json.is_wanted, &project, ui),
        CheckpointAction::Inspect { checkpoint, verify, json } => {
            show::inspect(&checkpoint, verify, json.is_wanted, &project)?
        }
        CheckpointAction::Restore(arguments) => fork::restore(&arguments, &project, ui)?,
        CheckpointAction::Fork(arguments) => return fork::fork(&arguments, project, ui),
        CheckpointAction::Delete { checkpoint, removal, .. } => {
            remove::delete(&checkpoint, &removal, &project)?
        }
        CheckpointAction::Prune(arguments) => return remove::prune(&arguments, &project, ui),
    }
    Ok(0)
}

fn named(id: &str, project: &Project) -> Result<Checkpoint> {
    let unknown = ErrorKind::Usage.error(format!("there is no checkpoint {id}"));
    project.leases().checkpoint(id)?.ok_or(unknown.hint("`crabbox checkpoint list` shows them"))
}

/// Does something with a folder of the lease: the workspace, unless `folder` names another.
fn at<T>(held: &Held, folder: &str, project: &Project, work: impl FnOnce(&Site) -> Result<T>) -> Result<T> {
    let (place, workspace) = (&place(project, held), &project.workspace_name());
    work(&Site {
        place,
        workspace,
        folder,
        patience: project.settings.duration(&keys::QUEUE_TIMEOUT),
        notify: &|notice| project.caller.notify(notice),
    })
}
