//! Outbound HTTP. No redirect is followed, so no credential reaches another origin.

use std::sync::{Arc, LazyLock};
use std::time::Duration;

use crabbox_core::{ErrorKind, Result};
use serde_json::Value;
use ureq::http::{HeaderMap, Request};
use ureq::tls::{RootCerts, TlsConfig};
use ureq::{Agent, Error, Timeout};

const CONNECTING: Duration = Duration::from_secs(5);
/// Above a run's whole log, as JSON.
const LARGEST_ANSWER: u64 = 64 << 20;

#[expect(
    deprecated,
    reason = "it lacks post-quantum key exchange, but the other provider is a far larger C build"
)]
pub fn cryptography() -> Arc<rustls::crypto::CryptoProvider> {
    rustls::crypto::ring::default_provider().into()
}

static AGENT: LazyLock<Agent> = LazyLock::new(|| {
    let tls = TlsConfig::builder().root_certs(RootCerts::PlatformVerifier);
    let tls = tls.unversioned_rustls_crypto_provider(cryptography());
    let config = Agent::config_builder().tls_config(tls.build()).max_redirects(0).http_status_as_error(false);
    let config = config.timeout_connect(Some(CONNECTING)).timeout_resolve(Some(CONNECTING));
    config
        .max_idle_connections_per_host(32)
        .max_idle_connections(64)
        .user_agent(concat!("crabbox/", env!("CARGO_PKG_VERSION")))
        .build()
        .into()
});

pub struct Call<'a> {
    pub method: &'a str,
    pub url: &'a str,
    pub headers: &'a [(&'a str, String)],
    pub body: Option<&'a Value>,
    pub timeout: Duration,
}

/// With any status.
pub struct Answer {
    pub status: u16,
    pub body: Vec<u8>,
    headers: HeaderMap,
}

impl Answer {
    pub fn is_success(&self) -> bool {
        (200..300).contains(&self.status)
    }

    /// Empty if there is none.
    pub fn header(&self, name: &str) -> &str {
        self.headers.get(name).and_then(|value| value.to_str().ok()).unwrap_or_default()
    }

    /// `Null` unless it is JSON.
    pub fn json(&self) -> Value {
        serde_json::from_slice(&self.body).unwrap_or_default()
    }
}

impl Call<'_> {
    /// Fails with `Unreachable` if nothing was sent, and else with `ResultUnknown`.
    pub fn send(&self) -> Result<Answer> {
        let request =
            Request::builder().method(self.method).uri(self.url).header("content-type", "application/json");
        let request =
            self.headers.iter().fold(request, |request, (name, value)| request.header(*name, value));
        // The cause could quote a credential.
        let unfit = |_| {
            ErrorKind::Usage.error(format!(
                "{} or a credential for it has a character that HTTP cannot carry",
                self.origin()
            ))
        };
        let request = request.body(self.body.map(Value::to_string).unwrap_or_default()).map_err(unfit)?;
        let exchange = || {
            let request = AGENT.configure_request(request).timeout_global(Some(self.timeout)).build();
            let (head, body) = AGENT.run(request)?.into_parts();
            let body = body.into_with_config().limit(LARGEST_ANSWER).read_to_vec()?;
            Ok(Answer { status: head.status.as_u16(), body, headers: head.headers })
        };
        exchange().map_err(|cause| match &cause {
            Error::HostNotFound
            | Error::ConnectionFailed
            | Error::Timeout(Timeout::Resolve | Timeout::Connect)
            | Error::Tls(_)
            | Error::Rustls(_) => {
                ErrorKind::Unreachable.error(format!("cannot reach {}: {cause}", self.origin()))
            }
            Error::Io(io) if io.kind() == std::io::ErrorKind::ConnectionRefused => {
                ErrorKind::Unreachable.error(format!("cannot reach {}: {io}", self.origin()))
            }
            _ => ErrorKind::ResultUnknown.error(format!("no answer from {}: {cause}", self.origin())),
        })
    }

    fn origin(&self) -> &str {
        self.url.split('/').nth(2).unwrap_or(self.url)
    }
}

/// `?name=value&...` of those that have a value, or nothing.
pub fn query(pairs: &[(&str, &str)]) -> String {
    let given = pairs.iter().filter(|(_, value)| !value.is_empty());
    let text = form_urlencoded::Serializer::new(String::new()).extend_pairs(given).finish();
    if text.is_empty() { text } else { format!("?{text}") }
}

/// For a setting that names a service, and so gets its credential.
pub fn check_base_url(text: &str) -> Result<(), String> {
    let url: ureq::http::Uri = text.parse().map_err(|_| "that is not a URL")?;
    match (url.scheme_str(), url.authority()) {
        (Some("http" | "https"), Some(host)) if !host.as_str().contains('@') && url.query().is_none() => {
            Ok(())
        }
        _ => Err("give an http or https URL, with no password and no query".into()),
    }
}
