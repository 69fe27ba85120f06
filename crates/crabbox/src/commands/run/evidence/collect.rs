//! Fetching a run's test reports, downloads and artifacts, all on one connection.

use std::collections::HashSet;
use std::fs::Permissions;
use std::io::{self, Read};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use bstr::{BString, ByteSlice};
use crabbox_core::{Context, ErrorKind, Result};
use crabbox_evidence::junit::{LARGEST_REPORT, Results};
use crabbox_evidence::{Download, Mask, Record};
use crabbox_link::{Found, MOST_GATHERED_BYTES, Place, Wanted};
use tempfile::{NamedTempFile, TempPath};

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
    /// What the run had to leave and did not.
    pub missing: Vec<String>,
}

/// Nothing takes its place until all is known to be this run's.
struct Collector<'a> {
    record: &'a Record,
    mask: &'a Mask,
    ui: &'a Ui,
    results: Results,
    reports_seen: HashSet<BString>,
    downloads: Vec<(&'a Path, TempPath, u64)>,
    archive: Option<Archive>,
}

pub fn collect(place: &Place, record: &Record, mask: &Mask, ui: &Ui) -> Result<Collected> {
    let (results, reports_seen, downloads, archive) = Default::default();
    let mut collector = Collector { record, mask, ui, results, reports_seen, downloads, archive };
    let purposes = Purpose::all(record);
    let (wanted, mut is_met) =
        (purposes.iter().map(Purpose::wanted).collect::<Vec<_>>(), vec![false; purposes.len()]);
    place.gather(record.workdir.as_bytes(), &record.run_id, &wanted, |found| {
        is_met[found.position] |= found.content.is_ok();
        collector.take(purposes[found.position], found)
    })?;
    let mut collected = collector.finish()?;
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
    fn take(&mut self, purpose: Purpose<'a>, found: Found) -> Result<()> {
        let Found { path, is_old, is_program, size, content, .. } = found;
        let content = match content {
            Ok(content) => content,
            Err(reason) => {
                self.ui.warn(format!("{path} is left out: {reason}"));
                return Ok(());
            }
        };
        match purpose {
            Purpose::Report(_) | Purpose::AnyReport => {
                let name = path.strip_prefix(format!("{}/", self.record.workdir).as_bytes()).unwrap_or(&path);
                if self.reports_seen.insert(name.into()) {
                    let mut bytes = Vec::new();
                    content.read_to_end(&mut bytes).context(ErrorKind::Other, || format!("read {path}"))?;
                    match self.results.add_report(&name.to_str_lossy(), &bytes, self.mask) {
                        Err(reason) => self.ui.warn(format!("{path} is left out: {reason}")),
                        Ok(()) if is_old => self.ui.warn(format!("{path} is from before this run")),
                        Ok(()) => {}
                    }
                }
            }
            Purpose::Download(Download { local, .. }) => {
                let local = Path::new(local);
                let mut copy = || {
                    let mut draft = match destination::is_stream(local) {
                        true => NamedTempFile::new()?,
                        false => NamedTempFile::new_in(destination::folder_of(local)?)?,
                    };
                    draft.as_file().set_permissions(Permissions::from_mode(if is_program {
                        0o700
                    } else {
                        0o600
                    }))?;
                    io::copy(content, draft.as_file_mut()).map(|_| draft.into_temp_path())
                };
                self.downloads.push((local, cannot_write(copy(), local)?, size));
            }
            Purpose::Artifact { .. } => {
                let Record { repo_root, run_id, .. } = self.record;
                let begin = || {
                    let folder = destination::own_folder(repo_root.as_ref(), "runs")?;
                    Archive::new(&folder, &format!("{run_id}/{run_id}-artifacts.tgz"))
                };
                let archive = self.archive.take().map_or_else(begin, Ok)?;
                self.archive.insert(archive).add(&path, is_program, size, content)?;
            }
        }
        Ok(())
    }

    fn finish(self) -> Result<Collected> {
        let mut artifacts = Vec::new();
        for (local, draft, bytes) in self.downloads {
            let place = || match destination::is_stream(local) {
                true => {
                    io::copy(&mut std::fs::File::open(&draft)?, &mut destination::create(local)?).map(drop)
                }
                false => Ok(draft.persist(local)?),
            };
            cannot_write(place(), local)?;
            artifacts.push(Artifact { kind: "download", path: local.into(), bytes });
        }
        if let Some((path, bytes)) = self.archive.map(Archive::finish).transpose()? {
            artifacts.push(Artifact { kind: "artifact-glob", path, bytes });
        }
        let results = Some(self.results).filter(|results| !results.files.is_empty());
        Ok(Collected { results, artifacts, missing: Vec::new() })
    }
}
