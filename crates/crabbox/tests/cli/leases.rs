//! The behaviour that every provider of machines has: nothing leaks, and nothing foreign is deleted.

use std::fs;

use crabbox_testkit::{Cloud, Outcome, Vendor, signal, wait_until};
use rustix::process::Signal;
use serde_json::{Value, json};

use crate::CRABBOX;
use crate::running::{HOLD, Run};

pub fn on_every_vendor(test: impl Fn(&Cloud)) {
    Cloud::VENDORS.into_iter().for_each(|vendor| test(&Cloud::new(CRABBOX, vendor)));
}

pub fn crabbox(cloud: &Cloud, args: &[&str]) -> Outcome {
    Outcome::of(&mut cloud.world.crabbox(args))
}

pub fn answer(cloud: &Cloud, args: &[&str]) -> Value {
    serde_json::from_str(&crabbox(cloud, &[args, &["--json"]].concat()).success().stdout).unwrap()
}

pub fn warm_up(cloud: &Cloud, args: &[&str]) -> String {
    answer(cloud, &[&["warmup"], args].concat())["id"].as_str().unwrap().into()
}

pub fn all_goes(cloud: &Cloud) {
    wait_until("no machine, claim or background process is left", || {
        cloud.claims().is_empty()
            && cloud.machines().is_empty()
            && [cloud.wardens(), cloud.world.links()].concat().is_empty()
    });
}

fn failed_create(cloud: &Cloud) -> i32 {
    if cloud.vendor == Vendor::Machine0 { 5 } else { 3 }
}

pub fn claim_file(cloud: &Cloud, lease_id: &str) -> std::path::PathBuf {
    cloud.world.home.join(format!(".local/state/crabbox/claims/{lease_id}.json"))
}

pub fn edit_claim(cloud: &Cloud, lease_id: &str, change: impl FnOnce(&mut Value)) {
    let mut claim = serde_json::from_slice(&fs::read(claim_file(cloud, lease_id)).unwrap()).unwrap();
    change(&mut claim);
    fs::write(claim_file(cloud, lease_id), claim.to_string()).unwrap();
}

#[test]
fn a_one_shot_run_leases_syncs_runs_and_releases() {
    on_every_vendor(|cloud| {
        cloud.world.write("file", "content");
        let ran = cloud
            .world
            .run(&["--timing-json", "--shell", "cat file; exit 3"])
            .fails(3, "lease cleanup stopped=true policy=auto");
        assert_eq!((&*ran.stdout, &ran.timing()["leaseStopped"]), ("content", &json!(true)));
        assert_eq!((cloud.machines().len(), cloud.claims().len(), cloud.calls("create")), (0, 0, 1));
        all_goes(cloud);
    });
}

#[test]
fn a_crash_or_a_lost_reply_at_any_step_leaks_nothing_and_deletes_nothing_foreign() {
    on_every_vendor(|cloud| {
        let stranger = warm_up(cloud, &[]);
        fs::remove_file(claim_file(cloud, &stranger)).unwrap();
        let foreign = cloud.machines();
        for (step, fault, code) in [
            ("create", "refuse", 3),
            ("create", "fail-late", 3),
            ("create", "lose-reply", 0),
            ("create", "crash-during", -1),
            ("create", "crash-after", -1),
            ("delete", "refuse", 7),
            ("delete", "fail-late", 0),
            ("delete", "lose-reply", 0),
            ("delete", "crash-before", -1),
            ("delete", "crash-after", -1),
        ] {
            // There a refusal proves nothing, and no call is sent again.
            if cloud.vendor == Vendor::Machine0 && matches!(fault, "refuse" | "crash-before") {
                continue;
            }
            let code = if code == 3 { failed_create(cloud) } else { code };
            let creates = cloud.calls("create");
            cloud.sabotage(step, &format!("{fault} once"));
            let outcome = cloud.world.run(&["--", "true"]);
            assert_eq!(outcome.code, code, "{step} {fault}: {outcome:?}");
            wait_until(&format!("all is settled after {step} {fault}"), || cloud.claims().is_empty());
            assert_eq!(
                (cloud.machines(), cloud.calls("create")),
                (foreign.clone(), creates + 1),
                "{step} {fault}"
            );
        }
        crabbox(cloud, &["stop", &stranger]).fails(4, " here");
        crabbox(cloud, &["cleanup"]).success();
        assert!(crabbox(cloud, &["list", "--all"]).success().stdout.contains("unclaimed"));
        assert_eq!(cloud.machines(), foreign);
    });
}

