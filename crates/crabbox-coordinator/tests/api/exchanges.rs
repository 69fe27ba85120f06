//! What was captured from the coordinator of openclaw/crabbox, replayed.

use crabbox_testkit::{Coordinator, wait_until};
use serde_json::{Value, json};

use crate::{NONE, Team};

/// Only the type of these can be the same: they are random, or the fake's, or depend on the clock.
const VARYING: &str = "cloudID serverID host sshHostKey month runtimeSeconds estimatedUSD durationMs message";
/// An IPv4 address is part of the price here, and a release returns its reservation.
const OWN_AMOUNTS: &str = "estimatedHourlyUSD maxEstimatedUSD reservedUSD";

fn compare(theirs: &Value, ours: &Value, place: &str, differences: &mut Vec<String>) {
    let name = place.rsplit('.').next().unwrap();
    let may_differ = name.ends_with("At")
        || [VARYING, OWN_AMOUNTS].iter().any(|names| names.split(' ').any(|it| it == name));
    match (theirs, ours) {
        (Value::Object(fields), Value::Object(_)) => {
            fields.iter().for_each(|(name, value)| {
                compare(value, &ours[name], &format!("{place}.{name}"), differences)
            });
        }
        (Value::Array(theirs), Value::Array(ours)) if theirs.len() == ours.len() => {
            theirs.iter().zip(ours).for_each(|(theirs, ours)| compare(theirs, ours, place, differences));
        }
        (Value::Number(_), Value::Number(_)) if may_differ || theirs.as_f64() == ours.as_f64() => {}
        (Value::String(_), Value::String(_)) if may_differ => {}
        // That is the lock of its own cleanup job, which no client reads.
        _ if theirs == ours || name == "cleanupClaimExpiresAt" => {}
        _ => differences.push(format!("{place}: {theirs} is {ours}")),
    }
}

#[test]
fn the_captured_exchanges_get_the_same_answers() {
    let text = include_str!("exchanges.json");
    let settings = [
        ("SHARED_TOKEN", "example-shared-token"),
        ("SHARED_OWNER", "alice@example.com"),
        ("DEFAULT_ORG", "example-org"),
        ("MAX_ACTIVE_LEASES_PER_OWNER", "2"),
    ];
    let captured: Value = serde_json::from_str(text).unwrap();
    let exchanges = captured["exchanges"].as_array().unwrap();
    let named = |name: &str| exchanges.iter().find(|it| it["name"] == name).unwrap();
    let their_run = named("run create")["response"]["body"]["run"]["id"].as_str().unwrap();
    let second = named("list")["response"]["body"]["leases"][0].clone();
    for team in Team::both(&settings) {
        let (mut our_run, mut differences) = (their_run.to_owned(), Vec::new());
        let send = |request: &Value| {
            let headers = request["headers"]
                .as_object()
                .into_iter()
                .flatten()
                .filter(|(name, _)| *name != "content-type");
            let headers = Vec::from_iter(
                headers.map(|(name, value)| (name.as_str(), value.as_str().unwrap().to_owned())),
            );
            let line =
                format!("{} {}", request["method"].as_str().unwrap(), request["path"].as_str().unwrap());
            Coordinator::ask_at(&team.api.url, &line, &headers, &request["body"]).unwrap()
        };
        for exchange in exchanges {
            // The capture's note says what it leaves out.
            let (name, mut left_out) =
                (exchange["name"].as_str().unwrap(), named("create")["request"].clone());
            match name {
                "429 over the per-owner limit" => {
                    let body = &mut left_out["body"];
                    (body["leaseID"], body["ttlSeconds"], body["slug"]) =
                        (second["id"].clone(), json!(86400), second["slug"].clone());
                    body["keep"] = second["keep"].clone();
                    body["sshPublicKey"] = crate::order(2, json!({}))["sshPublicKey"].take();
                    (body["providerKey"], body["requestedSlug"]) = (json!(""), json!(""));
                    assert_eq!(send(&left_out).status, 201);
                }
                "get after cleanup finished" => {
                    wait_until("it is deleted", || {
                        team.api.get("admin", "/v1/leases/cbx_0123456789ab")["lease"]["cleanupStartedAt"]
                            .is_null()
                    });
                }
                "usage after both releases" => {
                    team.api.ask(
                        "admin",
                        &format!("POST /v1/leases/{}/release", second["id"].as_str().unwrap()),
                        NONE,
                    );
                }
                _ => {}
            }
            let exchange: Value =
                serde_json::from_str(&exchange.to_string().replace(their_run, &our_run)).unwrap();
            let answer = send(&exchange["request"]);
            let mut body = Some(answer.json())
                .filter(|it| !it.is_null())
                .unwrap_or(String::from_utf8_lossy(&answer.body).into());
            if name == "run create" {
                our_run =
                    std::mem::replace(&mut body["run"]["id"], their_run.into()).as_str().unwrap().into();
            }
            let ours = json!({ "status": answer.status, "headers": { "content-type": answer.header("content-type") }, "body": body });
            compare(&exchange["response"], &ours, name, &mut differences);
        }
        assert!(differences.is_empty(), "{}", differences.join("\n"));
    }
}
