//! Runs outlive their connections, and their clients if they are detached.

use std::io::Write;

use crabbox_testkit::{Outcome, Runner, World, signal, wait_until};
use rustix::process::Signal;

use crate::running::{FAMILY, Family, HOLD, Run};
use crate::world;

const AWAIT_GO: &str = "while [ ! -e ../go ]; do sleep 0.02; done";

fn detach(world: &World, args: &[&str]) -> String {
    world.run(&[&["--detach"], args].concat()).success().stdout.trim().into()
}

fn attach(world: &World, run_id: &str) -> Outcome {
    Outcome::of(&mut world.crabbox(&["attach", run_id, "--timing-json"]))
}

fn go(workspace: &std::path::Path) {
    std::fs::write(workspace.with_file_name("go"), "").unwrap();
}

#[test]
fn a_command_is_started_at_most_once_and_goes_on_when_the_link_is_cut() {
    let world = world(Runner::Ssh);
    let workspace = world.sync();
    let script =
        format!("echo once >>starts; echo ready; {AWAIT_GO}; echo meanwhile; touch done; cat; exit 42");
    let mut run = Run::start(&world, &["--stdin", "--shell", &script]);
    run.says("ready");
    world.relay().set_down(true);
    world.relay().cut();
    run.says("link lost; reconnecting");
    run.child.stdin.take().unwrap().write_all(b"typed while away\n").unwrap();
    go(&workspace);
    wait_until("the command has gone on", || workspace.join("done").exists());
    world.relay().set_down(false);
    let output = run.exits(42);
    assert_eq!(["meanwhile\n", "typed while away\n"].map(|line| output.matches(line).count()), [1, 1]);
    assert_eq!(world.remote("cat starts"), "once\n");
}

#[test]
fn a_result_waits_for_a_client_that_was_away_when_it_came() {
    let world = world(Runner::Ssh);
    let workspace = world.sync();
    let mut run = Run::start(&world, &["--shell", &format!("echo ready; {AWAIT_GO}; echo last; exit 3")]);
    run.says("ready");
    world.relay().set_down(true);
    world.relay().cut();
    go(&workspace);
    wait_until("the supervisor has left", || world.helpers(true).is_empty());
    world.relay().set_down(false);
    assert!(run.exits(3).contains("last\n"));
}

