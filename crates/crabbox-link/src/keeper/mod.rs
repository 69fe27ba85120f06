//! What the link keeps between jobs, and how it does one. All of it can be dropped and made again.

mod pull;
mod run;

use std::os::unix::net::UnixStream;
use std::path::Path;
use std::thread;

use bstr::BString;
use crabbox_core::{ErrorKind, Result};
use crabbox_runner::frame;
use crabbox_runner::parallel::join;
use crabbox_runner::wire::{Check, Open, Opened, Reply, Request};
use crabbox_sync::{Checkout, Options, Rules, Scan};

use crate::job::{Job, Notice, Task};
use crate::launch::{Launch, Place};
use crate::record::Record;
use crate::server::Caller;
use crate::session::{Session, out_of_turn};

pub(crate) struct Keeper {
    place: Place,
    /// Whether more jobs will come.
    stays: bool,
    pub session: Option<Session>,
    scan: Option<Scan>,
    record: Option<Record>,
    last: Last,
}

/// What the last turn was like.
#[derive(Default)]
struct Last {
    name: BString,
    workdir: BString,
    boot: u64,
    options: Option<Options>,
    /// The scripts that were uploaded since the last sync, or with it.
    uploads: Vec<BString>,
}

/// A turn in progress. If it fails, these are dropped.
struct Turn<'a> {
    job: &'a Job,
    caller: &'a Caller,
    session: Session,
    record: Record,
}

impl Keeper {
    pub fn new(place: Place, stays: bool) -> Self {
        Self { place, stays, session: None, scan: None, record: None, last: Last::default() }
    }

    /// Ends with the session kept, and with a command running on it if the job has one.
    pub fn work(&mut self, job: &Job, owner: &str, caller: &Caller) -> Result<()> {
        let (mut turn, is_assuming) = self.begin(job, owner, caller)?;
        match &job.task {
            Task::Run { sync, upload, start } => {
                self.run(&mut turn, is_assuming, sync.as_deref(), upload.as_ref(), start.as_ref())?;
            }
            Task::Pull { backups, .. } => self.pull(&mut turn, backups.as_ref())?,
        }
        (self.session, self.record) = (Some(turn.session), Some(turn.record));
        Ok(())
    }

