//! Runs, and the control socket.

use std::net::TcpStream;
use std::time::Duration;

use crabbox_testkit::Coordinator;
use serde_json::{Value, json};
use tokio_tungstenite::tungstenite::client::IntoClientRequest;
use tokio_tungstenite::tungstenite::{self, Message, WebSocket};

use crate::{NONE, Team};

fn begin(team: &Team, who: &str, body: Value) -> String {
    team.api.ask(who, "POST /v1/runs", &body).1["run"]["id"].as_str().unwrap().into()
}

#[test]
fn the_first_finish_stands_and_only_a_runs_owner_writes_to_it() {
    for team in Team::both(&[]) {
        let lease = team.create("ann", 1, json!({}));
        team.api.ask(
            "ann",
            &format!("PUT {}", crate::path(1, "/share")),
            &json!({ "users": { "bob": "use" } }),
        );
        let run = format!(
            "/v1/runs/{}",
            begin(&team, "bob", json!({ "leaseID": lease["id"], "command": ["make"] }))
        );
        let finish = |who, status: u8| {
            team.api.ask(
                who,
                &format!("POST {run}/finish"),
                &json!({ "exitCode": status, "log": format!("{status}\0é") }),
            )
        };
        assert_eq!([finish("ann", 1).0, finish("eve", 1).0], [403, 404]);
        assert_eq!([finish("bob", 3), finish("bob", 0)].map(|it| it.1["run"]["exitCode"].clone()), [3, 3]);
        let log = Coordinator::ask_at(
            &team.api.url,
            &format!("GET {run}/logs"),
            &Coordinator::headers("ann"),
            NONE,
        )
        .unwrap();
        assert_eq!(log.body, "3\0é".as_bytes());
        assert_eq!(
            ["ann", "bob", "eve", "admin"]
                .map(|who| team.api.get(who, "/v1/runs?state=failed")["runs"].as_array().unwrap().len()),
            [1, 1, 0, 1]
        );
    }
}

fn exchange(socket: &mut WebSocket<TcpStream>, frame: Option<Value>) -> Value {
    frame.into_iter().for_each(|frame| socket.send(Message::text(frame.to_string())).unwrap());
    serde_json::from_str(socket.read().unwrap().to_text().unwrap()).unwrap()
}

#[test]
fn a_socket_carries_heartbeats_and_the_events_that_another_replica_stores() {
    for team in Team::both(&[]) {
        let (replicas, lease) = (team.replicas(&[]), team.create("ann", 1, json!({})));
        let address = replicas.first().unwrap_or(&team.api).url.trim_start_matches("http://");
        let (mut request, stream) = (
            format!("ws://{address}/v1/control").into_client_request().unwrap(),
            TcpStream::connect(address).unwrap(),
        );
        Coordinator::headers("ann")
            .into_iter()
            .for_each(|(name, value)| _ = request.headers_mut().insert(name, value.parse().unwrap()));
        stream.set_read_timeout(Some(Duration::from_secs(20))).unwrap();
        let socket = &mut tungstenite::client(request, stream).unwrap().0;
        assert_eq!(exchange(socket, None)["features"], json!(["heartbeat"]));
        assert_eq!(
            exchange(
                socket,
                Some(json!({ "type": "heartbeat", "leaseID": lease["id"], "idleTimeoutSeconds": 99 }))
            )["ok"],
            true
        );
        assert_eq!(team.lease(1)["idleTimeoutSeconds"], 99);

        let [own, foreign] = ["ann", "bob"].map(|who| begin(&team, who, json!({})));
        assert_eq!(
            exchange(socket, Some(json!({ "type": "subscribe_run", "runID": foreign })))["code"],
            "not_found"
        );
        assert_eq!(exchange(socket, Some(json!({ "type": "subscribe_run", "runID": own })))["nextSeq"], 1);
        team.api.ask(
            "ann",
            &format!("POST /v1/runs/{own}/events"),
            &json!({ "type": "stdout", "data": "hi" }),
        );
        assert_eq!(exchange(socket, None)["events"][0]["data"], "hi");

        let long = json!({ "type": "stdout", "data": "x".repeat(12_000) });
        let other = begin(&team, "ann", json!({}));
        (0..3).for_each(|_| _ = team.api.ask("ann", &format!("POST /v1/runs/{other}/events"), &long));
        let first = exchange(socket, Some(json!({ "type": "subscribe_run", "runID": other })));
        assert_eq!([&first["nextSeq"], &exchange(socket, None)["nextSeq"]], [3, 4]);
    }
}
