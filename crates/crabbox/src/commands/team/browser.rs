//! The CLI's half of a GitHub login. The browser ends at a loopback port here, with the confirmation that unlocks the token.

use std::fs::File;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::process::{Command, Stdio};
use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use crabbox_api::Client;
use crabbox_api::account::{LoginPoll, LoginStart, LoginStarted, LoginState};
use crabbox_core::{Context, ErrorKind, Result, id};
use sha2::{Digest, Sha256};

use crate::ui::Ui;

const POLL: Duration = Duration::from_secs(1);
const AUTHORIZE: &str = "https://github.com/login/oauth/authorize?";

fn secret() -> Result<String> {
    let mut bytes = [0; 32];
    let read = File::open("/dev/urandom").and_then(|mut source| source.read_exact(&mut bytes));
    read.map(|()| id::hex(&bytes)).context(ErrorKind::Other, || "get random bytes")
}

fn confirmation(mut stream: TcpStream, path: &str) -> Option<String> {
    stream.set_read_timeout(Some(POLL * 5)).ok()?;
    let lines = BufReader::new((&stream).take(64 << 10)).lines().map_while(Result::ok);
    let head = Vec::from_iter(lines.take_while(|line| !line.is_empty()));
    let found = head
        .first()?
        .strip_prefix(&format!("GET {path}?confirmation="))
        .and_then(|rest| rest.split([' ', '&']).next());
    let (status, text) =
        if found.is_some() { ("200 OK", "You can go back to the terminal.") } else { ("404 Not Found", "") };
    _ = write!(stream, "HTTP/1.1 {status}\r\nContent-Type: text/plain\r\nConnection: close\r\n\r\n{text}");
    found.map(String::from)
}

/// Returns the user's token.
pub fn login(client: &Client, opens_browser: bool, ui: &Ui) -> Result<String> {
    let listening = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).and_then(|it| Ok((it.local_addr()?, it)));
    let (address, listener) = listening.context(ErrorKind::Other, || "listen for the browser")?;
    let (poll_secret, path) = (secret()?, format!("/crabbox/oauth/{}", secret()?));
    let (poll_secret_hash, loopback_redirect_uri) =
        (id::hex(&Sha256::digest(&poll_secret)), format!("http://{address}{path}"));
    let started = client.send(
        "POST",
        "/auth/github/start",
        &LoginStart { poll_secret_hash, loopback_redirect_uri, provider: String::new() },
    );
    let LoginStarted { login_id, url, .. } =
        started.map_err(|failure| failure.error.hint("pass --token-stdin if you have been given a token"))?;
    if !url.starts_with(AUTHORIZE) {
        return Err(ErrorKind::Provider
            .error("the coordinator's login does not start at GitHub")
            .hint("check its URL"));
    }
    ui.line(format!("log in with a browser on this machine: {url}"));
    if opens_browser {
        let mut opener = Command::new(if cfg!(target_os = "macos") { "open" } else { "xdg-open" });
        _ = opener.arg(&url).stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null()).spawn();
    }
    let (confirm, confirmations) = mpsc::channel();
    thread::spawn(move || {
        listener
            .incoming()
            .flatten()
            .filter_map(|stream| confirmation(stream, &path))
            .try_for_each(|it| confirm.send(it))
    });
    let mut poll = LoginPoll { login_id, poll_secret, browser_confirmation: String::new() };
    loop {
        confirmations.recv_timeout(POLL).into_iter().for_each(|found| poll.browser_confirmation = found);
        match client.send("POST", "/auth/github/poll", &poll) {
            Ok(LoginState { token: Some(token), .. }) => return Ok(token),
            Ok(_) => {}
            Err(failure) if failure.status == 410 => {
                return Err(ErrorKind::Provider.error("the login has expired").hint("try again"));
            }
            Err(failure) => return Err(failure.error.into_kind(ErrorKind::Provider)),
        }
    }
}
