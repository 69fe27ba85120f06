//! The CLI with a real coordinator, whose fake Hetzner hands out real sshds.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::Stdio;

use crabbox_testkit::{
    Cloud, Coordinator, Database, GitHub, Outcome, Runner, Vendor, World, signal, wait_until,
};
use rustix::process::Signal;
use serde_json::{Value, json};

use crate::CRABBOX;
use crate::leases::{all_goes, answer, crabbox};
use crate::running::Run;

struct Team {
    api: Coordinator,
    _database: Database,
    cloud: Cloud,
}

impl Team {
    fn new(variables: &[(&str, &str)]) -> Self {
        let (mut cloud, _database) = (Cloud::new(CRABBOX, Vendor::Hetzner), Database::sqlite());
        let api = Coordinator::start(
            Path::new(CRABBOX).with_file_name("crabbox-coordinator"),
            &_database,
            cloud.hetzner(),
            variables,
        );
        cloud.world.set_variable("HCLOUD_TOKEN", "");
        cloud.config["broker"] = json!({ "url": api.url, "token": Coordinator::SHARED });
        cloud.save_config();
        Self { api, _database, cloud }
    }

    /// On another laptop, which has no claim and no history.
    fn elsewhere(&self, owner: &str, args: &[&str]) -> Outcome {
        let variables = [
            ("CRABBOX_COORDINATOR", &*self.api.url),
            ("CRABBOX_COORDINATOR_TOKEN", Coordinator::SHARED),
            ("CRABBOX_COORDINATOR_ADMIN_TOKEN", Coordinator::ADMIN),
            ("CRABBOX_PROVIDER", "hetzner"),
            ("CRABBOX_OWNER", owner),
        ];
        Outcome::of(World::new(CRABBOX, Runner::Local).crabbox(args).envs(variables))
    }

    fn lease(&self) -> Value {
        self.api.get("admin", "/v1/leases")["leases"][0].take()
    }

    fn await_run(&self, state: &str) -> Value {
        let found = || {
            self.api.get("admin", &format!("/v1/runs?state={state}"))["runs"]
                .get(0)
                .cloned()
                .unwrap_or_default()
        };
        wait_until("the run is reported", || !found().is_null());
        found()
    }
}

#[test]
fn a_brokered_run_needs_no_cloud_token_and_its_record_reaches_the_team() {
    let team = &Team::new(&[]);
    team.cloud.world.sh("git config user.email work@example.com");
    team.cloud.world.write("note", "dirty\n");
    team.cloud.world.write(
        "report.xml",
        r#"<testsuite name="s"><testcase name="t"><failure message="no"/></testcase></testsuite>"#,
    );
    let outcome =
        team.cloud.world.run(&["--class", "tiny", "--junit", "report.xml", "--shell", "cat note; exit 3"]);
    assert_eq!(outcome.fails(3, "lease cleanup stopped=true").stdout, "dirty\n");
    all_goes(&team.cloud);
    assert_eq!(
        [&team.lease()["state"], &team.lease()["serverType"], &team.lease()["owner"]],
        ["released", "ccx13", "work@example.com"]
    );

    let run = team.await_run("failed");
    let (id, said) = (run["id"].as_str().unwrap(), |args: &[&str]| {
        team.elsewhere("work@example.com", args).success().stdout
    });
    assert!(said(&["history"]).contains("exit=3") && said(&["results", id]).contains("failures=1"));
    assert_eq!(said(&["logs", id]), "dirty\n");
    assert!(said(&["events", id, "--type", "stdout"]).contains("dirty"));
    assert!(said(&["usage"]).contains("total leases=1 active=0"));
    assert_eq!(answer(&team.cloud, &["history"]).as_array().unwrap().len(), 1);
    team.elsewhere("eve", &["logs", id]).fails(4, "404");
    crabbox(&team.cloud, &["cleanup"]).fails(2, "cleans up its own");
}

