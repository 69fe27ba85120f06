//! The commands that make, show, use and end leases.

pub mod access;
pub mod end;
pub mod list;
pub mod status;
pub mod warmup;

use crabbox_core::Result;
use crabbox_leases::{Claim, Held};

use super::run::notices::Notices;
use super::run::stop::Stopper;
use crate::args::lease::Terms;
use crate::project::Project;
use crate::tenancy::{self, Occasion, Tenancy};
use crate::ui::Ui;

/// Does something with the named lease held, so that it is not released for idleness meanwhile.
fn with_lease<T>(
    name: Option<&str>,
    reclaim: bool,
    project: &Project,
    ui: &Ui,
    work: impl FnOnce(&Held, &Stopper) -> Result<T>,
) -> Result<T> {
    let (terms, notices, stopper) =
        (Terms { reclaim, ..Terms::default() }, Notices::new(ui, false), &Stopper::listen(ui)?);
    let occasion =
        Occasion { project, ui, stopper, notify: &|it| notices.show(it), check: &|| Ok(()), fixed_id: None };
    let mut tenancy = Tenancy::new(&terms, project);
    let result =
        tenancy.enter(tenancy::named(project, name)?, &occasion).and_then(|held| work(held, stopper));
    tenancy.end(true, &project.settings, ui);
    result
}

fn claim_of(name: Option<&str>, project: &Project, ui: &Ui) -> Result<Claim> {
    tenancy::named(project, name)?
        .map_or_else(|| with_lease(name, false, project, ui, |held, _| Ok(held.claim.clone())), Ok)
}
