//! A real coordinator on a loopback port, and a real database of either kind for it.

use std::fs::{self, File, Permissions};
use std::os::unix::fs::{PermissionsExt, chown};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::Duration;

use crabbox_api::http::{Answer, Call};
use rustix::process::Signal;
use serde_json::Value;
use tempfile::{NamedTempFile, TempDir};

use crate::sshd::login_ids;
use crate::{Hetzner, Outcome, installed, signal, wait_until};

pub struct Database {
    server: Option<Child>,
    folder: TempDir,
}

/// Debian keeps the server's programs off the PATH.
fn postgresql(program: &str) -> PathBuf {
    let versions = fs::read_dir("/usr/lib/postgresql").into_iter().flatten().flatten();
    versions
        .map(|version| version.path().join("bin").join(program))
        .filter(|it| it.exists())
        .max()
        .unwrap_or_else(|| installed(program))
}

impl Database {
    pub fn sqlite() -> Self {
        // A socket needs a short path, which TMPDIR may not have.
        Self { server: None, folder: TempDir::new_in("/tmp").unwrap() }
    }

    /// It listens on a socket in its own folder, and on no port.
    pub fn postgresql() -> Self {
        let (mut database, (uid, gid)) = (Self::sqlite(), login_ids());
        let folder = database.folder.path().to_owned();
        chown(&folder, Some(uid), Some(gid))
            .and_then(|()| fs::set_permissions(&folder, Permissions::from_mode(0o700)))
            .unwrap();
        let mut initdb = database.tool("initdb");
        Outcome::of(initdb.args(["--no-sync", "-A", "trust", "-U", "crab", "-E", "UTF8"])).success();
        database.start();
        database
    }

    fn tool(&self, program: &str) -> Command {
        let (mut command, (uid, gid)) = (Command::new(postgresql(program)), login_ids());
        command.env_clear().current_dir(&self.folder).uid(uid).gid(gid).args(["-D", "data"]);
        command
    }

    /// Starts PostgreSQL's server.
    pub fn start(&mut self) {
        let (mut server, folder) = (self.tool("postgres"), self.folder.path());
        server.args(["-c", "listen_addresses=", "-k"]).arg(folder).stdin(Stdio::null()).stderr(Stdio::null());
        self.server = Some(server.spawn().unwrap());
        wait_until("PostgreSQL is ready", || {
            fs::read_to_string(folder.join("data/postmaster.pid")).is_ok_and(|it| it.contains("\nready"))
        });
    }

    /// As in a crash.
    pub fn stop(&mut self) {
        if let Some(mut server) = self.server.take() {
            signal(server.id() as i32, Signal::QUIT);
            _ = server.wait();
        }
    }

    pub fn both() -> impl Iterator<Item = Self> {
        [Self::sqlite, Self::postgresql].into_iter().map(|start| start())
    }

    pub fn is_shared(&self) -> bool {
        self.server.is_some()
    }

    /// The coordinator's program, with no other setting than this database.
    pub fn command(&self, program: impl AsRef<Path>) -> Command {
        let (mut command, folder) = (Command::new(program.as_ref()), self.folder.path());
        command.env_clear().stdin(Stdio::null());
        match self.server {
            Some(_) => command
                .env("DATABASE_URL", format!("postgres:///postgres?user=crab&host={}", folder.display())),
            None => command.env("CRABBOX_STATE_DIR", folder),
        };
        command
    }
}

impl Drop for Database {
    #[expect(clippy::print_stderr, reason = "the test harness shows it beside the failure")]
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("failed on {}", if self.is_shared() { "PostgreSQL" } else { "SQLite" });
        }
        self.stop();
    }
}

pub struct Coordinator {
    pub url: String,
    command: Command,
    process: Child,
    log: NamedTempFile,
}

impl Coordinator {
    pub const ADMIN: &str = "admin-token";
    pub const SHARED: &str = "shared-token";

