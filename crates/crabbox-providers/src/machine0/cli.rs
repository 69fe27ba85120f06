//! Calling the `machine0` CLI. Reads outlast an outage, and mutations are sent once.

use std::path::PathBuf;
use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;
use std::time::{Duration, Instant};

use crabbox_core::{Context, ErrorKind, Result, units};
use crabbox_link::Notice;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Deserializer};

use crate::contract::{Caller, Pace};
use crate::program::{Answer, CALL_TIMEOUT, Call};

const OUTAGES: [&str; 2] = [
    "Rate limited. Please wait a moment and try again.",
    "The cloud provider is temporarily unavailable. Please try again shortly.",
];
const NO_LOGIN: [&str; 3] = ["not logged in", "not authenticated", "unauthorized"];
const SHORTEST_PAUSE: Duration = Duration::from_secs(1);
/// A mutation that is cut off has an unknown outcome, so it gets this long whatever the settings say.
const LEAST_PATIENCE: Duration = Duration::from_secs(30);
const LONGEST_DIAGNOSTIC: usize = 2000;

static HAS_WARNED: AtomicBool = AtomicBool::new(false);

pub(super) struct Cli {
    pub program: PathBuf,
    pub key_folder: Option<PathBuf>,
    pub pace: Pace,
    pub caller: Caller,
}

/// For a field that the CLI gives as `null` when it has no value.
pub(super) fn or_default<'de, D: Deserializer<'de>, T: Deserialize<'de> + Default>(
    from: D,
) -> Result<T, D::Error> {
    Option::deserialize(from).map(Option::unwrap_or_default)
}

impl Cli {
    fn call(&self, words: &[&str], timeout: Duration) -> Result<Vec<u8>> {
        let mut command = Command::new(&self.program);
        command.args(words).envs(self.key_folder.iter().map(|folder| (super::KEY_FOLDER, folder)));
        let call = Call { timeout, must_be_whole: words.ends_with(&["--json"]), ..Call::of(command) };
        let Answer { stdout, stderr, status } = call.answer().map_err(|error| match error.kind {
            ErrorKind::Provider => error.hint("run `npm install -g @machine0/cli`, or set machine0.cliPath"),
            _ => error,
        })?;
        let Err(failure) = status else { return Ok(stdout) };
        let said = format!("{stderr}\n{}", String::from_utf8_lossy(&stdout));
        let said = Some(said.trim()).filter(|said| !said.is_empty()).unwrap_or(&failure.cause);
        let said = &said[said.floor_char_boundary(said.len().saturating_sub(LONGEST_DIAGNOSTIC))..];
        let verb = Vec::from_iter(words.iter().copied().take_while(|word| !word.starts_with("--"))).join(" ");
        let error = ErrorKind::NotReady.error(format!("`machine0 {verb}` failed: {said}"));
        Err(match failure.kind {
            ErrorKind::ResultUnknown => error.into_kind(failure.kind),
            _ if OUTAGES.iter().any(|outage| said.contains(outage)) => error,
            _ if NO_LOGIN.iter().any(|words| said.to_lowercase().contains(words)) => {
                error.into_kind(ErrorKind::Provider).hint("run `machine0 login`, or set MACHINE0_API_TOKEN")
            }
            _ => error,
        })
    }

    pub fn send(&self, words: &[&str]) -> Result<()> {
        self.call(words, self.pace.timeout.max(LEAST_PATIENCE)).map(drop).map_err(|error| match error.hint {
            None => error.hint("it may have reached Machine0 all the same, so look before you try again"),
            Some(_) => error,
        })
    }

    pub fn version(&self) -> Result<String> {
        let printed = self.call(&["--version"], CALL_TIMEOUT)?;
        Ok(String::from_utf8_lossy(&printed).trim().lines().next().unwrap_or_default().into())
    }

    pub fn read<T: DeserializeOwned>(&self, words: &[&str]) -> Result<T> {
        let pause = self.pace.interval.max(SHORTEST_PAUSE);
        let deadline = self.caller.deadline.unwrap_or_else(|| Instant::now() + self.pace.timeout);
        loop {
            let error = match self.call(&[words, &["--json"]].concat(), CALL_TIMEOUT) {
                Ok(printed) => {
                    let cannot = || format!("read the answer of `machine0 {}`", words.join(" "));
                    return serde_json::from_slice(&printed).context(ErrorKind::NotReady, cannot);
                }
                Err(error) if error.kind == ErrorKind::ResultUnknown => error.into_kind(ErrorKind::NotReady),
                Err(error) => error,
            };
            let left = deadline.saturating_duration_since(Instant::now());
            if !OUTAGES.iter().any(|outage| error.cause.contains(outage)) || left.is_zero() {
                return Err(error);
            }
            if !HAS_WARNED.swap(true, Relaxed) {
                let warning = format!(
                    "Machine0 is rate limited or unavailable; retrying every {}",
                    units::duration(pause)
                );
                self.caller.notify(Notice::Warning(warning));
            }
            thread::sleep(pause.min(left));
            if left < pause {
                return Err(error);
            }
        }
    }
}
