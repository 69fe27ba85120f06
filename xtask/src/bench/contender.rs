//! The ways to sync and run that are compared.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use crabbox_testkit::{Outcome, Sshd, processes, signal, snapshot};
use rustix::process::Signal;
use tempfile::TempDir;

use super::project::Project;

/// The cipher is the one that crabbox picks.
const TUNED_SSH: &str = "ssh -c aes128-gcm@openssh.com -oBatchMode=yes -oLogLevel=ERROR \
    -oStrictHostKeyChecking=accept-new -oControlMaster=auto -oControlPersist=10m";
const LISTED_RSYNC: &str =
    "git ls-files -z --cached --others --exclude-standard | rsync --from0 --files-from=-";
const WHOLE_RSYNC: &str = "rsync --exclude=.git";
const THEN_SSH: &str =
    r#"-az -e "$SSH" . "127.0.0.1:$WORK_ROOT/" && exec $SSH 127.0.0.1 "cd $WORK_ROOT && $1""#;

#[derive(Clone, Copy)]
pub enum Tool<'a> {
    Crabbox(&'a Path),
    /// Sends the files that Git lists.
    ListedRsync,
    /// Sends ignored files too, but is quicker where there are none.
    WholeRsync,
}

/// Starts cold: no connection, no state on the laptop, no workspace.
pub struct Contender<'a> {
    project: &'a Project,
    tool: Tool<'a>,
    port: u16,
    work_root: PathBuf,
    state: TempDir,
}

impl<'a> Contender<'a> {
    pub fn new(project: &'a Project, tool: Tool<'a>, port: u16) -> Self {
        let work_root = project.world.runner_home().join(format!("work{}", project.serial()));
        // It holds control sockets, whose paths must be short.
        Self { project, tool, port, work_root, state: TempDir::new_in("/tmp").unwrap() }
    }

    /// Ours, with nothing between it and the sshd.
    pub fn direct(project: &'a Project) -> Self {
        Self::new(project, Tool::Crabbox(&project.program), project.world.sshd().port())
    }

    /// Makes the next run pay for uploading the helper.
    pub fn remove_helper(&self) {
        _ = fs::remove_dir_all(self.project.world.runner_home().join(".cache"));
    }

    /// Syncs, then runs `script` in the workspace.
    pub fn run(&self, script: &str) -> Command {
        match self.tool {
            Tool::Crabbox(_) => self.crabbox(&["run", "--shell", "--", script]),
            Tool::ListedRsync => self.shell(&format!("{LISTED_RSYNC} {THEN_SSH}"), script),
            Tool::WholeRsync => self.shell(&format!("{WHOLE_RSYNC} {THEN_SSH}"), script),
        }
    }

    pub fn run_without_sync(&self, script: &str) -> Command {
        match self.tool {
            Tool::Crabbox(_) => self.crabbox(&["run", "--no-sync", "--shell", "--", script]),
            _ => self.shell(r#"exec $SSH 127.0.0.1 "$1""#, script),
        }
    }

    pub fn list_changes(&self) -> Command {
        match self.tool {
            Tool::Crabbox(_) => self.crabbox(&["sync-plan"]),
            _ => {
                let mut git = self.project.world.command("git");
                git.args(["status", "--porcelain"]);
                git
            }
        }
    }

    fn links(&self) -> Vec<i32> {
        processes(&format!("background-link {}/", self.state.path().display()))
    }

    pub fn link(&self) -> i32 {
        self.links()[0]
    }

    /// Compares every file, without giving the contender another sync.
    pub fn check_tree(&self) {
        let workdir = match self.tool {
            Tool::Crabbox(_) => Outcome::of(&mut self.run_without_sync("pwd")).success().stdout.trim().into(),
            _ => self.work_root.clone(),
        };
        let theirs = snapshot(&workdir);
        for (path, node) in snapshot(&self.project.world.checkout) {
            assert_eq!(theirs.get(&path), Some(&node), "{path:?} differs in {workdir:?}");
        }
    }

    pub fn crabbox(&self, args: &[&str]) -> Command {
        let (world, state) = (&self.project.world, self.state.path());
        let Tool::Crabbox(program) = self.tool else { panic!("rsync is no crabbox") };
        let mut command = world.command(program);
        command.args(args).env("CRABBOX_SYNC_ALLOW_LARGE", "true").env("XDG_RUNTIME_DIR", state);
        command.envs(["XDG_CACHE_HOME", "XDG_STATE_HOME"].map(|name| (name, state.join(name))));
        command.envs(["CRABBOX_WORK_ROOT", "CRABBOX_STATIC_WORK_ROOT"].map(|name| (name, &self.work_root)));
        command.env("CRABBOX_STATIC_PORT", self.port.to_string());
        if program != self.project.program {
            // The original needs its key named, and would otherwise try port 22 as well.
            command.env("CRABBOX_SSH_KEY", world.home.join(".ssh/id_ed25519"));
            command.env("CRABBOX_SSH_FALLBACK_PORTS", "none");
        }
        command
    }

    fn shell(&self, text: &str, script: &str) -> Command {
        let socket = self.state.path().join("socket");
        let ssh =
            format!("{TUNED_SSH} -oControlPath={} -l {} -p {}", socket.display(), Sshd::USER, self.port);
        let mut command = self.project.world.command("sh");
        command.args(["-c", text, "sh", script]).env("SSH", ssh).env("WORK_ROOT", &self.work_root);
        command
    }
}

impl Drop for Contender<'_> {
    fn drop(&mut self) {
        self.links().into_iter().for_each(|link| signal(link, Signal::KILL));
    }
}
