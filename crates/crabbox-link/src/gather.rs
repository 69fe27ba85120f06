//! Fetching the files that a run has left, on a connection of its own. It is the same in every mode.

use std::fs::File;
use std::io::{self, BufReader, Seek, Write};
use std::time::Duration;

use bstr::{BString, ByteSlice};
use crabbox_core::{Context, ErrorKind, Result, shell, units};
use crabbox_runner::tree::split_name;

use crate::connection::{BUFFER, Connection, pass_until, rest_of_line};
use crate::job::ROOT_VARIABLE;
use crate::launch::Place;

const PATIENCE: Duration = Duration::from_secs(5 * 60);
const MOST_FILES: u64 = 20_000;
pub const MOST_GATHERED_BYTES: u64 = 16 << 30;

/// Shell text for the start of a command's script, by which the files that it writes are told from older ones.
///
/// The pause outlasts a tick of the disk's clock, so that what was just synced is older.
pub fn starting_line() -> String {
    let root = ROOT_VARIABLE;
    format!("{{ sleep 0.01; echo >\"${{{root}%/*}}/.crabbox/${{{root}##*/}}/started\"; }} 2>/dev/null\n")
}

#[derive(Clone, Copy)]
pub enum Wanted<'a> {
    File(&'a str),
    /// From the workspace's root, with no empty, `.` or `..` step.
    Glob(&'a str),
    /// Files that the run has written, and that are named as JUnit reports usually are.
    Reports,
}

pub struct Found<'a> {
    /// Which of the wanted it is.
    pub position: usize,
    /// As the runner tells it, so it must not choose where anything is written.
    pub path: BString,
    /// Whether it is from before the `starting_line`.
    pub is_old: bool,
    pub is_program: bool,
    pub size: u64,
    /// Or why it is not here.
    pub content: Result<&'a mut File, String>,
}

impl Place {
    /// Hands over each file, of at most the size that comes with its pattern.
    /// If this fails, what was handed over may be another run's.
    pub fn gather(
        &self,
        workdir: &[u8],
        run_id: &str,
        wanted: &[(Wanted, u64)],
        mut take: impl FnMut(Found) -> Result<()>,
    ) -> Result<()> {
        let mark = crate::plain::new_mark();
        let mut calls = shell::call("begin", [mark.as_bytes(), run_id.as_bytes(), split_name(workdir).1]);
        for (position, (wanted, limit)) in wanted.iter().enumerate() {
            let (kind, path) = match *wanted {
                Wanted::File(path) => ("file", path),
                Wanted::Glob(glob) => ("glob", glob),
                Wanted::Reports => ("reports", "**/*.xml"),
            };
            calls.extend(shell::call("want", [&position.to_string(), kind, &(limit + 1).to_string(), path]));
        }
        calls.extend(b"finish");
        let connection = Connection::open(&self.transport, &self.script(include_str!("gather.sh"), &calls))?;
        _ = connection.output.set_read_timeout(Some(PATIENCE));
        let lost = |cause: io::Error| {
            ErrorKind::Workspace.error(match cause.kind() {
                io::ErrorKind::WouldBlock => format!("no answer for {}", units::duration(PATIENCE)),
                _ => connection.last_words(),
            })
        };
        let mut reader = BufReader::with_capacity(BUFFER, &connection.output);
        let cannot = || format!("use {}", self.cache.display());
        // The temporary folder is often in memory.
        let spool = std::fs::create_dir_all(&self.cache).and_then(|()| tempfile::tempfile_in(&self.cache));
        let (mut spool, mut total) = (spool.context(ErrorKind::Other, cannot)?, 0);
        for _ in 0..=MOST_FILES {
            let header = pass_until(&mut reader, mark.as_bytes(), |_| {});
            let header = header.and_then(|()| rest_of_line(&mut reader)).map_err(lost)?;
            let words: Vec<_> = header.split(' ').collect();
            let position = words[0].parse::<usize>().ok().filter(|position| *position < wanted.len());
            let (position, is_old, is_program) = match (position, &words[..]) {
                (Some(position), &[_, age, mode]) => (position, age == "old", mode == "program"),
                (_, ["end"]) => return Ok(()),
                _ => {
                    let error = ErrorKind::Workspace.error("another run has had the workspace since");
                    return Err(error.hint("run again, and let it end before the next one starts"));
                }
            };
            let (mut path, mut size, limit) = (Vec::new(), 0, wanted[position].1);
            pass_until(&mut reader, b"\0", |bytes| path.extend(bytes)).map_err(lost)?;
            let mut written = spool.set_len(0).and_then(|()| spool.rewind());
            let keep = |bytes: &[u8]| {
                size += bytes.len() as u64;
                if written.is_ok() && size <= limit {
                    written = spool.write_all(bytes);
                }
            };
            let status = pass_until(&mut reader, mark.as_bytes(), keep);
            let status = status.and_then(|()| rest_of_line(&mut reader)).map_err(lost)?;
            written.and_then(|()| spool.rewind()).context(ErrorKind::Other, cannot)?;
            total += size;
            if total > MOST_GATHERED_BYTES {
                break;
            }
            let content = match &*status {
                _ if size > limit => Err(format!("it is over {}", units::bytes(limit))),
                "0" => Ok(&mut spool),
                "outside" => Err("a link leads it out of the workspace".into()),
                _ => Err("the runner cannot read it".into()),
            };
            let path = path.strip_prefix(b"./").unwrap_or(&path).as_bstr().to_owned();
            take(Found { position, path, is_old, is_program, size, content })?;
        }
        let cause = format!("that is over {MOST_FILES} files or {}", units::bytes(MOST_GATHERED_BYTES));
        Err(ErrorKind::Workspace.error(cause).hint("narrow the globs, or have the command pack the files"))
    }
}
