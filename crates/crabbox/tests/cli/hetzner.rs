//! What is Hetzner's own. It also takes part in the behaviour tests of every provider.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};

use crabbox_testkit::HetznerFault::{Answer, FailLate, LoseReply, Refuse};
use crabbox_testkit::{Cloud, Hetzner, Outcome, Vendor, installed, signal};
use rustix::process::Signal;
use serde_json::{Value, json};

use crate::CRABBOX;
use crate::leases::{all_goes, answer, claim_file, crabbox, edit_claim, warm_up};

fn cloud() -> Cloud {
    Cloud::new(CRABBOX, Vendor::Hetzner)
}

fn with(cloud: &Cloud, variables: &[(&str, &str)], args: &[&str]) -> Outcome {
    Outcome::of(cloud.world.crabbox(args).envs(variables.iter().copied()))
}

fn newest(cloud: &Cloud) -> Value {
    cloud.hetzner().servers().pop().expect("a server")
}

fn placement(cloud: &Cloud) -> String {
    let server = newest(cloud);
    [&server["server_type"], &server["location"]].map(|it| it["name"].as_str().unwrap()).join(" ")
}

fn user_data(cloud: &Cloud) -> String {
    cloud.hetzner().order(&newest(cloud))["user_data"].as_str().unwrap().into()
}

fn cloud_config(cloud: &Cloud) -> Value {
    serde_json::from_str(user_data(cloud).strip_prefix("#cloud-config\n").unwrap()).unwrap()
}

#[track_caller]
fn nothing_is_left(cloud: &Cloud) {
    all_goes(cloud);
    assert_eq!(cloud.hetzner().keys(), [] as [Value; 0]);
}

#[test]
fn a_lease_is_a_labelled_server_with_a_key_of_its_own_and_a_live_price() {
    let cloud = &cloud();
    let hetzner = cloud.hetzner();
    hetzner.set_hourly_eur("0.0915000000000000");
    let said = crabbox(cloud, &["warmup", "--slug", "box"]).success().stderr;
    assert!(said.contains("leasing ccx33 from hetzner at $0.09882 an hour"), "{said}");
    assert_eq!(hetzner.calls(""), 4);

    let (order, lease) = (hetzner.order(&newest(cloud)), answer(cloud, &["inspect", "box"]));
    let key_name = format!("crabbox-cbx-{}", &lease["id"].as_str().unwrap()[4..]);
    assert_eq!([&order["image"], &order["location"]], ["ubuntu-26.04", "fsn1"]);
    assert_eq!([&order["ssh_keys"][0], &hetzner.keys()[0]["name"]], [&key_name; 2]);
    assert!(order["labels"]["lease"] == lease["id"] && order["labels"].get("ssh_host_key").is_none());
    assert_eq!((&lease["sshPort"], &lease["sshFallbackPorts"]), (&json!("2222"), &json!(["22"])));
    assert!(crabbox(cloud, &["doctor"]).success().stdout.contains("1 server of ours"));

    let flags = ["warmup", "--os", "ubuntu:24.04", "--arch", "arm64", "--type", "cax31"];
    let said = with(cloud, &[("CRABBOX_EUR_TO_USD", "2")], &flags).success().stderr;
    assert!(said.contains("leasing cax31 from hetzner at $0.183 an hour"), "{said}");
    assert_eq!(hetzner.order(&newest(cloud))["image"], "ubuntu-24.04");
    crabbox(cloud, &["stop", "--all"]).success();
    nothing_is_left(cloud);
}

#[test]
fn a_sold_out_type_is_sought_elsewhere_but_a_given_location_keeps_its_country() {
    let cloud = &cloud();
    let hetzner = cloud.hetzner();
    let at = |location, flags: &[&str]| {
        with(cloud, &[("CRABBOX_HETZNER_LOCATION", location)], &[&["warmup"], flags].concat())
    };
    hetzner.sell_out("ccx33", &["fsn1", "nbg1", "ash"]);
    hetzner.sell_out("cpx62", &["fsn1", "ash"]);
    assert!(at("", &[]).success().stderr.contains("fsn1 has no ccx33, so it is in hel1"));
    assert_eq!(placement(cloud), "ccx33 hel1");
    at("fsn1", &[]).success();
    assert_eq!(placement(cloud), "cpx62 nbg1");
    at("fsn1", &["--type", "ccx33"]).fails(3, "has no capacity");
    at("ash", &[]).fails(3, "cx53 in ash: Hetzner says: unsupported location");

    let creates = hetzner.calls("POST /servers");
    hetzner.plan("POST /servers", 1, Refuse(403, "resource_limit_exceeded"));
    at("", &["--class", "tiny"]).success();
    assert_eq!((&*placement(cloud), hetzner.calls("POST /servers")), ("cpx22 fsn1", creates + 2));
    assert_eq!((hetzner.servers().len(), hetzner.keys().len(), cloud.claims().len()), (3, 3, 3));
}