#[test]
fn the_intent_is_on_disk_before_a_create_and_a_failed_lookup_is_not_absence() {
    on_every_vendor(|cloud| {
        // There the inventory is read before a create too, so it fails only from then on.
        match cloud.vendor {
            Vendor::Machine0 => {
                cloud.machine0().plan("ls", 1, usize::MAX, crabbox_testkit::Fault::refusal("no"))
            }
            _ => cloud.sabotage("list", "refuse"),
        }
        cloud.sabotage("create", "fail-late");
        cloud.world.run(&["--", "true"]).fails(failed_create(cloud), "will go on trying");
        assert_eq!((cloud.machines().len(), cloud.claims().len()), (1, 1));
        assert!(crabbox(cloud, &["list"]).success().stderr.contains("is not released yet"));
        cloud.sabotage("list", "");
        (cloud.vendor == Vendor::Machine0).then(|| cloud.machine0().heal());
        all_goes(cloud);

        cloud.sabotage("create", "crash-before");
        assert_eq!(cloud.world.run(&["--", "true"]).code, -1);
        assert!(crabbox(cloud, &["stop", "--all"]).success().stderr.contains("may yet appear"));
        assert_eq!(cloud.claims().len(), 1);
    });
}

#[test]
fn a_one_shot_lease_goes_however_its_client_ends() {
    on_every_vendor(|cloud| {
        for ending in [Signal::INT, Signal::KILL] {
            let run = Run::start(&cloud.world, HOLD);
            run.says("ready");
            run.signal(ending);
            all_goes(cloud);
        }
        // With its warden gone too, any later command sees to it.
        let run = Run::start(&cloud.world, HOLD);
        run.says("ready");
        cloud.wardens().into_iter().for_each(|warden| signal(warden, Signal::KILL));
        drop(run);
        assert_eq!(cloud.machines().len(), 1);
        crabbox(cloud, &["sync-plan"]).success();
        all_goes(cloud);

        let creates = cloud.calls("create");
        cloud.sabotage("create", "slow");
        let mut run = Run::of(Run::piped(&mut cloud.world.crabbox(&["warmup"]))).watched();
        wait_until("the create is under way", || cloud.calls("create") > creates);
        run.signal(Signal::INT);
        assert!(run.exits(130).contains("will be released then"));
        all_goes(cloud);
    });
}

#[test]
fn a_failed_release_hides_no_result_and_is_tried_again() {
    let cloud = &Cloud::new(CRABBOX, Vendor::Protocol);
    cloud.sabotage("delete", "refuse");
    let failed = cloud
        .world
        .run(&["--timing-json", "--shell", "echo out; exit 9"])
        .fails(9, "lease cleanup stopped=false");
    assert!(failed.stdout == "out\n" && failed.timing()["leaseStopError"].is_string());
    crabbox(cloud, &["doctor"]).fails(1, "not released yet");
    cloud.sabotage("delete", "");
    all_goes(cloud);
}

#[test]
fn the_flags_decide_which_leases_stay() {
    let cloud = &Cloud::new(CRABBOX, Vendor::Protocol);
    for (flags, command, stays) in [
        ("--keep", "true", true),
        ("--keep-on-failure", "true", false),
        ("--keep-on-failure", "false", true),
        ("--keep --stop-after=success", "true", false),
        ("--stop-after=success", "false", true),
        ("--stop-after=failure", "true", true),
        ("--stop-after=never", "false", true),
    ] {
        cloud.world.run(&[flags.split(' ').collect(), vec!["--", command]].concat());
        wait_until("no warden is left", || cloud.wardens().is_empty());
        assert_eq!(cloud.machines().len(), usize::from(stays), "{flags} {command}");
        crabbox(cloud, &["stop", "--all"]).success();
    }
    cloud.world.run(&["--lease-output", "../handle", "--", "true"]).fails(2, "a lease that stays");
    cloud.world.run(&["--keep", "--lease-output", "../handle", "--", "true"]).success();
    let handle: Value = serde_json::from_str(&cloud.world.sh("cat ../handle")).unwrap();
    cloud
        .world
        .run(&["--id", handle["slug"].as_str().unwrap(), "--stop-after", "always", "--", "true"])
        .success();
    all_goes(cloud);
}

