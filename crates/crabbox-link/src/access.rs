//! Using a runner by hand: a shell, copies, and a tunnel.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{self, BufReader, BufWriter, Read, Seek};
use std::net::{Shutdown, TcpStream};
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::Path;
use std::process::Command;
use std::thread;

use crabbox_core::{Context, ErrorKind, Result, shell};
use crabbox_runner::frame;
use crabbox_runner::wire::{GREETING, Request};

use crate::connection::Connection;
use crate::launch::{Launch, Place};
use crate::transport::Transport;

const MARK: &str = GREETING;

impl Place {
    /// A script that makes a call in the workspace, or in the lease's folder before there is one.
    fn in_workspace(&self, name: &[u8], call: &[u8]) -> Vec<u8> {
        self.script(
            include_str!("access.sh"),
            &[shell::call("enter_workspace", [name]), call.into()].concat(),
        )
    }

    /// A login shell, on the caller's own terminal.
    pub fn shell(&self, workspace: &[u8], has_terminal: bool) -> Command {
        self.transport.attached_command(&self.in_workspace(workspace, b"login_shell"), has_terminal)
    }

    /// As `cp -R`: into `to` if that is a folder, and else as `to`.
    pub fn upload(&self, workspace: &[u8], from: &Path, to: &[u8], follow_links: bool) -> Result<()> {
        let cannot = || format!("read {}", from.display());
        let metadata = from.metadata().context(ErrorKind::Usage, cannot)?;
        if !metadata.is_dir() && !metadata.is_file() {
            return Err(ErrorKind::Usage
                .error(format!("{} is no file or folder", from.display()))
                .hint("save it to a file first"));
        }
        let name = own_name(from).map_or(&b"."[..], OsStr::as_bytes);
        let facts = [metadata.len().to_string(), format!("{:o}", metadata.permissions().mode() & 0o777)];
        let function = if metadata.is_dir() { "take_folder" } else { "take_file" };
        let call = shell::call(function, [to, name, facts[0].as_bytes(), facts[1].as_bytes()]);
        let mut connection = Connection::open(&self.transport, &self.in_workspace(workspace, &call))?;
        succeeded(&mut connection)?;
        let send = || match metadata.is_dir() {
            false => io::copy(&mut File::open(from)?.take(metadata.len()), &mut &connection.input).map(drop),
            true => {
                let mut archive = tar::Builder::new(BufWriter::new(&connection.input));
                archive.follow_symlinks(follow_links);
                archive.sparse(false);
                archive
                    .append_dir_all(".", from)
                    .and_then(|()| archive.into_inner()?.into_inner().map(drop).map_err(Into::into))
            }
        };
        let sent = send();
        _ = connection.input.shutdown(Shutdown::Write);
        match sent {
            Err(cause) if cause.kind() != io::ErrorKind::BrokenPipe => {
                Err(cause).context(ErrorKind::Other, cannot)
            }
            _ => succeeded(&mut connection),
        }
    }

    pub fn download(&self, workspace: &[u8], from: &[u8], to: &Path) -> Result<()> {
        let mut connection =
            Connection::open(&self.transport, &self.in_workspace(workspace, &shell::call("give", [from])))?;
        let header = connection.line_after(MARK.as_bytes()).unwrap_or_default();
        let name = own_name(Path::new(OsStr::from_bytes(from)));
        let to = name.filter(|_| to.is_dir()).map_or(to.to_owned(), |name| to.join(name));
        let cannot = || format!("write {}", to.display());
        match header.split_whitespace().collect::<Vec<_>>()[..] {
            ["folder"] => {
                // Entries that would land outside the folder are refused.
                let mut archive = tar::Archive::new(BufReader::with_capacity(512, &connection.output));
                fs::create_dir_all(&to)
                    .and_then(|()| archive.unpack(&to))
                    .context(ErrorKind::Other, cannot)?;
                succeeded(&mut connection)
            }
            ["file", size, mode] => {
                let (size, mode) =
                    (size.parse().unwrap_or(0), u32::from_str_radix(mode, 8).unwrap_or(0o600) & 0o777);
                let mut draft = tempfile::tempfile().context(ErrorKind::Other, cannot)?;
                io::copy(&mut (&connection.output).take(size), &mut draft)
                    .context(ErrorKind::Other, cannot)?;
                succeeded(&mut connection)?;
                // Only now that all is here, and through whatever is there, as `cp` would.
                let file = File::options().create(true).write(true).truncate(true).mode(mode).open(&to);
                file.and_then(|mut file| draft.rewind().and_then(|()| io::copy(&mut draft, &mut file)))
                    .map(drop)
                    .context(ErrorKind::Other, cannot)
            }
            _ => Err(failed(&connection, &header)),
        }
    }

    /// Carries one connection to a loopback port of the runner, and returns when it ends.
    pub fn forward(&self, client: TcpStream, port: u16) -> Result<()> {
        let cannot = || format!("forward to port {port}");
        let end = || client.try_clone().context(ErrorKind::Other, cannot);
        _ = client.set_nodelay(true);
        if let Transport::Ssh(ssh) = &self.transport {
            let mut command = ssh.forward(port);
            let output = command.stdin(OwnedFd::from(end()?)).stdout(OwnedFd::from(end()?)).output();
            let output = output.context(ErrorKind::Unreachable, cannot)?;
            let reason = String::from_utf8_lossy(output.stderr.trim_ascii());
            return output
                .status
                .success()
                .then_some(())
                .ok_or(reason)
                .context(ErrorKind::Unreachable, cannot);
        }
        let (connection, has_helper) =
            Launch::begin(self, frame::encode(&Request::Forward(port)))?.finish(self, &|_| {})?;
        if !has_helper {
            return Err(ErrorKind::Usage.error("a tunnel to this runner needs the helper"));
        }
        connection.lift_timeouts();
        let (mut requests, mut input) = (end()?, connection.input);
        thread::spawn(move || io::copy(&mut requests, &mut input).and(input.shutdown(Shutdown::Write)));
        _ = io::copy(&mut &connection.output, &mut &client);
        _ = client.shutdown(Shutdown::Both);
        Ok(())
    }
}

/// `None` for `folder/.`, which means its content.
fn own_name(path: &Path) -> Option<&OsStr> {
    path.file_name().filter(|_| !path.as_os_str().as_bytes().ends_with(b"/."))
}

/// `answer` is a step's status and complaints, if those came.
fn failed(connection: &Connection, answer: &str) -> crabbox_core::Error {
    let reason = answer.split_once(' ').map_or_else(|| connection.last_words(), |(_, words)| words.into());
    ErrorKind::Workspace.error(format!("the copy failed on the runner: {reason}"))
}

fn succeeded(connection: &mut Connection) -> Result<()> {
    let answer = connection.line_after(MARK.as_bytes()).unwrap_or_default();
    if answer.split(' ').next() == Some("0") { Ok(()) } else { Err(failed(connection, &answer)) }
}
