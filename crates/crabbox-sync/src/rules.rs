//! Crabbox's own excludes and includes, which narrow Git's file set.

use std::fmt;
use std::path::Path;

use bstr::{BString, ByteSlice};
use crabbox_core::{Context, ErrorKind, Result};
use crabbox_runner::folder::unless_missing;
use crabbox_runner::tree::ancestors;
use gix_glob::wildmatch::Mode;
use serde::{Deserialize, Serialize};

/// Dependencies, caches and build output. They apply to untracked files only.
const BUILT_IN: &str = "._* node_modules .ignored .turbo .next .vite .parcel-cache .rollup.cache .cache .tmp \
    .local .swiftpm .pnpm-store .npm .yarn/cache .venv __pycache__ .pytest_cache .mypy_cache .ruff_cache \
    .gradle dist dist-runtime coverage playwright-report test-results .build target";
/// What Crabbox writes in a checkout. No rule brings these back.
const RESERVED: [&str; 5] =
    [".crabbox/env", ".crabbox/scripts", ".crabbox/logs", ".crabbox/captures", ".crabbox/runs"];
const IGNORE_FILE: &str = ".crabboxignore";

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Rule {
    /// As it was written.
    pub text: BString,
    pub source: String,
    pattern: BString,
    negated: bool,
    is_glob: bool,
    /// Matched against the path from the root, not against each name in it.
    rooted: bool,
}

impl Rule {
    pub fn new(text: impl AsRef<[u8]>, source: impl ToString) -> Self {
        let text = text.as_ref().trim_ascii();
        let (negated, pattern) = match text {
            [b'!', rest @ ..] => (true, rest.trim_ascii()),
            [b'\\', rest @ ..] if rest.starts_with(b"!") => (false, rest),
            _ => (false, text),
        };
        let (rooted, pattern) = pattern.strip_prefix(b"./").map_or((false, pattern), |rest| (true, rest));
        let is_kept = |byte: &u8| *byte != b'/';
        let end = pattern.iter().rposition(is_kept).map_or(0, |last| last + 1);
        let pattern = &pattern[pattern.iter().position(is_kept).unwrap_or(0)..end];
        Self {
            text: text.into(),
            source: source.to_string(),
            pattern: pattern.into(),
            negated,
            is_glob: pattern.find_byteset("*?[\\").is_some(),
            rooted: rooted || pattern.contains(&b'/'),
        }
    }

    /// Refuses what would match nothing, and so let through what it was meant to keep back.
    fn check(&self) -> Result<()> {
        let has_braces = self.text.split_once_str("{").is_some_and(|(before, rest)| {
            !before.ends_with(b"\\")
                && rest.split_once_str("}").is_some_and(|(inside, _)| inside.contains(&b','))
        });
        let hint = match &self.text {
            text if text.find_byteset("\0\r").is_some() => {
                "save the file as UTF-8, with LF or CRLF line ends"
            }
            text if text.contains_str(" #") => {
                r"put a comment on a line of its own, or write \# for that character"
            }
            _ if has_braces => r"write one pattern for each choice, or \{ for that character",
            _ => return Ok(()),
        };
        Err(ErrorKind::Usage.error(format!("{}: {:?} is not a pattern", self.source, self.text)).hint(hint))
    }

    fn globs(&self, text: &[u8]) -> bool {
        self.is_glob
            && gix_glob::wildmatch(self.pattern.as_bstr(), text.as_bstr(), Mode::NO_MATCH_SLASH_LITERAL)
    }

    fn matches_from_root(&self, path: &[u8]) -> bool {
        matches!(path.strip_prefix(self.pattern.as_slice()), Some([] | [b'/', ..]))
            || (self.is_glob && ancestors(path).chain([path]).any(|path| self.globs(path)))
    }

    fn matches(&self, path: &[u8]) -> bool {
        match self.rooted {
            true => self.matches_from_root(path),
            false => path.split(|&byte| byte == b'/').any(|name| name == self.pattern || self.globs(name)),
        }
    }
}

impl fmt::Display for Rule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "`{}` ({})", self.text, self.source)
    }
}