#[test]
fn what_hetzner_cannot_make_is_refused_with_nothing_left() {
    let cloud = &cloud();
    for (name, value, code, words) in [
        ("HCLOUD_TOKEN", "", 3, "set HCLOUD_TOKEN or HETZNER_TOKEN"),
        ("HCLOUD_TOKEN", "wrong", 3, "(unauthorized)"),
        ("CRABBOX_OS", "debian:13", 2, "set hetzner.image"),
        ("CRABBOX_ARCH", "arm64", 2, "cax31"),
        ("CRABBOX_DEFAULT_CLASS", "huge", 2, "beast"),
        ("CRABBOX_EUR_TO_USD", "1,08", 2, "such as 1.08"),
        ("CRABBOX_SSH_USER", "a b", 2, "cannot name a Linux login"),
        ("CRABBOX_SSH_FALLBACK_PORTS", "22,x", 2, "not a port"),
        ("CRABBOX_WORK_ROOT", "/work/..", 2, "cannot be made"),
        ("CRABBOX_WORK_ROOT", "a\nb", 2, "cannot be made"),
    ] {
        with(cloud, &[(name, value)], &["warmup"]).fails(code, words);
        assert_eq!((cloud.hetzner().calls("POST"), cloud.claims().len()), (0, 0), "{name}={value}");
    }
    with(cloud, &[("CRABBOX_HETZNER_IMAGE", "absent")], &["warmup"]).fails(3, "field 'image'");
    assert_eq!(cloud.calls("create"), 1);
    nothing_is_left(cloud);
}

#[test]
fn a_listing_reads_every_page_and_an_odd_answer_is_not_absence() {
    let cloud = &cloud();
    let hetzner = cloud.hetzner();
    hetzner.add_server("not-ours", json!({}));
    (0..120).for_each(|index| _ = hetzner.add_server(&format!("old-{index}"), json!({ "crabbox": "true" })));
    assert_eq!(crabbox(cloud, &["list", "--all"]).success().stdout.matches("unclaimed").count(), 120);
    assert_eq!(hetzner.calls("GET /servers?"), 3);

    let lease_id = warm_up(cloud, &[]);
    for odd in [Answer(404, json!("no route")), Answer(200, json!({})), Answer(302, Value::Null)] {
        hetzner.plan("GET /servers", 1, odd);
        crabbox(cloud, &["status", &lease_id]).fails(3, "Hetzner");
    }
    hetzner.plan("GET /servers", 2, Refuse(502, "bad_gateway"));
    assert_eq!(answer(cloud, &["status", &lease_id])["ready"], true);
}

#[test]
fn a_rate_limit_is_waited_out_until_the_commands_deadline() {
    let cloud = &cloud();
    let (hetzner, start) = (cloud.hetzner(), Instant::now());
    hetzner.plan("POST /servers", 1, Refuse(429, "rate_limit_exceeded"));
    let lease_id = warm_up(cloud, &[]);
    assert!(start.elapsed() > Duration::from_secs(1) && hetzner.servers().len() == 1);

    hetzner.plan("GET", usize::MAX, Refuse(429, "rate_limit_exceeded"));
    let reads = hetzner.calls("GET");
    crabbox(cloud, &["status", &lease_id, "--wait", "--wait-timeout", "2500ms"]).fails(3, "hourly quota");
    assert_eq!(hetzner.calls("GET"), reads + 2);
}

