//! Crashes, outages, orphans and backups.

use std::collections::BTreeSet;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::thread::{self, sleep};
use std::time::Duration;

use crabbox_api::Time;
use crabbox_testkit::HetznerFault::{Delay, Stall};
use crabbox_testkit::{Coordinator, Database, Hetzner, Outcome, wait_until};
use rustix::process::Signal;
use serde_json::{Value, json};

use crate::{NONE, PROGRAM, Team, order, post};

const CAP: usize = 8;

/// `KILLS=200` makes a longer test of it.
#[test]
fn kills_under_load_leak_no_machine_pass_no_cap_and_lose_no_write() {
    let (kills, cap) = (std::env::var("KILLS").map_or(10, |it| it.parse().unwrap()), CAP.to_string());
    let variables = &[
        ("MAX_ACTIVE_LEASES", &*cap),
        ("ORPHAN_SWEEP_INTERVAL_SECONDS", "0"),
        ("CREATE_SETTLING_SECONDS", "5"),
    ];
    for mut team in Team::both(variables) {
        let (mut replicas, mut random) = (team.replicas(variables), fastrand::Rng::with_seed(6));
        let mut all = Vec::from_iter(replicas.iter_mut().chain([&mut team.api]));
        let (urls, next, is_over) = (
            Mutex::new(Vec::from_iter(all.iter().map(|it| it.url.clone()))),
            AtomicU64::new(0),
            AtomicBool::new(false),
        );
        let ask = |request: &str, body: &_| {
            let url = fastrand::choice(urls.lock().unwrap().clone()).unwrap();
            Coordinator::ask_at(&url, request, &Coordinator::headers("ann"), body)
                .map(|answer| (answer.status, answer.json()))
        };
        let (made, released) = (Mutex::new(BTreeSet::new()), Mutex::new(BTreeSet::new()));
        let held = AtomicU64::new(0);
        team.hetzner.plan("POST /servers", usize::MAX, Delay(Duration::from_millis(15)));
        let load = || {
            while !is_over.load(SeqCst) {
                let number = next.fetch_add(1, SeqCst);
                if let Some((201, _)) = ask("POST /v1/leases", &order(number, json!({}))) {
                    made.lock().unwrap().insert(number);
                    assert!(held.fetch_add(1, SeqCst) < CAP as u64);
                    sleep(Duration::from_millis(100));
                    held.fetch_sub(1, SeqCst);
                }
                while ask(&post(number, "release"), NONE)
                    .inspect(|it| _ = (it.0 == 200).then(|| released.lock().unwrap().insert(number)))
                    .is_none()
                {
                    sleep(Duration::from_millis(10));
                }
                sleep(Duration::from_millis(20));
            }
        };
        thread::scope(|scope| {
            (0..CAP * 2).for_each(|_| _ = scope.spawn(load));
            for _ in 0..kills {
                sleep(Duration::from_millis(random.u64(20..250)));
                let victim = random.usize(..all.len());
                all[victim].end(Signal::KILL);
                all[victim].restart(false);
                urls.lock().unwrap()[victim].clone_from(&all[victim].url);
            }
            is_over.store(true, SeqCst);
        });
        let (made, released) = (made.into_inner().unwrap(), released.into_inner().unwrap());
        assert!(!made.is_empty() && made.is_subset(&released));
        assert!(
            released.iter().all(
                |&number| ["released", "failed"].contains(&team.lease(number)["state"].as_str().unwrap())
            )
        );
        // A create that was on its way when its sender died may have been taken after its release was tried.
        for lease in team.api.get("ann", "/v1/leases?state=active")["leases"].as_array().unwrap() {
            team.api.ask("ann", &format!("POST /v1/leases/{}/release", lease["id"].as_str().unwrap()), NONE);
        }
        wait_until("no machine is left", || team.hetzner.servers().is_empty());
        assert_eq!(team.api.get("ann", "/v1/usage")["usage"]["activeLeases"], 0);
    }
}

