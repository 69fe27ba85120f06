//! Cloudflare Access's assertion of who is behind a request, which is a JWT signed with RS256.

use std::sync::Mutex;
use std::time::{Duration, Instant};

use crabbox_api::Time;
use crabbox_api::http::Call;
use ring::signature::{RSA_PKCS1_2048_8192_SHA256, RsaPublicKeyComponents};
use serde_json::Value;

use super::{decode, unauthorized};
use crate::app::{App, locked};
use crate::refusal::{Outcome, Refusal};

const KEY_LIFE: Duration = Duration::from_secs(3600);
/// So that made-up key ids cost no more than this many fetches.
const SHORTEST_PAUSE: Duration = Duration::from_secs(10);
const CLOCK_SKEW: f64 = 30.0;

/// The team's keys, and when they were last asked for.
#[derive(Default)]
pub struct Keys(Mutex<Option<(Instant, Value)>>);

impl Keys {
    fn get(&self, origin: &str, id: &Value) -> Outcome<Option<Value>> {
        let pick = |keys: &Value| keys["keys"].as_array()?.iter().find(|key| key["kid"] == *id).cloned();
        let mut known = locked(&self.0);
        let is_fresh = |(at, keys): &(Instant, Value)| {
            at.elapsed() < if pick(keys).is_some() { KEY_LIFE } else { SHORTEST_PAUSE }
        };
        if !known.as_ref().is_some_and(is_fresh) {
            let url = &format!("{origin}/cdn-cgi/access/certs");
            let answer =
                Call { method: "GET", url, headers: &[], body: None, timeout: Duration::from_secs(5) }.send();
            let fetched = answer.ok().map(|answer| answer.json()).filter(|keys| keys["keys"].is_array());
            *known =
                Some((Instant::now(), fetched.or(known.take().map(|(_, keys)| keys)).unwrap_or_default()));
        }
        let keys = known.as_ref().map(|(_, keys)| keys).filter(|keys| !keys.is_null());
        keys.map(pick).ok_or_else(|| Refusal::unavailable("Cloudflare Access", "it gives no keys"))
    }
}

/// `None` if there is no assertion to go by, or it is a service's. One that does not hold is refused.
pub fn email(app: &App, assertion: &str) -> Outcome<Option<String>> {
    let Some((origin, audience)) = app.config.access.as_ref().filter(|_| !assertion.is_empty()) else {
        return Ok(None);
    };
    let (signed, signature) = assertion.rsplit_once('.').unwrap_or_default();
    let json = |part: &str| {
        decode(part).and_then(|bytes| serde_json::from_slice::<Value>(&bytes).ok()).unwrap_or_default()
    };
    let (header, claims) = signed
        .split_once('.')
        .map(|(header, claims)| (json(header), json(claims)))
        .ok_or_else(unauthorized)?;
    let key = app
        .checks
        .access_keys
        .get(origin, &header["kid"])?
        .filter(|_| header["alg"] == "RS256")
        .ok_or_else(unauthorized)?;
    let [n, e, signature] = [key["n"].as_str(), key["e"].as_str(), Some(signature)]
        .map(|it| it.and_then(decode).unwrap_or_default());
    RsaPublicKeyComponents { n, e }
        .verify(&RSA_PKCS1_2048_8192_SHA256, signed.as_bytes(), &signature)
        .map_err(|_| unauthorized())?;
    let now = Time::now().0 as f64 / 1000.0;
    let is_for_us = claims["aud"] == **audience
        || claims["aud"].as_array().is_some_and(|all| all.iter().any(|it| it == audience));
    let is_current = claims["exp"].as_f64().is_some_and(|end| end > now)
        && claims["nbf"].as_f64().is_none_or(|start| start <= now + CLOCK_SKEW);
    (is_for_us && is_current && claims["iss"] == **origin)
        .then(|| claims["email"].as_str().map(String::from))
        .ok_or_else(unauthorized)
}
