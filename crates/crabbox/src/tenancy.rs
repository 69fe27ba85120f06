//! Choosing the lease that a command uses, and settling what becomes of it.

use std::fs;

use crabbox_core::settings::{Settings, Source};
use crabbox_core::{Context, Error, ErrorKind, Result, id};
use crabbox_leases::{Claim, Held, Leases, Order, Release, Released};
use crabbox_providers::{Kind, PROVIDER};
use serde_json::json;

use crate::args::lease::{StopAfter, Terms};
use crate::commands::run::stop::Stopper;
use crate::config::keys;
use crate::config::named::profile_name;
use crate::project::Project;
use crate::ui::Ui;

/// What a command brings to the choice, beside its flags.
pub struct Occasion<'a> {
    pub project: &'a Project,
    pub ui: &'a Ui,
    pub stopper: &'a Stopper,
    /// Called before a machine is made.
    pub check: &'a dyn Fn() -> Result<()>,
    pub fixed_id: Option<&'a str>,
}

pub struct Tenancy<'a> {
    terms: &'a Terms,
    leases: Leases,
    held: Option<Held>,
    pub is_for_many_runs: bool,
}

/// The provider that a flag limits a command to.
pub fn provider_filter(project: &Project) -> Result<Option<&'static str>> {
    let is_flag = matches!(project.settings.source(&PROVIDER), Some(Source::Flag(_)));
    is_flag.then(|| crabbox_providers::select(&project.settings).map(|(adapter, _)| adapter.name)).transpose()
}

/// The claim that a name means, which may be a draft, or `None` for the standing machine that the settings give.
pub fn named(project: &Project, name: Option<&str>) -> Result<Option<Claim>> {
    let (leases, provider) = (project.leases(), provider_filter(project)?);
    let standing = || match crabbox_providers::select(&project.settings)?.0.kind {
        Kind::Standing(resolve) => resolve(&project.request()).map(Some),
        Kind::Managed(_) => Ok(None),
    };
    if let Some(name) = name {
        return leases.find(name, provider, &project.root).map(Some).or_else(|error| {
            let Some((adapter, _)) = crabbox_providers::select(&project.settings)
                .ok()
                .filter(|_| error.kind == ErrorKind::NotFound)
            else {
                return Err(error);
            };
            if let Some(claim) = leases.discover(name, adapter, &project.request())? {
                return Ok(Some(claim));
            }
            standing()
                .ok()
                .flatten()
                .filter(|it| it.lease_id == name || it.slug == id::slug(name))
                .map(|_| None)
                .ok_or(error)
        });
    }
    let mut own = leases.all().0;
    own.retain(|claim| {
        project.root.to_string_lossy() == claim.repo_root && provider.is_none_or(|it| it == claim.provider)
    });
    match (own.pop(), own.is_empty()) {
        (Some(claim), true) => Ok(Some(claim)),
        (None, _) if standing()?.is_some() => Ok(None),
        _ => Err(ErrorKind::Usage.error("name the lease").hint("`crabbox list` shows them")),
    }
}

impl<'a> Tenancy<'a> {
    pub fn new(terms: &'a Terms, project: &Project) -> Self {
        Self { terms, leases: project.leases(), held: None, is_for_many_runs: false }
    }

    /// Whether it is released after a run that went so.
    fn stops(&self, is_fresh: bool, has_passed: bool) -> bool {
        match self.terms.stop_after {
            Some(StopAfter::Always) => true,
            Some(StopAfter::Never) => false,
            Some(when) => has_passed == (when == StopAfter::Success),
            None => {
                is_fresh
                    && !(self.terms.keep || self.terms.reuse || self.terms.keep_on_failure && !has_passed)
            }
        }
    }

    /// Whether it outlasts this command, however that goes.
    pub fn stays(&self, is_fresh: bool) -> bool {
        !self.stops(is_fresh, true) && !self.stops(is_fresh, false)
    }

