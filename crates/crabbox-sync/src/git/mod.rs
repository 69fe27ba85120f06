//! Asking Git about a checkout. Nothing here changes the user's repository.

mod config;
mod index;
mod loose;
mod refs;

use std::collections::{BTreeSet, HashMap, HashSet};
use std::ffi::OsStr;
use std::io::Write;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Output, Stdio};
use std::thread;

use bstr::{BString, ByteSlice};
use crabbox_core::{Context, Error, ErrorKind, Result};
use crabbox_runner::stamp::Time;
use crabbox_runner::tree::ancestors;
use gix_hash::ObjectId;

pub(crate) use config::{Config, USER_ATTRIBUTES};
pub(crate) use index::{Block, Indexed, Reindexed, index_stamp, read_index};
pub(crate) use loose::Loose;
pub(crate) use refs::Refs;

pub(crate) const GITLINK: u32 = 0o160_000;
pub(crate) const TREE: u32 = 0o040_000;

/// Git sets these for hooks. They would make every submodule look like the outer repository.
const INHERITED: [&str; 6] =
    ["GIT_DIR", "GIT_WORK_TREE", "GIT_COMMON_DIR", "GIT_INDEX_FILE", "GIT_PREFIX", "GIT_OBJECT_DIRECTORY"];

/// A Git working tree.
#[derive(Clone, Debug)]
pub struct Checkout {
    pub root: PathBuf,
    pub(crate) git_folder: PathBuf,
    /// Differs from `git_folder` in a linked worktree.
    pub(crate) common_folder: PathBuf,
    pub(crate) hash: gix_hash::Kind,
    pub(crate) config: Config,
    /// A moment before the config was read.
    pub(crate) read_at: Time,
}

/// What a provider may be told of a checkout. Any of these can be empty.
#[derive(Default)]
pub struct Facts {
    pub name: String,
    pub remote_url: String,
    pub head: String,
    pub base_ref: String,
}

impl Checkout {
    pub fn facts(&self) -> Result<Facts> {
        let refs = Refs::read(self)?;
        let url =
            self.config.get("remote.origin.url").and_then(config::without_credentials).unwrap_or_default();
        let default = refs.origin_head.as_ref().and_then(|name| name.strip_prefix(b"refs/remotes/origin/"));
        let base_ref = default.or(refs.short_branch()).unwrap_or_default().as_bstr().to_string();
        let head = refs.head.map(|id| id.to_string()).unwrap_or_default();
        Ok(Facts { name: self.name().to_string(), remote_url: url.to_string(), head, base_ref })
    }

    /// The folder that a workspace for `root` has, in Git or not.
    pub fn workspace_name(found: Option<&Self>, root: &Path) -> BString {
        found.map_or_else(|| root.file_name().map_or(&b"repo"[..], OsStr::as_bytes).into(), Self::name)
    }

    /// The root of the checkout that contains `folder`, as a guess that starts no process.
    pub fn likely_root(folder: &Path) -> Option<&Path> {
        let is_root = |folder: &&Path| [".git/HEAD", ".git"].iter().any(|name| folder.join(name).is_file());
        folder.ancestors().find(|folder| is_root(folder) || folder.join(".jj").is_dir()).filter(is_root)
    }

