//! The background link saves work, and never changes a result.

use std::fs;
use std::io::Write;
use std::time::Duration;

use crabbox_testkit::{Outcome, Runner, World, noise, signal, wait_until};
use rustix::process::Signal;

use crate::running::Run;
use crate::{on_every_runner, world};

const LISTING: &str = "find . -name .git -prune -o -type f -print | LC_ALL=C sort";

/// Returns once the link trusts what it has read, so that the next run relies on the watcher alone.
fn warm_up(world: &World) {
    world.remote("true");
    std::thread::sleep(Duration::from_millis(100));
    world.remote("true");
}

fn link_of(world: &World) -> i32 {
    wait_until("there is one link", || world.links().len() == 1);
    world.links()[0]
}

fn bytes_of_a_run(world: &World, script: &str) -> u64 {
    let (expected, before) = (world.sh(script), world.relay().bytes_sent());
    assert_eq!(world.remote(script), expected);
    world.relay().bytes_sent() - before
}

#[test]
fn a_warm_run_is_one_flight_even_after_the_command_changed_a_synced_file() {
    let world = world(Runner::Ssh);
    world.sh("echo 0 >a; echo 0 >b");
    world.commit();
    warm_up(&world);
    let supervisor = format!("/proc/{}/exe", world.remote("echo harm >b; echo $PPID").trim());
    world.sh("echo 1 >a; mkdir new; echo 2 >new/c; git add a; git commit -qm edit");
    wait_until("the last request of that run has arrived", || fs::read_link(&supervisor).is_err());
    // Everything is sent before any reply may pass, so a second flight would never come.
    world.relay().hold_replies_after_next_request();
    let mut run = Run::start(&world, &["--shell", "cat a b new/c >~/seen"]);
    let seen = || fs::read_to_string(world.runner_home().join("seen")).unwrap_or_default();
    wait_until("the command has run", || seen() == "1\n0\n2\n");
    world.relay().release_replies();
    run.exits(0);
}

#[test]
fn an_edit_just_before_a_run_counts_in_a_new_folder_too() {
    let world = world(Runner::Local);
    warm_up(&world);
    for round in 0..30 {
        let path = format!("new{}/deep/er{round}/file", round / 3);
        world.write(&path, round.to_string());
        world.write("same", format!("{}", round % 10));
        assert_eq!(
            world.run(&["--", "cat", &path, "same"]).success().stdout,
            format!("{round}{}", round % 10)
        );
    }
}

#[test]
fn changes_to_ignore_rules_the_index_and_head_count() {
    let world = world(Runner::Ssh);
    world.sh(
        "mkdir empty sub; touch a.log b.tmp sub/c.bak sub/d; echo 1 >kept; git add kept; git commit -qm one",
    );
    warm_up(&world);
    let expected =
        "git ls-files -co --exclude-standard | while read -r f; do [ ! -f \"$f\" ] || echo \"./$f\"; done";
    let git = "git rev-parse HEAD; git branch --show-current";
    for step in [
        "echo '*.log' >.gitignore",
        "echo '*.tmp' >>.git/info/exclude",
        "mkdir -p ~/.config/git; echo '*.bak' >~/.config/git/ignore",
        "echo d >../ignored; git config core.excludesFile \"$PWD/../ignored\"",
        ": >../ignored",
        "git add -f a.log",
        "git rm -q --cached a.log",
        "touch empty/first",
        "echo sub >>.gitignore",
        "git add -f sub/d",
        "echo edited >sub/d; touch sub/ignored",
        "git commit -qam two; git switch -qc other HEAD~1",
        "git switch -q main",
        "git update-ref refs/heads/main other",
        "mv empty moved; mkdir empty; touch empty/second",
        "touch moved/third",
        "git init -q moved; touch moved/fourth; rm -rf moved/.git",
    ] {
        world.sh(step);
        let here = world.sh(&format!("{expected} | LC_ALL=C sort; {git}; git status --porcelain"));
        assert_eq!(world.remote(&format!("{LISTING}; {git}; git status --porcelain")), here, "after {step}");
        warm_up(&world);
    }
}

#[test]
fn writes_that_cause_no_event_in_the_folder_are_found_on_either_side() {
    let world = world(Runner::Local);
    world.sh("echo 0 >a; echo 0 >b; ln a ../outside");
    warm_up(&world);
    world.sh("echo 1 >../outside; ln b c; echo 2 >c");
    assert_eq!(world.remote("cat a b c; ln b also-b; ln a ../far"), "1\n2\n2\n");
    assert_eq!(world.remote("cat a b; echo harm >also-b; echo harm >../far"), "1\n2\n");
    assert_eq!(world.remote("cat a b"), "1\n2\n");

    for files in [0, 2100] {
        world.sh(&format!("rm -f d ../d; echo 0 >d; mkdir -p many; cd many; seq {files} | xargs -r touch"));
        warm_up(&world);
        world.remote("rm -f ../d; ln d ../d; echo harm >../d");
        wait_until("the runner's is found", || world.remote("cat d; sleep 0.1") == "0\n");
        world.sh("ln d ../d; echo 1 >../d");
        // Only so large a checkout is looked over between runs, and not for each.
        std::thread::sleep(Duration::from_millis(if files > 0 { 2000 } else { 0 }));
        assert_eq!(world.remote("cat d"), "1\n");
    }
}

