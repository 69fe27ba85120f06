//! Layering the settings: defaults, the user's file, the repository's, variables, flags.

pub mod edit;
pub mod file;
pub mod keys;
mod lacking;
#[cfg(test)]
mod manual;
pub mod named;
pub mod paths;
pub mod schema;
pub mod scope;
pub mod trust;

use std::env;
use std::path::{Path, PathBuf};

use crabbox_api::Client;
use crabbox_core::settings::{Setting, Settings, Shape, Source, Value, parse_switch};
use crabbox_core::{ErrorKind, Result};
use crabbox_providers::{Folders, TARGET, TYPE, broker};

use self::named::{JOBS, profile};
use self::scope::Scope;
use crate::go_flags::SettingFlags;
use crate::ui::Ui;

/// At the checkout's root, weakest first.
pub const REPOSITORY_FILES: [&str; 2] = ["crabbox.yaml", ".crabbox.yaml"];

pub fn folders() -> Result<Folders> {
    let homeless = || ErrorKind::Usage.error("cannot find your home folder").hint("set HOME");
    let home = env::home_dir().ok_or_else(homeless)?;
    let given = |name| env::var_os(name).map(PathBuf::from).filter(|path| path.is_absolute());
    let (config, cache) = match cfg!(target_os = "macos") {
        true => (home.join("Library/Application Support"), home.join("Library/Caches")),
        false => (given("XDG_CONFIG_HOME").unwrap_or(home.join(".config")), home.join(".cache")),
    };
    let config = config.join("crabbox");
    let state = given("XDG_STATE_HOME").map_or(config.join("state"), |state| state.join("crabbox"));
    let keys = given("XDG_STATE_HOME").map_or(&config, |_| &state).join("testboxes");
    Ok(Folders { keys, cache: given("XDG_CACHE_HOME").unwrap_or(cache).join("crabbox"), home, config, state })
}

fn only_file() -> Option<PathBuf> {
    env::var_os("CRABBOX_CONFIG").filter(|path| !path.is_empty()).map(PathBuf::from)
}

pub fn user_file(folders: &Folders) -> PathBuf {
    only_file().unwrap_or(folders.config.join("config.yaml"))
}

fn sources(folders: &Folders, root: &Path) -> Vec<Source> {
    let Some(file) = only_file() else {
        let repository = REPOSITORY_FILES.map(|name| Source::Repository(root.join(name)));
        return [Source::User(user_file(folders))].into_iter().chain(repository).collect();
    };
    // The repository controls a file that is in it, and also one that a link in it leads to.
    let absolute = std::path::absolute(&file).unwrap_or_default();
    let is_inside = |path: &Path| path.canonicalize().is_ok_and(|path| path.starts_with(root));
    let normal = absolute.ancestors().take_while(|path| !path.ends_with(".."));
    vec![if normal.into_iter().any(is_inside) { Source::Repository(file) } else { Source::User(file) }]
}

/// A job's own settings beat the variables, and yield to the flags.
pub fn load(
    folders: &Folders,
    root: &Path,
    job: Option<&str>,
    flags: &SettingFlags,
    ui: &Ui,
) -> Result<Settings> {
    layer(sources(folders, root), folders, root, job, flags, ui)
}

pub fn load_without_files(folders: &Folders, root: &Path, flags: &SettingFlags, ui: &Ui) -> Result<Settings> {
    layer(Vec::new(), folders, root, None, flags, ui)
}

/// For work that goes on whatever is wrong with the checkout's config.
pub fn coordinator_for(folders: &Folders, root: &Path) -> Option<Client> {
    let (flags, ui) = (&SettingFlags::default(), &Ui::new().muted());
    let client = |files| broker::client(&layer(files, folders, root, None, flags, ui)?);
    let own =
        Vec::from_iter(sources(folders, root).into_iter().filter(|source| matches!(source, Source::User(_))));
    client(sources(folders, root)).or_else(|_| client(own)).or_else(|_| client(Vec::new())).ok()?
}

