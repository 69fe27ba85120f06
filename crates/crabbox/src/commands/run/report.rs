//! What a run says about itself when it ends.

use std::path::Path;
use std::time::{Duration, Instant};

use bstr::ByteSlice;
use crabbox_core::{ErrorKind, Result, units};
use crabbox_leases::Claim;
use crabbox_link::Synced;
use crabbox_runner::command::KILLED;
use crabbox_runner::wire::{Ending, Exit};
use serde_json::{Value, json};

use super::stop::Reason;
use crate::runs::{self, Runs};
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
    pub phases: Phases,
    pub stopped: Option<Reason>,
    pub is_detached: bool,
    /// How the lease's release went, if it was to be released.
    pub released: Option<Result<()>>,
    machine_type: String,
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

impl Report {
    pub fn new(repository: &Path) -> Self {
        Self { repository: repository.display().to_string(), ..Self::default() }
    }

    pub fn note_lease(&mut self, claim: &Claim) {
        (self.provider, self.lease_id, self.slug) =
            (claim.provider.clone(), claim.lease_id.clone(), claim.slug.clone());
        (self.lease, self.machine_type) = (self.start.0.elapsed(), claim.labels.get("server_type").into());
        if claim.is_managed() {
            self.idle_timeout = claim.labels.idle_timeout().map(units::duration).unwrap_or_default();
            self.stop_command = claim.stop_command();
        }
    }

    pub fn has_passed(&self, outcome: &Result<Option<Exit>>) -> bool {
        outcome
            .as_ref()
            .is_ok_and(|exit| exit.is_none_or(|exit| Verdict::of(exit, self.stopped).1 == "succeeded"))
    }

    pub fn note_sync(&mut self, synced: Synced) {
        (self.sync, self.synced) = (self.start.0.elapsed() - self.lease, synced);
    }

    /// The command's result matters more than its record, so a failure here is let pass.
    pub fn record_end(&self, runs: &Runs, exit: Exit) {
        let Verdict(status, ending, _) = Verdict::of(exit, None);
        _ = runs.add(&self.run_id, &json!({ "endedAt": runs::now(), "exitCode": status, "ending": ending }));
    }

    fn sync_skipped(&self) -> bool {
        !self.synced.sent.as_ref().is_some_and(|sent| sent.changed)
    }

    /// Prints the outcome, and returns our exit status.
    pub fn finish(&self, outcome: &Result<Option<Exit>>, is_verbose: bool, as_json: bool, ui: &Ui) -> u8 {
        let Verdict(status, ending, words) = match outcome {
            Ok(Some(exit)) => Verdict::of(*exit, self.stopped),
            Ok(None) => Verdict(0, if self.is_detached { "detached" } else { "succeeded" }, None),
            Err(error) => {
                let ending = match error.kind {
                    ErrorKind::LinkLost | ErrorKind::ResultUnknown => "link-lost",
                    ErrorKind::RunnerGone => "runner-gone",
                    _ => "error",
                };
                Verdict(ui.error(error), ending, None)
            }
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
            "command-failed" | "out-of-memory" => ("failed", "command-exit"),
            _ => ("failed", "provider-error"),
        };
        let (total, sent) = (self.start.0.elapsed().as_millis(), self.synced.sent.as_ref());
        let phases =
            self.command.map(|length| self.phases.json(self.start.0 + self.lease + self.sync, length));
        let mut report = json!({
            "provider": self.provider, "leaseId": self.lease_id, "slug": self.slug, "runId": self.run_id,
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
