//! Layering the settings: defaults, the user's file, the repository's, variables, flags.

pub mod file;
pub mod keys;
pub mod trust;

use std::env;
use std::path::{Path, PathBuf};

use crabbox_core::settings::{Settings, Shape, Source, Value};
use crabbox_core::{ErrorKind, Result};
use crabbox_providers::Folders;

use crate::go_flags::SettingFlags;
use crate::ui::Ui;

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
        let repository = ["crabbox.yaml", ".crabbox.yaml"].map(|name| Source::Repository(root.join(name)));
        return [Source::User(user_file(folders))].into_iter().chain(repository).collect();
    };
    // The repository controls a file that is in it, and also one that a link in it leads to.
    let absolute = std::path::absolute(&file).unwrap_or_default();
    let is_inside = |path: &Path| path.canonicalize().is_ok_and(|path| path.starts_with(root));
    let normal = absolute.ancestors().take_while(|path| !path.ends_with(".."));
    vec![if normal.into_iter().any(is_inside) { Source::Repository(file) } else { Source::User(file) }]
}

pub fn load(folders: &Folders, root: &Path, flags: &SettingFlags, ui: &Ui) -> Result<Settings> {
    let mut settings = Settings::with_defaults(&keys::all().collect::<Vec<_>>());
    for source in sources(folders, root) {
        let (Source::User(path) | Source::Repository(path)) = &source else { continue };
        if path.with_extension("yml").exists() && !path.exists() {
            let error =
                ErrorKind::Usage.error(format!("{} is not read", path.with_extension("yml").display()));
            return Err(error.hint("rename it to end in .yaml"));
        }
        let contents = file::read(path)?;
        if !contents.unknown.is_empty() {
            ui.warn(format!("{source}: ignoring what this version lacks: {}", contents.unknown.join(", ")));
        }
        for (setting, value) in contents.values {
            settings.set(setting, value, source.clone());
        }
    }
    let variables = keys::all().filter_map(|setting| {
        let name = setting.variable?;
        Some((setting, env::var_os(name)?.to_string_lossy().into_owned(), Source::Variable(name)))
    });
    let flags = flags
        .iter()
        .filter_map(|(setting, text)| Some((*setting, text.clone(), Source::Flag(setting.flag?))));
    for (setting, text, source) in variables.chain(flags) {
        match setting.parse(&text) {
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
    }
    settings.trust(trust::approved(&settings, folders, root));
    Ok(settings)
}