    /// Each variable gets `CRABBOX_` before its name.
    pub fn start(
        program: impl AsRef<Path>,
        database: &Database,
        hetzner: &Hetzner,
        variables: &[(&str, &str)],
    ) -> Self {
        let (mut command, log) = (database.command(program), NamedTempFile::new().unwrap());
        let usual = [("ADMIN_TOKEN", Self::ADMIN), ("SHARED_TOKEN", Self::SHARED), ("DEFAULT_ORG", "acme")];
        command.envs(usual.iter().chain(variables).map(|(name, value)| (format!("CRABBOX_{name}"), value)));
        command
            .env("HETZNER_TOKEN", Hetzner::TOKEN)
            .env("HCLOUD_ENDPOINT", hetzner.endpoint())
            .env("PORT", "0")
            .arg("serve");
        let process = command.stderr(File::options().append(true).open(log.path()).unwrap()).spawn().unwrap();
        let mut coordinator = Self { url: String::new(), command, process, log };
        coordinator.await_start(0);
        coordinator
    }

    fn await_start(&mut self, earlier_starts: usize) {
        wait_until("the coordinator listens", || {
            assert!(self.process.try_wait().unwrap().is_none(), "it has ended");
            self.events("listening").len() > earlier_starts
        });
        self.url =
            format!("http://{}", self.events("listening")[earlier_starts]["address"].as_str().unwrap());
    }

    pub fn log(&self) -> String {
        fs::read_to_string(self.log.path()).unwrap()
    }

    pub fn events(&self, name: &str) -> Vec<Value> {
        self.log()
            .lines()
            .filter(|line| line.contains(name))
            .filter_map(|line| serde_json::from_str::<Value>(line).ok())
            .filter(|line| line["event"] == name)
            .collect()
    }

    pub fn pid(&self) -> i32 {
        self.process.id() as i32
    }

    pub fn end(&mut self, how: Signal) -> ExitStatus {
        signal(self.pid(), how);
        self.process.wait().unwrap()
    }

    /// For its next start.
    pub fn set_cloud_token(&mut self, token: &str) {
        self.command.env("HETZNER_TOKEN", token);
    }

    /// On the same port if it `stays`, which another test may have taken meanwhile.
    pub fn restart(&mut self, stays: bool) {
        let (starts, port) = (self.events("listening").len(), self.url.rsplit(':').next().filter(|_| stays));
        self.process = self.command.env("PORT", port.unwrap_or("0")).spawn().unwrap();
        self.await_start(starts);
    }

    /// `request` is a method and a path. `None` if no answer comes.
    pub fn ask_at(url: &str, request: &str, headers: &[(&str, String)], body: &Value) -> Option<Answer> {
        let ((method, path), body) =
            (request.split_once(' ').unwrap(), Some(body).filter(|body| !body.is_null()));
        Call { method, url: &format!("{url}{path}"), headers, body, timeout: Duration::from_secs(30) }
            .send()
            .ok()
    }

    /// `who` is `admin`, or else an owner with the shared token.
    pub fn headers(who: &str) -> Vec<(&'static str, String)> {
        let token = if who == "admin" { Self::ADMIN } else { Self::SHARED };
        vec![("authorization", format!("Bearer {token}")), ("x-crabbox-owner", who.into())]
    }

    pub fn ask(&self, who: &str, request: &str, body: &Value) -> (u16, Value) {
        Self::ask_at(&self.url, request, &Self::headers(who), body)
            .map(|answer| (answer.status, answer.json()))
            .expect("an answer")
    }

    #[track_caller]
    pub fn get(&self, who: &str, path: &str) -> Value {
        let (status, body) = self.ask(who, &format!("GET {path}"), &Value::Null);
        assert_eq!(status, 200, "{path}: {body}");
        body
    }
}

impl Drop for Coordinator {
    #[expect(clippy::print_stderr, reason = "the test harness shows it beside the failure")]
    fn drop(&mut self) {
        _ = self.process.kill().and_then(|()| self.process.wait());
        if std::thread::panicking() {
            let log = self.log();
            eprintln!("{}", &log[log.floor_char_boundary(log.len().saturating_sub(1500))..]);
        }
    }
}
