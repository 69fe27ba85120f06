//! Choosing a machine, and getting in to it.

use std::net::TcpListener;

use crabbox_testkit::{Cloud, Outcome, Runner, Vendor};
use serde_json::json;

use crate::leases::{answer, crabbox, warm_up};
use crate::{CRABBOX, world};

/// Each form, with a create that first runs `script`, which has the type in `$type` and the key in `$key`.
fn clouds_that_first(script: &str) -> [Cloud; 2] {
    [Vendor::Protocol, Vendor::Declared].map(|vendor| {
        let mut cloud = Cloud::new(CRABBOX, vendor);
        let (external, root) = (&mut cloud.config["external"], cloud.world.root.display());
        let script = format!("cd {root}; {script}");
        if vendor == Vendor::Protocol {
            let wrapper = format!(
                r#"request=$(cat); field() {{ echo "$request" | jq -r ".$1"; }}; type=$(field serverType) key=$(field sshPublicKey)
                [ "$(field operation)" != acquire ] || {{ {script}; }}; echo "$request" | "$@""#
            );
            let [program, arguments] = ["command", "args"].map(|key| external[key].take());
            external["command"] = "sh".into();
            external["args"] = json!(["-c", wrapper, "sh", program, arguments[0], arguments[1]]);
        } else {
            let acquire = &mut external["lifecycle"]["acquire"];
            let wrapper = ["sh", "-c", &format!("{script}; exec \"$@\""), "sh"].map(Into::into);
            acquire["argv"].as_array_mut().unwrap().splice(..0, wrapper);
            (acquire["env"]["type"], acquire["env"]["key"]) = ("{{serverType}}".into(), "{{sshPublicKey}}".into());
        }
        cloud
    })
}

#[test]
fn a_class_falls_back_for_lack_of_capacity_alone_and_a_type_never_does() {
    for mut cloud in
        clouds_that_first("echo $type >>tried; case $type in rare) exit 75 ;; broken) exit 1 ;; esac")
    {
        cloud.config["class"] = "standard".into();
        cloud.config["external"]["classes"] =
            json!({ "standard": ["rare", "common"], "beast": ["broken", "common"] });
        cloud.config["external"]["prices"] = json!({ "rare": 0.5, "common": "0.0982" });
        cloud.save_config();
        crabbox(&cloud, &["warmup", "--type", "rare"]).fails(3, "no capacity");
        crabbox(&cloud, &["warmup", "--class", "beast"]).fails(3, "failed");
        crabbox(&cloud, &["warmup", "--class", "tiny"]).fails(2, "one of beast, standard");
        crabbox(&cloud, &["warmup", "--type", "-rf"]).fails(2, "no machine type");
        assert!(cloud.claims().is_empty());

        let told = crabbox(&cloud, &["warmup"]).success().stderr;
        assert!(
            told.contains("rare from external at $0.50 an hour")
                && told.contains("common from external at $0.0982")
        );
        assert_eq!(cloud.world.sh("cat ../tried"), "rare\nbroken\nrare\ncommon\n");
        let listed = &answer(&cloud, &["list"])[0];
        assert_eq!(
            (&listed["server_type"]["name"], &listed["hourlyMicroUSD"]),
            (&"common".into(), &98_200.into())
        );
        assert!(crabbox(&cloud, &["list"]).stdout.contains(" price=$0.0982/h"));
        assert_eq!(cloud.machines().len(), 1);

        cloud
            .world
            .write(".crabbox.yaml", "serverType: common\njobs: {big: {class: beast, command: 'true'}}");
        crabbox(&cloud, &["job", "run", "big"]).fails(3, "leasing broken");
    }
}

#[test]
fn each_lease_has_a_key_of_its_own_that_goes_with_it() {
    for mut cloud in clouds_that_first(r#"echo "$key" | tee -a keys >runner/authorized_keys"#) {
        cloud.config["external"]["capabilities"]["leaseKey"] = true.into();
        cloud.save_config();
        cloud.world.run(&["--", "true"]).success();
        let lease_id = warm_up(&cloud, &[]);
        cloud.world.run(&["--id", &lease_id, "--", "true"]).success();
        assert_eq!(cloud.world.sh("cut -d' ' -f2 ../keys | sort -u | wc -l").trim(), "2");
        let key = answer(&cloud, &["inspect", &lease_id])["sshKey"].as_str().unwrap().to_owned();
        assert!(cloud.world.sh(&format!("ls -l {key}")).starts_with("-rw-------"));
        crabbox(&cloud, &["stop", &lease_id]).success();
        assert_eq!(cloud.world.sh("ls $XDG_STATE_HOME/crabbox/testboxes"), "");
    }
}

