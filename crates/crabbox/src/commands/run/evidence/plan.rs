//! What the flags and settings ask a run to leave, checked before anything is leased.

use std::path::{Path, PathBuf};

use crabbox_core::settings::Source;
use crabbox_core::{Context, ErrorKind, Result};
use crabbox_evidence::receipt::Key;
use crabbox_evidence::{Collection, Download};

use super::{destination, proof};
use crate::args::Run;
use crate::args::evidence::ProofTemplate;
use crate::commands::evidence::{FAILS_WITH_TESTS, FINDS_RESULTS, JUNIT};
use crate::project::Project;
use crate::ui::Ui;

const LONGEST_LABEL: usize = 120;
/// They travel in one command line.
const MOST_PATTERN_BYTES: usize = 16 << 10;

#[derive(Default)]
pub struct Plan {
    pub label: String,
    pub collection: Collection,
    /// For stdout and stderr.
    pub captures: [Option<PathBuf>; 2],
    pub proof: Option<(PathBuf, ProofTemplate)>,
    pub receipt: Option<(PathBuf, Key)>,
    pub timing_record: Option<PathBuf>,
}

pub fn is_glob(text: &str) -> bool {
    text.contains(['*', '?', '['])
}

/// Its steps, joined by single slashes.
fn inside_workspace(origin: &str, glob: &str) -> Result<String> {
    let mut steps: Vec<_> = glob.trim().split('/').filter(|step| !matches!(*step, "" | ".")).collect();
    steps.dedup_by(|next, last| *next == "**" && *last == "**");
    let hint = if glob.trim().starts_with('/') || steps.is_empty() || steps.contains(&"..") {
        "give a path from the checkout's root, without `..`"
    } else if glob.contains(['{', '\\', '\0']) || glob.starts_with('!') {
        "a glob has only *, **, ? and [...]; give one for each choice"
    } else if steps.iter().any(|step| matches!(*step, ".git" | ".crabbox")) {
        "nothing is collected from .git or .crabbox"
    } else {
        return Ok(steps.join("/"));
    };
    Err(ErrorKind::Usage.error(format!("{origin}: {glob:?} names no file of the workspace")).hint(hint))
}

fn reports(arguments: &Run, project: &Project) -> Result<Vec<String>> {
    let flag = Source::Flag("junit");
    let given = arguments.evidence.junit.iter().map(|path| (path.trim(), &flag));
    let mut all: Vec<_> = given.filter(|(path, _)| !path.is_empty()).collect();
    if all.is_empty() {
        all.extend(project.settings.list(&JUNIT));
    }
    let check = |(path, source): (&str, &Source)| match source {
        Source::Repository(file) => inside_workspace(&format!("{}: {}", file.display(), JUNIT.key), path),
        _ if is_glob(path) => inside_workspace(&source.to_string(), path),
        _ => Ok(path.trim_start_matches("./").into()),
    };
    all.into_iter().map(check).collect()
}

