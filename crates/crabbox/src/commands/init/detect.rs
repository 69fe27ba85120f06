//! Guessing a checkout's test commands from its manifests.

use std::fs;
use std::path::Path;

use crate::config::file::read_text;
use crate::recipe::readable;

/// Folders whose manifests are other people's, or are there to be tested on.
const NOT_PROJECTS: [&str; 7] =
    ["node_modules", "vendor", "third_party", "target", "dist", "testdata", "examples"];
/// A lock file, its package manager, and how that installs exactly what the file says.
const LOCK_FILES: [(&str, &str, &str); 5] = [
    ("pnpm-lock.yaml", "pnpm", "pnpm install --frozen-lockfile"),
    ("bun.lock", "bun", "bun install --frozen-lockfile"),
    ("bun.lockb", "bun", "bun install --frozen-lockfile"),
    ("yarn.lock", "yarn", "yarn install --frozen-lockfile"),
    ("package-lock.json", "npm", "npm ci"),
];

pub struct Check {
    pub tool: &'static str,
    /// Shell text, on one line.
    pub command: String,
}

/// A manifest at the root speaks for its language. Without one, those in the root's folders do.
pub fn checks(root: &Path) -> Vec<Check> {
    let is_project = |name: &String| {
        !name.starts_with('.') && !name.contains(char::is_control) && !NOT_PROJECTS.contains(&name.as_str())
    };
    let entries = fs::read_dir(root).into_iter().flatten().flatten();
    let folders = entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()));
    let mut folders =
        Vec::from_iter(folders.filter_map(|it| it.file_name().into_string().ok()).filter(is_project));
    folders.sort();
    let mut checks = Vec::new();
    for detect in [go, node, rust, python] {
        let below = |name: &String| {
            let (Check { tool, command }, folder) = (detect(&root.join(name))?, format!("./{name}"));
            Some(Check {
                tool,
                command: format!("(cd {} && {command})", readable([folder.as_bytes()].into_iter())),
            })
        };
        checks.extend(
            detect(root).map_or_else(|| folders.iter().filter_map(below).collect(), |check| vec![check]),
        );
    }
    // Beside a manifest, `make test` usually runs the same tests again.
    if checks.is_empty() { Vec::from_iter(make(root)) } else { checks }
}

fn manifest(folder: &Path, name: &str) -> Option<String> {
    Some(folder.join(name)).filter(|file| file.is_file()).and_then(|file| read_text(&file).ok())
}

fn go(folder: &Path) -> Option<Check> {
    manifest(folder, "go.mod").map(|_| Check { tool: "go", command: "go test ./...".into() })
}

fn rust(folder: &Path) -> Option<Check> {
    manifest(folder, "Cargo.toml").map(|_| Check { tool: "cargo", command: "cargo test".into() })
}

fn python(folder: &Path) -> Option<Check> {
    manifest(folder, "pyproject.toml")
        .filter(|text| text.contains("pytest"))
        .or(manifest(folder, "pytest.ini"))?;
    let (tool, command) = if folder.join("uv.lock").exists() {
        ("uv", "uv run pytest")
    } else {
        ("python3", "python3 -m pytest")
    };
    Some(Check { tool, command: command.into() })
}

fn make(folder: &Path) -> Option<Check> {
    let has_test = manifest(folder, "Makefile")?.lines().any(|line| line.starts_with("test:"));
    has_test.then(|| Check { tool: "make", command: "make test".into() })
}

fn node(folder: &Path) -> Option<Check> {
    let package: serde_json::Value = serde_json::from_str(&manifest(folder, "package.json")?).ok()?;
    // `npm init` writes a test script that only fails.
    let is_real =
        |name: &&str| package["scripts"][name].as_str().is_some_and(|it| !it.contains("no test specified"));
    let script = ["test:ci", "test", "check", "build"].into_iter().find(is_real)?;
    let locked = LOCK_FILES.into_iter().find(|(file, ..)| folder.join(file).exists());
    let (_, tool, install) = locked.unwrap_or(("", "npm", "npm install"));
    Some(Check { tool, command: format!("{install} && {tool} run {script}") })
}
