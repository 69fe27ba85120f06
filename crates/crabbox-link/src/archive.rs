//! Taking a workspace off a runner and putting it on another, with what sync knows of it.
//!
//! An archive is a plain `.tar.gz`. The runner's ledger and this side's notes are kept beside it, so that the
//! first run afterwards sends only what differs, and removes what the checkout has dropped since.

use std::fs::{self, File};
use std::io::{self, BufReader, Read, Write};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::Duration;

use crabbox_core::{Context, ErrorKind, Result, shell};
use crabbox_runner::frame;
use crabbox_runner::ledger::{self, Condition, Ledger};
use crabbox_runner::tree::Entry;
use crabbox_runner::wire::Request;
use flate2::Compression;
use flate2::read::MultiGzDecoder;
use flate2::write::GzEncoder;

use crate::client::{dismiss_one, folders_of};
use crate::connection::{BUFFER, Connection, pass_until, rest_of_line};
use crate::launch::{Launch, Place};

const FUNCTIONS: &str = concat!(include_str!("lock.sh"), include_str!("archive.sh"));
const LEDGER: &str = "ledger.tar.gz";
const NOTES: &str = "notes";
/// How long the runner may go without a byte, as while it removes a large tree.
const SILENCE: Duration = Duration::from_secs(15 * 60);
/// Several times that of the largest checkout.
const LARGEST_LEDGER: u64 = 1 << 30;

/// A folder on a runner.
pub struct Site<'a> {
    pub place: &'a Place,
    pub workspace: &'a [u8],
    /// Empty for the workspace. A relative one is from there.
    pub folder: &'a str,
    /// How long to wait for a run that has the workspace.
    pub patience: Duration,
}

struct Script {
    connection: Connection,
    reader: BufReader<UnixStream>,
    mark: String,
    /// The folder's full path.
    path: String,
}

impl Script {
    /// Hands over the next part's output, and fails with its complaints.
    fn part(&mut self, deliver: impl FnMut(&[u8])) -> Result<()> {
        let passed = pass_until(&mut self.reader, self.mark.as_bytes(), deliver);
        let answer = passed.and_then(|()| rest_of_line(&mut self.reader)).unwrap_or_default();
        let reason = match answer.split_once(' ').unwrap_or((&answer, "")) {
            ("0", _) => return Ok(()),
            (_, "") => self.connection.last_words(),
            (_, words) => words.into(),
        };
        Err(ErrorKind::Workspace.error(format!("the checkpoint failed on the runner: {reason}")))
    }
}

