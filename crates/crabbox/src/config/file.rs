//! Reading one config file. The declarations drive it, so `1.10` or `no` stays text where text is meant.

use std::collections::BTreeMap;
use std::fmt;
use std::fs::File;
use std::io::Read;
use std::path::Path;

use crabbox_core::settings::{Collection, Setting, Settings, Shape, Source, Value};
use crabbox_core::shell::is_variable_name;
use crabbox_core::{Context, ErrorKind, Result};
use crabbox_runner::folder::unless_missing;
use serde::de::{DeserializeSeed, Deserializer, Error, IgnoredAny, MapAccess, Visitor};
use serde_saphyr::Spanned;

use super::scope::{Scope, nearest};

const LARGEST: u64 = 1 << 20;

/// The text of a file that a person wrote. Bounded, since a repository can link it to a device.
pub fn read_text(path: &Path) -> std::io::Result<String> {
    let mut text = String::new();
    if File::open(path)?.take(LARGEST + 1).read_to_string(&mut text)? as u64 > LARGEST {
        return Err(std::io::Error::other("it is larger than 1 MiB"));
    }
    Ok(text.trim_start_matches('\u{feff}').to_owned())
}

/// Adds the file's values as the strongest layer, and returns its unknown keys.
pub fn read(source: &Source, settings: &mut Settings) -> Result<Vec<String>> {
    let (Source::User(path) | Source::Repository(path)) = source else { return Ok(Vec::new()) };
    let doing = || format!("read {}", path.display());
    // Opening a link to a terminal or a pipe would wait for ever.
    if matches!(source, Source::Repository(_)) && path.metadata().is_ok_and(|found| !found.is_file()) {
        return Err(ErrorKind::Usage
            .error(format!("{source} is not a regular file"))
            .hint("replace it with one"));
    }
    let text = unless_missing(read_text(path)).context(ErrorKind::Usage, doing);
    let Some(text) = text.map_err(|error| error.hint("save it as UTF-8 text that you can read"))? else {
        let misnamed = path.with_extension("yml");
        let error = || ErrorKind::Usage.error(format!("{} is not read", misnamed.display()));
        return if misnamed.exists() {
            Err(error().hint("rename it to end in .yaml"))
        } else {
            Ok(Vec::new())
        };
    };
    let options = serde_saphyr::options! {
        // A snippet could show a token from a neighbouring line.
        with_snippet: false,
        // A hundred jobs may share one anchor. The other limits still bound what aliases expand to.
        budget: serde_saphyr::budget! { enforce_alias_anchor_ratio: false },
    };
    let mut reader = Reader { source, unknown: Vec::new(), mistake: None, expected: None };
    let text = text.trim_end().strip_suffix("\n---").unwrap_or(&text);
    let parsed = serde_saphyr::with_deserializer_from_str_with_options(text, options, |yaml| {
        reader.entry(&Scope::top(), settings, |mapping| mapping.deserialize(yaml))
    });
    reader.mistake.map_or(Ok(()), Err)?;
    let hint = reader.expected.unwrap_or("a section takes indented `key: value` lines".into());
    (parsed.map_err(|cause| cause.render_with_formatter(&serde_saphyr::UserMessageFormatter)))
        .context(ErrorKind::Usage, doing)
        .map_err(|error| error.hint(hint + "; quote any text that holds `: ` or starts with ! * or {"))?;
    Ok(reader.unknown)
}

struct Reader<'a> {
    source: &'a Source,
    unknown: Vec<String>,
    /// What stopped the reading, in our own words.
    mistake: Option<crabbox_core::Error>,
    /// What should stand where the parser gave up.
    expected: Option<String>,
}

impl<'a> Reader<'a> {
    /// Reads the top of the file, or a named entry.
    fn entry<E>(
        &mut self,
        scope: &Scope,
        settings: &mut Settings,
        read: impl FnOnce(Mapping<'_, 'a>) -> Result<(), E>,
    ) -> Result<(), E> {
        let mut values = BTreeMap::new();
        read(Mapping {
            reader: self,
            scope,
            settings,
            values: &mut values,
            holds: Holds::Keys(String::new()),
        })?;
        // In the order of the spellings, so that the same one wins wherever it stands in the file.
        values
            .into_iter()
            .for_each(|(field, value)| settings.set(scope.fields[field].1, value, self.source.clone()));
        Ok(())
    }

