//! Calls to the Hetzner Cloud API: the token, paging, waiting out a refusal, and sorting failures.

use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};
use std::{env, thread};

use crabbox_api::http::{self, Answer, Call};
use crabbox_core::{Error, ErrorKind, Result, id};
use crabbox_link::Notice;
use serde_json::Value;
use sha2::{Digest, Sha256};

use crate::contract::Caller;

/// For one answer, and for a refusal to pass if the caller has no deadline.
const PATIENCE: Duration = Duration::from_secs(60);
const FIRST_PAUSE: Duration = Duration::from_millis(250);
const LONGEST_PAUSE: Duration = Duration::from_secs(8);
/// The hourly quota comes back at this pace, long before `RateLimit-Reset`, when it is whole again.
const REFILL: Duration = Duration::from_secs(1);
const MOST_READS: u32 = 3;
const NO_CAPACITY: [&str; 5] = [
    "invalid_server_type",
    "no_space_left_in_location",
    "placement_error",
    "resource_limit_exceeded",
    "resource_unavailable",
];
const UNDECIDED: [&str; 4] = ["server_error", "service_error", "timeout", "unknown_error"];

pub(super) struct Api {
    pub base: String,
    pub token: Option<String>,
    pub caller: Caller,
}

pub(super) struct Failure {
    /// Empty unless Hetzner itself has answered.
    pub code: String,
    pub error: Error,
}

impl From<Failure> for Error {
    fn from(failure: Failure) -> Self {
        failure.error
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self { code: String::new(), error }
    }
}

pub(super) fn token() -> Option<String> {
    let given = ["HCLOUD_TOKEN", "HETZNER_TOKEN"].into_iter().filter_map(|name| env::var(name).ok());
    given.map(|token| token.trim().to_owned()).find(|token| !token.is_empty())
}

pub(super) fn text(value: &Value) -> String {
    value.as_str().unwrap_or_default().into()
}

pub(super) fn unreadable(what: &str) -> Error {
    ErrorKind::Provider.error(format!("cannot read Hetzner's answer about {what}"))
}

/// Only a number can stand in the path, so that a damaged record cannot name anything else.
pub(super) fn path(collection: &str, id: &str) -> Result<String> {
    let unfit = |_| ErrorKind::Usage.error(format!("{id:?} is no id at Hetzner"));
    Ok(format!("/{collection}/{}", id.parse::<u64>().map_err(unfit)?))
}

fn sort(answer: &Answer, token: &str) -> Failure {
    let said = &answer.json()["error"];
    let (code, message) = (text(&said["code"]), text(&said["message"]));
    let is_not_offered = code == "invalid_input" && message.contains("unsupported location");
    let kind = match code.as_str() {
        code if NO_CAPACITY.contains(&code) || is_not_offered => ErrorKind::NoCapacity,
        code if UNDECIDED.contains(&code) || answer.status >= 500 || answer.status == 408 => {
            ErrorKind::ResultUnknown
        }
        _ => ErrorKind::Provider,
    };
    let cause = match code.as_str() {
        "" => format!("Hetzner answers with status {}", answer.status),
        code => format!("Hetzner says: {message} ({code})"),
    };
    let error = kind.error(cause.replace(token, "***").replace(char::is_control, " "));
    let error = match code.as_str() {
        "unauthorized" | "token_readonly" => {
            error.hint("set HCLOUD_TOKEN to a token that may read and write")
        }
        "rate_limit_exceeded" => error.hint("the project's hourly quota is used up, so try again later"),
        _ => error,
    };
    Failure { code, error }
}

impl Api {
    fn token(&self) -> Result<&str> {
        self.token.as_deref().ok_or_else(|| {
            let error = ErrorKind::Provider.error("the hetzner provider needs a token");
            error.hint("set HCLOUD_TOKEN or HETZNER_TOKEN")
        })
    }

    /// The API never names a token's project, but one token is always of the same project.
    pub fn token_digest(&self) -> Result<String> {
        Ok(id::hex(&Sha256::digest(format!("crabbox account {}", self.token()?))[..8]))
    }

    /// Only a read, or what Hetzner has refused, is sent again.
    pub fn call(&self, method: &str, path: &str, body: Option<&Value>) -> Result<Value, Failure> {
        let (token, url) = (self.token()?, format!("{}{path}", self.base));
        let headers = &[("authorization", format!("Bearer {token}"))];
        let deadline = self.caller.deadline.unwrap_or_else(|| Instant::now() + PATIENCE);
        let left = || deadline.saturating_duration_since(Instant::now());
        let (is_read, mut pause, mut tries) = (method == "GET", FIRST_PAUSE, 1);
        loop {
            // To give up on a change early would only leave its outcome unknown.
            let timeout = if is_read { left().clamp(LONGEST_PAUSE, PATIENCE) } else { PATIENCE };
            let (mut failure, limit_ends) = match (Call { method, url: &url, headers, body, timeout }).send()
            {
                Ok(answer) if answer.is_success() => return Ok(answer.json()),
                Ok(answer) => {
                    let reset = || answer.header("ratelimit-reset").parse().unwrap_or(u32::MAX);
                    (sort(&answer, token), (answer.status == 429).then(reset))
                }
                Err(error) => (error.into(), None),
            };
            let kind = failure.error.kind;
            let is_busy = matches!(failure.code.as_str(), "locked" | "conflict") && path != "/servers";
            let wait = match limit_ends.map(|end| UNIX_EPOCH + Duration::from_secs(end.into())) {
                Some(end) => {
                    let until_reset = end.duration_since(SystemTime::now()).unwrap_or_default();
                    Some((until_reset.clamp(REFILL, pause.max(REFILL)), "rate limit"))
                }
                None if is_busy => Some((pause, "running action")),
                None if is_read && kind == ErrorKind::ResultUnknown && tries < MOST_READS => {
                    Some((pause, "failure"))
                }
                None => None,
            };
            let Some((wait, reason)) = wait.filter(|(wait, _)| *wait < left()) else {
                // To the lease engine, what is unreachable is a machine.
                if kind == ErrorKind::Unreachable || (is_read && kind != ErrorKind::Usage) {
                    failure.error.kind = ErrorKind::Provider;
                }
                return Err(failure);
            };
            self.caller.notify(Notice::Step(format!("waiting for Hetzner's {reason} to pass")));
            thread::sleep(wait);
            (pause, tries) = ((wait * 2).min(LONGEST_PAUSE), tries + 1);
        }
    }

    /// `None` only if Hetzner itself says that this project has no such thing.
    pub fn if_present(&self, method: &str, path: &str) -> Result<Option<Value>> {
        match self.call(method, path, None) {
            Err(failure) if failure.code == "not_found" => Ok(None),
            answer => Ok(Some(answer?)),
        }
    }

    pub fn all(&self, collection: &str, filters: &[(&str, &str)]) -> Result<Vec<Value>> {
        let (mut all, mut page) = (Vec::new(), 1);
        loop {
            let query = http::query(&[filters, &[("per_page", "50"), ("page", &page.to_string())]].concat());
            let answer = self.call("GET", &format!("/{collection}{query}"), None)?;
            all.extend_from_slice(answer[collection].as_array().ok_or_else(|| unreadable(collection))?);
            match answer["meta"]["pagination"]["next_page"].as_u64() {
                None => return Ok(all),
                Some(next) if next > page => page = next,
                Some(_) => return Err(unreadable(collection)),
            }
        }
    }
}