    /// The checkout that contains `folder`.
    pub fn find(folder: &Path) -> Result<Self> {
        let read_at = Time::now();
        let start = |arguments: &[&str]| git_in(folder).args(arguments).spawn().map_err(cannot_start);
        let places = start(&[
            "rev-parse",
            "--show-object-format",
            "--show-toplevel",
            "--absolute-git-dir",
            "--git-common-dir",
        ])?;
        let config =
            start(&["config", "--list", "-z", "--show-origin"])?.wait_with_output().map_err(cannot_start)?;
        let places = places.wait_with_output().map_err(cannot_start)?;
        let lines: Vec<_> = places.stdout.split_str("\n").collect();
        let (true, &[format, root, git_folder, common_folder, _]) = (places.status.success(), &lines[..])
        else {
            let reason = places.stderr.trim_ascii().as_bstr();
            let cause = format!("{} is not in a Git checkout: {reason}", folder.display());
            return Err(ErrorKind::Sync
                .error(cause)
                .hint("Git decides which files sync, so run `git init` first"));
        };
        let path = |bytes| folder.join(OsStr::from_bytes(bytes));
        let root = path(root);
        if let Some(workspace) =
            folder.ancestors().take_while(|&f| f != root).find(|f| f.join(".jj").is_dir())
        {
            let cause = format!("{} is a Jujutsu workspace without a .git of its own", workspace.display());
            return Err(ErrorKind::Sync.error(cause).hint("colocate it with Git, or pass --no-sync"));
        }
        Ok(Self {
            root,
            git_folder: path(git_folder),
            common_folder: path(common_folder).components().collect(),
            hash: if format == b"sha256" { gix_hash::Kind::Sha256 } else { gix_hash::Kind::Sha1 },
            config: Config::parse(&config.stdout),
            read_at,
        })
    }

    /// The repository's name: from the URL of `origin`, or else the folder's.
    pub fn name(&self) -> BString {
        let url =
            self.config.get("remote.origin.url").and_then(config::without_credentials).unwrap_or_default();
        let last = url.trim_ascii().rsplit(|byte| b"/:".contains(byte)).find(|part| !part.is_empty());
        let from_url = last.map(|last| last.strip_suffix(b".git").unwrap_or(last));
        let names = from_url.into_iter().chain(self.root.file_name().map(OsStr::as_bytes));
        let mut usable = names.filter(|name| !matches!(*name, b"" | b"." | b".." | b".crabbox"));
        usable.next().unwrap_or(b"repo").into()
    }

    /// The file that a setting names, or else the one in the user's Git folder.
    pub(crate) fn user_file(&self, key: &str, name: &str) -> PathBuf {
        let home = std::env::home_dir().unwrap_or_default();
        match self.config.get(key).map(|file| Path::new(OsStr::from_bytes(file))) {
            Some(file) => file.strip_prefix("~").map_or(self.root.join(file), |rest| home.join(rest)),
            None => std::env::var_os("XDG_CONFIG_HOME")
                .map_or(home.join(".config"), PathBuf::from)
                .join("git")
                .join(name),
        }
    }

    /// The files beside the checkout's own that decide what Git ignores, and how it is set up.
    pub(crate) fn settings_files(&self) -> impl Iterator<Item = PathBuf> {
        let named = self.config.files.iter().map(|file| self.root.join(OsStr::from_bytes(file)));
        let common =
            ["config", "shallow", "info/exclude", "info/attributes"].map(|it| self.common_folder.join(it));
        let users = [("", "config"), ("core.excludesfile", "ignore"), ("core.attributesfile", "attributes")];
        let users = users.map(|(key, name)| self.user_file(key, name));
        let others = [
            std::env::home_dir().unwrap_or_default().join(".gitconfig"),
            self.git_folder.join("config.worktree"),
        ];
        named.chain(common).chain(users).chain(others).collect::<BTreeSet<_>>().into_iter()
    }

