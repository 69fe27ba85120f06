//! `warmup --lease-id`.

use crabbox_testkit::{Fault, Outcome};
use serde_json::{Value, json};

use super::{FIXED, FIXED_NAME, Laptop};
use crate::leases::{claim_file, edit_claim};

const WARMUP: &str =
    "warmup --lease-id cbx_abcdef123456 --slug linux-ci --machine0-image-version 2 --machine0-key main";

fn is_held(laptop: &Laptop) {
    laptop.take_calls();
    for line in
        [WARMUP.into(), format!("inspect {FIXED}"), format!("status {FIXED}"), format!("stop {FIXED}")]
    {
        let outcome = laptop.tries(&line);
        assert!(
            outcome.code == 4 && ["unresolved", "conflict"].iter().any(|it| outcome.stderr.contains(it)),
            "{line}: {outcome:?}"
        );
    }
    laptop.ok("cleanup");
    assert!(laptop.mutations().is_empty() && laptop.claim()["fixedCreateIntent"]["state"] == "prepared");
}

#[test]
fn the_attempt_is_durable_before_new_which_is_never_sent_again() {
    let laptop = Laptop::new();
    laptop.once("new", Fault::crash(false));
    assert_eq!(laptop.tries(WARMUP).code, -1);
    let claim = laptop.claim();
    let attempt: Value =
        serde_json::from_str(claim["fixedCreateIntent"]["attempt"]["machine0"].as_str().unwrap()).unwrap();
    let expected = json!({ "name": FIXED_NAME, "size": "large", "region": "eu", "image": "ubuntu-24-04-loaded", "imageVersion": 2, "key": "main" });
    assert_eq!((&attempt, &claim["provider"]), (&expected, &json!("machine0-fixed-v1")));
    assert_eq!(laptop.0.claims()[0]["provider"], "machine0");
    let sent = laptop.calls("new").remove(0);
    is_held(&laptop);

    // The request arrives late.
    laptop.0.world.sh(&format!("machine0 {sent}"));
    laptop.take_calls();
    laptop.ok(&format!("inspect {FIXED}"));
    assert_eq!(laptop.claim()["cloudID"], laptop.machine("id"));
    assert_eq!(laptop.ask(WARMUP)["serverId"], laptop.machine("id"));
    assert_eq!(
        (laptop.mutations(), &laptop.claim()["fixedCreateIntent"]["state"]),
        (vec!["ssh"], &json!("acquired"))
    );
}

#[test]
fn a_kill_at_any_call_or_a_race_gives_one_machine() {
    let laptop = Laptop::new();
    for (number, (call, spared)) in [("new", 0), ("get", 0), ("get", 1), ("ssh", 0)].into_iter().enumerate() {
        let line = format!("warmup --lease-id cbx_{number:012x}");
        laptop.0.world.sh("rm -f ~/.ssh/machine0__main");
        laptop.plan(call, spared, 1, Fault::crash(true));
        assert_eq!(laptop.tries(&line).code, -1);
        let mut racers = [(); 3].map(|()| laptop.begin(&line));
        racers.iter_mut().for_each(|racer| _ = racer.exits(0));
    }
    let mut racers = [(); 3].map(|()| laptop.begin(&format!("warmup --lease-id {FIXED}")));
    racers.iter_mut().for_each(|racer| _ = racer.exits(0));
    assert_eq!((laptop.calls("new").len(), laptop.0.machines().len()), (5, 5));
}

#[test]
fn an_error_from_new_is_checked_against_the_inventory_and_never_clears_the_attempt() {
    let laptop = Laptop::new();
    laptop.once("new", Fault::lost_reply());
    laptop.ok(&WARMUP.replace(FIXED, "cbx_ffffffffffff"));
    laptop.once("new", Fault::refusal("No capacity"));
    laptop.tries(WARMUP).fails(5, "No capacity");
    is_held(&laptop);
    assert!(laptop.claim()["fixedCreateIntent"]["attempt"]["machine0"].is_string());
}

