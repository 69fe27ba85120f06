//! Verifying and deleting checkpoints. A failed lookup is not absence, and nor is absence from an unknown account.

use crabbox_core::settings::{Reach, Settings};
use crabbox_core::{ErrorKind, Result};
use crabbox_providers::{Images, Presence, Progress, Provider};
use serde::Serialize;

use super::{Checkpoint, Phase};
use crate::claim::Claim;
use crate::steps::confirm_account;
use crate::store::Leases;

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Verdict {
    pub local_state: &'static str,
    pub provider_state: String,
    pub next_action: &'static str,
    #[serde(skip_serializing_if = "String::is_empty")]
    pub error: String,
}

impl Verdict {
    pub fn new(local_state: &'static str, provider_state: &str, next_action: &'static str) -> Self {
        Self { local_state, provider_state: provider_state.into(), next_action, error: String::new() }
    }
}

impl Checkpoint {
    pub(super) fn account_key(&self) -> String {
        format!("{}_account_id", self.provider)
    }

    pub fn is_unfinished_retirement(&self) -> bool {
        self.retires() && !matches!(self.phase(), Some(Phase::Retired | Phase::Failed))
    }

    fn refuse_unfinished(&self) -> Result<()> {
        let error = ErrorKind::Usage.error(format!("checkpoint {} has yet to retire its source", self.id));
        if self.is_unfinished_retirement() {
            Err(error.hint(format!("go on with `{}`", self.replay_command())))
        } else {
            Ok(())
        }
    }
}

fn images<'a>(
    provider: &'a Option<Box<dyn Provider>>,
    checkpoint: &Checkpoint,
) -> Result<(&'a dyn Provider, &'a dyn Images)> {
    let lacking = || {
        ErrorKind::Usage
            .error(format!("this version cannot reach a checkpoint of the kind {}", checkpoint.kind))
    };
    provider.as_deref().and_then(|it| Some((it, it.images()?))).ok_or_else(lacking)
}

/// `None` if the image is known to be gone, or never came.
fn find(
    provider: &dyn Provider,
    images: &dyn Images,
    checkpoint: &mut Checkpoint,
) -> Result<Option<Progress>> {
    let (account, id) = (checkpoint.native.fact(&checkpoint.account_key()).to_owned(), checkpoint.id.clone());
    let (was_seen, is_settled) = (!checkpoint.native.image_id.is_empty(), checkpoint.is_settled());
    let unproven = |why: &str| {
        let error = ErrorKind::NotFound.error(format!("the image of checkpoint {id} {why}"));
        Err(error.hint(format!(
            "once you are sure that it is gone, run `crabbox checkpoint delete {id} --local-only`"
        )))
    };
    confirm_account(provider, &account)?;
    match images.find(&checkpoint.native)? {
        Presence::Present(native, progress) => {
            checkpoint.native = *native;
            Ok(Some(if checkpoint.phase() == Some(Phase::Failed) { Progress::Failed } else { progress }))
        }
        _ if checkpoint.phase().is_some_and(|phase| phase < Phase::Submitting) => Ok(None),
        _ if !was_seen && !is_settled => unproven("may yet appear"),
        Presence::Versionless if was_seen => unproven("no longer has the recorded version"),
        _ if account.is_empty() && provider.account()?.is_some() => {
            unproven("is not in this account, which may not be the one that made it")
        }
        _ => confirm_account(provider, &account).map(|()| None),
    }
}

impl Leases {
    fn provider_of(&self, checkpoint: &Checkpoint, current: &Settings) -> Result<Option<Box<dyn Provider>>> {
        let Checkpoint { id, provider, mut route, repo, .. } = checkpoint.clone();
        // A checkpoint can outlive the program that made it.
        let settings = crabbox_providers::named(&provider).into_iter().flat_map(|adapter| adapter.settings);
        for setting in settings.filter(|setting| setting.reach == Reach::Live) {
            route.settings.as_mut().map(|recorded| recorded.remove(setting.key));
        }
        self.provider(
            &Claim { lease_id: id, provider, route, repo_root: repo.root, ..Claim::default() },
            Some(current),
        )
    }

