//! Fetching a run's test reports, downloads and artifacts, all on one connection.

use std::collections::{BTreeMap, HashSet};
use std::fs::{File, Permissions};
use std::io::{self, Read};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use bstr::{BString, ByteSlice};
use crabbox_core::Result;
use crabbox_evidence::junit::{LARGEST_REPORT, Results};
use crabbox_evidence::{Download, Mask, Record};
use crabbox_link::{Found, MOST_GATHERED_BYTES, Place, Wanted};
use tempfile::TempPath;

use super::Artifact;
use super::archive::Archive;
use super::destination::{self, cannot_write};
use super::plan::is_glob;
use crate::ui::Ui;

#[derive(Clone, Copy)]
enum Purpose<'a> {
    Report(&'a str),
    AnyReport,
    Download(&'a Download),
    Artifact { glob: &'a str, is_required: bool },
}

impl<'a> Purpose<'a> {
    fn all(record: &'a Record) -> Vec<Self> {
        let collection = &record.collection;
        let globs = |globs: &'a [String], is_required| {
            globs.iter().map(move |glob| Self::Artifact { glob, is_required })
        };
        (collection.reports.iter().map(|path| Self::Report(path)))
            .chain(collection.finds_reports.then_some(Self::AnyReport))
            .chain(collection.downloads.iter().map(Self::Download))
            .chain(globs(&collection.required_globs, true))
            .chain(globs(&collection.globs, false))
            .collect()
    }

    fn wanted(&self) -> (Wanted<'a>, u64) {
        match *self {
            Self::Report(glob) if is_glob(glob) => (Wanted::Glob(glob), LARGEST_REPORT),
            Self::Report(path) => (Wanted::File(path), LARGEST_REPORT),
            Self::AnyReport => (Wanted::Reports, LARGEST_REPORT),
            Self::Download(download) => (Wanted::File(&download.remote), MOST_GATHERED_BYTES),
            Self::Artifact { glob, .. } => (Wanted::Glob(glob), MOST_GATHERED_BYTES),
        }
    }
}

#[derive(Default)]
pub struct Collected {
    pub results: Option<Results>,
    pub artifacts: Vec<Artifact>,
    /// What the run had to leave and did not, or what could not be written here.
    pub missing: Vec<String>,
    /// Whether there is a report that may list failures and could not be read.
    pub has_unread_report: bool,
}

/// Nothing takes its place until all is known to be this run's.
struct Collector<'a> {
    record: &'a Record,
    mask: &'a Mask,
    ui: &'a Ui,
    results: Results,
    reports_seen: HashSet<BString>,
    downloads: Vec<(&'a Path, io::Result<TempPath>, u64)>,
    archive: Option<Result<Archive>>,
    /// For each purpose, a file that is from before the run.
    old: BTreeMap<usize, BString>,
    collected: Collected,
}

pub fn collect(place: &Place, record: &Record, mask: &Mask, ui: &Ui) -> Result<Collected> {
    let (results, reports_seen, downloads, archive, old, collected) = Default::default();
    let mut collector =
        Collector { record, mask, ui, results, reports_seen, downloads, archive, old, collected };
    let purposes = Purpose::all(record);
    let (wanted, mut is_met) =
        (purposes.iter().map(Purpose::wanted).collect::<Vec<_>>(), vec![false; purposes.len()]);
    place.gather(record.workdir.as_bytes(), &record.run_id, &wanted, |found| {
        is_met[found.position] |= found.content.is_ok();
        collector.take(purposes[found.position], found);
        Ok(())
    })?;
    for (position, path) in &collector.old {
        match purposes[*position] {
            Purpose::Report(glob) if is_glob(glob) => {
                ui.warn(format!("reports from before this run are left out, such as {path}"))
            }
            _ => ui.warn(format!("{path} is from before this run")),
        }
    }
    let mut collected = collector.finish();
    for (purpose, _) in purposes.iter().zip(is_met).filter(|(_, is_met)| !is_met) {
        match purpose {
            Purpose::Report(path) => ui.warn(format!("the run left no test results at {path}")),
            Purpose::AnyReport if collected.results.is_none() => {
                ui.warn("the run wrote no junit*.xml, TEST-*.xml or results.xml");
            }
            Purpose::AnyReport => {}
            Purpose::Artifact { glob, is_required: false } => ui.warn(format!("no file matches {glob}")),
            Purpose::Artifact { glob, .. } => {
                collected.missing.push(format!("missing required artifact: {glob}"))
            }
            Purpose::Download(it) => collected.missing.push(format!("no file to download at {}", it.remote)),
        }
    }
    Ok(collected)
}

impl<'a> Collector<'a> {
    /// One file that fails costs no other.
    fn take(&mut self, purpose: Purpose<'a>, found: Found) {
        let Found { position, path, is_old, is_program, size, content } = found;
        if is_old {
            self.old.entry(position).or_insert(path.clone());
        }
        let taken = content.and_then(|content| match purpose {
            Purpose::Report(glob) if is_old && is_glob(glob) => Ok(()),
            Purpose::Report(_) | Purpose::AnyReport => self.add_report(&path, is_old, content),
            Purpose::Download(Download { local, .. }) => {
                self.downloads.push((local.as_ref(), draft(local.as_ref(), is_program, content), size));
                Ok(())
            }
            Purpose::Artifact { .. } => {
                let Record { repo_root, run_id, .. } = self.record;
                let archive = self.archive.take().unwrap_or_else(|| {
                    let folder = destination::own_folder(repo_root.as_ref(), "runs")?;
                    Archive::new(&folder, &format!("{run_id}/{run_id}-artifacts.tgz"))
                });
                self.archive =
                    Some(archive.and_then(|mut it| it.add(&path, is_program, size, content).map(|()| it)));
                Ok(())
            }
        });
        if let Err(reason) = taken {
            self.ui.warn(format!("{path} is left out: {reason}"));
            self.collected.has_unread_report |= matches!(purpose, Purpose::Report(_) | Purpose::AnyReport);
        }
    }

    fn add_report(&mut self, path: &[u8], is_old: bool, content: &mut File) -> Result<(), String> {
        let name = path.strip_prefix(format!("{}/", self.record.workdir).as_bytes()).unwrap_or(path);
        if !self.reports_seen.insert(name.into()) {
            return Ok(());
        }
        let mut bytes = Vec::new();
        content.read_to_end(&mut bytes).map_err(|cause| cause.to_string())?;
        self.results.has_old_report |= is_old;
        self.results.add_report(&name.to_str_lossy(), &bytes, self.mask)
    }

    fn finish(self) -> Collected {
        let downloads = self.downloads.into_iter().map(|(local, draft, bytes)| {
            let placed = draft.and_then(|draft| match destination::is_stream(local) {
                true => io::copy(&mut File::open(&draft)?, &mut destination::create(local)?).map(drop),
                false => Ok(draft.persist(local)?),
            });
            cannot_write(placed, local).map(|()| Artifact { kind: "download", path: local.into(), bytes })
        });
        let archive = self.archive.map(|archive| {
            archive?.finish().map(|(path, bytes)| Artifact { kind: "artifact-glob", path, bytes })
        });
        let results = Some(self.results).filter(|results| !results.files.is_empty());
        let mut collected = Collected { results, ..self.collected };
        for written in downloads.chain(archive) {
            match written {
                Ok(artifact) => collected.artifacts.push(artifact),
                Err(error) => collected.missing.push(error.cause),
            }
        }
        collected
    }
}

fn draft(local: &Path, is_program: bool, content: &mut File) -> io::Result<TempPath> {
    let folder =
        if destination::is_stream(local) { &std::env::temp_dir() } else { destination::folder_of(local)? };
    let mut draft = destination::draft_in(folder)?;
    draft.as_file().set_permissions(Permissions::from_mode(if is_program { 0o700 } else { 0o600 }))?;
    io::copy(content, draft.as_file_mut()).map(|_| draft.into_temp_path())
}
