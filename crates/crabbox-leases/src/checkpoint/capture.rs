//! Making a native checkpoint: stop the source, save it once, wait for the snapshot, then restart or retire it.
//!
//! From before the record is written until the snapshot is ready, the claim names the checkpoint that holds its
//! machine. Whoever finds such a hold with nobody at work settles it from the record.

use std::path::Path;
use std::thread;
use std::time::{Duration, Instant, SystemTime};

use crabbox_core::labels::unix_seconds;
use crabbox_core::settings::Settings;
use crabbox_core::{Error, ErrorKind, Result, units};
use crabbox_link::Notice;
use crabbox_providers::{Images, Machine, Power, Presence, Progress, Provider, Saving};

use super::{Capture, Checkpoint, Phase};
use crate::claim::{Claim, Hold};
use crate::power::Fence;
use crate::steps::confirm_account;
use crate::store::{Leases, Lock};

/// How long a save that gave no answer may take to show.
const SETTLING: Duration = Duration::from_secs(5 * 60);
/// The same for one that answered with a failure.
const AFTER_REFUSAL: Duration = Duration::from_secs(5);

pub struct Capturing<'a> {
    pub current: &'a Settings,
    pub checkout: &'a Path,
    pub reclaim: bool,
    pub retires: bool,
    /// A capture that keeps its source waits for the snapshot in any case.
    pub waits: bool,
    /// `None` for the provider's own.
    pub timeout: Option<Duration>,
}

struct Work<'a> {
    leases: &'a Leases,
    provider: &'a dyn Provider,
    images: &'a dyn Images,
    claim: Claim,
    checkpoint: Checkpoint,
    /// The phases whose mutation this command has sent.
    sent: Vec<Phase>,
    has_stopped: bool,
}

fn from_now(wait: Duration) -> u64 {
    unix_seconds(SystemTime::now() + wait)
}

impl Checkpoint {
    fn capture(&mut self) -> &mut Capture {
        self.capture.get_or_insert_default()
    }

    /// Whether nothing that was asked for can still be on its way.
    pub(super) fn is_settled(&self) -> bool {
        self.capture.as_ref().is_none_or(|capture| capture.settled_by < from_now(Duration::ZERO))
    }

    pub fn replay_command(&self) -> String {
        format!(
            "crabbox checkpoint create --id {} --mode native --retire-source --checkpoint-id {}",
            self.lease_id, self.id
        )
    }
}

impl Leases {
    /// Begins the checkpoint, or goes on with the retirement that has its id.
    pub fn capture(&self, draft: Checkpoint, order: &Capturing) -> Result<Checkpoint> {
        let (lease_id, current) = (draft.lease_id.clone(), Some(order.current));
        let _reservation = self.begin_checkpoint(&draft.id)?;
        let (fence, known) = (self.fence(&lease_id)?, self.checkpoint(&draft.id)?);
        if known.as_ref().is_some_and(|known| known.phase() == Some(Phase::Retired)) {
            return self.settle_hold(&lease_id, current, &fence).map(|()| known.unwrap_or(draft));
        }
        if known.is_none() {
            self.settle_hold(&lease_id, current, &fence)?;
        }
        let claim = self.edit(&lease_id, |claim| claim.pass_to(order.checkout, order.reclaim))?;
        let (adapter, provider) = (claim.adapter()?, self.provider(&claim, current)?);
        let lacking = || adapter.lacks("native checkpoints").hint("pass --mode archive");
        let (provider, images) =
            provider.as_deref().and_then(|it| Some((it, it.images()?))).ok_or_else(lacking)?;
        let checkpoint = known.clone().unwrap_or(draft);
        let mut work =
            Work { leases: self, provider, images, claim, checkpoint, sent: Vec::new(), has_stopped: false };
        match known {
            None => {
                work.admit(order.retires).inspect_err(|_| _ = self.drop_checkpoint(&work.checkpoint.id))?
            }
            Some(_) => work.readmit()?,
        }
        let waited = work.persist(order.waits || !order.retires, order.timeout);
        if order.retires { waited } else { work.finish(waited) }.map(|()| work.checkpoint)
    }