#[test]
fn a_machine_that_appears_after_a_crash_is_deleted_and_a_shutdown_finishes_its_create() {
    let mut team = Team::on(Database::sqlite(), &[]);
    team.hetzner.plan("POST /servers", 2, Stall(Duration::from_secs(1)));
    for (number, signal, status) in [(1, Signal::KILL, None), (2, Signal::TERM, Some(201))] {
        let url = team.api.url.clone();
        let create = thread::spawn(move || {
            Coordinator::ask_at(
                &url,
                "POST /v1/leases",
                &Coordinator::headers("ann"),
                &order(number, json!({})),
            )
        });
        wait_until("it is asked for", || team.hetzner.calls("POST /servers") == number as usize);
        assert_eq!(team.api.end(signal).success(), status.is_some());
        assert_eq!(create.join().unwrap().map(|answer| answer.status), status);
        team.api.restart(false);
    }
    wait_until("the first is deleted", || {
        team.hetzner.calls("DELETE /servers") == 1 && team.hetzner.servers().len() == 1
    });
    assert_eq!(team.lease(2)["state"], "active");
}

#[test]
fn after_an_outage_idle_expiry_waits_for_heartbeats_but_the_ttl_does_not() {
    let mut team = Team::on(Database::sqlite(), &[]);
    team.create("ann", 1, json!({ "idleTimeoutSeconds": 1 }));
    team.create("ann", 2, json!({ "ttlSeconds": 2 }));
    team.api.end(Signal::KILL);
    sleep(Duration::from_secs(2));
    team.api.restart(false);
    wait_until("the second is deleted", || team.hetzner.servers().len() == 1);
    assert_eq!([1, 2].map(|number| team.api.ask("ann", &post(number, "heartbeat"), NONE).0), [200, 409]);
}

#[test]
fn a_machine_that_another_projects_token_cannot_see_does_not_count_as_deleted() {
    let mut team = Team::on(Database::sqlite(), &[]);
    team.create("ann", 1, json!({}));
    for (token, status, left) in [(Hetzner::FOREIGN_TOKEN, 500, 1), (Hetzner::SECOND_TOKEN, 200, 0)] {
        team.api.end(Signal::TERM);
        team.api.set_cloud_token(token);
        team.api.restart(false);
        let (answered, _) = team.api.ask("admin", "POST /v1/admin/leases/cbx_000000000001/delete", NONE);
        assert_eq!((answered, team.hetzner.servers().len()), (status, left));
    }
}

#[test]
fn a_wrong_token_leaves_no_cleanup_that_cannot_end() {
    let mut team = Team::on(Database::sqlite(), &[]);
    team.create("ann", 1, json!({}));
    team.hetzner.remove_server(team.lease(1)["serverID"].as_u64().unwrap());
    let delete = |team: &Team, target| {
        team.api.ask("admin", &format!("POST /v1/admin/leases/cbx_00000000000{target}"), NONE).0
    };
    team.api.end(Signal::TERM);
    team.api.set_cloud_token("mistyped");
    team.api.restart(false);
    assert_eq!(team.api.ask("ann", "POST /v1/leases", &order(2, json!({}))).0, 500);
    team.api.end(Signal::TERM);
    team.api.set_cloud_token(Hetzner::FOREIGN_TOKEN);
    team.api.restart(false);
    assert_eq!(
        ["2/delete", "1/delete", "1/delete?anyAccount=true"].map(|it| delete(&team, it)),
        [200, 500, 200]
    );
}

#[test]
fn it_is_not_ready_while_postgresql_is_down_and_goes_on_afterwards() {
    let mut team = Team::on(Database::postgresql(), &[]);
    team.create("ann", 1, json!({}));
    team.database.stop();
    let statuses = |team: &Team| {
        ["GET /v1/health", "GET /v1/ready", &post(1, "heartbeat")].map(|it| team.api.ask("ann", it, NONE).0)
    };
    assert_eq!(statuses(&team), [200, 503, 503]);
    team.database.start();
    assert_eq!(statuses(&team), [200; 3]);
}

