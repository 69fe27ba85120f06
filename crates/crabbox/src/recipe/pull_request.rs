//! `--fresh-pr`: a pull request is fetched here, with the user's own Git credentials, and syncs as any checkout does.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{self, Read, Seek};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::thread;
use std::time::{Duration, Instant};

use crabbox_core::{Context, ErrorKind, Result, id};
use crabbox_runner::folder::unless_missing;
use rustix::process::{Pid, Signal, kill_process};

use crate::config::keys;
use crate::project::Project;
use crate::ui::Ui;

const IGNORE_FILE: &str = ".crabboxignore";
const POLL: Duration = Duration::from_millis(5);
/// In the store's own config, so that the sync's Git obeys them too. The user's may name paths in a checkout.
const SAFE_SETTINGS: [(&str, &str); 4] = [
    ("core.hooksPath", "/dev/null"),
    ("core.fsmonitor", "false"),
    ("core.autocrlf", "false"),
    ("gc.autoDetach", "false"),
];

pub struct PullRequest {
    owner: String,
    repository: String,
    number: u32,
    url: String,
}

/// Removed when dropped. One that a killed run has left is removed by the next.
pub struct FreshCheckout {
    pub root: PathBuf,
    _lock: File,
}

impl Drop for FreshCheckout {
    fn drop(&mut self) {
        _ = fs::remove_dir_all(&self.root);
    }
}

/// The host, owner and name in any form of a repository's URL.
fn place(url: &str) -> Option<(&str, &str, &str)> {
    let mut parts = url.trim_end_matches('/').trim_end_matches(".git").rsplit(['/', ':', '@']);
    let (repository, owner) = (parts.next()?, parts.next()?);
    Some((parts.next().unwrap_or_default(), owner, repository))
}

impl PullRequest {
    pub fn parse(text: &str, project: &Project) -> Result<Self> {
        let text = text.trim();
        let origin = project.checkout().and_then(|it| it.facts()).map(|it| it.remote_url).unwrap_or_default();
        let web = text.split_once("://").and_then(|(_, rest)| rest.split(['#', '?']).next());
        let parts: Vec<_> =
            web.map_or_else(|| text.split(['/', '#']).collect(), |rest| rest.split('/').collect());
        let is_github = |host: &str| host.trim_start_matches("www.").eq_ignore_ascii_case("github.com");
        let is_name = |name: &str| {
            !name.trim_matches('.').is_empty()
                && name.bytes().all(|it| it.is_ascii_alphanumeric() || b"_.-".contains(&it))
        };
        let malformed = || {
            let error = ErrorKind::Usage.error("--fresh-pr names no pull request");
            error.hint("give owner/repo#123, https://github.com/owner/repo/pull/123, or a number for one of origin's")
        };
        let (named, number) = match parts[..] {
            [number] if web.is_none() => (None, number),
            [owner, repository, number] if web.is_none() => (Some((owner, repository)), number),
            [host, owner, repository, "pull", number, ..] if is_github(host) => {
                (Some((owner, repository)), number)
            }
            ["", number] if text.starts_with('#') => (None, number),
            _ => return Err(malformed()),
        };
        let number = number.parse().ok().filter(|&number| number > 0).ok_or_else(malformed)?;
        let (owner, repository, url) = match (named, place(&origin)) {
            (Some((owner, repository)), _) if !is_name(owner) || !is_name(repository) => {
                return Err(malformed());
            }
            // Origin's own URL is the one that the user has credentials for.
            (Some(named), Some((host, owner, repository)))
                if is_github(host) && named == (owner, repository) =>
            {
                (owner, repository, origin.clone())
            }
            (Some((owner, repository)), _) => {
                (owner, repository, format!("https://github.com/{owner}/{repository}.git"))
            }
            (None, Some((_, owner, repository))) => (owner, repository, origin.clone()),
            (None, None) => {
                let error =
                    ErrorKind::Usage.error(format!("--fresh-pr {number} needs a checkout with an origin"));
                return Err(error.hint(format!("name the repository, as in owner/repo#{number}")));
            }
        };
        Ok(Self { owner: owner.into(), repository: repository.into(), number, url })
    }

