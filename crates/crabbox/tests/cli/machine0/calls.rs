//! How the CLI is called.

use std::time::{Duration, Instant};

use crabbox_testkit::{Fault, wait_until};

use super::Laptop;

const LIMITED: &str = "Rate limited. Please wait a moment and try again.";
const UNAVAILABLE: &str = "The cloud provider is temporarily unavailable. Please try again shortly.";

#[test]
fn reads_outlast_the_two_outages_with_one_warning() {
    let laptop = Laptop::warm();
    laptop.once(
        "ls",
        Fault::refusal(&format!(
            "Warning: using cached credentials, as you are not authenticated.\n{LIMITED}"
        )),
    );
    laptop
        .once("get", Fault::Instead(format!("echo 'cached credentials' >&2; echo '{UNAVAILABLE}'; exit 1")));
    let start = Instant::now();
    assert_eq!(laptop.ok("status dev").stderr.matches("warning").count(), 1);
    assert!(start.elapsed() >= Duration::from_secs(2) && laptop.take_calls().len() == 4);
    for (call, line) in
        [("sizes", "providers sizes machine0"), ("images ls", "checkpoint create dev --mode native")]
    {
        laptop.once(call, Fault::refusal(LIMITED));
        assert!(laptop.ok(line).stderr.contains("retrying every 1s"));
    }

    laptop.take_calls();
    laptop.once("ls", Fault::refusal("Rate limited."));
    laptop.tries("status dev").fails(5, "Rate limited.");
    assert_eq!(laptop.take_calls().len(), 1);
    // The deadline comes before the second try, which would succeed.
    for flags in ["--wait --wait-timeout 300ms", "--machine0-create-timeout 300ms"] {
        laptop.once("ls", Fault::refusal(LIMITED));
        laptop.tries(&format!("status dev {flags}")).fails(5, LIMITED);
    }
    laptop.once("ls", Fault::refusal(LIMITED));
    laptop.begin("status dev --machine0-poll-interval 90s").says("retrying every 1m30s");
}

#[test]
fn no_mutation_is_sent_again_unasked() {
    let laptop = Laptop::warm();
    let refuses = |call: &'static str, line: &str| {
        laptop.take_calls();
        laptop.plan(call, 0, usize::MAX, Fault::refusal(LIMITED));
        let outcome = laptop.tries(line);
        assert!(outcome.code > 0 && outcome.stderr.contains(LIMITED), "{outcome:?}");
        assert_eq!(laptop.calls(call).len(), 1, "{call}");
        laptop.heal();
    };
    refuses("suspend", "pause dev");
    refuses("stop", "checkpoint create dev --mode native");
    refuses("images save", "checkpoint create dev --mode native");
    let id = laptop.ask("checkpoint create dev --mode native")["id"].take();
    refuses("images rm", &format!("checkpoint delete {}", id.as_str().unwrap()));
    laptop.ok("pause dev");
    refuses("start", "resume dev");

    refuses("rm", "stop dev");
    assert!(laptop.ok("list").stderr.contains("is not released yet"));
    wait_until("no warden is left", || laptop.0.wardens().is_empty());
    assert_eq!((laptop.calls("rm").len(), laptop.0.machines().len()), (1, 1));
    laptop.ok("stop dev");
    refuses("suspend", "run --machine0-release-policy suspend -- true");
    wait_until("no warden is left", || laptop.0.wardens().is_empty());
    laptop.tries("cleanup --machine0-release-policy suspend").fails(7, "is not released yet");
    assert_eq!(laptop.calls("suspend").len(), 1);
    laptop.ok("stop --all");
    refuses("new", "run -- true");
    assert!(laptop.0.machines().is_empty());
}

#[test]
fn output_goes_to_unlinked_private_files_and_is_whole_or_an_error() {
    let laptop = Laptop::new();
    let sizes = |script: &str| {
        laptop.once("sizes", Fault::After(script.into()));
        laptop.tries("providers sizes machine0")
    };
    sizes(r#"for fd in 1 2; do [ "$(stat -Lc '%h %a %F' /proc/$$/fd/$fd)" = '0 600 regular empty file' ] || exit; done; say "$output""#).success();
    let soon = sizes(r#"(sleep 0.1; say "$output") &"#);
    assert!(soon.code == 0 || soon.stderr.contains("capture is incomplete"), "{soon:?}");
    let late = sizes(r#"say "$output"; sleep 60 &"#).fails(5, "capture is incomplete");
    assert!(late.stdout.is_empty());
    sizes(r#"say "$output$output""#).fails(5, "trailing characters");
    for stream in [1, 2] {
        sizes(&format!("echo $$ >~/pid; head -c 16777217 /dev/zero >&{stream}; sleep 600"))
            .fails(5, "more than 16.0 MiB");
        let words = format!("/proc/{}/cmdline", laptop.0.world.sh("cat ~/pid").trim());
        wait_until("it is cancelled", || std::fs::read(&words).unwrap_or_default().is_empty());
    }
    sizes(r#"printf '%16777213s[]\n' ''"#).success();
    laptop.once("--version", Fault::After(r#"say "$output"; sleep 5 &"#.into()));
    laptop.ok("doctor");
}

#[test]
fn the_token_reaches_the_cli_and_nothing_else() {
    let laptop = Laptop::new();
    laptop.plan(
        "",
        0,
        6,
        Fault::After(r#"[ "$MACHINE0_API_TOKEN" = canary-token ] && say "$output""#.into()),
    );
    let mut said = String::new();
    for line in [
        "run --keep --slug dev --verbose -- env",
        "checkpoint create dev --mode native",
        "inspect dev",
        "config show",
        "doctor",
    ] {
        said += &format!("{:?}", laptop.ok(&format!("MACHINE0_API_TOKEN=canary-token {line}")));
    }
    assert!(!(said + &laptop.take_calls().concat()).contains("canary-token"));
    assert_eq!(laptop.0.world.sh("grep -rlE 'canary-token|private@example' ~ || :"), "");
}