/// The rule that has the last word on a path.
pub(crate) enum Decision<'a> {
    NoRule,
    Excluded(&'a Rule),
    Reincluded(&'a Rule),
    NotIncluded,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Rules {
    reserved: Vec<Rule>,
    built_in: Vec<Rule>,
    excludes: Vec<Rule>,
    /// How many of those are not the ignore file's.
    given: usize,
    includes: Vec<Rule>,
}

impl Rules {
    /// The given rules, followed by those of the checkout's ignore file.
    ///
    /// `own_folders` are where Crabbox keeps state. They never sync, even from inside the checkout.
    pub fn load(
        root: &Path,
        excludes: Vec<Rule>,
        includes: Vec<Rule>,
        own_folders: &[&Path],
    ) -> Result<Self> {
        let inside = own_folders.iter().filter_map(|folder| folder.strip_prefix(root).ok()?.to_str());
        let reserved =
            RESERVED.into_iter().chain(inside).map(|path| Rule::new(path, "reserved for Crabbox")).collect();
        let built_in = BUILT_IN.split_whitespace().map(|pattern| Rule::new(pattern, "built in")).collect();
        Self { reserved, built_in, given: excludes.len(), excludes, includes }.with_ignore_file(root)
    }

    /// The same, with the ignore file as it is now.
    pub fn with_ignore_file(mut self, root: &Path) -> Result<Self> {
        let file = root.join(IGNORE_FILE);
        let text = unless_missing(std::fs::read_to_string(&file))
            .context(ErrorKind::Usage, || format!("read {}", file.display()))
            .map_err(|error| error.hint("it must be a readable UTF-8 file"))?
            .unwrap_or_default();
        self.excludes.truncate(self.given);
        for (number, line) in (1..).zip(text.trim_start_matches('\u{feff}').lines().map(str::trim)) {
            if !line.is_empty() && (!line.starts_with('#') || line.contains('\r')) {
                self.excludes.push(Rule::new(line, format!("{IGNORE_FILE}:{number}")));
            }
        }
        self.excludes.iter().chain(&self.includes).try_for_each(Rule::check)?;
        Ok(self)
    }

    pub(crate) fn decide(&self, path: &[u8], tracked: bool) -> Decision<'_> {
        let reserves = |rule: &&Rule| {
            let split = path.split_at_checked(rule.pattern.len());
            split.is_some_and(|(start, rest)| {
                matches!(rest, [] | [b'/', ..]) && start.eq_ignore_ascii_case(&rule.pattern)
            })
        };
        let last_match = (self.reserved.iter().find(reserves))
            .or_else(|| self.excludes.iter().rev().find(|rule| rule.matches(path)))
            .or_else(|| if tracked { None } else { self.built_in_match(path) });
        match last_match {
            Some(rule) if !rule.negated => Decision::Excluded(rule),
            _ if self.narrows() && !self.includes.iter().any(|rule| rule.matches_from_root(path)) => {
                Decision::NotIncluded
            }
            Some(rule) => Decision::Reincluded(rule),
            None => Decision::NoRule,
        }
    }

    pub(crate) fn selects(&self, path: &[u8], tracked: bool) -> bool {
        matches!(self.decide(path, tracked), Decision::NoRule | Decision::Reincluded(_))
    }

    /// Whether something below this folder could be selected.
    pub(crate) fn may_select_below(&self, folder: &[u8], tracked: bool) -> bool {
        self.has_negations() || !matches!(self.decide(folder, tracked), Decision::Excluded(_))
    }

    pub(crate) fn built_in_match(&self, path: &[u8]) -> Option<&Rule> {
        self.built_in.iter().find(|rule| rule.matches(path))
    }

    pub(crate) fn narrows(&self) -> bool {
        !self.includes.is_empty()
    }

    fn has_negations(&self) -> bool {
        self.excludes.iter().any(|rule| rule.negated)
    }

    /// Folder names in which no untracked file can be selected, so Git need not look.
    pub(crate) fn dead_ends(&self) -> impl Iterator<Item = &BString> {
        let rules = if self.has_negations() { &[][..] } else { &self.built_in };
        rules.iter().filter(|rule| !rule.rooted).map(|rule| &rule.pattern)
    }

    /// Changes when the rules for tracked files do.
    pub(crate) fn fingerprint(&self) -> u32 {
        let text = |rules: &[Rule]| bstr::join("\n", rules.iter().map(|rule| &rule.text));
        xxhash_rust::xxh3::xxh3_64(&[text(&self.excludes), text(&self.includes)].join(&0)) as u32
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn rules(excludes: &[&str], includes: &[&str]) -> Rules {
        let list = |texts: &[&str]| texts.iter().map(|text| Rule::new(text, "test")).collect();
        Rules::load(Path::new("/nonexistent"), list(excludes), list(includes), &[]).unwrap()
    }

    #[test]
    fn patterns_match_names_or_paths_from_the_root() {
        for (pattern, excluded, kept) in [
            ("logs", "a/logs/b", "a/logs2/b"),
            ("/logs/", "a/logs", "a/blogs"),
            ("./logs", "logs/a", "a/logs"),
            ("*.pem", "a/b.pem/c", "a/bpem"),
            ("a/b", "a/b/c", "x/a/b"),
            ("docs/*.md", "docs/a.md", "docs/a/b.md"),
            ("**/keys/*", "a/b/keys/c", "a/keys"),
            ("secrets/*", "secrets/deep/key", "a/secrets/key"),
            ("app/[id]", "app/[id]/page.tsx", "app/x"),
            (r"\!odd", "!odd", "odd"),
        ] {
            let rules = rules(&[pattern], &[]);
            assert!(!rules.selects(excluded.as_bytes(), true), "{pattern} excludes {excluded}");
            assert!(rules.selects(kept.as_bytes(), true), "{pattern} keeps {kept}");
        }
    }

    #[test]
    fn a_pattern_that_would_silently_match_nothing_is_refused() {
        for (text, is_fine) in [
            ("*.pem # keys", false),
            ("*.{a,b}", false),
            ("a\rb", false),
            ("{{name}}", true),
            (r"a \#1", true),
        ] {
            assert_eq!(Rule::new(text, "test").check().is_ok(), is_fine, "{text}");
        }
    }

    #[test]
    fn the_last_match_wins_except_over_reserved_paths() {
        let rules = rules(&["*.log", "!keep.log", "!app/target", "!.crabbox"], &[]);
        let selected = |path: &str| rules.selects(path.as_bytes(), false);
        assert!(selected("keep.log") && selected("app/target/a") && selected(".crabbox/jobs.yaml"));
        assert!(!selected("a.log") && !selected("target/a") && !selected(".Crabbox/ENV/a"));
    }

    #[test]
    fn built_in_excludes_spare_tracked_files_and_includes_start_at_the_root() {
        assert!(rules(&[], &[]).selects(b"node_modules/a", true));
        assert!(!rules(&[], &[]).selects(b"node_modules/a", false));
        let narrow = rules(&[], &["src", "*.toml"]);
        assert!(narrow.selects(b"src/a", true) && narrow.selects(b"a.toml", true));
        assert!(!narrow.selects(b"x/src/a", true) && !narrow.selects(b"x/a.toml", true));
    }
}
