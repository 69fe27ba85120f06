//! What a finished program left behind.

use std::process::Command;

pub struct Outcome {
    /// -1 if a signal ended it.
    pub code: i32,
    pub stdout: String,
    pub stderr: String,
    pub raw_stdout: Vec<u8>,
}

impl Outcome {
    #[track_caller]
    pub fn of(command: &mut Command) -> Self {
        let output =
            command.output().unwrap_or_else(|error| panic!("run {:?}: {error}", command.get_program()));
        Self {
            code: output.status.code().unwrap_or(-1),
            stdout: String::from_utf8_lossy(&output.stdout).into(),
            stderr: String::from_utf8_lossy(&output.stderr).into(),
            raw_stdout: output.stdout,
        }
    }

    #[track_caller]
    pub fn success(self) -> Self {
        assert!(self.code == 0, "expected success, got {self:?}");
        self
    }

    /// What `--timing-json` printed.
    #[track_caller]
    pub fn timing(&self) -> serde_json::Value {
        let line = self.stderr.lines().find(|line| line.starts_with('{')).expect("a line of JSON");
        serde_json::from_str(line).unwrap()
    }

    #[track_caller]
    pub fn fails(self, code: i32, stderr_has: &str) -> Self {
        let is_expected = self.code == code && self.stderr.contains(stderr_has);
        assert!(is_expected, "expected exit {code} and {stderr_has:?} on stderr, got {self:?}");
        self
    }
}

impl std::fmt::Debug for Outcome {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(f, "exit {}\n--- stdout\n{:.4000}\n--- stderr\n{:.4000}", self.code, self.stdout, self.stderr)
    }
}