    pub fn take(&mut self, occasion: &Occasion) -> Result<&Held> {
        if self.terms.lease_output.is_some() && !self.stays(self.terms.id.is_none()) {
            let error = ErrorKind::Usage.error("--lease-output needs a lease that stays");
            return Err(error.hint("pass --keep, --reuse or --id, and no --stop-after that could release it"));
        }
        let name = self.terms.id.as_deref().filter(|_| self.held.is_none());
        let claim = name.map(|name| named(occasion.project, Some(name))).transpose()?.flatten();
        self.enter(claim, occasion)
    }

    /// Uses the claim's lease, or else the one that the settings give.
    pub fn enter(&mut self, claim: Option<Claim>, occasion: &Occasion) -> Result<&Held> {
        let (settings, is_new) = (&occasion.project.settings, self.held.is_none());
        let mut held = match (self.held.take(), claim) {
            (Some(held), _) => held,
            (None, Some(claim)) => {
                for flag in claim.admit(settings)? {
                    occasion
                        .ui
                        .warn(format!("{flag} only chooses a new machine, so {} stays as it is", claim.slug));
                }
                let claim = self.leases.adopt(claim, self.terms.reclaim, settings)?;
                let held = self.leases.resume(&claim, &occasion.project.request(), self.terms.reclaim)?;
                if self.stops(false, false) {
                    self.set_release(&claim.lease_id, Some(Release::AfterUse))?;
                    self.release_on_exit(&claim.lease_id, occasion);
                }
                held
            }
            (None, None) => self.acquire(occasion)?,
        };
        if is_new && !held.is_fresh && matches!(settings.source(&keys::IDLE_TIMEOUT), Some(Source::Flag(_))) {
            self.leases.set_idle_timeout(&mut held, settings.duration(&keys::IDLE_TIMEOUT))?;
        }
        Ok(self.held.insert(held))
    }

    fn set_release(&self, lease_id: &str, release: Option<Release>) -> Result<Claim> {
        self.leases.edit(lease_id, |claim| {
            claim.set_release(release);
            Ok(())
        })
    }

    fn acquire(&self, occasion: &Occasion) -> Result<Held> {
        let Occasion { project, ui, check, fixed_id, .. } = *occasion;
        let (settings, (adapter, was_chosen)) =
            (&project.settings, crabbox_providers::select(&project.settings)?);
        if !was_chosen {
            ui.line("no provider is set, so this runs in a workspace on this machine (see --provider)");
        }
        let release = match self.terms {
            Terms { reuse: true, .. } => Some(Release::WhenIdle),
            // Whatever might not stay goes, if we are killed before we can tell.
            _ => (!self.stays(true)).then_some(Release::AfterUse),
        };
        self.leases.acquire(&Order {
            adapter,
            request: project.request(),
            release,
            may_reuse: self.terms.reuse && !self.terms.must_be_new,
            slug: self.terms.slug.as_deref(),
            fixed_id,
            ttl: settings.duration(&keys::TTL),
            idle_timeout: settings.duration(&keys::IDLE_TIMEOUT),
            ready_timeout: settings.duration(&keys::READY_TIMEOUT),
            profile: profile_name(settings),
            keeps_failure: self.terms.keep && !self.terms.is_keep_implied,
            reclaim: self.terms.reclaim,
            check,
            announce: &|lease_id| self.release_on_exit(lease_id, occasion),
            tell: &|line| ui.line(line),
        })
    }

