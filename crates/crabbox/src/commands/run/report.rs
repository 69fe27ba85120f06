//! What a run says about itself when it ends.

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant, SystemTime};

use bstr::ByteSlice;
use crabbox_core::{Error, ErrorKind, Result, units};
use crabbox_leases::Claim;
use crabbox_link::{Place, Synced};
use crabbox_runner::command::KILLED;
use crabbox_runner::wire::{Ending, Exit};
use serde_json::{Value, json};

use super::evidence::{self, Artifact, Plan, Recording};
use super::stop::Reason;
use crate::ui::{Ui, or_dash};

const TIMED_OUT: u8 = 124;
const PHASE_MARK: &[u8] = b"CRABBOX_PHASE:";
const LONGEST_PHASE_LINE: usize = 256;
const MOST_PHASES: usize = 1000;

/// The phases that the command announced in its output.
#[derive(Default)]
pub struct Phases {
    /// The start of the current line of each stream.
    lines: [Vec<u8>; 2],
    opened: Vec<(String, Instant)>,
}

impl Phases {
    pub fn read(&mut self, stream: usize, bytes: &[u8]) {
        let line = &mut self.lines[stream];
        for piece in bytes.lines_with_terminator() {
            line.extend(&piece[..piece.len().min(LONGEST_PHASE_LINE - line.len())]);
            if !piece.ends_with(b"\n") {
                continue;
            }
            let name = line.strip_prefix(PHASE_MARK).map(<[u8]>::trim_ascii).filter(|name| !name.is_empty());
            if let Some(name) = name.filter(|_| self.opened.len() < MOST_PHASES) {
                self.opened.push((name.to_str_lossy().into(), Instant::now()));
            }
            line.clear();
        }
    }

    fn json(&self, start: Instant, length: Duration) -> Value {
        let opened = self.opened.iter().map(|(name, at)| (name.as_str(), *at));
        let ends = self.opened.iter().map(|(_, at)| *at).chain([start + length]);
        let phases = [("user-command", start)].into_iter().chain(opened).zip(ends);
        phases.map(|((name, from), to)| json!({ "name": name, "ms": (to - from).as_millis() })).collect()
    }
}

struct Started(Instant);

impl Default for Started {
    fn default() -> Self {
        Self(Instant::now())
    }
}

#[derive(Default)]
pub struct Report {
    start: Started,
    pub run_id: String,
    repository: String,
    pub provider: String,
    pub lease_id: String,
    pub slug: String,
    pub lease: Duration,
    sync: Duration,
    pub synced: Synced,
    pub command: Option<Duration>,
    /// Read only if they will be shown.
    pub phases: Option<Phases>,
    pub stopped: Option<Reason>,
    pub is_detached: bool,
    /// How the lease's release went, if it was to be released.
    pub released: Option<Result<()>>,
    pub recording: Option<Recording>,
    /// Why the run fails although its command has passed.
    objection: Option<Error>,
    pub label: String,
    pub timing_record: Option<PathBuf>,
    pub class: String,
    pub machine_type: String,
    idle_timeout: String,
    stop_command: String,
}

/// How a run ended: our exit status, a name for JSON, and words if it needs any.
struct Verdict(u8, &'static str, Option<String>);

impl Verdict {
    fn of(Exit { status, ending }: Exit, stopped: Option<Reason>) -> Self {
        let said = |status, name, words: &str| Self(status, name, Some(words.into()));
        match (ending, stopped) {
            (Ending::TimedOut, _) => {
                said(TIMED_OUT, "timed-out", "timed out: the command outlasted --timeout")
            }
            (_, Some(reason @ Reason::OutputClosed)) => Self(reason.exit_code(), "canceled", None),
            (_, Some(reason)) => {
                Self(if status == KILLED { reason.exit_code() } else { status }, "canceled", None)
            }
            (Ending::OutOfMemory, _) => said(
                status,
                "out-of-memory",
                "killed for memory: the runner ran out\nhint: use a larger runner, or fewer jobs at once",
            ),
            // A command that was cut short has not passed, however politely it left.
            (Ending::Canceled | Ending::Stopped, _) => {
                said(status.max(1), "canceled", "the run was canceled")
            }
            (Ending::Abandoned, _) => {
                said(status.max(1), "abandoned", "the run was ended because its client was gone (run.grace)")
            }
            (Ending::Exited, _) if status == 0 => Self(0, "succeeded", None),
            (Ending::Exited, _) => {
                said(status, "command-failed", &format!("command failed with status {status}"))
            }
        }
    }
}

fn ending_of(error: &Error) -> &'static str {
    match error.kind {
        ErrorKind::LinkLost | ErrorKind::ResultUnknown => "link-lost",
        ErrorKind::RunnerGone => "runner-gone",
        _ => "error",
    }
}