#[test]
fn a_flood_of_events_costs_a_scan_and_loses_nothing() {
    let world = world(Runner::Local);
    world.sh("echo 0 >a; echo 0 >b");
    warm_up(&world);
    let room: usize =
        fs::read_to_string("/proc/sys/fs/inotify/max_queued_events").unwrap().trim().parse().unwrap();
    let (workspace, stopped) = (world.sync(), [vec![link_of(&world)], world.helpers(false)].concat());
    stopped.iter().for_each(|&pid| signal(pid, Signal::STOP));
    for (folder, name) in [(&world.checkout, "a"), (&workspace, "b")] {
        let mut files = ["x", "y"].map(|name| fs::File::create(folder.join(name)).unwrap());
        (0..=room).for_each(|number| files[number % 2].write_all(b".").unwrap());
        fs::write(folder.join(name), "1\n").unwrap();
    }
    stopped.iter().for_each(|&pid| signal(pid, Signal::CONT));
    assert_eq!(world.remote("cat a b"), "1\n0\n");
}

#[test]
fn what_happens_to_the_workspace_between_runs_is_undone() {
    let world = world(Runner::Ssh);
    world.sh("mkdir src; echo 0 >src/a; echo 0 >b");
    warm_up(&world);
    let workspace = world.sync();
    for size in [1, 5 << 20] {
        fs::write(workspace.join("src/a"), "harm").unwrap();
        world.write("b", noise(size));
        assert_eq!(world.remote("cat src/a; cksum b; echo once >>../starts"), world.sh("cat src/a; cksum b"));
    }
    assert_eq!(world.remote("cat ../starts"), "once\nonce\n");
}

#[test]
fn a_login_file_that_changed_between_runs_counts() {
    let world = world(Runner::Ssh);
    warm_up(&world);
    wait_until("a shell is waiting", || world.relay().is_quiet_for(Duration::from_millis(300)));
    fs::write(world.runner_home().join(".profile"), "export NEW=yes").unwrap();
    assert_eq!(world.remote("echo $NEW"), "yes\n");
}

#[test]
fn an_alias_that_now_leads_elsewhere_is_followed() {
    let (world, other) = (world(Runner::Ssh), world(Runner::Ssh));
    let config = world.home.join(".ssh/config");
    let common = format!(
        "{}IdentityFile {:?}\n",
        fs::read_to_string(&config).unwrap(),
        other.home.join(".ssh/id_ed25519")
    );
    for target in [&world, &other] {
        fs::write(&config, format!("{common}Host box\nHostName 127.0.0.1\nPort {}\n", target.relay().port()))
            .unwrap();
        for _ in 0..2 {
            let mut run = world.crabbox(&["run", "--static-host", "box", "--shell", "echo $HOME"]);
            let home = Outcome::of(run.env_remove("CRABBOX_STATIC_PORT")).success().stdout;
            assert_eq!(home.trim(), target.runner_home().to_str().unwrap());
            std::thread::sleep(Duration::from_millis(100));
        }
    }
}

#[test]
fn the_link_is_kept_replaced_and_dismissed() {
    let world = world(Runner::Local);
    let run_with = |name: &str, value: &str| {
        Outcome::of(world.crabbox(&["run", "--", "true"]).env(name, value)).success();
    };
    run_with("UNRELATED", "1");
    let first = link_of(&world);
    run_with("UNRELATED", "2");
    assert_eq!(link_of(&world), first);
    run_with("CRABBOX_RUNNER_HELPER", "false");
    assert_ne!(link_of(&world), first);
    for (name, value) in [("CRABBOX_LINK_ENABLED", "false"), ("CRABBOX_LINK_IDLE_TIMEOUT", "1s")] {
        run_with(name, value);
        wait_until("the link and its helpers are gone", || {
            [world.links(), world.helpers(false), world.helpers(true)].concat().is_empty()
        });
    }
}

#[test]
fn a_new_binary_gets_a_new_link() {
    let folder = tempfile::tempdir().unwrap();
    let (program, install) =
        (folder.path().join("crabbox"), format!("cp -f {:?} new; mv new crabbox", crate::CRABBOX));
    let world = World::new(&program, Runner::Local);
    let links = [(); 2].map(|()| {
        Outcome::of(world.command("sh").args(["-ec", &install]).current_dir(&folder)).success();
        world.remote("true");
        link_of(&world)
    });
    assert_ne!(links[0], links[1]);
}

