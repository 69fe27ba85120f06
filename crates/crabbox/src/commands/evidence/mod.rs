//! The commands that show what past runs did.

pub mod events;
mod history;
pub mod results;
pub mod source;
mod usage;

use std::path::Path;

use crabbox_core::Result;
use crabbox_core::settings::Setting;
use crabbox_core::settings::Shape::{List, Switch};
use crabbox_evidence::receipt;
use crabbox_leases::Leases;
use serde_json::json;

use self::source::Source;
use crate::args::evidence::EvidenceCommand;
use crate::config;
use crate::runs::without_nulls;
use crate::ui::{Ui, print_json, print_lines};

pub static JUNIT: Setting = Setting::new("results.junit", List, "The JUnit files to read after a run")
    .variable("CRABBOX_RESULTS_JUNIT");
pub static FINDS_RESULTS: Setting =
    Setting::new("results.auto", Switch, "Find the JUnit files that a run writes")
        .default("false")
        .variable("CRABBOX_RESULTS_AUTO")
        .flag("results-auto");
pub static FAILS_WITH_TESTS: Setting =
    Setting::new("results.failOnFailures", Switch, "Exit with 1 if those list a failed test")
        .default("false")
        .variable("CRABBOX_RESULTS_FAIL_ON_FAILURES")
        .flag("fail-on-test-failures");
pub static SETTINGS: &[&Setting] = &[&JUNIT, &FINDS_RESULTS, &FAILS_WITH_TESTS];

/// None of them needs a checkout, or fails for its config.
pub fn act(command: EvidenceCommand, ui: &Ui) -> Result<u8> {
    let folders = config::folders()?;
    let source = Source::here(&folders);
    match command {
        EvidenceCommand::History(search) => return history::list(&source, &search, ui),
        EvidenceCommand::Logs { run, tail, json } => history::logs(&source, run.get(), tail, json, ui)?,
        EvidenceCommand::Events(arguments) => events::list(&source, &arguments, ui)?,
        EvidenceCommand::Results { run, failed_only, json } => {
            results::show(&source.find(run.get())?.0, failed_only, json)?;
        }
        EvidenceCommand::Usage(arguments) => match source.coordinator.filter(|_| !arguments.local) {
            Some(client) => usage::show_teams(&client, &arguments)?,
            None => usage::show(&Leases::new(&folders), &arguments)?,
        },
        EvidenceCommand::Verify { receipt, json } => return verify(&receipt, json),
    }
    Ok(0)
}

fn verify(file: &Path, as_json: bool) -> Result<u8> {
    let receipt::Verdict { is_intact, signer, tree_digest } = receipt::verify(file)?;
    let (tree, facts) = (tree_digest.filter(|_| is_intact), format!("{} signer={signer}", file.display()));
    if as_json {
        let answer = json!({ "ok": is_intact, "signer": signer, "trust": "self-signed", "treeDigest": tree });
        print_json(&without_nulls(answer))?;
    } else if is_intact {
        let tree = tree.map(|digest| format!(" tree={digest}")).unwrap_or_default();
        print_lines([format!("PASS {facts} trust=self-signed{tree}")])?;
    } else {
        print_lines([format!("FAIL {facts} trust=self-signed: signature mismatch")])?;
    }
    Ok((!is_intact).into())
}