#[test]
fn an_outage_stops_no_warm_run_and_its_record_and_heartbeat_arrive_later() {
    let mut team = Team::new(&[]);
    crabbox(&team.cloud, &["warmup", "--slug", "box"]).success();
    team.cloud.world.run(&["--id", "box", "--", "false"]).fails(1, "");
    team.await_run("failed");
    wait_until("a heartbeat brings a sample", || team.lease()["telemetry"]["memoryTotalBytes"].is_u64());
    let touched = team.lease()["lastTouchedAt"].take();
    // A stopped process keeps its port, and answers nothing.
    signal(team.api.pid(), Signal::STOP);
    assert_eq!(
        team.cloud.world.run(&["--id", "box", "--shell", "sleep 1; echo alive"]).success().stdout,
        "alive\n"
    );
    team.api.end(Signal::KILL);
    team.api.restart(true);
    let run = team.await_run("succeeded");
    let events =
        team.api.get("admin", &format!("/v1/runs/{}/events", run["id"].as_str().unwrap()))["events"].take();
    assert_eq!(events.as_array().unwrap().iter().filter(|event| event["data"] == "alive\n").count(), 1);
    assert_ne!(team.lease()["lastTouchedAt"], touched);

    team.cloud.world.run(&["--id", "box", "--detach", "--", "sleep", "9"]).success();
    wait_until("a detached run holds it until its TTL", || team.lease()["idleTimeoutSeconds"] == 5400);
    crabbox(&team.cloud, &["stop", "box"]).success();
    wait_until("it is given up", || team.api.get("admin", "/v1/runs?state=failed")["runs"][1].is_object());
}

#[test]
fn a_run_is_followed_to_its_end_from_another_laptop() {
    let team = &Team::new(&[]);
    let script = "echo aside >&2; until [ -e ~/go ]; do sleep 0.1; done; seq 30000; exit 5";
    crabbox(&team.cloud, &["warmup", "--slug", "box"]).success();
    let mut running = Run::start(&team.cloud.world, &["--id", "box", "--shell", script]);
    let id = team.await_run("running")["id"].take();
    let events = || team.api.get("admin", &format!("/v1/runs/{}/events", id.as_str().unwrap())).to_string();
    wait_until("its output is told", || events().contains("aside\\n"));
    let seen = std::thread::scope(|scope| {
        let onlooker = scope.spawn(|| team.elsewhere("test@example.com", &["attach", id.as_str().unwrap()]));
        let login = crabbox(&team.cloud, &["ssh"]).success().stdout;
        team.cloud.world.sh(&format!("echo 'touch ~/go' | {login}"));
        onlooker.join().unwrap()
    });
    running.exits(5);
    assert_eq!(seen.fails(5, "aside").stdout, team.cloud.world.sh("seq 30000"));
}

#[test]
fn a_killed_command_has_its_brokered_lease_released_and_a_cap_is_explained() {
    let team = &Team::new(&[("MAX_ACTIVE_LEASES", "1")]);
    let mut running =
        team.cloud.world.crabbox(&["run", "--", "sleep", "60"]).stderr(Stdio::null()).spawn().unwrap();
    team.await_run("running");
    team.cloud.world.run(&["--", "true"]).fails(1, "active lease limit for fleet exceeded: 2/1");
    running.kill().and_then(|()| running.wait()).unwrap();
    all_goes(&team.cloud);
    team.await_run("failed");
}

#[test]
fn a_lease_is_listed_shared_and_ended_from_another_laptop() {
    let team = &Team::new(&[]);
    let (own, as_bob) = (
        |args: &[&str]| crabbox(&team.cloud, args).success().stdout,
        |args: &[&str]| team.elsewhere("bob", args),
    );
    own(&["warmup", "--slug", "box"]);
    assert!(
        own(&["doctor"]).contains("hetzner is configured") && own(&["status", "box"]).contains("ready=true")
    );
    assert_eq!(answer(&team.cloud, &["list"]), json!([team.lease()]));
    assert_eq!(as_bob(&["list"]).success().stdout, "");
    assert_eq!(own(&["share", "--user", "Bob", "--org"]), "org=use\nuser=bob role=use\n");
    assert!(
        as_bob(&["list"]).success().stdout.contains("slug=box")
            && as_bob(&["list", "--all"]).success().stdout.contains("running")
    );
    assert!(as_bob(&["status", "box"]).success().stdout.contains("host=127."));
    as_bob(&["stop", "box"]).fails(1, "manage access required");
    as_bob(&["run", "--id", "box", "--", "true"]).fails(4, "has its key");
    own(&["share", "box", "--user", "bob", "--role", "manage"]);
    assert_eq!(own(&["unshare", "box", "--org"]), "org=off\nuser=bob role=manage\n");
    assert!(as_bob(&["stop", "box"]).success().stderr.contains("released lease="));
    own(&["stop", "box"]);
    all_goes(&team.cloud);

    for _ in 0..2 {
        own(&["warmup", "--slug", "next", "--lease-id", "cbx_0123456789ab"]);
    }
    crabbox(&team.cloud, &["admin", "leases"]).fails(1, "admin token required");
    assert_eq!(as_bob(&["admin", "leases", "--state", "active"]).success().stdout.lines().count(), 1);
    as_bob(&["admin", "delete", "next"]).fails(2, "--force");
    assert!(
        as_bob(&["admin", "delete", "next", "--force"])
            .success()
            .stdout
            .starts_with("deleted cbx_0123456789ab")
    );
    assert!(team.cloud.machines().is_empty());
}

