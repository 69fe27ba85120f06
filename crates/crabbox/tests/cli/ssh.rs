//! Reaching a static host: keys, logins, the user's ssh configuration, and getting the helper there.

use std::fs;
use std::net::{TcpListener, TcpStream};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use crabbox_testkit::{Outcome, Relay, Runner, Sshd, World, generate_key, wait_until};

use crate::{CRABBOX, world};

const HELPER: &str = env!("CARGO_BIN_EXE_crabbox-runner");
const UNREACHABLE: i32 = 5;

fn with_a_file(world: World) -> World {
    world.write("file", "content");
    world
}

fn ssh_world() -> World {
    with_a_file(world(Runner::Ssh))
}

fn state(world: &World) -> PathBuf {
    world.home.join(".local/state/crabbox")
}

fn files_in(folder: &Path) -> Vec<PathBuf> {
    fs::read_dir(folder).into_iter().flatten().map(|entry| entry.unwrap().path()).collect()
}

fn installed_helpers(world: &World) -> Vec<PathBuf> {
    files_in(&world.runner_home().join(".cache/crabbox/runner"))
}

fn configure_ssh(world: &World, lines: &str) {
    let file = world.home.join(".ssh/config");
    fs::write(&file, fs::read_to_string(&file).unwrap() + lines).unwrap();
}

/// Leaves the user and the port to ssh's configuration.
fn run_on_alias(world: &World, alias: &str) -> Command {
    let mut command = world.crabbox(&["run", "--static-host", alias, "--", "cat", "file"]);
    command.env_remove("CRABBOX_STATIC_USER").env_remove("CRABBOX_STATIC_PORT");
    command
}

/// So that the next run has to log in again.
fn wait_for_shared_connections_to_end(world: &World) {
    wait_until("the control socket is gone", || {
        world.sh("find \"$XDG_RUNTIME_DIR\" -type s ! -name '*.link'").is_empty()
    });
}

/// A world whose `crabbox` has this helper beside it, or none.
fn world_with_helper(folder: &Path, helper: Option<&[u8]>) -> World {
    let world = with_a_file(World::new(folder.join("crabbox"), Runner::Ssh));
    // A program that this process wrote itself could still be open in another test's fork.
    Outcome::of(Command::new("cp").arg(CRABBOX).arg(folder)).success();
    if let Some(helper) = helper {
        fs::write(folder.join("crabbox-runner"), helper).unwrap();
    }
    world
}

#[track_caller]
fn runs_in_plain_mode(world: &World, reason: &str) {
    let outcome = world.run(&["--verbose", "--", "cat", "file"]).success();
    assert_eq!(outcome.stdout, "content");
    assert!(outcome.stderr.contains(reason), "{outcome:?}");
}

#[test]
fn a_new_host_key_is_accepted_once_and_kept_in_our_own_state() {
    let world = ssh_world();
    for _ in 0..2 {
        assert_eq!(world.remote("cat file"), "content");
        world.relay().cut();
        wait_for_shared_connections_to_end(&world);
    }
    assert_eq!(fs::read_to_string(state(&world).join("known_hosts")).unwrap().lines().count(), 1);
    assert!(!world.home.join(".ssh/known_hosts").exists());
}

#[test]
fn a_changed_host_key_is_refused() {
    let world = ssh_world();
    world.sync();
    world.sshd().replace_host_key();
    wait_for_shared_connections_to_end(&world);
    let outcome = world.run(&["--", "echo", "ran"]).fails(UNREACHABLE, "HOST IDENTIFICATION HAS CHANGED");
    assert!(outcome.stderr.contains("ssh-keygen -R") && outcome.stdout.is_empty(), "{outcome:?}");
}

#[test]
fn a_key_that_differs_from_the_one_in_the_users_known_hosts_is_refused() {
    let world = ssh_world();
    let other = fs::read_to_string(generate_key(&world.root.join("other"))).unwrap();
    let line = format!("[127.0.0.1]:{} {other}", world.relay().port());
    fs::write(world.home.join(".ssh/known_hosts"), line).unwrap();
    world.run(&["--", "true"]).fails(UNREACHABLE, "HOST IDENTIFICATION HAS CHANGED");
}

#[test]
fn a_user_who_asks_for_strict_host_key_checking_keeps_it() {
    let world = ssh_world();
    configure_ssh(&world, "StrictHostKeyChecking yes\n");
    world.run(&["--", "true"]).fails(UNREACHABLE, "Host key verification failed");
}

#[test]
fn a_wrong_user_fails_with_the_reason_from_ssh_even_while_the_right_one_is_connected() {
    let world = ssh_world();
    world.sync();
    world.run(&["--static-user", "stranger", "--", "true"]).fails(UNREACHABLE, "Permission denied");
}

#[test]
fn a_wrong_key_fails_with_the_reason_from_ssh_and_the_configured_key_is_used() {
    let world = ssh_world();
    let (usual, moved) = (world.home.join(".ssh/id_ed25519"), world.home.join("the 100% right key"));
    fs::rename(&usual, &moved).unwrap();
    generate_key(&usual);
    world.run(&["--", "true"]).fails(UNREACHABLE, "Permission denied (publickey)");
    let outcome = Outcome::of(world.crabbox(&["run", "--", "cat", "file"]).env("CRABBOX_SSH_KEY", moved));
    assert_eq!(outcome.success().stdout, "content");
}

#[test]
fn a_closed_port_fails_with_the_reason_from_ssh() {
    let world = ssh_world();
    // The near end of a connection of ours: nothing listens there, and no other test can take the port.
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let held = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
    let port = held.local_addr().unwrap().port().to_string();
    world.run(&["--static-port", &port, "--", "true"]).fails(UNREACHABLE, "Connection refused");
}

