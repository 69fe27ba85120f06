//! Settings: each is declared once, and each value remembers where it came from.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::{self, Display};
use std::path::PathBuf;
use std::time::Duration;

use crate::{ErrorKind, Result, units};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Shape {
    Text,
    Switch,
    Count,
    Duration,
    /// A stronger layer replaces the list.
    List,
    /// Every layer adds to the list.
    GrowingList,
    /// A list whose items are taken as they are. A flag or variable gives one item.
    Words,
    /// Any structure, kept as JSON text.
    Json,
    /// Names with literal values, kept as `NAME=value` items. Every layer adds to them.
    Variables,
}

#[derive(Debug)]
pub struct Setting {
    /// The dotted path in a config file.
    pub key: &'static str,
    pub shape: Shape,
    pub help: &'static str,
    pub default: &'static str,
    /// Another spelling of the key.
    pub alias: Option<&'static str>,
    pub variable: Option<&'static str>,
    pub flag: Option<&'static str>,
    /// Whether a repository may set this value only with the user's approval.
    pub needs_trust: fn(&str) -> bool,
    /// If there are any, the text must be one of them, in any case.
    pub choices: &'static [&'static str],
    /// Says what is wrong with a text.
    pub check: fn(&str) -> Result<(), String>,
    /// Whether `[]`, or `none` in a variable or flag, empties the list. For a count, whether zero is a value.
    pub is_clearable: bool,
    pub reach: Reach,
    /// Its value is never shown.
    pub is_secret: bool,
}

/// What a provider's setting means for a lease that exists.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reach {
    /// The lease goes by the value that it was made with.
    Recorded,
    /// It only chooses a new machine.
    Creation,
    /// A value that is given now beats the recorded one.
    Live,
    /// The same, and in the lease's own checkout the default does too.
    Current,
}

/// A key under which people name entries of their own, such as jobs. Layers merge by name and field.
#[derive(Debug)]
pub struct Collection {
    pub key: &'static str,
    pub help: &'static str,
    pub fields: &'static [&'static Setting],
    /// The fields that stand for a top-level setting, with that setting's key. The later of two spellings wins.
    pub overrides: &'static [(&'static str, &'static str)],
    pub collections: &'static [&'static Collection],
}

impl Setting {
    pub const fn new(key: &'static str, shape: Shape, help: &'static str) -> Self {
        Self {
            key,
            shape,
            help,
            default: "",
            alias: None,
            variable: None,
            flag: None,
            needs_trust: |_| false,
            choices: &[],
            check: |_| Ok(()),
            is_clearable: false,
            reach: Reach::Recorded,
            is_secret: false,
        }
    }

    pub const fn default(self, default: &'static str) -> Self {
        Self { default, ..self }
    }

    pub const fn alias(self, alias: &'static str) -> Self {
        Self { alias: Some(alias), ..self }
    }

    pub const fn variable(self, variable: &'static str) -> Self {
        Self { variable: Some(variable), ..self }
    }

    pub const fn flag(self, flag: &'static str) -> Self {
        Self { flag: Some(flag), ..self }
    }

    pub const fn needs_trust(self, needs_trust: fn(&str) -> bool) -> Self {
        Self { needs_trust, ..self }
    }

    pub const fn choices(self, choices: &'static [&'static str]) -> Self {
        Self { choices, ..self }
    }

    pub const fn checked(self, check: fn(&str) -> Result<(), String>) -> Self {
        Self { check, ..self }
    }

    pub const fn clearable(self) -> Self {
        Self { is_clearable: true, ..self }
    }

    pub const fn secret(self) -> Self {
        Self { is_secret: true, ..self }
    }

    pub const fn reach(self, reach: Reach) -> Self {
        Self { reach, ..self }
    }

    /// Reads a value. Empty text and a zero limit give `None`: they leave the weaker layer's value.
    pub fn parse(&self, text: &str) -> Result<Option<Value>, String> {
        if self.shape == Shape::Words {
            return Ok((!text.is_empty()).then(|| Value::List(vec![text.into()])));
        }
        let text = text.trim();
        if text.is_empty() {
            return Ok(None);
        }
        (self.check)(text)?;
        Ok(match self.shape {
            Shape::List | Shape::GrowingList if self.is_clearable && text.eq_ignore_ascii_case("none") => {
                Some(Value::List(Vec::new()))
            }
            Shape::Text if !self.choices.is_empty() => {
                let choice = self.choices.iter().find(|choice| choice.eq_ignore_ascii_case(text));
                let unknown = || format!("`{text}` is not one of {}", self.choices.join(", "));
                Some(Value::Text(choice.ok_or_else(unknown)?.to_string()))
            }
            Shape::Text | Shape::Json | Shape::Words => Some(Value::Text(text.to_owned())),
            Shape::Switch => Some(Value::Switch(parse_switch(text)?)),
            Shape::Count => {
                let count = text.parse().map_err(|_| format!("`{text}` is not a whole number"))?;
                (count != 0 || self.is_clearable).then_some(Value::Count(count))
            }
            Shape::Duration => {
                Some(units::parse_duration(text)?).filter(|d| !d.is_zero()).map(Value::Duration)
            }
            Shape::List | Shape::GrowingList | Shape::Variables => Value::list(text.split(',')),
        })
    }
}