#[test]
fn a_port_that_does_not_answer_gives_way_to_the_next() {
    let closed = || TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port().to_string();
    let world = world(Runner::Ssh);
    let (first, ports) = (closed(), format!("{},{}", closed(), world.relay().port()));
    let run = |ports: &str| {
        let mut run = world.crabbox(&["run", "--static-port", &first, "--", "true"]);
        Outcome::of(run.env("CRABBOX_SSH_FALLBACK_PORTS", ports))
    };
    run(&closed()).fails(5, &first);
    run(&ports).success();
    let links = world.links();
    run(&ports).success();
    assert!(world.links().iter().all(|link| links.contains(link)));

    let mut cloud = Cloud::new(CRABBOX, Vendor::Protocol);
    let login = &mut cloud.config["external"]["config"]["ssh"];
    (login["fallbackPorts"], login["port"]) = (json!([login["port"].to_string()]), closed().into());
    cloud.save_config();
    cloud.world.run(&["--id", &warm_up(&cloud, &[]), "--", "true"]).success();
}

#[test]
fn a_machine_that_the_provider_cannot_give_is_refused() {
    let mut cloud = Cloud::new(CRABBOX, Vendor::Container);
    cloud.config["profiles"]["prod"]["envAllow"] = json!(["TOKEN"]);
    cloud.save_config();
    for (flag, value) in [("--target", "windows"), ("--network", "tailscale"), ("--type", "big")] {
        cloud.world.run(&[flag, value, "--", "true"]).fails(2, "does not support");
    }
    cloud.world.write(".crabbox.yaml", "targetOS: windows");
    cloud.world.run(&["--", "true"]).fails(2, ".crabbox.yaml");
    for allow in ["env: {allow: [CI, AWS_*]}", "profiles: {default: {envAllow: [AWS_*]}}", "profile: prod"] {
        cloud.world.write(".crabbox.yaml", format!("localContainer: {{image: localhost/theirs}}\n{allow}"));
        cloud.world.run(&["--", "true"]).fails(2, "chooses the image too");
    }
    assert_eq!(cloud.calls("create"), 0);

    // A file's wishes may be meant for another provider.
    cloud.world.write(".crabbox.yaml", "serverType: ccx63\nos: ubuntu:24.04");
    let arch = std::env::consts::ARCH;
    let run =
        cloud.world.run(&["--target", "linux", "--network", "public", "--arch", arch, "--", "uname", "-m"]);
    assert_eq!(run.success().stdout.trim(), arch);
}

#[test]
fn flags_count_on_a_live_lease_and_a_broken_config_does_not_keep_it_alive() {
    let cloud = Cloud::new(CRABBOX, Vendor::Protocol);
    let leases = [(); 2].map(|()| warm_up(&cloud, &["--keep=false"]));
    assert_eq!(cloud.machines().len(), 2);
    let run = |flags: &[&str]| cloud.world.run(&[&["--id", &leases[0]], flags, &["--", "true"]].concat());
    run(&["--idle-timeout", "1h", "--target", "linux"]).success();
    assert_eq!(answer(&cloud, &["status", &leases[0]])["idleTimeout"], "1h0m0s");
    run(&["--class", "beast"]).fails(2, "--class asks for beast");
    run(&["--arch", "arm64"]).fails(2, "does not support --arch");
    cloud.world.run(&["--keep", "--lease-output", "/dev/null/x", "--", "true"]).fails(2, "--lease-output");
    assert_eq!(answer(&cloud, &["cleanup", "--dry-run"]), json!([]));
    assert_eq!(answer(&cloud, &["ssh", &leases[0]])[0], "ssh");

    cloud.world.write(".crabbox.yaml", "ssh:\n  port: abc");
    run(&[]).fails(2, "line 2");
    crabbox(&cloud, &["stop", "--all"]).fails(0, "is not a port");
    assert!(cloud.machines().is_empty());
}

#[test]
fn a_repository_cannot_aim_the_sync_at_a_folder_of_its_choice() {
    let world = world(Runner::Ssh);
    world.write(".crabbox.yaml", "static: {workRoot: ., id: projects}");
    world.run(&["--sync-only"]).fails(2, "static.id");
}
