//! Whether a GitHub account belongs here, asked at its login and again as its token is used.

use std::collections::HashMap;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use crabbox_api::account::Identity as Who;
use crabbox_api::http::Call;
use serde_json::{Value, json};

use super::token::{Claims, unseal};
use super::unauthorized;
use crate::app::{App, locked};
use crate::config::GitHub;
use crate::refusal::{Outcome, Refusal};

pub const REVOKED: &str = "revoked token";
const TIMEOUT: Duration = Duration::from_secs(10);
/// How long an earlier answer stands in while GitHub gives none.
const OUTAGE: Duration = Duration::from_secs(3600);
const RETRY: Duration = Duration::from_secs(30);
const MOST_TEAM_PAGES: u32 = 50;

/// By each token's id: when GitHub last answered, when it is next asked, and what it said.
#[derive(Default)]
pub struct Members(Mutex<HashMap<String, (Instant, Instant, bool)>>);

pub struct Account {
    pub owner: String,
    pub login: String,
}

impl GitHub {
    /// `None` if it answers that there is none, or none for this credential.
    fn ask(&self, credential: &str, path: &str) -> Outcome<Option<Value>> {
        let headers = &[
            ("authorization", format!("Bearer {credential}")),
            ("accept", "application/vnd.github+json".into()),
        ];
        let answer = Call {
            method: "GET",
            url: &format!("{}{path}", self.api),
            headers,
            body: None,
            timeout: TIMEOUT,
        }
        .send();
        let answer = answer.map_err(|error| Refusal::unavailable("GitHub", error.cause))?;
        let is_limited =
            answer.header("x-ratelimit-remaining") == "0" || !answer.header("retry-after").is_empty();
        match answer.status {
            200 => Ok(Some(answer.json())),
            401 | 403 | 404 if !is_limited => Ok(None),
            status => Err(Refusal::unavailable("GitHub", format!("status {status}"))),
        }
    }

    /// The credential for a browser's code.
    pub fn exchange(&self, code: &str) -> Outcome<Option<String>> {
        let body = json!({ "client_id": self.client_id, "client_secret": self.client_secret, "code": code, "redirect_uri": self.callback });
        let headers = &[("accept", "application/json".into())];
        let answer =
            Call { method: "POST", url: &self.token_url, headers, body: Some(&body), timeout: TIMEOUT }
                .send();
        Ok(answer.map_err(|error| Refusal::unavailable("GitHub", error.cause))?.json()["access_token"]
            .as_str()
            .map(String::from))
    }

    pub fn account(&self, credential: &str) -> Outcome<Option<Account>> {
        let account = |user: Value| {
            Some(Account {
                owner: format!("github:{}", user["id"].as_u64()?),
                login: user["login"].as_str()?.into(),
            })
        };
        Ok(self
            .ask(credential, "/user")?
            .and_then(account)
            .filter(|account| !self.revoked.contains(&account.owner)))
    }

    /// An invitation is no membership. If teams are named, one of them must have it too.
    pub fn is_member(&self, credential: &str, org: &str) -> Outcome<bool> {
        if !self
            .ask(credential, &format!("/user/memberships/orgs/{org}"))?
            .is_some_and(|it| it["state"] == "active")
        {
            return Ok(false);
        }
        let is_allowed = |team: &Value| {
            let [its_org, slug] = [&team["organization"]["login"], &team["slug"]]
                .map(|it| it.as_str().unwrap_or_default().to_lowercase());
            its_org == org && (self.teams.contains(&slug) || self.teams.contains(&format!("{org}/{slug}")))
        };
        for page in (1..=MOST_TEAM_PAGES).take_while(|_| !self.teams.is_empty()) {
            let teams =
                self.ask(credential, &format!("/user/teams?per_page=100&page={page}"))?.unwrap_or_default();
            let teams = teams.as_array().map_or(&[][..], Vec::as_slice);
            if teams.iter().any(is_allowed) || teams.len() < 100 {
                return Ok(teams.iter().any(is_allowed));
            }
        }
        Ok(self.teams.is_empty())
    }

    fn still_belongs(&self, claims: &Claims) -> Outcome<bool> {
        let Some(credential) = unseal(&self.session_secret, &claims.github_credential) else {
            return Ok(false);
        };
        Ok(self.account(&credential)?.is_some_and(|it| it.owner == claims.owner)
            && self.is_member(&credential, &claims.org)?)
    }
}

impl Members {
    fn has(&self, github: &GitHub, claims: &Claims) -> Outcome<bool> {
        let (known, now) = (locked(&self.0).get(&claims.jti).copied(), Instant::now());
        let entry = match known {
            Some((_, next, belongs)) if next > now => return Ok(belongs),
            _ => match (github.still_belongs(claims), known) {
                (Ok(belongs), _) => (now, now + github.recheck, belongs),
                (Err(_), Some((answered, _, belongs))) if now - answered < github.recheck + OUTAGE => {
                    (answered, now + RETRY.min(github.recheck), belongs)
                }
                (Err(refusal), _) => return Err(refusal),
            },
        };
        let mut all = locked(&self.0);
        known.is_none().then(|| all.retain(|_, (answered, ..)| now - *answered < github.recheck + OUTAGE));
        all.insert(claims.jti.clone(), entry);
        Ok(entry.2)
    }
}

pub fn claims<'a>(app: &'a App, token: &str) -> Outcome<(&'a GitHub, Claims)> {
    app.config
        .github
        .as_ref()
        .and_then(|github| Some((github, Claims::of(token, &github.session_secret)?)))
        .ok_or_else(unauthorized)
}

pub fn identify(app: &App, token: &str) -> Outcome<Who> {
    let (github, claims) = claims(app, token)?;
    let is_barred = github.revoked.contains(&claims.owner) || !github.orgs.contains(&claims.org);
    if is_barred
        || app.db.read(|sql| sql.note::<()>(REVOKED, &claims.jti))?.is_some()
        || !app.checks.members.has(github, &claims)?
    {
        return Err(unauthorized());
    }
    let (admin, token_expires_at) = (github.admins.contains(&claims.owner), Some(claims.expires_at()));
    Ok(Who { owner: claims.owner, org: claims.org, auth: "github".into(), admin, token_expires_at })
}
