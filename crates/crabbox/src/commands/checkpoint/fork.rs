//! `crabbox checkpoint restore` and `fork`.

use std::ffi::OsString;
use std::os::unix::ffi::{OsStrExt, OsStringExt};

use bstr::ByteSlice;
use crabbox_core::settings::{Source, Value};
use crabbox_core::{ErrorKind, Result, id};
use crabbox_leases::{Checkpoint, Held};
use crabbox_providers::{CLASS, Feature, Kind, PROVIDER, TYPE};
use serde_json::json;

use super::{at, named};
use crate::args::checkpoint::{Fork, Placing, Restore};
use crate::args::lease::Terms;
use crate::commands::lease::{claim_of, with_lease, with_new_lease};
use crate::commands::run::run_on;
use crate::commands::run::stop::Stopper;
use crate::project::Project;
use crate::recipe::readable;
use crate::ui::{Ui, or_dash, print_json, print_lines};

/// Each is a machine, so a slip of the finger should not ask for thousands.
const MOST_FORKS: u16 = 100;

/// Fails unless it is an archive that is whole.
fn check_archive(checkpoint: &mut Checkpoint, project: &Project) -> Result<()> {
    let (cause, hint) = match checkpoint.kind.as_str() {
        Checkpoint::RECIPE => {
            ("is a recipe, which holds no files", "make a lease, and run on the commit that `inspect` shows")
        }
        _ if checkpoint.is_native() => ("is an image of a whole machine", "use `crabbox checkpoint fork`"),
        _ => match project.leases().verify(checkpoint, &project.settings).local_state {
            "available" => return Ok(()),
            _ => ("has lost its archive, or a part of it", "delete it, and make another"),
        },
    };
    Err(ErrorKind::Usage.error(format!("checkpoint {} {cause}", checkpoint.id)).hint(hint))
}

/// Returns the folder on the runner.
fn place(
    checkpoint: &mut Checkpoint,
    placing: &Placing,
    held: &Held,
    project: &Project,
    ui: &Ui,
) -> Result<String> {
    let leases = project.leases();
    let workdir = at(held, &placing.workdir, project, |site| match checkpoint.is_native() {
        true => site.relocate(&checkpoint.workdir, &leases.checkpoint_folder(&checkpoint.id)),
        false => site.unpack(&leases.archive_of(checkpoint), placing.clear),
    });
    ui.end_progress();
    workdir.and_then(|workdir| leases.note_use(checkpoint).map(|()| workdir))
}

pub fn restore(Restore { placing, id: lease }: &Restore, project: &Project, ui: &Ui) -> Result<()> {
    let (id, _in_use) = (&placing.checkpoint, project.leases().reserve(&placing.checkpoint, true)?);
    let mut checkpoint = named(id, project)?;
    check_archive(&mut checkpoint, project)?;
    if placing.dry_run {
        let (lease, workdir) = (claim_of(lease.as_deref(), project, ui)?.lease_id, or_dash(&placing.workdir));
        return print_lines([format!(
            "would restore checkpoint id={id} lease={lease} workdir={workdir} clear={}",
            placing.clear
        )]);
    }
    with_lease(lease.as_deref(), placing.reclaim, project, ui, |held, _| {
        let workdir = place(&mut checkpoint, placing, held, project, ui)?;
        print_lines([format!("checkpoint restored id={id} lease={} workdir={workdir}", held.claim.lease_id)])
    })
}

/// Has the settings make a machine from the image.
fn aim(checkpoint: &Checkpoint, project: &mut Project) -> Result<()> {
    let (settings, id) = (&mut project.settings, &checkpoint.id);
    let lacking = ErrorKind::Usage.error(format!(
        "checkpoint {id} is on {:?}, a provider that this version lacks",
        checkpoint.provider
    ));
    let adapter = crabbox_providers::named(&checkpoint.provider).ok_or(lacking)?;
    if settings.is_flag(&PROVIDER) && crabbox_providers::select(settings)?.0.name != adapter.name {
        return Err(ErrorKind::Usage
            .error(format!("checkpoint {id} is an image at {}", adapter.name))
            .hint("leave --provider out"));
    }
    let mut recorded = [(&PROVIDER, adapter.name.to_owned())]
        .into_iter()
        .chain((adapter.rules.fork)(&checkpoint.native))
        .collect::<Vec<_>>();
    // Another type's disk or processor may not suit the image.
    let size = adapter.rules.sizing.map_or(&TYPE, |sizing| sizing.size);
    if adapter.features.contains(&Feature::Sizes)
        && ![&TYPE, &CLASS, size].iter().any(|it| settings.is_flag(it))
    {
        recorded.push((size, checkpoint.server_type.clone()));
    }
    for (setting, text) in recorded {
        let damaged = |cause| ErrorKind::Usage.error(format!("checkpoint {id} is damaged: {cause}"));
        let value = setting.parse(&text).map_err(damaged)?;
        settings.set(setting, value.unwrap_or(Value::List(Vec::new())), Source::Claim);
    }
    Ok(())
}

