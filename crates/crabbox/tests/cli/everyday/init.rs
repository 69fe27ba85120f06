use crabbox_testkit::Runner;

use super::crabbox;
use crate::world;

#[test]
fn init_writes_a_config_that_loads_and_replaces_nothing_unasked() {
    let world = world(Runner::Local);
    world.write(".agents/skills/crabbox/SKILL.md", "mine");
    crabbox(&world, &["init"]).fails(2, "--force");
    assert_eq!(world.sh("cat .agents/skills/crabbox/SKILL.md; ! test -e .crabbox.yaml"), "mine");

    world.write(".crabbox.yaml", "broken: [");
    assert_eq!(crabbox(&world, &["init", "--force"]).success().stdout.matches("wrote /").count(), 2);
    assert_eq!(crabbox(&world, &["config", "show"]).success().stderr, "");
    assert!(world.sh("cat .agents/skills/crabbox/SKILL.md").starts_with("---\nname: crabbox\n"));
}

#[test]
fn init_writes_only_inside_the_checkout() {
    let world = world(Runner::Local);
    world.sh("ln -s ../outside .crabbox.yaml; ln -s .. up");
    for config in [".crabbox.yaml", "../a.yaml", "up/a.yaml", ".git/config", ""] {
        crabbox(&world, &["init", "--force", "--config", config]).fails(2, "");
    }
    crabbox(&world, &["init", "--config", "a.yaml", "--skill", "SKILL.md"]).fails(2, "crabbox/SKILL.md");
    assert_eq!(world.sh("ls -A . ..  | grep -c -e outside -e a.yaml -e agents || true"), "0\n");
}

#[test]
fn the_detected_job_runs_the_checkouts_tests() {
    let world = world(Runner::Local);
    world.write("Makefile", "test:\n\t@echo made\n");
    world.write("package.json", r#"{"scripts": {"test": "echo \"Error: no test specified\" && exit 1"}}"#);
    let detect = || {
        crabbox(&world, &["init", "--detect", "--force"]).success();
        crabbox(&world, &["job", "run", "--dry-run", "detected"]).success().stdout
    };
    assert!(detect().ends_with("--shell -- 'make test'\n"));

    world.write("Cargo.toml", "");
    world.write("member/Cargo.toml", "");
    world.write("it's: #web/package.json", r#"{"scripts": {"check": "tsc"}}"#);
    world.write("it's: #web/pnpm-lock.yaml", "");
    world.write("../bin/pnpm", "#!/bin/sh\necho \"${0##*/} $1 in ${PWD##*/}\"\n");
    world.sh(
        "chmod +x ../bin/pnpm; cp ../bin/pnpm ../bin/cargo; echo \"PATH=$PWD/../bin:\\$PATH\" >~/.profile",
    );
    detect();
    assert_eq!(
        crabbox(&world, &["job", "run", "detected"]).success().stdout,
        "pnpm install in it's: #web\npnpm run in it's: #web\ncargo test in checkout\n"
    );
}
