//! `crabbox sync-plan`: what would sync, and why.

use std::cmp::Reverse;
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};

use bstr::BStr;
use crabbox_core::{ErrorKind, Result, units};
use crabbox_sync::{Limits, Scan, Size};
use serde_json::{Value, json};

use crate::args::SyncPlan;
use crate::project::Project;
use crate::ui::{print, printable};

type Rows<'a> = Vec<(&'a BStr, u64)>;

pub fn show(arguments: &SyncPlan, project: &Project) -> Result<()> {
    let scan = project.scan()?;
    if let Some(path) = &arguments.why {
        return explain(&scan, &from_root(project, path)?, arguments.json);
    }
    let limit = arguments.limit.get();
    let files = largest(scan.files().collect(), limit);
    let folders = largest(scan.folders().into_iter().map(|(path, size)| (path, size.bytes)).collect(), limit);
    if arguments.json {
        return print(format!("{:#}\n", as_json(&scan, &project.limits(), &files, &folders)?));
    }
    let (size, deleted) = (scan.size(), scan.deleted().len());
    let mut text = format!("sync candidate: {} files, {}\n", size.files, units::bytes(size.bytes));
    if deleted > 0 {
        text += &format!("deleted tracked paths: {deleted}\n");
    }
    for (title, rows) in [("top files", files), ("top dirs", folders)] {
        text += &format!("{title}:\n");
        text.extend(
            rows.iter().map(|&(path, bytes)| format!("  {:<10} {}\n", units::bytes(bytes), printable(path))),
        );
    }
    print(text)
}

fn largest(mut rows: Rows, limit: usize) -> Rows {
    if rows.len() > limit {
        rows.select_nth_unstable_by_key(limit, |&(path, bytes)| (Reverse(bytes), path));
        rows.truncate(limit);
    }
    rows.sort_by_key(|&(path, bytes)| (Reverse(bytes), path));
    rows
}

fn as_json(scan: &Scan, limits: &Limits, files: &Rows, folders: &Rows) -> Result<Value> {
    let size =
        |Size { files, bytes }| json!({ "files": files, "bytes": bytes, "humanBytes": units::bytes(bytes) });
    let row = |&(path, bytes): &(&BStr, u64)| json!({ "path": path.to_string(), "bytes": bytes, "humanBytes": units::bytes(bytes) });
    let status = |fails| if fails { "failed" } else { "warning" };
    let checked = scan.guardrail(limits)?;
    let mut guardrail = size(checked.measured);
    guardrail["scope"] = json!(if checked.dirty.files > 0 { "dirty_delta" } else { "candidate" });
    guardrail["limits"] = json!({
        "warnFiles": limits.warn.files, "warnBytes": limits.warn.bytes,
        "failFiles": limits.fail.files, "failBytes": limits.fail.bytes,
    });
    guardrail["allowLarge"] = json!(limits.allow_large);
    guardrail["status"] = json!(checked.breaches.first().map_or("ok", |worst| status(worst.fails)));
    if !checked.breaches.is_empty() {
        guardrail["reasons"] = (checked.breaches.iter())
            .map(|b| json!({ "status": status(b.fails), "metric": b.metric, "actual": b.actual, "limit": b.limit }))
            .collect();
    }
    let tracked = scan.protected();
    let mut protected = json!({ "count": tracked.len() });
    if !tracked.is_empty() {
        protected["examples"] = (tracked.iter().take(5))
            .map(|(path, rule)| json!({ "path": path.to_string(), "pattern": rule.text.to_string() }))
            .collect();
    }
    Ok(json!({
        "candidate": size(scan.size()),
        "dirtyDelta": size(checked.dirty),
        "deletedTrackedPaths": scan.deleted().len(),
        "protectedTrackedFiles": protected,
        "guardrail": guardrail,
        "topFiles": Value::from_iter(files.iter().map(row)),
        "topDirs": Value::from_iter(folders.iter().map(row)),
    }))
}

/// Resolved as written, since the path need not exist and a link syncs as a link.
fn from_root(project: &Project, given: &Path) -> Result<PathBuf> {
    let mut path = PathBuf::new();
    for part in project.current.join(given).components() {
        if part == Component::ParentDir { _ = path.pop() } else { path.push(part) }
    }
    let inside = path.strip_prefix(&project.root).ok().filter(|path| !path.as_os_str().is_empty());
    inside.map(Path::to_owned).ok_or_else(|| {
        let error = ErrorKind::Usage.error(format!("{} is not inside the checkout", given.display()));
        error.hint(format!("name a path below {}", project.root.display()))
    })
}

fn explain(scan: &Scan, path: &Path, as_json: bool) -> Result<()> {
    let verdict = crabbox_sync::why(scan, path.as_os_str().as_bytes())?;
    if !as_json {
        let outcome = if verdict.synced { "syncs" } else { "does not sync" };
        return print(printable(format!("{} {outcome}: {}", path.display(), verdict.reason)) + "\n");
    }
    let mut answer =
        json!({ "path": path.to_string_lossy(), "synced": verdict.synced, "reason": verdict.reason });
    if let Some((pattern, source)) = verdict.rule {
        answer["rule"] = json!({ "pattern": pattern, "source": source });
    }
    print(format!("{answer:#}\n"))
}
