//! The ways in which a run ends: signals, limits and queues.

use std::io::{Read, Write};
use std::process::Command;

use crabbox_runner::command::terminal;
use crabbox_runner::wire::WindowSize;
use crabbox_testkit::{Outcome, Runner, wait_until};
use rustix::process::{Pid, Signal, kill_process};

use crate::running::{FAMILY, Family, HOLD, Run, is_alive};
use crate::{on_every_runner, world};

#[test]
fn a_command_that_exits_255_is_started_once() {
    on_every_runner(|world| {
        let outcome = world.run(&["--shell", "echo started >>starts; exit 255"]).fails(255, "exit=255");
        assert!(!outcome.stderr.contains("lost"), "{}", outcome.stderr);
        assert_eq!(world.remote("cat starts"), "started\n");
    });
}

#[test]
fn in_plain_mode_a_cut_link_ends_the_command_and_starts_no_second() {
    let world = world(Runner::Plain);
    let family = Family::of(&world);
    let mut run = Run::start(&world, &["--shell", &format!("{FAMILY} echo once >>starts; echo ready; wait")]);
    run.says("ready");
    world.relay().cut();
    assert!(run.exits(255).contains("not started a second time"));
    family.ends();
    assert_eq!(world.remote("cat starts"), "once\n");
}

#[test]
fn ctrl_c_arrives_once_and_then_the_whole_tree_ends() {
    on_every_runner(|world| {
        let family = Family::of(world);
        // The pause leaves room for a second interrupt to show.
        let script =
            format!("{FAMILY} trap 'echo caught' INT; echo ready; wait; sleep 0.3; echo tidied; exit 130");
        let (mut run, mut keyboard) = Run::on_terminal(world, &["--shell", &script]);
        run.says("ready");
        keyboard.write_all(b"\x03").unwrap();
        let output = run.exits(130);
        assert_eq!((output.matches("caught\r").count(), output.matches("tidied\r").count()), (1, 1));
        family.ends();
    });
}

#[test]
fn a_second_ctrl_c_ends_a_command_that_ignores_the_first() {
    on_every_runner(|world| {
        let family = Family::of(world);
        let script = format!("{FAMILY} trap 'echo caught' INT; echo ready; wait; wait; wait");
        let mut run = Run::start(world, &["--shell", &script]);
        run.says("ready");
        run.signal(Signal::INT);
        run.says("caught");
        run.signal(Signal::INT);
        run.exits(130);
        family.ends();
    });
}

