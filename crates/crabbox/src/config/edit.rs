//! Changing a value in the user's config file, and nothing else in it: comments and order stay.

use std::path::PathBuf;
use std::{fs, io};

use crabbox_core::settings::Setting;
use crabbox_core::{Context, ErrorKind, Result};
use crabbox_leases::write_file;
use crabbox_providers::Folders;
use serde_json::{Value, json};

pub struct UserFile {
    pub path: PathBuf,
    text: String,
    values: Value,
}

/// A section with nothing in it counts as absent.
fn parse(text: &str) -> Option<Value> {
    let mut values = serde_saphyr::from_str::<Option<serde_json::Map<_, _>>>(text).ok()?.unwrap_or_default();
    values.retain(|_, value| !value.is_null() && *value != json!({}));
    Some(values.into())
}

/// The text with the line of `key`, which is `name` or `section.name`, replaced, added or removed.
fn with_line(text: &str, key: &str, value: Option<&str>) -> String {
    let (mut lines, ending) =
        (Vec::from_iter(text.lines().map(String::from)), if text.contains('\r') { "\r\n" } else { "\n" });
    let (section, name) = key.split_once('.').unwrap_or(("", key));
    let (mut range, mut indent) = (0..lines.len(), String::new());
    if !section.is_empty() {
        let start =
            lines.iter().position(|line| line.starts_with(&format!("{section}:"))).unwrap_or_else(|| {
                lines.push(format!("{section}:"));
                lines.len() - 1
            });
        let inside =
            lines[start + 1..].iter().take_while(|line| line.is_empty() || line.starts_with([' ', '#']));
        let first = inside.clone().find(|line| line.trim_start().starts_with(|c| c != '#'));
        (range, indent) = (
            start + 1..start + 1 + inside.count(),
            " ".repeat(first.map_or(2, |line| line.len() - line.trim_start().len())),
        );
    }
    let start = format!("{indent}{name}:");
    let place = range
        .clone()
        .find(|&at| lines[at].starts_with(&start))
        .map_or(range.start..range.start, |at| at..at + 1);
    lines.splice(place, value.map(|value| format!("{start} {}", json!(value))));
    lines.join(ending) + ending
}

impl UserFile {
    pub fn open(folders: &Folders) -> Result<Self> {
        let path = super::user_file(folders);
        let text = fs::read_to_string(&path)
            .or_else(|it| if it.kind() == io::ErrorKind::NotFound { Ok(String::new()) } else { Err(it) });
        let text = text
            .context(ErrorKind::Usage, || format!("read {}", path.display()))?
            .trim_start_matches('\u{feff}')
            .to_owned();
        let values = parse(&text).ok_or_else(|| {
            ErrorKind::Usage.error(format!("{} is no YAML mapping", path.display())).hint("repair it")
        })?;
        Ok(Self { path, text, values })
    }

    fn at(&self, key: &str) -> Option<&str> {
        key.split('.').fold(&self.values, |section, name| &section[name]).as_str()
    }

    pub fn has(&self, section: &str, name: &str) -> bool {
        !self.values[section][name].is_null()
    }

    /// The spelling in a section beats the other.
    pub fn get(&self, setting: &Setting) -> Option<&str> {
        [setting.key]
            .into_iter()
            .chain(setting.alias)
            .filter_map(|key| Some((key.contains('.'), self.at(key)?)))
            .max()
            .map(|it| it.1)
    }

    pub fn set(&mut self, setting: &Setting, value: Option<&str>) -> Result<()> {
        setting.alias.iter().try_for_each(|alias| self.put(alias, None))?;
        self.put(setting.key, value)
    }

    /// Refuses unless the file then reads as it did, but for that value.
    pub fn put(&mut self, key: &str, value: Option<&str>) -> Result<()> {
        if self.at(key) == value {
            return Ok(());
        }
        let (mut wanted, (section, name)) = (self.values.clone(), key.split_once('.').unwrap_or(("", key)));
        let holder = if section.is_empty() { &mut wanted } else { &mut wanted[section] };
        let mut fields = holder.as_object().cloned().unwrap_or_default();
        fields.retain(|other, _| other != name);
        *holder = Value::from_iter(fields.into_iter().chain(value.map(|value| (name.into(), value.into()))));
        let is_json = serde_json::from_str::<Value>(&self.text).is_ok();
        let text = if is_json { format!("{wanted:#}\n") } else { with_line(&self.text, key, value) };
        let unfit = || {
            ErrorKind::Usage.error(format!("cannot change {key} in {} as it is written", self.path.display()))
        };
        let values = parse(&text).filter(|values| Some(values) == parse(&wanted.to_string()).as_ref());
        (self.values, self.text) =
            (values.ok_or_else(|| unfit().hint("give each key of `broker` a line of its own"))?, text);
        Ok(())
    }

    /// It holds tokens, so it becomes private.
    pub fn save(&self) -> Result<()> {
        let path = self.path.canonicalize().or_else(|_| std::path::absolute(&self.path));
        let written = path.and_then(|path| write_file(&path, self.text.as_bytes(), true));
        written.context(ErrorKind::Usage, || format!("write {}", self.path.display()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn changed(text: &str, key: &str, value: Option<&str>) -> Option<String> {
        let mut file = UserFile { path: PathBuf::new(), text: text.into(), values: parse(text).unwrap() };
        file.put(key, value).ok().map(|()| file.text)
    }

    #[test]
    fn only_the_line_of_a_value_changes() {
        let text = "# mine\r\nbroker:\r\n    # why\r\n    token: old\r\n    access: {token: a}\r\nclass: fast # too\r\n";
        assert_eq!(
            changed(text, "broker.token", Some("a\"#: b")).unwrap(),
            text.replace("old", r##""a\"#: b""##)
        );
        assert_eq!(changed(text, "broker.token", None).unwrap(), text.replace("    token: old\r\n", ""));
        assert_eq!(
            changed("class: a", "broker.url", Some("u")).unwrap(),
            "class: a\nbroker:\n  url: \"u\"\n"
        );
        assert_eq!(changed("", "broker.url", Some("u")).unwrap(), "broker:\n  url: \"u\"\n");
        assert_eq!(changed("broker: {url: u}\n", "broker.token", Some("t")), None);
    }
}
