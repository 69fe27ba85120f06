//! Using a lease by hand, and the commands that describe things.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};

use crabbox_testkit::{Cloud, Outcome, Runner, Vendor, noise, snapshot, wait_until};

use crate::leases::{crabbox, warm_up};
use crate::running::Run;
use crate::{CRABBOX, world};

fn clouds() -> [Cloud; 2] {
    [Vendor::Container, Vendor::Protocol].map(|vendor| Cloud::new(CRABBOX, vendor))
}

#[test]
fn files_and_folders_are_copied_both_ways() {
    for cloud in &clouds() {
        let (world, lease_id) = (&cloud.world, warm_up(cloud, &[]));
        world.write("../sent/deep/it's big", noise(300_000));
        world.sh("cd ../sent; echo '#!/bin/sh' >tool; chmod +x tool; ln -s tool link; mkdir ../back");
        let copy = |from: &str, to: &str| crabbox(cloud, &["cp", "--id", &lease_id, from, to]);
        for (from, to) in [
            ("../sent", "SANDBOX:."),
            ("SANDBOX:sent", "../back"),
            ("../sent/tool", "SANDBOX:-t"),
            ("SANDBOX:-t", "../tool"),
        ] {
            copy(from, to).success();
        }
        assert_eq!(snapshot(&world.root.join("back/sent")), snapshot(&world.root.join("sent")));
        assert_eq!(world.sh("../tool; cat ../tool"), "#!/bin/sh\n");
        copy("SANDBOX:absent", "../tool").fails(7, "absent");
        copy("../tool", "SANDBOX:/no/such/folder").fails(7, "/no/such");
        copy("/dev/stdin", "SANDBOX:-t").fails(2, "no file or folder");
        world.sh("echo secret >../private; chmod 600 ../private");
        copy("../private", "SANDBOX:private").success();
        copy("SANDBOX:private", "../back").success();
        assert!(world.sh("ls -l ../back/private").starts_with("-rw-------"));
        copy("a", "b").fails(2, "SANDBOX:");
        assert_eq!(world.sh("cat ../tool"), "#!/bin/sh\n");
    }
}

#[test]
fn a_shell_opens_in_the_workspace_and_the_printed_command_logs_in() {
    for cloud in &clouds() {
        cloud.world.write("file", "content\n");
        cloud.world.run(&["--keep", "--sync-only"]).success();
        let mut shell = Run::of(Run::piped(&mut cloud.world.crabbox(&["connect"]))).watched();
        shell.child.stdin.take().unwrap().write_all(b"cat file; exit 4\n").unwrap();
        assert!(shell.exits(4).contains("content\n"));
        let login = crabbox(cloud, &["ssh"]).success().stdout.replace("'-it'", "'-i'");
        assert!(cloud.world.sh(&format!("echo 'echo $((6 * 7))' | {login}")).contains("42\n"));
    }
}

#[test]
fn a_tunnel_carries_each_connection_both_ways() {
    for world in [Runner::Local, Runner::Ssh].map(world) {
        let server = TcpListener::bind("127.0.0.1:0").unwrap();
        let port = server.local_addr().unwrap().port().to_string();
        let tunnel = Run::of(Run::piped(&mut world.crabbox(&["tunnel", &port]))).watched();
        tunnel.says("http://");
        let output = tunnel.output();
        let address = output.split_once("http://").unwrap().1.trim();
        for request in ["one", "two"] {
            let (mut client, mut heard) = (TcpStream::connect(address).unwrap(), [0; 3]);
            client.write_all(request.as_bytes()).unwrap();
            let (mut served, _) = server.accept().unwrap();
            served
                .read_exact(&mut heard)
                .and_then(|()| served.write_all(&heard.to_ascii_uppercase()))
                .unwrap();
            drop(served);
            client.read_exact(&mut heard).unwrap();
            assert_eq!(heard, request.to_uppercase().as_bytes());
        }
    }
}

#[test]
fn stopping_a_static_lease_ends_its_link_and_leaves_the_workspace() {
    let world = world(Runner::Ssh);
    let crabbox = |args: &[&str]| Outcome::of(&mut world.crabbox(args)).success();
    assert!(crabbox(&["warmup"]).stdout.contains("\nready ssh=crab@127.0.0.1:"));
    world.remote("touch built");
    assert_eq!(crabbox(&["list"]).stdout.lines().count(), 1);
    assert!(crabbox(&["stop", "127.0.0.1"]).stderr.starts_with("released lease=static_"));
    wait_until("the link has left", || world.links().is_empty());
    assert_eq!(world.run(&["--id", "127.0.0.1", "--", "ls"]).success().stdout, "built\n");
    assert_eq!(crabbox(&["list"]).stdout, "");
    assert!(crabbox(&["inspect"]).stdout.contains("\nstate=ready\n"));
}

#[test]
fn doctor_names_what_fails_and_leases_nothing() {
    for cloud in &clouds() {
        assert!(!crabbox(cloud, &["doctor"]).success().stdout.contains("failed"));
        cloud.sabotage(if cloud.vendor == Vendor::Container { "list" } else { "doctor" }, "refuse");
        assert!(crabbox(cloud, &["doctor"]).fails(1, "").stdout.contains("failed  provider"));
        assert_eq!(cloud.calls("create"), 0);
    }
}

#[test]
fn help_is_short_and_a_providers_flags_are_in_its_description() {
    let world = world(Runner::Local);
    let stdout = |args: &[&str]| Outcome::of(&mut world.crabbox(args)).success().stdout;
    let (help, flag) = (stdout(&["run", "--help"]), "--local-container-image");
    assert!(
        help.lines().count() <= 80 && stdout(&["--help"]).lines().count() < 60 && !help.contains(flag),
        "{help}"
    );
    assert!(stdout(&["providers", "describe", "docker"]).contains(flag));
    assert!(stdout(&["providers", "--json"]).contains("\"external\""));
    assert!(stdout(&["completions", "zsh"]).contains("warmup"));
}