    /// The paths that Git's ignore rules match, tracked or not. One with a final slash is a folder
    /// that need not exist, and is left out if the rule may be for its content alone.
    pub(crate) fn ignored<'a>(&self, paths: impl Iterator<Item = &'a [u8]>) -> Result<HashSet<BString>> {
        let mut links = HashMap::new();
        // Git refuses a path that leads through a link, so the link answers for it.
        let with_question = |path: &'a [u8]| {
            let look = |folder: &&[u8]| self.root.join(OsStr::from_bytes(folder)).is_symlink();
            let link = ancestors(path).find(|folder| *links.entry(*folder).or_insert_with_key(look));
            // A leading colon would be read as magic.
            (path, [b"./", link.unwrap_or(path)].concat())
        };
        let paths: Vec<_> = paths.map(with_question).collect();
        if paths.is_empty() {
            return Ok(HashSet::new());
        }
        let asked = self.git(["check-ignore", "-z", "--verbose", "--no-index", "--stdin"]);
        let answer =
            asked.input(nul_separated(paths.iter().map(|(_, question)| question.as_slice()))).answer()?;
        let fields: Vec<_> = records(&answer).collect();
        let ignores = |[_, _, rule, path]: &&[&[u8]; 4]| {
            !(rule.starts_with(b"!") || path.ends_with(b"/") && rule.ends_with(b"*"))
        };
        let matched: HashSet<_> =
            fields.as_chunks().0.iter().filter(ignores).map(|[.., path]| *path).collect();
        Ok(paths
            .iter()
            .filter(|(_, question)| matched.contains(question.as_slice()))
            .map(|&(path, _)| path.into())
            .collect())
    }

    /// `git diff-tree`, kept from reading the index, which it does not need.
    pub(crate) fn diff_tree(&self, arguments: &[&str]) -> Git {
        let mut git = self.git(["diff-tree", "-r"].iter().chain(&RAW).chain(arguments));
        git.command.env("GIT_INDEX_FILE", self.git_folder.join("no-index"));
        git
    }

    /// From `base` to the index.
    pub(crate) fn staged(&self, base: &str) -> Result<Vec<Difference>> {
        parse_differences(
            &self.git(["diff-index", "--cached"].iter().chain(&RAW).chain(&[base, "--"])).output()?,
        )
        .collect()
    }

    /// The same without reading the index, if the tree that it amounts to is known.
    pub(crate) fn staged_since(
        &self,
        head: Option<ObjectId>,
        indexed: Option<ObjectId>,
    ) -> Result<Vec<Difference>> {
        let base = head.unwrap_or(self.hash.empty_tree()).to_string();
        let between = |tree: ObjectId| match head.and_then(|head| Loose::of(self).commit(head)) {
            Some((committed, _)) if committed == tree => Some(Vec::new()),
            _ => self.diff_tree(&[&base, &tree.to_string(), "--"]).output().ok(),
        };
        indexed.and_then(between).map_or_else(|| self.staged(&base), |it| parse_differences(&it).collect())
    }

    pub(crate) fn git<A: AsRef<OsStr>>(&self, arguments: impl IntoIterator<Item = A>) -> Git {
        let mut command = git_in(&self.root);
        command.args(arguments);
        Git { command, input: None }
    }
}

fn git_in(folder: &Path) -> Command {
    let mut command = Command::new("git");
    command.current_dir(folder).stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
    for name in INHERITED {
        command.env_remove(name);
    }
    command.env("GIT_OPTIONAL_LOCKS", "0").env("GIT_NO_REPLACE_OBJECTS", "1").env("GIT_TERMINAL_PROMPT", "0");
    command.env("GIT_FLUSH", "0");
    command
}

fn cannot_start(cause: std::io::Error) -> Error {
    ErrorKind::Sync.error(format!("cannot run git: {cause}")).hint("install Git and put it on the PATH")
}

pub(crate) struct Git {
    pub command: Command,
    input: Option<Vec<u8>>,
}

impl Git {
    pub fn input(mut self, input: impl Into<Vec<u8>>) -> Self {
        self.command.stdin(Stdio::piped());
        Self { input: Some(input.into()), ..self }
    }

    fn finish(&mut self) -> Result<Output> {
        let mut child = self.command.spawn().map_err(cannot_start)?;
        thread::scope(|scope| {
            if let (Some(mut stdin), Some(input)) = (child.stdin.take(), &self.input) {
                scope.spawn(move || stdin.write_all(input));
            }
            child.wait_with_output().map_err(cannot_start)
        })
    }

    pub fn output(self) -> Result<Vec<u8>> {
        self.output_if(|code| code == 0)
    }

