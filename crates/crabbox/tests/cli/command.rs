//! What the command is given and what comes back: words, scripts, variables, streams and status.

use std::fs::{self, File};
use std::process::Command;

use crabbox_testkit::{Outcome, Runner, World};

use crate::{CRABBOX, on_every_runner, world};

fn stdout(world: &World, args: &[&str]) -> String {
    world.run(args).success().stdout
}

fn with_input(world: &World, args: &[&str], input: impl AsRef<[u8]>) -> Command {
    let path = world.root.join("input");
    fs::write(&path, input).unwrap();
    let mut command = world.crabbox(&[&["run"], args].concat());
    command.stdin(File::open(path).unwrap());
    command
}

fn noise(length: usize) -> Vec<u8> {
    let mut bytes = vec![0; length];
    fastrand::Rng::with_seed(1).fill(&mut bytes);
    bytes
}

/// Puts `text` in these files in the home of the runner's login.
fn write_startup_files(world: &World, names: &[&str], text: &str) {
    let script = r#"cd "$0" && text=$1 && shift && for name; do
        mkdir -p "$(dirname "$name")" && printf '%s\n' "$text" >"$name"; done"#;
    let home = world.runner_home().to_str().unwrap();
    world.run(&[&["--", "sh", "-c", script, home, text], names].concat()).success();
}

#[test]
fn several_words_arrive_as_they_are() {
    let words =
        ["a b", "", "$HOME", "*", "it's", "\"", "\\", "two\nlines", "!", "~", "2>&1", "&", "é", "--tty"];
    on_every_runner(|world| {
        let printed = stdout(world, &[&["--", "printf", "[%s]"], &words[..]].concat());
        assert_eq!(printed, words.map(|word| format!("[{word}]")).concat());
        assert_eq!(stdout(world, &["printf", "%s", "--shell"]), "--shell");
    });
}

#[test]
fn shell_text_is_the_shell_flag_or_one_word_that_looks_like_it() {
    let world = world(Runner::Local);
    assert_eq!(stdout(&world, &["--shell", "--", "echo", "$((1", "+", "2))", "'a", "b'"]), "3 a b\n");
    assert_eq!(stdout(&world, &["--", "echo one && echo two"]), "one\ntwo\n");
    assert_eq!(stdout(&world, &["--shell", "[[ -n $BASH_VERSION ]] && echo bash # comment"]), "bash\n");
    world.sh("printf '#!/bin/sh\\necho literal' >'{a,b}?' && chmod +x ./*");
    assert_eq!(stdout(&world, &["--", "./{a,b}?"]), "literal\n");
}

#[test]
fn operators_and_assignments_stay_live_among_quoted_words() {
    let world = world(Runner::Local);
    let words =
        ["--", "A=$x y", "printenv", "A", "&&", "B=*", "printenv", "B", ";", "echo", "C=$d", "|", "cat"];
    assert_eq!(stdout(&world, &words), "$x y\n*\nC=$d\n");
    assert_eq!(stdout(&world, &["--", "echo", "a  b", ">", "a file", "&&", "cat", "<", "a file"]), "a  b\n");
}

#[test]
fn a_semicolon_that_ends_exec_stays_an_argument() {
    let world = world(Runner::Local);
    world.write("found", "");
    let find = ["--", "find", "found", "-exec", "echo", "{}", ";"];
    assert_eq!(stdout(&world, &find), "found\n");
    assert_eq!(stdout(&world, &[&find[..], &[";", "echo", "next"]].concat()), "found\nnext\n");
}

#[test]
fn a_script_gets_its_arguments_and_leaves_git_status_alone() {
    on_every_runner(|world| {
        let path = world.root.join("my script");
        let run = |text: &str| {
            fs::write(&path, text).unwrap();
            world.run(&["--script", path.to_str().unwrap(), "--", "a b", "&&"])
        };
        let outcome = run("[[ -x $0 ]] && printf '[%s]' \"$@\"; git status --porcelain; exit 3");
        assert_eq!((outcome.code, &*outcome.stdout), (3, "[a b][&&]"), "{}", outcome.stderr);
        assert_eq!(run("#!/bin/echo\n").success().stdout.split_once("-my").unwrap().1, " script a b &&\n");
        let long = format!("# {}\necho \"$1\"; cat", "long ".repeat(60_000));
        assert_eq!(
            Outcome::of(&mut with_input(world, &["--script-stdin", "--", "x"], long)).success().stdout,
            "x\n"
        );
    });
}

#[test]
fn a_script_saved_on_windows_runs() {
    let world = world(Runner::Local);
    for first_line in ["#!/bin/sh\r\n", ""] {
        let script = format!("\u{feff}{first_line}if true; then\r\n  echo fine\r\nfi\r\n");
        assert_eq!(
            Outcome::of(&mut with_input(&world, &["--script-stdin"], script)).success().stdout,
            "fine\n"
        );
    }
}

