//! `crabbox providers`: what each provider is and takes.

use crabbox_core::settings::{Reach, Setting};
use crabbox_core::{ErrorKind, Result};
use crabbox_providers::{ADAPTERS, Adapter, Class, Kind};
use serde_json::{Value, json};

use crate::args::lease::ProvidersAction;
use crate::project::Project;
use crate::ui::{print_json, print_lines};

fn facts(adapter: &Adapter) -> Value {
    let is_managed = matches!(adapter.kind, Kind::Managed(_));
    let shared = ["crabbox-sync", "workspace-checkpoint", "workspace-restore"].iter();
    let shared = shared.chain(["workspace-fork", "cleanup"].iter().filter(|_| is_managed));
    let features =
        Value::from_iter(adapter.features.iter().map(|it| json!(it)).chain(shared.map(|it| json!(it))));
    let mut facts = json!({
        "provider": adapter.name, "family": adapter.name, "aliases": adapter.aliases,
        "kind": if is_managed { "managed" } else { "standing" }, "summary": adapter.summary,
        "targets": adapter.targets, "features": features, "coordinator": if adapter.rules.brokering.is_some() { "supported" } else { "never" }, "expiryGuarantee": adapter.guarantee,
        "classCatalog": { "disposition": "unmapped", "profiles": [] },
    });
    if let Some(sizing) = adapter.rules.sizing {
        let profile = |Class { name, server_type, vcpu, ram_gb }: &Class| {
            let primary = json!({ "type": server_type, "architecture": "amd64", "vcpu": vcpu, "memory": { "value": ram_gb, "unit": "GB" } });
            json!({ "class": name, "target": adapter.targets[0], "architecture": "amd64", "primary": primary, "fallbacks": [] })
        };
        facts["classCatalog"] = json!({ "disposition": "mapped", "profiles": Value::from_iter(sizing.classes.iter().map(profile)) });
        facts["sizeSelection"] = "type".into();
    }
    facts
}

pub fn providers(
    action: Option<ProvidersAction>,
    as_json: bool,
    project: impl Fn() -> Result<Project>,
) -> Result<()> {
    let named = |name: &str| {
        let unknown = ErrorKind::Usage.error(format!("there is no provider {name:?}"));
        crabbox_providers::named(name).ok_or(unknown.hint("`crabbox providers` lists them"))
    };
    match action {
        None if as_json => print_json(&Value::from_iter(ADAPTERS.map(facts))),
        None => print_lines(ADAPTERS.map(|adapter| format!("{:<16} {}", adapter.name, adapter.summary))),
        Some(ProvidersAction::Describe { name }) => describe(named(&name)?, as_json),
        Some(ProvidersAction::Sizes(arguments)) => {
            super::sizes::sizes(named(&arguments.name)?, &arguments, as_json, &project()?)
        }
    }
}

fn describe(adapter: &Adapter, as_json: bool) -> Result<()> {
    let mut facts = facts(adapter);
    if as_json {
        let setting = |it: &&Setting| json!({ "key": it.key, "flag": it.flag, "variable": it.variable, "default": it.default, "help": it.help });
        facts["settings"] = adapter.settings.iter().map(setting).collect();
        let flag = |it: &&Setting| {
            Some(
                json!({ "name": it.flag?, "default": it.default, "usage": it.help, "creationOnly": it.reach == Reach::Creation }),
            )
        };
        facts["providerFlags"] = adapter.settings.iter().filter_map(flag).collect();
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
