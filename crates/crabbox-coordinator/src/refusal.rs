//! Why a request is not carried out.

use std::fmt::Display;

use crabbox_core::{Error, ErrorKind};
use serde_json::{Value, json};

pub type Outcome<T> = Result<T, Refusal>;

#[derive(Clone, Debug)]
pub struct Refusal {
    pub status: u16,
    pub body: Value,
    /// For the log alone.
    pub cause: Option<String>,
}

impl Refusal {
    pub fn bare(status: u16, code: &str) -> Self {
        Self { status, body: json!({ "error": code }), cause: None }
    }

    pub fn new(status: u16, code: &str, message: impl Display) -> Self {
        Self { status, body: json!({ "error": code, "message": message.to_string() }), cause: None }
    }

    pub fn bad(code: &str, message: impl Display) -> Self {
        Self::new(400, code, message)
    }

    pub fn conflict(code: &str, message: impl Display) -> Self {
        Self::new(409, code, message)
    }

    /// Also for what the caller may not see.
    pub fn not_found() -> Self {
        Self::bare(404, "not_found")
    }

    pub fn unavailable(what: &str, cause: impl Display) -> Self {
        let message = format!("{what} does not answer; try again");
        Self { cause: Some(cause.to_string()), ..Self::new(503, "dependency_unavailable", message) }
    }

    pub fn words(&self) -> &str {
        self.cause
            .as_deref()
            .or(self.body["message"].as_str())
            .or(self.body["error"].as_str())
            .unwrap_or_default()
    }
}

impl From<Error> for Refusal {
    fn from(error: Error) -> Self {
        match error.kind {
            ErrorKind::Usage => Self::bad("invalid_request", error.cause),
            _ => Self::new(500, "provider_failed", error.cause),
        }
    }
}

impl From<Refusal> for Error {
    fn from(refusal: Refusal) -> Self {
        ErrorKind::Other.error(refusal.words())
    }
}

/// Refuses a text that is longer than `most` bytes, or is not one line.
pub fn check_text(name: &str, text: &str, most: usize) -> Outcome<()> {
    let refusal =
        || Refusal::bad("invalid_request", format!("{name} must be one line of at most {most} bytes"));
    (text.len() <= most && !text.contains(char::is_control)).then_some(()).ok_or_else(refusal)
}

/// The trimmed text, or `otherwise` if there is none.
pub fn or(text: &str, otherwise: &str) -> String {
    given(text).unwrap_or_else(|| otherwise.into())
}

pub fn given(text: &str) -> Option<String> {
    Some(text.trim()).filter(|text| !text.is_empty()).map(String::from)
}