fn slug(arguments: &Fork, index: u16) -> Option<String> {
    let (base, width) = (id::slug(arguments.slug.as_ref()?), arguments.count.to_string().len());
    let numbered = || format!("{}-{index:0width$}", base[..base.len().min(40 - width)].trim_end_matches('-'));
    if arguments.count.get() == 1 { arguments.slug.clone() } else { Some(numbered()) }
}

fn command(arguments: &Fork, index: u16, lease: &str, slug: &str) -> Vec<OsString> {
    let (index, total) = (index.to_string(), arguments.count.to_string());
    let values = [("{{index}}", &*index), ("{{total}}", &total), ("{{lease}}", lease), ("{{slug}}", slug)];
    let fill = |word: &OsString| {
        values.iter().fold(word.as_bytes().to_vec(), |word, (name, value)| word.replace(name, value))
    };
    arguments.command.iter().map(fill).map(OsString::from_vec).collect()
}

fn shown(command: &[OsString]) -> String {
    readable(command.iter().map(|word| word.as_bytes()))
}

pub fn fork(arguments: &Fork, mut project: Project, ui: &Ui) -> Result<u8> {
    let (placing, count, keep) = (&arguments.placing, arguments.count.get(), arguments.keep);
    let (id, _in_use) = (&placing.checkpoint, project.leases().reserve(&placing.checkpoint, true)?);
    let mut checkpoint = named(id, &project)?;
    match checkpoint.is_native() {
        true => aim(&checkpoint, &mut project)?,
        false => check_archive(&mut checkpoint, &project)?,
    }
    let (project, adapter) = (&project, crabbox_providers::select(&project.settings)?.0);
    if count > MOST_FORKS {
        return Err(ErrorKind::Usage
            .error(format!("--count is at most {MOST_FORKS}"))
            .hint("fork again for more"));
    }
    if matches!(adapter.kind, Kind::Standing(_)) {
        let error = ErrorKind::Usage.error(format!(
            "the {} provider makes no new machines, so a fork would replace this checkout's workspace",
            adapter.name
        ));
        return Err(error
            .hint("pass another --provider, or use `crabbox checkpoint restore` if that is what you want"));
    }
    if placing.dry_run {
        let line = |index| {
            let (slug, resource) =
                (slug(arguments, index).unwrap_or_default(), or_dash(&checkpoint.native.image_id));
            let mut line = format!(
                "would fork checkpoint id={id} provider={} resource={resource} slug={} keep={keep}",
                adapter.name,
                or_dash(&slug)
            );
            line.extend((count > 1).then(|| format!(" index={index}/{count}")));
            line.extend(
                (!arguments.command.is_empty())
                    .then(|| format!(" command={:?}", shown(&command(arguments, index, "", &slug)))),
            );
            line
        };
        return print_lines((1..=count).map(line)).map(|()| 0);
    }
    if checkpoint.is_native() {
        project.leases().refuse_unready(&mut checkpoint, &project.settings)?;
    }
    let (stopper, mut forks) = (&Stopper::listen(ui)?, Vec::new());
    let mut fork = |index| {
        let run = |lease: &str, slug: &str| {
            let command = command(arguments, index, lease, slug);
            if command.is_empty() {
                return Ok(0);
            }
            print_lines([format!(
                "checkpoint fork command lease={lease} slug={slug} index={index}/{count} command={}",
                shown(&command)
            )])?;
            run_on(lease, ["--".into()].into_iter().chain(command), project, ui, stopper)
        };
        let terms =
            Terms { slug: slug(arguments, index), reclaim: placing.reclaim, ..Terms::on_probation(keep) };
        let (claim, status) = with_new_lease(&terms, project, ui, stopper, |held| {
            let (workdir, claim) = (place(&mut checkpoint, placing, held, project, ui)?, held.claim.clone());
            let (lease, slug) = (&claim.lease_id, &claim.slug);
            forks.push(json!({ "checkpointId": id, "leaseId": lease, "slug": slug, "provider": claim.provider, "workdir": workdir }));
            let image = Some(&checkpoint.native.image_id)
                .filter(|it| !it.is_empty())
                .map(|it| format!(" image={it}"));
            let line = format!(
                "checkpoint forked id={id} lease={lease} slug={slug}{} workdir={workdir}",
                image.unwrap_or_default()
            );
            print_lines((!arguments.json).then_some(line))?;
            let status = (!keep).then(|| run(lease, slug)).transpose()?;
            Ok((claim, status))
        })?;
        // One that is to stay does so from before its command starts.
        status.map_or_else(|| run(&claim.lease_id, &claim.slug), Ok)
    };
    let outcome = (1..=count).map(&mut fork).find(|outcome| !matches!(outcome, Ok(0))).unwrap_or(Ok(0));
    match &forks[..] {
        [only] if arguments.json && count == 1 => print_json(only)?,
        [_, ..] if arguments.json => print_json(&forks)?,
        _ => {}
    }
    outcome
}