impl Site<'_> {
    /// Returns once the workspace is locked.
    fn begin(&self, action: &str, argument: &str) -> Result<Script> {
        let mut helpers = Vec::new();
        if matches!(action, "pack" | "unpack") && self.place.helpers.is_some() {
            let launch = Launch::begin(self.place, frame::encode(&Request::Ping))?;
            helpers = launch.digests();
            launch.finish(self.place, &|_| {})?;
        }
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
        _ = connection
            .output
            .set_read_timeout(Some(SILENCE + self.patience))
            .and(connection.input.set_write_timeout(Some(SILENCE)));
        let output = connection.output.try_clone().context(ErrorKind::Other, || "share the connection")?;
        let mut script = Script {
            connection,
            reader: BufReader::with_capacity(BUFFER, output),
            mark,
            path: String::new(),
        };
        // What the login prints, the state folder and the lock.
        (0..3).try_for_each(|_| script.part(|_| {}))?;
        let mut path = Vec::new();
        script.part(|bytes| path.extend(&bytes[..bytes.len().min(4096_usize.saturating_sub(path.len()))]))?;
        Ok(Script { path: String::from_utf8_lossy(&path).trim_end_matches('\n').into(), ..script })
    }

    pub fn path(&self) -> Result<String> {
        self.begin("locate", "").map(|script| script.path)
    }

    /// Writes the archive, and beside it what sync knows. Returns the folder's path.
    pub fn pack(&self, archive: &Path, progress: &dyn Fn(u64)) -> Result<String> {
        let (mut script, mut ledger) = (self.begin("pack", "")?, Vec::new());
        let cannot = || format!("write {}", archive.display());
        script
            .part(|bytes| ledger.extend(if (ledger.len() as u64) < LARGEST_LEDGER { bytes } else { b"" }))?;
        let (mut file, mut written) = (File::create(archive).context(ErrorKind::Other, cannot)?, Ok(0));
        let input = script.connection.output.try_clone().context(ErrorKind::Other, cannot)?;
        let streamed = script.part(|bytes| {
            if let Ok(so_far) = written {
                written = file.write_all(bytes).map(|()| so_far + bytes.len() as u64);
                written
                    .as_ref()
                    .map_or_else(|_| _ = input.shutdown(Shutdown::Both), |count| progress(*count));
            }
        });
        written.context(ErrorKind::Other, cannot)?;
        streamed?;
        file.sync_all().context(ErrorKind::Other, cannot)?;
        if !ledger.is_empty() {
            let damaged =
                |error: crabbox_core::Error| error.hint("run once with --full-resync, and try again");
            keep_ledger(&ledger, &archive.with_file_name(LEDGER))
                .context(ErrorKind::Sync, || "keep the record of synced files")
                .map_err(damaged)?;
        }
        Ok(script.path)
    }

    /// Puts the archive's content in the folder, in place of what is there if it `clears`. Returns the folder's path.
    pub fn unpack(&self, archive: &Path, clears: bool) -> Result<String> {
        let cannot = || format!("read {}", archive.display());
        let mut content = File::open(archive).context(ErrorKind::Usage, cannot)?;
        let ledger = self.folder.is_empty().then(|| fs::read(archive.with_file_name(LEDGER)).ok()).flatten();
        let mut script = self.begin("unpack", if clears { "replace" } else { "overlay" })?;
        let mut input = &script.connection.input;
        let sent = input
            .write_all(ledger.as_deref().unwrap_or_default())
            .and_then(|()| io::copy(&mut content, &mut input));
        _ = input.shutdown(Shutdown::Write);
        (0..3).try_for_each(|_| script.part(|_| {}))?;
        sent.context(ErrorKind::Other, cannot)?;
        if ledger.is_some() && clears {
            self.take_notes(archive.parent().unwrap_or(archive));
        }
        Ok(script.path)
    }

    /// Moves the folder that an image was made of here. `kept` is the checkpoint's folder. Returns the new path.
    pub fn relocate(&self, from: &str, kept: &Path) -> Result<String> {
        let mut script = self.begin("relocate", from)?;
        script.part(|_| {})?;
        if self.folder.is_empty() {
            self.take_notes(kept);
        }
        Ok(script.path)
    }

    fn take_notes(&self, kept: &Path) {
        let cache = Path::new(&self.place.cache);
        dismiss_one(cache);
        _ = copy_notes(&kept.join(NOTES), cache).inspect_err(|_| _ = fs::remove_dir_all(cache.join("packs")));
    }
}

/// Copies this side's notes on the lease's last sync into a checkpoint's folder. Without them, a fork is only sent more.
pub fn keep_notes(cache: &Path, lease_id: &str, kept: &Path) {
    let synced =
        |folder: &std::path::PathBuf| folder.join("ledger").metadata().and_then(|it| it.modified()).ok();
    if let Some(latest) = folders_of(cache, lease_id).max_by_key(synced) {
        _ = copy_notes(&latest, &kept.join(NOTES)).inspect_err(|_| _ = fs::remove_dir_all(kept.join(NOTES)));
    }
}

fn copy_notes(from: &Path, to: &Path) -> io::Result<()> {
    fs::create_dir_all(to)?;
    for entry in fs::read_dir(from)? {
        let (from, to) = entry.map(|entry| (entry.path(), to.join(entry.file_name())))?;
        match from.is_dir() {
            true => copy_notes(&from, &to)?,
            false if from.ends_with("turn") => {}
            // A note may be mapped, so it is never written over.
            false => _ = fs::remove_file(&to).or(io::Result::Ok(())).and_then(|()| fs::copy(&from, &to))?,
        }
    }
    Ok(())
}

/// Stores it as the start of an archive, so that it can travel in front of one. Stamps mean nothing on another disk.
fn keep_ledger(packed: &[u8], file: &Path) -> io::Result<()> {
    let mut bytes = Vec::new();
    MultiGzDecoder::new(packed).take(LARGEST_LEDGER).read_to_end(&mut bytes)?;
    let tree = Ledger::parse(file.into(), &bytes)?.into_tree();
    let entries = Vec::from_iter(tree.iter().map(|(path, entry)| (path, Entry { stamp: None, ..*entry })));
    let mut bytes = ledger::encode(Condition::default(), entries.iter().map(|(path, entry)| (*path, entry)));
    let mut header = tar::Header::new_ustar();
    header.set_path(".crabbox-ledger")?;
    header.set_size(bytes.len() as u64);
    header.set_mode(0o600);
    header.set_mtime(1);
    header.set_cksum();
    bytes.resize(bytes.len().next_multiple_of(512), 0);
    let mut member = GzEncoder::new(File::create(file)?, Compression::fast());
    member.write_all(header.as_bytes()).and_then(|()| member.write_all(&bytes))?;
    member.finish()?.sync_all()
}
