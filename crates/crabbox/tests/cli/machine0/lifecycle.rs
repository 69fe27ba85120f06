//! Creating, pausing, releasing and cleaning up.

use crabbox_testkit::{Fault, wait_until};
use rustix::process::Signal;
use serde_json::{Value, json};

use super::{FIXED, Laptop};
use crate::leases::edit_claim;
use crate::running::{HOLD, Run};

#[test]
fn a_new_machine_is_polled_by_name_until_it_runs() {
    let laptop = Laptop::new();
    laptop.with(|account| account.delay = 3);
    laptop.plan("get", 1, 1, Fault::meanwhile(|account| account.machines[0]["status"] = "STARTING".into()));
    laptop.plan("get", 2, 1, Fault::meanwhile(|account| account.machines[0]["status"] = "NOVEL".into()));
    let view = laptop.ask("warmup");
    let (calls, get) = (laptop.take_calls(), format!("get {} --json", laptop.machine("name")));
    assert_eq!(calls[calls.iter().position(|call| call.starts_with("new")).unwrap() + 1..][..4], [&*get; 4]);
    assert_eq!((&view["host"], &view["sshPort"]), (&json!(laptop.machine("ip")), &json!("22")));

    laptop.with(|account| account.set_status(0, "STOPPED"));
    laptop.0.world.sh(&format!("machine0 start {}", laptop.machine("name")));
    laptop.tries("status --wait").fails(5, "IDENTIFICATION HAS CHANGED");
    assert_eq!((laptop.calls("ls").len(), laptop.calls("get").len()), (1, 3));
}

#[test]
fn a_wait_reads_no_more_often_than_the_poll_interval() {
    let laptop = Laptop::warm();
    laptop.with(|account| {
        account.set_status(0, "STOPPED");
        account.delay = u64::MAX;
    });
    for (line, most) in [("status --wait --wait-timeout", 2), ("resume --machine0-create-timeout", 3)] {
        laptop.take_calls();
        laptop.tries(&format!("{line} 700ms --machine0-poll-interval 1h")).fails(5, "it is ");
        assert!(laptop.calls("get").len() <= most, "{line}");
    }
}

#[test]
fn a_create_that_fails_is_rolled_back_unless_keep_is_explicit() {
    let mut laptop = Laptop::new();
    laptop.set("releasePolicy", "suspend");
    for (quirks, timeout, words) in [
        (
            json!({ "next": "ERRORED", "lastErrorMessage": "disk full" }),
            "1m",
            "become running: it is ERRORED disk full",
        ),
        (json!({ "next": "UNAVAILABLE" }), "1m", "become running: it is UNAVAILABLE"),
        (json!({ "status": "RUNNING", "reads": null }), "1m", "no IP address"),
        (json!({ "reads": null }), "300ms", "timed out after 300ms"),
    ] {
        laptop.with(|account| account.quirks = quirks);
        laptop.tries(&format!("warmup --machine0-create-timeout {timeout}")).fails(5, words);
        assert!(laptop.mutations() == ["new", "rm"] && laptop.0.claims().is_empty(), "{words}");
    }
    laptop.once("new", Fault::lost_reply());
    laptop.tries("warmup").fails(5, "socket hang up");
    assert_eq!(laptop.mutations(), ["new", "rm"]);

    laptop.with(|account| account.quirks = json!({ "next": "ERRORED" }));
    laptop.tries("warmup --keep").fails(5, "is kept");
    laptop.once("new", Fault::lost_reply());
    laptop.tries("run --keep -- true").fails(5, "is kept");
    assert_eq!(laptop.mutations(), ["new", "new"]);
    laptop.ok("stop --all --machine0-release-policy destroy");
    assert!(laptop.0.machines().is_empty());
}

#[test]
fn pause_suspends_and_resume_finds_the_new_address() {
    let laptop = Laptop::warm();
    let (id, address) = (laptop.machine("id"), laptop.machine("ip"));
    laptop.0.world.write("large", crabbox_testkit::noise(300_000));
    laptop.0.world.commit();
    laptop.shell("dev", "echo built >output");
    laptop.with(|account| account.delay = 3);
    laptop.ok("pause dev");
    assert_eq!((laptop.machine("status"), &laptop.claim()["endpoint"]), ("SUSPENDED".into(), &Value::Null));
    laptop.ok("pause dev");
    let claim = laptop.claim();
    assert!(laptop.ask("status dev")["state"] == "suspended" && laptop.claim() == claim);
    assert_eq!(laptop.mutations(), ["suspend"]);

    laptop.ok("resume dev");
    assert!(laptop.machine("id") == id && laptop.machine("ip") != address);
    assert_eq!(laptop.claim()["endpoint"]["address"]["ssh"]["host"], laptop.machine("ip"));
    laptop.ok("resume dev");
    assert_eq!(laptop.mutations(), ["start"]);
    let run = laptop.ok("run --id dev --timing-json -- cat output");
    assert_eq!((&*run.stdout, &run.timing()["syncBytes"]), ("built\n", &json!(0)));

    laptop.with(|account| account.delay = u64::MAX);
    laptop.tries("pause dev --machine0-create-timeout 100ms").fails(5, "timed out after 100ms");
    laptop.with(|account| account.set_status(0, "SUSPENDED"));
    laptop.tries("resume dev --machine0-create-timeout 100ms").fails(5, "timed out after 100ms");
    laptop.tries("pause --provider local").fails(2, "does not support pause");
}

