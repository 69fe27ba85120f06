//! `crabbox watch`.

use crabbox_testkit::{Outcome, Runner, World};
use rustix::process::Signal;

use crate::running::Run;
use crate::world;

fn watch(world: &World, args: &[&str]) -> Run {
    Run::of(Run::piped(world.crabbox(&["watch", "--debounce", "50ms"]).args(args))).watched()
}

#[test]
fn a_change_reruns_a_failing_command_and_ignored_files_do_not() {
    // The second has no watcher, and looks for itself.
    for ignore_case in ["false", "true"] {
        let world = world(Runner::Local);
        world.sh(&format!(
            "git config core.ignoreCase {ignore_case}; echo '*.log' >.gitignore; echo one >file"
        ));
        let mut run =
            watch(&world, &["--idle-exit", "3s", "--shell", "echo saw $(cat file new/file); false"]);
        run.says("saw one");
        world.write("new/file", "two");
        run.says("saw one two");
        world.sh(
            "touch a.log; mkdir node_modules; touch node_modules/dep; git add file; git commit -qm change",
        );
        let output = run.exits(0);
        assert!(output.contains("watch run=2 changes=1\n"));
        assert!(output.ends_with("watch idle_exit=3s runs=2\n"));
    }
}

#[test]
fn changes_during_a_run_queue_exactly_one_more() {
    let world = world(Runner::Ssh);
    let go = world.sync().with_file_name("go");
    world.write("file", "0");
    let script = "echo saw $(cat file); while [ ! -e ../go ]; do sleep 0.02; done";
    let mut run = watch(&world, &["--idle-exit", "2s", "--shell", script]);
    run.says("saw 0");
    (1..=5).for_each(|number| world.write("file", number.to_string()));
    std::fs::write(go, "").unwrap();
    let output = run.exits(0);
    assert_eq!(output.lines().filter(|line| line.starts_with("saw")).collect::<Vec<_>>(), ["saw 0", "saw 5"]);
}

#[test]
fn one_ctrl_c_ends_the_loop_during_a_run_and_between_runs() {
    let world = world(Runner::Local);
    for (script, sign) in [("echo ready; sleep 100", "ready"), ("true", "run details")] {
        let mut run = watch(&world, &["--shell", script]);
        run.says(sign);
        run.signal(Signal::INT);
        run.exits(130);
    }
    for flag in ["--no-sync", "--sync-only", "--detach", "--script-stdin", "--tty"] {
        Outcome::of(&mut world.crabbox(&["watch", flag, "--", "true"])).fails(2, flag);
    }
}
