//! A request as its handler sees it, and its answer.

use std::collections::BTreeMap;
use std::sync::Arc;

use crabbox_api::account::Identity as Who;
use http_body_util::Full;
use hyper::Response;
use hyper::body::Bytes;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::app::App;
use crate::auth::Sender;
use crate::refusal::{Outcome, Refusal};

pub const LARGEST_LIMIT: i64 = 500;
/// Each takes many times its bytes in memory.
const MOST_VALUES: usize = 100_000;

pub struct Call {
    pub app: Arc<App>,
    pub sender: Sender,
    /// `None` on a route that is open to all.
    pub(super) who: Option<Who>,
    /// What stands for `{id}` in the route.
    pub(super) name: String,
    pub(super) query: BTreeMap<String, String>,
    pub(super) body: Bytes,
}

impl Call {
    pub fn who(&self) -> &Who {
        self.who.as_ref().expect("the route needs a caller")
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    /// Empty if it is not given.
    pub fn query(&self, name: &str) -> &str {
        self.query.get(name).map_or("", |value| value.trim())
    }

    pub fn limit(&self, default: i64) -> i64 {
        self.query("limit").parse().ok().filter(|&limit| limit > 0).unwrap_or(default).min(LARGEST_LIMIT)
    }

    /// No body is an empty object.
    pub fn body<T: DeserializeOwned>(&self) -> Outcome<T> {
        match self.body.trim_ascii() {
            [] => crabbox_api::parse(b"{}").map_err(|cause| cause.to_string()),
            json if count_values(json) > MOST_VALUES => {
                Err(format!("the body has over {MOST_VALUES} values"))
            }
            json @ [b'{', ..] => {
                crabbox_api::parse(json).map_err(|cause| format!("{:.300}", cause.to_string()))
            }
            _ => Err("the body must be a JSON object".into()),
        }
        .map_err(|why| Refusal::bad("invalid_json", why))
    }
}

/// About: it counts the commas and openings outside strings.
fn count_values(json: &[u8]) -> usize {
    let (mut bytes, mut is_text, mut count) = (json.iter(), false, 0);
    while let Some(byte) = bytes.next() {
        match byte {
            b'\\' => _ = bytes.next(),
            b'"' => is_text = !is_text,
            b',' | b'[' | b'{' if !is_text => count += 1,
            _ => {}
        }
    }
    count
}

pub struct Reply(pub(super) Response<Full<Bytes>>);

impl Reply {
    pub(super) fn new(status: u16, headers: &[(&str, &str)], body: Vec<u8>) -> Self {
        let response = Response::builder()
            .status(status)
            .header("cache-control", "no-store")
            .header("x-content-type-options", "nosniff");
        let response =
            headers.iter().fold(response, |response, (name, value)| response.header(*name, *value));
        Self(response.body(body.into()).expect("our headers are valid"))
    }

    pub fn with(status: u16, body: &impl Serialize) -> Outcome<Self> {
        Ok(Self::json(status, body))
    }

    pub fn ok(body: &impl Serialize) -> Outcome<Self> {
        Self::with(200, body)
    }

    pub(super) fn json(status: u16, body: &impl Serialize) -> Self {
        Self::new(
            status,
            &[("content-type", "application/json; charset=utf-8")],
            serde_json::to_vec(body).expect("an answer is JSON"),
        )
    }

    pub fn text(status: u16, body: String) -> Self {
        Self::new(status, &[("content-type", "text/plain; charset=utf-8")], body.into())
    }

    pub fn redirect(url: String) -> Self {
        Self::new(303, &[("location", &url), ("referrer-policy", "no-referrer")], Vec::new())
    }
}
