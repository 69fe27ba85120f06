//! The live smoke run, which spends real money and so must be asked for.

use std::collections::BTreeMap;
use std::env;
use std::process::{Command, ExitCode};

use crabbox_testkit::Smoke;

/// Small and cheap, unless `CRABBOX_LIVE_<PROVIDER>_<SETTING>` says otherwise. A release must delete.
const DEFAULTS: [(&str, &str); 5] = [
    ("CRABBOX_MACHINE0_SIZE", "medium"),
    ("CRABBOX_MACHINE0_IMAGE", "ubuntu-24-04"),
    ("CRABBOX_MACHINE0_REGION", "eu"),
    ("CRABBOX_MACHINE0_RELEASE_POLICY", "destroy"),
    ("CRABBOX_IDLE_TIMEOUT", "60m"),
];

struct Trial {
    provider: String,
    variables: BTreeMap<String, String>,
    tries_checkpoint: bool,
}

/// None unless the `given` variables ask for them.
fn trials(given: &BTreeMap<String, String>) -> Vec<Trial> {
    let value = |name: &str| given.get(name).map_or("", String::as_str);
    let trial = |provider: &str| {
        let own = format!("CRABBOX_LIVE_{}_", provider.to_uppercase().replace('-', "_"));
        let chosen = given.iter().filter(|(name, _)| name.starts_with(&own));
        let chosen = chosen.map(|(name, value)| (name.replacen("LIVE_", "", 1), value.clone()));
        let usual = DEFAULTS.into_iter().chain([("CRABBOX_PROVIDER", provider)]);
        Trial {
            provider: provider.into(),
            variables: usual.map(|(name, value)| (name.into(), value.into())).chain(chosen).collect(),
            tries_checkpoint: !matches!(value(&format!("{own}CHECKPOINT")), "0" | "false" | "no" | "skip"),
        }
    };
    let providers = value("CRABBOX_LIVE_PROVIDERS").split(',').map(str::trim);
    providers.filter(|name| !name.is_empty() && value("CRABBOX_LIVE") == "1").map(trial).collect()
}

pub fn run() -> ExitCode {
    let trials = trials(&env::vars().collect());
    if trials.is_empty() {
        eprintln!(
            "this makes real machines: set CRABBOX_LIVE=1, and name the providers in CRABBOX_LIVE_PROVIDERS"
        );
        return ExitCode::from(2);
    }
    let program = env::var_os("CRABBOX_BIN").map_or_else(crate::build, Into::into);
    for Trial { ref provider, variables, tries_checkpoint } in trials {
        let crabbox = &|words: &[&str]| {
            let mut command = Command::new(&program);
            command.args(words).envs(&variables);
            command
        };
        let report = &|step: &str| eprintln!("{provider}: {step}");
        if let Err(fault) = (Smoke { crabbox, provider, tries_checkpoint, report }).run() {
            eprintln!("{provider}: {fault}");
            return ExitCode::FAILURE;
        }
        println!("{provider}: ok");
    }
    ExitCode::SUCCESS
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_smoke_run_must_be_asked_for_and_its_defaults_yield() {
        let trials = |line: &str| {
            let pairs = line.split(' ').filter_map(|pair| pair.split_once('='));
            super::trials(&pairs.map(|(name, value)| (format!("CRABBOX_LIVE{name}"), value.into())).collect())
        };
        assert!(trials("_PROVIDERS=machine0").is_empty() && trials("=1").is_empty());
        let shown = |line| {
            let [trial] = &trials(line)[..] else { panic!("{line}") };
            let value = |name| &*trial.variables[&format!("CRABBOX_MACHINE0_{name}")];
            (["SIZE", "IMAGE", "REGION", "RELEASE_POLICY"].map(value).join(" "), trial.tries_checkpoint)
        };
        assert_eq!(shown("=1 _PROVIDERS=machine0"), ("medium ubuntu-24-04 eu destroy".into(), true));
        assert_eq!(
            shown("=1 _PROVIDERS=machine0 _MACHINE0_SIZE=large _MACHINE0_CHECKPOINT=0"),
            ("large ubuntu-24-04 eu destroy".into(), false)
        );
    }
}
