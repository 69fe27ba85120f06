//! Machine0, against a stand-in for its CLI. `RULES.md` lists each rule with its test.

mod calls;
mod fixed;
mod identity;
mod images;
mod keys;
mod lifecycle;
mod retirement;
mod selection;

use std::ops::Deref;

use crabbox_testkit::{Cloud, Fault, Machine0, Outcome, Vendor};
use serde_json::{Value, json};

use crate::CRABBOX;
use crate::leases::{answer, claim_file, crabbox};
use crate::running::Run;

const FIXED: &str = "cbx_abcdef123456";
/// Of that lease with the slug `linux-ci`.
const FIXED_NAME: &str = "crabbox-linux-ci-c80c2195";
const MUTATIONS: [&str; 9] =
    ["new", "start", "stop", "suspend", "rm", "ssh", "images save", "images rm", "images versions"];

/// A laptop that is set up for the stand-in. It derefs to that.
struct Laptop(Cloud);

impl Deref for Laptop {
    type Target = Machine0;

    fn deref(&self) -> &Machine0 {
        self.0.machine0()
    }
}

impl Laptop {
    fn new() -> Self {
        let mut laptop = Self(Cloud::new(CRABBOX, Vendor::Machine0));
        laptop.0.config =
            json!({ "provider": "machine0", "machine0": { "workRoot": "crabbox", "pollInterval": "30ms" } });
        laptop.0.save_config();
        laptop
    }

    /// With a kept lease called `dev`.
    fn warm() -> Self {
        let laptop = Self::new();
        laptop.ok("warmup --slug dev");
        laptop.take_calls();
        laptop
    }

    fn set(&mut self, key: &str, value: impl Into<Value>) {
        self.0.config["machine0"][key] = value.into();
        self.0.save_config();
    }

    /// The line's first words may set variables.
    fn tries(&self, line: &str) -> Outcome {
        let variables = Vec::from_iter(line.split(' ').map_while(|word| word.split_once('=')));
        let words = Vec::from_iter(line.split(' ').skip(variables.len()));
        Outcome::of(self.0.world.crabbox(&words).envs(variables))
    }

    fn begin(&self, line: &str) -> Run {
        Run::of(Run::piped(&mut self.0.world.crabbox(&Vec::from_iter(line.split(' '))))).watched()
    }

    #[track_caller]
    fn ok(&self, line: &str) -> Outcome {
        self.tries(line).success()
    }

    #[track_caller]
    fn ask(&self, line: &str) -> Value {
        serde_json::from_str(&self.ok(&format!("{line} --json")).stdout).unwrap()
    }

    fn shell(&self, lease: &str, script: &str) -> String {
        crabbox(&self.0, &["run", "--id", lease, "--shell", script]).success().stdout
    }

    /// The stored claim of the only lease, or else of the fixed one.
    fn claim(&self) -> Value {
        let id =
            answer(&self.0, &["claims", "list"])["claims"][0]["leaseId"].as_str().unwrap_or(FIXED).to_owned();
        serde_json::from_slice(&std::fs::read(claim_file(&self.0, &id)).unwrap()).unwrap()
    }

    /// A field of the oldest machine.
    fn machine(&self, field: &str) -> String {
        self.with(|account| account.machines[0][field].as_str().unwrap_or_default().into())
    }

    /// The verbs of the mutations since this was last asked.
    fn mutations(&self) -> Vec<&'static str> {
        let verb = |call: String| MUTATIONS.into_iter().find(|verb| call.starts_with(&format!("{verb} ")));
        self.take_calls().into_iter().filter_map(verb).collect()
    }

    /// The files of host keys, with their content.
    fn trust(&self) -> String {
        self.0.world.sh("cd ~/.ssh/crabbox/machine0/known_hosts.d; grep -r . . || :")
    }
}

#[test]
fn every_rule_names_a_test_that_exists() {
    crate::tidy::assert_tests_exist(include_str!("RULES.md"));
}

#[test]
fn the_smoke_run_passes_and_leaves_nothing_also_after_a_failure() {
    let smoke = |cloud: &Cloud, provider| {
        let crabbox = |words: &[&str]| cloud.world.crabbox(words);
        crabbox_testkit::Smoke { crabbox: &crabbox, provider, tries_checkpoint: true, report: &|_| {} }.run()
    };
    smoke(&Cloud::new(CRABBOX, Vendor::Protocol), "external").unwrap();
    let laptop = Laptop::new();
    smoke(&laptop.0, "machine0").unwrap();
    assert_eq!(
        laptop.mutations(),
        ["new", "ssh", "suspend", "start", "stop", "images save", "start", "images rm", "rm"]
    );
    laptop.plan("start", 1, 1, Fault::refusal("no"));
    assert!(smoke(&laptop.0, "machine0").unwrap_err().contains("checkpoint create"));
    laptop.once(
        "suspend",
        Fault::meanwhile(|account| account.machines[0]["was"] = account.machines[0]["ip"].clone()),
    );
    laptop.once(
        "start",
        Fault::meanwhile(|account| account.machines[0]["ip"] = account.machines[0]["was"].take()),
    );
    assert!(smoke(&laptop.0, "machine0").unwrap_err().contains("its address is the same"));
    assert!(
        laptop.with(|account| account.machines.is_empty() && account.images.is_empty())
            && laptop.0.claims().is_empty()
    );
}
