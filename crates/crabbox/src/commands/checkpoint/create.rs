//! `crabbox checkpoint create`.

use std::path::Path;

use crabbox_core::{ErrorKind, Result, units};
use crabbox_leases::{Capturing, Checkpoint, Claim, Repo};
use crabbox_providers::Feature;

use super::at;
use crate::args::checkpoint::{Create, Mode, Strategy};
use crate::commands::lease::{claim_to_use, with_lease};
use crate::commands::run::stop::Stopper;
use crate::project::Project;
use crate::ui::{Ui, or_dash, print_json, print_lines};

const ARCHIVE_FILE: &str = "workspace.tar.gz";

pub fn create(arguments: &Create, project: &Project, ui: &Ui) -> Result<()> {
    let known =
        arguments.checkpoint_id.as_deref().map(|id| project.leases().checkpoint(id)).transpose()?.flatten();
    let checkpoint = match known {
        Some(known) => replay(known, arguments, project),
        None => begin(arguments, project, ui),
    };
    ui.end_progress();
    let checkpoint = checkpoint?;
    if arguments.json.is_wanted {
        return print_json(&checkpoint);
    }
    let Checkpoint { id, kind, workdir, native, .. } = &checkpoint;
    let [resource, state, region] = [&native.image_id, &native.state, &native.region].map(|it| or_dash(it));
    print_lines([match &checkpoint.capture {
        Some(capture) => {
            (!capture.error.is_empty()).then(|| ui.warn(&capture.error));
            let phase = format!("{:?}", capture.phase).to_lowercase();
            format!(
                "checkpoint id={id} source_disposition={} phase={phase} resource={resource}",
                capture.source_disposition
            )
        }
        None if checkpoint.is_native() => {
            format!(
                "checkpoint created id={id} kind={kind} resource={resource} state={state} region={region} workdir={workdir}"
            )
        }
        None => format!(
            "checkpoint created id={id} kind={kind} bytes={} workdir={workdir}",
            units::bytes(checkpoint.archive_bytes)
        ),
    }])
}

fn mode(arguments: &Create, claim: &Claim) -> Result<Mode> {
    let adapter = claim.adapter()?;
    let has_images = adapter.features.contains(&Feature::ProviderSnapshot);
    match (arguments.mode, arguments.strategy) {
        _ if arguments.recipe_only => Ok(Mode::Recipe),
        (Mode::Archive | Mode::Recipe, _) if arguments.retire_source => Err(ErrorKind::Usage
            .error("--retire-source needs a native checkpoint")
            .hint("pass --mode native")),
        (mode @ (Mode::Archive | Mode::Recipe), _) => Ok(mode),
        (mode, Strategy::DiskSnapshot) if has_images || mode == Mode::Native => Err(adapter
            .lacks("--strategy disk-snapshot")
            .hint("pass --strategy image, or use `crabbox pause`")),
        (Mode::Auto, strategy) if !arguments.retire_source && (strategy == Strategy::Auto || !has_images) => {
            Ok(Mode::Archive)
        }
        _ if has_images => Ok(Mode::Native),
        _ => Err(adapter.lacks("native checkpoints").hint("pass --mode archive")),
    }
}

fn begin(arguments: &Create, project: &Project, ui: &Ui) -> Result<Checkpoint> {
    let (leases, claim) =
        (project.leases(), claim_to_use(arguments.lease.get(), arguments.reclaim, project, ui)?);
    let (mode, facts) =
        (mode(arguments, &claim)?, project.checkout().and_then(|it| it.facts()).unwrap_or_default());
    let (root, name) = (project.root.to_string_lossy().into(), project.workspace_name().to_string());
    let repo = Repo { root, name, remote_url: facts.remote_url, head: facts.head, base_ref: facts.base_ref };
    let mut checkpoint = Checkpoint::of(&claim, arguments.checkpoint_id.as_deref(), repo);
    checkpoint.name = arguments.name.trim().into();
    let (id, folder) = (checkpoint.id.clone(), leases.checkpoint_folder(&checkpoint.id));
    let keep_notes = || crabbox_link::keep_notes(&project.folders.cache, &claim.lease_id, &folder);
    let on_runner = |work: &dyn Fn(&crabbox_link::Site) -> Result<String>| {
        with_lease(Some(&claim.lease_id), arguments.reclaim, project, ui, |held, _| {
            at(held, &arguments.workdir, project, work)
        })
    };
    if mode != Mode::Archive {
        // A machine that is stopped stays so, and only the runner knows its default root.
        checkpoint.workdir = match claim.work_root().trim_start_matches("~/") {
            "" => on_runner(&|site| site.path())?,
            root => {
                let workspace = Path::new("~").join(root).join(&claim.lease_id).join(&checkpoint.repo.name);
                let folder = if arguments.workdir.starts_with('~') {
                    arguments.workdir.clone().into()
                } else {
                    workspace.join(&arguments.workdir)
                };
                folder.to_string_lossy().trim_end_matches('/').into()
            }
        };
    }
    if mode == Mode::Native {
        let (ui, (farewell, lease)) = (ui.clone(), (id.clone(), claim.slug.clone()));
        Stopper::listen(&ui)?.before_exit(move || {
            ui.line(format!("checkpoint {farewell} may be unfinished, with {lease} stopped; see `crabbox checkpoint list --verify`"));
        });
        let captured = leases.capture(checkpoint, &capturing(arguments, project));
        leases.checkpoint(&id)?.inspect(|_| keep_notes());
        return captured;
    }
    let _reservation = leases.begin_checkpoint(&id)?;
    checkpoint.kind = if mode == Mode::Recipe { Checkpoint::RECIPE } else { Checkpoint::ARCHIVE }.into();
    if mode == Mode::Archive {
        let archive = folder.join(ARCHIVE_FILE);
        checkpoint.workdir =
            on_runner(&|site| site.pack(&archive)).inspect_err(|_| _ = leases.drop_checkpoint(&id))?;
        (checkpoint.archive_path, checkpoint.archive_bytes) =
            (ARCHIVE_FILE.into(), archive.metadata().map_or(0, |it| it.len()));
        keep_notes();
    }
    leases.save_checkpoint(&checkpoint).map(|()| checkpoint)
}

fn capturing<'a>(arguments: &Create, project: &'a Project) -> Capturing<'a> {
    Capturing {
        current: &project.settings,
        checkout: &project.root,
        reclaim: arguments.reclaim,
        retires: arguments.retire_source,
        waits: arguments.wait,
        timeout: Some(arguments.wait_timeout).filter(|timeout| !timeout.is_zero()),
    }
}

/// The source's claim may be gone by now, so the record says which lease is meant.
fn replay(known: Checkpoint, arguments: &Create, project: &Project) -> Result<Checkpoint> {
    let is_same_lease = arguments.lease.get().is_none_or(|name| name == known.lease_id || name == known.slug);
    let is_native =
        matches!(arguments.mode, Mode::Auto | Mode::Native) && arguments.strategy != Strategy::DiskSnapshot;
    if !is_same_lease || !is_native || !known.retires() || known.name != arguments.name.trim() {
        let error = ErrorKind::Usage
            .error(format!("checkpoint {} was begun for another lease, or with other flags", known.id));
        return Err(error.hint("repeat that command as it was, or use a new --checkpoint-id"));
    }
    project.leases().capture(known, &capturing(arguments, project))
}
