//! The variables that travel to the command.

use std::collections::BTreeMap;
use std::env;
use std::os::unix::ffi::OsStringExt;

use crabbox_core::settings::Settings;
use crabbox_core::shell::{call, is_variable_name, quote};
use crabbox_core::{ErrorKind, Result};
use crabbox_evidence::Mask;
use crabbox_link::ROOT_VARIABLE;

use super::dotenv;
use crate::args::Run;
use crate::config;
use crate::ui::Ui;

pub struct Environment {
    forwarded: BTreeMap<String, Vec<u8>>,
    /// The profile's and the preset's, which beat all but a file's.
    literal: BTreeMap<String, String>,
    /// Shell text that installs the helper of `--env-helper`.
    helper: Vec<u8>,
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
        let listed = config::allowlists(settings).flat_map(|(owner, setting)| owner.list(setting));
        let patterns: Vec<_> = listed.map(|(pattern, _)| pattern).chain(given).collect();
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
        let mut from_files = BTreeMap::new();
        for file in &arguments.env_from_profile {
            let mut variables = dotenv::read(file)?;
            variables.retain(|(name, _)| is_allowed(name));
            if variables.is_empty() {
                ui.warn(format!("no variable in {} is allowed; name them with --allow-env", file.display()));
            }
            from_files.extend(variables);
        }
        let helper =
            arguments.env_helper.as_ref().map(|name| install_helper(name, &from_files)).transpose()?;
        let literal = arguments.recipe.environment.clone();
        forwarded.retain(|name, _| !literal.contains_key(name));
        forwarded.extend(from_files.into_iter().map(|(name, value)| (name, value.into_bytes())));
        Ok(Self {
            forwarded,
            literal,
            helper: helper.unwrap_or_default(),
            term: env::var("TERM").ok().filter(|_| arguments.tty),
        })
    }

    /// What is forwarded, without the values.
    pub fn names(&self) -> Option<String> {
        let names: Vec<_> = self.forwarded.keys().map(|name| format!("{name}=set")).collect();
        (!names.is_empty()).then(|| names.join(","))
    }

    pub fn mask(&self) -> Mask {
        Mask::new(self.forwarded.values().cloned())
    }

    /// Shell text. `own` comes last, so nothing overrides it.
    pub fn exports(&self, own: [(&str, &String); 3]) -> Vec<u8> {
        let forwarded = self.forwarded.iter().map(|(name, value)| (name.as_str(), &value[..]));
        let term = self.term.iter().map(|term| ("TERM", term.as_bytes()));
        let literal = self.literal.iter().map(|(name, value)| (name.as_str(), value.as_bytes()));
        let all =
            term.chain(literal).chain(forwarded).chain(own.map(|(name, value)| (name, value.as_bytes())));
        [&self.helper[..], &export(all)].concat()
    }
}

fn export<'a>(variables: impl Iterator<Item = (&'a str, &'a [u8])>) -> Vec<u8> {
    let line =
        |(name, value): (&str, &[u8])| [b"export ", name.as_bytes(), b"=", &quote(value), b"\n"].concat();
    variables.flat_map(line).collect()
}

fn install_helper(name: &str, variables: &BTreeMap<String, String>) -> Result<Vec<u8>> {
    if name.is_empty() || !name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte)) {
        let error = ErrorKind::Usage.error(format!("--env-helper {name:?} is not a plain name"));
        return Err(error.hint("use only letters, digits, dashes and underscores"));
    }
    if variables.is_empty() {
        let error = ErrorKind::Usage.error("--env-helper has no variable to keep");
        return Err(
            error.hint("give a file with --env-from-profile, and name its variables with --allow-env")
        );
    }
    let exports = export(variables.iter().map(|(name, value)| (name.as_str(), value.as_bytes())));
    let install = call(&format!("install_helper \"${ROOT_VARIABLE}\""), [name.as_bytes(), &exports]);
    Ok([b"(\n", &include_bytes!("../../recipe/env_helper.sh")[..], &install, b") || exit\n"].concat())
}
