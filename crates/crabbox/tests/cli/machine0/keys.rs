//! Keys, host trust and `doctor`.

use crabbox_testkit::Fault;
use serde_json::json;

use super::{FIXED, Laptop};

/// Registers a public key whose private half is in `~/.ssh`.
fn add_public_key(laptop: &Laptop, name: &str) {
    let file = laptop.with(|account| {
        account.add_key(name, "PUBLIC", name);
        account.key_file(name)
    });
    laptop.0.world.sh(&format!("cp {file:?} ~/.ssh"));
}

#[test]
fn a_managed_key_is_fetched_once_and_beats_the_generic_one() {
    let laptop = Laptop::new();
    laptop.with(|account| account.add_key("team", "MANAGED", "odd-name")["isDefault"] = false.into());
    let key_of = |line: &str| laptop.ask(line)["sshKey"].as_str().unwrap().to_owned();
    assert!(
        key_of("warmup --slug a --machine0-key team --ssh-key ~/.ssh/id_ed25519")
            .ends_with("/home/.ssh/odd-name")
    );
    laptop.ok("warmup --machine0-key team");
    assert_eq!(laptop.mutations(), ["new", "ssh", "new"]);

    laptop.with(|account| account.quirks = json!({ "key": { "name": "main", "type": "MANAGED" } }));
    assert!(key_of("SSH_KEY_PATH=~/keys warmup --slug b").ends_with("/home/keys/machine0__main"));
    assert!(key_of("inspect b").ends_with("/home/keys/machine0__main"));
    laptop.0.world.sh("test -d ~/keys/crabbox/machine0/known_hosts.d");
}

#[test]
fn a_key_that_does_not_arrive_or_leaves_its_folder_is_refused() {
    let laptop = Laptop::new();
    laptop.once("ssh", Fault::answer(""));
    laptop.tries("warmup").fails(2, "is not at");
    laptop.once("ssh", Fault::refusal("Rate limited. Please wait a moment and try again."));
    laptop.tries("warmup").fails(5, "Rate limited");
    laptop.with(|account| account.quirks = json!({ "key": { "name": "main", "fileName": "../.gitconfig" } }));
    laptop.tries("warmup").fails(2, "the file name");
    assert_eq!(laptop.mutations(), ["new", "ssh", "rm", "new", "ssh", "rm", "new", "rm"]);
}

