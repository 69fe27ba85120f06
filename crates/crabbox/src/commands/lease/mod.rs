//! The commands that make, show, use and end leases.

pub mod access;
pub mod end;
pub mod list;
pub mod prewarm;
pub mod status;
pub mod warmup;

use crabbox_core::Result;
use crabbox_leases::{Claim, Held};

use super::run::stop::Stopper;
use crate::args::lease::Terms;
use crate::project::Project;
use crate::tenancy::{self, Occasion, Tenancy};
use crate::ui::Ui;

/// Does something with the named lease held, so that it is not released for idleness meanwhile.
pub fn with_lease<T>(
    name: Option<&str>,
    reclaim: bool,
    project: &Project,
    ui: &Ui,
    work: impl FnOnce(&Held, &Stopper) -> Result<T>,
) -> Result<T> {
    let (terms, stopper) = (Terms { reclaim, ..Terms::default() }, &Stopper::listen(ui)?);
    let occasion = Occasion { project, ui, stopper, check: &|| Ok(()), fixed_id: None };
    let mut tenancy = Tenancy::new(&terms, project);
    let result = tenancy
        .enter(tenancy::named(project, name)?, &occasion)
        .inspect(|_| ui.end_progress())
        .and_then(|held| work(held, stopper));
    tenancy.end(true, &project.settings, ui);
    result
}

/// Prepares a new lease. The terms say what becomes of it, by whether that succeeds.
pub fn with_new_lease<T>(
    terms: &Terms,
    project: &Project,
    ui: &Ui,
    stopper: &Stopper,
    prepare: impl FnOnce(&Held) -> Result<T>,
) -> Result<T> {
    let (mut tenancy, occasion) =
        (Tenancy::new(terms, project), Occasion { project, ui, stopper, check: &|| Ok(()), fixed_id: None });
    let prepared = tenancy.take(&occasion).inspect(|_| ui.end_progress()).and_then(prepare);
    let released = tenancy.end(prepared.is_ok(), &project.settings, ui).unwrap_or(Ok(()));
    prepared.and_then(|prepared| released.map(|()| prepared))
}

/// It may be the draft for a machine that has no claim.
fn claim_or_draft(name: Option<&str>, project: &Project, ui: &Ui) -> Result<Claim> {
    tenancy::named(project, name)?
        .map_or_else(|| with_lease(name, false, project, ui, |held, _| Ok(held.claim.clone())), Ok)
}

pub fn claim_to_use(name: Option<&str>, reclaim: bool, project: &Project, ui: &Ui) -> Result<Claim> {
    project.leases().adopt(claim_or_draft(name, project, ui)?, reclaim, &project.settings)
}

pub fn claim_of(name: Option<&str>, project: &Project, ui: &Ui) -> Result<Claim> {
    claim_to_use(name, false, project, ui)
}