#[test]
fn a_run_whose_client_stays_away_is_ended_after_the_grace() {
    let world = world(Runner::Ssh);
    let family = Family::of(&world);
    let mut command =
        Run::command(&world, &["--timing-json", "--shell", &format!("{FAMILY} echo ready; wait")]);
    let mut run = Run::of(command.env("CRABBOX_RUN_GRACE", "1s")).watched();
    run.says("ready");
    world.relay().set_down(true);
    world.relay().cut();
    let output = run.exits(255);
    assert!(output.contains("link lost for 1s") && output.contains(r#""ending":"link-lost""#));
    family.ends();
    world.relay().set_down(false);
    let run_id = &output[output.find("run_").unwrap()..][..16];
    let attached = attach(&world, run_id).fails(143, "its client was gone");
    assert_eq!((&*attached.stdout, &attached.timing()["ending"]), ("ready\n", &"abandoned".into()));
}

#[test]
fn the_next_run_ends_one_whose_client_and_link_were_killed() {
    for world in [Runner::Local, Runner::Ssh].map(world) {
        let family = Family::of(&world);
        let run = Run::start(&world, &["--shell", &format!("{FAMILY} echo ready; wait")]);
        run.says("ready");
        run.signal(Signal::STOP);
        world.links().into_iter().for_each(|link| signal(link, Signal::KILL));
        run.signal(Signal::KILL);
        Run::start(&world, &["--", "true"]).exits(0);
        family.ends();
    }
}

#[test]
fn a_killed_client_has_its_command_ended_without_a_next_run() {
    let world = world(Runner::Ssh);
    let family = Family::of(&world);
    let run = Run::start(&world, &["--shell", &format!("{FAMILY} echo ready; wait")]);
    run.says("ready");
    run.signal(Signal::KILL);
    family.ends();
}

#[test]
fn another_checkout_waits_for_a_run_and_never_ends_it() {
    let world = world(Runner::Ssh);
    world.sh("git init -q ../other/checkout");
    let mut first = Run::of(Run::command(&world, HOLD).env("CRABBOX_STATIC_ID", "shared")).watched();
    first.says("ready");
    let mut second = Run::command(&world, &["--reclaim", "--", "true"]);
    let mut second =
        Run::of(second.env("CRABBOX_STATIC_ID", "shared").current_dir(world.root.join("other/checkout")))
            .watched();
    second.says("another run (run_");
    drop(first.child.stdin.take());
    first.exits(0);
    second.exits(0);
}

#[test]
fn a_killed_supervisor_is_a_runner_that_is_gone() {
    let world = world(Runner::Ssh);
    let family = Family::of(&world);
    let mut run = Run::start(&world, &["--timing-json", "--shell", &format!("{FAMILY} echo ready; wait")]);
    run.says("ready");
    world.helpers(true).into_iter().for_each(|pid| signal(pid, Signal::KILL));
    let output = run.exits(255);
    assert!(output.contains("runner gone: ") && output.contains(r#""ending":"runner-gone""#));
    family.ends();
}

#[test]
fn a_detached_run_is_attached_from_its_start_during_and_after_it() {
    for world in [Runner::Local, Runner::Ssh].map(world) {
        let workspace = world.sync();
        let script = format!("echo first; echo aside >&2; {AWAIT_GO}; echo last; exit 9");
        let ids = world.run(&["--detach", "--json", "--shell", &script]).success().stdout;
        let ids: serde_json::Value = serde_json::from_str(&ids).unwrap();
        let run_id = ids["runId"].as_str().unwrap();
        let claim =
            world.home.join(format!(".local/state/crabbox/claims/{}.json", ids["leaseId"].as_str().unwrap()));
        world.links().into_iter().for_each(|link| signal(link, Signal::KILL));

        let mut impatient = world.crabbox(&["run", "--", "true"]);
        Outcome::of(impatient.env("CRABBOX_RUN_QUEUE_TIMEOUT", "100ms"))
            .fails(7, &format!("crabbox cancel {run_id}"));
        let viewer =
            || Run::of(Run::piped(world.crabbox(&["attach", "--id", run_id]).current_dir("/"))).watched();
        let (leaving, mut staying) = (viewer(), viewer());
        leaving.says("first");
        leaving.signal(Signal::INT);
        assert!(claim.exists());
        go(&workspace);
        assert!(staying.exits(9).contains("last"));
        assert!(!claim.exists());

        let later = attach(&world, run_id).fails(9, "aside");
        assert_eq!((&*later.stdout, &later.timing()["ending"]), ("first\nlast\n", &"command-failed".into()));
    }
}

#[test]
fn cancel_and_a_timeout_end_a_detached_runs_whole_tree() {
    let world = world(Runner::Ssh);
    let (family, script) = (Family::of(&world), format!("{FAMILY} touch ready; wait"));
    let (workspace, run_id) = (world.sync(), detach(&world, &["--shell", &script]));
    wait_until("it runs", || workspace.join("ready").exists());
    for words in ["canceled", "had already ended"] {
        assert!(Outcome::of(&mut world.crabbox(&["cancel", &run_id])).success().stderr.contains(words));
        family.ends();
    }
    assert_eq!(attach(&world, &run_id).fails(143, "canceled").timing()["ending"], "canceled");

    let run_id = detach(&world, &["--timeout", "1s", "--shell", &script]);
    assert_eq!(attach(&world, &run_id).fails(124, "timed out").timing()["ending"], "timed-out");
    family.ends();
    attach(&world, "run_000000000000").fails(4, "no record");
}

#[test]
fn the_spool_is_bounded_and_loses_nothing_that_a_client_awaits() {
    let world = world(Runner::Local);
    let (workspace, script) = (world.sync(), "head -c 50000000 /dev/zero; echo end; touch done");
    let run_id = detach(&world, &["--shell", script]);
    wait_until("it has run to its end unwatched", || workspace.join("done").exists());
    let attached = attach(&world, &run_id).success();
    assert!(attached.stdout.ends_with("end\n") && attached.stderr.contains("no longer has the first"));
    assert!((30 << 20..34 << 20).contains(&attached.raw_stdout.len()));
    assert_eq!(world.remote(script).len(), 50_000_004);
}

#[test]
fn plain_mode_refuses_to_detach_before_it_runs_anything() {
    let world = world(Runner::Plain);
    world.run(&["--detach", "--", "touch", "ran"]).fails(2, "needs the helper");
    assert_eq!(world.remote("ls"), "");
}

#[test]
fn a_queued_run_heeds_new_excludes_and_can_be_canceled() {
    let world = world(Runner::Local);
    let workspace = world.sync();
    for is_canceled in [false, true] {
        _ = std::fs::remove_file(workspace.with_file_name("go"));
        detach(&world, &["--shell", AWAIT_GO]);
        let mut queued = Run::start(&world, &["--", "ls"]);
        queued.says("another run");
        world.sh("echo secret >.crabboxignore; touch secret open");
        if is_canceled {
            let record = Outcome::of(&mut world.crabbox(&["history"])).stdout;
            Outcome::of(&mut world.crabbox(&["cancel", &record[..16]])).success();
        }
        go(&workspace);
        let output = queued.exits(if is_canceled { 7 } else { 0 });
        assert_eq!((output.contains("open\n"), output.contains("secret")), (!is_canceled, false));
    }
}

/// Each helper stands for one connection of the same checkout.
#[test]
fn a_late_request_from_a_dead_link_does_not_end_the_run_that_replaced_it() {
    use std::io::{BufRead, BufReader};
    use std::process::{Command, Stdio};

    use crabbox_runner::frame;
    use crabbox_runner::wire::{Check, Open, Reply, Request};

    let world = world(Runner::Local);
    let connect = |run_id: &str| {
        let mut helper = Command::new(env!("CARGO_BIN_EXE_crabbox-runner"));
        helper.current_dir(&world.root).env("HOME", &world.root).stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut helper = helper.spawn().unwrap();
        let mut replies = BufReader::new(helper.stdout.take().unwrap());
        replies.skip_until(b'\n').unwrap();
        let (name, run_id, owner) = ("workspace".into(), run_id.into(), "checkout".into());
        let open =
            Open { name, run_id, owner, check: Check::Stamps, streams: None, assumed: None, stays: false };
        let mut ask = move |request: Request| {
            _ = frame::write(helper.stdin.as_ref().unwrap(), &request);
            frame::read::<Reply>(&mut replies).inspect_err(|_| _ = helper.wait()).ok()
        };
        (ask(Request::Open(open)), ask)
    };
    let (opened, mut current) = connect("run_current");
    assert!(matches!(opened, Some(Reply::Opened(_))));

    let (queued, mut late) = connect("run_late");
    assert!(matches!(queued, Some(Reply::Queued(holder)) if holder == "run_current"));
    assert!(matches!(late(Request::Close), Some(Reply::Failed(_))));
    assert!(late(Request::Ping).is_none());
    assert!(matches!(current(Request::List), Some(Reply::Listing(_))));

    let (_, mut newer) = connect("run_newer");
    assert!(matches!(newer(Request::Waiting), Some(Reply::Admitted)));
    assert!(current(Request::List).is_none());
}
