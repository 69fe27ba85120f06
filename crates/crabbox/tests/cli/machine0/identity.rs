//! Which machine is meant, and whose it is.

use crabbox_testkit::Fault;
use serde_json::{Value, json};

use super::{FIXED, FIXED_NAME, Laptop};
use crate::leases::claim_file;

#[test]
fn a_uuid_is_found_through_the_inventory_and_a_name_directly() {
    let laptop = Laptop::new();
    let id = laptop.with(|account| account.add_stranger("theirs"));
    let view = laptop.ask(&format!("inspect {}", id.to_uppercase()));
    assert_eq!((&view["serverId"], &view["sshUser"]), (&json!(id), &json!("crab")));
    assert_eq!(view["providerMetadata"]["url"], "https://theirs.invalid");
    assert_eq!(laptop.take_calls(), ["ls --json", "get theirs --json"]);
    laptop.ok("inspect theirs");
    assert_eq!(laptop.take_calls(), ["get theirs --json"]);
    laptop.tries("inspect abcdef00-0000-4000-8000-ffffffffffff").fails(4, "no lease here");
    laptop.tries("inspect absent").fails(4, "no lease here");
    assert!(laptop.0.claims().is_empty());
}

#[test]
fn a_doubtful_lookup_is_never_absence() {
    let laptop = Laptop::warm();
    let (id, name, claim) = (laptop.machine("id"), laptop.machine("name"), laptop.claim());
    let other = "abcdef00-0000-4000-8000-ffffffffffff";
    let row = |id: &str, name: &str| json!({ "id": id, "name": name, "status": "RUNNING" });
    for (call, fault) in [
        ("ls", Fault::refusal("Unauthorized")),
        ("ls", Fault::answer("null")),
        ("ls", Fault::answer("[")),
        ("ls", Fault::answer(json!([{ "name": "x", "status": "RUNNING" }]))),
        ("ls", Fault::answer(json!([row("12", "x")]))),
        ("ls", Fault::answer(json!([row(&id, &name), row(&id.to_uppercase(), "twin")]))),
        ("get", Fault::refusal("No such procedure")),
        ("get", Fault::answer(row(other, &name))),
        ("get", Fault::answer(row(&id, "renamed"))),
    ] {
        laptop.once(call, fault);
        let outcome = laptop.tries("status dev");
        assert!(outcome.code > 0 && outcome.stdout.is_empty(), "{outcome:?}");
    }
    laptop.once("ls", Fault::answer(json!([row("", "x")])));
    laptop.tries("status cbx_000000000000").fails(5, "no id");
    assert_eq!(laptop.claim(), claim);
    assert_eq!((&claim["cloudID"], &claim["cloudImmutableID"]), (&json!(id), &json!(id)));
    assert_eq!(claim["providerScope"], format!("machine0:{id}"));
}

#[test]
fn a_lease_follows_its_uuid_and_leaves_a_namesake_alone() {
    let laptop = Laptop::warm();
    let name = laptop.machine("name");
    laptop.with(|account| account.machines[0]["name"] = "renamed".into());
    laptop.with(|account| account.add_stranger(&name));
    laptop.shell("dev", "true");
    laptop.with(|account| account.machines[0]["name"] = "again".into());
    laptop.ok("stop dev");
    assert_eq!((laptop.calls("rm"), laptop.0.machines()), (vec!["rm again --yes".into()], vec![name]));

    let name = laptop.ask("warmup --slug next")["labels"]["machine0_name"].as_str().unwrap().to_owned();
    laptop.take_calls();
    laptop.once("get", Fault::meanwhile(move |account| _ = account.add_stranger(&name)));
    laptop.tries("stop next").fails(7, "leads to another machine");
    crabbox_testkit::wait_until("its absence is known", || laptop.0.claims().is_empty());
    assert!(laptop.mutations().is_empty() && laptop.0.machines().len() == 2);
}

#[test]
fn a_machine_that_has_the_name_before_the_create_is_a_stranger() {
    let laptop = Laptop::new();
    let claims = claim_file(&laptop.0, FIXED).with_file_name("");
    let take_name = Fault::meanwhile(move |account| {
        let file = claims.read_dir().unwrap().next().unwrap().unwrap().path();
        let claim: Value = serde_json::from_slice(&std::fs::read(file).unwrap()).unwrap();
        account.add_stranger(claim["labels"]["machine0_name"].as_str().unwrap());
    });
    laptop.once("sizes", take_name);
    laptop.tries("run -- true").fails(4, "already");
    assert!(laptop.mutations().is_empty() && laptop.0.claims().is_empty());
}

#[test]
fn what_another_account_lacks_is_not_gone() {
    let laptop = Laptop::warm();
    let machines = laptop.with(|account| {
        account.id = "account-2".into();
        std::mem::take(&mut account.machines)
    });
    laptop.tries("stop dev").fails(7, "another account");
    laptop.with(|account| (account.id, account.machines) = ("account-1".into(), machines));
    crate::leases::all_goes(&laptop.0);

    laptop.once("whoami", Fault::refusal("Internal error"));
    laptop.ok("warmup --slug blind");
    laptop.with(|account| account.machines.clear());
    laptop.tries("stop blind").fails(7, "which one made it is not known");
}

#[test]
fn a_name_has_at_most_31_characters_and_keeps_its_hash() {
    let laptop = Laptop::new();
    laptop.ok(&format!("warmup --lease-id {FIXED} --slug A_very-long-x-slug-indeed"));
    assert_eq!(laptop.machine("name"), "crabbox-a-very-long-x-c80c2195");
    laptop.ok("warmup --slug abcdefghijklmnopqrstuvwxyz");
    assert!(
        laptop.0.machines()[1].starts_with("crabbox-abcdefghijklmn-") && laptop.0.machines()[1].len() == 31
    );
}

#[test]
fn a_lost_claim_gives_only_a_hint_and_adoption_needs_reclaim() {
    let laptop = Laptop::new();
    laptop.ok(&format!("warmup --lease-id {FIXED} --slug linux-ci"));
    std::fs::remove_file(claim_file(&laptop.0, FIXED)).unwrap();
    laptop.take_calls();
    for line in
        [format!("run --id {FIXED} --reclaim -- true"), format!("stop {FIXED}"), format!("status {FIXED}")]
    {
        laptop.tries(&line).fails(4, FIXED_NAME);
    }
    laptop.tries("status cbx_000000000000").fails(4, "no lease here");
    assert_eq!(laptop.take_calls(), ["ls --json"; 4]);
    for line in ["run --id {} -- true", "stop {}", "pause {}", "checkpoint create {}"] {
        laptop.tries(&line.replace("{}", FIXED_NAME)).fails(4, "--reclaim");
    }
    laptop.ok("cleanup");
    assert!(laptop.ok("list --all").stdout.contains(" unclaimed") && laptop.ok("list").stdout.is_empty());
    assert!(laptop.mutations().is_empty() && laptop.0.claims().is_empty());

    laptop.ok(&format!("run --id {FIXED_NAME} --reclaim -- true"));
    laptop.ok(&format!("run --id {} --reclaim -- true", laptop.machine("id")));
    let claim = laptop.claim();
    assert!(
        claim["leaseID"] != FIXED
            && claim["labels"]["keep"] == "true"
            && claim["fixedCreateIntent"] == Value::Null
    );
    laptop.ok(&format!("stop {FIXED_NAME}"));
    assert!(laptop.0.machines().is_empty() && laptop.0.claims().is_empty());
}