    fn refuse<E: Error>(&mut self, line: u64, cause: String, hint: impl fmt::Display) -> E {
        self.mistake =
            Some(ErrorKind::Usage.error(format!("{}, line {line}: {cause}", self.source)).hint(hint));
        E::custom(cause)
    }
}

enum Holds {
    /// Of the section with this prefix, which is empty or ends in a dot.
    Keys(String),
    Entries(&'static Collection, Scope),
    /// Of the scope's field at this position.
    Variables(usize),
}

struct Mapping<'m, 'a> {
    reader: &'m mut Reader<'a>,
    scope: &'m Scope,
    settings: &'m mut Settings,
    /// By their position among the scope's fields.
    values: &'m mut BTreeMap<usize, Value>,
    holds: Holds,
}

impl<'a> Mapping<'_, 'a> {
    fn inner(&mut self, holds: Holds) -> Mapping<'_, 'a> {
        Mapping {
            reader: self.reader,
            scope: self.scope,
            settings: self.settings,
            values: self.values,
            holds,
        }
    }

    fn field(&self, key: &str) -> Option<usize> {
        self.scope.fields.iter().position(|(known, _)| *known == key)
    }

    fn key<'de, A: MapAccess<'de>>(
        &mut self,
        prefix: &str,
        name: &str,
        line: u64,
        map: &mut A,
    ) -> Result<(), A::Error> {
        let (key, scope) = (format!("{prefix}{name}"), self.scope);
        if let Some(field) = self.field(&key) {
            return self.value(field, line, map);
        }
        if let Some(collection) = scope.collections.iter().find(|collection| collection.key == key) {
            return map.next_value_seed(self.inner(Holds::Entries(collection, Scope::of(collection))));
        }
        if scope.is_section(&key) {
            return map.next_value_seed(self.inner(Holds::Keys(key + ".")));
        }
        let lacking = scope.lacking().iter().find(|(known, _)| *known == key);
        if let Some((_, true)) = lacking {
            let value: serde_json::Value = map.next_value()?;
            let asks_for_nothing =
                value.is_null() || value == false || value == "" || value == serde_json::json!([]);
            _ = if asks_for_nothing {
                self.settings.lacking.remove(&key)
            } else {
                self.settings.lacking.insert(key)
            };
            return Ok(());
        }
        if lacking.is_none() && !name.starts_with("x-") {
            let within = &self.settings.prefix;
            // A mistyped `exclude` would send what it was meant to keep back, so a near miss is an error.
            if let Some(known) = scope.near_miss(prefix, name) {
                let cause = format!("unknown key {within}{key}");
                return Err(self.reader.refuse(line, cause, format!("did you mean {within}{known}?")));
            }
            self.reader.unknown.push(format!("{within}{key}"));
        }
        map.next_value().map(|IgnoredAny| ())
    }

    fn value<'de, A: MapAccess<'de>>(
        &mut self,
        field: usize,
        line: u64,
        map: &mut A,
    ) -> Result<(), A::Error> {
        let (key, setting) = self.scope.fields[field];
        if setting.shape == Shape::Variables {
            return map.next_value_seed(self.inner(Holds::Variables(field)));
        }
        let (within, example) = (&self.settings.prefix, example(setting));
        let value = read_value(setting, map)
            .inspect_err(|_| self.reader.expected = Some(format!("{within}{key} takes {example}")))?;
        let value = value.and_then(|value| match value {
            Some(value) if value.to_string().contains('\0') => Err("it holds a NUL character".into()),
            value => Ok(value),
        });
        let value = value.map_err(|cause| {
            let near = nearest(cause.split('`').nth(1).unwrap_or_default(), setting.choices.iter().copied());
            let hint = near.map_or(format!("give it {example}"), |near| format!("did you mean {near}?"));
            self.reader.refuse::<A::Error>(line, format!("{within}{key}: {cause}"), hint)
        })?;
        self.values.extend(value.map(|value| (field, value)));
        Ok(())
    }

