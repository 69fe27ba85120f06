//! Settings: their layers, the files that people write, and what a repository may decide.

use std::fs;

use crabbox_testkit::{Outcome, Runner, World};

use crate::world;

fn show(world: &World) -> Outcome {
    Outcome::of(&mut world.crabbox(&["config", "show"]))
}

fn write_user_file(world: &World, text: &str) {
    let path = Outcome::of(&mut world.crabbox(&["config", "path"])).success().stdout;
    let path = std::path::Path::new(path.trim());
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    fs::write(path, text).unwrap();
}

#[test]
fn each_layer_beats_the_weaker_ones_and_is_named() {
    let world = world(Runner::Local);
    let warn_files = |variable: &str| {
        let mut command = world.crabbox(&["config", "show"]);
        command.current_dir(world.checkout.join("deep")).env("CRABBOX_SYNC_WARN_FILES", variable);
        let shown = Outcome::of(&mut command).success().stdout;
        let line = shown.lines().find_map(|line| line.strip_prefix("sync.warnFiles=")).unwrap();
        line.replace(world.root.to_str().unwrap(), "")
    };
    world.write("deep/file", "");
    assert_eq!(warn_files(""), "50000 (default)");
    write_user_file(&world, "sync: {warnFiles: 1}");
    assert_eq!(warn_files(""), "1 (/home/.config/crabbox/config.yaml)");
    world.write("crabbox.yaml", "sync: {warnFiles: 2}");
    assert_eq!(warn_files(""), "2 (/checkout/crabbox.yaml)");
    world.write(".crabbox.yaml", "sync: {warnFiles: 3}");
    assert_eq!(warn_files(""), "3 (/checkout/.crabbox.yaml)");
    assert_eq!(warn_files("4"), "4 (CRABBOX_SYNC_WARN_FILES)");

    let mut flagged = world.crabbox(&["run", "--provider", "local", "--", "true"]);
    Outcome::of(flagged.env("CRABBOX_PROVIDER", "ssh")).success();
}

#[test]
fn files_read_the_same_however_they_are_saved() {
    let world = world(Runner::Local);
    let defaults = show(&world).success().stdout;
    for empty in ["", "\n", "# nothing\n", "---\n", "sync:\nenv:\n  allow:\n", "\u{feff}"] {
        world.write(".crabbox.yaml", empty);
        assert_eq!(show(&world).success().stdout, defaults, "{empty:?}");
    }
    let clean = "static:\n  port: \"22\"\nsync:\n  delete: false\n  baseRef: \"1.10\"\n  exclude: [a]\n";
    world.write(".crabbox.yaml", clean);
    let expected = show(&world).success().stdout;
    assert!(expected.contains("sync.baseRef=1.10 "));
    for variant in [
        &format!("\u{feff}{}", clean.replace('\n', "\r\n")),
        "x-s: &s {delete: No, baseRef: 1.10}\nstatic: {port: 22}\nsync:\n  <<: *s\n  excludes:\n  - >-\n    a\n",
    ] {
        world.write(".crabbox.yaml", variant);
        assert_eq!(show(&world).success().stdout, expected, "{variant:?}");
    }
}

#[test]
fn a_mistake_is_an_error_and_an_unknown_key_a_warning() {
    let world = world(Runner::Local);
    for (text, complaint) in [
        ("sync:\n  exlude: [a]\n", "did you mean sync.exclude"),
        ("sync.exlude: [a]\n", "did you mean sync.exclude"),
        ("sync:\nexclude: [a]\n", "did you mean sync.exclude"),
        ("sync:\n  delete: perhaps\n", "sync.delete"),
        ("sync: [\n", ".crabbox.yaml"),
        ("sync:\n  exclude: 3\n", "line 2"),
    ] {
        world.write(".crabbox.yaml", text);
        show(&world).fails(2, complaint);
    }
    world.sh("mv .crabbox.yaml .crabbox.yml");
    show(&world).fails(2, "rename it");
    world.write(".crabbox.yaml", "somethingElse: {a: 1}\n");
    assert!(show(&world).success().stderr.contains("somethingElse"));
}

#[test]
fn the_brokers_provider_beats_the_top_level_one() {
    let world = world(Runner::Local);
    write_user_file(&world, "broker: {provider: ssh}\nprovider: local\n");
    assert!(show(&world).success().stdout.contains("provider=ssh "));
}

#[test]
fn a_repository_needs_approval_for_exactly_the_values_it_names() {
    let world = world(Runner::Local);
    world.write(".crabbox.yaml", "provider: local\n");
    world.run(&["--", "true"]).fails(2, "crabbox config trust");
    Outcome::of(&mut world.crabbox(&["config", "trust"])).success();
    world.run(&["--", "true"]).success();

    world.write(".crabbox.yaml", "provider: ssh\nstatic: {host: 127.0.0.1, port: 1}\n");
    world.run(&["--", "true"]).fails(2, "static.host");
    let mut trusting = world.crabbox(&["run", "--", "true"]);
    Outcome::of(trusting.env("CRABBOX_TRUST_REPO_CONFIG", "1")).fails(5, "127.0.0.1:1");
}

#[test]
fn a_provider_that_is_missing_never_falls_back_to_this_machine() {
    let world = world(Runner::Local);
    world.write(".crabbox.yaml", "provider: nowhere\n");
    assert_eq!(world.run(&["--", "echo", "ran"]).fails(2, "nowhere").stdout, "");
}

#[test]
fn help_and_version_exit_as_scripts_expect() {
    let world = world(Runner::Local);
    Outcome::of(&mut world.crabbox(&[])).fails(2, "sync-plan");
    for words in [&["-h"][..], &["help", "run"], &["config"], &["-v"], &["--version"], &["version"]] {
        assert!(Outcome::of(&mut world.crabbox(words)).success().stdout.contains("crabbox"), "{words:?}");
    }
}