    /// For the commands that answer "nothing" with status 1.
    pub fn answer(self) -> Result<Vec<u8>> {
        self.output_if(|code| code <= 1)
    }

    fn output_if(mut self, is_success: impl Fn(i32) -> bool) -> Result<Vec<u8>> {
        let output = self.finish()?;
        if output.status.code().is_some_and(is_success) {
            return Ok(output.stdout);
        }
        let name = self.command.get_args().find(|word| !word.as_bytes().contains_str("=") && *word != "-c");
        let (name, reason) = (name.unwrap_or_default().display(), output.stderr.trim_ascii().as_bstr());
        let folder = self.command.get_current_dir().unwrap_or(Path::new(".")).display();
        Err(ErrorKind::Sync
            .error(format!("git {name} failed in {folder}: {reason}"))
            .hint("check it with `git status` and `git fsck`; sync.gitSeed: false needs none of its history"))
    }
}

pub(crate) fn parse_id(hex: &[u8]) -> Result<ObjectId> {
    ObjectId::from_hex(hex).context(ErrorKind::Sync, || format!("read Git's answer {:?}", hex.as_bstr()))
}

pub(crate) fn parse_ids(text: &[u8]) -> Result<Vec<ObjectId>> {
    text.split(u8::is_ascii_whitespace).filter(|word| !word.is_empty()).map(parse_id).collect()
}

pub(crate) fn records(output: &[u8]) -> impl Iterator<Item = &[u8]> {
    output.split_inclusive(|&byte| byte == 0).map(|record| &record[..record.len() - 1])
}

pub(crate) fn nul_separated<'a>(paths: impl IntoIterator<Item = &'a [u8]>) -> Vec<u8> {
    bstr::concat(paths.into_iter().flat_map(|path| [path, b"\0"]))
}

/// A tree's entry: its mode and the object that it names.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Object {
    pub mode: u32,
    pub id: ObjectId,
}

impl Object {
    fn parse(mode: &[u8], id: &[u8]) -> Result<Option<Self>> {
        let mode = mode.iter().filter(|digit| digit.is_ascii_digit());
        let mode = mode.fold(0, |mode, digit| mode << 3 | u32::from(digit - b'0'));
        Ok((mode != 0).then_some(Self { mode, id: parse_id(id)? }))
    }
}

/// Reads `ls-tree -z` or `ls-files -z --stage`.
pub(crate) fn parse_listing(output: &[u8]) -> impl Iterator<Item = Result<(&[u8], Object)>> {
    records(output).filter_map(|record| {
        let (fields, path) = record.split_once_str("\t")?;
        let mut fields = fields.split(|&byte| byte == b' ');
        let object = Object::parse(fields.next()?, fields.find(|field| field.len() >= 40)?);
        Some(object.transpose()?.map(|object| (path, object)))
    })
}

#[derive(Debug)]
pub(crate) struct Difference {
    pub path: BString,
    pub old: Option<Object>,
    pub new: Option<Object>,
}

/// The options that `parse_differences` expects of `diff-tree` and `diff-index`.
const RAW: [&str; 5] = ["--raw", "-z", "--no-renames", "--no-abbrev", "--ignore-submodules=none"];

pub(crate) fn parse_differences(output: &[u8]) -> impl Iterator<Item = Result<Difference>> {
    let mut records = records(output);
    std::iter::from_fn(move || {
        let (fields, path) = (records.next()?, records.next()?);
        let &[old_mode, new_mode, old, new, _] = &fields.split_str(" ").collect::<Vec<_>>()[..] else {
            return Some(Err(
                ErrorKind::Sync.error(format!("cannot read Git's answer {:?}", fields.as_bstr()))
            ));
        };
        let sides = Object::parse(old_mode, old).and_then(|old| Ok((old, Object::parse(new_mode, new)?)));
        Some(sides.map(|(old, new)| Difference { path: path.into(), old, new }))
    })
}
