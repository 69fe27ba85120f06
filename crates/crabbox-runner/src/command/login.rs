//! The login shell that a command runs in, the same with the helper and in plain mode.

use std::time::Duration;

use bstr::ByteSlice;
use crabbox_core::shell;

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

/// `script` as the single line that the shell waits for.
pub fn line(script: &[u8]) -> Vec<u8> {
    [b"eval ", shell::quote(script).replace("\n", r#"'"$crabbox_newline"'"#).as_slice(), b"\n"].concat()
}
