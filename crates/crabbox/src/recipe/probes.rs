//! The preflight and the profile's doctor, as shell text that runs before the command and costs no round trip.

use crabbox_core::settings::{Setting, Settings};
use crabbox_core::shell::call;
use crabbox_core::{ErrorKind, Result};

use crate::config::keys;
use crate::config::named::profile;

const DEFAULT_TOOLS: &str = "git tar node npm corepack pnpm yarn bun docker sudo apt bubblewrap";
/// Lists that are shared with Windows runners name these.
const ONLY_ON_WINDOWS: [&str; 5] = ["powershell", "pwsh", "execution_policy", "longpaths", "temp"];

pub fn preflight(settings: &Settings) -> Result<Vec<u8>> {
    Ok(subshell(&call("preflight", tools(settings, &keys::PREFLIGHT_TOOLS)?)))
}

/// Exits in the command's place if the runner falls short.
pub fn doctor(name: &str, profile: &Settings) -> Result<Vec<u8>> {
    let mut checks = tools(profile, &profile::TOOLS)?;
    if let Some(major) = profile.count(&profile::NODE_MAJOR) {
        checks.retain(|tool| tool != "node");
        checks.push(format!("node={major}"));
    }
    checks.extend(profile.switch(&profile::DOCKER).then(|| "docker-daemon".into()));
    checks.extend(profile.switch(&profile::COMPOSE).then(|| "docker-compose".into()));
    checks.extend(profile.count(&profile::MIN_DISK).map(|least| format!("disk={least}")));
    Ok(subshell(&call("doctor", [name.to_owned()].iter().chain(&checks))))
}

fn subshell(call: &[u8]) -> Vec<u8> {
    let end = format!(") </dev/null >&2 || exit {}\n", ErrorKind::Workspace.exit_code());
    [b"(\n", &include_bytes!("probes.sh")[..], call, end.as_bytes()].concat()
}

fn tools(settings: &Settings, setting: &Setting) -> Result<Vec<String>> {
    let mut tools = Vec::<String>::new();
    for (list, source) in settings.list(setting) {
        let list = list.to_lowercase();
        let names = list.split(',').map(str::trim).flat_map(|name| match name {
            "default" | "defaults" => DEFAULT_TOOLS.split(' ').collect(),
            "none" | "" => Vec::new(),
            _ => vec![name],
        });
        for name in names.filter(|name| !ONLY_ON_WINDOWS.contains(name)) {
            let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"_-.+".contains(&byte);
            if name.starts_with('-') || !name.bytes().all(is_plain) {
                let error = ErrorKind::Usage.error(format!("{source}: {name:?} is not the name of a tool"));
                return Err(error.hint("name a program on the runner's PATH, with no folder or arguments"));
            }
            if !tools.iter().any(|known| known == name) {
                tools.push(name.into());
            }
        }
    }
    Ok(tools)
}
