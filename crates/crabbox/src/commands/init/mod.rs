//! `crabbox init`: a starter config, and a skill that tells coding agents how to use it.

mod detect;

use std::fs;
use std::path::{Component, Path, PathBuf};

use crabbox_core::{Context, ErrorKind, Result};

use self::detect::Check;
use crate::args::Init;
use crate::config::{REPOSITORY_FILES, paths};
use crate::project::{current_folder, find_root};
use crate::ui::{Ui, print_lines};

/// No config is read, so that `--force` can replace a broken one.
pub fn init(arguments: &Init, ui: &Ui) -> Result<()> {
    let root = find_root(&current_folder()?)?;
    let checks = if arguments.detect { detect::checks(&root) } else { Vec::new() };
    if let Some(skill) = arguments.skill.iter().find(|skill| !skill.ends_with("crabbox/SKILL.md")) {
        let error = ErrorKind::Usage.error(format!("agents would not find a skill at {}", skill.display()));
        return Err(error.hint("give a path that ends in crabbox/SKILL.md"));
    }
    let plain = |path: &Path| PathBuf::from_iter(path.components().filter(|part| *part != Component::CurDir));
    let skills = arguments.skill.iter().map(|path| (plain(path), include_str!("SKILL.md").to_owned()));
    let files = Vec::from_iter([(plain(&arguments.config), config(&checks))].into_iter().chain(skills));
    for (position, (path, _)) in files.iter().enumerate() {
        let refuse =
            |what, hint| Err(ErrorKind::Usage.error(format!("{} {what}", path.display())).hint(hint));
        if !paths::is_writable_inside(&root, path) || root.join(path).is_dir() {
            return refuse(
                "is no place for a file of the checkout",
                "give a path from its root that no link leads out of",
            );
        } else if files[..position].iter().any(|(earlier, _)| earlier == path) {
            return refuse("is named twice", "give each file a path of its own");
        } else if root.join(path).exists() && !arguments.force {
            return refuse("already exists", "pass --force to replace it");
        }
    }
    for (path, text) in &files {
        let path = root.join(path);
        (path.parent().map_or(Ok(()), fs::create_dir_all).and_then(|()| fs::write(&path, text)))
            .context(ErrorKind::Usage, || format!("write {}", path.display()))
            .map_err(|error| error.hint("name a place that you can write"))?;
        print_lines([format!("wrote {}", path.display())])?;
    }
    if !REPOSITORY_FILES.iter().any(|name| files[0].0 == Path::new(name)) {
        ui.warn(format!("{} is read only where CRABBOX_CONFIG names it", files[0].0.display()));
    }
    let found = match checks.is_empty() {
        true => "detected no test command; add a job to the config yourself",
        false => "detected job: crabbox job run detected",
    };
    print_lines(arguments.detect.then(|| found.into()))
}

fn config(checks: &[Check]) -> String {
    let starter = include_str!("starter.yaml");
    if checks.is_empty() {
        return format!(
            "{starter}\n# For `crabbox job run test`:\n# jobs:\n#   test:\n#     command: make test\n"
        );
    }
    let mut tools = Vec::from_iter(checks.iter().map(|check| check.tool));
    tools.sort_unstable();
    tools.dedup();
    let commands = Vec::from_iter(checks.iter().map(|check| check.command.as_str())).join(" &&\n      ");
    format!(
        "{starter}\nrun:\n  preflightTools: [{}]\n\njobs:\n  detected:\n    shell: true\n    command: |\n      {commands}\n",
        tools.join(", ")
    )
}
