//! Making, capping, sharing and ending leases.

use std::thread;
use std::time::Duration;

use crabbox_testkit::HetznerFault::{LoseReply, Refuse, Stall};
use crabbox_testkit::{Coordinator, Database, wait_until};
use serde_json::{Value, json};

use crate::{NONE, Team, order, path, post};

#[test]
fn caps_are_exact_under_a_race_across_replicas() {
    let rates = ("COST_RATES_JSON", r#"{"hetzner:ccx33": 0.1}"#);
    for (cap, admitted) in [(("MAX_ACTIVE_LEASES_PER_ORG", "5"), 5), (("MAX_MONTHLY_USD", "0.3"), 3)] {
        for team in Team::both(&[cap, rates]) {
            let replicas = team.replicas(&[cap, rates]);
            let all = Vec::from_iter(replicas.iter().chain([&team.api]));
            let create = |number: u64| {
                all[number as usize % all.len()]
                    .ask(
                        &format!("u{number}"),
                        "POST /v1/leases",
                        &order(number, json!({ "ttlSeconds": 3600 })),
                    )
                    .0
            };
            let mut statuses = thread::scope(|scope| {
                Vec::from_iter(
                    Vec::from_iter((0..24).map(|number| scope.spawn(move || create(number))))
                        .into_iter()
                        .map(|it| it.join().unwrap()),
                )
            });
            statuses.sort_unstable();
            assert_eq!(statuses, [vec![201; admitted], vec![429; 24 - admitted]].concat());
            assert_eq!(team.hetzner.servers().len(), admitted);
            let usage = &team.api.get("admin", "/v1/usage?scope=all")["usage"];
            assert_eq!(
                (&usage["activeLeases"], &usage["reservedUSD"]),
                (&json!(admitted), &json!(admitted as f64 / 10.0))
            );
        }
    }
}

#[test]
fn a_release_returns_the_hours_not_begun_and_a_dearer_fallback_must_fit_too() {
    for team in Team::both(&[
        ("MAX_MONTHLY_USD_PER_OWNER", "2.5"),
        ("COST_RATES_JSON", r#"{"hetzner:ccx33": 1, "hetzner:cpx62": 2, "hetzner:cx53": 0.5}"#),
    ]) {
        let hour = || json!({ "ttlSeconds": 3600 });
        team.create("ann", 1, json!({ "ttlSeconds": 7000 }));
        assert_eq!(
            team.api.ask("ann", "POST /v1/leases", &order(2, hour())).1["error"],
            "cost_limit_exceeded"
        );
        team.api.ask("ann", &post(1, "release"), NONE);
        team.hetzner.sell_out("ccx33", &["fsn1", "nbg1", "hel1"]);
        let lease = team.create("ann", 2, hour());
        assert_eq!((&lease["serverType"], &lease["maxEstimatedUSD"]), (&json!("cx53"), &json!(0.5)));
        assert_eq!(team.api.get("ann", "/v1/usage")["usage"]["reservedUSD"], 1.5);
        assert_eq!(team.api.get("bob", "/v1/usage?scope=all")["usage"]["leases"], 0);
    }
}

#[test]
fn a_machine_that_may_outlive_its_lease_counts_against_the_cap() {
    let team = Team::on(Database::sqlite(), &[("MAX_ACTIVE_LEASES", "1")]);
    let create = || team.api.ask("ann", "POST /v1/leases", &order(2, json!({}))).0;
    let metrics = || Coordinator::ask_at(&team.api.url, "GET /metrics", &Coordinator::headers("admin"), NONE);
    team.create("ann", 1, json!({ "keep": true }));
    team.api.ask("ann", &post(1, "release"), NONE);
    assert_eq!(create(), 429);
    team.hetzner.plan("DELETE /servers", usize::MAX, Refuse(403, "forbidden"));
    assert_eq!(team.api.ask("admin", "POST /v1/admin/leases/cbx_000000000001/delete", NONE).0, 500);
    assert_eq!(create(), 429);
    let metrics = String::from_utf8(metrics().unwrap().body).unwrap();
    for line in [
        "active_leases 1",
        "undeleted_machines 1",
        r#"requests_total{route="POST /v1/leases",status="429"} 2"#,
    ] {
        assert!(metrics.contains(&format!("\ncrabbox_{line}\n")), "{metrics}");
    }
    team.hetzner.heal();
    wait_until("there is room", || create() == 201);
    assert_eq!(team.hetzner.servers().len(), 1);

    team.api.ask("admin", "POST /v1/admin/leases/cbx_000000000002/delete", NONE);
    team.hetzner.plan("POST /servers", 1, Refuse(503, "unavailable"));
    assert_eq!(
        [3, 4].map(|number| team.api.ask("ann", "POST /v1/leases", &order(number, json!({}))).0),
        [500, 429]
    );
}

#[test]
fn another_fleets_machine_and_key_with_the_same_lease_id_are_left_alone() {
    let team = Team::on(Database::sqlite(), &[]);
    let database = Database::sqlite();
    let other = Coordinator::start(crate::PROGRAM, &database, &team.hetzner, &[]);
    team.create("ann", 1, json!({}));
    team.hetzner.plan("POST /servers", 1, Refuse(503, "unavailable"));
    assert_eq!(other.ask("bob", "POST /v1/leases", &order(1, json!({ "slug": "mine" }))).0, 500);
    other.ask("admin", "POST /v1/admin/leases/cbx_000000000001/delete", NONE);
    team.create("ann", 2, json!({}));
    let mut clashing = order(2, json!({}));
    clashing["sshPublicKey"] = order(3, json!({}))["sshPublicKey"].take();
    assert_eq!(other.ask("bob", "POST /v1/leases", &clashing).0, 500);
    other.ask("admin", "POST /v1/admin/leases/cbx_000000000002/delete", NONE);
    assert_eq!((team.hetzner.servers().len(), team.hetzner.keys().len()), (2, 2));
}

#[test]
fn a_lease_expires_on_time_and_its_delete_is_retried() {
    for team in Team::both(&[("OUTAGE_GRACE_SECONDS", "0")]) {
        team.create("ann", 1, json!({ "idleTimeoutSeconds": 2 }));
        team.create("ann", 2, json!({ "idleTimeoutSeconds": 2 }));
        assert_eq!(team.api.ask("ann", &post(2, "heartbeat"), &json!({ "idleTimeoutSeconds": 600 })).0, 200);
        team.hetzner.plan("DELETE /servers", 1, Refuse(403, "forbidden"));
        wait_until("its delete has failed", || team.lease(1)["cleanupError"].is_string());
        assert!(!team.lease(1).to_string().contains(crabbox_testkit::Hetzner::TOKEN));
        wait_until("it is gone", || team.lease(1)["cleanupStartedAt"].is_null());
        let lease = team.lease(1);
        assert!(
            lease["state"] == "expired" && lease["endedAt"].as_str() >= lease["expiresAt"].as_str(),
            "{lease}"
        );
        assert_eq!(
            (team.hetzner.servers().len(), team.hetzner.keys().len(), &team.lease(2)["state"]),
            (1, 1, &json!("active"))
        );
    }
}

#[test]
fn a_create_is_sent_once_and_a_canceled_one_leaves_nothing() {
    for team in Team::both(&[]) {
        team.hetzner.plan("POST /servers", 1, LoseReply);
        team.create("ann", 1, json!({}));
        assert_eq!(team.hetzner.calls("POST /servers"), 1);

        let cancel = |number: u64| {
            team.api
                .ask(
                    "ann",
                    &post(number, "cancel-create"),
                    &json!({ "createAttemptID": format!("cat_{number:032x}") }),
                )
                .0
        };
        let create =
            |number| team.api.ask("ann", "POST /v1/leases", &order(number, json!({}))).1["error"].take();
        assert_eq!((cancel(2), create(2)), (200, json!("create_canceled")));
        team.hetzner.plan("POST /servers", 1, Stall(Duration::from_secs(1)));
        thread::scope(|scope| {
            let late = scope.spawn(|| create(3));
            wait_until("it is asked for", || team.hetzner.calls("POST /servers") == 2);
            assert_eq!((cancel(3), late.join().unwrap()), (200, json!("create_canceled")));
        });
        wait_until("only the first is left", || {
            team.hetzner.servers().len() == 1 && team.hetzner.keys().len() == 1
        });

        let put = |ttl: u32| {
            let mut body = order(4, json!({ "ttlSeconds": ttl }));
            body["createAttemptID"].take();
            team.api.ask("ann", &format!("PUT {}", path(4, "")), &body).0
        };
        assert_eq!([put(600), put(600), put(700)], [201, 200, 409]);
    }
}

#[test]
fn a_lease_is_seen_and_managed_only_as_far_as_it_is_shared() {
    for team in Team::both(&[]) {
        team.create("ann", 1, json!({ "slug": "box" }));
        let rights = |who| {
            let listed = team.api.get(who, "/v1/leases")["leases"].as_array().unwrap().len() as u16;
            [
                listed,
                team.api.ask(who, "GET /v1/leases/box", NONE).0,
                team.api.ask(who, &post(1, "heartbeat"), NONE).0,
            ]
        };
        let share = |method, body: Value| {
            assert_eq!(team.api.ask("ann", &format!("{method} {}", path(1, "/share")), &body).0, 200)
        };
        assert_eq!(rights("bob"), [0, 404, 404]);
        share("PUT", json!({ "users": { "Bob": "manage" }, "org": "use" }));
        assert_eq!([rights("bob"), rights("eve")], [[1, 200, 200], [1, 200, 403]]);
        share("DELETE", json!({ "org": true }));
        assert_eq!([rights("bob"), rights("eve")], [[1, 200, 200], [0, 404, 404]]);
        let listed =
            |state| team.api.get("bob", &format!("/v1/leases?state={state}"))["leases"][0].is_object();
        assert!(listed("active") && !listed("released"));
        team.api.ask("ann", &post(1, "release"), &json!({ "delete": false }));
        assert!(!listed("active") && listed("released"));
        share("DELETE", json!({}));
        assert_eq!(rights("bob"), [0, 404, 404]);
        assert_eq!(team.api.ask("admin", "POST /v1/admin/leases/cbx_000000000001/delete", NONE).0, 200);
        assert!(team.hetzner.servers().is_empty());
    }
}

#[test]
fn bad_input_is_refused_before_the_provider_hears_of_it() {
    let team = Team::on(Database::sqlite(), &[]);
    let spoilers = [
        ("leaseID", json!("../x")),
        ("createAttemptID", json!("1")),
        ("sshPublicKey", json!("ssh-rsa A\nssh-rsa B")),
        ("ttlSeconds", json!("long")),
        ("provider", json!("local")),
        ("class", json!("huge")),
        ("target", json!("windows")),
        ("sshUser", json!("a;b")),
        ("sshPort", json!("70000")),
        ("workRoot", json!("/")),
        ("workRoot", json!([[["/work"]]])),
        ("unknown", json!(vec![0; 200_000])),
        ("desktop", json!(true)),
        ("slug", json!("!")),
    ];
    for (field, value) in spoilers {
        let mut body = order(1, json!({}));
        body[field] = value;
        assert_eq!(team.api.ask("ann", "POST /v1/leases", &body).0, 400, "{field}");
    }
    let create = |more| team.api.ask("ann", "POST /v1/leases", &order(1, more)).0;
    assert_eq!(create(json!({ "serverType": "101", "serverTypeExplicit": true })), 400);
    assert_eq!(
        [json!("123"), json!(123), json!([" 123"])].map(|image| create(json!({ "image": image }))),
        [403; 3]
    );
    assert_eq!(team.api.ask("ann", "POST /v1/leases", &json!([1])).0, 400);
    assert_eq!(team.api.ask("ann", "GET /v1/usage?month=2027-13", NONE).0, 400);
    assert_eq!(team.hetzner.calls("POST"), 0);
    assert_eq!(
        team.api.ask("", "POST /v1/auth/github/start", &json!({ "provider": "x".repeat(65 << 10) })).0,
        413
    );
}
