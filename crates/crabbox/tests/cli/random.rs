//! Random edits on both sides, after which the trees are equal. `CRABBOX_TEST_SEED` picks other edits.

use std::collections::BTreeSet;
use std::path::PathBuf;

use crabbox_testkit::{Runner, snapshot};
use fastrand::Rng;

use crate::world;

const ROUNDS: usize = 10;
/// Few names, so that edits collide. `a.b` and `a b` sort between `a` and `a/`.
const NAMES: [&str; 4] = ["a", "a.b", "a b", "c"];

/// `vacate PATH` leaves real folders up to the path and nothing at it, so no edit follows a link.
const FUNCTIONS: &str = r#"
folder() { [ "$1" = . ] || { folder "$(dirname "$1")"; [ -d "$1" ] && [ ! -L "$1" ] || { rm -f "$1"; mkdir "$1"; }; }; }
vacate() { folder "$(dirname "$1")"; rm -rf "$1"; }
is_file() { folder "$(dirname "$1")"; [ -f "$1" ] && [ ! -L "$1" ]; }
forge() { touch -r "$1" ../time; echo "$2" >"$1"; touch -r ../time "$1"; }
"#;

fn path(random: &mut Rng) -> String {
    let names: Vec<_> = (0..random.usize(1..=3)).map(|_| NAMES[random.usize(..NAMES.len())]).collect();
    names.join("/")
}

fn edit(random: &mut Rng) -> String {
    let (path, other, content) = (path(random), path(random), random.u8(10..100));
    match random.u8(..10) {
        0 => format!("vacate '{path}'"),
        1 => format!("vacate '{path}'; ln -s '{other}' '{path}'"),
        2 => format!("if is_file '{path}'; then chmod +x '{path}'; fi"),
        3 => format!(
            "if is_file '{path}'; then mv '{path}' ../moved; vacate '{other}'; mv ../moved '{other}'; fi"
        ),
        4 | 5 => format!("if is_file '{path}'; then forge '{path}' {content}; fi"),
        _ => format!("vacate '{path}'; echo {content} >'{path}'"),
    }
}

fn edits(random: &mut Rng) -> String {
    (0..random.usize(..14)).map(|_| edit(random) + "\n").collect()
}

fn trees_are_equal_after_random_edits(runner: Runner) {
    let seed = crate::setting("CRABBOX_TEST_SEED", 1);
    let (world, mut random) = (world(runner), Rng::with_seed(seed * 3 + runner as u64));
    let workspace = world.sync();
    let mut synced = BTreeSet::<PathBuf>::new();
    for round in 0..ROUNDS {
        let git =
            [":", ":", "git add -A", "git add -A; git commit -q --allow-empty -m edits"][random.usize(..4)];
        let (theirs, ours) =
            (edits(&mut random), [edits(&mut random), git.into(), edits(&mut random)].join("\n"));
        world.remote(&format!("set -e; {FUNCTIONS}{theirs}"));
        world.sh(&format!("{FUNCTIONS}{ours}"));

        // What the command made stays, unless it stands in the way of a synced path.
        let (checkout, mut expected) = (snapshot(&world.checkout), snapshot(&workspace));
        let collides =
            |path: &PathBuf| checkout.keys().any(|ours| ours.starts_with(path) || path.starts_with(ours));
        expected.retain(|path, _| !synced.contains(path) && !collides(path));
        synced = checkout.keys().cloned().collect();
        expected.extend(checkout);
        let found = snapshot(&world.sync());
        assert_eq!(found, expected, "seed {seed}, round {round}\nrunner:\n{theirs}\nlaptop:\n{ours}");
    }
}

#[test]
fn trees_are_equal_after_random_edits_locally() {
    trees_are_equal_after_random_edits(Runner::Local);
}

#[test]
fn trees_are_equal_after_random_edits_over_ssh() {
    trees_are_equal_after_random_edits(Runner::Ssh);
}

#[test]
fn trees_are_equal_after_random_edits_in_plain_mode() {
    trees_are_equal_after_random_edits(Runner::Plain);
}