#[test]
fn a_live_link_spares_the_provider_and_anything_else_resolves_afresh() {
    let laptop = Laptop::warm();
    laptop.shell("dev", "true");
    assert_eq!(laptop.take_calls().len(), 2);
    laptop.shell("dev", "true");
    assert!(laptop.take_calls().is_empty());
    laptop.with(|account| ["SUSPENDED", "RUNNING"].map(|status| account.set_status(0, status)));
    laptop.shell("dev", "true");
    assert_eq!(laptop.take_calls().len(), 2);
    laptop.with(|account| account.set_status(0, "STOPPED"));
    laptop.shell("dev", "true");
    assert_eq!(laptop.mutations(), ["start"]);
}

#[test]
fn stop_destroys_unless_the_policy_to_suspend_is_in_force() {
    let mut laptop = Laptop::warm();
    laptop.ok("stop dev --machine0-release-policy suspend");
    assert_eq!((laptop.machine("status"), laptop.0.claims().len()), ("SUSPENDED".into(), 1));
    laptop.ok("stop dev");
    assert!(laptop.mutations() == ["suspend", "rm"] && laptop.0.claims().is_empty());

    laptop.set("releasePolicy", "suspend");
    laptop.ok("run --slug once -- touch made");
    wait_until("no warden is left", || laptop.0.wardens().is_empty());
    laptop.shell("once", "test -e made");
    // The policy that it was made with stands in for one that cannot be read.
    laptop.0.world.write(".crabbox.yaml", "ttl: never");
    laptop.ok("stop once");
    assert_eq!(laptop.mutations(), ["new", "suspend", "start", "suspend"]);
}

#[test]
fn a_live_lease_takes_the_current_cli() {
    let laptop = Laptop::warm();
    laptop.0.world.sh("mv ../bin/machine0 ~/moved");
    laptop.tries("status dev").fails(3, "machine0.cliPath");
    laptop.ok("CRABBOX_MACHINE0_CLI=~/moved stop dev");
}

#[test]
fn cleanup_takes_what_is_down_or_long_idle_and_is_not_kept() {
    let laptop = Laptop::new();
    let hours_ago = |hours: u64| {
        let time = std::time::SystemTime::now() - std::time::Duration::from_secs(hours * 3600);
        humantime::format_rfc3339_seconds(time).to_string()
    };
    let cases = [
        ("kept", "STOPPED", hours_ago(99), 60),
        ("in-grace", "RUNNING", hours_ago(12), 600),
        ("no-timeout", "RUNNING", hours_ago(99), 0),
        ("overflow", "RUNNING", hours_ago(99), u64::MAX),
        ("malformed", "RUNNING", "soon".into(), 60),
        ("x-idle", "RUNNING", format!(" {} ", hours_ago(13)), 60),
        ("x-stopped", "STOPPED", hours_ago(0), 60),
        ("x-suspended", "SUSPENDED", hours_ago(0), 60),
        ("x-errored", "ERRORED", hours_ago(0), 60),
    ];
    for (position, (slug, status, used, idle)) in cases.into_iter().enumerate() {
        let id = laptop.ask(&format!("warmup --slug {slug}"))["id"].take();
        laptop.with(|account| account.set_status(position, status));
        edit_claim(&laptop.0, id.as_str().unwrap(), |claim| {
            (claim["lastUsedAt"], claim["idleTimeoutSeconds"]) = (used.into(), idle.into());
            (claim["labels"]["keep"], claim["labels"]["expires_at"]) =
                ((slug == "kept").to_string().into(), "1".into());
        });
    }
    laptop.with(|account| account.quirks = json!({ "next": "ERRORED" }));
    laptop.tries(&format!("warmup --lease-id {FIXED} --slug fixed")).fails(5, "ERRORED");
    edit_claim(&laptop.0, FIXED, |claim| claim["labels"]["keep"] = "false".into());
    laptop.with(|account| {
        account.add_stranger("crabbox-stray-00000000");
        account.set_status(10, "STOPPED");
    });
    laptop.take_calls();
    assert!(laptop.ok("cleanup --dry-run").stdout.lines().count() == 4 && laptop.mutations().is_empty());
    laptop.ok("cleanup");
    let left = laptop.0.machines();
    assert!(left.len() == 7 && !left.iter().any(|name| name.contains("-x-")), "{left:?}");
}

