//! `crabbox job`: a job is a `crabbox run` that the config spells out.

use std::path::Path;

use crabbox_core::settings::{Setting, Settings, Shape, Source};
use crabbox_core::{ErrorKind, Result};
use crabbox_evidence::Download;
use serde_json::{Value, json};

use crate::args;
use crate::args::job::{JobAction, JobRun};
use crate::config::named::{self, JOBS, job};
use crate::config::paths;
use crate::config::scope::Scope;
use crate::go_flags::SettingFlags;
use crate::project::Project;
use crate::recipe;
use crate::ui::{Ui, print, print_json, print_lines, printable};

const HYDRATION: &str = "hydrate.actions";
/// A job that asks for one of these would not do its work without it.
const ESSENTIAL: [&str; 4] = [HYDRATION, "desktop", "browser", "code"];

pub fn act(action: Option<JobAction>, flags: &SettingFlags, ui: &Ui) -> Result<u8> {
    match action {
        None => args::show_help("job"),
        Some(JobAction::List(json)) => list(&Project::open(flags, ui)?.settings, json.is_wanted)?,
        Some(JobAction::Run(arguments)) => return run(&arguments, flags, ui),
    }
    Ok(0)
}

fn list(settings: &Settings, as_json: bool) -> Result<()> {
    let scope = Scope::of(&JOBS);
    let jobs = Vec::from_iter(settings.entries(&JOBS).map(|(name, entry)| {
        let mut job = super::config::values(&scope, entry);
        job["name"] = name.into();
        job["stop"] = entry.text(&job::STOP).ok().flatten().unwrap_or("auto").into();
        job["lacking"] = entry.lacking.iter().cloned().collect();
        (job, entry.lacking.contains(HYDRATION))
    }));
    if as_json {
        return print_json(&Value::from_iter(jobs.into_iter().map(|(job, _)| job)));
    }
    let lines = jobs.iter().map(|(job, hydrates)| {
        let [name, provider, target, stop] =
            ["name", "provider", "target", "stop"].map(|key| job[key].as_str().unwrap_or("-"));
        format!("{name} provider={provider} target={target} hydrate_actions={hydrates} stop={stop}")
    });
    print_lines(lines.chain(jobs.is_empty().then(|| "no jobs configured".into())))
}

fn run(arguments: &JobRun, flags: &SettingFlags, ui: &Ui) -> Result<u8> {
    let name = arguments.name.as_str();
    let project = Project::for_job(Some(name), flags, ui)?;
    let entry = named::find(&[&project.settings], &JOBS, name)?;
    check(arguments, entry, ui)?;
    let mut words = vec![String::from("crabbox"), "run".into()];
    words.extend(setting_flags(entry, flags));
    words.extend(run_flags(arguments, entry, &project)?);
    if arguments.dry_run && arguments.json {
        return print_json(&json!({ "name": name, "command": words })).map(|()| 0);
    }
    if arguments.dry_run {
        let plan = format!("# job {name}\n{}", recipe::readable(words.iter().map(|word| word.as_bytes())));
        // Line breaks and tabs stay, so that the text can be pasted.
        let show = |next: char| if matches!(next, '\n' | '\t') { next.into() } else { printable(next) };
        return print(String::from_iter(plan.chars().map(show)) + "\n").map(|()| 0);
    }
    // The project has the settings already, with their sources, so a repository's do not pass for flags.
    recipe::run(args::parse_run(&words[2..])?, project, ui)
}

