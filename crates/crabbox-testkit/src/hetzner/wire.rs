//! As much of HTTP/1.1 as a JSON API needs.

use std::fs;
use std::io::{BufRead, Write};
use std::net::TcpStream;
use std::time::{SystemTime, UNIX_EPOCH};

use serde_json::{Value, json};

pub(crate) struct Request {
    pub method: String,
    /// After `/v1`, with the query.
    pub target: String,
    pub token: String,
    pub body: Value,
}

/// A status and a body.
pub(crate) type Reply = (u16, Value);

pub(crate) fn refusal(status: u16, code: &str, message: &str) -> Reply {
    (status, json!({ "error": { "code": code, "message": message, "details": null } }))
}

impl Request {
    /// `None` once the connection has ended.
    pub fn read(input: &mut impl BufRead) -> Option<Self> {
        let mut lines = input.lines().map_while(Result::ok);
        let (first, mut token, mut length) = (lines.next()?, String::new(), 0);
        for header in lines.take_while(|line| !line.is_empty()) {
            let (name, value) = header.split_once(": ")?;
            match name.to_ascii_lowercase().as_str() {
                "authorization" => token = value.strip_prefix("Bearer ").unwrap_or_default().into(),
                "content-length" => length = value.parse().ok()?,
                _ => {}
            }
        }
        let mut body = vec![0; length];
        input.read_exact(&mut body).ok()?;
        let (method, target) = first.strip_suffix(" HTTP/1.1")?.split_once(" /v1")?;
        let body = serde_json::from_slice(&body).unwrap_or_default();
        Some(Self { method: method.into(), target: target.into(), token, body })
    }

    pub fn path(&self) -> Vec<&str> {
        self.target.split('?').next().unwrap().split('/').skip(1).collect()
    }

    pub fn parameter(&self, name: &str) -> Option<String> {
        let mut pairs = form_urlencoded::parse(self.target.split_once('?')?.1.as_bytes());
        pairs.find(|pair| pair.0 == name).map(|pair| pair.1.into())
    }
}

pub(crate) fn write(mut output: &TcpStream, (status, body): &Reply) {
    let body = if body.is_null() { String::new() } else { body.to_string() };
    let (now, left) =
        (SystemTime::now().duration_since(UNIX_EPOCH).unwrap(), if *status == 429 { 0 } else { 3599 });
    let reply = format!(
        "HTTP/1.1 {status} \r\nContent-Type: application/json\r\nContent-Length: {}\r\nRateLimit-Limit: 3600\r\n\
         RateLimit-Remaining: {left}\r\nRateLimit-Reset: {}\r\n\r\n{body}",
        body.len(),
        now.as_secs() + 3600 - left
    );
    _ = output.write_all(reply.as_bytes());
}

/// The process that holds the other end of this very connection.
pub(crate) fn caller(stream: &TcpStream) -> Option<i32> {
    let [theirs, ours] =
        [stream.peer_addr().ok()?, stream.local_addr().ok()?].map(|it| format!(":{:04X}", it.port()));
    let table = fs::read_to_string("/proc/net/tcp").ok()?;
    let mut rows = table.lines().map(|row| Vec::from_iter(row.split_whitespace()));
    let row = rows.find(|row| row[1].ends_with(&theirs) && row[2].ends_with(&ours) && row[9] != "0")?;
    let socket = format!("socket:[{}]", row[9]);
    let holds_it = |pid: &i32| {
        let mut files = fs::read_dir(format!("/proc/{pid}/fd")).into_iter().flatten().flatten();
        files.any(|file| fs::read_link(file.path()).is_ok_and(|it| it.as_os_str() == &*socket))
    };
    let pids = fs::read_dir("/proc").ok()?.flatten();
    pids.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).find(holds_it)
}
