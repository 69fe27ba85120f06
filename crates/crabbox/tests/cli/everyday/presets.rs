//! Presets, profiles, and what runs before the command.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use crabbox_testkit::{Outcome, Runner};
use serde_json::json;

use super::crabbox;
use crate::config::write_user_file;
use crate::{on_every_runner, setting, world};

#[test]
fn any_value_stays_text_wherever_its_placeholder_stands() {
    let (world, mut random) = (world(Runner::Local), fastrand::Rng::with_seed(1));
    let words = r#"V={{v}} sh -c 'printf "[%s]" "$V" "$@"' - {{v}} a{{v}} "b {{v}}" 'c {{v}}'"#;
    let text = "# don't\nprintf '[%s]' \"$E\" {{v}} a{{v}} \"b {{v}}\" 'c {{v}}' \"$(printf %s. {{v}} '{{v}}')\" \"it's {{v}}\"";
    let presets = json!({ "words": { "command": words }, "text": { "command": text, "shell": true, "env": { "E": "{{v}}" } } });
    world.write(".crabbox.yaml", json!({ "presets": presets }).to_string());
    let pieces = [
        "&&",
        ";",
        "'",
        "\"",
        "\\",
        "$(echo x)",
        "`echo x`",
        "$HOME",
        "*",
        " ",
        "\n",
        "{{v}}",
        "é",
        "a",
        ">",
        "#",
        "-",
        ",",
    ];
    for round in 0..setting("CRABBOX_TEST_VALUES", 30) {
        let v: String = (0..round % 5).map(|_| pieces[random.usize(..pieces.len())]).collect();
        let printed =
            |preset| world.run(&["--preset", preset, "--preset-var", &format!("v={v}")]).success().stdout;
        let common = format!("[{v}][{v}][a{v}][b {v}][c {v}]");
        assert_eq!(printed("words"), common);
        assert_eq!(printed("text"), format!("{common}[{v}.{v}.][it's {v}]"));
    }
}

#[test]
fn only_a_presets_own_unquoted_words_are_syntax() {
    let world = world(Runner::Local);
    world.write(
        ".crabbox.yaml",
        r#"presets:
  chain: {command: "echo '&&' \\; {{a}} && echo {{scenario}} {{b}} {{.Name}}"}
  alone: {command: "{{a}}"}
  first: {command: "{{a}} true"}
  open: {command: "echo 'a"}
  document: {shell: true, command: "cat <<'END'\n{{a}}\nEND"}
"#,
    );
    let run = |preset, values| world.run(&["--preset", preset, "--preset-var", values, "--scenario", "s"]);
    assert_eq!(run("chain", "a=|,b=1,2").success().stdout, "&& ; |\ns 1,2 {{.Name}}\n");
    assert_eq!(run("alone", "a=echo ran").fails(127, "not found").stdout, "");
    run("first", "a=B=1").fails(127, "B=1");
    assert_eq!(run("document", "a=plain").success().stdout, "plain\n");
    run("document", "a=two words").fails(2, "cannot keep");
    run("chain", "a=1").fails(2, "--preset-var b=VALUE");
    run("chain", "nameless").fails(2, "name=value");
    run("open", "a=1").fails(2, "never closes");
    run("chian", "a=1").fails(2, "did you mean chain?");
    world.run(&["--proof-template", "absent", "--", "true"]).fails(2, "proof");
}

#[test]
fn a_profile_adds_variables_and_hides_presets() {
    let world = world(Runner::Ssh);
    world.write("values.env", "D=file\n");
    world.write(
        ".crabbox.yaml",
        "presets: {show: {command: echo top}}
profiles:
  ci:
    env: {A: profile, B: profile, CRABBOX_SLUG: mine, allow: [A, D, OWN_*]}
    presets:
      show: {shell: true, command: echo $A $B $D $OWN_1 $CRABBOX_SLUG, env: {B: ' 1.10', D: preset}}
",
    );
    let show = |variables: &[(&str, &str)]| {
        let mut command = world.crabbox(&["run", "--preset", "show", "--env-from-profile", "values.env"]);
        Outcome::of(command.envs([("A", "own"), ("OWN_1", "own")]).envs(variables.to_vec())).success().stdout
    };
    assert_eq!(show(&[]), "top\n");
    assert_eq!(show(&[("CRABBOX_PROFILE", "only-a-label")]), "top\n");
    assert_eq!(show(&[("CRABBOX_PROFILE", "ci")]), "profile 1.10 file own 127-0-0-1\n");
    assert_eq!(
        show(&[("CRABBOX_PROFILE", "ci"), ("CRABBOX_ENV_ALLOW", "CI")]),
        "profile 1.10 preset 127-0-0-1\n"
    );
    let watched = crabbox(&world, &["watch", "--idle-exit", "1ms", "--profile", "ci", "--preset", "show"]);
    assert_eq!(watched.success().stdout, "profile 1.10 preset 127-0-0-1\n");
}