/// Where a command has ended.
pub struct Scene<'a> {
    pub place: &'a Place,
    pub plan: &'a Plan,
    /// Whether the machine may be deleted next.
    pub is_doomed: bool,
    pub is_verbose: bool,
    pub ui: &'a Ui,
}

impl Report {
    pub fn new(repository: &Path) -> Self {
        Self { repository: repository.display().to_string(), ..Self::default() }
    }

    pub fn note_lease(&mut self, claim: &Claim) {
        (self.provider, self.lease_id, self.slug) =
            (claim.provider.clone(), claim.lease_id.clone(), claim.slug.clone());
        (self.lease, self.machine_type) = (self.start.0.elapsed(), claim.labels.get("server_type").into());
        self.class = claim.labels.get("class").into();
        if claim.is_managed() {
            self.idle_timeout = claim.labels.idle_timeout().map(units::duration).unwrap_or_default();
            self.stop_command = claim.stop_command();
        }
    }

    /// In Unix milliseconds, when the run began and when it had its lease.
    pub fn times(&self) -> (u64, u64) {
        let start = crabbox_evidence::now().saturating_sub(self.start.0.elapsed().as_millis() as u64);
        (start, start + self.lease.as_millis() as u64)
    }

    fn verdict(&self, exit: Exit) -> Verdict {
        match &self.objection {
            Some(error) => Verdict(error.kind.exit_code(), "evidence-failed", Some(error.to_string())),
            None => Verdict::of(exit, self.stopped),
        }
    }

    pub fn has_passed(&self, outcome: &Result<Option<Exit>>) -> bool {
        outcome.as_ref().is_ok_and(|exit| exit.is_none_or(|exit| self.verdict(exit).1 == "succeeded"))
    }

    pub fn note_sync(&mut self, synced: Synced) {
        (self.sync, self.synced) = (self.start.0.elapsed() - self.lease, synced);
    }

    /// Collects what the command has left, and ends the record. The workspace must still be the run's.
    pub fn settle(&mut self, exit: Exit, scene: &Scene) {
        let Some(mut recording) = self.recording.take() else { return };
        let Scene { place, plan, is_doomed, is_verbose, ui } = *scene;
        let ending = self.verdict(exit).1;
        let has_passed = ending == "succeeded";
        let is_whole = !matches!(ending, "canceled" | "abandoned") && recording.record().exit_code.is_none();
        match if is_whole { recording.collect(place, ui) } else { Ok(()) } {
            outcome if has_passed => {
                self.objection = outcome.and_then(|()| recording.certify(plan, ui)).err()
            }
            // Failed tests need no mention beside a failed command.
            Err(error) if error.kind != ErrorKind::Other => ui.warn(error.cause),
            _ => {}
        }
        let Verdict(status, ending, _) = self.verdict(exit);
        recording.end(Some(status), ending, self.objection.as_ref());
        if is_whole && !has_passed {
            recording.explain(is_doomed.then_some(place), is_verbose, ui);
        }
        self.recording = Some(recording);
    }

    pub fn record_failure(&mut self, error: &Error) {
        let ending = ending_of(error);
        let status = Some(error.kind.exit_code()).filter(|_| ending == "error");
        self.recording.iter_mut().for_each(|recording| recording.end(status, ending, Some(error)));
    }

    pub fn note_release(&mut self, released: Option<Result<()>>) {
        self.recording
            .iter_mut()
            .filter(|_| matches!(released, Some(Ok(()))))
            .for_each(Recording::note_release);
        self.released = released;
    }

    fn sync_skipped(&self) -> bool {
        !self.synced.sent.as_ref().is_some_and(|sent| sent.changed)
    }

    /// Prints the outcome, and returns our exit status.
    pub fn finish(&self, outcome: &Result<Option<Exit>>, is_verbose: bool, as_json: bool, ui: &Ui) -> u8 {
        let Verdict(status, ending, words) = match outcome {
            Ok(Some(exit)) => self.verdict(*exit),
            Ok(None) => Verdict(0, if self.is_detached { "detached" } else { "succeeded" }, None),
            Err(error) => Verdict(ui.error(error), ending_of(error), None),
        };
        let status = match &self.released {
            Some(Err(error)) if status == 0 => error.kind.exit_code(),
            _ => status,
        };
        words.inspect(|words| ui.line(words));
        if self.is_detached {
            ui.line(format!("running on {}; follow it with `crabbox attach {}`", self.slug, self.run_id));
        } else if outcome.is_ok() {
            ui.line(if ui.is_terminal && !is_verbose { self.brief(status) } else { self.full(status) });
        }
        if let Some(file) = &self.timing_record {
            let command = self.recording.as_ref().map(|recording| recording.record().command_line());
            let line = json!({
                "schemaVersion": 1, "recordedAt": units::timestamp(SystemTime::now()), "source": "run",
                "benchmark": { "commandDisplay": command.unwrap_or_default() }, "timing": self.json(status, ending),
            });
            _ = evidence::append(file, &format!("{line}\n")).inspect_err(|error| ui.warn(error));
        }
        if as_json {
            ui.line(self.json(status, ending));
        }
        status
    }