    /// For a signal that ends us before the usual end. The lease's warden would do the same, but unseen.
    fn release_on_exit(&self, lease_id: &str, occasion: &Occasion) {
        let (leases, lease_id, ui) = (self.leases.clone(), lease_id.to_owned(), occasion.ui.clone());
        occasion.stopper.before_exit(move || {
            let is_ours = |claim: &Claim| claim.is_managed() && claim.is_due();
            match leases
                .get(&lease_id)
                .ok()
                .flatten()
                .filter(is_ours)
                .map(|_| leases.release(&lease_id, None))
            {
                Some(Ok(Released::Done(_))) => ui.line(format!("released lease={lease_id}")),
                Some(Ok(Released::Pending)) => {
                    ui.line(format!("{lease_id} is still being made, and will be released then"))
                }
                Some(Ok(Released::Suspended)) => ui.line(format!("suspended lease={lease_id}")),
                Some(Err(error)) => ui.line(error),
                None => {}
            }
        });
    }

    /// Lets go of a lease that was not checked with its provider. Returns whether there was one.
    pub fn doubt(&mut self) -> bool {
        self.held.take_if(|held| held.is_assumed).map(|held| self.leases.doubt(held)).is_some()
    }

    /// To the lease's coordinator, if it has one.
    pub fn report_run(&self, run_id: &str) -> Result<()> {
        self.held.iter().try_for_each(|held| self.leases.post_run(&held.claim, run_id))
    }

    pub fn write_output(&self, run_id: &str) -> Result<()> {
        let (Some(file), Some(Held { claim, is_fresh, .. })) = (&self.terms.lease_output, &self.held) else {
            return Ok(());
        };
        let handle = json!({
            "provider": claim.provider, "leaseId": claim.lease_id, "slug": claim.slug, "reused": !is_fresh, "kept": true,
            "runId": run_id, "cleanupCommand": claim.stop_command(),
        });
        (fs::create_dir_all(file.parent().unwrap_or(file))
            .and_then(|()| fs::write(file, format!("{handle:#}\n"))))
        .context(ErrorKind::Usage, || format!("write {}", file.display()))
    }

    /// Returns how its release went, if there was to be one.
    pub fn end(&mut self, has_passed: bool, settings: &Settings, ui: &Ui) -> Option<Result<()>> {
        let held = self.held.take()?;
        let (Claim { lease_id, slug, .. }, is_fresh) = (held.claim.clone(), held.is_fresh);
        if !self.stops(is_fresh, has_passed) {
            let has_stayed = !self.stays(is_fresh) && (is_fresh || self.stops(false, false));
            let kept = if has_stayed {
                self.set_release(&lease_id, held.claim.release.filter(|_| !is_fresh)).map(drop)
            } else {
                Ok(())
            };
            if is_fresh && !self.terms.reuse {
                ui.line(format!(
                    "kept lease={lease_id} slug={slug}; release it with `{}`",
                    held.claim.stop_command()
                ));
            }
            _ = kept.and(self.leases.leave(held)).inspect_err(|error| ui.warn(error));
            return None;
        }
        ui.progress(format!("releasing {slug}"));
        let released = self.leases.release(&lease_id, Some(settings)).map(|released| {
            if matches!(released, Released::Suspended) {
                ui.line(format!("suspended lease={lease_id} slug={slug}; its disk is kept, and billed"));
            }
        });
        ui.end_progress();
        let policy = self.terms.stop_after.map_or("auto".into(), |when| format!("{when:?}").to_lowercase());
        let failure = released
            .as_ref()
            .err()
            .map(|Error { cause, .. }| format!(" error={cause:?}"))
            .unwrap_or_default();
        if !ui.is_terminal || released.is_err() {
            ui.line(format!(
                "lease cleanup stopped={} policy={policy} lease={lease_id} slug={slug}{failure}",
                released.is_ok()
            ));
        }
        _ = released.as_ref().inspect_err(|error| ui.line(error));
        Some(released)
    }

    /// Hands the lease to a detached run, whose collection or TTL then ends it if it was not to stay.
    pub fn detach(&mut self, run_id: &str) -> Result<()> {
        let Some(held) = self.held.take() else { return Ok(()) };
        self.leases.note_detached_run(&held.claim.lease_id, run_id, true)?;
        self.leases.leave(held)
    }
}