pub fn parse_switch(text: &str) -> Result<bool, String> {
    match text.to_ascii_lowercase().as_str() {
        "1" | "t" | "true" | "yes" | "on" => Ok(true),
        "0" | "f" | "false" | "no" | "off" => Ok(false),
        _ => Err(format!("`{text}` is neither true nor false")),
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Value {
    Text(String),
    Switch(bool),
    Count(u64),
    Duration(Duration),
    List(Vec<String>),
}

impl Value {
    pub fn list<'a>(items: impl IntoIterator<Item = &'a str>) -> Option<Self> {
        let items: Vec<_> =
            items.into_iter().map(str::trim).filter(|i| !i.is_empty()).map(Into::into).collect();
        (!items.is_empty()).then_some(Self::List(items))
    }
}

impl Display for Value {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Text(text) => text.fmt(f),
            Self::Switch(on) => on.fmt(f),
            Self::Count(count) => count.fmt(f),
            Self::Duration(duration) => units::duration(*duration).fmt(f),
            Self::List(items) => items.join(",").fmt(f),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Source {
    Default,
    User(PathBuf),
    Repository(PathBuf),
    Variable(&'static str),
    Flag(&'static str),
    Claim,
}

impl Display for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Default => f.write_str("default"),
            Self::User(file) | Self::Repository(file) => file.display().fmt(f),
            Self::Variable(name) => f.write_str(name),
            Self::Flag(name) => write!(f, "--{name}"),
            Self::Claim => f.write_str("the lease's claim"),
        }
    }
}

/// Every value of every layer, weakest first.
#[derive(Clone, Debug, Default)]
pub struct Settings {
    layers: BTreeMap<&'static str, Vec<(Value, Source)>>,
    trusted: BTreeMap<String, String>,
    /// By the collection's key, then by name.
    entries: BTreeMap<&'static str, BTreeMap<String, Settings>>,
    /// Where an entry stands in a file, such as `jobs.test.`. Empty at the top.
    pub prefix: String,
    /// The keys, from here, that ask for something which this version lacks.
    pub lacking: BTreeSet<String>,
}

impl Settings {
    pub fn with_defaults(declared: &[&'static Setting]) -> Self {
        let mut settings = Self::default();
        for setting in declared {
            if let Some(value) = setting.parse(setting.default).expect("defaults are valid") {
                settings.set(setting, value, Source::Default);
            }
        }
        settings
    }

    /// Adds a layer that is stronger than those so far.
    pub fn set(&mut self, setting: &Setting, value: Value, source: Source) {
        self.layers.entry(setting.key).or_default().push((value, source));
    }

    pub fn entries(&self, collection: &Collection) -> impl Iterator<Item = (&str, &Self)> + use<'_> {
        self.entries.get(collection.key).into_iter().flatten().map(|(name, entry)| (name.as_str(), entry))
    }

    pub fn entry(&self, collection: &Collection, name: &str) -> Option<&Self> {
        self.entries.get(collection.key)?.get(name)
    }

    /// Makes the entry if it is new.
    pub fn entry_mut(&mut self, collection: &Collection, name: &str) -> &mut Self {
        let prefix = format!("{}{}.{name}.", self.prefix, collection.key);
        let entries = self.entries.entry(collection.key).or_default();
        entries.entry(name.into()).or_insert(Self { prefix, ..Self::default() })
    }

    /// Approves repository values, by their whole key.
    pub fn trust(&mut self, values: BTreeMap<String, String>) {
        self.entries
            .values_mut()
            .flat_map(BTreeMap::values_mut)
            .for_each(|entry| entry.trust(values.clone()));
        self.trusted.extend(values);
    }

    /// The layers that make up the value: the strongest one, or all of a growing list.
    pub fn layers(&self, setting: &Setting) -> &[(Value, Source)] {
        let layers = self.layers.get(setting.key).map_or(&[][..], Vec::as_slice);
        let grows = matches!(setting.shape, Shape::GrowingList | Shape::Variables);
        if grows { layers } else { &layers[layers.len().saturating_sub(1)..] }
    }

    pub fn source(&self, setting: &Setting) -> Option<&Source> {
        self.layers(setting).last().map(|(_, source)| source)
    }

    pub fn is_given(&self, setting: &Setting) -> bool {
        self.source(setting).is_some_and(|source| *source != Source::Default)
    }

    pub fn is_flag(&self, setting: &Setting) -> bool {
        matches!(self.source(setting), Some(Source::Flag(_)))
    }

    fn value(&self, setting: &Setting) -> Option<&Value> {
        self.layers(setting).last().map(|(value, _)| value)
    }

    /// What of the value comes from the repository alone, if that needs approval.
    pub fn asks_for_trust(&self, setting: &Setting) -> Option<String> {
        let layers = self.layers.get(setting.key)?;
        let is_the_users = |value| {
            layers
                .iter()
                .any(|layer| matches!(layer, (own, Source::User(_) | Source::Variable(_)) if own == value))
        };
        let asked = self.layers(setting).iter().filter_map(|layer| match layer {
            (value, Source::Repository(_)) if is_the_users(value) => None,
            (Value::List(items), Source::Repository(_)) => Some(format!("{items:?}")),
            (value, Source::Repository(_)) => Some(value.to_string()),
            _ => None,
        });
        asked.reduce(|all, text| all + &text).filter(|text| (setting.needs_trust)(text))
    }

    /// Fails if the value is one that the user has yet to approve.
    pub fn approved(&self, setting: &Setting) -> Result<&Self> {
        let key = || format!("{}{}", self.prefix, setting.key);
        match (self.asks_for_trust(setting), self.source(setting)) {
            (Some(text), Some(source)) if self.trusted.get(&key()) != Some(&text) => {
                let shown = if setting.is_secret { "a secret".into() } else { format!("`{text}`") };
                let cause = format!("{source} sets {} to {shown}, which needs your approval", key());
                Err(ErrorKind::Usage.error(cause).hint("read that file, then run `crabbox config trust`"))
            }
            _ => Ok(self),
        }
    }

    /// Text is what can name a host or a program, so reading it checks for trust.
    pub fn text(&self, setting: &Setting) -> Result<Option<&str>> {
        Ok(if let Some(Value::Text(text)) = self.approved(setting)?.value(setting) {
            Some(text)
        } else {
            None
        })
    }

    pub fn words(&self, setting: &Setting) -> Result<&[String]> {
        Ok(if let Some(Value::List(words)) = self.approved(setting)?.value(setting) { words } else { &[] })
    }

    pub fn switch(&self, setting: &Setting) -> bool {
        self.value(setting) == Some(&Value::Switch(true))
    }

    pub fn count(&self, setting: &Setting) -> Option<u64> {
        if let Some(Value::Count(count)) = self.value(setting) { Some(*count) } else { None }
    }

    pub fn duration(&self, setting: &Setting) -> Duration {
        if let Some(Value::Duration(duration)) = self.value(setting) { *duration } else { Duration::ZERO }
    }

    /// A later pair beats an earlier one of the same name.
    pub fn variables(&self, setting: &Setting) -> impl Iterator<Item = (&str, &str)> {
        self.list(setting).filter_map(|(item, _)| item.split_once('='))
    }

    pub fn list(&self, setting: &Setting) -> impl Iterator<Item = (&str, &Source)> {
        self.layers(setting).iter().flat_map(|(value, source)| {
            let items = if let Value::List(items) = value { items.as_slice() } else { &[] };
            items.iter().map(move |item| (item.as_str(), source))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn none_empties_only_a_list_that_is_clearable() {
        let list = Setting::new("ports", Shape::List, "");
        assert_eq!(list.parse("none"), Ok(Value::list(["none"])));
        assert_eq!(list.clearable().parse("None"), Ok(Some(Value::List(Vec::new()))));
    }
}