#[test]
fn a_registered_lease_is_only_told_of() {
    let mut team = Team::new(&[]);
    team.cloud.world.set_variable("HCLOUD_TOKEN", crabbox_testkit::Hetzner::TOKEN);
    crabbox(&team.cloud, &["config", "set-broker", "--mode", "registered"]).success();
    team.cloud.world.run(&["--keep", "--slug", "mine", "--", "true"]).success();
    assert_eq!(team.await_run("succeeded")["slug"], "mine");
    assert_eq!([&team.lease()["lifecycle"], &team.lease()["state"]], ["registered", "active"]);
    assert_eq!(team.api.get("admin", "/v1/usage?scope=all")["usage"]["leases"], 0);
    assert!(crabbox(&team.cloud, &["stop", "mine"]).success().stderr.contains("deleted lease="));
    wait_until("its end is told", || team.lease()["state"] == "released");
}

#[test]
fn a_login_changes_one_line_of_the_config_and_a_repository_cannot_redirect_its_token() {
    let github = GitHub::start(json!({ "ann": { "id": 7, "state": "active" } }));
    let (team, world) = (&Team::new(&github.variables()), &World::new(CRABBOX, Runner::Local));
    let (file, own) = (world.home.join(".config/crabbox/config.yaml"), "# mine\nclass: fast # too\n");
    fs::create_dir_all(file.parent().unwrap()).and_then(|()| fs::write(&file, own)).unwrap();
    let act = |args: &[&str]| Outcome::of(&mut world.crabbox(args));
    let with_token = |token: &str| {
        let (input, mut output) = std::io::pipe().unwrap();
        write!(output, "\u{feff}{token}\r\n").map(|()| drop(output)).unwrap();
        Outcome::of(world.crabbox(&["login", "--url", &team.api.url, "--token-stdin"]).stdin(input))
    };
    act(&["whoami"]).fails(2, "no coordinator");
    fs::write(&file, format!("broker:\n  url: {}\n  access: {{token: a}}\n", github.url)).unwrap();
    with_token(Coordinator::SHARED).fails(2, "Access credentials for another coordinator");
    fs::write(&file, own).unwrap();
    with_token("wrong").fails(3, "401");
    assert_eq!(fs::read_to_string(&file).unwrap(), own);
    assert!(with_token(Coordinator::SHARED).success().stdout.contains("user=test@example.com org=acme"));
    assert!(
        fs::read_to_string(&file).unwrap().starts_with(own)
            && file.metadata().unwrap().permissions().mode() & 0o77 == 0
    );
    act(&["config", "set-broker", "--provider", "nonsense"]).fails(2, "nonsense");
    act(&["config", "set-broker", "--provider", "local"]).success();
    assert!(fs::read_to_string(&file).unwrap().contains("provider: "));
    assert!(!act(&["config", "show", "--json"]).success().stdout.contains(Coordinator::SHARED));

    let mut login = world
        .crabbox(&["login", "--no-browser"])
        .stdout(Stdio::null())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    let line = BufReader::new(login.stderr.as_mut().unwrap()).lines().next().unwrap().unwrap();
    let callback =
        format!("GET /v1/auth/github/callback?code=ann&state={}", line.split_once("state=").unwrap().1);
    let redirect = Coordinator::ask_at(&team.api.url, &callback, &[], &Value::Null).unwrap();
    assert_eq!(
        Coordinator::ask_at(redirect.header("location"), "GET ", &[], &Value::Null).unwrap().status,
        200
    );
    assert!(
        login.wait().unwrap().success()
            && act(&["whoami"]).success().stdout.starts_with("user=github:7 org=acme auth=github")
    );

    world.write(".crabbox.yaml", format!("broker: {{url: {}}}", github.url));
    act(&["whoami"]).fails(2, "needs your approval");
    act(&["run", "--provider", "hetzner", "--", "true"]).fails(2, "needs your approval");
    act(&["run", "--", "true"]).success();
    fs::remove_file(world.checkout.join(".crabbox.yaml")).unwrap();
    let stored = fs::read_to_string(&file).unwrap();
    act(&["logout"]).success();
    assert!(!fs::read_to_string(&file).unwrap().contains("token"));
    fs::write(&file, stored).unwrap();
    act(&["whoami"]).fails(3, "run `crabbox login`");
}
