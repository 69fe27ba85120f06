//! A laptop with a checkout, and a runner for it.

use std::ffi::{OsStr, OsString};
use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::{env, thread};

use rustix::process::Signal;
use tempfile::TempDir;

use crate::{Outcome, Relay, Sshd, generate_key, installed, processes, signal};

const GIT_CONFIG: &str = "\
[user]\nname = Test\nemail = test@example.com
[init]\ndefaultBranch = main
[gc]\nauto = 0
[maintenance]\nauto = false
[protocol \"file\"]\nallow = always
[safe]\ndirectory = *
";

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Runner {
    Local,
    Ssh,
    /// Over ssh, with the helper turned off.
    Plain,
}

impl Runner {
    pub const ALL: [Runner; 3] = [Self::Local, Self::Ssh, Self::Plain];
}

pub struct World {
    pub root: PathBuf,
    /// A repository on branch `main`, with no commit yet.
    pub checkout: PathBuf,
    pub home: PathBuf,
    pub runner: Runner,
    program: PathBuf,
    environment: Vec<(&'static str, OsString)>,
    network: Option<(Relay, Sshd)>,
    /// Last, so that the servers stop before their files go.
    _folders: [TempDir; 2],
}

impl World {
    pub fn new(program: impl AsRef<Path>, runner: Runner) -> Self {
        Self::with_login_shell(program, runner, "/bin/sh")
    }

    /// `shell` is a path, or a name on the PATH.
    pub fn with_login_shell(program: impl AsRef<Path>, runner: Runner, shell: &str) -> Self {
        // Control sockets need a short path, which TMPDIR may not have.
        let (folder, sockets) = (TempDir::with_prefix("crabbox-").unwrap(), TempDir::new_in("/tmp").unwrap());
        let root = folder.path().canonicalize().unwrap();
        fs::set_permissions(&root, Permissions::from_mode(0o755)).unwrap();
        let [checkout, home, bin] = ["checkout", "home", "bin"].map(|name| root.join(name));
        for folder in [&checkout, &home, &bin] {
            fs::create_dir(folder).unwrap();
        }
        fs::write(home.join(".gitconfig"), GIT_CONFIG).unwrap();
        let path = env::var_os("PATH").unwrap_or_default();
        let environment = vec![
            ("PATH", env::join_paths([bin].into_iter().chain(env::split_paths(&path))).unwrap()),
            ("HOME", home.clone().into()),
            ("SHELL", installed(shell).into()),
            ("XDG_CACHE_HOME", home.join(".cache").into()),
            ("XDG_CONFIG_HOME", home.join(".config").into()),
            ("XDG_STATE_HOME", home.join(".local/state").into()),
            ("XDG_RUNTIME_DIR", sockets.path().into()),
            ("GIT_CONFIG_NOSYSTEM", "1".into()),
        ];
        let (program, _folders) = (program.as_ref().into(), [folder, sockets]);
        let mut world = Self { root, checkout, home, runner, program, environment, network: None, _folders };
        if runner != Runner::Local {
            world.connect(shell);
        }
        Outcome::of(world.command("git").args(["init", "-q", "-b", "main"])).success();
        world
    }

    fn connect(&mut self, shell: &str) {
        let keys = self.home.join(".ssh");
        fs::create_dir(&keys).unwrap();
        let sshd = Sshd::start(&self.root.join("runner"), shell, &generate_key(&keys.join("id_ed25519")));
        let relay = Relay::to(sshd.port());
        // ssh finds its files through the passwd entry, not HOME, so only an option keeps the real ones out.
        let config = format!(
            "IdentityFile {:?}\nUserKnownHostsFile {:?}\nGlobalKnownHostsFile /dev/null\nIdentityAgent none\n",
            keys.join("id_ed25519"),
            keys.join("known_hosts"),
        );
        fs::write(keys.join("config"), config).unwrap();
        let wrapper = self.root.join("bin/ssh");
        let script = format!("#!/bin/sh\nexec {:?} -F {:?} \"$@\"\n", installed("ssh"), keys.join("config"));
        fs::write(&wrapper, script).unwrap();
        fs::set_permissions(wrapper, Permissions::from_mode(0o755)).unwrap();
        self.environment.extend([
            ("CRABBOX_PROVIDER", "ssh".into()),
            ("CRABBOX_STATIC_HOST", "127.0.0.1".into()),
            ("CRABBOX_STATIC_USER", Sshd::USER.into()),
            ("CRABBOX_STATIC_PORT", relay.port().to_string().into()),
            // The default may lie outside the login's home.
            ("CRABBOX_WORK_ROOT", "crabbox".into()),
        ]);
        if self.runner == Runner::Plain {
            self.environment.push(("CRABBOX_RUNNER_HELPER", "false".into()));
        }
        self.network = Some((relay, sshd));
    }

    /// Leaves the choice of a provider to the config files.
    pub(crate) fn forget_provider(&mut self) {
        self.environment.retain(|(name, _)| !name.starts_with("CRABBOX_"));
    }

    /// For every later command.
    pub fn set_variable(&mut self, name: &'static str, value: impl Into<OsString>) {
        self.environment.push((name, value.into()));
    }

    /// Any program, in the checkout, with the sealed environment and no input.
    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new(program);
        command.env_clear().envs(self.environment.iter().cloned()).current_dir(&self.checkout);
        command.stdin(Stdio::null());
        command
    }

    pub fn crabbox(&self, args: &[&str]) -> Command {
        let mut command = self.command(&self.program);
        command.args(args);
        command
    }

    /// `crabbox run ARGS`.
    pub fn run(&self, args: &[&str]) -> Outcome {
        Outcome::of(self.crabbox(&["run"]).args(args))
    }

    /// The stdout of a script that must succeed in the checkout.
    #[track_caller]
    pub fn sh(&self, script: &str) -> String {
        Outcome::of(self.command("sh").args(["-ec", script])).success().stdout
    }

    /// The stdout of a script that must succeed on the runner, after a sync.
    #[track_caller]
    pub fn remote(&self, script: &str) -> String {
        self.run(&["--shell", script]).success().stdout
    }

    pub fn write(&self, path: impl AsRef<Path>, content: impl AsRef<[u8]>) {
        let path = self.checkout.join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, content).unwrap();
    }

    pub fn commit(&self) {
        self.sh("git add -A; git commit -q --allow-empty -m change");
    }

    /// Returns the workdir on the runner.
    #[track_caller]
    pub fn sync(&self) -> PathBuf {
        let stdout = self.run(&["--sync-only"]).success().stdout;
        stdout.lines().find_map(|line| line.strip_prefix("synced ")).expect("a `synced` line").into()
    }

    pub fn runner_home(&self) -> &Path {
        self.network.as_ref().map_or(&self.home, |(_, sshd)| &sshd.home)
    }

    /// The process ids of this world's background links.
    pub fn links(&self) -> Vec<i32> {
        processes(&format!("background-link {}/", self._folders[1].path().display()))
    }

    /// The process ids of the helpers on this world's runner, or else of the supervisors of its runs.
    pub fn helpers(&self, supervisors: bool) -> Vec<i32> {
        let end = if supervisors { " supervise$" } else { "$" };
        processes(&format!("^{}/.cache/crabbox/runner/[0-9a-f]*{end}", self.runner_home().display()))
    }

    pub fn relay(&self) -> &Relay {
        &self.network.as_ref().expect("the local runner has no relay").0
    }

    pub fn sshd(&self) -> &Sshd {
        &self.network.as_ref().expect("the local runner has no sshd").1
    }
}

impl Drop for World {
    #[expect(clippy::print_stderr, reason = "the test harness shows it beside the failure")]
    fn drop(&mut self) {
        // A supervisor takes this as a reason to end its run, and leaves once that is done.
        self.helpers(true).into_iter().for_each(|pid| signal(pid, Signal::TERM));
        self.links().into_iter().for_each(|pid| signal(pid, Signal::KILL));
        if thread::panicking() {
            eprintln!("failed on the {:?} runner", self.runner);
        }
    }
}