#[test]
fn a_create_with_no_clear_answer_is_looked_up_and_never_sent_again() {
    let cloud = &cloud();
    let hetzner = cloud.hetzner();
    hetzner.plan("POST /ssh_keys", 1, LoseReply);
    for (round, fault) in
        [LoseReply, FailLate(504, "timeout"), FailLate(422, "service_error")].into_iter().enumerate()
    {
        hetzner.plan("POST /servers", 1, fault);
        cloud.world.run(&["--", "true"]).success();
        assert_eq!(cloud.calls("create"), round + 1);
    }
    nothing_is_left(cloud);

    hetzner.plan("POST /servers", 1, Refuse(500, "server_error"));
    cloud.world.run(&["--", "true"]).fails(3, "may yet appear");
    assert_eq!((cloud.calls("create"), hetzner.keys().len()), (4, 1));
    let lease_id = cloud.claims()[0]["leaseId"].as_str().unwrap().to_owned();
    cloud.wardens().into_iter().for_each(|warden| signal(warden, Signal::KILL));
    edit_claim(cloud, &lease_id, |claim| claim["settledBy"] = 1.into());
    crabbox(cloud, &["stop", "--all"]).success();
    nothing_is_left(cloud);
}

#[test]
fn the_server_and_its_key_go_though_one_is_locked_gone_or_refused_at_first() {
    let cloud = &cloud();
    let hetzner = cloud.hetzner();
    hetzner.plan("DELETE /servers", 2, Refuse(423, "locked"));
    hetzner.plan("DELETE /ssh_keys", 1, Refuse(500, "server_error"));
    cloud.world.run(&["--", "true"]).success();
    assert_eq!((cloud.calls("delete"), hetzner.servers().len(), hetzner.keys().len()), (3, 0, 0));

    let lease_id = warm_up(cloud, &[]);
    let gone = newest(cloud);
    cloud.delete(&gone["id"].to_string());
    let namesake = hetzner.add_server(gone["name"].as_str().unwrap(), gone["labels"].clone());
    crabbox(cloud, &["stop", &lease_id]).success();
    assert_eq!((cloud.machines(), hetzner.keys().len()), (vec![namesake.to_string()], 0));
}

#[test]
fn a_key_that_the_project_has_already_is_used_and_stays() {
    let cloud = &cloud();
    let (hetzner, world) = (cloud.hetzner(), &cloud.world);
    // As for a client that brings the same key to every lease.
    world.sh(
        r#"printf '#!/bin/sh\nfor last; do :; done; cp ~/.ssh/id_ed25519* "${last%%/*}"\n' >../bin/ssh-keygen
        chmod +x ../bin/ssh-keygen"#,
    );
    (0..60).for_each(|index| hetzner.add_key(&format!("other-{index}"), &format!("ssh-ed25519 AAAA{index}")));
    hetzner.add_key("laptop", world.sh("cat ~/.ssh/id_ed25519.pub").trim());
    warm_up(cloud, &[]);
    assert_eq!(hetzner.order(&newest(cloud))["ssh_keys"], json!(["laptop"]));

    with(cloud, &[("CRABBOX_HETZNER_SSH_KEY", "other-1")], &["warmup"]).success();
    assert_eq!(hetzner.order(&newest(cloud))["ssh_keys"], json!(["other-1"]));
    crabbox(cloud, &["stop", "--all"]).success();
    assert_eq!((hetzner.calls("POST /ssh_keys"), hetzner.keys().len()), (1, 61));
    with(cloud, &[("CRABBOX_HETZNER_SSH_KEY", "absent")], &["doctor"]).fails(1, "");
}

#[test]
fn another_projects_token_cannot_make_a_server_look_gone_and_a_new_token_works() {
    let cloud = &cloud();
    let [live, gone] = [(); 2].map(|()| warm_up(cloud, &[]));
    cloud.delete(&cloud.machines()[1]);
    let [foreign, second] = [Hetzner::FOREIGN_TOKEN, Hetzner::SECOND_TOKEN].map(|it| [("HCLOUD_TOKEN", it)]);
    with(cloud, &foreign, &["run", "--id", &live, "--", "true"]).fails(2, "another account");
    with(cloud, &foreign, &["stop", &live]).fails(7, "another account");
    assert_eq!((cloud.machines().len(), cloud.claims().len()), (1, 2));
    with(cloud, &second, &["stop", &live, &gone]).success();
    nothing_is_left(cloud);
}

