//! Keeping one run's evidence, from its start to its release.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::PathBuf;

use crabbox_core::{Error, ErrorKind, Result, units};
use crabbox_evidence::log::{self, Log};
use crabbox_evidence::{Journal, Mask, Record, now, timestamp};
use crabbox_link::{Place, Synced};
use crabbox_runner::wire::{Sample, Stream};
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use super::destination::{self, cannot_write};
use super::{Plan, bundle, collect, proof};
use crate::commands::evidence::results;
use crate::runs::without_nulls;
use crate::ui::Ui;

const MOST_FAILURES_SHOWN: usize = 10;

/// A file here that the run has left.
pub struct Artifact {
    pub kind: &'static str,
    pub path: PathBuf,
    pub bytes: u64,
}

pub struct Recording {
    journal: Journal,
    mask: Mask,
    log: Option<log::Writer>,
    captures: [Option<(File, Artifact)>; 2],
    /// Of all the output, if a receipt needs that.
    digest: Option<Sha256>,
    pub artifacts: Vec<Artifact>,
}

impl Recording {
    pub fn new(journal: Journal, mask: Mask) -> Self {
        let (log, captures, digest, artifacts) = Default::default();
        Self { journal, mask, log, captures, digest, artifacts }
    }

    pub fn record(&self) -> &Record {
        &self.journal.record
    }

    pub fn forget(self) {
        self.journal.forget();
    }

    pub fn note_start(&mut self, synced: &Synced) {
        let record = &mut self.journal.record;
        (record.command_at, record.tree_digest) = (Some(now()), synced.digest.clone());
        record.workdir = synced.workdir.to_string();
        self.journal.save();
    }

    /// Gets ready for the output, from its first byte.
    pub fn listen(&mut self, plan: &Plan) -> Result<()> {
        self.log = Some(log::Writer::new(self.journal.log_file(), &self.mask));
        self.digest = plan.receipt.as_ref().map(|_| Sha256::new());
        // An earlier run's must not speak for this one.
        let certificates =
            plan.proof.iter().map(|(path, _)| path).chain(plan.receipt.iter().map(|(path, _)| path));
        certificates.filter(|path| !destination::is_stream(path)).for_each(|path| _ = fs::remove_file(path));
        for (position, kind) in ["capture-stdout", "capture-stderr"].into_iter().enumerate() {
            let Some(path) = plan.captures[position].clone() else { continue };
            let file = cannot_write(destination::create(&path), &path)?;
            self.captures[position] = Some((file, Artifact { kind, path, bytes: 0 }));
        }
        Ok(())
    }

    /// `None` unless the stream goes to a file, in place of ours and the log.
    pub fn capture(&mut self, stream: Stream, bytes: &[u8]) -> Option<io::Result<()>> {
        self.digest.iter_mut().for_each(|digest| digest.update(bytes));
        let (file, artifact) = self.captures[stream as usize].as_mut()?;
        artifact.bytes += bytes.len() as u64;
        Some(file.write_all(bytes))
    }

    pub fn log(&mut self, stream: Stream, buffer: &mut Vec<u8>, length: usize) {
        self.log.iter_mut().for_each(|log| log.add(stream, buffer, length));
    }

    pub fn note_dropped_output(&mut self) {
        self.journal.record.log_truncated = true;
    }

    fn finish_log(&mut self) -> Option<()> {
        let ((bytes, is_truncated), record) = (self.log.take()?.finish(), &mut self.journal.record);
        (record.log_bytes, record.log_truncated) = (bytes, record.log_truncated || is_truncated);
        Some(())
    }

    pub fn note_exit(&mut self, samples: &[Sample]) {
        let (has_log, record) = (self.finish_log().is_some(), &mut self.journal.record);
        record.has_whole_log |= has_log;
        let (start, first) = (record.command_at.unwrap_or(record.leased_at), samples.first());
        // The runner's own clock may be off, and its uptime is not.
        let since_start =
            |it: &Sample| ((it.uptime_seconds - first.unwrap_or(it).uptime_seconds) * 1e3) as u64;
        record.samples =
            samples.iter().map(|it| sample_json(it, start.saturating_add(since_start(it)))).collect();
        // A run may have ended long before it is joined.
        let measured = samples.last().filter(|_| record.detached).map(since_start);
        record.command_ms = record.command_ms.or(measured).or(Some(now().saturating_sub(start)));
        self.artifacts.extend(self.captures.iter_mut().filter_map(|capture| Some(capture.take()?.1)));
    }

    fn keep(&mut self, artifact: Artifact, ui: &Ui) {
        let (Artifact { kind, bytes, .. }, path) = (&artifact, artifact.path.display());
        ui.line(match *kind {
            "download" => format!("downloaded {path} bytes={bytes}"),
            "failure-bundle" if ui.is_terminal => {
                format!("failure bundle: {path} ({})", units::bytes(*bytes))
            }
            "failure-bundle" => {
                format!("failure-bundle local={path} bytes={bytes} secret_risk=caller-redacts-before-sharing")
            }
            _ => format!("artifact kind={kind} path={path} bytes={bytes}"),
        });
        self.artifacts.push(artifact);
    }

