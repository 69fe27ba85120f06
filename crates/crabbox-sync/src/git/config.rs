//! The user's Git configuration, and the part of it that a runner may see.

use bstr::{BStr, BString, ByteSlice, ByteVec};
use crabbox_core::settings::parse_switch;

use super::records;

/// Where, in the runner's `.git`, the user's own attributes file goes.
pub(crate) const USER_ATTRIBUTES: &str = "info/user-attributes";
/// These decide whether `git status` sees a change.
const STATUS_KEYS: [&str; 5] = ["autocrlf", "eol", "filemode", "symlinks", "precomposeunicode"];

#[derive(Clone, Debug, Default)]
pub(crate) struct Config {
    pairs: Vec<(BString, BString)>,
    /// Where they are from.
    pub files: Vec<BString>,
}

impl Config {
    /// Reads `git config --list -z --show-origin`. A key without a value is true.
    pub fn parse(listing: &[u8]) -> Self {
        let mut config = Self::default();
        for &[origin, pair] in records(listing).collect::<Vec<_>>().as_chunks().0 {
            let (key, value) = pair.split_once_str("\n").unwrap_or((pair, b"true"));
            config.pairs.push((key.into(), value.into()));
            config.files.extend(origin.strip_prefix(b"file:").map(BString::from));
        }
        config.files.dedup();
        config
    }

    pub fn get(&self, key: impl AsRef<[u8]>) -> Option<&BStr> {
        self.pairs.iter().rev().find(|(name, _)| name == key.as_ref()).map(|(_, value)| value.as_bstr())
    }

    pub fn switch(&self, key: &str) -> Option<bool> {
        parse_switch(self.get(key)?.to_str().ok()?).ok()
    }

    /// The remote that fills a partial clone's gaps.
    pub fn promisor(&self) -> Option<&[u8]> {
        let marked =
            self.pairs.iter().find_map(|(key, _)| key.strip_prefix(b"remote.")?.strip_suffix(b".promisor"));
        marked.or(self.get("extensions.partialclone").map(|name| name.as_bytes()))
    }

    /// A config file for the runner. It is built from known keys, because others can hold tokens.
    pub fn for_runner(&self, sha256: bool, branch: Option<&[u8]>) -> Vec<u8> {
        let format = if sha256 { "1\n[extensions]\nobjectformat = sha256" } else { "0" };
        let mut file = format!("[core]\nrepositoryformatversion = {format}\n").into_bytes();
        // Housekeeping would repack what sync placed, and reflogs would outlive the history they name.
        file.push_str(
            "[core]\nbare = false\nlogallrefupdates = false\n[gc]\nauto = 0\n[maintenance]\nauto = false\n",
        );
        file.push_str(format!("[core]\nattributesfile = .git/{USER_ATTRIBUTES}\n"));
        for (key, value) in &self.pairs {
            let Some((section, rest)) = key.split_once_str(".") else { continue };
            let (subsection, name) =
                rest.rsplit_once_str(".").map_or((None, rest), |(sub, name)| (Some(sub), name));
            let value = match (section, subsection, name) {
                (b"core", None, name) if STATUS_KEYS.iter().any(|key| key.as_bytes() == name) => {
                    Some(value.clone())
                }
                (b"remote" | b"submodule", Some(_), b"url") => without_credentials(value.as_bstr()),
                (b"remote", Some(_), b"fetch") | (b"submodule", _, b"active" | b"ignore") => {
                    Some(value.clone())
                }
                (b"branch", Some(_), b"merge") if subsection == branch => Some(value.clone()),
                // A branch can follow a URL in place of a named remote.
                (b"branch", Some(_), b"remote") if subsection == branch => {
                    without_credentials(value.as_bstr())
                }
                _ => None,
            };
            // A section can be named after a URL too.
            if let Some(value) = value.filter(|_| !subsection.is_some_and(|name| name.contains_str("://"))) {
                let subsection =
                    subsection.map(|name| [b" ", quoted(name).as_slice()].concat()).unwrap_or_default();
                file.extend(bstr::concat([
                    b"[",
                    section,
                    &subsection,
                    b"]\n",
                    name,
                    b" = ",
                    &quoted(&value),
                    b"\n",
                ]));
            }
        }
        file
    }
}

fn quoted(text: &[u8]) -> Vec<u8> {
    [b"\"", text.replace("\\", r"\\").replace("\"", "\\\"").replace("\n", r"\n").as_slice(), b"\""].concat()
}

/// The URL without a password, token or query. `None` for a remote helper's address, which is opaque.
pub(crate) fn without_credentials(url: &BStr) -> Option<BString> {
    let Some((scheme, rest)) = url.split_once_str("://") else {
        let has_password = url.rsplit_once_str("@").is_some_and(|(user, _)| user.contains(&b':'));
        return (!url.contains_str("::") && !has_password).then(|| url.to_owned());
    };
    if scheme.starts_with(b"ext::") {
        return None;
    }
    // With an @ past the host's end, a password with a slash cannot be told from a token in the query.
    if rest.find_byteset("/?#").is_some_and(|end| rest[end..].contains(&b'@')) {
        return None;
    }
    let (login, place) =
        rest.rsplit_once_str("@").map_or((None, rest), |(login, place)| (Some(login), place));
    let user = login.filter(|_| scheme.contains_str("ssh")).and_then(|login| login.split_str(":").next());
    let user = user.map(|user| [user, b"@"].concat()).unwrap_or_default();
    let place = &place[..place.find_byteset("?#").unwrap_or(place.len())];
    Some(bstr::concat([scheme, b"://", &user, place]).into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn urls_lose_their_secrets_and_nothing_else() {
        for (url, expected) in [
            ("https://user:SECRET@host/a.git", Some("https://host/a.git")),
            ("https://SECRET@host/a.git", Some("https://host/a.git")),
            ("https://host/a.git?token=SECRET", Some("https://host/a.git")),
            ("https://user:SEC/RET@host/a.git", None),
            ("https://host/a.git?user=me@example.com&token=SECRET", None),
            ("ssh://git:SECRET@host:22/a.git", Some("ssh://git@host:22/a.git")),
            ("git@host:team/a.git", Some("git@host:team/a.git")),
            ("/srv/a.git", Some("/srv/a.git")),
            ("user:SECRET@host:a.git", None),
            ("ext::curl -H SECRET https://host", None),
        ] {
            assert_eq!(without_credentials(url.into()), expected.map(BString::from), "{url}");
        }
    }
}