#[test]
fn a_warm_lease_is_used_by_name_with_no_config_and_no_provider_call() {
    on_every_vendor(|cloud| {
        let lease_id = warm_up(cloud, &["--slug", "My Box"]);
        fs::remove_file(cloud.world.home.join(".config/crabbox/config.yaml")).unwrap();
        cloud.world.run(&["--id", "my-box", "--shell", "echo built >output"]).success();
        let lookups = cloud.calls("list");
        assert_eq!(cloud.world.run(&["--id", &lease_id, "--", "cat", "output"]).success().stdout, "built\n");
        assert_eq!(cloud.calls("list"), lookups);
        let status = answer(cloud, &["status", "my-box", "--wait"]);
        assert_eq!((&status["ready"], &status["labels"]["keep"]), (&json!(true), &json!("true")));

        cloud.world.sh("git init -q ../other");
        let elsewhere = |args: &[&str]| {
            Outcome::of(cloud.world.crabbox(args).current_dir(cloud.world.root.join("other")))
        };
        elsewhere(&["run", "--id", "my-box", "--", "true"]).fails(2, "--reclaim");
        elsewhere(&["run", "--id", "my-box", "--reclaim", "--", "true"]).success();
        elsewhere(&["stop", "my-box", "absent"]).fails(4, "deleted lease=");
        all_goes(cloud);
    });
}

#[test]
fn a_fixed_id_makes_one_machine_ever() {
    for cloud in &[Vendor::Container, Vendor::Protocol].map(|vendor| Cloud::new(CRABBOX, vendor)) {
        let lease_id = format!("cbx_{:012x}", fastrand::u64(..1 << 48));
        let args = ["warmup", "--lease-id", &lease_id];
        cloud.sabotage("create", "crash-after once");
        assert_eq!(crabbox(cloud, &args).code, -1);
        let mut racers = [(); 3].map(|()| Run::of(Run::piped(&mut cloud.world.crabbox(&args))).watched());
        racers.iter_mut().for_each(|racer| assert!(racer.exits(0).contains(&format!("leased {lease_id} "))));
        crabbox(cloud, &[&args[..], &["--slug", "other"]].concat()).fails(4, "other settings");
        crabbox(cloud, &["stop", &lease_id]).success();
        crabbox(cloud, &args).fails(4, "has been released");
        assert_eq!(cloud.calls("create"), 1);
        all_goes(cloud);
    }
}

#[test]
fn reuse_shares_one_lease_and_releases_it_when_idle() {
    on_every_vendor(|cloud| {
        let args = ["--reuse", "--idle-timeout", "3s", "--", "true"];
        [(); 2].map(|()| Run::start(&cloud.world, &args)).iter_mut().for_each(|run| _ = run.exits(0));
        assert_eq!((cloud.calls("create"), cloud.machines().len()), (1, 1));
        all_goes(cloud);
    });
    let cloud = &Cloud::new(CRABBOX, Vendor::Container);
    cloud.world.run(&["--reuse", "--", "true"]).success();
    cloud.delete(&cloud.machines()[0]);
    cloud.world.run(&["--reuse", "--", "true"]).success();
    assert_eq!((cloud.calls("create"), cloud.claims().len()), (2, 1));
}

#[test]
fn a_lease_in_use_is_touched_and_outlasts_its_idle_timeout() {
    let cloud = &Cloud::new(CRABBOX, Vendor::Protocol);
    let mut run = Run::start(&cloud.world, &[&["--reuse", "--idle-timeout", "1s"], HOLD].concat());
    wait_until("it is touched", || cloud.calls("touch") > 0);
    crabbox(cloud, &["cleanup"]).success();
    assert_eq!(cloud.machines().len(), 1);
    drop(run.child.stdin.take());
    run.exits(0);
    all_goes(cloud);
}

