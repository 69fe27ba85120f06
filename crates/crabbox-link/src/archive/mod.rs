//! Taking a folder off a runner as a plain `.tar.gz`, and putting it on another.

mod knowledge;

use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, BufReader, Write};
use std::net::Shutdown;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::time::Duration;

use crabbox_core::{Context, ErrorKind, Result, shell};
use crabbox_runner::frame;
use crabbox_runner::ledger::Ledger;
use crabbox_runner::wire::Request;

pub use self::knowledge::keep_notes;
use crate::connection::{BUFFER, Connection, pass_until, rest_of_line};
use crate::job::Notice;
use crate::launch::{Launch, Place};
use crate::transport::Transport;

const FUNCTIONS: &str = concat!(include_str!("../lock.sh"), include_str!("archive.sh"));
/// How long the runner may go without a byte, as while it removes a large tree.
const SILENCE: Duration = Duration::from_secs(15 * 60);

/// A folder on a runner.
pub struct Site<'a> {
    pub place: &'a Place,
    pub workspace: &'a [u8],
    /// Empty for the workspace. A relative one is from there.
    pub folder: &'a str,
    /// How long to wait for a run that has the workspace.
    pub patience: Duration,
    pub notify: &'a dyn Fn(Notice),
}

struct Script {
    connection: Connection,
    reader: BufReader<UnixStream>,
    mark: String,
    /// The folder, the workspace and the home, with no links in them.
    paths: [PathBuf; 3],
    has_helper: bool,
}

impl Script {
    /// Hands over the next part's output. Returns its complaints, or fails with them.
    fn part(&mut self, deliver: impl FnMut(&[u8])) -> Result<String> {
        let passed = pass_until(&mut self.reader, self.mark.as_bytes(), deliver);
        let answer = passed.and_then(|()| rest_of_line(&mut self.reader)).unwrap_or_default();
        let reason = match answer.split_once(' ').unwrap_or((&answer, "")) {
            ("0", words) => return Ok(words.into()),
            (_, "") => self.connection.last_words(),
            (_, words) => words.into(),
        };
        Err(ErrorKind::Workspace.error(format!("the checkpoint failed on the runner: {reason}")))
    }

    fn output(&mut self, most: u64) -> Result<Vec<u8>> {
        let mut output = Vec::new();
        self.part(|bytes| output.extend(if (output.len() as u64) < most { bytes } else { b"" }))
            .map(|_| output)
    }

    fn ledger(&mut self) -> Result<io::Result<Ledger>> {
        self.output(knowledge::LARGEST_LEDGER).map(|packed| knowledge::unpack_ledger(&packed))
    }

    /// If this fails, reading tells why.
    fn say(&mut self, line: impl std::fmt::Display) {
        _ = writeln!(self.connection.input, "{line}");
    }

    /// Returns once it has left the workspace.
    fn abandon(mut self) {
        _ = self
            .connection
            .input
            .shutdown(Shutdown::Write)
            .and_then(|()| io::copy(&mut self.reader, &mut io::sink()));
    }

    fn path(&self) -> String {
        self.paths[0].to_string_lossy().into()
    }

    /// The folder from the workspace, if it is in that.
    fn inner_path(&self) -> Option<PathBuf> {
        self.paths[0].strip_prefix(&self.paths[1]).ok().map(PathBuf::from)
    }

    /// Refuses a folder that holds the home, one of the `precious` paths, or our own records and forwarded variables.
    fn guard(&self, precious: &[&Path]) -> Result<()> {
        let [path, workspace, home] = &self.paths;
        let lease = workspace.parent().unwrap_or(workspace);
        let is_ours = [lease, workspace].iter().any(|folder| path.starts_with(folder.join(".crabbox")));
        let is_near =
            |other: &&Path| other.starts_with(path) || (path.starts_with(other) && !path.starts_with(lease));
        if is_ours || lease.starts_with(path) || home.starts_with(path) || precious.iter().any(is_near) {
            let error =
                ErrorKind::Usage.error(format!("a checkpoint cannot be of {}, or go there", path.display()));
            return Err(error.hint(
                "name a folder that holds neither the home, nor your checkout, nor Crabbox's own files",
            ));
        }
        Ok(())
    }
}

fn damaged(cause: io::Error) -> crabbox_core::Error {
    let error = ErrorKind::Sync.error(format!("cannot carry the record of synced files over: {cause}"));
    error.hint("run once with --full-resync, and try again")
}

