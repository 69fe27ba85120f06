//! A gzipped tar stream that the runner unpacks into the stage as it arrives.

use std::io::{self, BufWriter, Write};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;

use crabbox_core::{Context, Error, ErrorKind, Result, shell};
use flate2::Compression;
use flate2::write::GzEncoder;
use tar::{EntryType, Header};

use super::control::failed;
use super::new_mark;
use crate::connection::{BUFFER, Connection};
use crate::launch::Place;

const BLOCK: u64 = 512;
/// What fits in a header's name field with its final NUL.
const SHORT_NAME: usize = 99;
const UNPACK: &str = r#"unpack() {
    mkdir -p "$2/files" && cd "$2" && gzip -dc | LC_ALL=C tar -xmpf -
    printf '%s%s\n' "$1" $?
}"#;

pub(super) struct Archive {
    stream: BufWriter<GzEncoder<UnixStream>>,
    written: u64,
    connection: Connection,
    mark: String,
}

impl Archive {
    /// `folder` is relative to the lease's.
    pub fn open(place: &Place, folder: &[u8]) -> Result<Self> {
        let mark = new_mark();
        let script = place.script(UNPACK, &shell::call("unpack", [mark.as_bytes(), folder]));
        let connection = Connection::open(&place.transport, &script)?;
        let input = connection.input.try_clone().context(ErrorKind::Other, || "share the connection")?;
        let level = if place.transport.is_remote() { Compression::fast() } else { Compression::none() };
        let stream = BufWriter::with_capacity(BUFFER, GzEncoder::new(input, level));
        Ok(Self { stream, written: 0, connection, mark })
    }

    /// Begins an entry, whose content follows through `write`.
    ///
    /// The headers are laid out here, because the library's builder would normalise a link's target.
    pub fn begin(&mut self, kind: EntryType, path: &[u8], target: &[u8], mode: u32, size: u64) -> Result<()> {
        let mut header = Header::new_gnu();
        let fields = header.as_old_mut();
        for (text, field, long) in [
            (target, &mut fields.linkname, EntryType::GNULongLink),
            (path, &mut fields.name, EntryType::GNULongName),
        ] {
            if text.len() > SHORT_NAME {
                self.begin(long, b"././@LongLink", b"", 0, text.len() as u64 + 1)?;
                self.write(&[text, b"\0"].concat())?;
            }
            let length = text.len().min(SHORT_NAME);
            field[..length].copy_from_slice(&text[..length]);
        }
        header.set_entry_type(kind);
        header.set_mode(mode);
        header.set_size(size);
        header.set_uid(0);
        header.set_gid(0);
        header.set_cksum();
        self.pad()?;
        self.write(header.as_bytes())
    }

    pub fn add_file(&mut self, path: &[u8], content: &[u8]) -> Result<()> {
        self.begin(EntryType::Regular, path, b"", 0o644, content.len() as u64)?;
        self.write(content)
    }

    pub fn write(&mut self, bytes: &[u8]) -> Result<()> {
        self.written += bytes.len() as u64;
        self.stream.write_all(bytes).map_err(|_| self.failure())
    }

    fn pad(&mut self) -> Result<()> {
        self.write(&[0; BLOCK as usize][..(self.written.next_multiple_of(BLOCK) - self.written) as usize])
    }

    /// Ends the stream, and waits until all of it is unpacked.
    pub fn finish(mut self) -> Result<()> {
        self.pad()?;
        self.write(&[0; 2 * BLOCK as usize])?;
        // A failure to write shows in the outcome.
        _ = self.stream.flush().and_then(|()| self.stream.get_mut().try_finish());
        match self.outcome() {
            Ok(status) if status == "0" => Ok(()),
            outcome => Err(self.explain(outcome)),
        }
    }

    fn outcome(&mut self) -> io::Result<String> {
        _ = self.connection.input.shutdown(Shutdown::Write);
        self.connection.line_after(self.mark.as_bytes())
    }

    fn failure(&mut self) -> Error {
        let outcome = self.outcome();
        self.explain(outcome)
    }

    fn explain(&self, outcome: io::Result<String>) -> Error {
        if outcome.is_ok() { failed(&self.connection.last_words()) } else { self.connection.lost() }
    }
}
