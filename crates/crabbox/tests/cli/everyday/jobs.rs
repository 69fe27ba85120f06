use crabbox_testkit::{Outcome, Runner, World};
use serde_json::{Value, json};

use super::crabbox;
use crate::config::write_user_file;
use crate::world;

fn job(world: &World, words: &[&str]) -> Outcome {
    Outcome::of(world.crabbox(&["job", "run"]).args(words))
}

#[test]
fn a_job_runs_its_command_and_exits_with_its_status() {
    let world = world(Runner::Ssh);
    assert_eq!(crabbox(&world, &["job", "list"]).success().stdout, "no jobs configured\n");
    world.write("file", "synced\n");
    world.write(
        ".crabbox.yaml",
        "profiles: {ci: {env: {MODE: strict}}}
jobs:
  words: {command: echo 'a  b' $HOME && cat file}
  text:
    shell: true
    profile: ci
    stop: Never
    command: >
      echo \"$MODE\" &&
      exit 9
  sync: {syncOnly: true, provider: ssh}
",
    );
    assert_eq!(job(&world, &["words"]).success().stdout, "'a b' $HOME\nsynced\n");
    assert_eq!(job(&world, &["text"]).fails(9, "run summary").stdout, "strict\n");
    assert!(job(&world, &["sync"]).success().stdout.starts_with("synced /"));
    job(&world, &["txet"]).fails(2, "did you mean text?");
    assert_eq!(
        crabbox(&world, &["job", "list"]).success().stdout,
        "sync provider=ssh target=- hydrate_actions=false stop=auto\n\
         text provider=- target=- hydrate_actions=false stop=never\n\
         words provider=- target=- hydrate_actions=false stop=auto\n"
    );
    let listed: Value = serde_json::from_str(&crabbox(&world, &["job", "list", "--json"]).stdout).unwrap();
    assert_eq!([&listed[1]["name"], &listed[1]["profile"]], ["text", "ci"]);
}

#[test]
fn a_dry_run_prints_the_run_that_the_job_stands_for() {
    let world = world(Runner::Local);
    world.write("deep/file", "");
    world.write(
        ".crabbox.yaml",
        "jobs: {a: {command: make test, class: fast, ttl: 1h, checksum: true, stop: success, label: my run,
          junit: [r.xml], artifactGlobs: ['out/*'], requiredArtifacts: [out/a], downloads: [out/a=got/a]}}",
    );
    assert_eq!(
        job(&world, &["--dry-run", "a"]).success().stdout,
        "# job a\ncrabbox run --class fast --ttl 1h0m0s --checksum=true --stop-after success --label 'my run' \
         --junit r.xml --artifact-glob 'out/*' --require-artifact out/a --download out/a=got/a -- make test\n"
    );
    let mut below =
        world.crabbox(&["job", "run", "a", "-dry-run", "-json", "-stop=auto", "-id", "box", "-ttl", "2m"]);
    let plan = Outcome::of(below.current_dir(world.checkout.join("deep"))).success().stdout;
    let words = serde_json::from_str::<Value>(&plan).unwrap()["command"].as_array().unwrap().clone();
    for pair in [["--ttl", "2m"], ["--id", "box"], ["--download", "out/a=../got/a"]] {
        assert!(words.windows(2).any(|it| it == pair), "{plan}");
    }
    assert!(!words.contains(&json!("--stop-after")) && !words.contains(&json!("1h0m0s")), "{plan}");
}

#[test]
fn a_jobs_setting_beats_a_variable_and_yields_to_a_flag() {
    let world = world(Runner::Local);
    write_user_file(&world, "jobs: {here: {provider: local, command: echo ran}}");
    Outcome::of(world.crabbox(&["job", "run", "here"]).env("CRABBOX_PROVIDER", "nowhere")).success();
    job(&world, &["--provider", "nowhere", "here"]).fails(2, "nowhere");
}

#[test]
fn the_stop_policy_decides_whether_the_lease_stays() {
    let world = world(Runner::Local);
    world.write(".crabbox.yaml", "jobs: {fail: {command: 'false', stop: success}}");
    assert!(!job(&world, &["fail"]).fails(1, "exit=1").stderr.contains("lease cleanup"));
    job(&world, &["--stop", "failure", "fail"]).fails(1, "lease cleanup stopped=true policy=failure");
}

#[test]
fn a_job_that_cannot_do_its_work_is_refused() {
    let world = world(Runner::Local);
    for (fields, complaint) in [
        ("label: a", "nothing to run"),
        ("syncOnly: true, noSync: true", "both syncOnly and noSync"),
        ("command: a, desktop: true", "asks for desktop"),
        ("command: a, downloads: [b]", "remote=local"),
        ("command: echo ran, desktop: false, hydrate: {actions: true}", "--no-hydrate"),
    ] {
        world.write(".crabbox.yaml", format!("jobs: {{a: {{{fields}}}}}"));
        job(&world, &["a"]).fails(2, complaint);
    }
    assert_eq!(job(&world, &["--no-hydrate", "a"]).success().stdout, "ran\n");
}

#[test]
fn a_repositorys_job_needs_approval_to_choose_this_machine() {
    let world = world(Runner::Ssh);
    world.write(".crabbox.yaml", "jobs: {here: {provider: local, command: echo ran}}");
    assert_eq!(job(&world, &["here"]).fails(2, "crabbox config trust").stdout, "");
    assert!(crabbox(&world, &["config", "trust"]).success().stderr.contains("jobs.here.provider"));
    assert!(job(&world, &["here"]).success().stderr.contains("provider=local"));
    world.write(".crabbox.yaml", "jobs: {other: {provider: local, command: echo ran}}");
    job(&world, &["other"]).fails(2, "crabbox config trust");
}

#[test]
fn paths_that_a_repository_names_stay_inside_the_checkout() {
    let world = world(Runner::Local);
    world.sh("mkdir real; ln -s real inner; ln -s .. outer; ln -s ../absent dangling; ln -s .git store");
    let plan = |field: &str| {
        world.write(".crabbox.yaml", format!("jobs: {{a: {{command: b, {field}}}}}"));
        job(&world, &["--dry-run", "a"])
    };
    for local in
        ["../a", "/a", "~/a", "real/../../a", "outer/a", "dangling", ".git/hooks/a", "store/a", "new/.GIT/a"]
    {
        plan(&format!("downloads: ['a={local}']")).fails(2, "leaves the checkout");
    }
    for field in
        ["downloads: [../a=b]", "junit: ['a,/b']", "artifactGlobs: ['../*']", "requiredArtifacts: [/a]"]
    {
        plan(field).fails(2, "leaves the checkout");
    }
    plan("downloads: [a=inner/new/a]").success();
    write_user_file(&world, "jobs: {a: {downloads: [a=../mine]}}");
    plan("label: c").success();
}