    fn brief(&self, status: u8) -> String {
        let syncing = units::duration(self.sync);
        let sync = match &self.synced.sent {
            None => String::new(),
            Some(sent) if !sent.changed => format!(" (unchanged, {syncing})"),
            Some(sent) => {
                format!(" (synced {}, {syncing})", units::count(sent.written + sent.removed, "file"))
            }
        };
        format!("exit {status} on {} in {}{sync}", self.slug, units::duration(self.start.0.elapsed()))
    }

    /// The fields that scripts parse. Those that no provider here has stay, as `-` or zero.
    fn full(&self, status: u8) -> String {
        let Self { provider, lease_id, slug, run_id, repository, synced: Synced { workdir, .. }, .. } = self;
        let times = [self.lease, self.sync, self.command.unwrap_or_default(), self.start.0.elapsed()];
        let stop =
            if self.stop_command.is_empty() { String::new() } else { format!("{:?}", self.stop_command) };
        let [kind, stop, idle] = [&self.machine_type, &stop, &self.idle_timeout].map(|it| or_dash(it));
        let [lease, sync, command, total] = times.map(units::duration);
        format!(
            "run summary lease={lease} bootstrap=0s sync={sync} command={command} total={total} \
             end_to_end={total} sync_skipped={} exit={status}\n\
             run details provider={provider} lease={lease_id} slug={slug} run={run_id} type={kind} \
             repo={repository} workdir={workdir} actions=- stop_command={stop} idle_timeout={idle}",
            self.sync_skipped()
        )
    }

    fn json(&self, status: u8, ending: &str) -> Value {
        let (run_status, error_kind) = match ending {
            "detached" => ("", ""),
            "succeeded" => ("succeeded", ""),
            "timed-out" => ("timed-out", "timeout"),
            "canceled" | "abandoned" => ("canceled", "canceled"),
            "command-failed" | "out-of-memory" | "evidence-failed" => ("failed", "command-exit"),
            _ => ("failed", "provider-error"),
        };
        let (total, sent) = (self.start.0.elapsed().as_millis(), self.synced.sent.as_ref());
        let phases = self.phases.as_ref().zip(self.command);
        let phases =
            phases.map(|(phases, length)| phases.json(self.start.0 + self.lease + self.sync, length));
        let file =
            |it: &Artifact| json!({ "kind": it.kind, "path": it.path.to_string_lossy(), "bytes": it.bytes });
        let artifacts: Vec<_> = self.recording.iter().flat_map(|it| &it.artifacts).map(file).collect();
        let mut report = json!({
            "provider": self.provider, "leaseId": self.lease_id, "slug": self.slug, "runId": self.run_id,
            "label": self.label, "artifacts": Some(artifacts).filter(|artifacts| !artifacts.is_empty()),
            "leaseMs": self.lease.as_millis(), "syncMs": self.sync.as_millis(),
            "syncSkipped": self.sync_skipped(), "syncFiles": sent.map(|sent| sent.written),
            "syncRemoved": sent.map(|sent| sent.removed), "syncBytes": sent.map(|sent| sent.bytes),
            "commandMs": self.command.unwrap_or_default().as_millis(), "commandPhases": phases,
            "totalMs": total, "endToEndMs": total,
            "exitCode": status, "runStatus": run_status, "errorKind": error_kind,
            "repoPath": self.repository, "workdir": self.synced.workdir.to_string(),
            "treeDigest": self.synced.digest, "ending": ending,
            "machineType": self.machine_type, "stopCommand": self.stop_command, "idleTimeout": self.idle_timeout,
            "leaseStopped": self.released.as_ref().map(Result::is_ok),
            "leaseStopError": self.released.as_ref().and_then(|released| Some(&released.as_ref().err()?.cause)),
        });
        if let Some(fields) = report.as_object_mut() {
            fields.retain(|name, value| name == "provider" || !(value.is_null() || value == ""));
        }
        report
    }
}
