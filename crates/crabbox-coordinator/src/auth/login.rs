//! Logging in through GitHub.
//!
//! The token goes only to whoever has both the secret that began the login and the confirmation that the browser
//! brought to that machine's loopback. So a link that is sent to somebody else gets its sender nothing.

use std::time::Duration;

use crabbox_api::account::{LoginPoll, LoginStart, LoginStarted, LoginState};
use crabbox_api::{Time, http};
use crabbox_core::id;
use ring::digest::{SHA256, digest};
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::github::{REVOKED, claims};
use super::is_secret;
use super::token::{Claims, seal, unseal};
use crate::app::random_hex;
use crate::config::GitHub;
use crate::db::Sql;
use crate::http::{Call, Reply};
use crate::refusal::{Outcome, Refusal, check_text, given};

const KIND: &str = "login";
const LIFE: Duration = Duration::from_secs(600);
const MOST_FROM_ONE_ADDRESS: usize = 10;
const MOST_PENDING: usize = 100;

#[derive(Default, Serialize, Deserialize)]
struct Login {
    start: LoginStart,
    /// What GitHub must send back. It works once.
    state: String,
    confirmation: String,
    /// With the token sealed.
    result: Option<LoginState>,
    expires_at: Time,
}

impl Login {
    fn save(&self, sql: &mut Sql, id: &str, address: &str) -> Outcome<()> {
        sql.set_note([KIND, id, address], self.expires_at, self)
    }
}

fn github(call: &Call) -> Outcome<&GitHub> {
    call.app.config.github.as_ref().ok_or_else(|| {
        Refusal::new(503, "github_oauth_not_configured", "this coordinator has no GitHub login")
    })
}

pub fn start(call: &Call) -> Outcome<Reply> {
    let (github, start): (_, LoginStart) = (github(call)?, call.body()?);
    if !id::is_lower_hex(&start.poll_secret_hash, 64) {
        return Err(Refusal::bad("invalid_poll_secret_hash", "give a SHA-256 in hex"));
    }
    let way_back = start
        .loopback_redirect_uri
        .strip_prefix("http://127.0.0.1:")
        .and_then(|it| it.split_once("/crabbox/oauth/"));
    if !way_back.is_some_and(|(port, secret)| {
        port.bytes().all(|it| it.is_ascii_digit())
            && port.parse::<u16>().is_ok()
            && id::is_lower_hex(secret, 64)
    }) {
        return Err(Refusal::bad(
            "loopback_redirect_required",
            "give http://127.0.0.1:<port>/crabbox/oauth/<64 hex digits>",
        ));
    }
    check_text("provider", &start.provider, 64)?;
    let (login_id, address) =
        (format!("login_{}", random_hex::<16>()), call.sender.address(&call.app).to_string());
    let login = Login {
        start,
        state: format!("{login_id}.{}", random_hex::<16>()),
        expires_at: Time::now() + LIFE,
        ..Login::default()
    };
    call.app.db.write(|sql| {
        let pending = sql.rows(
            "SELECT source FROM notes WHERE kind = $1 AND expires_at > $2",
            &[KIND.into(), Time::now().into()],
        )?;
        if pending.len() >= MOST_PENDING
            || pending.iter().filter(|row| row[0].text() == address).count() >= MOST_FROM_ONE_ADDRESS
        {
            return Err(Refusal::new(
                429,
                "login_rate_limited",
                "too many logins are under way; try again in ten minutes",
            ));
        }
        login.save(sql, &login_id, &address)
    })?;
    let scope = "read:user user:email read:org";
    let query = http::query(&[
        ("client_id", &github.client_id),
        ("redirect_uri", &github.callback),
        ("scope", scope),
        ("state", &login.state),
    ]);
    Reply::ok(&LoginStarted {
        login_id,
        url: format!("https://github.com/login/oauth/authorize{query}"),
        expires_at: login.expires_at,
    })
}