    fn progress(&self, checkpoint: &mut Checkpoint, current: &Settings) -> Result<Option<Progress>> {
        let provider = self.provider_of(checkpoint, current)?;
        images(&provider, checkpoint).and_then(|(provider, images)| find(provider, images, checkpoint))
    }

    /// Fails unless a new machine can be made from its image.
    pub fn refuse_unready(&self, checkpoint: &mut Checkpoint, current: &Settings) -> Result<()> {
        checkpoint.refuse_unfinished()?;
        let (kind, what) = match self.progress(checkpoint, current)? {
            Some(Progress::Ready) => return Ok(()),
            Some(Progress::Pending) => (ErrorKind::NotReady, "is not ready yet"),
            Some(Progress::Failed) => (ErrorKind::NotReady, "has failed"),
            None => (ErrorKind::NotFound, "is gone"),
        };
        Err(kind
            .error(format!("the image of checkpoint {} {what}", checkpoint.id))
            .hint("see `crabbox checkpoint list --verify`"))
    }

    /// It changes nothing that is stored.
    pub fn verify(&self, checkpoint: &mut Checkpoint, current: &Settings) -> Verdict {
        let local = |state, next| Verdict::new(state, "not_applicable", next);
        let native = |state: &str, next| Verdict::new("metadata_available", state, next);
        match (checkpoint.kind.as_str(), self.archive_of(checkpoint).metadata()) {
            (Checkpoint::RECIPE, _) => local("metadata_only", "inspect"),
            (Checkpoint::ARCHIVE, Err(_)) => local("missing_archive", "delete_or_recreate"),
            (Checkpoint::ARCHIVE, Ok(file))
                if file.is_file() && [0, file.len()].contains(&checkpoint.archive_bytes) =>
            {
                local("available", "restore_or_fork")
            }
            (Checkpoint::ARCHIVE, _) => local("invalid_archive", "delete_or_recreate"),
            _ if checkpoint.is_unfinished_retirement() => native("pending", "replay_capture"),
            _ => match self.progress(checkpoint, current) {
                Ok(Some(Progress::Ready)) => native(&checkpoint.native.state, "fork_or_delete"),
                Ok(Some(Progress::Pending)) => native(&checkpoint.native.state, "wait_or_delete"),
                Ok(Some(Progress::Failed)) => native(&checkpoint.native.state, "delete"),
                Ok(None) => native("missing", "delete_local"),
                Err(error) => Verdict { error: error.cause, ..native("unknown", "check_runtime") },
            },
        }
    }

    /// Deletes it if `is_meant` still holds once nothing else can use it. The image goes before the record.
    pub fn delete_checkpoint(
        &self,
        id: &str,
        is_local_only: bool,
        current: &Settings,
        is_meant: impl Fn(&Checkpoint) -> bool,
    ) -> Result<bool> {
        let _reservation = self.reserve(id, false)?;
        let Some(mut checkpoint) = self.checkpoint(id)?.filter(is_meant) else { return Ok(false) };
        // One that is stuck can be given up, which frees its source. An image that has shown is then left alone.
        let is_harmless = is_local_only || checkpoint.native.image_id.is_empty();
        if !(checkpoint.is_settled() && is_harmless) {
            checkpoint.refuse_unfinished()?;
        }
        if checkpoint.is_native() && !is_local_only {
            let provider = self.provider_of(&checkpoint, current)?;
            let (provider, images) = images(&provider, &checkpoint)?;
            let account = provider.account()?.unwrap_or_default();
            if find(provider, images, &mut checkpoint)?.is_some() {
                let removed = images.remove(&checkpoint.native);
                let is_gone = match images
                    .find(&checkpoint.native)
                    .map_err(|error| removed.clone().err().unwrap_or(error))?
                {
                    Presence::Absent => true,
                    Presence::Versionless => !images.is_whole(&checkpoint.native),
                    Presence::Present(..) => false,
                };
                if !is_gone {
                    let stays =
                        ErrorKind::NotReady.error(format!("the image of checkpoint {id} is still there"));
                    return Err(removed
                        .err()
                        .unwrap_or(stays.hint("its record is kept, so try again later")));
                }
                confirm_account(provider, &account)?;
            }
        }
        self.drop_checkpoint(id).map(|()| true)
    }
}
