//! Native checkpoints that keep their source.

use crabbox_testkit::{Fault, wait_until};
use serde_json::{Value, json};

use super::Laptop;
use crate::running::{HOLD, Run};

const CREATE: &str = "checkpoint create --id dev --mode native --strategy image --name base";

fn create(laptop: &Laptop) -> String {
    laptop.ask(CREATE)["id"].as_str().unwrap().into()
}

fn verdict(laptop: &Laptop, id: &str) -> String {
    let verdict = laptop.ask(&format!("checkpoint inspect {id} --verify"));
    format!("{}/{}", verdict["providerState"].as_str().unwrap(), verdict["nextAction"].as_str().unwrap())
}

fn records(laptop: &Laptop) -> Vec<Value> {
    serde_json::from_value(laptop.ask("checkpoint list")).unwrap()
}

#[test]
fn a_source_is_flushed_and_stays_stopped_until_the_snapshot_is_ready() {
    let laptop = Laptop::warm();
    laptop.shell("dev", r#"mkdir ~/bin; echo 'touch ~/flushed' >~/bin/sync; chmod +x ~/bin/sync; echo 'PATH=~/bin:$PATH' >~/.profile"#);
    laptop.with(|account| account.delay = 3);
    let (trust, lease) = (laptop.trust(), laptop.claim()["leaseID"].take());
    let record = laptop.ask(&format!("{CREATE} --wait=false"));
    let tags = json!({ "crabbox_attempt": record["native"]["metadata"]["crabbox_attempt"], "crabbox_checkpoint": record["id"], "crabbox_lease": lease, "crabbox_source": laptop.machine("id") });
    assert_eq!(
        laptop.calls("images save"),
        [format!("images save {} base --metadata {tags}", laptop.machine("name"))]
    );
    assert_eq!(laptop.mutations(), ["stop", "images save", "start"]);
    assert!(
        laptop.with(|account| account.torn_snapshots) == 0
            && laptop.trust() != trust
            && laptop.machine("status") == "RUNNING"
    );
    assert_eq!(
        (&record["kind"], &record["native"]["state"], &record["capture"]),
        (&json!("machine0-image"), &json!("DRAFT"), &Value::Null)
    );
    assert_eq!(record["native"]["metadata"]["machine0_price_per_hour"], "0.10000000000000000010");
    laptop.ok(&format!("checkpoint fork {} -- test -e ../../../flushed", record["id"].as_str().unwrap()));

    laptop.with(|account| account.set_status(0, "STOPPED"));
    laptop.take_calls();
    create(&laptop);
    assert!(laptop.mutations() == ["images save"] && laptop.machine("status") == "STOPPED");
    assert_eq!(laptop.with(|account| account.images[0]["versions"][1]["snapshotStatus"].clone()), "READY");
}

#[test]
fn the_barrier_has_a_deadline_and_outlasts_the_command() {
    let laptop = Laptop::warm();
    for flags in ["--wait-timeout 700ms", "--wait-timeout 0 --machine0-create-timeout 700ms"] {
        // So that the only wait is for the snapshot.
        laptop.with(|account| account.delay = 0);
        laptop.once("images save", Fault::meanwhile(|account| account.delay = u64::MAX));
        laptop.tries(&format!("{CREATE} --wait=false {flags}")).fails(5, "timed out after 700ms");
        let id =
            records(&laptop).into_iter().find(|it| it["capture"]["phase"] == "pending").unwrap()["id"].take();
        let id = id.as_str().unwrap();
        assert_eq!(verdict(&laptop, id), "DRAFT/wait_or_delete");
        laptop.tries(&format!("checkpoint fork {id}")).fails(5, "not ready yet");
        for line in ["run --id dev -- true", "resume dev", "stop dev"] {
            laptop.tries(line).fails(2, "until its snapshot is ready");
        }
        laptop.once("images ls", Fault::answer("[]"));
        laptop.tries("resume dev").fails(4, "not listed any more");
        laptop.with(|account| {
            account.delay = 1;
            account.images[0]["versions"].as_array_mut().unwrap().last_mut().unwrap()["reads"] = 0.into();
        });
        laptop.shell("dev", "true");
        assert_eq!(verdict(&laptop, id), "DRAFT/fork_or_delete");
    }
    assert_eq!(laptop.with(|account| account.torn_snapshots), 0);
}

#[test]
fn a_failed_snapshot_gives_its_source_back_and_a_lost_reply_is_no_failure() {
    let laptop = Laptop::warm();
    laptop.once("images save", Fault::lost_reply());
    laptop.once("images get", Fault::meanwhile(|account| _ = account.add_version("base", json!({}))));
    assert_eq!(laptop.ask(CREATE)["native"]["metadata"]["machine0_image_version"], "1");
    laptop.plan(
        "images get",
        1,
        1,
        Fault::meanwhile(|account| account.images[0]["versions"][2]["next"] = "FAILED".into()),
    );
    laptop.tries(CREATE).fails(5, "has failed");
    let id = records(&laptop).into_iter().find(|it| it["capture"]["phase"] == "failed").unwrap()["id"].take();
    assert_eq!(
        (verdict(&laptop, id.as_str().unwrap()), laptop.machine("status")),
        ("DRAFT/delete".into(), "RUNNING".into())
    );
    laptop.tries("checkpoint create dev --strategy disk-snapshot").fails(2, "crabbox pause");
    let run = Run::start(&laptop.0.world, &[&["--id", "dev"], HOLD].concat());
    run.says("ready");
    laptop.tries(CREATE).fails(2, "another command is using the lease");
    assert_eq!(records(&laptop).len(), 2);
}

#[test]
fn a_source_that_is_replaced_on_the_way_is_neither_stopped_nor_saved_nor_started() {
    let laptop = Laptop::new();
    for (call, spared, sent) in
        [("get", 2, &[][..]), ("get", 4, &["stop"]), ("images get", 0, &["stop", "images save"])]
    {
        let view = laptop.ask("warmup");
        let name = view["labels"]["machine0_name"].as_str().unwrap().to_owned();
        laptop.take_calls();
        laptop.plan(
            call,
            spared,
            1,
            Fault::meanwhile(move |account| {
                account.add_stranger(&name);
                (call != "get" || spared > 2)
                    .then(|| account.set_status(account.machines.len() - 1, "STOPPED"));
            }),
        );
        assert_eq!(
            laptop.tries(&format!("checkpoint create {} --mode native", view["id"].as_str().unwrap())).code,
            4
        );
        assert_eq!(laptop.mutations(), sent);
    }
}

#[test]
fn a_fork_has_the_recorded_version_and_region_and_syncs_only_what_differs() {
    let mut laptop = Laptop::new();
    laptop.ok("warmup --slug dev --machine0-region uk --type xl");
    laptop.0.world.write("large", crabbox_testkit::noise(300_000));
    laptop.0.world.write("dropped", "");
    laptop.0.world.commit();
    laptop.shell("dev", "echo built >output");
    laptop.with(|account| _ = account.add_version("base", json!({})));
    let id = create(&laptop);
    laptop.ok("stop dev");
    laptop.set("size", "5xl");
    laptop.take_calls();
    laptop.ok(&format!("checkpoint fork {id} --slug a --machine0-region eu --machine0-image other"));
    laptop.ok(&format!("checkpoint fork {id} --class fast --type xl-nvme"));
    let asked =
        Vec::from_iter(laptop.calls("new").iter().map(|call| call.splitn(3, ' ').last().unwrap().to_owned()));
    assert_eq!(
        asked,
        ["xl", "xl-nvme"].map(|size| format!("--size {size} --region uk --image base --image-version 2"))
    );

    laptop.0.world.sh("rm dropped; echo new >added");
    let run =
        crate::leases::crabbox(&laptop.0, &["run", "--id", "a", "--timing-json", "cat output; ls; git fsck"])
            .success();
    assert_eq!(run.stdout, "built\nadded\nlarge\noutput\n");
    assert_eq!((&run.timing()["syncFiles"], &run.timing()["syncBytes"]), (&json!(1), &json!(4)));
    laptop.tries(&format!("checkpoint restore {id} --id a")).fails(2, "checkpoint fork");
}

#[test]
fn an_image_goes_whole_only_if_the_checkpoint_made_it_and_is_alone_in_it() {
    let laptop = Laptop::warm();
    let [first, second] = [(); 2].map(|()| create(&laptop));
    laptop.with(|account| _ = account.add_version("suspended-dev-1", json!({})));
    laptop.ok("stop dev");
    laptop.take_calls();
    laptop.tries(&format!("checkpoint delete {first}")).fails(2, "other versions");
    laptop.ok(&format!("checkpoint delete {second} --dry-run"));
    laptop.with(|account| account.images[0]["versions"][1]["status"] = "ACTIVE".into());
    laptop.tries(&format!("checkpoint delete {second}")).fails(2, "active one");
    laptop.with(|account| account.images[0]["versions"][1]["status"] = "DRAFT".into());
    assert!(laptop.mutations().is_empty() && records(&laptop).len() == 2);

    laptop.once("images versions rm", Fault::lost_reply());
    laptop.ok(&format!("checkpoint delete {second}"));
    assert_eq!(laptop.calls("images versions"), ["images versions rm base 2 --yes"]);
    // An image that is left with no versions is not gone.
    let empty = Fault::meanwhile(|account| account.images[0]["versions"] = json!([]));
    laptop.once("images rm", Fault::answer(""));
    laptop.plan("images ls", 2, 1, empty);
    let image = laptop.with(|account| account.images[0].clone());
    laptop.tries(&format!("checkpoint delete {first}")).fails(5, "still there");
    laptop.with(|account| account.images[0] = image);
    laptop.ok("checkpoint prune --older-than 1ms");
    assert!(records(&laptop).is_empty() && laptop.with(|account| account.images.len()) == 1);
}

#[test]
fn an_image_that_was_there_with_no_versions_is_not_the_checkpoints_own() {
    let laptop = Laptop::warm();
    laptop.with(|account| {
        account.add_version("base", json!({}));
        account.images[0]["versions"] = json!([]);
    });
    laptop.ok(&format!("checkpoint delete {}", create(&laptop)));
    assert_eq!(laptop.calls("images versions"), ["images versions rm base 1 --yes"]);
}

#[test]
fn a_record_stays_unless_its_image_is_proved_gone() {
    let mut laptop = Laptop::warm();
    let id = create(&laptop);
    let (delete, image) =
        (format!("checkpoint delete {id}"), laptop.with(|account| account.images[0].clone()));
    laptop.take_calls();
    for (pointer, value, code, words) in [
        ("/versions", json!([]), 4, "no longer has the recorded version"),
        ("/versions/0/metadata/crabbox_lease", json!("x"), 2, "this checkpoint's metadata"),
        ("/image/id", json!("x"), 2, "not the one that was recorded"),
    ] {
        laptop.with(|account| *account.images[0].pointer_mut(pointer).unwrap() = value);
        assert_eq!(verdict(&laptop, &id), "unknown/check_runtime");
        laptop.tries(&delete).fails(code, words);
        laptop.with(|account| account.images[0] = image.clone());
    }
    laptop.once("images get", Fault::After(r#"printf %s "$output" | jq '.image.id = "x"'"#.into()));
    laptop.tries(&delete).fails(2, "replaced while it was read");
    for call in ["whoami", "images ls", "images get"] {
        laptop.once(call, Fault::refusal("Unauthorized private@example.com"));
        let outcome = laptop.tries(&delete);
        assert!(outcome.code > 0 && outcome.stderr.contains("private@") != (call == "whoami"));
    }
    laptop.set("pollInterval", "soon");
    laptop.tries(&delete).fails(2, "pollInterval");
    laptop.set("pollInterval", "30ms");
    assert!(laptop.mutations().is_empty());

    // Another account lacks it too, and a later command knows nothing of this one's attempt.
    laptop.plan("images ls", 2, 1, Fault::meanwhile(|account| account.id = "account-2".into()));
    laptop.tries(&delete).fails(2, "another account");
    laptop.with(|account| account.id = "account-1".into());
    assert_eq!(verdict(&laptop, &id), "unknown/check_runtime");
    laptop.tries(&delete).fails(4, "--local-only");
    assert_eq!(records(&laptop).len(), 1);
    laptop.ok(&format!("{delete} --local-only"));
    assert!(records(&laptop).is_empty());
}

#[test]
fn verifying_and_deleting_take_the_current_cli() {
    let laptop = Laptop::warm();
    let id = create(&laptop);
    laptop.0.world.sh("mv ../bin/machine0 ~/moved");
    assert_eq!(verdict(&laptop, &id), "unknown/check_runtime");
    assert!(
        laptop
            .ok("CRABBOX_MACHINE0_CLI=~/moved checkpoint list --verify")
            .stdout
            .contains("next=fork_or_delete")
    );
    laptop.ok(&format!("CRABBOX_MACHINE0_CLI=~/moved checkpoint delete {id}"));

    laptop.ok("CRABBOX_MACHINE0_CLI=~/moved warmup --slug next");
    laptop.once("images save", Fault::meanwhile(|account| _ = account.add_version("raced", json!({}))));
    laptop.ok("checkpoint create next --mode native --name raced");
    laptop.0.world.sh("mv ~/moved ../bin/machine0");
    laptop.ok("checkpoint prune --older-than 1ms");
    assert_eq!(laptop.calls("images versions"), ["images versions rm raced 2 --yes"]);
}

#[test]
fn a_kill_at_any_call_of_a_capture_loses_no_record_and_tears_no_snapshot() {
    let laptop = Laptop::warm();
    let line = "checkpoint create dev --mode native --machine0-create-timeout 6s --wait-timeout 1m";
    laptop.ok("checkpoint create dev --mode native");
    let calls = laptop.take_calls();
    for (position, call) in calls.iter().enumerate() {
        for is_after in [true, false].into_iter().take(if call.ends_with("--json") { 1 } else { 2 }) {
            laptop.plan("", position, 1, Fault::crash(is_after));
            assert_eq!(laptop.tries(line).code, -1, "{call}");
            wait_until(&format!("the source works after {call}"), || laptop.tries("resume dev").code == 0);
        }
    }
    let listing = laptop.ok("checkpoint list --verify").stdout;
    let (images, torn) = laptop.with(|account| (account.images.len(), account.torn_snapshots));
    assert_eq!((listing.matches("next=fork_or_delete").count(), torn), (images, 0), "{listing}");
    assert_eq!(
        listing.matches("next=delete_local").count(),
        1,
        "only the save that was never sent has no image"
    );
}