#[test]
fn the_command_has_the_login_environment_and_none_of_its_chatter() {
    on_every_runner(|world| {
        write_startup_files(world, &[".bashrc"], "echo chatter; echo chatter >&2");
        let profile = "export GREETING=hello; printf chatter; echo chatter >&2; read -r line; cd /; set -eu";
        write_startup_files(world, &[".profile"], profile);
        world.write("file", "content\n");
        let args = ["--stdin", "--shell", "false; echo $GREETING $unset; cat file -"];
        let outcome = Outcome::of(&mut with_input(world, &args, "input\n")).success();
        assert_eq!(outcome.stdout, "hello\ncontent\ninput\n");
        assert!(!outcome.stderr.contains("chatter"), "{}", outcome.stderr);
    });
}

#[test]
fn login_files_that_never_return_are_skipped_with_a_warning() {
    on_every_runner(|world| {
        write_startup_files(world, &[".profile"], "exec sh");
        let outcome = world.run(&["--", "echo", "ran"]).success();
        assert_eq!(outcome.stdout, "ran\n");
        assert!(outcome.stderr.contains("login"), "{}", outcome.stderr);
    });
}

#[test]
fn a_chatty_fish_zsh_or_tcsh_login_does_no_harm() {
    for (shell, startup) in [("fish", ".config/fish/config.fish"), ("zsh", ".zshenv"), ("tcsh", ".tcshrc")] {
        for runner in [Runner::Ssh, Runner::Plain] {
            let world = World::with_login_shell(CRABBOX, runner, shell);
            write_startup_files(&world, &[startup], "echo chatter; sh -c 'echo chatter >&2'");
            world.write("file", "content");
            let outcome = world.run(&["--", "sh", "-c", "cat file; printf %s \"$0\"; exit 9", "!a\\\n'$b"]);
            assert_eq!((outcome.code, &*outcome.stdout), (9, "content!a\\\n'$b"), "{shell} {runner:?}");
            assert!(!outcome.stderr.contains("chatter"), "{shell} {runner:?}: {}", outcome.stderr);
        }
    }
}

#[test]
fn the_umask_is_the_usual_one_and_no_signal_is_ignored() {
    on_every_runner(|world| {
        let script =
            r#"umask; for s in HUP INT QUIT PIPE TERM; do ulimit -c 0; sh -c "kill -$s \$\$"; echo $?; done"#;
        let mut command = world.command("sh");
        command.args([
            "-c",
            "umask 022; trap '' HUP QUIT PIPE; exec \"$@\"",
            "sh",
            CRABBOX,
            "run",
            "--shell",
        ]);
        let printed = Outcome::of(command.arg(format!("trap : INT; {script}"))).success().stdout;
        let (umask, statuses) = printed.split_once('\n').unwrap();
        assert!(["0022", "0002"].contains(&umask), "{umask}");
        assert_eq!(statuses, "129\n130\n131\n141\n143\n");
    });
}

#[test]
fn stdout_carries_only_the_commands_bytes_and_stderr_stays_apart() {
    let (out, err) = ([&noise(3 << 20)[..], b"\r\n\x1e"].concat(), b"\xff\0\r\nno newline\x1e");
    on_every_runner(|world| {
        world.write("out", &out);
        world.write("err", err);
        let args = ["run", "--verbose", "--timing-json", "--shell", "cat err >&2; cat out"];
        let output = world.crabbox(&args).output().unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        assert!(output.stdout == out, "{} bytes came, of {}", output.stdout.len(), out.len());
        assert!(output.stderr.windows(err.len()).any(|window| window == err));
    });
}

#[test]
fn the_exit_status_is_the_commands_own() {
    on_every_runner(|world| {
        for (script, code) in
            [("exit 1", 1), ("exit 255", 255), ("kill -KILL $$", 137), ("no-such-program", 127)]
        {
            world.run(&["--shell", script]).fails(code, &format!("exit={code}"));
        }
        world.run(&["--", "no-such-program"]).fails(127, "no-such-program");
    });
}

#[test]
fn input_is_empty_unless_stdin_is_asked_for() {
    let input = noise(12 << 20);
    on_every_runner(|world| {
        let run = |args| Outcome::of(&mut with_input(world, args, &input)).success().raw_stdout;
        assert_eq!(run(&["--", "cat"]), b"");
        assert!(run(&["--stdin", "--", "cat"]) == input);
        assert_eq!(run(&["--stdin", "--", "head", "-c", "9"]), input[..9]);
    });
}

#[test]
fn the_command_starts_at_the_root_unless_cwd_names_a_folder() {
    on_every_runner(|world| {
        world.write("place", "root");
        world.write("a b/place", "inside");
        let mut from_inside = world.crabbox(&["run", "--", "cat", "place"]);
        assert_eq!(Outcome::of(from_inside.current_dir(world.checkout.join("a b"))).success().stdout, "root");
        assert_eq!(stdout(world, &["--cwd", "a b", "--", "cat", "place"]), "inside");
        let script = ["--cwd", "a b", "--script-stdin"];
        assert_eq!(Outcome::of(&mut with_input(world, &script, "cat place")).success().stdout, "inside");
        assert_eq!(
            world.run(&["--cwd", "missing", "--shell", "true; echo ran"]).fails(7, "missing").stdout,
            ""
        );
    });
}

