//! One script running on the runner, and the streams to it.

use std::io::{self, BufRead, BufReader, Read};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::process::Stdio;
use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use bstr::ByteSlice;
use crabbox_core::{Context, Error, ErrorKind, Result};

use crate::transport::Transport;

const MOST_LAST_WORDS: usize = 4096;
pub(crate) const BUFFER: usize = 256 << 10;

/// The streams are sockets, because those have timeouts and can be shut down from any thread.
pub(crate) struct Connection {
    pub input: UnixStream,
    /// Unbuffered, so that it can change hands between any two frames.
    pub output: UnixStream,
    complaints: Option<mpsc::Receiver<Vec<u8>>>,
}

impl Connection {
    pub fn open(transport: &Transport, script: &[u8]) -> Result<Self> {
        let start = || {
            let ((input, stdin), (output, stdout)) = (UnixStream::pair()?, UnixStream::pair()?);
            _ = rustix::net::sockopt::set_socket_send_buffer_size(&stdout, 4 * BUFFER);
            let mut command = transport.command(script, false);
            command.stdin(OwnedFd::from(stdin)).stdout(OwnedFd::from(stdout)).stderr(Stdio::piped());
            let mut child = command.spawn()?;
            let (complain, complaints) = mpsc::sync_channel(256);
            thread::spawn(move || {
                let mut piece = [0; MOST_LAST_WORDS];
                while let Some(Ok(length @ 1..)) = child.stderr.as_mut().map(|stderr| stderr.read(&mut piece))
                {
                    _ = complain.try_send(piece[..length].to_vec());
                }
                drop(complain);
                child.wait()
            });
            io::Result::Ok(Self { input, output, complaints: Some(complaints) })
        };
        start().context(ErrorKind::Unreachable, || format!("connect to {}", transport.name()))
    }

    /// A connection to something in this process.
    pub fn over(stream: UnixStream) -> io::Result<Self> {
        Ok(Self { input: stream.try_clone()?, output: stream, complaints: None })
    }

    pub fn lift_timeouts(&self) {
        _ = self.input.set_write_timeout(None).and(self.output.set_read_timeout(None));
    }

    /// Skips to `marker`, and returns the rest of its line.
    pub fn line_after(&mut self, marker: &[u8]) -> io::Result<String> {
        let mut reader = BufReader::with_capacity(1, &self.output);
        pass_until(&mut reader, marker, |_| {})?;
        rest_of_line(&mut reader)
    }

    /// The end of what was written to stderr. A jump host's ssh may hold that open, so the wait is short.
    pub fn last_words(&self) -> String {
        let next = || self.complaints.as_ref()?.recv_timeout(Duration::from_millis(300)).ok();
        let all: Vec<_> = std::iter::from_fn(next).take(256).flatten().collect();
        match all[all.len().saturating_sub(MOST_LAST_WORDS)..].trim_ascii() {
            [] => "the connection closed".into(),
            words => words.to_str_lossy().replace('\r', ""),
        }
    }

    pub fn lost(&self) -> Error {
        ErrorKind::LinkLost.error(format!("link lost: {}", self.last_words()))
    }
}

/// Hands over everything before `marker`, holding back only what may be its start, and consumes it.
pub(crate) fn pass_until(
    reader: &mut impl BufRead,
    marker: &[u8],
    mut deliver: impl FnMut(&[u8]),
) -> io::Result<()> {
    let mut held = Vec::new();
    loop {
        let earlier = held.len();
        match reader.fill_buf() {
            Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
            Ok(bytes @ [_, ..]) => held.extend(bytes),
            end => {
                deliver(&held);
                return end.and(Err(io::ErrorKind::UnexpectedEof.into()));
            }
        }
        if let Some(start) = held.find(marker) {
            reader.consume(start + marker.len() - earlier);
            deliver(&held[..start]);
            return Ok(());
        }
        reader.consume(held.len() - earlier);
        let doubtful = (1..marker.len()).rfind(|&length| held.ends_with(&marker[..length])).unwrap_or(0);
        deliver(held.drain(..held.len() - doubtful).as_slice());
    }
}

pub(crate) fn rest_of_line(reader: &mut impl BufRead) -> io::Result<String> {
    let mut line = Vec::new();
    pass_until(reader, b"\n", |bytes| line.extend(bytes))?;
    Ok(line.trim_ascii().to_str_lossy().into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_marker_is_found_wherever_the_stream_is_cut() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..2000 {
            let stream: Vec<_> = (0..random.usize(..30)).map(|_| random.u8(b'a'..=b'c')).collect();
            let mut reader = BufReader::with_capacity(random.usize(1..6), stream.as_slice());
            let (mut before, mut after) = (Vec::new(), Vec::new());
            let found = pass_until(&mut reader, b"aab", |bytes| before.extend(bytes)).is_ok();
            reader.read_to_end(&mut after).unwrap();
            let expected = stream.split_once_str("aab");
            assert_eq!(found, expected.is_some());
            assert_eq!((&before[..], &after[..]), expected.unwrap_or((&stream, b"")));
        }
    }
}
