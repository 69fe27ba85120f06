//! The kit's own sshd and relay, reached with bare `ssh`.

use crabbox_testkit::{Outcome, Runner, World};

fn ssh(world: &World, arguments: &str) -> Outcome {
    let login = "-oStrictHostKeyChecking=accept-new -p$CRABBOX_STATIC_PORT crab@127.0.0.1";
    Outcome::of(world.command("sh").args(["-c", &format!("ssh {login} {arguments}")]))
}

#[test]
fn the_login_is_unprivileged_and_has_its_own_home_and_a_terminal() {
    let world = World::new("unused", Runner::Ssh);
    let outcome = ssh(&world, "-tt 'test -t 0 && test $(id -u) != 0 && pwd'").success();
    assert_eq!(outcome.stdout.trim(), world.runner_home().to_str().unwrap(), "{}", world.sshd().log());
}

#[test]
fn the_relay_cuts_once_at_the_chosen_byte() {
    let world = World::new("unused", Runner::Ssh);
    world.write("input", vec![0; 1 << 20]);
    world.relay().cut_after(100_000);
    ssh(&world, "wc -c <input").fails(255, "");
    assert_eq!(world.relay().bytes_sent(), 100_000);
    assert_eq!(ssh(&world, "wc -c <input").success().stdout.trim(), "1048576");
}
