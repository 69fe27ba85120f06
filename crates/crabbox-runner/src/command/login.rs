//! The login shell that a command runs in, the same with the helper and in plain mode.

use std::time::Duration;

use bstr::ByteSlice;
use crabbox_core::shell;

use crate::stamp::Stamp;

/// What the shell writes once it has read the login files.
pub const READY: &[u8] = b"\x1ecrabbox:ready;";
/// How long the login files may take before the command goes without them.
pub const PATIENCE: Duration = Duration::from_secs(30);

/// A script that becomes the shell: bash, or `sh` where there is none.
pub fn launcher(read_login_files: bool) -> Vec<u8> {
    let arguments = [include_str!("login.sh"), if read_login_files { "login" } else { "bare" }];
    let run = r#"command -v bash >/dev/null && exec bash --norc -c "$1" bash "$2"; exec sh -c "$1" sh "$2""#;
    [shell::call("set --", arguments), run.into()].concat()
}

/// Changes when the usual login files do, so that a shell that was started ahead is not out of date.
pub(crate) fn files_stamp() -> u64 {
    let home = std::env::home_dir().unwrap_or_default();
    let named = ["/etc/profile", "/etc/bash.bashrc", ".bash_profile", ".bash_login", ".profile", ".bashrc"];
    let dropped_in =
        std::fs::read_dir("/etc/profile.d").into_iter().flatten().flatten().map(|entry| entry.path());
    let stamps: Vec<_> =
        named.map(|name| home.join(name)).into_iter().chain(dropped_in).map(Stamp::of).collect();
    xxhash_rust::xxh3::xxh3_64(&crate::frame::encode(&stamps))
}

/// `script` as the single line that the shell waits for.
pub fn line(script: &[u8]) -> Vec<u8> {
    [b"eval ", shell::quote(script).replace("\n", r#"'"$crabbox_newline"'"#).as_slice(), b"\n"].concat()
}
