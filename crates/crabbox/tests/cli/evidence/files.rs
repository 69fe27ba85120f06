//! Downloads, artifacts, captures and the failure bundle.

use std::fs;

use crabbox_testkit::{Cloud, Outcome, Runner, Vendor, World, noise, wait_until};
use serde_json::json;

use super::{column, crabbox, latest_id};
use crate::running::Run;
use crate::{CRABBOX, on_every_runner, world};

fn names(world: &World, archive: &str) -> Vec<String> {
    world.sh(&format!("tar -tzf {archive} | LC_ALL=C sort")).lines().map(String::from).collect()
}

fn collects_from_a_failed_command(world: &World) {
    world.write("data", noise(1 << 20));
    world.write(".gitignore", "/got");
    world.commit();
    let script = r#"mkdir -p out/sub/.git; cp data 'out/-a $b*'; : >out/.hidden; : >out/sub/.git/x; : >out/sub/c.txt
        ln -s .. out/sub/loop; ln -s nowhere out/dangling; mkfifo out/pipe; chmod +x out/sub/c.txt; exit 3"#;
    let flags = [
        "--download",
        "out/-a $b*=got/new/copy",
        "--artifact-glob",
        "out/**",
        "--require-artifact",
        "**/*.txt",
    ];
    let timing =
        world.run(&[&flags[..], &["--timing-json", "--shell", script]].concat()).fails(3, "").timing();
    assert_eq!(column(&timing["artifacts"], "kind"), json!(["download", "artifact-glob", "failure-bundle"]));
    assert!(fs::read(world.checkout.join("got/new/copy")).unwrap() == noise(1 << 20));
    let archive = format!(".crabbox/runs/{0}/{0}-artifacts.tgz", latest_id(world));
    assert_eq!(names(world, &archive), ["out/-a $b*", "out/.hidden", "out/sub/c.txt"]);
    world.sh(&format!(
        "tar -xzf {archive} -C got; cmp data got/out/-a*; test -x got/out/sub/c.txt; rm -r got/out"
    ));
    assert_eq!(world.sh("git status --porcelain; find got .crabbox -perm /077"), "");
    world.remote("! test -e .crabbox/runs && ! test -e .crabbox/captures");
}

#[test]
fn files_are_collected_on_failure_too_and_neither_show_in_git_nor_sync() {
    on_every_runner(collects_from_a_failed_command);
}

#[test]
fn a_one_shot_container_gives_up_its_files_before_it_goes() {
    let cloud = Cloud::new(CRABBOX, Vendor::Container);
    collects_from_a_failed_command(&cloud.world);
    let script = "mkdir test-results; touch test-results/shot.png build.log; echo '<testsuite tests=\"2\"/>' >junit.xml; exit 1";
    cloud.world.run(&["--results-auto", script]).fails(1, "tests=2");
    let bundled = names(&cloud.world, &format!(".crabbox/captures/{}-*", latest_id(&cloud.world)));
    let remote: Vec<_> =
        bundled.iter().filter_map(|name| name.strip_prefix("crabbox-artifacts/remote/")).collect();
    assert_eq!(remote, ["build.log", "junit.xml", "test-results/shot.png"]);
    assert!(cloud.machines().is_empty());
}

#[test]
fn a_missing_file_fails_a_run_that_passed_and_keeps_its_lease_if_asked() {
    let cloud = Cloud::new(CRABBOX, Vendor::Protocol);
    let world = &cloud.world;
    world.write("kept", "old");
    world.run(&["--download", "absent=kept", "true"]).fails(7, "no file to download at absent");
    world.run(&["--artifact-glob", "*.png", "true"]).fails(0, "no file matches *.png");
    world.run(&["--require-artifact", "*.png", "exit 4"]).fails(4, "missing required artifact");
    assert!(world.sh("cat kept") == "old" && cloud.machines().is_empty());
    world.run(&["--require-artifact", "*.png", "--keep-on-failure", "true"]).fails(7, "kept lease=");
}

#[test]
fn a_queued_run_waits_until_the_files_are_collected() {
    for runner in [Runner::Ssh, Runner::Plain] {
        let world = world(runner);
        world.write("file", "synced");
        let script = "echo ready; cat; echo mine >file";
        let mut first = Run::start(&world, &["--download", "file=../got", "--stdin", "--shell", script]);
        first.says("ready");
        // With another cache it is another client, as a second laptop would be.
        let mut second =
            Run::of(Run::command(&world, &["true"]).env("XDG_CACHE_HOME", world.root.join("cache")))
                .watched();
        second.says("waiting for it");
        drop(first.child.stdin.take());
        first.exits(0);
        second.exits(0);
        assert_eq!(world.sh("cat ../got"), "mine\n");
    }
}

#[test]
fn nothing_is_collected_once_another_run_has_had_the_workspace() {
    let world = world(Runner::Ssh);
    let workdir = world.sync();
    let id = world.run(&["--detach", "--download", "made=got", "echo first >made"]).success().stdout;
    wait_until("the file is made", || workdir.join("made").exists());
    world.remote("echo second >made");
    crabbox(&world, &["attach", id.trim()]).fails(7, "another run has had the workspace");
    assert!(!world.checkout.join("got").exists());
}