    /// Drops a hold whose reason has passed, and else fails. With the fence ours, no capture is at work.
    pub(crate) fn settle_hold(&self, lease_id: &str, current: Option<&Settings>, _: &Fence) -> Result<()> {
        let Some(mut claim) = self.get(lease_id)? else { return Ok(()) };
        let Some(Hold { id, .. }) = claim.hold.clone() else { return Ok(()) };
        let held =
            |why: &str| ErrorKind::Usage.error(format!("checkpoint {id} holds lease {lease_id}, {why}"));
        match self.checkpoint(&id)? {
            Some(done) if done.phase() == Some(Phase::Retired) => return self.forget(&claim),
            Some(failed) if failed.retires() && failed.phase() == Some(Phase::Failed) => {
                return Err(
                    held("and has failed").hint(format!("`crabbox checkpoint delete {id}` frees the lease"))
                );
            }
            Some(retiring) if retiring.retires() => {
                return Err(held("to retire it").hint(format!("go on with `{}`", retiring.replay_command())));
            }
            Some(checkpoint) if checkpoint.phase().is_some_and(|phase| phase < Phase::Submitting) => {
                self.drop_checkpoint(&id)?
            }
            Some(checkpoint) if checkpoint.phase().is_some_and(|phase| phase < Phase::Ready) => {
                let _reservation = self.reserve(&id, false)?;
                let provider = self.provider(&claim, current)?.expect("it has images");
                let (provider, images) = (&*provider, provider.images().expect("it has made one"));
                let claim = claim.clone();
                let mut work = Work {
                    leases: self,
                    provider,
                    images,
                    claim,
                    checkpoint,
                    sent: Vec::new(),
                    has_stopped: false,
                };
                // A source that need not be stopped need not wait either.
                if !work.observe()? && provider.pace().is_some() {
                    let hint =
                        format!("try again later, or give that up with `crabbox checkpoint delete {id}`");
                    return Err(held("until its snapshot is ready").hint(hint));
                }
                work.conclude()?;
            }
            _ => {}
        }
        self.change(&mut claim, |claim| claim.hold = None)
    }
}