#[test]
fn the_link_is_private_and_holds_none_of_its_callers_pipes() {
    on_every_runner(|world| {
        let script =
            format!("{:?} run -- echo ran 7>&1 2>&1 | cat; ls -ld \"$XDG_RUNTIME_DIR\"/*", crate::CRABBOX);
        let output = Run::of(world.command("sh").args(["-c", &script]).stdout(std::process::Stdio::piped()))
            .watched()
            .exits(0);
        assert!(output.contains("ran\n") && output.contains("drwx------"), "{output}");
        assert_eq!(world.links().len(), 1);
    });
}

#[test]
fn runs_with_and_without_the_link_can_take_turns() {
    let world = world(Runner::Ssh);
    for (turn, enabled) in ["true", "false", "false", "true", "true"].into_iter().enumerate() {
        world.sh(&format!("rm -f turn*; echo {turn} >turn{turn}; echo same >kept"));
        let mut run = world.crabbox(&["run", "--shell", "cat kept turn*; echo harm >kept"]);
        assert_eq!(
            Outcome::of(run.env("CRABBOX_LINK_ENABLED", enabled)).success().stdout,
            format!("same\n{turn}\n")
        );
    }
}

#[test]
fn an_edit_a_rename_and_a_commit_send_about_what_changed() {
    let world = world(Runner::Ssh);
    let mut content = noise(6 << 20);
    world.write("big", &content);
    (0..20).for_each(|number| world.write(format!("old/{number}"), &content[number * 50_000..][..50_000]));
    world.commit();
    world.remote("true");
    const SUMS: &str = "find . -name .git -prune -o -type f -exec cksum {} + | sort; git status --porcelain";

    content.splice(3_000_000..3_000_000, [7; 1024]);
    world.write("big", &content);
    assert!(bytes_of_a_run(&world, SUMS) < 300_000);
    for step in ["git commit -qam insert", "mv big renamed; mv old new", "git add -A; git commit -qm moved"] {
        world.sh(step);
        assert!(bytes_of_a_run(&world, SUMS) < 10_000, "after {step}");
    }
    world.sh("mv renamed again; echo more >>again; mv new/0 x; mv new/1 new/0; mv x new/1");
    assert!(bytes_of_a_run(&world, SUMS) < 300_000);
    world.sh("head -c 6000000 again >../part; for copy in again2 fresh/a fresh/b new/1; do mkdir -p fresh; cp ../part $copy; done");
    assert!(bytes_of_a_run(&world, SUMS) < 6_300_000);
}

#[test]
fn an_edit_to_a_small_file_sends_about_the_edit_unless_a_command_changed_the_file() {
    let world = world(Runner::Ssh);
    let (mut content, mut random) = (noise(1_000_000), fastrand::Rng::with_seed(1));
    let write = |content: &[u8]| {
        content.chunks(100_000).enumerate().for_each(|(name, part)| world.write(name.to_string(), part));
    };
    write(&content);
    warm_up(&world);
    for _ in 0..3 {
        (0..10).for_each(|_| content[random.usize(..1_000_000)] ^= 1);
        write(&content);
        world.sh("sed -i '1i first' 3; echo last >>4");
        assert!(bytes_of_a_run(&world, "cksum ?") < 40_000);
    }
    world.remote("sed -i 1d 5");
    world.sh("echo last >>5");
    assert!((100_000..140_000).contains(&bytes_of_a_run(&world, "cksum ?")));
}

#[test]
fn an_edit_arrives_although_the_runners_copy_has_changed_with_no_event() {
    let world = world(Runner::Local);
    world.write("file", noise(50_000));
    world.sh("mkdir many; cd many; seq 2100 | xargs touch");
    warm_up(&world);
    let (copy, other_name) = (world.remote("echo $PWD/file"), world.root.join("other name"));
    std::thread::sleep(Duration::from_millis(500));
    fs::hard_link(copy.trim(), &other_name).and_then(|()| fs::write(other_name, [0; 50_000])).unwrap();
    world.sh("echo more >>file");
    assert_eq!(world.remote("cksum file; echo once >>../starts"), world.sh("cksum file"));
    assert_eq!(world.remote("cat ../starts"), "once\n");
}

#[test]
fn the_digest_names_the_files_and_nothing_else() {
    let digest =
        |world: &World| world.run(&["--timing-json", "--", "true"]).success().timing()["treeDigest"].clone();
    let digests = Runner::ALL.map(world).map(|world| {
        world.write("file", "one");
        let first = digest(&world);
        world.write("file", "two");
        assert_ne!(digest(&world), first);
        world.write("file", "one");
        world.commit();
        assert_eq!(digest(&world), first);
        assert!(world.sh("cat \"$XDG_STATE_HOME\"/crabbox/runs/*").contains(first.as_str().unwrap()));
        first
    });
    assert!(digests.iter().all(|digest| *digest == digests[0]));
}
