//! The JSON Schema of a config file, for editors.

use crabbox_core::settings::{Setting, Shape};
use serde_json::{Value, json};

use super::named;
use super::scope::Scope;

pub fn schema() -> Value {
    let mut schema =
        json!({ "$schema": "http://json-schema.org/draft-07/schema#", "title": "Crabbox configuration" });
    describe_scope(&mut schema, &Scope::top());
    schema["definitions"] = json!({
        // YAML reads a bare port or version as a number, and Crabbox takes it as text.
        "text": { "type": ["string", "number", "boolean", "null"] },
        "lacking": { "description": "A key of openclaw/crabbox that this version does not act on" },
    });
    for collection in named::ALL {
        describe_scope(&mut schema["definitions"][collection.key], &Scope::of(collection));
    }
    schema
}

fn reference(name: &str) -> Value {
    json!({ "$ref": format!("#/definitions/{name}") })
}

fn describe_scope(schema: &mut Value, scope: &Scope) {
    for (key, setting) in &scope.fields {
        *property(schema, key) = describe(setting);
    }
    for collection in scope.collections {
        *property(schema, collection.key) = json!({
            "description": collection.help, "type": ["object", "null"], "additionalProperties": reference(collection.key),
        });
    }
    for (key, _) in scope.lacking() {
        *property(schema, key) = reference("lacking");
    }
}

/// The place for a dotted key's schema.
fn property<'a>(schema: &'a mut Value, key: &str) -> &'a mut Value {
    key.split('.').fold(schema, |section, name| {
        if section.get("type").is_none() {
            section["type"] = json!(["object", "null"]);
            section["patternProperties"] = json!({ "^x-": true });
            section["additionalProperties"] = false.into();
        }
        &mut section["properties"][name]
    })
}

fn describe(setting: &Setting) -> Value {
    let mut schema = match setting.shape {
        Shape::Text if !setting.choices.is_empty() => json!({ "enum": setting.choices }),
        Shape::Text => json!({ "type": ["string", "number", "boolean", "null"] }),
        Shape::Switch => json!({ "type": ["boolean", "null"] }),
        Shape::Count => json!({ "type": ["integer", "null"], "minimum": 0 }),
        Shape::Duration => json!({ "type": ["string", "null"], "pattern": "^(0|([0-9.]+ ?[a-zµ]+ ?)*)$" }),
        Shape::List | Shape::GrowingList | Shape::Words => {
            json!({ "type": ["array", "null"], "items": reference("text") })
        }
        Shape::Variables => json!({
            "type": ["object", "null"], "propertyNames": { "pattern": "^[A-Za-z_][A-Za-z0-9_]*$" },
            "additionalProperties": reference("text"),
        }),
        Shape::Json => json!({}),
    };
    schema["description"] = setting.help.into();
    if let Ok(Some(default)) = setting.parse(setting.default) {
        schema["default"] = super::to_json(&default);
    }
    schema
}