/// The files that the run will write, each with the flag that names it.
#[derive(Default)]
struct Outputs(Vec<(&'static str, PathBuf)>);

impl Outputs {
    fn add(&mut self, flag: &'static str, path: &Path) -> Result<PathBuf> {
        let path = (destination::check(path))
            .context(ErrorKind::Usage, || format!("write {} for {flag}", path.display()))
            .map_err(|error| error.hint("name a file in a folder that you can write"))?;
        self.reserve(flag, path)
    }

    fn add_any(&mut self, flag: &'static str, path: &Option<PathBuf>) -> Result<Option<PathBuf>> {
        path.as_ref().map(|path| self.add(flag, path)).transpose()
    }

    fn reserve(&mut self, flag: &'static str, path: PathBuf) -> Result<PathBuf> {
        let clashes = |(_, other): &&(_, PathBuf)| other.starts_with(&path) || path.starts_with(other);
        if let Some((other, _)) = self.0.iter().find(clashes).filter(|_| !destination::is_stream(&path)) {
            let error = ErrorKind::Usage.error(format!("{other} and {flag} both name {}", path.display()));
            return Err(error.hint("give each a file of its own"));
        }
        self.0.push((flag, path.clone()));
        Ok(path)
    }

    fn download(&mut self, text: &str) -> Result<Download> {
        let Some((remote, local)) = Download::sides(text) else {
            let error = ErrorKind::Usage.error(format!("--download {text:?} is not REMOTE=LOCAL"));
            return Err(error.hint("name both files, as in --download out/app.log=app.log"));
        };
        Ok(Download { remote: remote.into(), local: self.add("--download", local.as_ref())?.into() })
    }
}

impl Plan {
    pub fn new(arguments: &Run, project: &Project, ui: &Ui) -> Result<Self> {
        let (asked, settings, mut outputs) = (&arguments.evidence, &project.settings, Outputs::default());
        let label = asked.label.as_deref().unwrap_or_default().trim();
        if label.chars().count() > LONGEST_LABEL {
            let error = ErrorKind::Usage.error(format!("the label is over {LONGEST_LABEL} characters"));
            return Err(error.hint("shorten it"));
        }
        let own_key = project.folders.config.join("attest/id_ed25519.pem");
        let key_file = asked.attest.as_ref().map(|_| asked.attest_key.as_ref().unwrap_or(&own_key));
        let key_names =
            key_file.into_iter().flat_map(|it| [destination::check(it), it.canonicalize()]).flatten();
        outputs.0.extend(key_names.map(|path| ("--attest-key", path)));
        outputs.add_any("--lease-output", &arguments.terms.lease_output)?;
        let globs =
            |flag, globs: &[String]| globs.iter().map(|it| inside_workspace(flag, it)).collect::<Result<_>>();
        let collection = Collection {
            reports: reports(arguments, project)?,
            finds_reports: settings.switch(&FINDS_RESULTS),
            fails_with_tests: settings.switch(&FAILS_WITH_TESTS),
            downloads: asked.download.iter().map(|text| outputs.download(text)).collect::<Result<_>>()?,
            globs: globs("--artifact-glob", &asked.artifact_glob)?,
            required_globs: globs("--require-artifact", &asked.require_artifact)?,
        };
        let patterns = [&collection.reports, &asked.download, &collection.globs, &collection.required_globs];
        if patterns.into_iter().flatten().map(|text| text.len() + 64).sum::<usize>() > MOST_PATTERN_BYTES {
            return Err(ErrorKind::Usage.error("too many files are named").hint("match them with a glob"));
        }
        if collection.fails_with_tests
            && !collection.has_reports()
            && matches!(settings.source(&FAILS_WITH_TESTS), Some(Source::Flag(_)))
        {
            ui.warn("--fail-on-test-failures has no results to go by; add --junit or --results-auto");
        }
        let captures = [
            outputs.add_any("--capture-stdout", &asked.capture_stdout)?,
            outputs.add_any("--capture-stderr", &asked.capture_stderr)?,
        ];
        let timing_record = match asked.timing_record.as_deref() {
            Some(word) if word == "default" => Some(project.folders.state.join("timings.jsonl")),
            path => path.filter(|word| *word != "off").map(PathBuf::from),
        };
        let timing_record = outputs.add_any("--timing-record", &timing_record)?;
        let proof =
            outputs.add_any("--emit-proof", &asked.emit_proof)?.map(|path| (path, asked.proof.clone()));
        proof.iter().try_for_each(|(_, template)| proof::check(template))?;
        let key = || asked.attest_key.as_deref().map_or_else(|| Key::read_or_make(&own_key), Key::read);
        let receipt = outputs.add_any("--attest", &asked.attest)?;
        let receipt = receipt.map(|path| key().map(|key| (path, key))).transpose()?;
        if !collection.globs.is_empty() || !collection.required_globs.is_empty() {
            destination::own_folder(&project.root, "runs")?;
        }
        Ok(Self { label: label.into(), collection, captures, proof, receipt, timing_record })
    }
}
