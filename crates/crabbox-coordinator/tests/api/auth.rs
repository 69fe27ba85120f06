//! Who gets in, and as whom.

use std::process::Command;

use crabbox_testkit::{Coordinator, Database, GitHub, Outcome};
use ct_codecs::{Base64UrlSafeNoPadding as Base64, Decoder, Encoder, Hex};
use serde_json::{Value, json};

use crate::{NONE, PROGRAM, Team};

const SECRET: &str = "poll-secret";

fn ask(team: &Team, request: &str, headers: &[(&str, &str)], body: &Value) -> (u16, Value) {
    let headers = Vec::from_iter(headers.iter().map(|(name, value)| (*name, value.to_string())));
    Coordinator::ask_at(&team.api.url, request, &headers, body)
        .map(|answer| (answer.status, answer.json()))
        .unwrap()
}

fn whoami(team: &Team, token: &str, headers: &[(&str, &str)]) -> (u16, Value) {
    let (status, mut who) = ask(
        team,
        "GET /v1/whoami",
        &[headers, &[("authorization", &format!("Bearer {token}"))]].concat(),
        NONE,
    );
    (status, who["owner"].take())
}

fn start_login(team: &Team) -> (u16, Value) {
    let hash = Hex::encode_to_string(ring::digest::digest(&ring::digest::SHA256, SECRET.as_bytes())).unwrap();
    let start = json!({ "pollSecretHash": hash, "loopbackRedirectURI": format!("http://127.0.0.1:1/crabbox/oauth/{hash}") });
    ask(team, "POST /v1/auth/github/start", &[], &start)
}

/// The token, if GitHub's account with this login gets one.
fn log_in(team: &Team, login: &str) -> Option<String> {
    let started = start_login(team).1;
    let callback = format!(
        "GET /v1/auth/github/callback?code={login}&state={}",
        started["url"].as_str()?.split_once("state=")?.1
    );
    let [first, second] = [(); 2].map(|()| Coordinator::ask_at(&team.api.url, &callback, &[], NONE).unwrap());
    assert_eq!(second.status, 400);
    let poll = |secret, confirmation| {
        ask(
            team,
            "POST /v1/auth/github/poll",
            &[],
            &json!({ "loginID": started["loginID"], "pollSecret": secret, "browserConfirmation": confirmation }),
        )
    };
    let Some((_, confirmation)) = first.header("location").split_once("?confirmation=") else {
        assert_eq!((first.status, &poll(SECRET, "").1["status"]), (403, &json!("failed")));
        return None;
    };
    assert_eq!(poll(SECRET, "").1["status"], "confirmation_required");
    assert_eq!([poll("other", confirmation).0, poll(SECRET, "other").0], [403, 403]);
    let token = poll(SECRET, confirmation).1["token"].as_str().unwrap().into();
    assert_eq!(poll(SECRET, confirmation).0, 410);
    Some(token)
}

#[test]
fn every_route_lets_in_exactly_the_callers_that_it_is_for() {
    const OPEN: [&str; 4] = ["/v1/health", "/v1/ready", "/v1/openapi.json", "/v1/auth/"];
    let github = GitHub::start(
        json!({ "ann": { "id": 1, "state": "active" }, "ops": { "id": 2, "state": "active" } }),
    );
    let more = [
        ("GITHUB_ADMIN_OWNERS", "github:2"),
        ("TRUSTED_PROXY_CIDRS", "127.0.0.0/8"),
        ("TRUSTED_USER_HEADER", "x-user"),
        ("TRUSTED_PROXY_SECRET", "s"),
    ];
    let team = &Team::on(Database::sqlite(), &[&github.variables()[..], &more].concat());
    let [user, boss] = ["ann", "ops"].map(|login| log_in(team, login).unwrap());
    let [wrong, forged, shared, user, admin, boss] =
        ["wrong", &format!("{user}A"), Coordinator::SHARED, &user, Coordinator::ADMIN, &boss]
            .map(|it| format!("Bearer {it}"));
    let bearer = |token| vec![("authorization", token)];
    let strangers = [
        vec![],
        bearer(&*wrong),
        bearer(&forged),
        vec![("x-user", "eve")],
        vec![("x-crabbox-admin", "true")],
    ];
    let members = [bearer(&shared), bearer(&user), vec![("x-user", "pat"), ("x-crabbox-proxy-secret", "s")]];
    let admins = [bearer(&admin), bearer(&boss)];
    let description = team.api.get("", "/v1/openapi.json");
    let routes = description["paths"]
        .as_object()
        .unwrap()
        .iter()
        .flat_map(|(path, methods)| methods.as_object().unwrap().keys().map(move |it| (it, path)));
    let routes = Vec::from_iter(routes.filter(|(_, path)| !OPEN.iter().any(|open| path.starts_with(open))));
    assert_eq!(routes.len(), 30);
    for (method, path) in routes {
        let request = format!("{} {}", method.to_uppercase(), path.replace("{id}", "nothing"));
        let is_admins = ["/v1/admin/", "/v1/pool", "/metrics"].iter().any(|start| path.starts_with(start));
        let refusal = |headers: &Vec<_>| {
            Some(ask(team, &request, headers, NONE).0).filter(|status| matches!(status, 401 | 403 | 500..))
        };
        assert_eq!(strangers.each_ref().map(refusal), [Some(401); 5], "{request}");
        assert_eq!(members.each_ref().map(refusal), [is_admins.then_some(403); 3], "{request}");
        assert_eq!(admins.each_ref().map(refusal), [None; 2], "{request}");
    }
    assert_eq!(whoami(team, Coordinator::SHARED, &[("x-crabbox-owner", "GitHub:2")]).0, 403);
    assert!(!team.api.log().contains("cbxu_") && !team.api.log().contains("gho_"));
}