/// Fails with the reason for the user.
fn admit(github: &GitHub, code: &str, provider: &str) -> Outcome<LoginState> {
    let denied = |why: &str| Refusal::new(403, "forbidden", why);
    let credential = given(code)
        .map(|code| github.exchange(&code))
        .transpose()?
        .flatten()
        .ok_or_else(|| denied("GitHub did not authorise the login"))?;
    let account = github.account(&credential)?.ok_or_else(|| denied("this GitHub account is not allowed"))?;
    let found = github
        .orgs
        .iter()
        .find_map(|org| github.is_member(&credential, org).map(|is| is.then_some(org)).transpose());
    let org =
        found.ok_or_else(|| denied("this GitHub account is in none of the allowed orgs and teams"))??.clone();
    let (secret, exp) = (&github.session_secret, (Time::now() + github.token_life).0 / 1000);
    let claims = Claims {
        jti: random_hex::<16>(),
        owner: account.owner,
        org,
        login: account.login,
        github_credential: seal(secret, &credential),
        exp,
    };
    Ok(LoginState {
        status: "complete".into(),
        token: Some(seal(secret, &claims.sign(secret))),
        token_expires_at: Some(claims.expires_at()),
        owner: Some(claims.owner),
        org: Some(claims.org),
        login: Some(claims.login),
        provider: given(provider),
        error: None,
    })
}

pub fn callback(call: &Call) -> Outcome<Reply> {
    let (github, state) = (github(call)?, call.query("state"));
    let login_id = state.split('.').next().unwrap_or_default();
    let mut login = call.app.db.write(|sql| {
        let login = sql.note::<Login>(KIND, login_id)?.filter(|login| is_secret(&login.state, state));
        let login = Login {
            state: String::new(),
            ..login.ok_or_else(|| Refusal::bad("invalid_state", "this login has expired or been used"))?
        };
        login.save(sql, login_id, "").map(|()| login)
    })?;
    let admitted = admit(github, call.query("code"), &login.start.provider);
    let failed = |refusal: &Refusal| LoginState {
        status: "failed".into(),
        error: refusal.body["message"].as_str().map(String::from),
        ..LoginState::default()
    };
    (login.result, login.confirmation) = (
        Some(admitted.as_ref().map_or_else(failed, Clone::clone)),
        format!("confirm_{}", random_hex::<16>()),
    );
    call.app.db.write(|sql| login.save(sql, login_id, ""))?;
    admitted.map(|_| {
        Reply::redirect(format!("{}?confirmation={}", login.start.loopback_redirect_uri, login.confirmation))
    })
}

pub fn poll(call: &Call) -> Outcome<Reply> {
    let (github, poll): (_, LoginPoll) = (github(call)?, call.body()?);
    if poll.login_id.is_empty() || poll.poll_secret.is_empty() {
        return Err(Refusal::bad("invalid_poll", "give loginID and pollSecret"));
    }
    let status = |code, status: &str| Reply::with(code, &json!({ "status": status }));
    let Some(login) = call.app.db.read(|sql| sql.note::<Login>(KIND, &poll.login_id))? else {
        return status(410, "expired");
    };
    let wrong = || Err(Refusal::bare(403, "forbidden"));
    match login.result {
        _ if !is_secret(
            &login.start.poll_secret_hash,
            &id::hex(digest(&SHA256, poll.poll_secret.as_bytes()).as_ref()),
        ) =>
        {
            wrong()
        }
        None => status(200, "pending"),
        Some(LoginState { error: None, .. }) if poll.browser_confirmation.is_empty() => {
            status(200, "confirmation_required")
        }
        Some(LoginState { error: None, .. })
            if !is_secret(&login.confirmation, &poll.browser_confirmation) =>
        {
            wrong()
        }
        Some(result) => {
            let is_first = call.app.db.write(|sql| {
                let is_there = sql.note::<Login>(KIND, &poll.login_id)?.is_some();
                sql.run(
                    "DELETE FROM notes WHERE kind = $1 AND name = $2",
                    &[KIND.into(), (&poll.login_id).into()],
                )
                .map(|()| is_there)
            })?;
            let token = result.token.as_ref().and_then(|token| unseal(&github.session_secret, token));
            if is_first {
                Reply::with(if token.is_some() { 200 } else { 400 }, &LoginState { token, ..result })
            } else {
                status(410, "expired")
            }
        }
    }
}

/// Revokes the user's token that asks, on every replica.
pub fn logout(call: &Call) -> Outcome<Reply> {
    let (_, claims) = claims(&call.app, call.sender.bearer())?;
    call.app.db.write(|sql| sql.set_note([REVOKED, &claims.jti, &claims.owner], claims.expires_at(), &()))?;
    Reply::ok(&json!({ "ok": true }))
}
