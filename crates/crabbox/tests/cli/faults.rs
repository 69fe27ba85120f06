//! A seeded loop of cuts, kills and races. `CRABBOX_TEST_ROUNDS` and `CRABBOX_TEST_SEED` change it.

use std::fs::{self, File};
use std::process::Stdio;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::thread;
use std::time::Duration;

use crabbox_testkit::{Runner, World, noise, signal};
use fastrand::Rng;
use rustix::process::Signal;

use crate::{setting, world};

const TREE: &str = "find tree -type f -exec cksum {} + | LC_ALL=C sort";
const LINES: usize = 20_000;

fn edit(world: &World, random: &mut Rng) {
    let name = |random: &mut Rng| format!("tree/{}/{}", random.u8(..4), random.u8(..4));
    for _ in 0..random.usize(..4) {
        let (path, other) = (name(random), world.checkout.join(name(random)));
        match random.u8(..8) {
            0 => _ = fs::remove_file(other),
            1 => _ = fs::rename(world.checkout.join(path), other),
            2 => world.write(path, &noise(400_000)[random.usize(..100_000)..]),
            _ => world.write(path, random.u8(10..100).to_string()),
        }
    }
    if random.u8(..10) == 0 {
        world.sh("git add tree; git commit -q --allow-empty -m edits");
    }
}

/// Returns whether the run itself may have been killed.
fn strike(world: &World, random: &mut Rng) -> bool {
    let (fault, kill) =
        (random.u8(..20), |pids: Vec<i32>| pids.into_iter().for_each(|pid| signal(pid, Signal::KILL)));
    // Most strikes come early, where the start is in doubt.
    thread::sleep(Duration::from_secs_f64(random.f64().powi(2) * 0.15));
    match fault {
        0..3 => world.relay().cut(),
        3..8 => kill(world.links()),
        8..13 => kill(world.helpers(false)),
        13 => kill(world.helpers(true)),
        _ => {}
    }
    fault == 13
}

#[test]
fn no_fault_brings_a_stale_tree_a_second_start_or_a_wrong_byte() {
    let (world, seed) = (&world(Runner::Ssh), setting("CRABBOX_TEST_SEED", 1));
    let (mut random, raced) = (Rng::with_seed(seed), &AtomicU64::new(0));
    world.write("tree/kept", "kept");
    world.write("raced", "0");
    let (starts, input) = (world.sync().with_file_name("starts"), world.root.join("input"));
    let numbers: String = (1..=LINES).map(|number| format!("{number}\n")).collect();
    for round in 0..setting("CRABBOX_TEST_ROUNDS", 60) {
        edit(world, &mut random);
        let (typed, status) = (&numbers[..random.usize(..numbers.len())], random.i32(0..4));
        fs::write(&input, typed).unwrap();
        let expected = format!("{}{numbers}{typed}{numbers}", world.sh(TREE));
        let script = format!(
            "echo {round} >>../starts; echo raced=$(cat raced). >&2; {TREE}; seq {LINES}; sleep 0.02; cat
            echo harm >>tree/kept; sleep 0.02; seq {LINES}; exit {status}"
        );
        if random.u8(..10) == 0 {
            world.relay().cut_after(random.u64(..3000));
        }
        let (is_over, raced_before) = (&AtomicBool::new(false), raced.load(SeqCst));
        let mut command = world.crabbox(&["run", "--stdin", "--shell", &script]);
        command.stdin(File::open(&input).unwrap()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let run = command.spawn().unwrap();
        let (output, may_be_gone) = thread::scope(|scope| {
            scope.spawn(|| {
                while !is_over.load(SeqCst) {
                    fs::write(world.root.join("draft"), (raced.load(SeqCst) + 1).to_string()).unwrap();
                    fs::rename(world.root.join("draft"), world.checkout.join("raced")).unwrap();
                    raced.fetch_add(1, SeqCst);
                    thread::sleep(Duration::from_millis(2));
                }
            });
            let striker =
                scope.spawn(|| strike(world, &mut random) | (random.bool() && strike(world, &mut random)));
            let output = run.wait_with_output().unwrap();
            is_over.store(true, SeqCst);
            (output, striker.join().unwrap())
        });

        let [stdout, stderr] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
        let context = format!("seed {seed}, round {round}, {}:\n{stderr}", output.status);
        let started = fs::read_to_string(&starts).unwrap_or_default();
        let started = started.lines().filter(|line| *line == round.to_string()).count();
        if may_be_gone && stderr.contains("runner gone") {
            assert!(
                started <= 1 && expected.starts_with(&stdout) && output.status.code() == Some(255),
                "{context}"
            );
            continue;
        }
        assert!(stdout == expected && started == 1 && output.status.code() == Some(status), "{context}");
        let seen: Vec<u64> =
            stderr.split("raced=").skip(1).filter_map(|it| it.split_once('.')?.0.parse().ok()).collect();
        assert!(matches!(seen[..], [seen] if seen >= raced_before), "{context}");
    }
}