#[test]
fn an_empty_record_or_a_matching_name_authorises_nothing() {
    let laptop = Laptop::new();
    laptop.once("keys get", Fault::refusal("Key service is down"));
    laptop.tries(WARMUP).fails(5, "Key service is down").fails(5, "stays held");
    is_held(&laptop);
    laptop.with(|account| {
        account.quirks = json!({ "imageVersion": 2 });
        account.add_stranger(FIXED_NAME)
    });
    is_held(&laptop);
    std::fs::remove_file(claim_file(&laptop.0, FIXED)).unwrap();
    laptop.tries(WARMUP).fails(4, "already");
    is_held(&laptop);
}

#[test]
fn only_full_details_that_match_the_attempt_attest_a_machine() {
    let laptop = Laptop::new();
    laptop.with(|account| account.quirks = json!({ "size": "xl", "next": "STOPPED" }));
    assert!(laptop.tries(WARMUP).stderr.contains("has the size \"xl\""));
    is_held(&laptop);
    laptop.with(|account| account.machines[0]["size"] = "large".into());
    let wrong = [
        ("region", json!("uk")),
        ("image", json!("other")),
        ("imageVersion", json!(3)),
        ("imageVersion", Value::Null),
        ("key", json!({ "name": "other" })),
        ("key", Value::Null),
    ];
    for (field, value) in wrong {
        let right = laptop.with(|account| std::mem::replace(&mut account.machines[0][field], value));
        is_held(&laptop);
        laptop.with(|account| account.machines[0][field] = right);
    }
    laptop.once("get", Fault::refusal("Internal error"));
    laptop.tries(WARMUP).fails(5, "Internal error");
    assert!(laptop.claim()["cloudID"].is_null());

    // A later reading must pass too.
    laptop.plan("get", 1, 1, Fault::After(r#"printf %s "$output" | jq '.region = "uk"'"#.into()));
    laptop.tries(WARMUP).fails(4, "has the region");
    assert_eq!(laptop.ask(&format!("{WARMUP} --keep=false"))["labels"]["keep"], "false");
    assert_eq!(laptop.mutations(), ["start", "ssh"]);
}

#[test]
fn a_machine_that_fails_after_it_is_attested_stays_bound() {
    let laptop = Laptop::new();
    laptop.with(|account| account.quirks = json!({ "next": "ERRORED" }));
    laptop.tries(WARMUP).fails(5, "ERRORED");
    assert_eq!((laptop.mutations(), &laptop.claim()["cloudID"]), (vec!["new"], &json!(laptop.machine("id"))));
    for (status, state) in [
        ("CREATING", "initializing"),
        ("STOPPED", "stopped"),
        ("SUSPENDED", "suspended"),
        ("ERRORED", "failed"),
    ] {
        laptop.with(|account| account.set_status(0, status));
        assert_eq!(laptop.ask(&format!("inspect {FIXED}"))["state"], state);
    }
    assert!(laptop.mutations().is_empty());

    // Another machine with the name and all the fields is not the one, and nor is its absence the end.
    let own = laptop.with(|account| {
        let own = account.machines[0].clone();
        account.machines[0]["id"] = "abcdef00-0000-4000-8000-ffffffffffff".into();
        own
    });
    is_held(&laptop);
    laptop.with(|account| account.machines[0] = own);
    laptop.ok(&format!("stop {FIXED}"));
    assert_eq!(
        laptop.take_calls(),
        ["ls --json".into(), format!("get {FIXED_NAME} --json"), format!("rm {FIXED_NAME} --yes")]
    );
}

#[test]
fn a_replay_needs_the_same_intent_and_checkout_but_no_capacity_or_default_key() {
    let laptop = Laptop::new();
    let line = format!("warmup --lease-id {FIXED}");
    laptop.ok(&line);
    laptop.with(|account| (account.sizes, account.keys) = (json!([]), Vec::new()));
    laptop.take_calls();
    laptop.ok(&format!("{line} --machine0-size large --machine0-poll-interval 1s"));
    assert_eq!(laptop.take_calls().len(), 2);
    for flag in [
        "--type xl",
        "--class fast",
        "--machine0-region uk",
        "--machine0-image x",
        "--machine0-image-version 1",
        "--machine0-key x",
        "--slug x",
    ] {
        laptop.tries(&format!("{line} {flag}")).fails(4, "lease_id_conflict");
    }
    assert!(laptop.take_calls().is_empty());

    laptop.once("get", Fault::After(r#"printf %s "$output" | jq '.key.name = "other"'"#.into()));
    laptop.tries(&line).fails(4, "another key");
    laptop.once("get", Fault::After(r#"printf %s "$output" | jq 'del(.key)'"#.into()));
    assert!(laptop.ask(&line)["sshKey"].as_str().unwrap().ends_with("/machine0__main"));

    laptop.0.world.sh("git init -q ../other");
    let elsewhere = |flag| {
        Outcome::of(
            laptop
                .0
                .world
                .crabbox(&["warmup", "--lease-id", FIXED, flag])
                .current_dir(laptop.0.world.root.join("other")),
        )
    };
    elsewhere("--json").fails(2, "--reclaim");
    elsewhere("--reclaim").success();

    laptop.ok(&format!("stop {FIXED} --machine0-release-policy suspend"));
    assert_eq!(laptop.ask(&format!("{line} --reclaim"))["host"], laptop.machine("ip"));
    assert_eq!(laptop.mutations(), ["suspend", "start"]);
}

#[test]
fn an_acquired_machine_that_is_missing_keeps_its_claim_unless_we_removed_it() {
    let laptop = Laptop::new();
    laptop.ok(WARMUP);
    let machines = laptop.with(|account| std::mem::take(&mut account.machines));
    edit_claim(&laptop.0, FIXED, |claim| claim["labels"]["keep"] = "false".into());
    laptop.tries(&format!("stop {FIXED}")).fails(4, "claim is kept");
    laptop.tries(&format!("resume {FIXED}")).fails(4, "is gone");
    laptop.tries(WARMUP).fails(4, "is gone");
    laptop.ok("cleanup");
    assert_eq!(laptop.claim()["fixedCreateIntent"]["state"], "acquired");

    laptop.with(|account| account.machines = machines);
    laptop.once("rm", Fault::crash(true));
    assert_eq!(laptop.tries(&format!("stop {FIXED}")).code, -1);
    laptop.ok(&format!("stop {FIXED}"));
    assert_eq!(
        (laptop.mutations(), &laptop.claim()["fixedCreateIntent"]["state"]),
        (vec!["new", "ssh", "rm"], &json!("released"))
    );
}

#[test]
fn a_tombstone_is_final() {
    let laptop = Laptop::new();
    laptop.ok(WARMUP);
    laptop.ok(&format!("stop {FIXED}"));
    let tombstone = laptop.claim();
    assert!(
        tombstone["provider"] == "machine0-fixed-v1"
            && tombstone["cloudID"].is_null()
            && tombstone["fixedCreateIntent"]["attempt"].is_null()
    );
    laptop.take_calls();
    laptop.ok(&format!("stop {FIXED}"));
    laptop.ok("cleanup");
    assert_eq!(laptop.ask(&format!("inspect {FIXED}"))["state"], "released");
    laptop.tries(&format!("status {FIXED} --wait --wait-timeout 24h")).fails(5, "it is released");
    for line in [WARMUP.into(), format!("resume {FIXED}"), format!("run --id {FIXED} -- true")] {
        laptop.tries(&line).fails(4, "has been released");
    }
    assert_eq!(laptop.claim(), tombstone);

    for (path, value) in [
        ("cloudID", json!("x")),
        ("slug", json!("other")),
        ("fixedCreateIntent", Value::Null),
        ("fixedCreateIntent.version", json!(2)),
        ("fixedCreateIntent.fingerprint", json!("")),
        ("fixedCreateIntent.attempt", json!({ "machine0": "{}" })),
    ] {
        edit_claim(&laptop.0, FIXED, |claim| {
            *claim = tombstone.clone();
            *path.split('.').fold(claim, |it, field| &mut it[field]) = value;
        });
        for line in [WARMUP.into(), format!("stop {FIXED}"), format!("status {FIXED}")] {
            laptop.tries(&line).fails(2, "malformed");
        }
    }
    assert!(laptop.take_calls().is_empty());
}
