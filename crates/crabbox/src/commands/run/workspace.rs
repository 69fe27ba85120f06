//! Opening the lease's workspace and sending it the checkout.

use std::os::unix::ffi::OsStrExt;
use std::{env, thread};

use bstr::{BStr, ByteSlice};
use crabbox_core::{ErrorKind, Result, id, units};
use crabbox_link::{Notice, Place, Session, Update};
use crabbox_providers::Lease;
use crabbox_runner::wire::{Check, Open, Streams};
use crabbox_sync::{Options, Scan};

use super::report::Report;
use crate::args::Run;
use crate::config::keys;
use crate::project::Project;
use crate::ui::Ui;

pub struct Workspace<'a> {
    pub arguments: &'a Run,
    pub project: &'a Project,
    pub ui: &'a Ui,
    pub lease: &'a Lease,
}

impl Workspace<'_> {
    /// Returns with the commit still on its way, so that the command can follow in the same flight.
    pub fn sync(
        &self,
        streams: Option<Streams>,
        upload: Option<(&BStr, &[u8])>,
        report: &mut Report,
    ) -> Result<(Session, Update)> {
        let (settings, place, options) = (&self.project.settings, self.place(), self.options()?);
        let notify = |notice: Notice| self.show(notice);
        let connect = || Session::connect(place.clone(), self.open(streams, &report.run_id));
        let remember = || match settings.switch(&keys::FINGERPRINT) {
            true => Update::remembered(&place),
            false => Update::unremembered(&place),
        };
        // A workspace that exists checks itself while we scan. A new one waits for the guards.
        let early = place.is_warm().then(connect).transpose()?;
        let (scanned, mut update) = thread::scope(|scope| {
            let update = scope.spawn(remember);
            (self.scan(), update.join().expect("loading a ledger does not panic"))
        });
        let (mut scan, warning) = scanned?;
        warning.inspect(|warning| self.ui.warn(warning));

        self.step(format!("connecting to {}", place.transport.name()));
        let mut session = early.map_or_else(connect, Ok)?.finish(&notify)?;
        self.step("checking the workspace");
        let [queue, sync] = [&keys::QUEUE_TIMEOUT, &keys::SYNC_TIMEOUT].map(|key| settings.duration(key));
        let (mut opened, was_queued) = session.opened(queue, sync, &notify)?;
        report.workdir = opened.workdir.clone();
        if was_queued {
            (scan, update) = (self.scan()?.0, remember());
        }
        if scan.is_none() {
            if opened.interrupted {
                let error = ErrorKind::Sync.error("the last sync to this workspace was interrupted");
                return Err(error.hint("run once without --no-sync"));
            }
            // Nothing has checked the copy of the script that an earlier run left.
            opened.damaged.extend(upload.map(|(path, _)| path.to_owned()));
        }
        let sent = update.send(&mut session, &opened, self.arguments.full_resync, &notify, |transfer| {
            scan.iter()
                .try_for_each(|scan| transfer.checkout(scan, &options, upload.map(|(path, _)| path)))?;
            upload.iter().try_for_each(|(path, content)| transfer.generate(path, 0o700, content))
        })?;
        sent.warnings.iter().for_each(|warning| self.ui.warn(warning));
        self.step("applying the changes");
        report.sent = scan.is_some().then_some(sent);
        // Freeing a large scan takes longer than asking for the command does.
        std::mem::forget(scan);
        Ok((session, update))
    }

    fn place(&self) -> Place {
        let Lease { id, transport, work_root, .. } = self.lease.clone();
        let checkout = self.project.root.as_os_str().as_bytes();
        let key =
            id::fingerprint(&[checkout, id.as_bytes(), transport.name().as_bytes(), work_root.as_bytes()]);
        let program = env::current_exe().and_then(|program| program.canonicalize());
        let beside = program.ok().and_then(|program| Some(program.parent()?.to_owned()));
        Place {
            helpers: beside.filter(|_| self.project.settings.switch(&keys::HELPER)),
            cache: self.project.folders.cache.join("sync").join(key),
            lease_id: id,
            transport,
            work_root,
        }
    }

    fn options(&self) -> Result<Options> {
        let settings = &self.project.settings;
        Ok(Options {
            delete: settings.switch(&keys::DELETE),
            checksum: settings.switch(&keys::CHECKSUM),
            git: settings.switch(&keys::GIT_SEED),
            base_ref: settings.text(&keys::BASE_REF)?.map(String::from),
        })
    }

    fn open(&self, streams: Option<Streams>, run_id: &str) -> Open {
        let check = match self.arguments {
            Run { no_sync: true, .. } => Check::Nothing,
            Run { full_resync: true, .. } => Check::Discard,
            _ if self.project.settings.switch(&keys::CHECKSUM) => Check::Content,
            _ => Check::Stamps,
        };
        let name = match &self.project.checkout {
            Ok(checkout) => checkout.name(),
            Err(_) => {
                self.project.root.file_name().map_or(b"repo".as_bstr(), |name| name.as_bytes().into()).into()
            }
        };
        Open { name, run_id: run_id.into(), check, streams }
    }

    /// The scan, unless nothing is to sync, and the guards' warning.
    fn scan(&self) -> Result<(Option<Scan>, Option<String>)> {
        if self.arguments.no_sync {
            return Ok((None, None));
        }
        self.step("reading the checkout");
        let scan = self.project.scan()?;
        let allow_mass_deletion =
            env::var_os("CRABBOX_ALLOW_MASS_DELETIONS").is_some_and(|value| value == "1");
        let warning = scan.guard(&self.project.limits(), allow_mass_deletion)?;
        Ok((Some(scan), warning))
    }

    fn step(&self, step: impl AsRef<str>) {
        if self.arguments.verbose {
            self.ui.line(step.as_ref());
        }
        self.ui.progress(step.as_ref());
    }

    fn show(&self, notice: Notice) {
        match notice {
            Notice::Installing => self.step("installing the helper"),
            Notice::Plain(reason) if self.project.settings.switch(&keys::HELPER) => {
                self.ui.line(format!("using plain mode, which is slower: {reason}"));
            }
            Notice::Plain(_) => self.step("using plain mode"),
            Notice::Queued => {
                self.ui.line("another run has this workspace; waiting for it to end");
                self.ui.progress("queued");
            }
            Notice::Sending(sent) if self.ui.is_terminal => {
                let (files, bytes) = (units::count(sent.written, "file"), units::bytes(sent.bytes));
                self.ui.progress(format!("syncing: {files}, {bytes}"));
            }
            Notice::Sending(_) => {}
        }
    }
}
