//! The clients that follow a run, each through a helper.

use std::collections::BTreeMap;
use std::fs::File;
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::thread;
use std::time::Instant;

use super::supervisor::Run;
use crate::frame;
use crate::wire::{Ending, Feedback, Follow, Reply, Role};

#[derive(Default)]
pub(super) struct Followers {
    /// Each with how many events it has.
    present: BTreeMap<u64, (Role, u64)>,
    joined: u64,
    driver_has: u64,
    /// Since when there has been none.
    pub alone_since: Option<Instant>,
    /// Whether the driver has the last event.
    pub is_collected: bool,
}

impl Followers {
    pub fn has(&self, wanted: Role) -> bool {
        self.present.values().any(|(role, _)| *role == wanted)
    }

    /// The first event that somebody may still ask for. A viewer can take the place of a driver that is away.
    fn needed_from(&self, is_detached: bool) -> u64 {
        let awaits_driver = !is_detached && (self.has(Role::Driver) || !self.has(Role::Viewer));
        let viewers = self.present.values().filter(|(role, _)| *role == Role::Viewer).map(|(_, has)| *has);
        viewers.chain(awaits_driver.then_some(self.driver_has)).min().unwrap_or(u64::MAX)
    }

    fn note(&mut self, number: u64, role: Role, has: u64) {
        self.present.insert(number, (role, has));
        if role == Role::Driver {
            self.driver_has = self.driver_has.max(has);
        }
    }
}

impl Run {
    pub fn admit_followers(&'static self, listener: UnixListener) {
        for socket in listener.incoming().flatten() {
            thread::spawn(move || {
                let (follow, mut files) = frame::read_with(&socket).ok()?;
                self.serve(socket, follow, files.pop()?.into(), true)
            });
        }
    }

    fn change_followers<T>(&self, change: impl FnOnce(&mut Followers) -> T) -> T {
        self.change(|state| {
            let (result, followers) = (change(&mut state.followers), &mut state.followers);
            followers.alone_since = followers.present.is_empty().then(Instant::now);
            self.spool.keep_from(followers.needed_from(self.grace.is_none()));
            result
        })
    }

    /// Starts to write events to `output`, and to act on what comes from the `helper`.
    pub fn serve(
        &'static self,
        helper: UnixStream,
        follow: Follow,
        output: File,
        confirm: bool,
    ) -> Option<()> {
        let (role, writer) = (follow.role, helper.try_clone().ok()?);
        let number = self.change_followers(|followers| {
            followers.joined += 1;
            followers.note(followers.joined, role, follow.from);
            followers.joined
        });
        if confirm {
            _ = frame::write(&helper, &());
        }
        if role == Role::Canceller {
            self.end(Ending::Canceled);
        }
        let is_gone = Arc::new(AtomicBool::new(false));
        let has_hung_up = is_gone.clone();
        thread::spawn(move || {
            let fed = match (role, self.grace) {
                (Role::Driver, None) => frame::write(&output, &Reply::Following { at: 0, dropped: 0 }),
                _ => self.spool.feed(&follow, &output, &has_hung_up),
            };
            drop(output);
            fed.and_then(|()| frame::write(&writer, &()))
                .or_else(|_| writer.shutdown(std::net::Shutdown::Both))
        });
        thread::spawn(move || {
            let is_collected = loop {
                match frame::read(&helper) {
                    Ok(Feedback::Control(number, control)) => self.obey(number, control),
                    Ok(Feedback::Received(has)) => self.change_followers(|all| all.note(number, role, has)),
                    Ok(Feedback::Deserted) => self.evict(),
                    last => break last.is_ok(),
                }
            };
            // One that has collected was fed to the end, and its helper must hear so.
            if !is_collected {
                self.spool.hang_up(&is_gone);
            }
            self.change_followers(|followers| {
                followers.present.remove(&number);
                followers.is_collected |= is_collected && role == Role::Driver && self.grace.is_some();
            });
        });
        Some(())
    }
}
