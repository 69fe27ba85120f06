//! Joining a stream to a loopback port.

use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, Ipv6Addr, Shutdown, SocketAddr, TcpStream};

/// Copies both ways until the port's side ends.
pub(crate) fn forward(
    port: u16,
    mut input: impl Read + Send + 'static,
    mut output: impl Write,
) -> io::Result<()> {
    let addresses =
        [SocketAddr::from((Ipv4Addr::LOCALHOST, port)), SocketAddr::from((Ipv6Addr::LOCALHOST, port))];
    let mut server = TcpStream::connect(&addresses[..])?;
    server.set_nodelay(true)?;
    let mut requests = server.try_clone()?;
    std::thread::spawn(move || io::copy(&mut input, &mut requests).and(requests.shutdown(Shutdown::Write)));
    io::copy(&mut server, &mut output).map(drop)
}
