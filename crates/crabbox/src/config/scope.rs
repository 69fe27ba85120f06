//! The keys that may stand at the top of a file, or in a named entry.

use std::cell::OnceCell;

use crabbox_core::settings::{Collection, Setting, Settings};

use super::{keys, lacking, named};

pub struct Scope {
    /// By dotted spelling. The later of a setting's spellings wins.
    pub fields: Vec<(&'static str, &'static Setting)>,
    pub collections: &'static [&'static Collection],
    /// `None` at the top.
    owner: Option<&'static Collection>,
    /// Few files need it, and every command reads its files.
    lacking: OnceCell<Vec<(&'static str, bool)>>,
}

fn spellings(setting: &'static Setting) -> impl Iterator<Item = (&'static str, &'static Setting)> {
    [setting.key].into_iter().chain(setting.alias).map(move |key| (key, setting))
}

impl Scope {
    pub fn top() -> Self {
        let fields = keys::all().flat_map(spellings).collect();
        Self { fields, collections: named::ALL, owner: None, lacking: OnceCell::new() }
    }

    pub fn of(collection: &'static Collection) -> Self {
        let declared = |&(field, key): &(&'static str, &str)| {
            Some((field, keys::all().flat_map(spellings).find(|(known, _)| *known == key)?.1))
        };
        let own = collection.fields.iter().copied().flat_map(spellings);
        let fields = own.chain(collection.overrides.iter().filter_map(declared)).collect();
        Self {
            fields,
            collections: collection.collections,
            owner: Some(collection),
            lacking: OnceCell::new(),
        }
    }

    /// Each once.
    pub fn settings(&self) -> impl Iterator<Item = &'static Setting> {
        self.fields.chunk_by(|(_, one), (_, next)| one.key == next.key).map(|spellings| spellings[0].1)
    }

    /// The top-level settings that an entry may give values of its own.
    pub fn overridden(&self) -> impl Iterator<Item = &'static Setting> {
        self.settings().skip(self.owner.map_or(usize::MAX, |collection| collection.fields.len()))
    }

    /// The keys that are known and have no declaration, and whether each is missed.
    pub fn lacking(&self) -> &[(&'static str, bool)] {
        self.lacking.get_or_init(|| {
            let prefix = self.owner.map(|collection| format!("{}.*.", collection.key)).unwrap_or_default();
            let overrides = self.owner.iter().flat_map(|it| it.overrides).map(|&(field, _)| (field, true));
            let is_lacking = |(key, _): &(&str, bool)| self.fields.iter().all(|(known, _)| known != key);
            lacking::below(&prefix).chain(overrides).filter(is_lacking).collect()
        })
    }

    /// Whether other keys stand below this one.
    pub fn is_section(&self, key: &str) -> bool {
        let is_below = |known: &str| known.strip_prefix(key).is_some_and(|rest| rest.starts_with('.'));
        self.fields.iter().any(|(known, _)| is_below(known))
            || self.lacking().iter().any(|(known, _)| is_below(known))
    }

    /// The declared key that `name`, in the section `prefix`, is probably meant to be.
    pub fn near_miss(&self, prefix: &str, name: &str) -> Option<String> {
        let declared =
            self.fields.iter().map(|(key, _)| *key).chain(self.collections.iter().map(|it| it.key));
        let here = declared.filter_map(|key| key.strip_prefix(prefix));
        let candidates = here.flat_map(|key| key.split('.').next().into_iter().chain([key]));
        let lost_its_indentation = || {
            let lists = [&keys::EXCLUDE, &keys::INCLUDE].into_iter().flat_map(spellings).map(|(key, _)| key);
            let mut lists = lists.filter(|_| self.owner.is_none() && prefix.is_empty());
            lists.find(|key| key.split_once('.').is_some_and(|(_, last)| last == name)).map(String::from)
        };
        nearest(name, candidates).map(|known| format!("{prefix}{known}")).or_else(lost_its_indentation)
    }

    /// Visits every setting here and in the entries below, with the values that it belongs to.
    pub fn walk(&self, values: &Settings, visit: &mut impl FnMut(&Settings, &'static Setting)) {
        self.settings().for_each(|setting| visit(values, setting));
        for collection in self.collections {
            let scope = Self::of(collection);
            values.entries(collection).for_each(|(_, entry)| scope.walk(entry, visit));
        }
    }
}

/// The candidate that is a slip of the fingers away from `name`, if any is.
pub fn nearest<'a>(name: &str, candidates: impl Iterator<Item = &'a str>) -> Option<&'a str> {
    let name = name.to_lowercase();
    let measure = |known: &'a str| {
        // In a very short name, one other letter makes another word.
        let most = [2, 7].iter().filter(|&&length| known.len() > length).count();
        (known.len().abs_diff(name.len()) <= most).then_some(())?;
        let distance = strsim::damerau_levenshtein(&known.to_lowercase(), &name);
        (distance <= most).then_some((distance, known))
    };
    candidates.filter_map(measure).min().map(|(_, known)| known)
}
