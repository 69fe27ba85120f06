//! What a run says about itself when it ends.

use std::path::Path;
use std::time::{Duration, Instant};

use bstr::{BString, ByteSlice};
use crabbox_core::{Result, units};
use crabbox_runner::command::KILLED;
use crabbox_sync::Sent;
use serde_json::{Value, json};

use super::stop::Reason;
use crate::args::Run;
use crate::ui::Ui;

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

pub struct Report {
    pub start: Instant,
    pub run_id: String,
    repository: String,
    pub provider: &'static str,
    pub lease_id: String,
    pub slug: String,
    pub workdir: BString,
    pub lease: Duration,
    sync: Duration,
    /// `None` without a sync.
    pub sent: Option<Sent>,
    pub command: Option<Duration>,
    pub phases: Phases,
    pub stopped: Option<Reason>,
}

impl Report {
    pub fn new(run_id: String, repository: &Path) -> Self {
        Self {
            start: Instant::now(),
            run_id,
            repository: repository.display().to_string(),
            provider: "",
            lease_id: String::new(),
            slug: String::new(),
            workdir: BString::default(),
            lease: Duration::ZERO,
            sync: Duration::ZERO,
            sent: None,
            command: None,
            phases: Phases::default(),
            stopped: None,
        }
    }

    pub fn synced(&mut self) {
        self.sync = self.start.elapsed() - self.lease;
    }

    fn sync_skipped(&self) -> bool {
        !self.sent.as_ref().is_some_and(|sent| sent.changed)
    }

    /// Prints the outcome, and returns our exit status.
    pub fn finish(&self, outcome: Result<u8>, arguments: &Run, ui: &Ui) -> u8 {
        let status = match (&outcome, self.stopped) {
            (Err(error), _) => ui.error(error),
            (Ok(KILLED), Some(reason)) => reason.exit_code(),
            (Ok(status), None | Some(Reason::Signal(_))) => *status,
            (Ok(_), Some(reason)) => reason.exit_code(),
        };
        if let (Some(Reason::Timeout), Some(timeout)) = (self.stopped, arguments.timeout) {
            ui.line(format!("the command timed out after {} (--timeout)", units::duration(timeout)));
        }
        if outcome.is_ok() {
            ui.line(if ui.is_terminal && !arguments.verbose {
                self.brief(status)
            } else {
                self.full(status)
            });
        }
        if arguments.timing_json {
            ui.line(self.json(status, outcome.is_err()));
        }
        status
    }

    fn brief(&self, status: u8) -> String {
        let sync = match &self.sent {
            None => "not synced".into(),
            Some(sent) if !sent.changed => "unchanged".into(),
            Some(sent) => format!("synced {}", units::count(sent.written + sent.removed, "file")),
        };
        let [total, syncing] = [self.start.elapsed(), self.sync].map(units::duration);
        format!("exit {status} on {} in {total} ({sync}, {syncing})", self.slug)
    }

    /// The fields that scripts parse. Those that no provider here has stay, as `-` or zero.
    fn full(&self, status: u8) -> String {
        let Self { provider, lease_id, slug, run_id, repository, workdir, .. } = self;
        let times = [self.lease, self.sync, self.command.unwrap_or_default(), self.start.elapsed()];
        let [lease, sync, command, total] = times.map(units::duration);
        format!(
            "run summary lease={lease} bootstrap=0s sync={sync} command={command} total={total} \
             end_to_end={total} sync_skipped={} exit={status}\n\
             run details provider={provider} lease={lease_id} slug={slug} run={run_id} type=- \
             repo={repository} workdir={workdir} actions=- stop_command=- idle_timeout=-",
            self.sync_skipped()
        )
    }

    fn json(&self, status: u8, has_error: bool) -> Value {
        let (run_status, error_kind) = match (self.stopped, status) {
            _ if has_error => ("failed", "provider-error"),
            (Some(Reason::Timeout), _) => ("timed-out", "timeout"),
            (Some(_), _) => ("canceled", "canceled"),
            (None, 0) => ("succeeded", ""),
            (None, _) => ("failed", "command-exit"),
        };
        let (total, sent) = (self.start.elapsed().as_millis(), self.sent.as_ref());
        let phases = self.command.map(|length| self.phases.json(self.start + self.lease + self.sync, length));
        let mut report = json!({
            "provider": self.provider, "leaseId": self.lease_id, "slug": self.slug, "runId": self.run_id,
            "leaseMs": self.lease.as_millis(), "syncMs": self.sync.as_millis(),
            "syncSkipped": self.sync_skipped(), "syncFiles": sent.map(|sent| sent.written),
            "syncRemoved": sent.map(|sent| sent.removed), "syncBytes": sent.map(|sent| sent.bytes),
            "commandMs": self.command.unwrap_or_default().as_millis(), "commandPhases": phases,
            "totalMs": total, "endToEndMs": total,
            "exitCode": status, "runStatus": run_status, "errorKind": error_kind,
            "repoPath": self.repository, "workdir": self.workdir.to_string(),
        });
        if let Some(fields) = report.as_object_mut() {
            fields.retain(|name, value| name == "provider" || !(value.is_null() || value == ""));
        }
        report
    }
}