impl Work<'_> {
    fn phase(&self) -> Phase {
        self.checkpoint.phase().unwrap_or(Phase::Ready)
    }

    fn enter(&mut self, phase: Phase) -> Result<()> {
        self.checkpoint.capture().phase = phase;
        self.leases.save_checkpoint(&self.checkpoint)
    }

    /// Whether this command has yet to send the phase's mutation.
    fn may_send(&mut self, phase: Phase) -> bool {
        !self.sent.contains(&phase) && {
            self.sent.push(phase);
            true
        }
    }

    fn settling(&self) -> u64 {
        from_now(self.provider.pace().map_or(SETTLING, |pace| pace.timeout.min(SETTLING)))
    }

    fn confirm_account(&self) -> Result<()> {
        let bound = self.checkpoint.native.fact(&self.checkpoint.account_key());
        confirm_account(self.provider, if bound.is_empty() { &self.claim.account } else { bound })
    }

    fn source(&mut self) -> Result<Machine> {
        self.leases.require(self.provider, &mut self.claim)
    }

    fn admit(&mut self, retires: bool) -> Result<()> {
        let (leases, provider) = (self.leases, self.provider);
        let refuse = |cause: &str, hint| Err(ErrorKind::Usage.error(cause).hint(hint));
        if !self.claim.is_ready() {
            return refuse("the lease has never been ready", "use it once, or stop it");
        }
        if retires && provider.pace().is_some_and(|pace| pace.suspends) {
            return refuse(
                "--retire-source deletes the machine, and the release policy keeps it",
                "set the policy to destroy",
            );
        }
        let mut machine = self.source()?;
        if matches!(machine.power, Power::Suspending | Power::Suspended) {
            return refuse("a suspended machine cannot be saved", "run `crabbox resume` first");
        }
        machine.labels = self.claim.labels.clone();
        let (Checkpoint { id, name, workdir, .. }, lease) = (&self.checkpoint, &self.claim.identity());
        let mut native =
            self.images.plan(&Saving { checkpoint_id: id, name, lease, machine: &machine, workdir })?;
        native.provider.clone_from(&self.claim.provider);
        native.others.extend([("strategy".into(), "image".into()), ("direct".into(), true.into())]);
        if let Some(account) = retires.then(|| provider.account()).transpose()?.flatten() {
            native.note(&self.checkpoint.account_key(), account);
        }
        let (hold, must_be_unused) =
            (Hold { id: id.clone(), ..Hold::default() }, retires || provider.pace().is_some());
        self.claim = leases.edit(&lease.lease_id, |claim| {
            if must_be_unused
                && !(claim.detached_runs.is_empty() && leases.is_free(&claim.lease_id, Lock::Users)?)
            {
                return refuse(
                    "another command is using the lease, and this would stop its machine",
                    "wait for it, or cancel it",
                );
            }
            claim.bind(&machine);
            claim.hold = Some(hold);
            Ok(())
        })?;
        self.checkpoint.capture = Some(Capture {
            source_disposition: if retires { "retire" } else { "keep" }.into(),
            source_id: machine.cloud_id,
            source_name: machine.name,
            settled_by: self.settling(),
            ..Capture::default()
        });
        (self.checkpoint.kind, self.checkpoint.route) = (native.kind.clone(), self.claim.route.clone());
        self.checkpoint.native = native;
        self.enter(Phase::Prepared)
    }

    fn readmit(&mut self) -> Result<()> {
        let is_held = self.claim.hold.as_ref().is_some_and(|hold| hold.id == self.checkpoint.id);
        if !is_held
            || !self.checkpoint.retires()
            || self.checkpoint.capture().source_id != self.claim.cloud_id
        {
            let error = ErrorKind::Usage
                .error(format!("checkpoint {} is no retirement of this machine", self.checkpoint.id));
            return Err(error.hint("use a new --checkpoint-id"));
        }
        self.confirm_account()
    }

    fn persist(&mut self, waits: bool, timeout: Option<Duration>) -> Result<()> {
        let (pace, start) = (self.provider.pace(), Instant::now());
        let timeout = timeout.or(pace.map(|pace| pace.timeout)).unwrap_or(SETTLING);
        while !self.advance()? && waits {
            let (left, step) =
                (timeout.saturating_sub(start.elapsed()), format!("{:?}", self.phase()).to_lowercase());
            if left.is_zero() {
                let cause = format!(
                    "checkpoint {} timed out after {}, and is {step}",
                    self.checkpoint.id,
                    units::duration(timeout)
                );
                return Err(ErrorKind::NotReady.error(cause).hint("raise --wait-timeout"));
            }
            self.leases.caller.notify(Notice::Step(format!(
                "waiting for {}, which is {step}",
                self.checkpoint.native.name
            )));
            thread::sleep(pace.map_or(self.images.interval(), |pace| pace.interval).min(left));
        }
        Ok(())
    }

    /// Does all that can be done without waiting. Returns whether that was all.
    fn advance(&mut self) -> Result<bool> {
        if self.phase() < Phase::Submitting {
            if !self.stop()? {
                return Ok(false);
            }
            self.submit()?;
        }
        if self.phase() == Phase::Failed {
            return Ok(true);
        }
        Ok(self.observe()?
            && (self.phase() == Phase::Failed || !self.checkpoint.retires() || self.retire()?))
    }

    /// Returns whether the source has just been seen as it must be for a save.
    fn stop(&mut self) -> Result<bool> {
        let is_waiting = self.phase() == Phase::Stopping && !self.sent.is_empty();
        let mut machine =
            if is_waiting { self.provider.poll(&self.claim.identity())? } else { self.source()? };
        if self.provider.pace().is_none() {
            let must_flush = self.images.copies_live_disk() && machine.power == Power::Running;
            return must_flush.then(|| self.flush(machine)).transpose().map(|_| true);
        }
        if machine.power == Power::Running && self.may_send(Phase::Stopping) {
            self.flush(machine)?;
            crabbox_link::dismiss(&self.leases.folders.cache, &self.claim.lease_id, false);
            self.enter(Phase::Stopping)?;
            self.provider.poll(&self.claim.identity())?;
            self.has_stopped = true;
            self.provider.switch(&self.claim.identity(), Power::Stopped)?;
            machine = self.provider.poll(&self.claim.identity())?;
        }
        match machine.power {
            Power::Stopped => Ok(true),
            Power::Running | Power::Starting | Power::Stopping | Power::Unknown => {
                self.enter(Phase::Stopping).map(|()| false)
            }
            _ => Err(ErrorKind::NotReady
                .error(format!("{} cannot be saved: it is {}", machine.name, machine.diagnostic))),
        }
    }

    fn flush(&mut self, machine: Machine) -> Result<()> {
        self.leases.wake(self.provider, &mut self.claim, machine, false)?;
        let endpoint = self.claim.endpoint.as_ref().expect("it has just been located");
        let flushed = self.leases.transport(&self.claim.lease_id, endpoint)?.probe("sync");
        flushed.map_err(|error| Error {
            cause: format!("cannot flush the source's disk: {}", error.cause),
            ..error
        })
    }

    fn submit(&mut self) -> Result<()> {
        self.checkpoint.capture().settled_by = self.settling();
        self.enter(Phase::Submitting)?;
        let Err(error) = self.images.save(&self.claim.identity(), &self.checkpoint.native) else {
            return Ok(());
        };
        let (is_refusal, retires) = (error.kind != ErrorKind::ResultUnknown, self.checkpoint.retires());
        let (wait, capture) =
            (self.provider.pace().map(|pace| pace.interval.min(AFTER_REFUSAL)), self.checkpoint.capture());
        capture.error = error.cause;
        if is_refusal && !retires {
            capture.settled_by = wait.map_or(0, from_now);
        }
        self.enter(Phase::Submitting)
    }

    /// Returns whether the snapshot has come to an end, ready or not.
    fn observe(&mut self) -> Result<bool> {
        let (is_settled, phase) = (self.checkpoint.is_settled(), self.phase());
        let next = match self.images.find(&self.checkpoint.native)? {
            Presence::Present(native, progress) => {
                self.checkpoint.native = *native;
                self.checkpoint.capture().error.clear();
                match progress {
                    Progress::Ready if phase == Phase::Retiring => phase,
                    _ if phase == Phase::Retiring => return Err(self.lost("is no longer ready")),
                    Progress::Pending => Phase::Pending,
                    Progress::Ready => Phase::Ready,
                    Progress::Failed => Phase::Failed,
                }
            }
            _ if phase != Phase::Submitting => return Err(self.lost("is not listed any more")),
            // A retirement's save is never given up unasked, since its caller would make another.
            _ if !is_settled || self.checkpoint.retires() => phase,
            _ => {
                self.confirm_account()?;
                let key = self.checkpoint.account_key();
                (!self.claim.account.is_empty())
                    .then(|| self.checkpoint.native.note(&key, &self.claim.account));
                Phase::Failed
            }
        };
        self.enter(next).map(|()| next >= Phase::Ready)
    }

    /// One listing proves too little to give a checkpoint up.
    fn lost(&self, what: &str) -> Error {
        let Checkpoint { id, native, .. } = &self.checkpoint;
        let error = ErrorKind::NotFound.error(format!("the image {} of checkpoint {id} {what}", native.name));
        error.hint(format!(
            "check the account and try again; `crabbox checkpoint delete {id} --local-only` gives it up"
        ))
    }

    /// Returns whether the source is known to be gone.
    fn retire(&mut self) -> Result<bool> {
        self.enter(Phase::Retiring)?;
        self.confirm_account()?;
        let mut found = self.leases.look(self.provider, &mut self.claim)?;
        let is_at_rest = |machine: &Machine| {
            matches!(machine.power, Power::Running | Power::Stopped | Power::Suspended | Power::Failed)
        };
        if found.as_ref().is_some_and(is_at_rest) && self.may_send(Phase::Retiring) {
            let removed = self.provider.delete(&self.claim.identity());
            found = self.leases.look(self.provider, &mut self.claim)?;
            removed
                .or_else(|error| if found.as_ref().is_some_and(is_at_rest) { Err(error) } else { Ok(()) })?;
        }
        if found.is_some() {
            return Ok(false);
        }
        self.confirm_account()?;
        self.enter(Phase::Retired)?;
        crabbox_link::dismiss(&self.leases.folders.cache, &self.claim.lease_id, true);
        self.leases.forget(&self.claim).map(|()| true)
    }

    /// A record whose image is ready has no more to tell of its capture.
    fn conclude(&mut self) -> Result<()> {
        self.checkpoint.capture.take_if(|capture| capture.phase == Phase::Ready);
        self.leases.save_checkpoint(&self.checkpoint)
    }

    /// Gives back a source that is kept, unless a snapshot of it may still be under way.
    fn finish(&mut self, waited: Result<()>) -> Result<()> {
        let (leases, id, phase) = (self.leases, self.checkpoint.id.clone(), self.phase());
        let outcome = match (phase, waited) {
            (Phase::Submitting | Phase::Pending, Err(error)) => {
                return Err(error.hint(format!(
                    "the source is held until the snapshot is ready; `crabbox checkpoint inspect {id} --verify` tells"
                )));
            }
            (Phase::Prepared | Phase::Stopping, waited) => leases.drop_checkpoint(&id).and(waited),
            (Phase::Failed, _) => {
                let reason = Some(self.checkpoint.capture().error.clone()).filter(|it| !it.is_empty());
                let reason = reason.unwrap_or(format!(
                    "its snapshot has failed or never came, and its state is {:?}",
                    self.checkpoint.native.state
                ));
                let error = ErrorKind::NotReady.error(format!("checkpoint {id} has failed: {reason}"));
                Err(error.hint(format!("`crabbox checkpoint delete {id}` removes what is left of it")))
            }
            (_, waited) => self.conclude().and(waited),
        };
        leases.change(&mut self.claim, |claim| {
            claim.hold = None;
            claim.touch(None);
        })?;
        if !self.has_stopped {
            return outcome;
        }
        let restarted =
            self.source().and_then(|machine| leases.wake(self.provider, &mut self.claim, machine, true));
        outcome?;
        restarted.map_err(|error| Error {
            cause: format!("checkpoint {id} is ready, but its source is not: {}", error.cause),
            ..error
        })
    }
}