#[test]
fn a_repositorys_profile_needs_approval_on_this_machine() {
    let world = world(Runner::Local);
    write_user_file(&world, "profiles: {default: {env: {MINE: a}}}");
    world.run(&["--", "true"]).success();
    for (profile, key) in [
        ("env: {BASH_ENV: ./a}", "env"),
        ("env: {BASH_ENV: ./b}", "env"),
        ("doctor: {enabled: true}", "doctor.enabled"),
    ] {
        world.write(".crabbox.yaml", format!("profiles: {{default: {{{profile}}}}}"));
        world.run(&["--", "true"]).fails(2, &format!("profiles.default.{key}"));
        crabbox(&world, &["config", "trust"]).success();
        world.run(&["--", "true"]).success();
    }
}

#[test]
fn the_preflight_reports_on_stderr_and_stops_nothing() {
    on_every_runner(|world| {
        world.write(".crabbox.yaml", "run: {preflightTools: [Git, absent-tool, pwsh, sh]}");
        let outcome = world.run(&["--preflight", "--", "echo", "ran"]).success();
        assert_eq!(outcome.stdout, "ran\n");
        for line in ["workspace=raw", "cwd=/", "git=git version", "absent-tool=missing", "sh=/"] {
            assert!(outcome.stderr.contains(&format!("remote preflight {line}")), "{outcome:?}");
        }
        let synced = world.run(&["--sync-only", "--preflight-tools", "tar"]).success();
        assert_eq!(synced.stdout, format!("synced {}\n", world.sync().display()));
        assert!(synced.stderr.contains("preflight tar=") && !synced.stderr.contains("git="), "{synced:?}");
        world.run(&["--preflight-tools", "./a", "--", "true"]).fails(2, "not the name of a tool");
    });
}

#[test]
fn the_profiles_doctor_keeps_the_command_from_a_runner_that_falls_short() {
    on_every_runner(|world| {
        world.write("bin/node", "#!/bin/sh\necho v22.1.0\n");
        world.write(
            "bin/docker",
            "#!/bin/sh\n[ $1 = compose ] && echo v2 && exit\nprintf '\\nno daemon\\n'; exit 1\n",
        );
        world.sh("chmod +x bin/*");
        let run = |checks: &str| {
            let env = "{PATH: 'bin:/usr/bin:/bin'}";
            write_user_file(
                world,
                &format!("profiles: {{default: {{env: {env}, doctor: {{enabled: true, {checks}}}}}}}"),
            );
            world.run(&["--", "echo", "ran"])
        };
        assert_eq!(run("tools: [git, node], nodeMajor: 22").success().stdout, "ran\n");
        run("requireCompose: true").success();
        run("requireDocker: true").fails(7, "failed  docker-daemon    no daemon");
        assert_eq!(run("nodeMajor: 2").fails(7, "got=v22.1.0 want_major=2").stdout, "");
        let short = run("tools: [git, absent-tool], minDiskGB: 99999999");
        assert_eq!(short.fails(7, "image_prereq_missing: absent-tool disk\n").stdout, "");
    });
}

#[test]
fn doctor_tries_a_lease_with_the_profiles_checks() {
    let world = world(Runner::Local);
    write_user_file(&world, "profiles: {strict: {doctor: {enabled: true, tools: [absent-tool]}}}");
    assert!(crabbox(&world, &["doctor", "--id", "local"]).success().stdout.contains("local runs commands"));
    crabbox(&world, &["doctor", "--id", "local", "--profile", "strict"]).fails(1, "failed  absent-tool");
}

#[test]
fn only_an_env_helper_leaves_values_on_the_runner() {
    on_every_runner(|world| {
        world.write("../values.env", "TOKEN=\"it's $(x)\"\nOTHER=b\n");
        let run = |name, allowed| {
            world.run(&[
                "--env-from-profile",
                "../values.env",
                "--allow-env",
                allowed,
                "--env-helper",
                name,
                "true",
            ])
        };
        run("../a", "TOKEN").fails(2, "plain name");
        run("live", "ABSENT").fails(2, "no variable");
        assert!(!run("live", "TOKEN").success().stderr.contains("it's"));
        let later = r#"echo "[$TOKEN]"; .crabbox/env/live printenv TOKEN OTHER; git status --porcelain"#;
        assert_eq!(world.remote(later), "[]\nit's $(x)\n");
        let file = world.sync().join(".crabbox/env/live.env");
        assert_eq!(fs::metadata(file).unwrap().permissions().mode() & 0o777, 0o600);

        world.remote("rm -r .crabbox; mkdir elsewhere; ln -s elsewhere .crabbox");
        run("live", "TOKEN").fails(7, "not a link");
    });
}