fn layer(
    files: Vec<Source>,
    folders: &Folders,
    root: &Path,
    job: Option<&str>,
    flags: &SettingFlags,
    ui: &Ui,
) -> Result<Settings> {
    let mut settings = Settings::with_defaults(&keys::all().collect::<Vec<_>>());
    for source in files {
        let unknown = file::read(&source, &mut settings)?;
        let lacking = Vec::from_iter(std::mem::take(&mut settings.lacking));
        for (keys, what) in [(unknown, "unknown keys"), (lacking, "what this version lacks")] {
            if !keys.is_empty() {
                ui.warn(format!("{source}: ignoring {what}: {}", keys.join(", ")));
            }
        }
    }
    let is_on =
        |name: &&str| env::var(name).is_ok_and(|text| !text.is_empty() && parse_switch(&text) != Ok(false));
    for name in lacking::VARIABLES.into_iter().filter(is_on) {
        ui.warn(format!("ignoring what this version lacks: {name}"));
    }
    let variables = keys::all().filter_map(|setting| Some((setting, setting.variable?)));
    for (setting, name) in [(&TARGET, "CRABBOX_TARGET_OS"), (&broker::ADMIN_TOKEN, "CRABBOX_ADMIN_TOKEN")]
        .into_iter()
        .chain(variables)
    {
        if let Some(text) = env::var_os(name) {
            give(&mut settings, setting, &text.to_string_lossy(), Source::Variable(name), ui)?;
        }
    }
    let job = job.map(|name| named::find(&[&settings], &JOBS, name).cloned()).transpose()?;
    if let Some(job) = &job {
        // A type beats a class, but not one that the job names.
        if let Some(source) = job.source(&keys::CLASS).filter(|_| settings.source(&TYPE).is_some()) {
            settings.set(&TYPE, Value::Text(String::new()), source.clone());
        }
        for setting in Scope::of(&JOBS).overridden() {
            for (value, source) in job.layers(setting) {
                settings.set(setting, value.clone(), source.clone());
            }
        }
    }
    for (setting, text) in flags {
        give(&mut settings, setting, text, Source::Flag(setting.flag.unwrap_or_default()), ui)?;
    }

    let mut approved = trust::approved(&settings, folders, root);
    if let Some(job) = &job {
        let for_job =
            |(key, value): (&String, &String)| Some((key.strip_prefix(&job.prefix)?.into(), value.clone()));
        approved.extend(Vec::from_iter(approved.iter().filter_map(for_job)));
    }
    settings.trust(approved);
    Ok(settings)
}

/// Adds the value of a variable or flag.
fn give(settings: &mut Settings, setting: &Setting, text: &str, source: Source, ui: &Ui) -> Result<()> {
    match setting.parse(text) {
        Ok(Some(Value::List(mut words)))
            if setting.shape == Shape::Words && settings.source(setting) == Some(&source) =>
        {
            words.splice(..0, settings.words(setting)?.to_vec());
            settings.set(setting, Value::List(words), source);
        }
        Ok(Some(value)) => settings.set(setting, value, source),
        Ok(None) => {}
        Err(cause) if setting.shape == Shape::Switch && matches!(source, Source::Variable(_)) => {
            ui.warn(format!("ignoring {source}: {cause}"));
        }
        Err(cause) => {
            return Err(ErrorKind::Usage.error(format!("{source}: {cause}")).hint("correct that value"));
        }
    }
    Ok(())
}

/// Each list of variables to forward, with the settings that hold it. A variable replaces the profile's too.
pub fn allowlists(settings: &Settings) -> impl Iterator<Item = (&Settings, &'static Setting)> {
    let is_replaced = matches!(settings.source(&keys::ENV_ALLOW), Some(Source::Variable(_)));
    let profile = named::selected_profile(settings).filter(|_| !is_replaced);
    [(settings, &keys::ENV_ALLOW)].into_iter().chain(profile.map(|profile| (profile, &profile::ENV_ALLOW)))
}

pub fn to_json(value: &Value) -> serde_json::Value {
    match value {
        Value::Switch(is_on) => (*is_on).into(),
        Value::Count(count) => (*count).into(),
        Value::List(items) => items.as_slice().into(),
        Value::Text(_) | Value::Duration(_) => value.to_string().into(),
    }
}