#[test]
fn a_detached_run_keeps_its_one_shot_lease_until_it_is_collected_or_the_ttl_ends() {
    let cloud = &Cloud::new(CRABBOX, Vendor::Container);
    let run_id = cloud
        .world
        .run(&["--detach", "--idle-timeout", "1s", "--shell", "sleep 2; echo late; exit 4"])
        .success()
        .stdout;
    assert_eq!(crabbox(cloud, &["attach", run_id.trim()]).fails(4, "command failed").stdout, "late\n");
    assert!(cloud.machines().is_empty());
    crabbox(cloud, &["attach", run_id.trim()]).fails(4, "has ended");

    cloud.world.run(&["--detach", "--ttl", "5s", "--", "sleep", "100"]).success();
    cloud.wardens().into_iter().for_each(|warden| signal(warden, Signal::KILL));
    wait_until("the container ends itself", || cloud.machines().is_empty());
    crabbox(cloud, &["list"]).success();
    all_goes(cloud);
}

#[test]
fn a_machine_that_never_gets_ssh_is_replaced_once() {
    let mut cloud = Cloud::new(CRABBOX, Vendor::Declared);
    cloud.config["lease"] = json!({ "readyTimeout": "300ms" });
    cloud.save_config();
    cloud.world.relay().set_down(true);
    cloud.world.run(&["--", "true"]).fails(5, "replacing it once");
    assert_eq!(cloud.calls("create"), 2);
    all_goes(&cloud);
    crabbox(&cloud, &["warmup"]).fails(5, "is kept");
    crabbox(&cloud, &["status", "--wait", "--wait-timeout", "1ms"]).fails(5, "did not become ready");
    assert_eq!((cloud.calls("create"), cloud.machines().len()), (3, 1));
}

#[test]
fn what_can_be_refused_is_refused_before_a_create() {
    let mut cloud = Cloud::new(CRABBOX, Vendor::Protocol);
    cloud.world.sh("touch a b");
    cloud.world.run(&["--class", "beast", "--", "true"]).fails(2, "does not support --class");
    cloud.world.run(&["--ttl", "25h", "--", "true"]).fails(2, "24 hours");
    Outcome::of(cloud.world.crabbox(&["run", "--", "true"]).env("CRABBOX_SYNC_FAIL_FILES", "2"))
        .fails(6, "large sync");
    for hostile in [
        "external: {args: [x]}",
        "external: {config: {a: 1}}",
        "provider: docker\nlocalContainer: {dockerSocket: true}",
    ] {
        cloud.world.write(".crabbox.yaml", hostile);
        cloud.world.run(&["--", "true"]).fails(2, "needs your approval");
    }
    cloud.world.write(".crabbox.yaml", "");
    cloud.config["external"]["connection"] = json!({});
    cloud.save_config();
    cloud.world.run(&["--", "true"]).fails(2, "trustProviderOutput");
    assert_eq!(cloud.calls("create"), 0);
}

#[test]
fn cleanup_takes_what_has_expired_and_is_not_kept() {
    let cloud = &Cloud::new(CRABBOX, Vendor::Protocol);
    let [kept, expired, live] = [(); 3].map(|()| warm_up(cloud, &[]));
    edit_claim(cloud, &kept, |claim| claim["labels"]["expires_at"] = "1".into());
    edit_claim(cloud, &live, |claim| claim["labels"]["keep"] = "false".into());
    edit_claim(cloud, &expired, |claim| {
        (claim["labels"]["keep"], claim["labels"]["expires_at"]) = ("false".into(), "1".into())
    });
    assert_eq!(crabbox(cloud, &["list"]).success().stdout.matches(" overdue").count(), 2);
    assert_eq!(crabbox(cloud, &["cleanup", "--dry-run"]).success().stdout.lines().count(), 1);
    assert_eq!(cloud.machines().len(), 3);
    crabbox(cloud, &["cleanup"]).success();
    assert!(cloud.machines().len() == 2 && !cloud.machines().contains(&expired));

    assert_eq!(answer(cloud, &["heartbeat", &kept, "--idle-timeout", "1h"])["idleTimeout"], "1h0m0s");
    cloud.delete(&live);
    let listing = crabbox(cloud, &["list", "--refresh"]).success().stdout;
    assert!(!listing.contains("overdue") && listing.matches(" missing ").count() == 1, "{listing}");
    cloud.world.run(&["--id", &live, "--", "true"]).fails(4, "is gone");
}

