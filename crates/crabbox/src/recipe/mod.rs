//! What the profile, a preset and a pull request add to a run, worked out before anything is leased.

mod probes;
pub mod pull_request;
mod template;

use std::collections::BTreeMap;
use std::os::unix::ffi::OsStrExt;

use bstr::ByteSlice;
use crabbox_core::settings::{Setting, Settings, Source};
use crabbox_core::shell::quote;
use crabbox_core::{Error, ErrorKind, Result};
use crabbox_link::ROOT_VARIABLE;
use crabbox_providers::{Adapter, Feature};

use self::pull_request::PullRequest;
pub use self::template::Values;
use crate::args::Run;
use crate::args::evidence::ProofTemplate;
use crate::config::named::{self, PRESETS, PROOF_TEMPLATES, preset, profile, proof};
use crate::config::{allowlists, keys, paths};
use crate::project::Project;
use crate::ui::Ui;
use crate::{commands, tenancy};

#[derive(Clone, Default)]
pub struct Recipe {
    /// What `--preset-var` and `--scenario` give.
    pub values: Values,
    /// The literal variables of the profile and the preset.
    pub environment: BTreeMap<String, String>,
    /// For each word of a preset, how many bytes at its start may be shell syntax. The rest is text.
    pub live_lengths: Vec<usize>,
    /// Shell text that runs before the command, and may exit in its place.
    pub checks: Vec<u8>,
}

pub fn run(mut arguments: Run, mut project: Project, ui: &Ui) -> Result<u8> {
    project.report_to(ui, arguments.verbose);
    expand(&mut arguments, &project, ui)?;
    if let Some(name) = &arguments.fresh_pr {
        let pull_request = PullRequest::parse(name, &project)?;
        if arguments.terms.id.is_none() && !crabbox_providers::select(&project.settings)?.1 {
            let error = ErrorKind::Usage
                .error("no provider is set, so the pull request's code would run on this machine");
            return Err(error.hint("pass --provider with another, or with local if you trust that code"));
        }
        project.sync_from(pull_request.check_out(arguments.apply_local_patch, &project, ui)?);
        arguments.full_resync = true;
    }
    commands::run::run(&arguments, &project, ui)
}

/// Folds the profile and the preset into the arguments.
pub fn expand(run: &mut Run, project: &Project, ui: &Ui) -> Result<()> {
    let settings = &project.settings;
    run.recipe.values = Values::parse(&run.preset_var, run.scenario.as_deref())?;
    if let Some(refusal) = unapproved_variables(settings)
        && !run.sync_only
        && adapter(run.terms.id.as_deref(), project)?.is_some_and(|it| it.has_repositorys_image(settings))
    {
        return Err(Error {
            cause: refusal.cause + ", since the repository chooses the image too",
            ..refusal
        });
    }
    let profile = named::selected_profile(settings).filter(|_| !run.sync_only);
    if let Some(profile) = profile {
        approve_for_runner(profile, &profile::ENV, run.terms.id.as_deref(), project)?;
        add(run, profile, &profile::ENV, &profile::ARTIFACT_GLOBS)?;
    }
    if let Some(name) = run.preset.clone() {
        let preset = named::find_for_profile(settings, &PRESETS, &name)?;
        add(run, preset, &preset::ENV, &preset::ARTIFACT_GLOBS)?;
        use_preset(run, preset, ui)?;
        let words = run.words.iter().map(|word| word.as_bytes());
        let shown = if run.shell { bstr::join(" ", words).as_bstr().to_string() } else { readable(words) };
        ui.line(format!("expanded preset {name}: {shown}"));
    }
    if let Some(name) = &run.evidence.proof_template {
        let template = named::find_for_profile(settings, &PROOF_TEMPLATES, name)?;
        let text = |setting| template.text(setting).map(|text| text.unwrap_or_default().into());
        run.evidence.proof = ProofTemplate {
            behavior_addressed: text(&proof::BEHAVIOR_ADDRESSED)?,
            real_environment_tested: text(&proof::REAL_ENVIRONMENT_TESTED)?,
            exact_steps: text(&proof::EXACT_STEPS)?,
            observed_result: text(&proof::OBSERVED_RESULT)?,
            not_tested: text(&proof::NOT_TESTED)?,
            values: run.recipe.values.0.clone(),
        };
    }
    if run.preflight || matches!(settings.source(&keys::PREFLIGHT_TOOLS), Some(Source::Flag(_))) {
        run.recipe.checks = probes::preflight(settings)?;
        if std::mem::take(&mut run.sync_only) {
            // The probes need a command to run before, so the runner prints the line of `--sync-only`.
            (run.shell, run.words) =
                (true, vec![format!("printf 'synced %s\\n' \"${ROOT_VARIABLE}\"").into()]);
        }
    }
    if profile.is_some() {
        run.recipe.checks.extend(doctor(run.terms.id.as_deref(), project)?);
    }
    Ok(())
}

