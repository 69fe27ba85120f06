//! Asking a coordinator.

use std::process::{Command, Stdio};
use std::sync::{Arc, OnceLock, mpsc};
use std::thread;
use std::time::Duration;

use crabbox_core::{Context, Error, ErrorKind, Result};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::http::Call;

const TIMEOUT: Duration = Duration::from_secs(60);
const TOKEN_TIMEOUT: Duration = Duration::from_secs(15);

/// Empty where there is none.
#[derive(Clone, Default)]
pub struct Credentials {
    pub token: String,
    /// A program that prints one, in place of `token`.
    pub token_command: Vec<String>,
    pub admin_token: String,
    /// For Cloudflare Access in front of it.
    pub access: Vec<(&'static str, String)>,
}

#[derive(Clone)]
pub struct Client {
    pub url: String,
    pub timeout: Duration,
    credentials: Credentials,
    /// Each is worked out when it is first needed, since it can take a process.
    token: Arc<OnceLock<Result<String>>>,
    sender: Arc<OnceLock<Sender>>,
}

/// Who a holder of the shared token says that they are.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Sender {
    pub owner: String,
    pub org: String,
}

impl Sender {
    /// Git's part depends on the current folder.
    fn here() -> Self {
        let variable =
            |name| Some(std::env::var(name).ok()?.trim().to_owned()).filter(|text| !text.is_empty());
        let named =
            ["CRABBOX_OWNER", "GIT_AUTHOR_EMAIL", "GIT_COMMITTER_EMAIL"].into_iter().find_map(variable);
        Self {
            owner: named.or_else(git_email).unwrap_or_default(),
            org: variable("CRABBOX_ORG").unwrap_or_default(),
        }
    }
}

pub fn git_email() -> Option<String> {
    first_line(&["git", "config", "user.email"].map(String::from)).ok()
}

/// With the status 0 if no answer came.
#[derive(Debug)]
pub struct Failure {
    pub status: u16,
    pub code: String,
    pub error: Error,
}

impl Failure {
    /// Whether the same request may do better later.
    pub fn may_pass(&self) -> bool {
        matches!(self.status, 408 | 500..)
            || matches!(self.error.kind, ErrorKind::Unreachable | ErrorKind::ResultUnknown)
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self { status: 0, code: String::new(), error }
    }
}

impl From<Failure> for Error {
    fn from(failure: Failure) -> Self {
        let is_unanswered = failure.error.kind == ErrorKind::ResultUnknown;
        if is_unanswered { failure.error.into_kind(ErrorKind::Other) } else { failure.error }
    }
}

fn first_line(words: &[String]) -> Result<String> {
    let (mut command, (done, outcome)) = (Command::new(&words[0]), mpsc::channel());
    command.args(&words[1..]).stdin(Stdio::null()).stderr(Stdio::null());
    thread::spawn(move || done.send(command.output()));
    let output = outcome
        .recv_timeout(TOKEN_TIMEOUT)
        .context(ErrorKind::Provider, || format!("wait for {}", words[0]))?;
    let output = output.context(ErrorKind::Provider, || format!("run {}", words[0]))?;
    let line = String::from_utf8_lossy(output.stdout.trim_ascii()).into_owned();
    let failure = ErrorKind::Provider.error(format!("{} failed, or printed other than one line", words[0]));
    Some(line).filter(|line| output.status.success() && line.lines().count() == 1).ok_or(failure)
}

impl Client {
    pub fn new(url: &str, credentials: Credentials) -> Self {
        Self {
            url: url.trim_end_matches('/').into(),
            timeout: TIMEOUT,
            credentials,
            token: Arc::default(),
            sender: Arc::default(),
        }
    }

    /// With the admin token, if there is one.
    pub fn as_admin(&self) -> Self {
        match self.credentials.admin_token.clone() {
            token if token.is_empty() => self.clone(),
            token => Self::new(
                &self.url,
                Credentials { token, token_command: Vec::new(), ..self.credentials.clone() },
            ),
        }
    }

    pub fn with_timeout(&self, timeout: Duration) -> Self {
        Self { timeout, ..self.clone() }
    }

    pub fn sender(&self) -> &Sender {
        self.sender.get_or_init(Sender::here)
    }

    /// So that a lease is asked about as it was asked for, from any folder and process.
    pub fn sent_by(self, sender: Option<&Sender>) -> Self {
        Self { sender: sender.map_or(self.sender, |sender| Arc::new(sender.clone().into())), ..self }
    }

    fn headers(&self) -> Result<Vec<(&'static str, String)>> {
        let Credentials { token, token_command, admin_token, access } = &self.credentials;
        let stored = if token.is_empty() { admin_token } else { token };
        let find = || if token_command.is_empty() { Ok(stored.clone()) } else { first_line(token_command) };
        let (token, Sender { owner, org }) = (self.token.get_or_init(find).clone()?, self.sender().clone());
        let bearer = if token.is_empty() { token } else { format!("Bearer {token}") };
        let own = [("authorization", bearer), ("x-crabbox-owner", owner), ("x-crabbox-org", org)];
        Ok(own.into_iter().chain(access.iter().cloned()).filter(|(_, value)| !value.is_empty()).collect())
    }

    /// `path` is from `/v1`, and a part of it that a user gave must have been checked.
    pub fn bytes(&self, method: &str, path: &str, body: Option<&Value>) -> Result<Vec<u8>, Failure> {
        let (url, headers) = (&format!("{}/v1{path}", self.url), &self.headers()?);
        let sent = Call { method, url, headers, body, timeout: self.timeout }.send();
        let answer = sent.map_err(|error| error.hint("check the coordinator, and broker.url"))?;
        if answer.is_success() {
            return Ok(answer.body);
        }
        let (status, problem) = (answer.status, answer.json());
        let [code, message] = ["error", "message"].map(|name| problem[name].as_str().unwrap_or_default());
        let words = format!(
            "the coordinator answers {status} {code:.600}{}{message:.600}",
            if message.is_empty() { "" } else { ": " }
        );
        let error = match status {
            300..400 => ErrorKind::Usage
                .error(words)
                .hint("it redirects, which is never followed, so correct broker.url"),
            400 => ErrorKind::Usage.error(words),
            401 => ErrorKind::Provider.error(words).hint("run `crabbox login`"),
            404 | 409 => ErrorKind::NotFound.error(words),
            424 => ErrorKind::Provider.error(words),
            429 => ErrorKind::Other.error(words).hint("see `crabbox list` and `crabbox usage`"),
            _ => ErrorKind::Other.error(words),
        };
        Err(Failure { status, code: code.into(), error })
    }

    fn exchange<T: DeserializeOwned>(
        &self,
        method: &str,
        path: &str,
        body: Option<&Value>,
    ) -> Result<T, Failure> {
        let answer = crate::parse(&self.bytes(method, path, body)?);
        Ok(answer.context(ErrorKind::ResultUnknown, || {
            format!("read the coordinator's answer to {method} {path}")
        })?)
    }

    pub fn get<T: DeserializeOwned>(&self, path: &str) -> Result<T, Failure> {
        self.exchange("GET", path, None)
    }

    pub fn send<T: DeserializeOwned>(
        &self,
        method: &str,
        path: &str,
        body: &impl Serialize,
    ) -> Result<T, Failure> {
        self.exchange(method, path, Some(&json!(body)))
    }
}
