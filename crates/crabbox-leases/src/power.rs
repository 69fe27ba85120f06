//! Bringing a machine to running, stopped or suspended, one command at a time.

use std::fs::{self, File};
use std::thread;
use std::time::{Duration, Instant};

use crabbox_core::settings::Settings;
use crabbox_core::{Error, ErrorKind, Result, units};
use crabbox_link::{Address, Notice};
use crabbox_providers::{Endpoint, Feature, Machine, Pace, Power, Provider};

use crate::claim::{Claim, READY, SUSPENDED};
use crate::store::{Leases, Lock};

/// The right to start, stop, save or delete a lease's machine.
pub(crate) struct Fence {
    _lock: File,
}

impl Leases {
    /// Each holder's waits have deadlines, so this one has too.
    pub(crate) fn fence(&self, lease_id: &str) -> Result<Fence> {
        let lock = self.lock_file(lease_id, Lock::Fence)?;
        if lock.try_lock().is_err() {
            self.caller
                .notify(Notice::Step(format!("waiting for another command to be done with {lease_id}")));
            lock.lock().map_err(|cause| self.failed(cause))?;
        }
        Ok(Fence { _lock: lock })
    }

    /// The fence, and the claim as it is then. Fails while a checkpoint holds the machine.
    pub(crate) fn take_charge(&self, lease_id: &str, current: Option<&Settings>) -> Result<(Fence, Claim)> {
        let fence = self.fence(lease_id)?;
        self.settle_hold(lease_id, current, &fence)?;
        Ok((fence, self.edit(lease_id, |claim| claim.refuse_released())?))
    }

    /// Suspends the machine, so that only its disk costs.
    pub fn pause(&self, claim: &Claim, current: &Settings) -> Result<Claim> {
        let provider = self.pausable(claim, current)?;
        let (_fence, mut claim) = self.take_charge(&claim.lease_id, Some(current))?;
        let machine = self.require(&*provider, &mut claim)?;
        self.suspend(&*provider, &mut claim, machine).map(|()| claim)
    }

    /// Starts the machine if need be, and returns once it lets us in.
    pub fn unpause(&self, claim: &Claim, current: &Settings) -> Result<Claim> {
        let provider = self.pausable(claim, current)?;
        let (_fence, mut claim) = self.take_charge(&claim.lease_id, Some(current))?;
        let machine = self.require(&*provider, &mut claim)?;
        self.wake(&*provider, &mut claim, machine, true).map(|()| claim)
    }

    fn pausable(&self, claim: &Claim, current: &Settings) -> Result<Box<dyn Provider>> {
        let adapter = claim.adapter()?;
        let provider = self.provider(claim, Some(current))?;
        provider
            .filter(|_| adapter.features.contains(&Feature::PauseResume))
            .ok_or_else(|| adapter.lacks("pause and resume"))
    }

    pub(crate) fn suspend(&self, provider: &dyn Provider, claim: &mut Claim, machine: Machine) -> Result<()> {
        crabbox_link::dismiss(&self.folders.cache, &claim.lease_id, false);
        self.bring(provider, claim, machine, Power::Suspended, true)?;
        self.change(claim, |claim| {
            claim.endpoint = None;
            claim.labels.set("state", SUSPENDED);
        })
    }

    /// Has the machine run, and notes where it is. One that ran already is tried only if it `must_answer`.
    pub(crate) fn wake(
        &self,
        provider: &dyn Provider,
        claim: &mut Claim,
        machine: Machine,
        must_answer: bool,
    ) -> Result<()> {
        let is_doubtful =
            must_answer || machine.power != Power::Running || claim.is_restarting || claim.state() != READY;
        let machine = self.bring(provider, claim, machine, Power::Running, true)?;
        let endpoint = provider.endpoint(&claim.identity(), &machine)?;
        let Some(pace) = provider.pace() else {
            return self.change(claim, |claim| claim.endpoint = Some(endpoint));
        };
        if claim.is_restarting {
            // It may have a new host key, on the same address.
            if let Address::Ssh(target) = &endpoint.address {
                _ = fs::remove_file(&target.known_hosts);
            }
            self.change(claim, |claim| claim.is_restarting = false)?;
        }
        if is_doubtful {
            self.await_ready(claim, &endpoint, pace.timeout)?;
        }
        self.change(claim, |claim| claim.become_ready(endpoint))
    }

    /// Waits for the `wanted` state, and asks for it at most once. Each reading is noted in the claim.
    pub(crate) fn bring(
        &self,
        provider: &dyn Provider,
        claim: &mut Claim,
        mut machine: Machine,
        wanted: Power,
        mut may_ask: bool,
    ) -> Result<Machine> {
        let Some(Pace { timeout, interval, .. }) = provider.pace() else { return Ok(machine) };
        let (start, goal) = (Instant::now(), format!("{wanted:?}").to_lowercase());
        let is_new = !may_ask;
        loop {
            self.change(claim, |claim| claim.bind(&machine))?;
            let fail = |what: String| {
                let error = ErrorKind::NotReady
                    .error(format!("{} {what}: it is {}", machine.name, machine.diagnostic));
                Err(error
                    .hint(format!("`crabbox inspect {}` shows it, while the lease lasts", claim.lease_id)))
            };
            let is_at_rest = matches!(machine.power, Power::Running | Power::Stopped | Power::Suspended);
            let left = timeout.saturating_sub(start.elapsed());
            match machine.power {
                power if power == wanted => return Ok(machine),
                Power::Failed | Power::Deleting => return fail(format!("cannot become {goal}")),
                _ if is_at_rest && is_new => return fail("did not start".into()),
                _ if is_at_rest && std::mem::take(&mut may_ask) => {
                    crabbox_link::dismiss(&self.folders.cache, &claim.lease_id, false);
                    self.change(claim, |claim| claim.is_restarting |= wanted == Power::Running)?;
                    provider.switch(&claim.identity(), wanted)?;
                }
                _ if left.is_zero() => {
                    return fail(format!(
                        "timed out after {}, before it was {goal}",
                        units::duration(timeout)
                    ));
                }
                _ => {
                    self.caller.notify(Notice::Step(format!("waiting for {} to be {goal}", machine.name)));
                    thread::sleep(interval.min(left));
                }
            }
            machine = provider.poll(&claim.identity())?;
        }
    }

    pub(crate) fn await_ready(&self, claim: &Claim, endpoint: &Endpoint, timeout: Duration) -> Result<()> {
        let Some(check) = &endpoint.ready_check else { return Ok(()) };
        let (start, mut pause) = (Instant::now(), Duration::from_millis(100));
        self.caller
            .notify(Notice::Step(format!("waiting for {}", endpoint.address.clone().resolve()?.name())));
        while let Err(error) = self.transport(&claim.lease_id, endpoint)?.probe(check) {
            self.get(&claim.lease_id)?.iter().try_for_each(Claim::refuse_released)?;
            if error.cause.contains(crabbox_link::CHANGED_HOST_KEY) {
                return Err(error);
            }
            if start.elapsed() + pause > timeout {
                let cause =
                    format!("{} was not ready in {}: {}", claim.slug, units::duration(timeout), error.cause);
                let error = Error { cause, ..error.into_kind(ErrorKind::Unreachable) };
                return Err(error.hint("check the provider, or raise lease.readyTimeout"));
            }
            thread::sleep(pause);
            pause = (pause * 3 / 2).min(Duration::from_secs(3));
        }
        Ok(())
    }
}