#[test]
fn only_allowlisted_variables_travel() {
    on_every_runner(|world| {
        let script =
            r#"echo "$ONE|$APP_A|$APP_B|$FROM_FILE|$OTHER|$one|$ONES|${CRABBOX_LEASE_ID:+id}|$CRABBOX_SLUG""#;
        world.write(".crabbox.yaml", "env:\n  allow: [FROM_FILE]\n");
        let allow = ["run", "--allow-env", "ONE,APP_*", "--allow-env", "CRABBOX_SLUG"];
        let mut command = world.crabbox(&[&allow[..], &["--shell", script]].concat());
        command.envs(
            ["APP_A", "APP_B", "FROM_FILE", "OTHER", "one", "ONES", "CRABBOX_SLUG"].map(|name| (name, "x")),
        );
        let printed = Outcome::of(command.env("ONE", "it's\n$(two)")).success().stdout;
        let (values, slug) = printed.rsplit_once('|').unwrap();
        assert_eq!(values, "it's\n$(two)|x|x|x||||id");
        assert!(slug.trim().len() > 1, "{slug}");
        let mut everything = world.crabbox(&["run", "--allow-env", "*", "--", "printenv", "OTHER"]);
        assert_eq!(Outcome::of(everything.env("OTHER", "x")).stdout, "");
    });
}

#[test]
fn a_profile_gives_its_allowlisted_values() {
    let world = world(Runner::Local);
    let lines = [
        "\u{feff}V_A=plain",
        "# a comment",
        "",
        "export V_B=\"two words # kept\"",
        "V_C='$(not run)' # dropped",
        "V_D=a=b#c # dropped",
        "OTHER=unlisted",
    ];
    let path = world.root.join("profile");
    fs::write(&path, lines.join("\r\n")).unwrap();
    let script = r#"printf %s "$V_A|$V_B|$V_C|$V_D|$OTHER""#;
    let args = ["run", "--allow-env", "V_*", "--env-from-profile", path.to_str().unwrap(), "--shell", script];
    let outcome = Outcome::of(world.crabbox(&args).env("V_A", "overridden")).success();
    assert_eq!(outcome.stdout, "plain|two words # kept|$(not run)|a=b#c|");
}

#[test]
fn timing_json_is_one_line_of_stderr() {
    on_every_runner(|world| {
        let outcome = world.run(&["--timing-json", "--shell", "printf 'no newline' >&2; exit 4"]);
        let outcome = outcome.fails(4, "\nrun summary ");
        let lines: Vec<_> = outcome.stderr.lines().filter(|line| line.starts_with('{')).collect();
        let [line] = lines[..] else { panic!("{}", outcome.stderr) };
        let timing: serde_json::Value = serde_json::from_str(line).unwrap();
        assert_eq!(timing["exitCode"], 4);
        assert_eq!(timing["runStatus"], "failed");
        assert_eq!(timing["errorKind"], "command-exit");
        assert_eq!(timing["syncSkipped"], false);
        assert!(timing["provider"].is_string() && timing["leaseId"].is_string(), "{line}");
        for field in ["syncMs", "commandMs", "totalMs", "endToEndMs"] {
            assert!(timing[field].is_u64(), "{field} in {line}");
        }
    });
}

#[test]
fn a_request_that_makes_no_sense_is_refused_before_any_connection() {
    let world = world(Runner::Ssh);
    world.write("script", "true");
    world.write("empty", "");
    let refusals: &[(&[&str], &str)] = &[
        (&[], "command"),
        (&["--script", "script", "--script-stdin"], "--script-stdin"),
        (&["--script", "script", "--shell"], "--shell"),
        (&["--script-stdin", "--stdin"], "--stdin"),
        (&["--script", "empty"], "empty"),
        (&["--script", "missing"], "missing"),
        (&["--sync-only", "--no-sync"], "--no-sync"),
        (&["--sync-only", "--tty"], "--sync-only"),
        (&["--no-sync", "--full-resync", "--", "true"], "--full-resync"),
        (&["--timeout", "soon", "--", "true"], "soon"),
        (&["--cwd", "../outside", "--", "true"], "--cwd"),
        (&["--env-from-profile", "missing", "--", "true"], "missing"),
        (&["--no-such-flag", "--", "true"], "--no-such-flag"),
    ];
    for (args, reason) in refusals {
        assert_eq!(world.run(args).fails(2, reason).stdout, "");
        assert_eq!(world.relay().bytes_sent(), 0, "{args:?}");
    }
}
