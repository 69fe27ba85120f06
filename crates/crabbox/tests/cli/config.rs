//! Settings: their layers, the files that people write, and what a repository may decide.

use std::fs;

use crabbox_testkit::{Outcome, Runner, World};
use serde_json::{Value, json};

use crate::world;

pub fn show(world: &World) -> Outcome {
    Outcome::of(&mut world.crabbox(&["config", "show"]))
}

pub fn write_user_file(world: &World, text: &str) {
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
        &format!("---\n{clean}---\n"),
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
        ("sync:\n  exlude: [a]\n", "line 2: unknown key sync.exlude\nhint: did you mean sync.exclude"),
        ("sync.exlude: [a]\n", "did you mean sync.exclude"),
        ("sync:\nexclude: [a]\n", "did you mean sync.exclude"),
        ("sync:\n  delete: perhaps\n", "sync.delete"),
        (
            "jobs:\n  a:\n    comand: b\n",
            "line 3: unknown key jobs.a.comand\nhint: did you mean jobs.a.command",
        ),
        ("jobs: {a: {stop: alwys}}", "did you mean always"),
        ("jobs:\n  a: make\n", "line 2"),
        ("x-a: &a\n  ttl: 5\njobs: {b: {<<: *a}}", "line 2: jobs.b.ttl"),
        ("profiles: {a: {presets: {b: {shel: true}}}}", "profiles.a.presets.b.shell"),
        ("profiles: {a: {doctor: {minDiskGB: 5GB}}}", "profiles.a.doctor.minDiskGB"),
        ("presets: {a: {env: {A-B: c}}}", "presets.a.env.A-B"),
        ("presets: {a: {command: \"b\\0\"}}", "NUL"),
        ("sync:\n  exclude:\n  - a\n  - !b\n", "sync.exclude takes a list"),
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

fn show_json(world: &World, flags: &[&str]) -> Value {
    let shown = Outcome::of(world.crabbox(&["config", "show", "--json"]).args(flags)).success();
    serde_json::from_str(&shown.stdout).unwrap()
}

#[test]
fn keys_of_the_original_are_no_typos_and_warn_only_where_a_run_differs() {
    let world = world(Runner::Local);
    let quiet = "coder: {template: a}\ntart: {cpus: 2}\naws: {region: b}\ncache: {volumes: []}\ndesktop: false\n\
                 capacity: {strategy: c}\nbroker: {token: d}\njobs: {e: {hydrate: {actions: true, waitTimeout: 1m}}}\n";
    world.write(".crabbox.yaml", quiet);
    assert_eq!(show(&world).success().stderr, "");
    world.write(".crabbox.yaml", format!("{quiet}actions: {{workflow: f, job: g}}\ncode: true\n"));
    let warnings = show(&world).success().stderr;
    assert!(warnings.lines().count() == 1 && warnings.ends_with(": actions.workflow, code\n"), "{warnings}");
}

#[test]
fn any_one_slip_in_a_long_key_is_caught() {
    let (world, mut random) = (world(Runner::Local), fastrand::Rng::with_seed(1));
    let keys =
        [("sync: {@: [a]}", "exclude"), ("jobs: {a: {@: [b]}}", "downloads"), ("@: {a: {}}", "presets")];
    for _ in 0..crate::setting("CRABBOX_TEST_SLIPS", 40) {
        let (template, key) = keys[random.usize(..keys.len())];
        let (mut typed, at) = (key.as_bytes().to_vec(), random.usize(..key.len() - 1));
        match random.u8(..4) {
            0 => _ = typed.remove(at),
            1 => typed.insert(at, b'q'),
            2 => typed[at] = b'q',
            _ => typed.swap(at, at + 1),
        }
        world.write(".crabbox.yaml", template.replace('@', str::from_utf8(&typed).unwrap()));
        show(&world).fails(2, &format!("{key}?"));
    }
}

#[test]
fn hundreds_of_jobs_may_share_an_anchor_but_aliases_cannot_explode() {
    let world = world(Runner::Local);
    let jobs: String =
        (0..300).map(|number| format!("  j{number}: {{<<: *base, label: l{number}}}\n")).collect();
    world.write(".crabbox.yaml", format!("jobs:\n  base: &base {{command: make, label: none}}\n{jobs}"));
    let last = &show_json(&world, &[])["jobs"]["j299"];
    assert_eq!([&last["command"], &last["label"]], ["make", "l299"]);

    let level = |number| format!("x-{number}: &a{number} [{}]\n", format!("*a{},", number - 1).repeat(9));
    world.write(".crabbox.yaml", String::from("x-0: &a0 [a]\n") + &(1..12).map(level).collect::<String>());
    show(&world).fails(2, ".crabbox.yaml");
    world.sh("rm .crabbox.yaml; mkfifo .crabbox.yaml");
    show(&world).fails(2, "not a regular file");
}

#[test]
fn entries_merge_by_name_and_field() {
    let world = world(Runner::Local);
    write_user_file(
        &world,
        "jobs: {a: {command: mine, shell: true, junit: [x]}, b: {command: other}}\n\
         profiles: {p: {env: {A: 1, allow: [U]}}}\nproofTemplates: {t: {exactSteps: steps, notTested: old}}",
    );
    world.write(
        ".crabbox.yaml",
        "jobs: {a: {shell: false, junit: [y], command: ''}}\n\
         profiles: {p: {env: {B: 2}, envAllow: [R]}}\nproofTemplates: {t: {notTested: new}}",
    );
    let shown = show_json(&world, &["--profile", "p"]);
    let (job, template) = (&shown["jobs"]["a"], &shown["proofTemplates"]["t"]);
    assert_eq!(json!([job["command"], job["shell"], job["junit"]]), json!(["mine", false, ["y"]]));
    assert_eq!(shown["jobs"]["b"]["command"], "other");
    assert_eq!([&template["exactSteps"], &template["notTested"]], ["steps", "new"]);
    assert_eq!(shown["profiles"]["p"]["env"], json!({ "A": "<hidden>", "B": "<hidden>" }));
    assert_eq!(shown["profiles"]["p"]["envAllow"], json!(["U", "R"]));
    assert_eq!(shown["sources"]["jobs.a.command"]["kind"], "user_config");
    assert_eq!(shown["sources"]["jobs.a.shell"]["kind"], "repo_config");
}

#[test]
fn show_has_the_fields_that_scripts_read_and_no_secret() {
    let world = world(Runner::Local);
    assert_eq!(show_json(&world, &[])["providerSelected"], false);
    write_user_file(
        &world,
        "ssh: {port: 2200}\nbroker: {token: hush}\nexternal: {config: {token: hush}}\n\
         profiles: {p: {env: {TOKEN: hush}, presets: {q: {env: {KEY: a=hush}}}}}",
    );
    let shown = show_json(&world, &["--provider", "ssh"]);
    for (place, value) in [
        ("/provider", json!("ssh")),
        ("/providerSelected", json!(true)),
        ("/providerSource", json!("flag")),
        ("/profile", json!("default")),
        ("/sshPort", json!("2200")),
        ("/sync/delete", json!(true)),
        ("/sync/timeout", json!("15m0s")),
        ("/sync/warnFiles", json!(50000)),
    ] {
        assert_eq!(shown.pointer(place), Some(&value), "{place}");
    }
    let text = show(&world).success();
    assert!(!format!("{shown}{}{}", text.stdout, text.stderr).contains("hush"));
}

#[test]
fn the_schema_is_the_one_in_the_docs() {
    let printed = Outcome::of(&mut world(Runner::Local).crabbox(&["config", "schema"])).success().stdout;
    assert!(printed == include_str!("../../../../docs/crabbox.schema.json"));
}
