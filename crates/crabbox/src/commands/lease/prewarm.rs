//! `crabbox prewarm`: a lease that is kept only if it passes a probe.

use std::time::Instant;

use crabbox_core::settings::Reach;
use crabbox_core::{ErrorKind, Result, units};
use crabbox_providers::Kind;
use serde_json::json;

use super::{warmup, with_new_lease};
use crate::args::lease::{Prewarm, Terms};
use crate::commands::run::run_on;
use crate::commands::run::stop::Stopper;
use crate::go_flags::SettingFlags;
use crate::project::Project;
use crate::recipe::readable;
use crate::ui::{Ui, print_lines};

fn words(flags: &SettingFlags) -> Vec<String> {
    flags.iter().map(|(setting, value)| format!("--{}={value}", setting.flag.unwrap_or_default())).collect()
}

pub fn prewarm(arguments: &Prewarm, flags: &SettingFlags, ui: &Ui) -> Result<u8> {
    let (start, project) = (Instant::now(), Project::open(flags, ui)?);
    // What follows the create uses the lease, so its settings must load without the flags that choose a machine.
    let later_flags =
        Vec::from_iter(flags.iter().filter(|(setting, _)| setting.reach != Reach::Creation).cloned());
    let later = Project::open(&later_flags, &ui.muted())?;
    let adapter = crabbox_providers::select(&project.settings)?.0;
    // The probe reaches the provider as the claim records it, which is with all the flags.
    adapter.admit(&project.settings)?;
    match adapter.kind {
        Kind::Managed(_) => adapter.open(&project.request()).map(drop),
        Kind::Standing(resolve) => resolve(&project.request()).map(drop),
    }?;
    let probe = arguments.probe_command.as_deref().filter(|command| !command.trim().is_empty());
    let probe = probe.map(|command| ["--no-sync", "--shell", "--", command]);
    if arguments.dry_run {
        let own = arguments.slug.iter().map(|slug| format!("--slug={slug}")).chain(["--keep=true".into()]);
        let run = probe.map(|probe| {
            [words(&later_flags), ["--id", "<lease>"].into_iter().chain(probe).map(String::from).collect()]
        });
        let steps =
            [("warmup", [words(flags), own.collect()])].into_iter().chain(run.map(|words| ("run", words)));
        let line = |(name, words): (_, [Vec<String>; 2])| {
            format!("crabbox {name} {}", readable(words.iter().flatten().map(String::as_bytes)))
        };
        return print_lines(steps.map(line)).map(|()| 0);
    }
    let terms =
        Terms { slug: arguments.slug.clone(), reclaim: arguments.reclaim, ..Terms::on_probation(true) };
    let (stopper, mut status) = (&Stopper::listen(ui)?, 0);
    let prepared = with_new_lease(&terms, &project, ui, stopper, |held| {
        let warmed = start.elapsed();
        warmup::announce(held, warmed)?;
        status = probe.map_or(Ok(0), |words| run_on(&held.claim.lease_id, words, &later, ui, stopper))?;
        let failure = ErrorKind::Other
            .error(format!("the probe of {} failed, so the lease is not kept", held.claim.lease_id));
        if status == 0 {
            Ok((held.claim.lease_id.clone(), warmed, start.elapsed() - warmed))
        } else {
            Err(failure)
        }
    });
    let (id, warmed, probed) = match prepared {
        Err(error) => return Ok(Some(ui.error(&error)).filter(|_| status == 0).unwrap_or(status)),
        Ok(prepared) => prepared,
    };
    let ([warmed, probed, ms], provider) =
        ([warmed, probed, start.elapsed()].map(|time| time.as_millis()), adapter.name);
    if arguments.timing_json {
        ui.line(json!({
            "provider": provider, "leaseId": id, "leaseMs": warmed, "probeMs": probed, "syncMs": 0, "syncSkipped": false,
            "commandMs": 0, "totalMs": ms, "endToEndMs": ms, "exitCode": 0,
        }));
    }
    let total = units::duration(start.elapsed());
    print_lines([format!(
        "prewarm complete id={id} provider={provider} hydration=skipped warmup={warmed}ms hydrate=0ms probe={probed}ms total={total}"
    )])?;
    Ok(0)
}