    /// Asks for the workspace and looks at the checkout meanwhile. Returns whether the answer is assumed.
    fn begin<'a>(&mut self, job: &'a Job, owner: &str, caller: &'a Caller) -> Result<(Turn<'a>, bool)> {
        let (sync, start) = match &job.task {
            Task::Run { sync, start, .. } => (sync.as_deref(), start.as_ref()),
            Task::Pull { .. } => (None, None),
        };
        let check = match (&job.task, sync) {
            (Task::Run { .. }, None) => Check::Nothing,
            (_, Some(sync)) if sync.discard => Check::Discard,
            (_, Some(sync)) if sync.options.checksum => Check::Content,
            _ => Check::Stamps,
        };
        let (remembers, trusts) =
            (sync.is_none_or(|it| it.remember), matches!(check, Check::Stamps | Check::Nothing));
        self.scan.take_if(|_| !(remembers && trusts));
        let record = self.record.take().filter(|record| remembers && record.ledger.is_current());
        let held = self.session.take().filter(Session::is_quiet);

        let root = Path::new(&self.place.checkout);
        let checkout = (self.scan.is_none() || check == Check::Nothing).then(|| Checkout::find(root));
        let name = match (&checkout, &self.scan) {
            (Some(Ok(checkout)), _) => checkout.name(),
            (None, Some(scan)) => scan.checkout().name(),
            (Some(Err(error)), _) if check != Check::Nothing => return Err(error.clone()),
            _ => Checkout::workspace_name(None, root),
        };
        let can_assume =
            held.is_some() && trusts && name == self.last.name && matches!(job.task, Task::Run { .. });
        let assumed = record.as_ref().filter(|_| can_assume).map(Record::tree);
        let (run_id, streams) = (job.run_id.clone(), start.map(|start| start.streams));
        let open = Open {
            name: name.clone(),
            run_id,
            owner: owner.into(),
            check,
            streams,
            assumed,
            stays: self.stays,
        };
        let open = Request::Open(open);
        let place = self.place.clone();
        let launch = || Launch::begin(&place, frame::encode(&open));

        // A workspace that exists checks itself while we scan. A new one waits for the guards.
        let early = (held.is_none() && place.ledger_file().exists()).then(launch).transpose()?;
        let mut held = held.map(|mut session| {
            session.limit_sync(job.sync_timeout);
            session.request(&open).map(|()| session)
        });
        let record = thread::scope(|scope| {
            let loading = (record.is_none() && remembers).then(|| scope.spawn(|| Record::load(&place)));
            self.look(job, checkout.and_then(Result::ok), caller)?;
            Ok(record.or(loading.map(join)).unwrap_or_else(|| Record::empty(&place)))
        })?;
        if check != Check::Nothing && self.scan.as_ref().is_some_and(|scan| scan.checkout().name() != name) {
            return Err(ErrorKind::LinkLost.error("the repository has a new name"));
        }
        self.last.name = name;
        let mut session = match held.take() {
            Some(session) => session?,
            None => {
                caller.notify(Notice::Step(format!("connecting to {}", place.transport.name())));
                let launch = early.map_or_else(launch, Ok)?;
                caller.cut_if_gone(&launch.connection);
                let (connection, has_helper) = launch.finish(&place, &|notice| caller.notify(notice))?;
                Session::new(connection, has_helper, place.transport.is_remote())?
            }
        };
        caller.cut_if_gone(&session.connection);
        if assumed.is_some() {
            session.assume();
        }
        Ok((Turn { job, caller, session, record }, assumed.is_some()))
    }

    /// Brings the scan up to date, if the job needs one, and applies the guards.
    fn look(&mut self, job: &Job, checkout: Option<Checkout>, caller: &Caller) -> Result<()> {
        let (rules, sync): (&Rules, _) = match &job.task {
            Task::Run { sync: None, .. } => return Ok(()),
            Task::Run { sync: Some(sync), .. } => (&sync.rules, Some(sync)),
            Task::Pull { rules, .. } => (rules, None),
        };
        caller.notify(Notice::Step("reading the checkout".into()));
        // The ignore file may have changed while the job waited.
        let (rules, earlier) =
            (rules.clone().with_ignore_file(self.place.checkout.as_ref())?, self.scan.take());
        let scan = self.scan.insert(match (earlier, checkout) {
            (Some(scan), _) => scan.refresh(rules)?,
            (None, checkout) => {
                let checkout =
                    checkout.map_or_else(|| Checkout::find(Path::new(&self.place.checkout)), Ok)?;
                (if self.stays { Scan::watched } else { Scan::new })(&checkout, rules)?
            }
        });
        if let Some(reason) = scan.unwatched() {
            caller.notify(Notice::Step(format!("read all of it, as it cannot be watched: {reason}")));
        }
        if let Some(warning) = sync.map(|sync| scan.guard(&sync.limits)).transpose()?.flatten() {
            caller.notify(Notice::Warning(warning));
        }
        Ok(())
    }

    /// Waits for the workspace and learns what it holds.
    fn await_workspace(&mut self, turn: &mut Turn) -> Result<Opened> {
        let Turn { job, caller, session, record } = turn;
        caller.notify(Notice::Step("checking the workspace".into()));
        let (opened, was_queued) = session.opened(job, &|notice| caller.notify(notice))?;
        if was_queued {
            self.look(job, None, caller)?;
        }
        record.learn(&self.place, session, &opened)?;
        (self.last.workdir, self.last.boot) = (opened.workdir.clone(), opened.boot);
        Ok(opened)
    }

    pub fn bell(&self) -> Option<&UnixStream> {
        self.scan.as_ref()?.bell()
    }

    /// Between jobs, reads what Git has just changed.
    pub fn anticipate(&mut self) {
        self.scan = self.scan.take().and_then(Scan::anticipate);
    }

    /// Between jobs, looks for what no event told of, until `should_stop`.
    pub fn audit(&mut self, should_stop: impl Fn() -> bool) {
        self.scan.iter_mut().for_each(|scan| scan.audit(&should_stop));
    }

    /// After a turn, hears what the command has changed. A session that fails at that is not kept.
    pub fn rest(&mut self, job: &Job) {
        let Some(mut session) = self.session.take().filter(|session| session.has_helper && self.stays) else {
            return;
        };
        session.limit_sync(job.sync_timeout);
        if let (Ok(Reply::Idle(damaged)), Some(record)) = (session.receive(), &mut self.record) {
            record.harm(&damaged);
            self.session = Some(session);
        }
    }
}

fn expect_committed(session: &mut Session) -> Result<()> {
    if let Reply::Committed = session.receive()? { Ok(()) } else { Err(out_of_turn()) }
}
