//! Test results from JUnit files.

use crabbox_testkit::Runner;
use serde_json::json;

use super::{crabbox, json, latest, latest_id};
use crate::{on_every_runner, world};

const FAILING: &str = r#"<testsuite name="s"><testcase name="adds" classname="sum"><failure message="1 is not 2&#27;[2J"/>
    </testcase><testcase name="passes"/></testsuite>"#;

#[test]
fn only_reports_that_this_run_wrote_are_found() {
    on_every_runner(|world| {
        world.write("fixtures/junit-sample.xml", FAILING);
        let script = "mkdir -p 'a b/.deep' node_modules
            for file in 'a b/.deep/TEST-x.xml' results.xml node_modules/junit.xml other.xml; do
                cp fixtures/junit-sample.xml \"$file\"
            done";
        world
            .run(&["--results-auto", "--junit", "./results.xml", "--shell", script])
            .fails(0, "tests=4 failures=2");
        let id = latest_id(world);
        assert_eq!(json(world, &["results", &id])["files"], json!(["results.xml", "a b/.deep/TEST-x.xml"]));
        let failure = json!({ "suite": "s", "name": "adds", "classname": "sum", "message": "1 is not 2\u{1b}[2J", "kind": "failure" });
        assert_eq!(json(world, &["results", &id, "--failed-only"]), json!([failure, failure]));
        assert!(
            crabbox(world, &["results", &id])
                .stdout
                .contains("failed:\n  sum failure  adds — 1 is not 2\\u{1b}[2J\n")
        );

        world.run(&["--results-auto", "--fail-on-test-failures", "true"]).fails(0, "wrote no junit");
        assert_eq!(json(world, &["results", &latest_id(world)]), json!(null));
        world.run(&["--junit", "results.xml", "true"]).fails(0, "results.xml is from before this run");
    });
}

#[test]
fn failed_tests_fail_a_run_only_if_asked_and_the_commands_status_comes_first() {
    let world = world(Runner::Local);
    world.write("report", FAILING);
    world.write(".crabbox.yaml", "results:\n  junit: [out/*.xml, absent.xml]\n  failOnFailures: true\n");
    let script =
        |status| format!("mkdir -p out; cp report out/a.xml; echo '<testsuite>' >out/cut.xml; exit {status}");
    let outcome = world.run(&["--attest", "receipt", &script(0)]).fails(1, "list failures");
    outcome.fails(1, "out/cut.xml is left out: it is cut short").fails(1, "no test results at absent.xml");
    assert!(latest(&world)["state"] == "failed" && !world.checkout.join("receipt").exists());
    world.run(&[&script(5)]).fails(5, "tests=2 failures=1");
    world.run(&["--fail-on-test-failures=false", &script(0)]).success();
    for path in ["../x.xml", "/etc/x.xml"] {
        world.write(".crabbox.yaml", format!("results:\n  junit: [{path}]\n"));
        world.run(&["true"]).fails(2, "results.junit");
    }
}

#[test]
fn the_gate_counts_an_unread_report_but_no_old_one_and_tells_every_follower() {
    let world = world(Runner::Local);
    world.write("report", FAILING);
    let gated =
        |flags: &[&str]| world.run(&[&["--junit", "*.xml", "--fail-on-test-failures"], flags].concat());
    gated(&["head -c 60 report >a.xml"]).fails(1, "could not be read");
    let id = gated(&["--detach", "sleep 1; cp report a.xml"]).success().stdout;
    std::thread::scope(|scope| {
        (0..2).for_each(|_| _ = scope.spawn(|| crabbox(&world, &["attach", id.trim()]).fails(1, "")))
    });
    gated(&["true"]).fails(0, "from before this run are left out, such as a.xml");
}