#[test]
fn only_the_pinned_host_key_is_accepted_even_with_no_memory_of_it() {
    let cloud = &cloud();
    let lease_id = warm_up(cloud, &[]);
    cloud.hetzner().replace_host_key(&newest(cloud));
    cloud.world.sh(&format!("rm ~/.local/state/crabbox/testboxes/{lease_id}/known_hosts"));
    let refused = cloud.world.run(&["--id", &lease_id, "--", "echo", "ran"]).fails(5, "verification failed");
    assert_eq!(refused.stdout, "");
}

#[test]
fn a_server_is_not_used_before_its_set_up_has_ended() {
    let cloud = &cloud();
    cloud.hetzner().stall_boots();
    with(cloud, &[("CRABBOX_READY_TIMEOUT", "300ms")], &["run", "--", "true"])
        .fails(5, "ready check exits with 1");
    nothing_is_left(cloud);
}

#[test]
fn the_token_and_the_private_host_key_are_never_shown_or_stored() {
    let cloud = &cloud();
    let variables = [("HCLOUD_TOKEN", ""), ("HETZNER_TOKEN", Hetzner::TOKEN)];
    let mut shown = format!("{:?}", with(cloud, &variables, &["warmup"]).success());
    let host_key = cloud_config(cloud)["ssh_keys"]["ed25519_private"].as_str().unwrap().to_owned();
    let lease_id = newest(cloud)["labels"]["lease"].as_str().unwrap().to_owned();
    cloud.sabotage("delete", "refuse");
    shown += &crabbox(cloud, &["stop", &lease_id]).fails(7, "refused for ***").stderr;
    shown +=
        &with(cloud, &[("HCLOUD_TOKEN", &format!("{}\n2", Hetzner::TOKEN))], &["warmup"]).fails(2, "").stderr;
    for args in [&["doctor"][..], &["config", "show", "--json"], &["list", "--all", "--json"]] {
        shown += &format!("{:?}", crabbox(cloud, args));
    }
    shown += &fs::read_to_string(claim_file(cloud, &lease_id)).unwrap();
    for secret in [Hetzner::TOKEN, host_key.lines().nth(4).unwrap()] {
        assert!(!shown.contains(secret), "{shown}");
        assert_eq!(cloud.world.sh(&format!("grep -rlsF -e '{secret}' ~ || true")), "");
    }
}

#[test]
fn a_snapshot_is_flushed_first_made_once_forked_and_deleted() {
    let cloud = &cloud();
    let (hetzner, world) = (cloud.hetzner(), &cloud.world);
    let source = warm_up(cloud, &["--type", "cax31"]);
    let prepare = r#"echo built >output; bin=$(dirname "$(command -v crabbox-ready)"); echo "$bin""#;
    let bin = world.run(&["--id", &source, "--shell", prepare]).success().stdout;
    world.sh(&format!("cd {}; echo 'echo flushed >~/note' >sync; chmod +x sync", bin.trim()));
    hetzner.plan("POST /servers/", 1, LoseReply);
    hetzner.slow_snapshots(1);
    let record = answer(cloud, &["checkpoint", "create", &source, "--mode", "native"]);
    let (id, native) = (record["id"].as_str().unwrap(), &record["native"]);
    assert_eq!(
        [&record["kind"], &native["state"], &native["region"]],
        ["hetzner-snapshot", "available", "fsn1"]
    );
    assert_eq!((hetzner.snapshots().len(), hetzner.calls("GET /images")), (1, 2));
    crabbox(cloud, &["stop", &source]).success();

    crabbox(cloud, &["checkpoint", "fork", id, "--slug", "copy"]).success();
    assert_eq!(hetzner.order(&newest(cloud))["image"], native["imageId"]);
    assert_eq!(newest(cloud)["server_type"]["name"], "cax31");
    assert_eq!(
        world.run(&["--id", "copy", "--shell", "cat output ~/note"]).success().stdout,
        "built\nflushed\n"
    );
    with(cloud, &[("HCLOUD_TOKEN", Hetzner::FOREIGN_TOKEN)], &["checkpoint", "delete", id])
        .fails(4, "--local-only");
    crabbox(cloud, &["checkpoint", "delete", id]).success();
    assert!(hetzner.snapshots().is_empty());

    let retire = ["--mode", "native", "--retire-source", "--checkpoint-id", "chk_last"];
    crabbox(cloud, &[&["checkpoint", "create", "copy"], &retire[..]].concat()).success();
    nothing_is_left(cloud);
    with(cloud, &[("HCLOUD_TOKEN", Hetzner::SECOND_TOKEN)], &["checkpoint", "delete", "chk_last"]).success();
    assert!(hetzner.snapshots().is_empty());
}