impl Site<'_> {
    /// As `begin`, with the helper installed if it can be.
    fn begin_with_helper(&self, action: &str, argument: &str) -> Result<Script> {
        let script = self.begin(action, argument)?;
        if self.place.helpers.is_none() || script.has_helper {
            return Ok(script);
        }
        let launch = Launch::begin(self.place, frame::encode(&Request::Ping))?;
        if !launch.finish(self.place, &|_| {})?.1 {
            return Ok(script);
        }
        script.abandon();
        self.begin(action, argument)
    }

    /// Returns once the workspace is locked.
    fn begin(&self, action: &str, argument: &str) -> Result<Script> {
        let helpers = self.place.helper_digests();
        let (mark, patience) = (format!("{:032x}", fastrand::u128(..)), self.patience.as_secs().to_string());
        let words = [
            action.as_bytes(),
            mark.as_bytes(),
            self.workspace,
            self.folder.as_bytes(),
            patience.as_bytes(),
            argument.as_bytes(),
        ];
        let call = shell::call("checkpoint", words.into_iter().chain(helpers.iter().map(String::as_bytes)));
        let connection = Connection::open(&self.place.transport, &self.place.script(FUNCTIONS, &call))?;
        _ = connection.output.set_read_timeout(Some(SILENCE + self.patience));
        _ = connection.input.set_write_timeout(Some(SILENCE));
        let output = connection.output.try_clone().context(ErrorKind::Other, || "share the connection")?;
        let reader = BufReader::with_capacity(BUFFER, output);
        let mut script = Script { connection, reader, mark, paths: Default::default(), has_helper: false };
        (self.notify)(Notice::Step("waiting for the workspace".into()));
        // What the login prints, the state folder and the lock.
        (0..3).try_for_each(|_| script.output(0).map(drop))?;
        let paths = script.output(1 << 16)?;
        let mut fields = paths.split(|&byte| byte == 0);
        let paths = std::array::from_fn(|_| OsStr::from_bytes(fields.next().unwrap_or_default()).into());
        Ok(Script { paths, has_helper: fields.next().is_some_and(|helper| !helper.is_empty()), ..script })
    }

    pub fn path(&self) -> Result<String> {
        self.begin("locate", "").map(|script| script.path())
    }

    /// Writes the archive, and beside it what sync knows. Returns the folder's path.
    pub fn pack(&self, archive: &Path) -> Result<String> {
        let (mut script, cannot) =
            (self.begin_with_helper("pack", "")?, || format!("write {}", archive.display()));
        script.guard(&[])?;
        script.say("go");
        let ledger = script.ledger()?;
        let (mut file, mut written) = (File::create(archive).context(ErrorKind::Other, cannot)?, Ok(0));
        let input = script.connection.output.try_clone().context(ErrorKind::Other, cannot)?;
        let streamed = script.part(|bytes| {
            if let Ok(so_far) = written {
                (self.notify)(Notice::Step(format!("archiving: {}", crabbox_core::units::bytes(so_far))));
                written = file.write_all(bytes).map(|()| so_far + bytes.len() as u64);
                written.is_err().then(|| input.shutdown(Shutdown::Both));
            }
        });
        written.context(ErrorKind::Other, cannot)?;
        Some(streamed?)
            .filter(|words| !words.is_empty())
            .into_iter()
            .for_each(|words| (self.notify)(Notice::Warning(words)));
        file.sync_all().context(ErrorKind::Other, cannot)?;
        if let Some(folder) = script.inner_path() {
            ledger
                .and_then(|it| knowledge::keep_ledger(&it, &folder, archive.parent().unwrap_or(archive)))
                .map_err(damaged)?;
        }
        Ok(script.path())
    }

    /// Puts the archive's content in the folder, in place of what is there if it `clears`. Returns the folder's path.
    pub fn unpack(&self, archive: &Path, clears: bool) -> Result<String> {
        let (kept, cannot) = (archive.parent().unwrap_or(archive), || format!("read {}", archive.display()));
        let mut content = File::open(archive).context(ErrorKind::Usage, cannot)?;
        let mut script = self.begin_with_helper("unpack", if clears { "replace" } else { "overlay" })?;
        let own = [self.place.checkout.as_ref(), kept].map(|path| path.canonicalize().unwrap_or(path.into()));
        let own = [own[0].as_path(), own[1].parent().unwrap_or(kept)];
        script.guard(if matches!(self.place.transport, Transport::Local) { &own } else { &[] })?;
        let (current, folder) = (script.ledger()?, script.inner_path());
        let replaces_all = clears && folder.as_deref() == Some("".as_ref());
        let preamble = folder.map(|folder| {
            knowledge::preamble(current?, knowledge::kept_ledger(kept, &folder)?, replaces_all)
        });
        let preamble = preamble.transpose().map_err(damaged)?.unwrap_or_default();

        (self.notify)(Notice::Step("restoring".into()));
        script.say(preamble.len() as u64 + content.metadata().context(ErrorKind::Usage, cannot)?.len());
        let mut input = &script.connection.input;
        let sent = input.write_all(&preamble).and_then(|()| io::copy(&mut content, &mut input));
        sent.is_err().then(|| input.shutdown(Shutdown::Write));
        script.output(0)?;
        sent.context(ErrorKind::Other, cannot)?;
        script.say("go");
        script.output(0)?;
        replaces_all.then(|| knowledge::take_notes(kept, self.place.cache.as_ref()));
        Ok(script.path())
    }

    /// Moves the folder that an image was made of here. `kept` is the checkpoint's folder. Returns the new path.
    pub fn relocate(&self, from: &str, kept: &Path) -> Result<String> {
        let mut script = self.begin("relocate", from)?;
        script.output(0)?;
        self.folder.is_empty().then(|| knowledge::take_notes(kept, self.place.cache.as_ref()));
        Ok(script.path())
    }
}
