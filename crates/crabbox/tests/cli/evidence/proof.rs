//! Proofs, receipts and timing records.

use crabbox_testkit::Runner;
use serde_json::Value;

use super::{crabbox, json};
use crate::world;

#[test]
fn a_receipt_names_the_tree_and_the_output_and_fails_once_it_is_changed() {
    let world = world(Runner::Ssh);
    world.write("file", "content");
    let timing = world.run(&["--attest", "../receipt", "--timing-json", "cat <file"]).success().timing();
    let verdict = json(&world, &["verify", "../receipt"]);
    assert!(verdict["ok"] == true && verdict["treeDigest"] == timing["treeDigest"].as_str().unwrap());
    assert!(world.sh("cat ../receipt").contains(&world.sh("sha256sum file")[..64]));
    world.run(&["--attest", "../second", "true"]).success();
    assert_eq!(json(&world, &["verify", "../second"])["signer"], verdict["signer"]);
    assert_eq!(world.sh(r#"find "$XDG_CONFIG_HOME/crabbox/attest" -perm /077"#), "");

    world.sh("sed 's/cat </cut </' ../receipt >changed; echo '[]' >none");
    assert!(
        crabbox(&world, &["verify", "changed"])
            .fails(1, "")
            .stdout
            .starts_with("FAIL changed signer=sha256:")
    );
    crabbox(&world, &["verify", "none"]).fails(2, "malformed receipt");
    world.run(&["--attest", "../third", "false"]).fails(1, "");
    assert!(!world.root.join("third").exists());
}

#[test]
fn a_receipt_that_go_has_encoded_and_signed_verifies() {
    let world = world(Runner::Local);
    world.write("receipt", include_str!("go-receipt.json"));
    assert!(
        crabbox(&world, &["verify", "receipt"]).success().stdout.starts_with("PASS receipt signer=sha256:")
    );
}

#[test]
fn a_proof_shows_the_command_its_output_and_its_files() {
    let world = world(Runner::Local);
    world
        .run(&["--emit-proof", "proof.md", "--download", "made=got", "echo '```' | tee made"])
        .fails(0, "kind=proof");
    let proof = world.sh("cat proof.md");
    for part in [
        "## Real behavior proof\n",
        "````sh\necho '```' | tee made\n````",
        "````text\n```\n````",
        "evidence: `got`\n",
    ] {
        assert!(proof.contains(part), "{proof}");
    }
}

#[test]
fn each_run_adds_a_line_to_the_timing_record() {
    let world = world(Runner::Local);
    for (place, command) in [("default", "true"), ("off", "true"), ("default", "false")] {
        world.run(&["--timing-record", place, command]);
    }
    let lines = world.sh(r#"! test -e off && cat "$XDG_STATE_HOME/crabbox/timings.jsonl""#);
    let status = |line| serde_json::from_str::<Value>(line).unwrap()["timing"]["exitCode"].clone();
    assert_eq!(lines.lines().map(status).collect::<Vec<_>>(), [0, 1]);
}

#[test]
fn a_preset_and_a_job_bring_their_evidence() {
    let world = world(Runner::Local);
    world.write(
        ".crabbox.yaml",
        "presets: {qa: {command: 'touch {{scenario}}.png', artifactGlobs: ['{{scenario}}.png'], proofTemplate: t}}\n\
         proofTemplates: {t: {behaviorAddressed: '{{scenario}} on {{provider}}'}}\n\
         jobs: {j: {command: echo made >out, shell: true, label: nightly, downloads: [out=got/out], requiredArtifacts: [out]}}",
    );
    world.run(&["--preset", "qa", "--scenario", "login", "--emit-proof", "../proof.md"]).success();
    assert!(world.sh("cat ../proof.md").contains("Behavior addressed: login on local\n"));
    assert_eq!(world.sh("tar -tzf .crabbox/runs/*/*.tgz"), "login.png\n");

    crabbox(&world, &["job", "run", "j"]).success();
    assert_eq!(world.sh("cat got/out"), "made\n");
    assert_eq!(json(&world, &["history"])[0]["label"], "nightly");
}

#[test]
fn a_proof_holds_no_secret_and_does_not_outlive_a_failed_run() {
    let world = world(Runner::Local);
    world.write("script", r"printf 'super\033[31msecret\n'; exit $1");
    let run = |status| {
        let mut run =
            world.crabbox(&["run", "--allow-env=T", "--emit-proof=../proof", "--script=script", status]);
        crabbox_testkit::Outcome::of(run.env("T", "supersecret"))
    };
    run("0").success();
    let (proof, sum) = (world.sh("cat ../proof"), world.sh("sha256sum script"));
    assert!(proof.contains("\n***\n") && proof.contains(&sum[..64]), "{proof}");
    run("1").fails(1, "");
    assert!(!world.root.join("proof").exists());
}
