//! Reading one config file. The declarations drive it, so `1.10` or `no` stays text where text is meant.

use std::fmt;
use std::fs::File;
use std::io::Read;
use std::path::Path;

use crabbox_core::settings::{Setting, Shape, Value};
use crabbox_core::{Context, ErrorKind, Result};
use crabbox_runner::folder::unless_missing;
use serde::de::{DeserializeSeed, Deserializer, Error, IgnoredAny, MapAccess, Visitor};

use super::keys;

const LARGEST: u64 = 1 << 20;

#[derive(Default)]
pub struct Contents {
    pub values: Vec<(&'static Setting, Value)>,
    pub unknown: Vec<String>,
}

/// The text of a file that a person wrote. Bounded, since a repository can link it to a device.
pub fn read_text(path: &Path) -> std::io::Result<String> {
    let mut text = String::new();
    if File::open(path)?.take(LARGEST + 1).read_to_string(&mut text)? as u64 > LARGEST {
        return Err(std::io::Error::other("it is larger than 1 MiB"));
    }
    Ok(text.trim_start_matches('\u{feff}').to_owned())
}

pub fn read(path: &Path) -> Result<Contents> {
    let doing = || format!("read {}", path.display());
    let text = unless_missing(read_text(path)).context(ErrorKind::Usage, doing);
    let mut contents = Contents::default();
    let Some(text) = text.map_err(|error| error.hint("save it as UTF-8 text that you can read"))? else {
        return Ok(contents);
    };
    // A snippet could show a token from a neighbouring line.
    let options = serde_saphyr::options! { with_snippet: false };
    let top = Section { prefix: String::new(), contents: &mut contents };
    (serde_saphyr::with_deserializer_from_str_with_options(&text, options, |yaml| top.deserialize(yaml)))
        .map_err(|cause| cause.render_with_formatter(&serde_saphyr::UserMessageFormatter))
        .context(ErrorKind::Usage, doing)
        .map_err(|error| error.hint("correct that file, and quote any pattern that starts with ! or *"))?;
    Ok(contents)
}

fn spellings(setting: &Setting) -> impl Iterator<Item = &'static str> {
    [setting.key].into_iter().chain(setting.alias)
}

struct Section<'a> {
    /// Empty, or ending in a dot.
    prefix: String,
    contents: &'a mut Contents,
}

impl Section<'_> {
    /// The keys and sections that may stand here.
    fn names(&self) -> impl Iterator<Item = &'static str> {
        keys::all().flat_map(spellings).filter_map(|key| key.strip_prefix(&self.prefix)?.split('.').next())
    }

    /// A mistyped `exclude` would send what it was meant to keep back, so a near miss is an error.
    fn near_miss(&self, name: &str) -> Option<String> {
        let is_near = |known: &&str| {
            let distance = strsim::damerau_levenshtein(&known.to_lowercase(), &name.to_lowercase());
            distance <= if known.len() >= 8 { 2 } else { 1 }
        };
        let dotted = keys::all().flat_map(spellings).filter_map(|key| key.strip_prefix(&self.prefix));
        let mistyped =
            self.names().chain(dotted).find(is_near).map(|known| format!("{}{known}", self.prefix));
        // One that lost its indentation.
        let is_ours =
            |key: &&str| self.prefix.is_empty() && key.split_once('.').is_some_and(|(_, last)| last == name);
        let lists = [&keys::EXCLUDE, &keys::INCLUDE].into_iter().flat_map(spellings);
        mistyped.or_else(|| lists.into_iter().find(is_ours).map(String::from))
    }
}

impl<'de> DeserializeSeed<'de> for Section<'_> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, yaml: D) -> Result<(), D::Error> {
        yaml.deserialize_option(self)
    }
}

impl<'de> Visitor<'de> for Section<'_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("keys with values")
    }

    fn visit_none<E>(self) -> Result<(), E> {
        Ok(())
    }

    fn visit_some<D: Deserializer<'de>>(self, yaml: D) -> Result<(), D::Error> {
        yaml.deserialize_map(self)
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<(), A::Error> {
        while let Some(name) = map.next_key::<String>()? {
            let key = format!("{}{name}", self.prefix);
            if let Some(setting) = keys::all().find(|setting| spellings(setting).any(|known| known == key)) {
                let value = if let Shape::List | Shape::GrowingList = setting.shape {
                    let items: Option<Vec<Option<String>>> = map.next_value()?;
                    Value::list(items.iter().flatten().flatten().map(String::as_str))
                } else if setting.shape == Shape::Words {
                    map.next_value::<Option<Vec<String>>>()?
                        .filter(|words| !words.is_empty())
                        .map(Value::List)
                } else if setting.shape == Shape::Json {
                    map.next_value::<Option<serde_json::Value>>()?
                        .map(|structure| Value::Text(structure.to_string()))
                } else {
                    let text = map.next_value::<Option<String>>()?.unwrap_or_default();
                    setting.parse(&text).map_err(|cause| A::Error::custom(format!("{key}: {cause}")))?
                };
                // The other spelling wins, wherever it stands in the file.
                let is_outranked = setting.alias.is_some() && key == setting.key;
                let at = if is_outranked { 0 } else { self.contents.values.len() };
                self.contents.values.splice(at..at, value.map(|value| (setting, value)));
            } else if self.names().any(|known| known == name) {
                map.next_value_seed(Section { prefix: key + ".", contents: self.contents })?;
            } else if let Some(known) = self.near_miss(&name).filter(|_| !name.starts_with("x-")) {
                return Err(A::Error::custom(format!("unknown key {key} (did you mean {known}?)")));
            } else {
                map.next_value::<IgnoredAny>()?;
                self.contents.unknown.extend((!name.starts_with("x-")).then_some(key));
            }
        }
        Ok(())
    }
}