/// Why the repository may not have the variables that it asks for, by a list or through a profile of the user's.
fn unapproved_variables(settings: &Settings) -> Option<Error> {
    let by_profile = || {
        let (source @ Source::Repository(_), entry) =
            (settings.source(&keys::PROFILE)?, named::selected_profile(settings)?)
        else {
            return None;
        };
        let mut items = entry.list(&profile::ENV_ALLOW).chain(entry.list(&profile::ENV));
        let name = named::profile_name(settings);
        let error =
            ErrorKind::Usage.error(format!("{source} selects your profile {name}, which needs your word"));
        items
            .any(|(_, source)| matches!(source, Source::User(_)))
            .then(|| error.hint(format!("pass --profile {name}")))
    };
    allowlists(settings).find_map(|(owner, setting)| owner.approved(setting).err()).or_else(by_profile)
}

/// The selected profile's checks, as shell text. Empty if it has none.
pub fn doctor(lease: Option<&str>, project: &Project) -> Result<Vec<u8>> {
    let profile = named::selected_profile(&project.settings);
    let Some(profile) = profile.filter(|it| it.switch(&profile::DOCTOR)) else { return Ok(Vec::new()) };
    approve_for_runner(profile, &profile::DOCTOR, lease, project)?;
    probes::doctor(named::profile_name(&project.settings), profile)
}

/// A profile applies unasked, and both its variables and its doctor's tools can start the checkout's programs.
fn approve_for_runner(
    profile: &Settings,
    setting: &Setting,
    lease: Option<&str>,
    project: &Project,
) -> Result<()> {
    let Err(refusal) = profile.approved(setting) else {
        return Ok(());
    };
    if adapter(lease, project)?.is_some_and(|adapter| adapter.features.contains(&Feature::ThisMachine)) {
        return Err(Error { cause: refusal.cause + " to run on this machine", ..refusal });
    }
    Ok(())
}

fn adapter(lease: Option<&str>, project: &Project) -> Result<Option<&'static Adapter>> {
    Ok(match lease.map(|name| tenancy::named(project, Some(name))).transpose()?.flatten() {
        Some(claim) => crabbox_providers::named(&claim.provider),
        None => Some(crabbox_providers::select(&project.settings)?.0),
    })
}

/// What profiles and presets have in common.
fn add(run: &mut Run, entry: &Settings, variables: &Setting, globs: &Setting) -> Result<()> {
    // Only the values that stand are filled, since a replaced one may ask for more.
    for (name, value) in BTreeMap::from_iter(entry.variables(variables)) {
        let value = run.recipe.values.fill(value, &format!("{}env.{name}", entry.prefix))?;
        run.recipe.environment.insert(name.into(), value);
    }
    for glob in workspace_paths(entry, globs)? {
        let glob = run.recipe.values.fill(&glob, &format!("{}{}", entry.prefix, globs.key))?;
        if !run.sync_only && !run.evidence.artifact_glob.contains(&glob) {
            run.evidence.artifact_glob.push(glob);
        }
    }
    Ok(())
}

fn use_preset(run: &mut Run, preset: &Settings, ui: &Ui) -> Result<()> {
    run.shell |= preset.switch(&preset::SHELL);
    run.preflight |= preset.switch(&preset::PREFLIGHT);
    let template = preset.text(&preset::PROOF_TEMPLATE)?.map(String::from);
    run.evidence.proof_template = run.evidence.proof_template.take().or(template);
    let Some(command) = preset.text(&preset::COMMAND)? else { return Ok(()) };
    let key = format!("{}command", preset.prefix);
    if run.shell && (run.script.is_some() || run.script_stdin) {
        let error =
            ErrorKind::Usage.error(format!("{key} is shell text, so it cannot be a script's arguments"));
        return Err(error.hint("pass either the preset or the script"));
    }
    if !run.words.is_empty() {
        ui.warn("the preset has a command, so yours is left out");
    }
    if run.shell {
        run.words = vec![run.recipe.values.fill_shell_text(command, &key)?.into()];
    } else {
        let words = run.recipe.values.fill_words(command, &key)?;
        (run.words, run.recipe.live_lengths) =
            words.into_iter().map(|(word, live)| (word.into(), live)).unzip();
    }
    Ok(())
}

/// A list of paths or globs on the runner. Those that a repository names stay in the workspace.
pub fn workspace_paths(entry: &Settings, setting: &Setting) -> Result<Vec<String>> {
    let check = |(path, source): (&str, &Source)| {
        // `--junit` splits its value at commas.
        if matches!(source, Source::Repository(_)) && path.split(',').map(str::trim).any(paths::leaves) {
            let cause = format!("{source}: {}{}: {path:?} leaves the checkout", entry.prefix, setting.key);
            return Err(ErrorKind::Usage.error(cause).hint("give a path from its root, without `..`"));
        }
        Ok(path.to_owned())
    };
    entry.list(setting).map(check).collect()
}

/// Words as one would type them, quoted only where that is needed.
pub fn readable<'a>(words: impl Iterator<Item = &'a [u8]>) -> String {
    let is_plain = |byte: &u8| byte.is_ascii_alphanumeric() || b"_-./:=@,+".contains(byte);
    let show =
        |word: &[u8]| if !word.is_empty() && word.iter().all(is_plain) { word.to_vec() } else { quote(word) };
    bstr::join(" ", words.map(show)).as_bstr().to_string()
}