    pub fn check_out(&self, with_local_patch: bool, project: &Project, ui: &Ui) -> Result<FreshCheckout> {
        let Self { owner, repository, number, url } = self;
        let name = format!("{owner}/{repository}#{number}");
        let folder = project.folders.cache.join("pull-requests").join(id::fingerprint(&[url.as_bytes()]));
        let using = || format!("use {}", folder.display());
        fs::create_dir_all(&folder).context(ErrorKind::Sync, using)?;
        let git = Git {
            folder: &folder,
            deadline: Instant::now() + project.settings.duration(&keys::SYNC_TIMEOUT),
        };

        ui.progress(format!("waiting for another fetch of {owner}/{repository}"));
        let fetching = File::create(folder.join("lock")).context(ErrorKind::Sync, using)?;
        git.wait(|| Ok(fetching.try_lock().ok()))
            .context(ErrorKind::Sync, || format!("wait for another fetch of {name}"))?;
        ui.progress(format!("fetching {name}"));
        let head = format!("refs/pull/{number}/head");
        git.in_store(["init", "--quiet", "--bare", "--template="])?;
        for (key, value) in SAFE_SETTINGS {
            git.in_store(["config", key, value])?;
        }
        // With no remote of that name, the workspace is called after our folder, apart from the user's own.
        let refs = [&format!("+{head}:{head}"), "+refs/heads/*:refs/remotes/origin/*"];
        git.in_store(
            ["fetch", "--quiet", "--prune", "--no-recurse-submodules", "--", url].iter().chain(&refs),
        )
        .map_err(|error| {
            error.hint(format!("check the number, and that `git ls-remote {url}` works with no prompt"))
        })?;

        let workspace = format!("fresh-pr-{}-{}-{number}", id::slug(owner), id::slug(repository));
        let checkout = vacant_checkout(&folder, &workspace).context(ErrorKind::Sync, using)?;
        git.in_store(["worktree", "prune"])?;
        let add = ["worktree", "add", "--quiet", "--force", "--detach"].map(OsStr::new);
        git.in_store(add.into_iter().chain([checkout.root.as_os_str(), head.as_ref()]))?;
        let commit = git.run(&checkout.root, ["rev-parse", "HEAD"])?;
        ui.end_progress();
        ui.line(format!("fresh-pr checkout {name} commit={}", commit.trim()));
        if with_local_patch {
            let patch = folder.join("local.patch");
            let applied = git.apply_changes(&project.root, &patch, &checkout.root);
            _ = fs::remove_file(patch);
            ui.line(format!("fresh-pr local_patch={}", if applied? { "applied" } else { "none" }));
        }
        replace_ignore_file(&project.root, &checkout.root)
            .context(ErrorKind::Sync, || format!("put your {IGNORE_FILE} in place of the pull request's"))?;
        Ok(checkout)
    }
}

/// The pull request's own could bring back what the user keeps out of the local patch.
fn replace_ignore_file(users: &Path, fresh: &Path) -> io::Result<()> {
    unless_missing(fs::remove_file(fresh.join(IGNORE_FILE)))?;
    if users.join(IGNORE_FILE).is_symlink() {
        return Err(io::Error::other("it is a link, whose target would sync; make it a file"));
    }
    unless_missing(fs::copy(users.join(IGNORE_FILE), fresh.join(IGNORE_FILE))).map(drop)
}

/// Runs at the same time get a numbered folder each.
fn vacant_checkout(folder: &Path, name: &str) -> io::Result<FreshCheckout> {
    let mut slot = 0;
    loop {
        let (lock, parent) =
            (File::create(folder.join(format!("{slot}.lock")))?, folder.join(slot.to_string()));
        match lock.try_lock() {
            Ok(()) => {
                unless_missing(fs::remove_dir_all(&parent))?;
                fs::create_dir(&parent)?;
                return Ok(FreshCheckout { root: parent.canonicalize()?.join(name), _lock: lock });
            }
            Err(fs::TryLockError::WouldBlock) => slot += 1,
            Err(fs::TryLockError::Error(cause)) => return Err(cause),
        }
    }
}

