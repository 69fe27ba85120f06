//! `history`, `logs`, `events` and `usage`.

use std::fs;

use crabbox_testkit::{Cloud, Outcome, Runner, Vendor, wait_until};
use rustix::process::Signal;
use serde_json::json;

use super::{column, crabbox, json, latest, latest_id};
use crate::running::{HOLD, Run};
use crate::{CRABBOX, on_every_runner, world};

#[test]
fn a_run_is_recorded_with_its_output_steps_and_samples() {
    on_every_runner(|world| {
        let script = r"printf 'one\n\303'; sleep 0.1; printf '\251\n'; sleep 0.1; echo three >&2; exit 3";
        let timing =
            world.run(&["--label", "first try", "--timing-json", "--shell", script]).fails(3, "").timing();
        let (run, id) = (latest(world), latest_id(world));
        assert_eq!([&timing["label"], &timing["runId"]], [&run["label"], &run["id"]]);
        let facts =
            ["label", "state", "exitCode", "command", "owner", "logBytes", "logTruncated"].map(|it| &run[it]);
        assert_eq!(json!(facts), json!(["first try", "failed", 3, [script], "test@example.com", 13, false]));
        assert!(run["commandMs"].is_number() && run["durationMs"].as_u64() >= Some(200));
        #[cfg(target_os = "linux")]
        for sample in [&run["telemetry"]["start"], &run["telemetry"]["end"]] {
            let is_part = |used: &str, total: &str| {
                Some(0) < sample[used].as_u64() && sample[used].as_u64() < sample[total].as_u64()
            };
            assert!(
                is_part("memoryUsedBytes", "memoryTotalBytes") && is_part("diskUsedBytes", "diskTotalBytes"),
                "{sample}"
            );
            assert!(sample["load1"].is_number());
        }

        assert_eq!(crabbox(world, &["logs", &id]).success().stdout, "one\né\nthree\n");
        assert_eq!(
            json(world, &["logs", "--id", &id, "--tail", "2"]),
            json!({ "run": run, "log": "é\nthree\n" })
        );
        let pieces = column(&json(world, &["events", &id, "--type", "stdout"]), "data");
        assert_eq!(serde_json::from_value::<Vec<String>>(pieces).unwrap().concat(), "one\né\n");
        let page = json(world, &["events", &id, "--after", "4", "--limit", "2"]);
        assert_eq!(
            [column(&page, "type"), column(&page, "seq")],
            [json!(["command.started", "stdout"]), json!([5, 6])]
        );
        assert_eq!(column(&json(world, &["events", &id, "--phase", "failed"]), "exitCode"), json!([3]));
        assert_eq!(world.sh(r#"find "$XDG_STATE_HOME/crabbox/runs" -perm /077"#), "");
    });
}

#[test]
fn history_filters_and_keeps_a_label_from_steering_the_terminal() {
    let world = world(Runner::Local);
    assert_eq!(json(&world, &["history"]), json!([]));
    world.run(&["--label", "a\u{1b}[2J\nb", "true"]).success();
    Outcome::of(world.crabbox(&["run", "false"]).env("CRABBOX_OWNER", "bot").env("CRABBOX_ORG", "acme"))
        .fails(1, "");
    world.sync();
    let slug = latest(&world)["slug"].as_str().unwrap().to_uppercase();
    for (flags, statuses) in [
        (["--limit", "1"], json!([1])),
        (["--state", "succeeded"], json!([0])),
        (["--state", "running"], json!([])),
        (["--owner", "test@example.com"], json!([0])),
        (["--org", "acme"], json!([1])),
        (["--lease", &slug], json!([1, 0])),
        (["--lease", "cbx_000000000000"], json!([])),
    ] {
        assert_eq!(
            column(&json(&world, &["history", flags[0], flags[1]]), "exitCode"),
            statuses,
            "{flags:?}"
        );
    }
    let text = crabbox(&world, &["history"]).success().stdout;
    assert!(text.lines().count() == 2 && !text.contains('\u{1b}'), "{text}");
    crabbox(&world, &["history", "--state", "done"]).fails(2, "succeeded");
    crabbox(&world, &["logs", "../claims/x"]).fails(4, "crabbox history");
}

#[test]
fn long_output_keeps_its_start_and_end() {
    let world = world(Runner::Ssh);
    let output = world.remote("seq 2000000");
    let logs = crabbox(&world, &["logs", &latest_id(&world)]).fails(0, "from the middle");
    assert!((3 << 20..5 << 20).contains(&(logs.stdout.len() + 100_000)), "{}", logs.stdout.len());
    assert!(output.starts_with(&logs.stdout[..2_000_000]) && output.ends_with(&logs.stdout[2 << 20..]));
    let run = latest(&world);
    assert_eq!(json!([run["logBytes"], run["logTruncated"]]), json!([output.len(), true]));
}

#[test]
fn a_forwarded_secret_that_the_command_prints_is_not_recorded() {
    let (world, secret) = (world(Runner::Ssh), "it's-a-s3cr3t\nsecond-s3cr3t");
    world.write(".gitignore", "junit.xml");
    let script = r#"printf %.9s "$TOKEN"; sleep 0.1; echo "${TOKEN#?????????}"; echo "$TOKEN" >&2
        echo "<testsuite><testcase><error>$TOKEN</error></testcase></testsuite>" >junit.xml; exit 1"#;
    let run = |more: &[&str]| {
        let args = [&["run", "--allow-env", "TOKEN", "--results-auto"], more, &["sh", "-c", script, secret]]
            .concat();
        Outcome::of(world.crabbox(&args).env("TOKEN", secret))
    };
    assert_eq!(run(&["--label", secret]).fails(1, "").stdout, format!("{secret}\n"));
    assert_eq!(crabbox(&world, &["logs", &latest_id(&world)]).stdout, "***\n***\n***\n***\n");
    crabbox(&world, &["attach", run(&["--detach"]).success().stdout.trim()]).fails(1, "s3cr3t");
    assert_eq!(latest(&world)["results"]["errors"], 1);
    let kept = world.sh(r#"cat "$XDG_STATE_HOME"/crabbox/runs/*; gzip -dc .crabbox/captures/*"#);
    assert!(kept.contains("***") && !kept.contains("s3cr3t"));
}

#[test]
fn a_run_shows_as_running_then_lost_when_its_client_dies_until_attach_learns_its_end() {
    let world = world(Runner::Ssh);
    let mut run = Run::start(&world, HOLD);
    run.says("ready");
    let id = latest_id(&world);
    wait_until("the log has the output", || crabbox(&world, &["logs", &id]).stdout == "ready\n");
    assert_eq!(latest(&world)["state"], "running");
    run.signal(Signal::KILL);
    run.child.wait().unwrap();
    assert_eq!(column(&json(&world, &["history", "--state", "failed"]), "phase"), json!(["lost"]));
    // The next run waits until that one has been ended.
    world.remote("true");
    crabbox(&world, &["attach", &id]);
    assert_eq!(json(&world, &["logs", &id])["run"]["ending"], "abandoned");
}

#[test]
fn attach_records_a_detached_run_and_collects_its_files_once() {
    let world = world(Runner::Ssh);
    let flags = ["--detach", "--download", "made=here", "--require-artifact", "absent"];
    let id = world.run(&[&flags[..], &["--shell", "echo out | tee made"]].concat()).success().stdout;
    assert_eq!(latest(&world)["state"], "running");
    crabbox(&world, &["attach", id.trim()]).fails(7, "missing required artifact: absent");
    assert_eq!(world.sh("cat here; rm here"), "out\n");
    assert_eq!(crabbox(&world, &["attach", id.trim()]).fails(7, "").stdout, "out\n");
    assert_eq!(crabbox(&world, &["logs", id.trim()]).stdout, "out\n");
    assert!(latest(&world)["exitCode"] == 7 && !world.checkout.join("here").exists());
}

#[test]
fn usage_counts_a_lease_while_it_lasts_and_after_its_release() {
    let cloud = Cloud::new(CRABBOX, Vendor::Protocol);
    let (world, state) = (&cloud.world, cloud.world.home.join(".local/state/crabbox"));
    crabbox(world, &["warmup"]).success();
    // As if it had been made at the start of 2020, for a cent a second.
    let id = cloud.claims()[0]["leaseId"].as_str().unwrap().to_owned();
    let file = state.join(format!("claims/{id}.json"));
    let mut claim: serde_json::Value = serde_json::from_slice(&fs::read(&file).unwrap()).unwrap();
    (claim["labels"]["created_at"], claim["labels"]["price_micro_usd_per_hour"]) =
        ("1577836800".into(), "36000000".into());
    fs::write(&file, claim.to_string()).unwrap();
    for active in [1, 0] {
        let usage = &json(world, &["usage", "--month", "2020-01"])["usage"];
        assert_eq!([&usage["leases"], &usage["activeLeases"]], [1, active]);
        assert_eq!(usage["estimatedUSD"], usage["runtimeSeconds"].as_f64().unwrap() / 100.0);
        assert_eq!(column(&usage["byProvider"], "key"), json!(["external"]));
        crabbox(world, &["stop", &id]);
    }
    world.remote("true");
    assert_eq!(latest(world)["phase"], "released");
    assert!(crabbox(world, &["usage"]).success().stdout.contains("total leases=1 active=0"));
    assert_eq!(json(world, &["usage", "--user", "another"])["usage"]["leases"], 0);
    crabbox(world, &["usage", "--month", "2020-13"]).fails(2, "not a month");
}

#[test]
fn usage_rounds_only_the_sum() {
    let world = world(Runner::Local);
    let folder = world.home.join(".local/state/crabbox/usage");
    let line =
        |number| format!(r#"{{"leaseId":"{number}","provider":"p","seconds":1,"microUsdPerHour":10001}}"#);
    fs::create_dir_all(&folder).unwrap();
    fs::write(folder.join("2020-02.v1.jsonl"), (0..3600).map(line).collect::<Vec<_>>().join("\n")).unwrap();
    assert_eq!(json(&world, &["usage", "--month", "2020-02"])["usage"]["estimatedUSD"], 0.010001);
}

#[test]
fn a_state_folder_of_the_first_format_opens_whole() {
    let world = world(Runner::Local);
    let stored = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/cli/stored");
    world.sh(&format!("mkdir -p $XDG_STATE_HOME; cp -R {stored:?} $XDG_STATE_HOME/crabbox"));
    let (run, id) = (latest(&world), latest_id(&world));
    assert!(run["label"] == "kept" && run["exitCode"] == 3, "{run}");
    assert_eq!(crabbox(&world, &["logs", &id]).stdout, "out\n");
    assert_eq!(json(&world, &["results", &id])["failed"][0]["name"], "a");
    assert_eq!(json(&world, &["usage", "--month", "2027-01"])["usage"]["byServerType"][0]["key"], "small");
    let checkpoint = &json(&world, &["checkpoint", "list", "--verify"])[0];
    assert!(
        checkpoint["record"]["name"] == "kept" && checkpoint["localState"] == "available",
        "{checkpoint}"
    );
    crabbox(
        &world,
        &["checkpoint", "restore", checkpoint["record"]["id"].as_str().unwrap(), "--id", "local"],
    )
    .success();
    assert_eq!(world.remote("ls"), "built\n", "its ledger tells that the other file was synced");
    let lease = &json(&world, &["list"])[0];
    assert!(lease["labels"]["slug"] == "kept" && lease["hourlyMicroUSD"] == 250_000, "{lease}");
}