#[test]
fn an_alias_supplies_the_login_and_its_interactive_settings_do_no_harm() {
    let world = ssh_world();
    let (user, port) = (Sshd::USER, world.relay().port());
    configure_ssh(&world, &format!("Host box\nHostName 127.0.0.1\nUser {user}\nPort {port}\n"));
    configure_ssh(&world, "RequestTTY force\nRemoteCommand echo attach\nLogLevel DEBUG\n");
    assert_eq!(Outcome::of(&mut run_on_alias(&world, "box")).success().stdout, "content");
}

#[test]
fn a_jump_host_is_used() {
    let world = ssh_world();
    let gate = Relay::to(world.sshd().port());
    configure_ssh(&world, &format!("HostName 127.0.0.1\nUser {}\n", Sshd::USER));
    configure_ssh(&world, &format!("Host gate\nPort {}\nStrictHostKeyChecking accept-new\n", gate.port()));
    configure_ssh(&world, &format!("Host inner\nPort {}\nProxyJump gate\n", world.relay().port()));
    assert_eq!(Outcome::of(&mut run_on_alias(&world, "inner")).success().stdout, "content");
    assert!(gate.bytes_sent() > world.relay().bytes_sent());
}

#[test]
fn runs_share_one_login() {
    let world = ssh_world();
    world.remote("true");
    world.remote("true");
    assert_eq!(world.sshd().log().matches("Accepted publickey").count(), 1);
}

#[test]
fn after_a_run_the_claim_is_gone_and_the_workspace_stays() {
    let world = ssh_world();
    let claims = state(&world).join("claims");
    let mut run = world.crabbox(&["run", "--stdin", "--shell", "cat >built"]);
    let mut run = run.stdin(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
    wait_until("the lease is claimed", || !files_in(&claims).is_empty());
    assert!(run.wait().unwrap().success());
    assert_eq!(files_in(&claims), [] as [PathBuf; 0]);
    assert_eq!(world.remote("ls"), "built\nfile\n");
}

#[test]
fn a_work_root_that_cannot_be_made_is_named_as_the_cause() {
    let world = ssh_world();
    world.remote("touch ~/taken");
    world.run(&["--static-work-root", "taken/below", "--", "true"]).fails(7, "work root");
}

#[test]
fn the_helper_is_uploaded_once_for_all_workspaces() {
    let world = ssh_world();
    let size = fs::metadata(HELPER).unwrap().size();
    world.sync();
    let [helper] = &installed_helpers(&world)[..] else { panic!("expected one helper") };
    assert!(fs::read(helper).unwrap() == fs::read(HELPER).unwrap());
    let sent = world.relay().bytes_sent();
    world.run(&["--static-work-root", "another", "--", "true"]).success();
    assert!(world.relay().bytes_sent() - sent < size / 10);
}

#[test]
fn an_interrupted_upload_installs_nothing_and_the_next_run_recovers() {
    let world = ssh_world();
    world.relay().cut_after(100_000);
    let outcome = std::thread::scope(|scope| {
        let run = scope.spawn(|| world.run(&["--", "echo", "ran"]));
        // From the login on, so that the run cannot try again.
        wait_until("ssh connects", || world.relay().bytes_sent() > 0);
        world.relay().set_down(true);
        run.join().unwrap()
    });
    world.relay().set_down(false);
    assert!(outcome.code != 0 && outcome.stdout.is_empty(), "{outcome:?}");
    wait_until("the draft is removed", || installed_helpers(&world).is_empty());
    assert_eq!(world.remote("cat file"), "content");
    assert_eq!(installed_helpers(&world).len(), 1);
}

#[test]
fn plain_mode_is_chosen_where_there_is_no_helper_for_the_platform() {
    let folder = tempfile::tempdir().unwrap();
    runs_in_plain_mode(&world_with_helper(folder.path(), None), "there is no helper for");
}

#[test]
fn plain_mode_is_chosen_where_the_helper_does_not_run_and_the_upload_is_not_repeated() {
    let folder = tempfile::tempdir().unwrap();
    let helper = [b"\x7fELF".as_slice(), &[0; 1 << 20]].concat();
    let world = world_with_helper(folder.path(), Some(&helper));
    runs_in_plain_mode(&world, "the helper does not run there");
    let sent = world.relay().bytes_sent();
    runs_in_plain_mode(&world, "the helper does not run there");
    assert!(world.relay().bytes_sent() - sent < helper.len() as u64 / 4);
}

#[test]
fn plain_mode_is_chosen_where_the_helper_cannot_be_stored() {
    let world = ssh_world();
    fs::write(world.runner_home().join(".cache"), "").unwrap();
    runs_in_plain_mode(&world, "cannot be stored");
}

#[test]
#[cfg(all(target_os = "linux", target_pointer_width = "64"))]
fn the_helper_needs_no_dynamic_loader() {
    const PT_LOAD: usize = 1;
    const PT_INTERP: usize = 3;
    let elf = fs::read(HELPER).unwrap();
    let field =
        |at: usize, size: usize| elf[at..at + size].iter().rfold(0, |sum, &byte| sum << 8 | byte as usize);
    let (table, entry_size, entries) = (field(32, 8), field(54, 2), field(56, 2));
    let segments: Vec<_> = (0..entries).map(|entry| field(table + entry * entry_size, 4)).collect();
    assert!(segments.contains(&PT_LOAD) && !segments.contains(&PT_INTERP), "{segments:?}");
}