fn check(arguments: &JobRun, entry: &Settings, ui: &Ui) -> Result<()> {
    let refuse = |what: &str, hint: &str| {
        Err(ErrorKind::Usage.error(format!("the job {} {what}", arguments.name)).hint(hint))
    };
    if entry.switch(&job::SYNC_ONLY) && entry.switch(&job::NO_SYNC) {
        return refuse("has both syncOnly and noSync", "remove one of them");
    }
    if !entry.switch(&job::SYNC_ONLY) && entry.text(&job::COMMAND)?.is_none() {
        return refuse("has nothing to run", "give it a `command`, or `syncOnly: true`");
    }
    for key in entry.lacking.iter().filter(|key| !(arguments.no_hydrate && *key == HYDRATION)) {
        let what = format!("asks for {key}, which this version lacks");
        match key.as_str() {
            HYDRATION => return refuse(&what, "pass --no-hydrate, if its command can do without"),
            key if ESSENTIAL.contains(&key) => {
                return refuse(&what, "remove that key, if its command can do without");
            }
            _ => ui.warn(format!("the job {} {what}", arguments.name)),
        }
    }
    Ok(())
}

fn setting_flags(entry: &Settings, given: &SettingFlags) -> Vec<String> {
    let scope = Scope::of(&JOBS);
    let is_given = |setting: &Setting| given.iter().any(|(it, _)| it.key == setting.key);
    let own = scope.overridden().filter(|setting| !is_given(setting));
    let own = own.filter_map(|setting| Some((setting, entry.layers(setting).last()?.0.to_string())));
    let flag = |(setting, value): (&Setting, String)| match (setting.flag, setting.shape) {
        (Some(flag), Shape::Switch) => vec![format!("--{flag}={value}")],
        (Some(flag), _) => vec![format!("--{flag}"), value],
        (None, _) => Vec::new(),
    };
    own.chain(given.iter().cloned()).flat_map(flag).collect()
}

fn run_flags(arguments: &JobRun, entry: &Settings, project: &Project) -> Result<Vec<String>> {
    let stop = arguments.stop.as_deref().or(entry.text(&job::STOP)?).map(str::to_lowercase);
    let mut valued = Vec::from_iter(arguments.id.clone().map(|id| ("--id", id)));
    valued.extend(stop.filter(|when| when != "auto").map(|when| ("--stop-after", when)));
    valued.extend(entry.text(&job::LABEL)?.map(|label| ("--label", label.into())));
    for (flag, setting) in [
        ("--junit", &job::JUNIT),
        ("--artifact-glob", &job::ARTIFACT_GLOBS),
        ("--require-artifact", &job::REQUIRED_ARTIFACTS),
    ] {
        valued.extend(recipe::workspace_paths(entry, setting)?.into_iter().map(|path| (flag, path)));
    }
    for (pair, source) in entry.list(&job::DOWNLOADS) {
        valued.push(("--download", download(pair, source, entry, project)?));
    }
    let mut words = Vec::from_iter(valued.into_iter().flat_map(|(flag, value)| [flag.into(), value]));
    let command = entry.text(&job::COMMAND)?.unwrap_or_default();
    words.extend(entry.switch(&job::NO_SYNC).then(|| "--no-sync".into()));
    if entry.switch(&job::SYNC_ONLY) {
        words.push("--sync-only".into());
    } else if entry.switch(&job::SHELL) {
        words.extend(["--shell", "--", command].map(String::from));
    } else {
        words.extend(["--"].into_iter().chain(command.split_whitespace()).map(String::from));
    }
    Ok(words)
}

/// The local path is from the checkout's root, wherever the job is started.
fn download(pair: &str, source: &Source, entry: &Settings, project: &Project) -> Result<String> {
    let refuse =
        |what| ErrorKind::Usage.error(format!("{source}: {}downloads: {pair:?} {what}", entry.prefix));
    let Some((remote, local)) = Download::sides(pair) else {
        return Err(refuse("is not a pair of paths").hint("write it as remote=local"));
    };
    let stays = !paths::leaves(remote) && paths::is_writable_inside(&project.root, local.as_ref());
    if matches!(source, Source::Repository(_)) && !stays {
        return Err(refuse("leaves the checkout")
            .hint("name paths from its root that lead neither out of it nor into .git"));
    }
    let to_root = project.current.strip_prefix(&project.root).map(|below| "../".repeat(below.iter().count()));
    let local = to_root.as_ref().map_or(&*project.root, Path::new).join(local);
    Ok(format!("{remote}={}", local.display()))
}
