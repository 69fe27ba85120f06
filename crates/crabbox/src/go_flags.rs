//! Go's flag conventions, which users' scripts rely on, rewritten into clap's.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;

use bstr::ByteSlice;
use crabbox_core::settings::{Setting, parse_switch};
use crabbox_core::{ErrorKind, Result};

use crate::config::keys;

/// The flags that stand for settings, with their values, in order.
pub type SettingFlags = Vec<(&'static Setting, String)>;

pub fn rewrite(
    mut command: &clap::Command,
    mut words: impl Iterator<Item = OsString>,
) -> Result<(Vec<OsString>, SettingFlags)> {
    let (mut rewritten, mut settings) = (Vec::from_iter(words.next()), SettingFlags::new());
    while let Some(word) = words.next() {
        let text = word.as_bytes();
        let flag = text.strip_prefix(b"--").or(text.strip_prefix(b"-")).filter(|flag| !flag.is_empty());
        let Some(flag) = flag else {
            if let Some(subcommand) = command.find_subcommand(&word) {
                command = subcommand;
            } else if text != b"--" && command.get_positionals().any(|words| words.get_id() == "words") {
                rewritten.extend(["--".into(), word]);
                break;
            }
            let ends_flags = text == b"--";
            rewritten.push(word);
            if ends_flags { break } else { continue }
        };
        let (name, value) =
            flag.split_once_str("=").map_or((flag, None), |(name, value)| (name, Some(value)));
        let (name, value) = (name.to_str_lossy(), value.map(|value| OsStr::from_bytes(value).to_owned()));
        let is_named = |argument: &&clap::Arg| {
            argument
                .get_long()
                .into_iter()
                .chain(argument.get_all_aliases().unwrap_or_default())
                .any(|n| n == name)
        };
        let Some(argument) = command.get_arguments().find(is_named) else {
            rewritten.push(if name.len() > 1 { format!("--{name}").into() } else { word });
            continue;
        };
        let long = format!("--{}", argument.get_long().unwrap_or_default());
        let usage = |cause| ErrorKind::Usage.error(format!("{long}: {cause}")).hint("see --help");
        let takes_value = argument.get_action().takes_values();
        let value = match value {
            Some(value) => value,
            None if takes_value && !argument.is_require_equals_set() => {
                words.next().ok_or_else(|| usage("a value is missing".into()))?
            }
            None => "true".into(),
        };
        if let Some(setting) = keys::all().find(|setting| setting.key == argument.get_id()) {
            settings.push((setting, value.to_string_lossy().into()));
        } else if argument.is_require_equals_set() {
            rewritten
                .push(format!("{long}={}", parse_switch(&value.to_string_lossy()).map_err(usage)?).into());
        } else if takes_value {
            rewritten.push([long.as_ref(), value.as_os_str()].join(OsStr::new("=")));
        } else if parse_switch(&value.to_string_lossy()).map_err(usage)? {
            rewritten.push(long.into());
        } else {
            rewritten.retain(|earlier| *earlier != *long);
        }
    }
    rewritten.extend(words);
    Ok((rewritten, settings))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn rewritten(line: &str) -> String {
        let (words, settings) = rewrite(&crate::args::command(), line.split(' ').map(Into::into)).unwrap();
        let settings = settings.iter().map(|(setting, value)| format!(" [{}={value}]", setting.key));
        words.join(OsStr::new(" ")).into_string().unwrap() + &settings.collect::<String>()
    }

    #[test]
    fn flags_follow_go_conventions() {
        for (given, expected) in [
            ("c run -shell -cwd -x pnpm test -x --tty", "c run --shell --cwd=-x -- pnpm test -x --tty"),
            ("c run --fresh-sync --full-resync=false --tty false", "c run --tty -- false"),
            ("c run -checksum=0 -provider ssh -- --tty", "c run -- --tty [sync.checksum=0] [provider=ssh]"),
            ("c -help", "c --help"),
        ] {
            assert_eq!(rewritten(given), expected);
        }
    }
}