#[test]
fn a_timeout_ends_the_whole_tree_and_exits_124() {
    on_every_runner(|world| {
        let family = Family::of(world);
        let args = ["--timeout", "2s", "--timing-json", "--shell", &format!("{FAMILY} wait")];
        assert!(Run::start(world, &args).exits(124).contains(r#""runStatus":"timed-out""#));
        family.ends();
        world.run(&["--timeout", "1h", "--", "true"]).success();
    });
}

#[test]
fn a_killed_client_leaves_nothing_running_and_the_workspace_free() {
    on_every_runner(|world| {
        let family = Family::of(world);
        let run = Run::start(world, &["--shell", &format!("{FAMILY} echo ready; wait")]);
        run.says("ready");
        run.signal(Signal::KILL);
        Run::start(world, &["--", "true"]).exits(0);
        family.ends();
    });
}

#[test]
fn a_closed_pipe_ends_the_command_and_frees_the_workspace() {
    on_every_runner(|world| {
        let family = Family::of(world);
        let mut run = Run::of(&mut Run::command(world, &["--shell", &format!("{FAMILY} yes")]));
        run.child.stdout.take().unwrap().read_exact(&mut [0; 2]).unwrap();
        run.watched().exits(141);
        Run::start(world, &["--", "true"]).exits(0);
        family.ends();
    });
}

#[test]
fn ctrl_c_ends_a_run_whose_output_nobody_reads() {
    on_every_runner(|world| {
        let family = Family::of(world);
        let mut run = Run::of(&mut Run::command(world, &["--shell", &format!("{FAMILY} yes")]));
        let mut unread = run.child.stdout.take().unwrap();
        unread.read_exact(&mut [0; 2]).unwrap();
        let mut run = run.watched();
        run.signal(Signal::INT);
        family.ends();
        run.signal(Signal::INT);
        run.exits(130);
    });
}

#[test]
fn a_background_process_survives_a_normal_exit_and_the_next_run() {
    on_every_runner(|world| {
        let output = Run::start(world, &["--shell", "sleep 100 & echo pid=$!"]).exits(0);
        let pid = output.split_once("pid=").unwrap().1.lines().next().unwrap();
        Run::start(world, &["--", "true"]).exits(0);
        assert!(is_alive(pid));
        kill_process(Pid::from_raw(pid.parse().unwrap()).unwrap(), Signal::KILL).unwrap();
    });
}

#[test]
fn a_second_run_says_that_it_waits_and_then_sees_the_latest_files() {
    on_every_runner(|world| {
        world.write("file", "early");
        let mut first = Run::start(world, &["--stdin", "--shell", "echo ready; cat - file"]);
        first.says("ready");
        let mut second = Run::start(world, &["--", "cat", "file"]);
        second.says("another run");
        world.write("file", "edited meanwhile");
        drop(first.child.stdin.take());
        assert!(first.exits(0).contains("early"));
        assert!(second.exits(0).contains("edited meanwhile"));
    });
}

#[test]
fn the_wait_for_the_workspace_has_a_deadline_and_yields_to_ctrl_c() {
    on_every_runner(|world| {
        let mut first = Run::start(world, HOLD);
        first.says("ready");
        let mut impatient = world.crabbox(&["run", "--", "touch", "ran"]);
        Outcome::of(impatient.env("CRABBOX_RUN_QUEUE_TIMEOUT", "500ms")).fails(7, "run.queueTimeout");
        let mut interrupted = Run::start(world, &["--", "touch", "ran"]);
        interrupted.says("another run");
        interrupted.signal(Signal::INT);
        interrupted.exits(130);
        drop(first.child.stdin.take());
        first.exits(0);
        assert_eq!(world.remote("ls"), "");
    });
}

#[test]
fn the_wait_for_a_silent_host_yields_to_ctrl_c() {
    let (world, host) = (world(Runner::Ssh), std::net::TcpListener::bind("127.0.0.1:0").unwrap());
    host.set_nonblocking(true).unwrap();
    let port = host.local_addr().unwrap().port().to_string();
    let mut run = Run::start(&world, &["--static-port", &port, "--", "true"]);
    let mut connection = None;
    wait_until("ssh connects", || {
        connection = host.accept().ok();
        connection.is_some()
    });
    run.signal(Signal::INT);
    run.exits(130);
}

#[test]
fn a_forwarded_secret_is_never_in_argv_on_disk_or_in_our_output() {
    on_every_runner(|world| {
        let secret = format!("{:032x}", fastrand::u128(..));
        let files_with_it = || {
            let mut grep = Command::new("grep");
            grep.args(["-rlsF", "-D", "skip", &secret]).arg(&world.root).arg(world.runner_home());
            Outcome::of(&mut grep).stdout
        };
        world.write("script", "echo length=${#TOKEN}; cat");
        let args = ["--allow-env", "TOKEN", "--verbose", "--timing-json", "--stdin", "--script", "script"];
        let mut run = Run::of(Run::command(world, &args).env("TOKEN", &secret)).watched();
        run.says("length=32");
        let processes = Outcome::of(Command::new("ps").args(["-Aww", "-o", "args="])).success().stdout;
        assert!(processes.contains("--allow-env TOKEN") && !processes.contains(&secret));
        assert_eq!(files_with_it(), "");
        drop(run.child.stdin.take());
        let output = run.exits(0);
        assert!(output.contains("TOKEN") && !output.contains(&secret));
        assert_eq!(files_with_it(), "");
    });
}

#[test]
fn a_terminal_has_our_size_follows_a_resize_and_is_restored() {
    on_every_runner(|world| {
        let script = r#"[ -t 0 ] && [ -t 1 ] && [ -t 2 ] && echo "$TERM $(stty size)"
            while [ "$(stty size)" != "40 120" ]; do sleep 0.05; done
            echo resized; read -r line; echo "got $line"; exit 3"#;
        let (mut run, mut keyboard) = Run::on_terminal(world, &["--tty", "--shell", script]);
        run.says("xterm 30 100\r\n");
        terminal::resize(&keyboard, WindowSize { rows: 40, columns: 120 }).unwrap();
        run.says("resized\r\n");
        keyboard.write_all(b"typed\r").unwrap();
        assert!(run.exits(3).contains("resized\r\ntyped\r\ngot typed\r\n"));
        let modes = rustix::termios::tcgetattr(&keyboard).unwrap().local_modes;
        assert!(modes.contains(rustix::termios::LocalModes::ECHO | rustix::termios::LocalModes::ICANON));
    });
}

#[test]
fn ctrl_c_in_a_terminal_ends_the_whole_tree() {
    on_every_runner(|world| {
        let family = Family::of(world);
        let (mut run, mut keyboard) =
            Run::on_terminal(world, &["--tty", "--shell", &format!("{FAMILY} echo ready; wait")]);
        run.says("ready\r");
        keyboard.write_all(b"\x03").unwrap();
        run.exits(130);
        family.ends();
    });
}

#[test]
fn a_terminal_can_be_had_without_one_here() {
    on_every_runner(|world| {
        let mut run = Run::start(world, &["--tty", "--stdin", "--shell", "[ -t 1 ] && echo ready; wc -c"]);
        run.says("ready\r\n");
        run.child.stdin.take().unwrap().write_all(b"abc").unwrap();
        assert!(run.exits(0).contains("3\r\n"));
    });
}