#[test]
fn the_generic_key_serves_where_machine0_names_no_file() {
    let laptop = Laptop::new();
    add_public_key(&laptop, "mine");
    laptop.with(|account| account.quirks = json!({ "key": { "name": "mine", "type": "PUBLIC" } }));
    laptop.ok(&format!("warmup --lease-id {FIXED} --machine0-key mine --ssh-key ~/.ssh/mine"));

    // The details omit the type, so a managed key's name must not be made up.
    laptop.with(|account| account.unlisted.clear());
    crate::leases::edit_claim(&laptop.0, FIXED, |claim| claim["labels"]["ssh_key_type"] = "".into());
    let detail = |key| Fault::After(format!(r#"printf %s "$output" | jq '.key = {key}'"#));
    laptop.once("get", detail(r#"{name: "mine"}"#));
    assert!(laptop.ask("inspect")["sshKey"].as_str().unwrap().ends_with("/.ssh/mine"));
    for key in [r#"{name: "mine", type: "MANAGED"}"#, r#"{name: "other"}"#] {
        laptop.once("get", detail(key));
        laptop.tries("inspect").fails(4, "two different keys");
    }
    assert_eq!(laptop.mutations(), ["new"]);
}

#[test]
fn a_public_key_is_refused_only_if_it_is_missing_or_proved_wrong() {
    let mut laptop = Laptop::new();
    add_public_key(&laptop, "mine");
    laptop.set("key", "mine");
    let sh = |script: &str| laptop.0.world.sh(&format!("cd ~/.ssh; {script}"));
    sh("ssh-keygen -qc -C 'another comment' -f mine; cp id_ed25519.pub mine.pub");
    laptop.ok("doctor");
    let right = laptop.with(|account| account.key_file("mine.pub"));
    sh(&format!("cp id_ed25519 mine; cp {right:?} mine.pub"));
    laptop.tries("warmup").fails(2, "does not match the public key");
    assert!(laptop.tries("doctor").fails(1, "").stdout.contains("does not match"));

    let public = laptop.with(|account| account.keys[1]["publicKey"].take());
    laptop.ok("doctor");
    laptop.with(|account| account.keys[1]["publicKey"] = public);
    // The real one would wait at a pipe, and this one makes another key of it.
    let pipe = "rm mine; mkfifo mine; cd ../../bin; printf '#!/bin/sh\\necho ssh-rsa x' >ssh-keygen; chmod +x ssh-keygen";
    for unverifiable in ["ssh-keygen -qp -N secret -f mine", "echo junk >mine", pipe] {
        sh(unverifiable);
        laptop.ok("doctor");
    }
    sh("rm mine");
    laptop.tries("warmup").fails(2, "needs its private half");
    assert!(laptop.mutations().is_empty() && laptop.0.claims().is_empty());
}

#[test]
fn the_default_key_is_read_in_full_or_else_the_native_pair_must_be_there() {
    let laptop = Laptop::new();
    laptop.ok("doctor");
    assert_eq!(laptop.calls("keys"), ["keys ls --json", "keys get main --json"]);
    for (call, fault, words) in [
        ("keys ls", Fault::answer(json!([{ "isDefault": true }])), "no usable name"),
        ("keys get", Fault::answer(json!({ "name": "other" })), "described \"other\""),
        ("keys get", Fault::refusal("Key service is down"), "Key service is down"),
    ] {
        laptop.once(call, fault);
        assert!(laptop.tries("warmup").stderr.contains(words));
    }
    laptop.with(|account| account.keys[0]["isDefault"] = false.into());
    for (script, lacking) in [
        (":", "id_rsa is no file"),
        ("touch ~/.ssh/id_rsa; mkdir ~/.ssh/id_rsa.pub", "id_rsa.pub is no file"),
    ] {
        laptop.0.world.sh(script);
        laptop.tries("warmup").fails(2, lacking);
        assert!(laptop.tries("doctor").stdout.contains(lacking));
    }
    laptop.ok("doctor --machine0-key main");
    assert!(laptop.tries("doctor --machine0-key absent").stdout.contains("Key not found"));
    laptop.0.world.sh("rmdir ~/.ssh/id_rsa.pub; touch ~/.ssh/id_rsa.pub");
    laptop.ok("doctor");
    assert!(laptop.mutations().is_empty());
}

#[test]
fn doctor_only_reads() {
    let laptop = Laptop::new();
    let said = laptop.ok("doctor").stdout;
    assert!(said.contains(
        "ssh_key_prerequisites=checked mutation=false leases=0 sizes=9 runtime=unchecked version=1.0.164"
    ));
    assert_eq!(
        laptop.take_calls(),
        ["--version", "ls --json", "sizes --all --json", "keys ls --json", "keys get main --json"]
    );
    laptop.once("ls", Fault::refusal("Not logged in"));
    assert!(laptop.tries("doctor").fails(1, "").stdout.contains("machine0 login"));
    for call in ["--version", "sizes", "keys get"] {
        laptop.once(call, Fault::refusal("It is broken"));
        assert!(laptop.tries("doctor").fails(1, "").stdout.contains("It is broken"));
    }
    laptop.tries("warmup --machine0-cli /nowhere/machine0").fails(3, "npm install -g @machine0/cli");
    assert!(laptop.0.claims().is_empty());
}

#[test]
fn host_trust_is_per_machine_and_is_reset_only_by_our_own_restart() {
    let laptop = Laptop::warm();
    let (id, pinned) = (laptop.machine("id"), laptop.trust());
    let hash = laptop.0.world.sh(&format!("printf {id} | sha256sum | cut -c-16"));
    assert!(pinned.starts_with(&format!("./{}:", hash.trim())), "{pinned}");
    let in_folder =
        |script| laptop.0.world.sh(&format!("cd ~/.ssh/crabbox/machine0/known_hosts.d; {script}"));
    assert_eq!(in_folder("stat -c %a .; chmod 755 ."), "700\n");
    laptop.ok("warmup --slug other");
    assert_eq!(in_folder("stat -c %a .; test ! -e ~/.ssh/known_hosts"), "700\n");
    let both = laptop.trust();
    let others = both.lines().find(|line| !pinned.contains(line)).unwrap();

    laptop.shell("dev", "true");
    laptop.with(|account| account.guests.get(&id).replace_host_key());
    laptop.tries("run --id dev -- true").fails(5, "IDENTIFICATION HAS CHANGED");
    laptop.tries("resume dev").fails(5, "IDENTIFICATION HAS CHANGED");
    assert_eq!(laptop.trust(), both);

    let address = laptop.machine("ip");
    laptop.ok("pause dev");
    laptop.with(|account| account.machines[0]["ip"] = address.clone().into());
    laptop.once("start", Fault::crash(true));
    laptop.tries("resume dev");
    laptop.shell("dev", "true");
    assert!(
        laptop.machine("ip") == address
            && laptop.trust().contains(others)
            && !laptop.trust().contains(&pinned)
    );
    laptop.with(|account| account.guests.get(&id).replace_host_key());
    laptop.tries("resume dev").fails(5, "IDENTIFICATION HAS CHANGED");
    laptop.ok("stop dev");
    assert_eq!(laptop.trust().trim(), others);
}
