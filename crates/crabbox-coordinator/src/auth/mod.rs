//! Who is asking.

mod access;
mod github;
pub mod login;
mod token;

use std::net::IpAddr;

use crabbox_api::account::Identity as Who;
use ct_codecs::{Base64UrlSafeNoPadding as Base64, Decoder, Encoder};
use hyper::HeaderMap;
use ring::digest::{SHA256, digest};

use crate::app::App;
use crate::refusal::{Outcome, Refusal, check_text, given, or};

/// What has been checked with others, and need not be again for a while.
#[derive(Default)]
pub struct Checks {
    members: github::Members,
    access_keys: access::Keys,
}

/// A request's headers, and the address that they came from.
pub struct Sender {
    pub headers: HeaderMap,
    pub peer: IpAddr,
}

fn encode(bytes: impl AsRef<[u8]>) -> String {
    Base64::encode_to_string(bytes).expect("it is short")
}

fn decode(text: &str) -> Option<Vec<u8>> {
    Base64::decode_to_vec(text, None).ok()
}

/// Digests are compared, so the time tells nothing of the secret.
fn is_secret(secret: &str, offered: &str) -> bool {
    !secret.is_empty()
        && digest(&SHA256, secret.as_bytes()).as_ref() == digest(&SHA256, offered.as_bytes()).as_ref()
}

fn unauthorized() -> Refusal {
    Refusal::bare(401, "unauthorized")
}

impl Sender {
    /// Empty unless it is there exactly once.
    pub fn header(&self, name: &str) -> &str {
        let mut values = self.headers.get_all(name).iter();
        values
            .next()
            .filter(|_| values.next().is_none())
            .and_then(|it| str::from_utf8(it.as_bytes()).ok())
            .unwrap_or_default()
            .trim()
    }

    fn bearer(&self) -> &str {
        let (scheme, token) = self.header("authorization").split_once(' ').unwrap_or_default();
        if scheme.eq_ignore_ascii_case("bearer") { token.trim() } else { "" }
    }

    fn is_trusted_proxy(&self, app: &App) -> bool {
        let proxy = &app.config.proxy;
        proxy.ranges.iter().any(|range| range.contains(&self.peer.to_canonical()))
            && (proxy.secret.is_empty() || is_secret(&proxy.secret, self.header("x-crabbox-proxy-secret")))
    }

    /// The client's own, as far as it can be believed.
    fn address(&self, app: &App) -> IpAddr {
        let forwarded =
            self.header("x-forwarded-for").rsplit(',').next().and_then(|last| last.trim().parse().ok());
        forwarded.filter(|_| self.is_trusted_proxy(app)).unwrap_or(self.peer)
    }

    pub fn identify(&self, app: &App) -> Outcome<Who> {
        let (config, bearer) = (&app.config, self.bearer());
        let by_proxy = given(self.header(&config.proxy.user_header)).filter(|_| self.is_trusted_proxy(app));
        let admin = is_secret(&config.admin_token, bearer);
        let (owner, org, auth) = if admin || is_secret(&config.shared_token, bearer) {
            let pinned = given(&config.shared_owner).filter(|_| !admin);
            let org = if pinned.is_some() { "" } else { self.header("x-crabbox-org") };
            let vouched = access::email(app, self.header("cf-access-jwt-assertion"))?.or(by_proxy);
            (
                vouched.or(pinned).unwrap_or(or(self.header("x-crabbox-owner"), "unknown")),
                or(org, &config.default_org),
                "bearer",
            )
        } else if bearer.starts_with(token::PREFIX) {
            return github::identify(app, bearer);
        } else {
            (by_proxy.ok_or_else(unauthorized)?, or(&config.proxy.org, &config.default_org), "proxy")
        };
        if !admin && owner.to_lowercase().starts_with("github:") {
            return Err(Refusal::new(403, "forbidden", "only a GitHub login acts as a github: owner"));
        }
        check_text("the owner", &owner, 320)?;
        if org.len() > 63 || !org.bytes().all(|byte| matches!(byte, b' '..=b'~')) {
            return Err(Refusal::bad("invalid_org", "an org is 1 to 63 printable ASCII characters"));
        }
        Ok(Who { owner, org, auth: auth.into(), admin, token_expires_at: None })
    }
}