#[test]
fn a_login_needs_the_org_and_a_team_and_ends_with_them_or_a_logout() {
    let teams = Vec::from_iter((0..150).map(|number| format!("team-{number}")));
    for database in Database::both() {
        let github = GitHub::start(json!({
            "ann": { "id": 1, "state": "active", "teams": teams }, "invited": { "id": 2, "state": "pending", "teams": teams },
            "teamless": { "id": 3, "state": "active" }, "outsider": { "id": 4 }, "barred": { "id": 5, "state": "active", "teams": teams },
        }));
        let more = [
            ("GITHUB_ALLOWED_TEAMS", "acme/team-120"),
            ("GITHUB_REVOKED_USERS", "github:5"),
            ("GITHUB_MEMBERSHIP_CACHE_SECONDS", "0"),
        ];
        let team = &Team::on(database, &[&github.variables()[..], &more].concat());
        assert_eq!(
            ["invited", "teamless", "outsider", "barred", "unknown"].map(|login| log_in(team, login)),
            [const { None }; 5]
        );
        let [first, second] = ["ann"; 2].map(|login| log_in(team, login).unwrap());
        assert_eq!(whoami(team, &first, &[("x-crabbox-owner", "eve")]), (200, json!("github:1")));
        assert_eq!(
            ask(team, "POST /v1/auth/logout", &[("authorization", &format!("Bearer {first}"))], NONE).0,
            200
        );
        assert_eq!([&first, &second].map(|token| whoami(team, token, &[]).0), [401, 200]);
        for (is_down, status) in [(true, 200), (false, 401)] {
            let mut state = github.state.lock().unwrap();
            (state["isDown"], state["accounts"]["ann"]["teams"]) = (is_down.into(), json!([]));
            drop(state);
            assert_eq!(whoami(team, &second, &[]).0, status);
        }
        assert_eq!(Vec::from_iter((0..11).map(|_| start_login(team).0))[9..], [200, 429]);
    }
}

#[test]
fn an_access_assertion_counts_only_if_it_verifies_and_a_header_only_from_a_proxy() {
    let (github, folder) = (GitHub::start(Value::Null), tempfile::tempdir().unwrap());
    let sh = |script: &str| {
        Outcome::of(Command::new("sh").args(["-ec", script]).current_dir(&folder)).success().stdout
    };
    let encoded = |hex: &str| {
        Base64::encode_to_string(
            Hex::decode_to_vec(hex.trim().rsplit(['=', ' ']).next().unwrap(), None).unwrap(),
        )
        .unwrap()
    };
    let modulus = encoded(&sh(
        "openssl genrsa -out other 2048; openssl genrsa -out key 2048; openssl rsa -in key -noout -modulus",
    ));
    github.state.lock().unwrap()["keys"] = json!([{ "kid": "1", "kty": "RSA", "n": modulus, "e": "AQAB" }]);
    let variables = [
        ("ACCESS_TEAM_DOMAIN", &*github.url),
        ("ACCESS_AUD", "app"),
        ("TRUSTED_PROXY_CIDRS", "192.0.2.0/24"),
        ("TRUSTED_USER_HEADER", "x-user"),
    ];
    let team = &Team::on(Database::sqlite(), &variables);
    let owner = |key: &str, (claim, value): (&str, Value)| {
        let mut claims = json!({ "iss": github.url, "aud": ["app"], "exp": 9_999_999_999_u64, "email": "ann@example.com" });
        claims[claim] = value;
        let signed = [json!({ "alg": "RS256", "kid": "1" }), claims]
            .map(|it| Base64::encode_to_string(it.to_string()).unwrap())
            .join(".");
        let signature = encoded(&sh(&format!("printf %s {signed} | openssl dgst -sha256 -hex -sign {key}")));
        whoami(
            team,
            Coordinator::SHARED,
            &[("cf-access-jwt-assertion", &format!("{signed}.{signature}")), ("x-crabbox-owner", "eve")],
        )
    };
    assert_eq!(owner("key", ("nbf", json!(1))), (200, json!("ann@example.com")));
    for (key, change) in [
        ("other", ("nbf", json!(1))),
        ("key", ("exp", json!(1))),
        ("key", ("aud", json!(["b"]))),
        ("key", ("iss", json!("c"))),
    ] {
        assert_eq!(owner(key, change).0, 401);
    }
    assert_eq!(
        ask(team, "GET /v1/whoami", &[("x-user", "eve"), ("x-forwarded-for", "192.0.2.1")], NONE).0,
        401
    );
}

#[test]
fn it_does_not_start_without_a_token_or_with_a_limit_that_it_cannot_read() {
    let database = Database::sqlite();
    let serve = |variables: &[(&str, &str)]| {
        Outcome::of(database.command(PROGRAM).arg("serve").env("PORT", "0").envs(variables.iter().copied()))
    };
    serve(&[]).fails(2, "set CRABBOX_SHARED_TOKEN");
    serve(&[("CRABBOX_SHARED_TOKEN", "t"), ("CRABBOX_MAX_MONTHLY_USD", "1,000")])
        .fails(2, "CRABBOX_MAX_MONTHLY_USD");
}
