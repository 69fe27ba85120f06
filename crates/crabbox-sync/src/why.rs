//! Why one path does or does not sync.

use bstr::ByteSlice;
use crabbox_core::{Result, units};
use crabbox_runner::tree::Kind;

use crate::git::{nul_separated, records};
use crate::rules::Decision;
use crate::scan::{Scan, State, unreadable};

#[derive(Debug)]
pub struct Verdict {
    pub synced: bool,
    pub reason: String,
    /// The pattern that decided, and where it was written.
    pub rule: Option<(String, String)>,
}

/// Explains a path, given from the checkout's root.
pub fn why(scan: &Scan, path: &[u8]) -> Result<Verdict> {
    let plain = |synced, reason: &str| Ok(Verdict { synced, reason: reason.into(), rule: None });
    let by_rule = |synced, reason: &str, pattern: String, source: String| {
        Ok(Verdict {
            synced,
            reason: format!("{reason} `{pattern}` ({source})"),
            rule: Some((pattern, source)),
        })
    };
    if path.split_str("/").any(|name| name == b".git") {
        return plain(false, "Git's own files are not copied: the runner gets a repository of its own");
    }
    let below = if path.is_empty() { Vec::new() } else { [path, b"/"].concat() };
    let (synced, inside) = scan.files().fold((false, 0), |(synced, inside), (file, _)| {
        (synced || file == path, inside + u64::from(file.starts_with(&below)))
    });
    if inside > 0 {
        return plain(true, &format!("a folder with {} in it", units::count(inside, "synced file")));
    }
    let repository = &scan.repositories[scan.owner(path)];
    let state = repository.tracked.state(path);
    let mut decision = scan.rules.decide(path, state.is_some());
    if matches!(state, Some(State::Excluded)) && matches!(decision, Decision::NoRule) {
        // Tracked only by a repository that is itself untracked.
        decision = scan.rules.decide(path, false);
    }
    if state.is_none() && !synced && !path.is_empty() {
        let own_path = [b"./", &path[repository.prefix.len()..]].concat();
        let asked = repository.checkout.git(["check-ignore", "-z", "--verbose", "--stdin"]);
        let answer = asked.input(nul_separated([own_path.as_slice()])).answer().unwrap_or_default();
        if let [file, line, pattern, _] = records(&answer).collect::<Vec<_>>()[..]
            && !pattern.starts_with(b"!")
        {
            let source = format!("{}:{}", repository.full_path(file), line.as_bstr());
            return by_rule(false, "ignored by Git's rule", pattern.as_bstr().to_string(), source);
        }
    }
    let on_disk = if path.is_empty() { Ok(None) } else { scan.cursor()?.metadata(path) };
    let on_disk = on_disk.map_err(|cause| unreadable(&scan.root, path, cause))?;
    match (decision, state) {
        (Decision::Excluded(rule), _) => {
            by_rule(false, "excluded by", rule.text.to_string(), rule.source.clone())
        }
        (Decision::NotIncluded, _) => plain(false, "no pattern of sync.include matches it"),
        (_, Some(State::Hidden)) => {
            plain(false, "tracked, but left out of this checkout (sparse or skip-worktree)")
        }
        (_, Some(State::Deleted)) => plain(false, "tracked, but deleted in the checkout"),
        (Decision::Reincluded(rule), _) if synced => {
            by_rule(true, "included again by", rule.text.to_string(), rule.source.clone())
        }
        (_, Some(_)) => match scan.rules.built_in_match(path) {
            Some(rule) => plain(true, &format!("tracked by Git, so {rule} does not apply")),
            None => plain(true, "tracked by Git"),
        },
        _ if synced => plain(true, "untracked, and neither ignored nor excluded"),
        _ => match on_disk.map(|metadata| metadata.kind()) {
            None => plain(false, "there is no such file in the checkout"),
            Some(Some(Kind::Folder)) => plain(false, "a folder with no synced file in it"),
            Some(_) => plain(false, "Git does not list it"),
        },
    }
}