#[test]
fn old_records_are_forgotten_past_an_unreadable_one_and_their_months_totals_stay() {
    let (team, backup) = (Team::on(Database::sqlite(), &[]), tempfile::tempdir().unwrap());
    let file = backup.path().join("backup");
    for number in 1..=3 {
        let (id, started_at) = (format!("run_{number:012}"), Time(Time::now().0 - number * 86_400_000));
        team.api.ask("ann", "POST /v1/runs", &json!({ "id": id, "startedAt": started_at }));
        team.create("ann", number as u64, json!({}));
        team.api.ask("admin", &format!("POST /v1/admin/leases/cbx_{number:012}/delete"), NONE);
    }
    Outcome::of(team.database.command(PROGRAM).arg("backup").arg(&file)).success();
    let ended = |time: Time| format!(r#""endedAt":"{:.4}"#, time.to_string());
    let age = |line: &str| {
        let Ok((table, mut row)) = serde_json::from_str::<(String, Vec<Value>)>(line) else {
            return format!("{line}\n");
        };
        if let ("leases", [id, .., due_at, doc]) = (&*table, &mut row[..]) {
            let spoiled = match id.as_str().unwrap().chars().last() {
                Some('2') => "unreadable".into(),
                Some('3') => doc.as_str().unwrap().replace(&ended(Time::now()), &ended(Time(0))),
                _ => doc.as_str().unwrap().to_owned(),
            };
            (*due_at, *doc) = (0.into(), spoiled.into());
        }
        format!("{}\n", json!([table, row]))
    };
    std::fs::write(&file, String::from_iter(std::fs::read_to_string(&file).unwrap().lines().map(age)))
        .unwrap();
    for database in Database::both() {
        Outcome::of(database.command(PROGRAM).arg("restore").arg(&file)).success();
        let api = Coordinator::start(PROGRAM, &database, &team.hetzner, &[("RUN_RETENTION_DAYS", "2")]);
        let statuses = |number| {
            ["runs/run", "leases/cbx"]
                .map(|kind| api.ask("ann", &format!("GET /v1/{kind}_{number:012}"), NONE).0)
        };
        wait_until("they are gone", || statuses(3) == [404; 2]);
        assert_eq!((statuses(1), api.events("lease.unreadable").len()), ([200; 2], 1));
        assert_eq!(api.get("ann", "/v1/usage")["usage"]["leases"], 3);
    }
}

#[test]
fn the_sweep_deletes_only_what_is_provably_its_own_and_no_leases() {
    for team in Team::both(&[]) {
        team.create("ann", 1, json!({}));
        let labels = team.hetzner.servers()[0]["labels"].clone();
        for (name, changes) in [
            ("orphan", json!({ "created_at": "1" })),
            ("young", json!({})),
            ("foreign", json!({ "created_at": "1", "coordinator": "other" })),
        ] {
            let mut labels = labels.clone();
            labels["lease"] = "cbx_000000000009".into();
            labels.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
            team.hetzner.add_server(name, labels);
        }
        let outcomes = |method| {
            let rows =
                team.api.ask("admin", &format!("{method} /v1/admin/orphan-sweep"), NONE).1["machines"].take();
            json!(Vec::from_iter(rows.as_array().unwrap().iter().map(|row| &row["outcome"])))
        };
        assert_eq!(
            [outcomes("GET"), outcomes("POST")],
            [json!(["orphan", "young", "foreign"]), json!(["deleted", "young", "foreign"])]
        );
        assert_eq!(team.hetzner.servers().len(), 3);
    }
}

#[test]
fn a_backup_moves_everything_to_the_other_kind_of_database() {
    for (team, empty) in Team::both(&[]).zip([Database::postgresql as fn() -> _, Database::sqlite]) {
        let (folder, empty) = (tempfile::tempdir().unwrap(), empty());
        let (file, lease) = (folder.path().join("backup"), team.create("ann", 1, json!({})));
        team.api.ask("ann", "POST /v1/runs", &json!({ "command": ["a\0é"] }));
        let act = |database: &Database, task| Outcome::of(database.command(PROGRAM).arg(task).arg(&file));
        act(&team.database, "backup").success();
        let whole = std::fs::read(&file).unwrap();
        std::fs::write(&file, &whole[..whole.len() - 8]).unwrap();
        act(&empty, "restore").fails(1, "cannot restore");
        std::fs::write(&file, whole).unwrap();
        act(&empty, "restore").success();
        act(&empty, "restore").fails(2, "has been used");
        let moved = Coordinator::start(PROGRAM, &empty, &team.hetzner, &[]);
        assert_eq!(moved.get("ann", "/v1/leases")["leases"], json!([lease]));
        assert_eq!(moved.get("ann", "/v1/runs"), team.api.get("ann", "/v1/runs"));
        assert_eq!(moved.get("ann", "/v1/usage")["usage"]["activeLeases"], 1);
    }
}
