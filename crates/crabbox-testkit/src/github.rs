//! A stateful fake of what a login asks of GitHub. It also serves a Cloudflare Access team's keys.

use std::io::BufReader;
use std::sync::{Arc, Mutex};
use std::thread;

use serde_json::{Value, json};

use crate::hetzner::wire::{self, Reply, Request};
use crate::listener::Listener;

pub struct GitHub {
    /// Each of `accounts`, by its login, has an `id`, a `state` in the org `acme`, and `teams`. There are also `keys` and `isDown`.
    pub state: Arc<Mutex<Value>>,
    /// For its API, and as the team's domain.
    pub url: String,
    token_url: String,
    _listener: Listener,
}

/// A browser's code is the login of its account.
fn answer(state: &Value, request: &Request) -> Reply {
    let login = request.token.strip_prefix("gho_").unwrap_or_default();
    let account = &state["accounts"][login];
    match request.path()[..] {
        _ if state["isDown"] == true => (502, Value::Null),
        ["cdn-cgi", "access", "certs"] => (200, json!({ "keys": state["keys"] })),
        ["access_token"] => {
            match request.body["code"].as_str().filter(|_| request.body["client_secret"] == "client-secret") {
                Some(code) => (200, json!({ "access_token": format!("gho_{code}"), "token_type": "bearer" })),
                None => (200, json!({ "error": "incorrect_client_credentials" })),
            }
        }
        _ if account.is_null() => (401, json!({ "message": "Bad credentials" })),
        ["user"] => (200, json!({ "id": account["id"], "login": login })),
        ["user", "memberships", "orgs", "acme"] if !account["state"].is_null() => {
            (200, json!({ "state": account["state"] }))
        }
        ["user", "teams"] => {
            let [size, page] =
                ["per_page", "page"].map(|name| request.parameter(name).unwrap().parse::<usize>().unwrap());
            let teams = account["teams"].as_array().into_iter().flatten().skip(size * (page - 1)).take(size);
            (200, teams.map(|slug| json!({ "slug": slug, "organization": { "login": "Acme" } })).collect())
        }
        _ => (404, json!({ "message": "Not Found" })),
    }
}

impl GitHub {
    pub fn start(accounts: Value) -> Self {
        let state = Arc::new(Mutex::new(json!({ "accounts": accounts })));
        let shared = state.clone();
        let _listener = Listener::start(move |stream| {
            let state = shared.clone();
            thread::spawn(move || {
                let mut input = BufReader::new(&stream);
                while let Some(request) = Request::read(&mut input) {
                    wire::write(&stream, &answer(&state.lock().unwrap(), &request));
                }
            });
        });
        let url = format!("http://127.0.0.1:{}/v1", _listener.port);
        Self { state, token_url: format!("{url}/access_token"), url, _listener }
    }

    /// For [`crate::Coordinator::start`].
    pub fn variables(&self) -> Vec<(&str, &str)> {
        vec![
            ("GITHUB_CLIENT_ID", "client"),
            ("GITHUB_CLIENT_SECRET", "client-secret"),
            ("SESSION_SECRET", "session-secret"),
            ("GITHUB_ALLOWED_ORG", "Acme"),
            ("PUBLIC_URL", "https://crabbox.invalid"),
            ("GITHUB_API_URL", &self.url),
            ("GITHUB_TOKEN_URL", &self.token_url),
        ]
    }
}
