//! Settings: each is declared once, and each value remembers where it came from.

use std::collections::BTreeMap;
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

    /// Reads a value. Empty text and a zero limit give `None`: they leave the weaker layer's value.
    pub fn parse(&self, text: &str) -> Result<Option<Value>, String> {
        if self.shape == Shape::Words {
            return Ok((!text.is_empty()).then(|| Value::List(vec![text.into()])));
        }
        let text = text.trim();
        if text.is_empty() {
            return Ok(None);
        }
        Ok(match self.shape {
            Shape::Text | Shape::Json | Shape::Words => Some(Value::Text(text.to_owned())),
            Shape::Switch => Some(Value::Switch(parse_switch(text)?)),
            Shape::Count => {
                let count = text.parse().map_err(|_| format!("`{text}` is not a whole number"))?;
                (count != 0).then_some(Value::Count(count))
            }
            Shape::Duration => {
                Some(units::parse_duration(text)?).filter(|d| !d.is_zero()).map(Value::Duration)
            }
            Shape::List | Shape::GrowingList => Value::list(text.split(',')),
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

    /// Approves repository values, by key.
    pub fn trust(&mut self, values: BTreeMap<String, String>) {
        self.trusted.extend(values);
    }

    /// The layers that make up the value: the strongest one, or all of a growing list.
    pub fn layers(&self, setting: &Setting) -> &[(Value, Source)] {
        let layers = self.layers.get(setting.key).map_or(&[][..], Vec::as_slice);
        if setting.shape == Shape::GrowingList { layers } else { &layers[layers.len().saturating_sub(1)..] }
    }

    pub fn source(&self, setting: &Setting) -> Option<&Source> {
        self.layers(setting).last().map(|(_, source)| source)
    }

    fn value(&self, setting: &Setting) -> Option<&Value> {
        self.layers(setting).last().map(|(value, _)| value)
    }

    /// The value, if it comes from the repository alone and is one that needs approval.
    pub fn asks_for_trust(&self, setting: &Setting) -> Option<String> {
        let layers = self.layers.get(setting.key)?;
        let (value, Source::Repository(_)) = layers.last()? else { return None };
        let also_the_users =
            layers.iter().any(|layer| matches!(layer, (own, Source::User(_)) if own == value));
        let text = if let Value::List(items) = value { format!("{items:?}") } else { value.to_string() };
        ((setting.needs_trust)(&text) && !also_the_users).then_some(text)
    }

    /// Fails if the value is one that the user has yet to approve.
    pub fn approved(&self, setting: &Setting) -> Result<&Self> {
        match (self.asks_for_trust(setting), self.source(setting)) {
            (Some(text), Some(source)) if self.trusted.get(setting.key) != Some(&text) => {
                let cause = format!("{source} sets {} to `{text}`, which needs your approval", setting.key);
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

    pub fn list(&self, setting: &Setting) -> impl Iterator<Item = (&str, &Source)> {
        self.layers(setting).iter().flat_map(|(value, source)| {
            let items = if let Value::List(items) = value { items.as_slice() } else { &[] };
            items.iter().map(move |item| (item.as_str(), source))
        })
    }
}
