//! `crabbox run`: check everything, take the lease, sync, run, release.

mod dotenv;
mod environment;
pub mod evidence;
mod invocation;
pub mod job;
pub mod notices;
pub mod report;
pub mod stop;
pub mod streams;

use std::ffi::OsString;
use std::time::{Duration, Instant};

use crabbox_core::{ErrorKind, Result, id};
use crabbox_evidence::{History, Mask, Record};
use crabbox_link::{Client, Following, Happening, Notice, Outcome, Place, Task};
use crabbox_runner::wire::{Ending, Exit, Start};
use crabbox_sync::Rules;
use serde_json::json;

use self::environment::Environment;
use self::evidence::{Plan, Recording};
use self::invocation::{Invocation, sha256};
use self::notices::Notices;
use self::report::{Report, Scene};
use self::stop::Stopper;
use crate::args::Run;
use crate::config::keys;
use crate::project::Project;
use crate::runs::Identity;
use crate::tenancy::{Occasion, Tenancy};
use crate::ui::{Ui, print};

/// How often a job is tried, if its link is lost before any command starts.
const ATTEMPTS: u32 = 6;
/// Grows by this much with each attempt.
const PAUSE: Duration = Duration::from_millis(100);

pub fn run(arguments: &Run, project: &Project, ui: &Ui) -> Result<u8> {
    run_with(arguments, project, ui, &Stopper::listen(ui)?)
}

/// `crabbox run --id LEASE WORDS`, as a step of a command that listens for signals already.
pub fn run_on(
    lease_id: &str,
    words: impl IntoIterator<Item = impl Into<OsString>>,
    project: &Project,
    ui: &Ui,
    stopper: &Stopper,
) -> Result<u8> {
    let lease = ["--id", lease_id].map(OsString::from);
    let mut arguments = crate::args::parse_run(lease.into_iter().chain(words.into_iter().map(Into::into)))?;
    crate::recipe::expand(&mut arguments, project, ui)?;
    run_with(&arguments, project, ui, stopper)
}

fn run_with(arguments: &Run, project: &Project, ui: &Ui, stopper: &Stopper) -> Result<u8> {
    let mut tenancy = Tenancy::new(&arguments.terms, project);
    let (mut report, outcome) = attempt(arguments, project, ui, stopper, &mut tenancy);
    report.note_release(tenancy.end(report.has_passed(&outcome), &project.settings, ui));
    Ok(report.finish(&outcome, arguments.verbose, arguments.timing_json, ui))
}

/// One run, which leaves the lease held.
pub fn attempt(
    arguments: &Run,
    project: &Project,
    ui: &Ui,
    stopper: &Stopper,
    tenancy: &mut Tenancy,
) -> (Report, Result<Option<Exit>>) {
    let mut report = Report::new(&project.root);
    let (notices, history) = (Notices::new(ui, arguments.verbose), History::of(&project.folders.state));
    let outcome =
        Runner { arguments, project, ui, stopper, notices, history, tenancy, report: &mut report }.run();
    // The machine may have gone or moved behind its link's back.
    let is_unreachable = outcome
        .as_ref()
        .is_err_and(|error| matches!(error.kind, ErrorKind::Unreachable | ErrorKind::LinkLost));
    if is_unreachable && report.command.is_none() && !arguments.script_stdin && tenancy.doubt() {
        report.recording.into_iter().for_each(Recording::forget);
        return attempt(arguments, project, ui, stopper, tenancy);
    }
    outcome.as_ref().err().inspect(|error| report.record_failure(error));
    report.stopped = stopper.reason();
    stopper.release();
    (report, outcome)
}

struct Runner<'a, 't> {
    arguments: &'a Run,
    project: &'a Project,
    ui: &'a Ui,
    stopper: &'a Stopper,
    notices: Notices<'a>,
    history: History,
    tenancy: &'a mut Tenancy<'t>,
    report: &'a mut Report,
}