    /// Fails if what the run has left, or has not, is a reason to fail it.
    pub fn collect(&mut self, place: &Place, ui: &Ui) -> Result<()> {
        let collection = &self.journal.record.collection;
        if collection.is_empty() {
            return Ok(());
        }
        let (is_needed, fails_with_tests) = (collection.has_artifacts(), collection.fails_with_tests);
        ui.progress("collecting the run's files");
        let outcome = collect::collect(place, self.record(), &self.mask, ui);
        ui.end_progress();
        let collected = match outcome
            .map_err(|it| Error { cause: format!("nothing was collected: {}", it.cause), ..it })
        {
            Err(error) if is_needed || fails_with_tests => return Err(error),
            outcome => outcome.inspect_err(|error| ui.warn(error)).unwrap_or_default(),
        };
        collected.artifacts.into_iter().for_each(|artifact| self.keep(artifact, ui));
        if let Some(results) = &collected.results {
            ui.line(format!("test results {}", results::totals(results)));
            results::failures(results, MOST_FAILURES_SHOWN)
                .into_iter()
                .for_each(|it| ui.line(crate::ui::printable(it)));
        }
        self.journal.record.results = collected.results;
        // `attach` does not know what to mask, so it records only the counts.
        let Record { has_secrets, results, .. } = &mut self.journal.record;
        if *has_secrets && self.mask.is_empty() {
            results.iter_mut().for_each(|results| results.failed.clear());
        }
        if !collected.missing.is_empty() {
            let hint = "paths start at the checkout's root, and `folder/**` matches the files in a folder";
            return Err(ErrorKind::Workspace.error(collected.missing.join("\n")).hint(hint));
        }
        match &self.record().results {
            Some(results) if fails_with_tests && results.has_failures() => {
                Err(ErrorKind::Other.error("the test results list failures, so the run fails"))
            }
            _ if fails_with_tests && collected.has_unread_report => {
                Err(ErrorKind::Other.error("a test report could not be read, so the run fails"))
            }
            _ => Ok(()),
        }
    }

    /// Writes the proof and the receipt of a run that has passed.
    pub fn certify(&mut self, plan: &Plan, ui: &Ui) -> Result<()> {
        let write = |kind, path: &PathBuf, text: String| {
            cannot_write(destination::create(path).and_then(|mut file| file.write_all(text.as_bytes())), path)
                .map(|()| Artifact { kind, path: path.clone(), bytes: text.len() as u64 })
        };
        if let Some((path, template)) = &plan.proof {
            // Masked again, since colours can have split a secret.
            let excerpt = self.mask.text(&proof::excerpt(&Log::read(&self.journal.log_file())?.bytes(None)));
            self.keep(
                write("proof", path, proof::render(template, self.record(), &excerpt, &self.artifacts)?)?,
                ui,
            );
        }
        if let Some(((path, key), digest)) = plan.receipt.as_ref().zip(self.digest.take()) {
            self.keep(write("receipt", path, key.sign(self.record(), digest))?, ui);
        }
        Ok(())
    }

    /// Without a status, the command may still be running, and `attach` may yet learn its end.
    pub fn end(&mut self, status: Option<u8>, ending: &str, error: Option<&Error>) {
        self.finish_log();
        let record = &mut self.journal.record;
        if record.exit_code.is_some() {
            return self.journal.save();
        }
        (record.exit_code, record.ending) = (status, Some(ending.into()));
        record.error = error.map(|error| self.mask.text(&error.cause));
        record.ended_at =
            record.command_at.zip(record.command_ms.filter(|_| record.detached)).map(|(at, ms)| at + ms);
        self.journal.end();
    }

    /// For a command that has failed. A bundle that cannot be written changes nothing about that.
    pub fn explain(&mut self, doomed: Option<&Place>, is_verbose: bool, ui: &Ui) {
        let written = Log::read(&self.journal.log_file()).and_then(|log| {
            if !ui.is_terminal || is_verbose {
                ui.line(digest(self.record(), is_verbose.then_some(&log)));
            }
            doomed.inspect(|_| ui.progress("collecting what the failure has left"));
            bundle::write(self.record(), &log, doomed)
        });
        ui.end_progress();
        match written {
            Ok(bundle) => self.keep(bundle, ui),
            Err(error) => ui.warn(format!("no failure bundle: {}", error.cause)),
        }
    }

    pub fn note_release(&mut self) {
        self.journal.record.released_at = Some(now());
        self.journal.save();
    }
}

/// The tails repeat what has just been printed, so they come only with a log.
fn digest(record: &Record, log: Option<&Log>) -> String {
    let Record { run_id, ending, results, .. } = record;
    let mut text = format!("failure digest\n  ending: {}", ending.as_deref().unwrap_or_default());
    text += &format!("\n  next: crabbox logs {run_id} --tail 40");
    text.extend(results.iter().map(|_| format!("\n  next: crabbox results {run_id} --failed-only")));
    for (name, stream) in [("stdout", Stream::Stdout), ("stderr", Stream::Stderr)] {
        let tail = log.map(|log| proof::excerpt(&log.bytes(Some(stream)))).filter(|tail| !tail.is_empty());
        text.extend(tail.map(|tail| format!("\n  tail {name}:\n    {}", tail.replace('\n', "\n    "))));
    }
    text
}

fn sample_json(&Sample { load, uptime_seconds, memory, disk, cpus }: &Sample, at: u64) -> Value {
    let percent = |[used, total]: [u64; 2]| (used as f64 / total.max(1) as f64 * 1e3).round() / 10.0;
    without_nulls(json!({
        "capturedAt": timestamp(at), "load1": load[0], "load5": load[1], "load15": load[2],
        "cpuCount": Some(cpus).filter(|cpus| *cpus > 0),
        "memoryUsedBytes": memory[0], "memoryTotalBytes": memory[1], "memoryPercent": percent(memory),
        "diskUsedBytes": disk[0], "diskTotalBytes": disk[1], "diskPercent": percent(disk),
        "uptimeSeconds": uptime_seconds as u64,
    }))
}
