//! `crabbox checkpoint delete` and `prune`.

use std::time::Duration;

use crabbox_core::Result;
use crabbox_leases::Checkpoint;

use crate::args::checkpoint::{Family, Prune, Removal};
use crate::project::Project;
use crate::ui::{Ui, or_dash, print_lines};

pub fn delete(id: &str, &Removal { local_only, dry_run }: &Removal, project: &Project) -> Result<()> {
    let leases = project.leases();
    print_lines([match leases.checkpoint(id)? {
        Some(Checkpoint { kind, provider, native, .. }) if dry_run => {
            let resource = or_dash(&native.image_id);
            format!(
                "would delete checkpoint id={id} kind={kind} provider={provider} resource={resource} local_only={local_only}"
            )
        }
        Some(_) if leases.delete_checkpoint(id, local_only, &project.settings, |_| true)? => {
            format!("checkpoint deleted id={id}")
        }
        _ => format!("checkpoint absent id={id}"),
    }])
}

/// One that cannot be deleted does not spare the others.
pub fn prune(arguments: &Prune, project: &Project, ui: &Ui) -> Result<u8> {
    let is_past = |time: &str, limit: Option<Duration>| {
        let age = humantime::parse_rfc3339(time).ok().and_then(|time| time.elapsed().ok());
        limit.is_none_or(|limit| age.is_some_and(|age| age > limit))
    };
    let is_meant = |it: &Checkpoint| {
        let is_of =
            |family| if family == Family::Native { it.is_native() } else { it.kind == Checkpoint::ARCHIVE };
        arguments.kind.is_none_or(is_of)
            && !it.is_unfinished_retirement()
            && is_past(&it.created_at, arguments.older_than)
            && is_past(&it.last_used_at, arguments.unused_for)
    };
    let (leases, Removal { local_only, dry_run }) = (project.leases(), &arguments.removal);
    (!dry_run).then(|| leases.sweep_checkpoints());
    let mut meant = leases.checkpoints();
    meant.retain(|checkpoint| checkpoint.as_ref().map_or(true, is_meant));
    print_lines(meant.is_empty().then(|| "no checkpoints matched prune criteria".into()))?;
    let prune = |checkpoint: Result<Checkpoint>| {
        let Checkpoint { id, kind, created_at, last_used_at, .. } = checkpoint?;
        let is_done = *dry_run || leases.delete_checkpoint(&id, *local_only, &project.settings, is_meant)?;
        let verb = if *dry_run { "would delete" } else { "checkpoint pruned" };
        print_lines(
            is_done
                .then(|| format!("{verb} id={id} kind={kind} created={created_at} last_used={last_used_at}")),
        )
    };
    Ok(meant.into_iter().filter_map(|it| prune(it).err()).map(|error| ui.error(&error)).max().unwrap_or(0))
}
