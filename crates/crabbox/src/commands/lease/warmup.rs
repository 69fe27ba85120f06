//! `crabbox warmup` and `resume`: a machine for later commands.

use std::time::{Duration, Instant};

use crabbox_core::{Result, units};
use crabbox_leases::Held;
use serde_json::json;

use super::claim_of;
use super::status::View;
use crate::args::lease::{Terms, Warmup};
use crate::commands::run::stop::Stopper;
use crate::project::Project;
use crate::tenancy::{Occasion, Tenancy};
use crate::ui::{Ui, or_dash, print, print_json};

pub fn warmup(arguments: &Warmup, project: &Project, ui: &Ui) -> Result<()> {
    let Warmup { slug, lease_id, keep, reclaim, .. } = arguments;
    let terms = Terms {
        slug: slug.clone(),
        keep: *keep != Some(false),
        is_keep_implied: keep.is_none(),
        reuse: *keep == Some(false),
        must_be_new: true,
        reclaim: *reclaim,
        ..Terms::default()
    };
    let (start, stopper, fixed_id) = (Instant::now(), &Stopper::listen(ui)?, lease_id.as_deref());
    let mut tenancy = Tenancy::new(&terms, project);
    let held = tenancy.take(&Occasion { project, ui, stopper, check: &|| Ok(()), fixed_id })?;
    ui.end_progress();
    let total = start.elapsed();
    if arguments.timing_json {
        let (claim, ms) = (&held.claim, total.as_millis());
        ui.line(json!({
            "provider": claim.provider, "leaseId": claim.lease_id, "slug": claim.slug, "leaseMs": ms, "syncMs": 0,
            "syncSkipped": false, "commandMs": 0, "totalMs": ms, "endToEndMs": ms, "exitCode": 0,
        }));
    }
    if arguments.json.is_wanted {
        print_json(&View::of(&held.claim, Some(&held.transport), true))
    } else {
        announce(held, total)
    }
}

pub fn resume(name: Option<&str>, project: &Project, ui: &Ui) -> Result<()> {
    let claim = project.leases().unpause(&claim_of(name, project, ui)?, &project.settings)?;
    ui.end_progress();
    ui.line(format!("resumed lease={} slug={}", claim.lease_id, claim.slug));
    Ok(())
}

pub(super) fn announce(held: &Held, total: Duration) -> Result<()> {
    let view = View::of(&held.claim, Some(&held.transport), true);
    let View { id, slug, provider, server_id, server_type, host, idle_timeout, expires_at, network, .. } =
        &view;
    let [server, kind, ip, expires, root] =
        [server_id, server_type, host, expires_at, &held.work_root].map(|it| or_dash(it));
    print(format!(
        "leased {id} slug={slug} provider={provider} server={server} type={kind} ip={ip} idle_timeout={idle_timeout} expires={expires}\n\
         ready ssh={} network={network} workroot={root}\nwarmup complete total={}\n",
        view.login(),
        units::duration(total)
    ))
}