    fn variable<'de, A: MapAccess<'de>>(
        &mut self,
        field: usize,
        name: &str,
        line: u64,
        map: &mut A,
    ) -> Result<(), A::Error> {
        let key = format!("{}.{name}", self.scope.fields[field].0);
        if let Some(other) = self.field(&key) {
            return self.value(other, line, map);
        }
        let value = map.next_value::<Option<String>>().map(Option::unwrap_or_default);
        let Some(value) =
            value.ok().filter(|value| is_variable_name(name.as_bytes()) && !value.contains('\0'))
        else {
            let cause = format!("{}{key} is not a variable with a value", self.settings.prefix);
            return Err(self.reader.refuse(
                line,
                cause,
                "write `NAME: \"text\"`, with letters, digits and _ in the name",
            ));
        };
        if let Value::List(items) = self.values.entry(field).or_insert(Value::List(Vec::new())) {
            items.push(format!("{name}={value}"));
        }
        Ok(())
    }
}

/// The inner failure is a value that is good YAML and no good for the setting.
fn read_value<'de, A: MapAccess<'de>>(
    setting: &Setting,
    map: &mut A,
) -> Result<Result<Option<Value>, String>, A::Error> {
    Ok(Ok(match setting.shape {
        Shape::List | Shape::GrowingList => {
            let items: Option<Vec<Option<String>>> = map.next_value()?;
            let cleared = (setting.is_clearable && items.is_some()).then(|| Value::List(Vec::new()));
            Value::list(items.iter().flatten().flatten().map(String::as_str)).or(cleared)
        }
        Shape::Words => {
            let words: Option<Vec<String>> = map.next_value()?;
            words.filter(|words| setting.is_clearable || !words.is_empty()).map(Value::List)
        }
        Shape::Json => {
            let structure: Option<serde_json::Value> = map.next_value()?;
            structure.map(|structure| Value::Text(structure.to_string()))
        }
        _ => return Ok(setting.parse(&map.next_value::<Option<String>>()?.unwrap_or_default())),
    }))
}

fn example(setting: &Setting) -> &'static str {
    match setting.shape {
        Shape::Text if !setting.choices.is_empty() => "one of its words",
        Shape::Text => "text",
        Shape::Switch => "true or false",
        Shape::Count => "a whole number, with no unit",
        Shape::Duration => "a number with a unit, such as 30m",
        Shape::List | Shape::GrowingList | Shape::Words => "a list such as [a, b]",
        Shape::Json | Shape::Variables => "keys with values",
    }
}

impl<'de> DeserializeSeed<'de> for Mapping<'_, '_> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, yaml: D) -> Result<(), D::Error> {
        yaml.deserialize_option(self)
    }
}

impl<'de> Visitor<'de> for Mapping<'_, '_> {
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

    fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> Result<(), A::Error> {
        let holds = std::mem::replace(&mut self.holds, Holds::Keys(String::new()));
        while let Some(key) = map.next_key::<Spanned<String>>()? {
            let (name, line) = (key.value.trim(), key.defined.line());
            match holds {
                Holds::Keys(ref prefix) => self.key(prefix, name, line, &mut map)?,
                Holds::Variables(field) => self.variable(field, name, line, &mut map)?,
                Holds::Entries(collection, ref scope) => {
                    let entry = self.settings.entry_mut(collection, name);
                    self.reader.entry(scope, entry, |mapping| map.next_value_seed(mapping))?;
                }
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_empty_list_clears_only_where_that_is_declared() {
        static PLAIN: Setting = Setting::new("plain", Shape::List, "");
        static PORTS: Setting = Setting::new("ports", Shape::List, "").clearable();
        let mut scope = Scope::top();
        scope.fields = vec![(PLAIN.key, &PLAIN), (PORTS.key, &PORTS)];
        let mut reader =
            Reader { source: &Source::Default, unknown: Vec::new(), mistake: None, expected: None };
        let mut settings = Settings::default();
        for (text, lengths) in
            [("{plain: [a], ports: [22]}", [1, 1]), ("ports:", [1, 1]), ("{plain: [], ports: []}", [1, 0])]
        {
            serde_saphyr::with_deserializer_from_str(text, |yaml| {
                reader.entry(&scope, &mut settings, |it| it.deserialize(yaml))
            })
            .unwrap();
            assert_eq!([&PLAIN, &PORTS].map(|setting| settings.list(setting).count()), lengths, "{text}");
        }
    }
}
