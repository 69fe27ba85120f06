//! Length-prefixed postcard frames. On a Unix socket, open files can travel with one.

use std::io::{self, IoSlice, IoSliceMut, Read, Write};
use std::mem::MaybeUninit;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;

use rustix::io::{FdFlags, fcntl_setfd, retry_on_intr};
use rustix::net::{
    self, RecvAncillaryBuffer, RecvAncillaryMessage, SendAncillaryBuffer, SendAncillaryMessage,
};
use serde::Serialize;
use serde::de::DeserializeOwned;

/// Room for a list of several million paths.
pub(crate) const LARGEST: usize = 256 << 20;
const FILE_SPACE: usize = rustix::cmsg_space!(ScmRights(2));

pub fn append(message: &impl Serialize, mut bytes: Vec<u8>) -> Vec<u8> {
    postcard::to_io(message, &mut bytes).expect("our types encode, and a vector takes any write");
    bytes
}

pub fn encode(message: &impl Serialize) -> Vec<u8> {
    let mut frame = append(message, vec![0; 4]);
    let length = u32::try_from(frame.len() - 4).unwrap_or(u32::MAX);
    frame[..4].copy_from_slice(&length.to_le_bytes());
    frame
}

pub fn write(mut stream: impl Write, message: &impl Serialize) -> io::Result<()> {
    stream.write_all(&encode(message))
}

/// Reads no byte past the frame, so the stream can change hands after it.
pub fn read<T: DeserializeOwned>(mut stream: impl Read) -> io::Result<T> {
    let mut length = [0; 4];
    stream.read_exact(&mut length)?;
    let length = u32::from_le_bytes(length) as usize;
    if length > LARGEST {
        return Err(garbled(format!("a frame of {length} bytes")));
    }
    let mut body = vec![0; length];
    stream.read_exact(&mut body)?;
    postcard::from_bytes(&body).map_err(garbled)
}

/// Sends up to two files with the frame.
pub fn write_with(mut socket: &UnixStream, message: &impl Serialize, files: &[BorrowedFd]) -> io::Result<()> {
    let (frame, mut space) = (encode(message), [MaybeUninit::uninit(); FILE_SPACE]);
    let mut extra = SendAncillaryBuffer::new(&mut space);
    extra.push(SendAncillaryMessage::ScmRights(files));
    let sent =
        retry_on_intr(|| net::sendmsg(socket, &[IoSlice::new(&frame)], &mut extra, net::SendFlags::empty()))?;
    socket.write_all(&frame[sent..])
}

pub fn read_with<T: DeserializeOwned>(socket: &UnixStream) -> io::Result<(T, Vec<OwnedFd>)> {
    let (mut start, mut space) = ([0; 4], [MaybeUninit::uninit(); FILE_SPACE]);
    let mut extra = RecvAncillaryBuffer::new(&mut space);
    let receive =
        || net::recvmsg(socket, &mut [IoSliceMut::new(&mut start)], &mut extra, net::RecvFlags::empty());
    let length = retry_on_intr(receive)?.bytes;
    let mut files = Vec::new();
    for message in extra.drain() {
        if let RecvAncillaryMessage::ScmRights(rights) = message {
            files.extend(rights);
        }
    }
    files.iter().try_for_each(|file| fcntl_setfd(file, FdFlags::CLOEXEC))?;
    Ok((read(start[..length].chain(socket))?, files))
}

pub fn garbled(what: impl std::fmt::Display) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, format!("the stream is garbled: {what}"))
}