/// Git with a deadline, for one who holds the folder's lock.
struct Git<'a> {
    folder: &'a Path,
    deadline: Instant,
}

impl Git<'_> {
    fn wait<T>(&self, mut look: impl FnMut() -> io::Result<Option<T>>) -> io::Result<T> {
        while Instant::now() < self.deadline {
            match look()? {
                Some(found) => return Ok(found),
                None => thread::sleep(POLL),
            }
        }
        Err(io::Error::other("sync.timeout has passed"))
    }

    fn in_store<A: AsRef<OsStr>>(&self, arguments: impl IntoIterator<Item = A>) -> Result<String> {
        let arguments = arguments.into_iter().map(|word| word.as_ref().to_owned());
        self.run(self.folder, ["--git-dir=store.git".into()].into_iter().chain(arguments))
    }

    /// Returns what it printed. That goes to a file, which unlike a pipe needs no reader while we wait.
    fn run<A: AsRef<OsStr>>(&self, inside: &Path, arguments: impl IntoIterator<Item = A>) -> Result<String> {
        let mut command = Command::new("git");
        command.current_dir(inside).args(arguments).stdin(Stdio::null());
        command
            .env("GIT_TERMINAL_PROMPT", "0")
            .env("GIT_LFS_SKIP_SMUDGE", "1")
            .env("GIT_OPTIONAL_LOCKS", "0");
        // Git sets these for hooks, and they would lead to the user's repository.
        for name in ["GIT_DIR", "GIT_WORK_TREE", "GIT_COMMON_DIR", "GIT_INDEX_FILE", "GIT_OBJECT_DIRECTORY"] {
            command.env_remove(name);
        }
        let name = command.get_args().find(|word| !word.as_encoded_bytes().starts_with(b"-"));
        let doing = format!("run git {}", name.unwrap_or_default().display());
        let mut finish = || {
            let mut log = File::options()
                .read(true)
                .write(true)
                .create(true)
                .truncate(true)
                .open(self.folder.join("log"))?;
            let mut child = command.stdout(log.try_clone()?).stderr(log.try_clone()?).spawn()?;
            // Unlike a kill, this lets Git remove its lock files.
            let status = self
                .wait(|| child.try_wait())
                .inspect_err(|_| _ = kill_process(Pid::from_child(&child), Signal::TERM))?;
            let mut said = Vec::new();
            log.rewind().and_then(|()| log.read_to_end(&mut said))?;
            let said = String::from_utf8_lossy(&said).trim().to_owned();
            if status.success() { Ok(said) } else { Err(io::Error::other(said)) }
        };
        finish().context(ErrorKind::Sync, || doing)
    }

    /// Carries the uncommitted changes to tracked files over, and says whether there were any.
    fn apply_changes(&self, from: &Path, patch: &Path, to: &Path) -> Result<bool> {
        // Plumbing, which no setting for `git diff` can reshape.
        let diff = ["diff-index", "--patch", "--binary", "--ignore-submodules", "--output"].map(OsStr::new);
        self.run(from, diff.into_iter().chain([patch.as_os_str(), "HEAD".as_ref(), "--".as_ref()]))
            .map_err(|error| error.hint("--apply-local-patch needs a checkout with a commit"))?;
        if patch.metadata().is_ok_and(|found| found.len() == 0) {
            return Ok(false);
        }
        let apply = ["apply", "--index", "--whitespace=nowarn"].map(OsStr::new);
        self.run(to, apply.into_iter().chain([patch.as_os_str()])).map_err(|error| {
            error.hint("your changes do not fit the pull request; check out its branch and make them there")
        })?;
        Ok(true)
    }
}