#[test]
fn a_kill_at_any_call_of_a_one_shot_run_leaks_nothing_and_takes_nothing_foreign() {
    let laptop = Laptop::new();
    laptop.with(|account| account.add_stranger("theirs"));
    laptop.ok("run -- true");
    laptop.take_calls();
    laptop.ok("run -- true");
    let calls = laptop.take_calls();
    for (position, call) in calls.iter().enumerate() {
        laptop.plan("", position, 1, Fault::crash(true));
        assert_eq!(laptop.tries("run -- true").code, -1, "{call}");
        wait_until(&format!("all is settled after {call}"), || laptop.0.wardens().is_empty());
        assert!(laptop.0.claims().is_empty() && laptop.0.machines() == ["theirs"], "{call}");
        assert!(matches!(laptop.mutations()[..], [] | ["new", "rm"]), "{call}");
    }
    // Whether this one was sent cannot be told, so it is left to the user.
    laptop.once("rm", Fault::crash(false));
    laptop.tries("run -- true");
    wait_until("its warden has given up", || laptop.0.wardens().is_empty());
    laptop.tries("cleanup").fails(7, "is not released yet");
    assert_eq!(laptop.mutations(), ["new", "rm"]);
    laptop.ok("stop --all --machine0-release-policy suspend");
    laptop.ok("stop --all");
    assert!(laptop.mutations() == ["suspend", "rm"] && laptop.0.machines() == ["theirs"]);
}

#[test]
fn a_warden_keeps_to_the_policy_and_leaves_a_paused_machine_alone() {
    let laptop = Laptop::warm();
    let flags = ["--id", "dev", "--stop-after", "always", "--machine0-release-policy", "suspend"];
    let run = Run::start(&laptop.0.world, &[&flags, HOLD].concat());
    run.says("ready");
    run.signal(Signal::KILL);
    wait_until("its warden is done", || laptop.0.wardens().is_empty());
    assert_eq!(laptop.mutations(), ["suspend"]);

    laptop.with(|account| account.id = "account-2".into());
    let machines = laptop.with(|account| std::mem::take(&mut account.machines));
    laptop.tries("stop dev --machine0-release-policy suspend").fails(2, "another account");
    laptop.tries("run --id dev -- true").fails(2, "another account");
    assert!(laptop.0.wardens().is_empty());
    laptop.with(|account| (account.id, account.machines) = ("account-1".into(), machines));

    laptop.ok("warmup --slug idle --keep=false");
    laptop.ok("pause idle");
    wait_until("its warden has left", || laptop.0.wardens().is_empty());
    laptop.ok("resume idle");
    assert_eq!(laptop.0.wardens().len(), 1);
}

#[test]
fn an_interrupted_or_unreachable_create_follows_the_same_rule_for_keep() {
    let laptop = Laptop::new();
    laptop.with(|account| account.quirks = json!({ "defaultSSHUsername": "stranger" }));
    laptop.tries("CRABBOX_READY_TIMEOUT=1ms warmup").fails(5, "was not ready");
    laptop.tries("CRABBOX_READY_TIMEOUT=1ms run -- true").fails(5, "was not ready");
    laptop.tries("CRABBOX_READY_TIMEOUT=1ms warmup --keep").fails(5, "is kept");
    assert_eq!(laptop.mutations(), ["new", "ssh", "rm", "new", "rm", "new"]);
    laptop.with(|account| account.delay = u64::MAX);
    for (line, left) in [("warmup", 1), ("warmup --keep", 2)] {
        let mut run = laptop.begin(line);
        wait_until("it is being made", || laptop.calls("get").len() > 1);
        run.signal(Signal::INT);
        run.child.wait().unwrap();
        wait_until("all is settled", || laptop.0.wardens().is_empty());
        assert_eq!(laptop.0.machines().len(), left);
        laptop.take_calls();
    }
}

#[test]
fn a_refused_create_leaves_its_slug_free() {
    let laptop = Laptop::new();
    laptop.once("new", Fault::refusal("No capacity"));
    laptop.tries("warmup --slug dev").fails(5, "may yet appear");
    assert_eq!(laptop.ask("warmup --slug dev")["slug"], "dev");
    laptop.ok("stop dev");
    assert!(laptop.0.machines().is_empty());
}

#[test]
fn a_kill_at_any_call_of_a_pause_or_a_resume_loses_nothing() {
    let laptop = Laptop::warm();
    laptop.shell("dev", "touch made");
    for line in ["pause dev", "resume dev"] {
        for (position, is_after) in (0..5).flat_map(|position| [(position, false), (position, true)]) {
            line.starts_with("resume").then(|| laptop.ok("pause dev"));
            laptop.plan("", position, 1, Fault::crash(is_after));
            assert_eq!(laptop.tries(line).code, -1, "{line} {position}");
            laptop.shell("dev", "test -e made");
        }
    }
    assert!(laptop.0.machines().len() == 1 && laptop.calls("new").is_empty());
}
