//! `crabbox providers`: what each provider is and takes.

use crabbox_core::settings::Setting;
use crabbox_core::{ErrorKind, Result};
use crabbox_providers::{ADAPTERS, Adapter, Kind};
use serde_json::{Value, json};

use crate::args::lease::ProvidersAction;
use crate::ui::{print_json, print_lines};

fn facts(adapter: &Adapter) -> Value {
    let kind = if matches!(adapter.kind, Kind::Standing(_)) { "standing" } else { "managed" };
    json!({
        "provider": adapter.name, "family": adapter.name, "aliases": adapter.aliases, "kind": kind, "summary": adapter.summary,
        "targets": adapter.targets, "features": adapter.features, "coordinator": "never", "expiryGuarantee": adapter.guarantee,
        "classCatalog": { "disposition": "unmapped", "profiles": [] },
    })
}

pub fn providers(action: Option<ProvidersAction>, as_json: bool) -> Result<()> {
    let Some(ProvidersAction::Describe { name }) = action else {
        return match as_json {
            true => print_json(&Value::from_iter(ADAPTERS.map(facts))),
            false => print_lines(ADAPTERS.map(|adapter| format!("{:<16} {}", adapter.name, adapter.summary))),
        };
    };
    let unknown = || {
        ErrorKind::Usage
            .error(format!("there is no provider {name:?}"))
            .hint("`crabbox providers` lists them")
    };
    let adapter = crabbox_providers::named(&name).ok_or_else(unknown)?;
    let mut facts = facts(adapter);
    if as_json {
        let setting = |it: &&Setting| json!({ "key": it.key, "flag": it.flag, "variable": it.variable, "default": it.default, "help": it.help });
        facts["settings"] = adapter.settings.iter().map(setting).collect();
        return print_json(&facts);
    }
    let words = |name: &str| {
        Vec::from_iter(facts[name].as_array().into_iter().flatten().filter_map(Value::as_str)).join(", ")
    };
    let head = [
        format!("{}: {}", adapter.name, adapter.summary),
        format!("aliases: {}", words("aliases")),
        format!("targets: {}", words("targets")),
        format!("features: {}", words("features")),
        format!("if nobody releases a lease: {}", adapter.guarantee),
        "settings:".into(),
    ];
    let settings = adapter.settings.iter().flat_map(|setting| {
        let names = [
            Some(setting.key.into()),
            setting.flag.map(|flag| format!("--{flag}")),
            setting.variable.map(String::from),
        ];
        let default =
            if setting.default.is_empty() { String::new() } else { format!(" [{}]", setting.default) };
        [
            format!("  {}", Vec::from_iter(names.into_iter().flatten()).join(", ")),
            format!("      {}{default}", setting.help),
        ]
    });
    print_lines(head.into_iter().chain(settings))
}
