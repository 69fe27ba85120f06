//! `checkpoint create --retire-source`.

use crabbox_testkit::{Fault, wait_until};
use serde_json::json;

use super::{FIXED, Laptop};

const RETIRE: &str = "checkpoint create --id cbx_abcdef123456 --mode native --retire-source --checkpoint-id chk_mine --wait=false";

fn laptop() -> Laptop {
    let laptop = Laptop::new();
    laptop.ok(&format!("warmup --lease-id {FIXED}"));
    laptop.take_calls();
    laptop
}

fn phase(laptop: &Laptop) -> String {
    laptop.ask(RETIRE)["capture"]["phase"].as_str().unwrap().into()
}

#[test]
fn a_retirement_is_replayed_until_its_source_is_gone_and_nothing_else_takes_that_over() {
    let laptop = laptop();
    laptop.with(|account| account.delay = u64::MAX);
    assert_eq!([phase(&laptop), phase(&laptop)], ["stopping"; 2]);
    laptop.tries(&format!("stop {FIXED}")).fails(2, "to retire it");
    laptop.with(|account| account.set_status(0, "STOPPED"));
    assert_eq!([phase(&laptop), phase(&laptop)], ["pending"; 2]);
    assert_eq!(
        laptop.ask("checkpoint inspect chk_mine")["native"]["metadata"]["machine0_image_version"],
        "1"
    );
    assert_eq!(laptop.mutations(), ["stop", "images save"]);

    crate::leases::edit_claim(&laptop.0, FIXED, |claim| claim["labels"]["keep"] = "false".into());
    for line in [
        "stop {}",
        "resume {}",
        "pause {}",
        "heartbeat {}",
        "run --id {} -- true",
        "warmup --lease-id {}",
        "checkpoint create {} --mode native",
    ] {
        laptop.tries(&line.replace("{}", FIXED)).fails(2, "chk_mine holds lease");
    }
    for line in ["fork chk_mine", "delete chk_mine", "delete chk_mine --local-only"] {
        laptop.tries(&format!("checkpoint {line}")).fails(2, "has yet to retire");
    }
    let claim = laptop.claim();
    laptop.ok("cleanup");
    assert!(laptop.ok("checkpoint prune --older-than 1ms").stdout.starts_with("no checkpoints"));
    assert!(
        laptop.ask("status")["state"] == "stopped"
            && laptop.claim() == claim
            && laptop.mutations().is_empty()
    );
    assert_eq!(laptop.ask("checkpoint inspect chk_mine --verify")["nextAction"], "replay_capture");
    laptop.tries(&RETIRE.replace(FIXED, "cbx_000000000000")).fails(2, "another lease");

    laptop.with(|account| (account.images[0]["versions"][0]["reads"], account.delay) = (0.into(), 1));
    for status in ["STARTING", "STOPPING"] {
        laptop.with(|account| account.set_status(0, status));
        assert_eq!(phase(&laptop), "retiring");
        laptop.tries(&format!("resume {FIXED}")).fails(2, "to retire it");
    }
    laptop.with(|account| account.set_status(0, "STOPPED"));
    laptop.once("images ls", Fault::answer("[]"));
    laptop.tries(RETIRE).fails(4, "not listed any more");
    assert_eq!([phase(&laptop), phase(&laptop)], ["retired"; 2]);
    assert_eq!(
        (laptop.mutations(), &laptop.claim()["fixedCreateIntent"]["state"]),
        (vec!["rm"], &json!("released"))
    );
    laptop.ok("checkpoint fork chk_mine -- true");
}

#[test]
fn a_retirement_is_bound_to_its_account_and_its_source() {
    let laptop = laptop();
    laptop.tries("checkpoint create --retire-source").fails(2, "--checkpoint-id");
    laptop.tries(&format!("{RETIRE} --machine0-release-policy suspend")).fails(2, "release policy");
    laptop.once("whoami", Fault::answer("{}"));
    laptop.tries(RETIRE).fails(5, "names no account");
    assert!(laptop.mutations().is_empty() && laptop.ask("checkpoint list") == json!([]));

    assert_eq!(phase(&laptop), "stopping");
    laptop.with(|account| account.id = "account-2".into());
    laptop.tries(RETIRE).fails(2, "another account");
    laptop.with(|account| account.id = "account-1".into());
    assert_eq!(laptop.mutations(), ["stop"]);
    while phase(&laptop) != "pending" {}
    let machines = laptop.with(|account| {
        account.id = "account-2".into();
        std::mem::take(&mut account.machines)
    });
    laptop.tries(RETIRE).fails(2, "another account");
    laptop.with(|account| account.id = "account-1".into());
    laptop.once("ls", Fault::meanwhile(|account| account.id = "account-2".into()));
    laptop.tries(RETIRE).fails(2, "another account");
    // In its own account, the source's absence counts, and its namesake stays.
    laptop.with(|account| {
        account.id = "account-1".into();
        account.add_stranger(machines[0]["name"].as_str().unwrap())
    });
    assert_eq!(phase(&laptop), "retired");
    assert!(laptop.calls("rm").is_empty() && laptop.0.machines().len() == 1);

    laptop.with(|account| (account.id, account.images) = ("account-2".into(), Vec::new()));
    laptop.tries("checkpoint delete chk_mine").fails(2, "another account");
    laptop.with(|account| account.id = "account-1".into());
    assert_eq!(laptop.ask("checkpoint inspect chk_mine --verify")["providerState"], "missing");
    laptop.ok("checkpoint delete chk_mine");
}