const ODD_ROOT: &str = "it's \"$(touch odd)\": #\\ [é]";

/// `scripts/test` unpacks it, since installing it would set the machine up anew.
fn cloud_init() -> Command {
    let unpacked = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../target/cloud-init/usr");
    if !unpacked.exists() {
        return Command::new(installed("cloud-init"));
    }
    let mut command = Command::new(unpacked.join("bin/cloud-init"));
    command.env("PYTHONPATH", unpacked.join("lib/python3/dist-packages"));
    command
}

#[test]
fn the_real_cloud_init_accepts_the_user_data() {
    let cloud = &cloud();
    let variables = [
        ("CRABBOX_WORK_ROOT", ODD_ROOT),
        ("CRABBOX_SSH_PORT", "2200"),
        ("CRABBOX_SSH_FALLBACK_PORTS", "none"),
    ];
    with(cloud, &variables, &["warmup"]).success();
    let sshd = cloud_config(cloud)["write_files"][0]["content"].as_str().unwrap().to_owned();
    assert!(sshd.starts_with("Port 2200\nHostKey "), "{sshd}");
    let judge = |text: String| {
        let file = cloud.world.root.join("user-data");
        fs::write(&file, text).unwrap();
        Outcome::of(cloud_init().args(["schema", "--config-file"]).arg(file))
    };
    judge(user_data(cloud)).success();
    judge(user_data(cloud).replace("ed25519_public", "ed25519_open")).fails(1, "ed25519_open");
}

#[test]
fn the_set_up_script_installs_only_what_is_lacking_and_marks_its_end() {
    let cloud = &cloud();
    with(cloud, &[("CRABBOX_WORK_ROOT", ODD_ROOT)], &["warmup"]).success();
    let (config, machine) = (cloud_config(cloud), cloud.world.root.join("machine"));
    cloud.world.sh(r#"mkdir -p ../machine/bin ../machine/.ssh; cd ../machine; echo old >.ssh/authorized_keys
        stub() { printf '#!/bin/sh\n%s\n' "$2" >"bin/$1"; chmod +x "bin/$1"; }
        stub getent 'echo "$2:x:1:1::$HOME:/bin/sh"'; stub runuser 'shift 3; exec "$@"'; stub tar :; stub git :
        stub systemctl 'echo "$*" >>~/log; [ "$1" != is-active ] || [ -e ~/socket ]'; stub apt-get 'echo "$*" >>~/log'
        for name in sh cut date mkdir; do ln -s "$(command -v $name)" bin; done"#);
    let rebased =
        |word: &Value| word.as_str().unwrap().replace("/var/lib/crabbox", machine.to_str().unwrap());
    let words = Vec::from_iter(config["runcmd"][0].as_array().unwrap().iter().map(rebased));
    let boot = || {
        let environment: [(&str, PathBuf); 2] = [("PATH", machine.join("bin")), ("HOME", machine.clone())];
        Outcome::of(cloud.world.command(&words[0]).args(&words[1..]).envs(environment)).success();
        cloud.world.sh("cd ../machine; cat log; test -s bootstrapped; rm log bootstrapped")
    };
    let log = boot();
    assert!(log.contains("\nrestart ssh.service\n") && log.ends_with(" ca-certificates rsync\n"), "{log}");
    assert!(machine.join(ODD_ROOT).is_dir() && !machine.join("odd").exists());
    assert_eq!(
        cloud.world.sh("cat ../machine/.ssh/authorized_keys").trim(),
        config["users"][0]["ssh_authorized_keys"][0]
    );

    cloud.world.sh("cd ../machine; touch socket; cp bin/git bin/rsync");
    assert!(boot().ends_with("\nstop ssh.socket ssh.service\nstart ssh.socket\n"));
}