impl Runner<'_, '_> {
    /// `None` where no command is followed to its end.
    fn run(&mut self) -> Result<Option<Exit>> {
        let Self { arguments, project, ui, .. } = *self;
        let invocation = Invocation::new(arguments)?;
        if arguments.sync_only && !arguments.words.is_empty() {
            ui.warn("--sync-only runs nothing, so the command is left out");
        }
        let environment = Environment::new(arguments, &project.settings, ui)?;
        let (plan, mask) = (Plan::new(arguments, project, ui)?, environment.mask());
        (self.report.label, self.report.timing_record) = (mask.text(&plan.label), plan.timing_record.clone());
        let sync = (!arguments.no_sync).then(|| job::sync(arguments, project)).transpose()?;
        self.history.prepare()?;
        let (lease, client, is_doomed) = self.lease()?;
        if let Some(names) = environment.names().filter(|_| invocation.is_some()) {
            ui.line(format!(
                "env forwarding provider={} behavior=forwarded vars={names}",
                self.report.provider
            ));
        }
        let prelude = (!plan.collection.is_empty()).then(crabbox_link::starting_line).unwrap_or_default();
        let command = self.persist(|runner| {
            // A new id each time, since the runner is told never to start one that was given up.
            let run_id = id::run_id(fastrand::u64(..));
            let own = [
                ("CRABBOX_LEASE_ID", &lease.lease_id),
                ("CRABBOX_RUN_ID", &run_id),
                ("CRABBOX_SLUG", &runner.report.slug),
            ];
            let start = invocation.as_ref().map(|invocation| Start {
                script: [prelude.as_bytes(), &invocation.script(arguments, &environment.exports(own))]
                    .concat()
                    .into(),
                streams: streams::wanted(arguments),
                timeout: arguments.timeout.filter(|timeout| !timeout.is_zero()),
                grace: (!arguments.detach).then(|| project.settings.duration(&keys::GRACE)),
                holds: !plan.collection.is_empty(),
            });
            runner.report.run_id = run_id;
            runner.report.recording.take().into_iter().for_each(Recording::forget);
            if start.is_some() {
                let journal =
                    runner.history.begin(runner.record(&lease, &plan, &mask, invocation.as_ref()))?;
                runner.tenancy.report_run(&journal.record.run_id)?;
                runner.report.recording = Some(Recording::new(journal, mask.clone()));
            }
            let upload = invocation.as_ref().and_then(Invocation::upload);
            runner.start(&client, Task::Run { sync: sync.clone(), upload, start })
        })?;
        ui.end_progress();
        let Some(command) = command else {
            return print(bstr::concat([b"synced ", &self.report.synced.workdir[..], b"\n"])).map(|()| None);
        };
        if arguments.detach {
            return self.detach(command).map(|()| None);
        }
        let scene = Scene { place: &lease, plan: &plan, is_doomed, is_verbose: arguments.verbose, ui };
        let exit = self.attend(command, &scene)?;
        match sync.filter(|_| arguments.pull) {
            Some(sync) if exit.ending == Ending::Exited && self.stopper.reason().is_none() => {
                self.pull(&client, sync.rules)?
            }
            Some(_) => ui.warn("nothing was pulled, because the command was cut short"),
            None => {}
        }
        Ok(Some(exit))
    }

    /// Also returns whether its machine may be deleted after the run.
    fn lease(&mut self) -> Result<(Place, Client, bool)> {
        let Self { arguments, project, ui, stopper, .. } = *self;
        let notify = |notice| self.notices.show(notice);
        let check =
            || if arguments.no_sync { Ok(()) } else { project.scan()?.guard(&project.limits()).map(drop) };
        let held = self.tenancy.take(&Occasion { project, ui, stopper, check: &check, fixed_id: None })?;
        let (place, is_fresh, is_managed) =
            (job::place(project, held), held.is_fresh, held.claim.is_managed());
        self.report.note_lease(&held.claim);

        // A link for a machine that is about to go would save nothing.
        let (settings, will_be_back) =
            (&project.settings, self.tenancy.stays(is_fresh) || self.tenancy.is_for_many_runs);
        let idle_timeout = (settings.switch(&keys::LINK) && will_be_back)
            .then(|| settings.duration(&keys::LINK_IDLE_TIMEOUT));
        let client =
            Client::new(place.clone(), idle_timeout, settings.duration(&keys::QUEUE_TIMEOUT), &notify)?;
        Ok((place, client, is_managed && !will_be_back))
    }

    fn persist<T>(&mut self, attempt: impl Fn(&mut Self) -> Result<T>) -> Result<T> {
        for failures in 0..ATTEMPTS - 1 {
            match attempt(self) {
                Err(error) if error.kind == ErrorKind::LinkLost => {
                    self.ui.line(format!("{}; trying again", error.cause));
                    std::thread::sleep(PAUSE * failures);
                }
                outcome => return outcome,
            }
        }
        attempt(self)
    }

