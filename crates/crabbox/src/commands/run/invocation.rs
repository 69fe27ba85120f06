//! From the user's words to the script that the runner's login shell runs.

use std::io::{self, Read};
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path};

use bstr::{BString, ByteSlice};
use crabbox_core::shell::{call, is_variable_name, quote};
use crabbox_core::{Context, ErrorKind, Result, id};
use crabbox_link::ROOT_VARIABLE;
use sha2::{Digest, Sha256};

use crate::args::Run;

const OPERATORS: [&str; 9] = ["&&", "||", ";", "|", ">", ">>", "<", "2>", "2>>"];
const LARGEST_SCRIPT: u64 = 64 << 20;

#[derive(Debug, PartialEq)]
pub enum Invocation {
    Exact(Vec<BString>),
    Shell(BString),
    Script { path: BString, content: Vec<u8>, arguments: Vec<BString> },
}

pub fn sha256(bytes: &[u8]) -> String {
    id::hex(&Sha256::digest(bytes))
}

impl Invocation {
    /// `None` where only a sync is asked for.
    pub fn new(arguments: &Run) -> Result<Option<Self>> {
        let is_inside =
            |cwd: &Path| cwd.components().all(|c| matches!(c, Component::Normal(_) | Component::CurDir));
        if let Some(cwd) = arguments.cwd.as_deref().filter(|cwd| !is_inside(cwd)) {
            let error = ErrorKind::Usage.error(format!("--cwd {} leaves the workspace", cwd.display()));
            return Err(error.hint("give a path from the checkout's root, without `..`"));
        }
        let words: Vec<BString> = arguments.words.iter().map(|word| word.as_bytes().into()).collect();
        Ok(Some(match arguments {
            Run { sync_only: true, .. } => return Ok(None),
            Run { script: Some(file), .. } => Self::uploaded(file, std::fs::File::open(file), words)?,
            Run { script_stdin: true, .. } => Self::uploaded("script.sh".as_ref(), Ok(io::stdin()), words)?,
            _ if words.iter().all(|word| word.trim_ascii().is_empty()) => {
                return Err(ErrorKind::Usage
                    .error("there is no command to run")
                    .hint("try `crabbox run -- ls`"));
            }
            Run { shell: true, .. } => Self::Shell(bstr::join(" ", words).into()),
            _ => Self::from_words(words, &arguments.recipe.live_lengths),
        }))
    }

    fn uploaded(file: &Path, source: io::Result<impl Read>, arguments: Vec<BString>) -> Result<Self> {
        let mut content = Vec::new();
        (source.and_then(|source| source.take(LARGEST_SCRIPT + 1).read_to_end(&mut content)))
            .context(ErrorKind::Usage, || format!("read the script {}", file.display()))
            .map_err(|error| error.hint("give its path from the current folder"))?;
        if content.len() as u64 > LARGEST_SCRIPT {
            return Err(ErrorKind::Usage
                .error("the script is over 64 MiB")
                .hint("put its data in the checkout"));
        }
        let content = content.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&content);
        // Only a script saved with CRLF is changed: elsewhere those bytes are its data.
        let is_crlf = content.lines_with_terminator().next().is_some_and(|line| line.ends_with(b"\r\n"));
        let content = if is_crlf { content.replace("\r\n", "\n") } else { content.to_vec() };
        if content.trim_ascii().is_empty() {
            return Err(ErrorKind::Usage.error("the script is empty").hint("give one with a command in it"));
        }
        let hash = &sha256(&content)[..12];
        let name = file.file_name().unwrap_or_default().as_bytes();
        let path = bstr::concat([format!(".crabbox/scripts/{hash}-").as_bytes(), name]).into();
        Ok(Self::Script { path, content, arguments })
    }

    fn from_words(words: Vec<BString>, live_lengths: &[usize]) -> Self {
        let live_length = |position: usize| live_lengths.get(position).copied().unwrap_or(usize::MAX);
        let is_shell_text = |byte: &u8| byte.is_ascii_whitespace() || b"&;<>*$()|`".contains(byte);
        if let [word] = &words[..]
            && live_length(0) >= word.len()
            && word.iter().any(is_shell_text)
        {
            return Self::Shell(word.clone());
        }
        let (mut needs_shell, mut starts_command, mut in_find_action) = (false, true, false);
        let mut rebuilt = Vec::new();
        for (position, word) in words.iter().enumerate() {
            let is_assigned = |name: &[u8]| name.len() < live_length(position) && is_variable_name(name);
            let assignment = word.split_once_str("=").filter(|(name, _)| starts_command && is_assigned(name));
            let is_operator = live_length(position) >= word.len() && OPERATORS.iter().any(|it| word == it);
            let ends_action = in_find_action && word == ";";
            if let Some((name, value)) = assignment {
                needs_shell = true;
                rebuilt.push(bstr::concat([name, b"=", &quote(value)]));
            } else if is_operator && !ends_action {
                (needs_shell, starts_command, in_find_action) =
                    (true, word.find_byteset("<>").is_none(), false);
                rebuilt.push(word.to_vec());
            } else {
                let starts_action =
                    ["-exec", "-execdir", "-ok", "-okdir"].iter().any(|action| word == action);
                in_find_action = starts_action || (in_find_action && !ends_action && word != "+");
                starts_command = false;
                rebuilt.push(quote(word));
            }
        }
        if needs_shell { Self::Shell(bstr::join(" ", rebuilt).into()) } else { Self::Exact(words) }
    }

    /// The file that the workspace needs for it.
    pub fn upload(&self) -> Option<(BString, BString)> {
        let Self::Script { path, content, .. } = self else { return None };
        Some((path.clone(), content.clone().into()))
    }

    pub fn script(&self, run: &Run, exports: &[u8]) -> Vec<u8> {
        let in_workspace = |path: &[u8]| [format!("\"${ROOT_VARIABLE}\"/").as_bytes(), &quote(path)].concat();
        let folder = in_workspace(run.cwd.as_deref().unwrap_or("".as_ref()).as_os_str().as_bytes());
        let complaint = r"printf 'cannot enter %s\nhint: --cwd names a folder that syncs\n' ";
        let fail = format!(" >&2; exit {}; }}\n", ErrorKind::Workspace.exit_code());
        let enter =
            [b"cd ", &folder[..], b" 2>/dev/null || { ", complaint.as_bytes(), &folder, fail.as_bytes()];
        let input: &[u8] = if run.stdin || run.tty { b"" } else { b"exec </dev/null\n" };
        let command = match self {
            // bash's `exec` would read a leading dash as an option.
            Self::Exact(words) if words[0].starts_with(b"-") => call("", words),
            Self::Exact(words) => call("exec", words),
            Self::Shell(text) => call("eval", [text]),
            Self::Script { path, content, arguments } => {
                let program = if content.starts_with(b"#!") { "exec " } else { r#"exec "${BASH:-sh}" "# };
                [program.as_bytes(), &in_workspace(path), &call("", arguments)].concat()
            }
        };
        [&enter.concat(), input, exports, &run.recipe.checks, &command].concat()
    }
}