#[test]
fn no_link_leads_a_write_elsewhere() {
    let world = world(Runner::Local);
    world.sh(
        "mkdir ../outside; echo mine >../outside/file; ln -s ../outside/file got; ln -s ../outside .crabbox",
    );
    world.run(&["--artifact-glob", "*", "true"]).fails(2, "is a file or a link");
    world.run(&["--download", "made=got", "echo new >made; exit 1"]).fails(1, "no failure bundle");
    assert_eq!(world.sh("ls -A ../outside; cat ../outside/file got"), "file\nmine\nnew\n");
}

#[test]
fn a_captured_stream_goes_only_to_its_file() {
    on_every_runner(|world| {
        world.write("data", noise(300_000));
        let outcome =
            world.run(&["--capture-stdout", "../out/bytes", "cat data; echo said >&2"]).fails(0, "said\n");
        assert!(
            outcome.stdout.is_empty() && fs::read(world.root.join("out/bytes")).unwrap() == noise(300_000)
        );
        assert_eq!(crabbox(world, &["logs", &latest_id(world)]).stdout, "said\n");
        let outcome = world.run(&["--capture-stderr", "/dev/null", "echo out; echo said >&2"]).success();
        assert!(outcome.stdout == "out\n" && !outcome.stderr.contains("said"));
    });
}

#[test]
fn a_failure_leaves_a_digest_and_one_of_at_most_fifty_bundles() {
    let world = world(Runner::Local);
    world.run(&["--capture-on-fail", "true"]).success();
    assert!(!world.checkout.join(".crabbox").exists());
    world.sh("mkdir -p .crabbox/captures; cd .crabbox/captures; touch -t 202001010000 notes $(seq -f run_%g-Z.tar.gz 60)");
    let outcome =
        world.run(&["--verbose", "echo out; echo err >&2; exit 2"]).fails(2, "  tail stderr:\n    err\n");
    let bundle = outcome.stderr.split_once("failure-bundle local=").unwrap().1.split(' ').next().unwrap();
    let content = world.sh(&format!("tar -xzOf {bundle}"));
    assert!(content.contains(r#""exitCode": 2"#) && content.ends_with("}\nout\nerr\n"), "{content}");
    assert_eq!(world.sh("ls .crabbox/captures").lines().count(), 51);
}

#[test]
fn what_cannot_work_is_refused_before_a_lease() {
    let cloud = Cloud::new(CRABBOX, Vendor::Protocol);
    cloud.world.write("folder/file", "not a key");
    for (flags, complaint) in [
        ("--download file", "REMOTE=LOCAL"),
        ("--download a=folder", "directory"),
        ("--download a=folder/file/below", "cannot write"),
        ("--download a=x --capture-stdout folder/../x", "both name"),
        ("--emit-proof x --attest x", "both name"),
        ("--attest folder/file --attest-key folder/file", "both name"),
        ("--attest x --attest-key folder/file", "no Ed25519 key"),
        ("--attest-key folder/file", "--attest"),
        ("--artifact-glob ../*", "without `..`"),
        ("--require-artifact *.{a,b}", "one for each choice"),
        ("--sync-only --artifact-glob x", "cannot be used with"),
        ("--sync-only --emit-proof x", "cannot be used with"),
        ("--detach --attest x", "cannot be used with"),
        (&format!("--label {}", "x".repeat(121)), "120 characters"),
    ] {
        Outcome::of(cloud.world.crabbox(&["run"]).args(flags.split(' ')).arg("true")).fails(2, complaint);
    }
    crabbox(&cloud.world, &["watch", "--attest", "x", "true"]).fails(2, "watch does not take");
    assert_eq!(cloud.calls("create"), 0);
}

#[test]
fn a_link_out_of_the_workspace_is_not_collected_and_one_failure_costs_no_other_file() {
    let world = world(Runner::Local);
    world.sh("mkdir ../outside; echo secret >../outside/k; ln -s $PWD/../outside out; ln -s $PWD/../outside/k k.log
        echo fine >real.log; ln -s real.log latest; mkfifo ../pipe");
    let flags = "--download out/k=../got --download latest=../pipe --download latest=../latest --artifact-glob *.log --artifact-glob out/** true";
    let outcome =
        world.run(&flags.split(' ').collect::<Vec<_>>()).fails(7, "out/k is left out: a link leads it out");
    outcome.fails(7, "cannot write").fails(7, "latest is from before this run");
    assert_eq!(names(&world, ".crabbox/runs/*/*.tgz"), ["real.log"]);
    assert_eq!(world.sh("cat ../latest; ! test -e ../got"), "fine\n");
}

#[test]
fn ctrl_c_while_files_arrive_leaves_no_draft() {
    let world = world(Runner::Local);
    let script = "echo small >a; truncate -s 4G b";
    let mut run = Run::start(&world, &["--download", "a=got/a", "--artifact-glob", "b", script]);
    wait_until("a draft is there", || {
        fs::read_dir(world.checkout.join("got")).is_ok_and(|it| it.count() > 0)
    });
    crabbox_testkit::signal(run.child.id() as i32, rustix::process::Signal::INT);
    run.exits(130);
    assert_eq!(world.sh("ls -A got; ls -A .crabbox/runs"), ".gitignore\n");
}
