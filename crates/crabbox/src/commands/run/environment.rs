//! The variables that travel to the command.

use std::collections::BTreeMap;
use std::env;
use std::os::unix::ffi::OsStringExt;

use crabbox_core::settings::Settings;
use crabbox_core::shell::{is_variable_name, quote};
use crabbox_core::{ErrorKind, Result};

use super::dotenv;
use crate::args::Run;
use crate::config::keys;
use crate::ui::Ui;

pub struct Environment {
    forwarded: BTreeMap<String, Vec<u8>>,
    /// The terminal's type, for a command that gets one.
    term: Option<String>,
}

impl Environment {
    pub fn new(arguments: &Run, settings: &Settings, ui: &Ui) -> Result<Self> {
        let given =
            arguments.allow_env.iter().map(|pattern| pattern.trim()).filter(|pattern| !pattern.is_empty());
        let is_pattern = |text: &str| text == "*" || is_variable_name(text.trim_end_matches('*').as_bytes());
        if !given.clone().all(is_pattern) {
            // It is not repeated, as it may be `NAME=secret`.
            let error = ErrorKind::Usage.error("--allow-env takes only names of variables");
            return Err(error.hint("set the value here, as in `NAME=value crabbox run --allow-env NAME`"));
        }
        let patterns: Vec<_> =
            settings.list(&keys::ENV_ALLOW).map(|(pattern, _)| pattern).chain(given).collect();
        let is_allowed = |name: &str| {
            let matches = |pattern: &&str| match pattern.strip_suffix('*') {
                Some(prefix) => !prefix.is_empty() && name.starts_with(prefix),
                None => name == *pattern,
            };
            is_variable_name(name.as_bytes()) && patterns.iter().any(matches)
        };
        let own =
            env::vars_os().filter_map(|(name, value)| Some((name.into_string().ok()?, value.into_vec())));
        let mut forwarded: BTreeMap<_, _> = own.filter(|(name, _)| is_allowed(name)).collect();
        for file in &arguments.env_from_profile {
            let mut variables = dotenv::read(file)?;
            variables.retain(|(name, _)| is_allowed(name));
            if variables.is_empty() {
                ui.warn(format!("no variable in {} is allowed; name them with --allow-env", file.display()));
            }
            forwarded.extend(variables.into_iter().map(|(name, value)| (name, value.into_bytes())));
        }
        Ok(Self { forwarded, term: env::var("TERM").ok().filter(|_| arguments.tty) })
    }

    /// What is forwarded, without the values.
    pub fn names(&self) -> Option<String> {
        let names: Vec<_> = self.forwarded.keys().map(|name| format!("{name}=set")).collect();
        (!names.is_empty()).then(|| names.join(","))
    }

    /// Shell text. `own` comes last, so nothing overrides it.
    pub fn exports(&self, own: [(&str, &String); 3]) -> Vec<u8> {
        let forwarded = self.forwarded.iter().map(|(name, value)| (name.as_str(), &value[..]));
        let term = self.term.iter().map(|term| ("TERM", term.as_bytes()));
        let all = term.chain(forwarded).chain(own.map(|(name, value)| (name, value.as_bytes())));
        all.flat_map(|(name, value)| [b"export ", name.as_bytes(), b"=", &quote(value), b"\n"].concat())
            .collect()
    }
}
