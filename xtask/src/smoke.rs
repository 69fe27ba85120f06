//! The live smoke run, which spends real money and so must be asked for.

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

pub fn run() -> ExitCode {
    let providers = env::var("CRABBOX_LIVE_PROVIDERS").unwrap_or_default();
    if env::var("CRABBOX_LIVE").as_deref() != Ok("1") || providers.is_empty() {
        eprintln!(
            "this makes real machines: set CRABBOX_LIVE=1, and name the providers in CRABBOX_LIVE_PROVIDERS"
        );
        return ExitCode::from(2);
    }
    let program = env::var_os("CRABBOX_BIN").map_or_else(crate::build, Into::into);
    for provider in providers.split(',').map(str::trim) {
        let own = provider.to_uppercase().replace('-', "_") + "_";
        let chosen = env::vars().filter(|(name, _)| name.starts_with(&format!("CRABBOX_LIVE_{own}")));
        let chosen = Vec::from_iter(chosen.map(|(name, value)| (name.replacen("LIVE_", "", 1), value)));
        let crabbox = |words: &[&str]| {
            let mut command = Command::new(&program);
            command.args(words).env("CRABBOX_PROVIDER", provider).envs(DEFAULTS).envs(chosen.iter().cloned());
            command
        };
        let is_off = |value: String| matches!(&*value, "0" | "false" | "no" | "skip");
        let tries_checkpoint = !env::var(format!("CRABBOX_LIVE_{own}CHECKPOINT")).is_ok_and(is_off);
        match (Smoke {
            crabbox: &crabbox,
            provider,
            tries_checkpoint,
            report: &|step| eprintln!("{provider}: {step}"),
        })
        .run()
        {
            Ok(()) => println!("{provider}: ok"),
            Err(fault) => {
                eprintln!("{provider}: {fault}");
                return ExitCode::FAILURE;
            }
        }
    }
    ExitCode::SUCCESS
}