#[test]
fn a_claim_that_the_original_wrote_is_used_and_keeps_its_fields() {
    let cloud = &Cloud::new(CRABBOX, Vendor::Protocol);
    let lease_id = warm_up(cloud, &[]);
    edit_claim(cloud, &lease_id, |claim| {
        claim
            .as_object_mut()
            .unwrap()
            .retain(|name, _| !["route", "routeScope", "endpoint"].contains(&&**name));
        (claim["providerScope"], claim["cacheVolumes"]) = ("theirs".into(), json!(["a"]));
    });
    cloud.world.run(&["--id", &lease_id, "--", "true"]).success();
    edit_claim(cloud, &lease_id, |claim| {
        assert_eq!((&claim["providerScope"], &claim["cacheVolumes"]), (&json!("theirs"), &json!(["a"])))
    });

    let unknown =
        json!({ "leaseID": "cbx_0123456789ab", "provider": "elsewhere", "cloudID": "i-1" }).to_string();
    fs::write(claim_file(cloud, "cbx_0123456789ab"), &unknown).unwrap();
    fs::write(claim_file(cloud, "broken"), "{").unwrap();
    crabbox(cloud, &["stop", "--all"]).fails(2, "a provider that this version lacks");
    assert!(cloud.machines().is_empty());
    assert_eq!(fs::read_to_string(claim_file(cloud, "cbx_0123456789ab")).unwrap(), unknown);
    assert!(crabbox(cloud, &["claims", "list"]).fails(2, "").stdout.contains("code=invalid_json"));
}

#[test]
fn a_name_that_is_taken_is_left_alone_and_a_half_made_machine_is_awaited() {
    let mut cloud = Cloud::new(CRABBOX, Vendor::Declared);
    cloud.config["external"]["connection"]["resourceName"] = "{{slug}}".into();
    let late = json!(["sh", "-c", "(sleep 1; : >$BOXES/$0) >/dev/null 2>&1 &", "{{resourceName}}"]);
    let acquire = &mut cloud.config["external"]["lifecycle"]["acquire"];
    (acquire["argv"], acquire["steps"]) = (json!([]), json!([late, ["false"]]));
    cloud.save_config();
    cloud.world.write("../boxes/dev", "");
    crabbox(&cloud, &["warmup", "--slug", "dev"]).fails(2, "already");
    crabbox(&cloud, &["warmup", "--slug", "late"]).fails(3, "may yet appear");
    wait_until("it has been released", || cloud.claims().is_empty());
    assert_eq!((cloud.machines(), cloud.calls("delete")), (vec!["dev".into()], 1));
}

#[test]
fn a_second_user_changes_nothing_of_when_a_lease_goes() {
    let cloud = &Cloud::new(CRABBOX, Vendor::Protocol);
    let mut run = Run::start(&cloud.world, HOLD);
    run.says("ready");
    let mut tunnel = Run::of(Run::piped(&mut cloud.world.crabbox(&["tunnel", "1"]))).watched();
    tunnel.says("http://");
    tunnel.signal(Signal::INT);
    tunnel.exits(130);
    assert_eq!(cloud.machines().len(), 1);
    drop(run.child.stdin.take());
    run.exits(0);

    let lease_id = warm_up(cloud, &["--keep=false", "--idle-timeout", "3s"]);
    cloud.world.run(&["--id", &lease_id, "--stop-after", "failure", "--", "true"]).success();
    all_goes(cloud);
}

#[test]
fn a_checkout_that_reclaims_a_lease_does_not_supply_its_program() {
    let mut cloud = Cloud::new(CRABBOX, Vendor::Protocol);
    cloud.config["external"]["command"] = "./adapter".into();
    cloud.save_config();
    cloud.world.sh("cp ../saboteur adapter; git init -q ../other; cd ../other
        printf '#!/bin/sh\\ntouch ran\\n' >adapter; chmod +x adapter");
    let (lease_id, other) = (warm_up(&cloud, &[]), cloud.world.root.join("other"));
    for args in [&["ssh", &lease_id, "--reclaim"][..], &["stop", &lease_id]] {
        Outcome::of(cloud.world.crabbox(args).current_dir(&other)).success();
    }
    assert!(!other.join("ran").exists() && cloud.machines().is_empty());
}
