//! What people give names of their own in a config file: jobs, profiles, presets and proof templates.

use crabbox_core::settings::Shape::{Count, GrowingList, List, Switch, Text, Variables};
use crabbox_core::settings::{Collection, Setting, Settings};
use crabbox_core::{ErrorKind, Result};

use super::keys;
use super::scope::nearest;

macro_rules! fields {
    ($module:ident: $($name:ident = $setting:expr;)*) => {
        pub mod $module {
            use super::*;
            $(pub static $name: Setting = $setting;)*
            pub(super) static ALL: &[&Setting] = &[$(&$name),*];
        }
    };
}

fields! { job:
    COMMAND = Setting::new("command", Text, "What to run, split at white space");
    SHELL = Setting::new("shell", Switch, "Run the command as shell text");
    STOP = Setting::new("stop", Text, "When to release the lease")
        .choices(&["auto", "always", "success", "failure", "never"]);
    NO_SYNC = Setting::new("noSync", Switch, "Run on the workspace as it is");
    SYNC_ONLY = Setting::new("syncOnly", Switch, "Sync and run nothing");
    LABEL = Setting::new("label", Text, "The run's name in its history");
    JUNIT = Setting::new("junit", List, "The JUnit files to read results from");
    ARTIFACT_GLOBS = Setting::new("artifactGlobs", List, "The files to archive");
    REQUIRED_ARTIFACTS = Setting::new("requiredArtifacts", List, "Globs that must each match a file");
    DOWNLOADS = Setting::new("downloads", List, "The files to copy back, as remote=local");
}

fields! { profile:
    ENV = Setting::new("env", Variables, "Variables with literal values").needs_trust(|_| true);
    ENV_ALLOW = Setting::new("envAllow", GrowingList, "Names to add to `env.allow`").alias("env.allow")
        .needs_trust(keys::names_more_than_the_default);
    ARTIFACT_GLOBS = Setting::new("artifactGlobs", List, "The files to archive after each run");
    DOCTOR = Setting::new("doctor.enabled", Switch, "Check the runner before each command")
        .needs_trust(|is_enabled| is_enabled == "true");
    TOOLS = Setting::new("doctor.tools", List, "The tools that it must have");
    NODE_MAJOR = Setting::new("doctor.nodeMajor", Count, "The major version that its Node.js must have");
    MIN_DISK = Setting::new("doctor.minDiskGB", Count, "The GiB that must be free for the workspace");
    DOCKER = Setting::new("doctor.requireDocker", Switch, "Its Docker daemon must answer");
    COMPOSE = Setting::new("doctor.requireCompose", Switch, "`docker compose` must work");
}

fields! { preset:
    COMMAND = Setting::new("command", Text, "What to run, split as a shell would, with `{{name}}` filled in");
    SHELL = Setting::new("shell", Switch, "Run the command as shell text");
    ENV = Setting::new("env", Variables, "Variables with literal values");
    PREFLIGHT = Setting::new("preflight", Switch, "Report the runner's tools first");
    ARTIFACT_GLOBS = Setting::new("artifactGlobs", List, "The files to archive");
    PROOF_TEMPLATE = Setting::new("proofTemplate", Text, "The entry of `proofTemplates` for a proof");
}

fields! { proof:
    BEHAVIOR_ADDRESSED = Setting::new("behaviorAddressed", Text, "What the change is about");
    REAL_ENVIRONMENT_TESTED = Setting::new("realEnvironmentTested", Text, "Where it was tried");
    EXACT_STEPS = Setting::new("exactSteps", Text, "What was run");
    OBSERVED_RESULT = Setting::new("observedResult", Text, "What happened");
    NOT_TESTED = Setting::new("notTested", Text, "What was left out");
}

const fn collection(
    key: &'static str,
    fields: &'static [&'static Setting],
    help: &'static str,
) -> Collection {
    Collection { key, help, fields, overrides: &[], collections: &[] }
}

pub static JOBS: Collection = Collection {
    overrides: &[
        ("provider", "provider"),
        ("profile", "profile"),
        ("class", "class"),
        ("serverType", "serverType"),
        ("type", "serverType"),
        ("architecture", "architecture"),
        ("target", "target"),
        ("targetOS", "target"),
        ("windows.mode", "windows.mode"),
        ("capacity.market", "capacity.market"),
        ("market", "capacity.market"),
        ("network", "network"),
        ("ttl", "ttl"),
        ("idleTimeout", "idleTimeout"),
        ("checksum", "sync.checksum"),
        ("forceSyncLarge", "sync.allowLarge"),
    ],
    ..collection("jobs", job::ALL, "Runs with a name, for `crabbox job run`")
};
pub static PRESETS: Collection =
    collection("presets", preset::ALL, "Commands with a name, for `run --preset`");
pub static PROOF_TEMPLATES: Collection =
    collection("proofTemplates", proof::ALL, "The words of a proof, for `run --proof-template`");
pub static PROFILES: Collection = Collection {
    collections: &[&PRESETS, &PROOF_TEMPLATES],
    ..collection("profiles", profile::ALL, "What each run gets while `profile` names the entry")
};
pub static ALL: &[&Collection] = &[&JOBS, &PROFILES, &PRESETS, &PROOF_TEMPLATES];

pub fn profile_name(settings: &Settings) -> &str {
    settings.text(&keys::PROFILE).ok().flatten().unwrap_or_default()
}

pub fn selected_profile(settings: &Settings) -> Option<&Settings> {
    settings.entry(&PROFILES, profile_name(settings))
}

/// The entry from the first of `owners` that has it.
pub fn find<'a>(owners: &[&'a Settings], collection: &Collection, name: &str) -> Result<&'a Settings> {
    owners.iter().find_map(|owner| owner.entry(collection, name)).ok_or_else(|| {
        let known =
            Vec::from_iter(owners.iter().flat_map(|owner| owner.entries(collection)).map(|(name, _)| name));
        let error = ErrorKind::Usage.error(format!("{name:?} is not among the config's {}", collection.key));
        match nearest(name, known.iter().copied()) {
            Some(near) => error.hint(format!("did you mean {near}?")),
            None if known.is_empty() => {
                error.hint(format!("add it under `{}:` in .crabbox.yaml", collection.key))
            }
            None => error.hint(format!("choose one of {}", known.join(", "))),
        }
    })
}

/// A preset or a proof template. The selected profile's hides one of the same name at the top.
pub fn find_for_profile<'a>(
    settings: &'a Settings,
    collection: &Collection,
    name: &str,
) -> Result<&'a Settings> {
    find(&Vec::from_iter(selected_profile(settings).into_iter().chain([settings])), collection, name.trim())
}