    /// Syncs, and returns once the command, if there is one, has started.
    fn start(&mut self, client: &Client, task: Task) -> Result<Option<Following>> {
        let (run_id, notify) = (self.report.run_id.clone(), |notice: Notice| self.notices.show(notice));
        self.tenancy.write_output(&run_id)?;
        let started =
            client.submit(&job::job(self.project, &run_id, task), &notify).and_then(|mut outcome| {
                let happening = outcome.command.as_mut().map(|command| command.next(&notify)).transpose()?;
                match happening {
                    Some(Happening::NeverStarted) => {
                        Err(ErrorKind::LinkLost.error("link lost before the command started"))
                    }
                    _ => Ok(outcome),
                }
            });
        let Outcome { synced, command } = started.map_err(|error| {
            if error.kind == ErrorKind::LinkLost && error.hint.is_none() {
                error.hint("the command did not start; run again")
            } else {
                error
            }
        })?;
        synced.sent.iter().flat_map(|sent| &sent.warnings).for_each(|warning| self.ui.warn(warning));
        if let Some(command) = &command {
            self.stopper.watch(command.controller());
            self.report.recording.iter_mut().for_each(|recording| recording.note_start(&synced));
        }
        self.report.note_sync(synced);
        Ok(command)
    }

    fn record(&self, lease: &Place, plan: &Plan, mask: &Mask, invocation: Option<&Invocation>) -> Record {
        let (Self { arguments, report, .. }, Identity { owner, org }) = (self, Identity::given());
        let mut command: Vec<_> =
            arguments.words.iter().map(|word| mask.text(&word.to_string_lossy())).collect();
        match invocation {
            Some(Invocation::Script { content, .. }) => {
                let file = arguments.script.as_ref().map(|file| format!("--script={}", file.display()));
                command.splice(
                    ..0,
                    [file.unwrap_or("--script-stdin".into()), format!("sha256:{}", sha256(content))],
                );
            }
            _ if arguments.shell => command = vec![command.join(" ")],
            _ => {}
        }
        let (started_at, leased_at) = report.times();
        Record {
            run_id: report.run_id.clone(),
            lease_id: lease.lease_id.clone(),
            slug: report.slug.clone(),
            provider: report.provider.clone(),
            class: report.class.clone(),
            server_type: report.machine_type.clone(),
            owner,
            org,
            repo_root: self.project.root.to_string_lossy().into(),
            address: serde_json::to_value(lease.transport.address()).unwrap_or_default(),
            work_root: lease.work_root.clone(),
            command,
            label: report.label.clone(),
            detached: arguments.detach,
            has_secrets: !mask.is_empty(),
            collection: plan.collection.clone(),
            started_at,
            leased_at,
            ..Record::default()
        }
    }

    fn detach(&mut self, command: Following) -> Result<()> {
        command.leave();
        // Letting go of the record leaves it to `attach`.
        (self.report.is_detached, self.report.recording) = (true, None);
        let Report { run_id, lease_id, .. } = &*self.report;
        let answer = json!({ "runId": run_id, "leaseId": lease_id });
        print(if self.arguments.json { format!("{answer}\n") } else { format!("{run_id}\n") })?;
        self.tenancy.detach(run_id)
    }

    fn attend(&mut self, mut command: Following, scene: &Scene) -> Result<Exit> {
        let started = Instant::now();
        streams::connect_input(&command.controller(), self.arguments, self.stopper, self.ui)?;
        self.report.phases =
            (self.arguments.timing_json || scene.plan.timing_record.is_some()).then(Default::default);
        self.report.recording.iter_mut().try_for_each(|recording| recording.listen(scene.plan))?;
        let exit = streams::relay(&mut command, self.ui, &self.notices, self.report, || {
            self.stopper.output_closed()
        });
        (self.report.command, self.report.stopped) = (Some(started.elapsed()), self.stopper.reason());
        let exit = exit?;
        self.stopper.end_command();
        self.report.settle(exit, scene);
        command.leave();
        Ok(exit)
    }

    fn pull(&mut self, client: &Client, rules: Rules) -> Result<()> {
        let backups = self.history.backups(&self.report.run_id);
        let job = job::job(
            self.project,
            &self.report.run_id,
            Task::Pull { rules, backups: backups.clone().into() },
        );
        self.persist(|runner| client.submit(&job, &|notice| runner.notices.show(notice)))?;
        self.ui.end_progress();
        if backups.exists() {
            self.ui
                .line(format!("your uncommitted versions of what was replaced are in {}", backups.display()));
        }
        if self.notices.kept.get() > 0 {
            self.ui.line(
                "the next sync replaces the runner's versions; until then `run --no-sync` can show them",
            );
        }
        Ok(())
    }
}
