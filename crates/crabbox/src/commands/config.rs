//! `crabbox config`.

use std::collections::BTreeMap;

use crabbox_core::Result;
use crabbox_core::settings::{Setting, Settings, Shape, Source, Value};
use crabbox_providers::{PROVIDER, broker};
use serde_json::{Value as Json, json};

use crate::args::{self, ConfigAction};
use crate::config::schema::schema;
use crate::config::scope::Scope;
use crate::config::{self, trust};
use crate::project::Project;
use crate::ui::{Ui, print, print_json, print_lines};

/// Values that scripts also expect at the top of the JSON, with where they are in it.
const REPEATED: [(&str, &str); 6] = [
    ("coordinator", "/broker/url"),
    ("brokerMode", "/broker/mode"),
    ("sshKey", "/ssh/key"),
    ("sshUser", "/ssh/user"),
    ("sshPort", "/ssh/port"),
    ("sshFallbackPorts", "/ssh/fallbackPorts"),
];
const HIDDEN: &str = "<hidden>";

/// The project is opened only where needed, so that `path` works while a file is broken.
pub fn act(action: Option<ConfigAction>, project: impl Fn() -> Result<Project>, ui: &Ui) -> Result<()> {
    match action {
        None => args::show_help("config"),
        Some(ConfigAction::Path(json)) => {
            let path = config::user_file(&config::folders()?).display().to_string();
            if json.is_wanted { print_json(&json!({ "path": path })) } else { print(path + "\n") }?
        }
        Some(ConfigAction::Show(json)) if json.is_wanted => print_json(&as_json(&project()?.settings))?,
        Some(ConfigAction::Show(_)) => print_lines(as_lines(&project()?.settings))?,
        Some(ConfigAction::SetBroker(arguments)) => super::team::login::set_broker(&arguments, &project()?)?,
        Some(ConfigAction::Schema) => print_json(&schema())?,
        Some(ConfigAction::Trust) => {
            let project = project()?;
            let approved = trust::approve(&project.settings, &project.folders, &project.root)?;
            if approved.is_empty() {
                ui.line("nothing in this repository's config needs approval");
            }
            approved.iter().for_each(|(key, value)| ui.line(format!("trusted {key}={value:?}")));
        }
    }
    Ok(())
}

/// Free-form values are where people put tokens, so only the names in them show.
fn without_secrets(setting: &Setting, value: &Value) -> Value {
    let names: Vec<String> = match (setting.shape, value) {
        _ if setting.is_secret => return Value::Text(HIDDEN.into()),
        (Shape::Variables, Value::List(items)) => {
            items.iter().filter_map(|item| Some(item.split_once('=')?.0.into())).collect()
        }
        (Shape::Json, Value::Text(text)) => {
            serde_json::from_str::<BTreeMap<String, Json>>(text).unwrap_or_default().into_keys().collect()
        }
        _ => return value.clone(),
    };
    Value::List(names.into_iter().map(|name| format!("{name}={HIDDEN}")).collect())
}

fn as_lines(settings: &Settings) -> Vec<String> {
    let mut lines = Vec::new();
    Scope::top().walk(settings, &mut |owner, setting| {
        for (value, source) in owner.layers(setting) {
            let is_untrusted = matches!(source, Source::Repository(_)) && owner.approved(setting).is_err();
            let (value, note) =
                (without_secrets(setting, value), if is_untrusted { ", not trusted" } else { "" });
            lines.push(format!("{}{}={value} ({source}{note})", owner.prefix, setting.key));
        }
    });
    lines
}

fn as_json(settings: &Settings) -> Json {
    let mut shown = values(&Scope::top(), settings);
    let provider = settings.source(&PROVIDER);
    shown["providerSelected"] = provider.is_some().into();
    shown["providerSource"] = kind(provider.unwrap_or(&Source::Default)).into();
    shown["serverTypeExplicit"] = shown["serverType"].as_str().is_some_and(|name| !name.is_empty()).into();
    for (name, token) in [("brokerAuth", &broker::TOKEN), ("brokerAdminAuth", &broker::ADMIN_TOKEN)] {
        shown[name] = if settings.is_given(token) { "configured" } else { "missing" }.into();
    }
    for (name, place) in REPEATED {
        if let Some(value) = shown.pointer(place).cloned() {
            shown[name] = value;
        }
    }
    Scope::top().walk(settings, &mut |owner, setting| {
        if let Some(source) = owner.source(setting) {
            shown["sources"][format!("{}{}", owner.prefix, setting.key)] = json!({
                "kind": kind(source), "name": source.to_string(), "trusted": owner.approved(setting).is_ok(),
            });
        }
    });
    shown
}

fn kind(source: &Source) -> &'static str {
    match source {
        Source::Default => "compiled_default",
        Source::User(_) => "user_config",
        Source::Repository(_) => "repo_config",
        Source::Variable(_) => "environment",
        Source::Flag(_) => "flag",
        Source::Claim => "lease_context",
    }
}

/// Nested as in a file. A value that is not set is the empty one of its kind.
pub fn values(scope: &Scope, settings: &Settings) -> Json {
    let mut shown = json!({});
    for setting in scope.settings() {
        let mut layers = settings.layers(setting).iter().map(|(value, _)| without_secrets(setting, value));
        let is_override = || scope.overridden().any(|it| it.key == setting.key);
        let value = match setting.shape {
            _ if layers.len() == 0 && is_override() => continue,
            Shape::Variables | Shape::Json => {
                let names = layers.flat_map(items).filter_map(|it| Some(it.rsplit_once('=')?.0.to_owned()));
                names.map(|name| (name, HIDDEN)).collect()
            }
            Shape::List | Shape::GrowingList | Shape::Words => layers.flat_map(items).collect(),
            Shape::Switch => settings.switch(setting).into(),
            Shape::Count => settings.count(setting).unwrap_or_default().into(),
            Shape::Text | Shape::Duration => layers.next().map_or("".into(), |value| config::to_json(&value)),
        };
        // An entry spells some top-level keys in its own way.
        let key =
            scope.fields.iter().find(|(_, known)| known.key == setting.key).map_or(setting.key, |it| it.0);
        *key.split('.').fold(&mut shown, |section, name| &mut section[name]) = value;
    }
    for collection in scope.collections {
        let scope = Scope::of(collection);
        shown[collection.key] =
            settings.entries(collection).map(|(name, entry)| (name, values(&scope, entry))).collect();
    }
    shown
}

fn items(value: Value) -> Vec<String> {
    if let Value::List(items) = value { items } else { Vec::new() }
}