#[test]
fn a_save_is_sent_once_ever_and_a_source_outlives_a_failed_one() {
    let laptop = laptop();
    laptop.with(|account| account.delay = 0);
    laptop.once("images save", Fault::refusal("Quota exceeded"));
    assert_eq!([phase(&laptop), phase(&laptop)], ["submitting"; 2]);
    // However long it has been.
    laptop.0.world.sh(r#"sed -i 's/"settledBy": [0-9]*/"settledBy": 0/' ~/.local/state/crabbox/checkpoints/*/checkpoint.json"#);
    assert_eq!(phase(&laptop), "submitting");
    assert!(laptop.ok(RETIRE).stderr.contains("Quota exceeded"));
    let late = laptop.calls("images save").remove(0);
    assert_eq!(laptop.mutations(), ["stop", "images save"]);

    laptop.0.world.sh(&format!("machine0 {}'", late.replace("--metadata ", "--metadata '")));
    laptop.with(|account| account.images[0]["versions"][0]["next"] = "FAILED".into());
    assert_eq!([phase(&laptop), phase(&laptop)], ["failed"; 2]);
    laptop.tries(&format!("stop {FIXED}")).fails(2, "checkpoint delete chk_mine");
    laptop.ok("checkpoint delete chk_mine");
    laptop.shell(FIXED, "true");
    assert_eq!(laptop.mutations(), ["images save", "images rm", "start"]);
}

#[test]
fn a_kill_or_a_lost_reply_at_any_call_of_a_retirement_is_reconciled() {
    let laptop = Laptop::new();
    laptop.with(|account| account.delay = 0);
    let retire = |number: usize, prepare: &dyn Fn()| {
        let id = laptop.ask("warmup")["id"].as_str().unwrap().to_owned();
        let line = format!("checkpoint create {id} --retire-source --checkpoint-id chk_{number}");
        laptop.take_calls();
        prepare();
        laptop.tries(&line);
        assert_eq!(laptop.ask(&line)["capture"]["phase"], "retired", "{number}");
        assert!(
            laptop.calls("images save").len() == 1
                && laptop.calls("start").is_empty()
                && laptop.0.claims().is_empty()
        );
        laptop.take_calls()
    };
    let calls = retire(100, &|| {});
    for position in 0..calls.len() {
        retire(position, &|| laptop.plan("", position, 1, Fault::crash(true)));
    }
    retire(101, &|| laptop.once("images save", Fault::lost_reply()));
    assert_eq!(
        retire(102, &|| laptop.once("rm", Fault::lost_reply()))
            .iter()
            .filter(|call| call.starts_with("rm"))
            .count(),
        1
    );
    retire(103, &|| laptop.once("rm", Fault::crash(false)));
    assert_eq!(
        laptop.with(|account| (account.machines.len(), account.images.len(), account.torn_snapshots)),
        (0, calls.len() + 4, 0)
    );
}

#[test]
fn an_id_that_is_used_again_never_takes_the_earlier_save_for_its_own() {
    let mut laptop = laptop();
    laptop.set("createTimeout", "1s");
    laptop.with(|account| account.delay = 0);
    laptop.plan("images save", 0, 2, Fault::refusal("Gateway timeout"));
    assert_eq!(phase(&laptop), "submitting");
    let late = laptop.calls("images save").remove(0).replace("--metadata ", "--metadata '");
    wait_until("it can be given up", || laptop.tries("checkpoint delete chk_mine").code == 0);
    assert_eq!(phase(&laptop), "submitting");
    laptop.0.world.sh(&format!("machine0 {late}'"));
    assert!(phase(&laptop) == "submitting" && laptop.calls("rm").is_empty());
}

#[test]
fn a_capture_waits_for_a_start_that_is_under_way() {
    for line in ["resume {}", "run --id {} -- true"] {
        let laptop = laptop();
        laptop.ok("pause");
        laptop.with(|account| account.delay = u64::MAX);
        let mut start = laptop.begin(&line.replace("{}", FIXED));
        wait_until("it is starting", || !laptop.calls("start").is_empty());
        let mut retire = laptop.begin(RETIRE);
        let polls = laptop.calls("get").len();
        wait_until("some time has passed", || laptop.calls("get").len() > polls + 10);
        assert!(laptop.claim()["checkpointCapture"].is_null() && laptop.calls("images").is_empty());
        if line.starts_with("resume") {
            laptop.with(|account| account.set_status(0, "RUNNING"));
            start.exits(0);
        }
        // A run would go on to use the lease, so it is killed.
        drop(start);
        assert!(retire.exits(0).contains("phase=stopping"));
    }
}
