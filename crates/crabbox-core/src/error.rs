use std::fmt::{self, Display};

use serde::{Deserialize, Serialize};

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why Crabbox itself failed. A failing command is a result, not an error.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum ErrorKind {
    Other,
    Usage,
    Provider,
    /// A create failed, and may have left a machine.
    HalfMade,
    /// The provider has no machine of the type just now, and made none.
    NoCapacity,
    NotFound,
    Unreachable,
    Sync,
    Workspace,
    /// Before any command started, so trying again is safe.
    LinkLost,
    /// A command may have started, or a machine been made, and no answer came.
    ResultUnknown,
    /// The runner can be reached, but the run is no longer there.
    RunnerGone,
    /// The provider cannot bring a machine or an image to the state that is wanted.
    NotReady,
}

impl ErrorKind {
    pub fn exit_code(self) -> u8 {
        match self {
            Self::Other => 1,
            Self::Usage => 2,
            Self::Provider | Self::HalfMade | Self::NoCapacity => 3,
            Self::NotFound => 4,
            Self::Unreachable | Self::NotReady => 5,
            Self::Sync => 6,
            Self::Workspace => 7,
            Self::LinkLost | Self::ResultUnknown | Self::RunnerGone => 255,
        }
    }

    pub fn error(self, cause: impl Display) -> Error {
        Error { kind: self, cause: cause.to_string(), hint: None }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Error {
    pub kind: ErrorKind,
    pub cause: String,
    /// The next step for the user.
    pub hint: Option<String>,
}

impl Error {
    pub fn into_kind(self, kind: ErrorKind) -> Self {
        Self { kind, ..self }
    }

    pub fn hint(self, hint: impl Display) -> Self {
        Self { hint: Some(hint.to_string()), ..self }
    }
}

impl Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.cause)?;
        self.hint.iter().try_for_each(|hint| write!(f, "\nhint: {hint}"))
    }
}

impl std::error::Error for Error {}

/// Turns a library's error into ours by saying what was being done.
pub trait Context<T> {
    fn context<D: Display>(self, kind: ErrorKind, doing: impl FnOnce() -> D) -> Result<T>;
}

impl<T, E: Display> Context<T> for Result<T, E> {
    fn context<D: Display>(self, kind: ErrorKind, doing: impl FnOnce() -> D) -> Result<T> {
        self.map_err(|cause| kind.error(format!("cannot {}: {cause}", doing())))
    }
}
