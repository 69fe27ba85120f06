//! `{{name}}` placeholders. A value is put in once, and never read as a template itself.

use crabbox_core::{ErrorKind, Result};
use serde_json::Value;

/// What placeholders stand for. A dot steps into an object.
pub(super) struct Values {
    pub known: Value,
    /// Whether `resourceName` was made from the environment.
    pub name_is_from_env: bool,
}

pub(super) fn uses_env(template: &str) -> bool {
    template.split("{{").skip(1).any(|rest| rest.trim_start().starts_with("env."))
}

impl Values {
    /// The environment holds secrets, so it may be used only where `opt_in` is `None` or turned on.
    pub fn fill(&self, template: &str, opt_in: Option<(&str, bool)>) -> Result<String> {
        let refuse = |cause: String| ErrorKind::Usage.error(format!("the template {template:?} {cause}"));
        let (mut filled, mut rest) = (String::new(), template);
        while let Some((before, after)) = rest.split_once("{{") {
            let (name, after) = after.split_once("}}").ok_or_else(|| refuse("lacks a closing }}".into()))?;
            let (name, variable) = (name.trim(), name.trim().strip_prefix("env."));
            if let Some((key, false)) =
                opt_in.filter(|_| variable.is_some() || (name == "resourceName" && self.name_is_from_env))
            {
                let hint = format!("pass a secret through `env:`; for any other value, set {key}: true");
                return Err(refuse("would show a variable to other processes".into()).hint(hint));
            }
            let value = match variable {
                Some(variable) => std::env::var(variable).ok().map(Value::String),
                None => name.split('.').try_fold(&self.known, |value, step| value.get(step)).cloned(),
            };
            filled += before;
            match value {
                Some(Value::String(text)) => filled += &text,
                Some(scalar @ (Value::Bool(_) | Value::Number(_))) => filled += &scalar.to_string(),
                _ => {
                    return Err(refuse(format!("names {name}, which has no value"))
                        .hint("set it, or correct the name"));
                }
            }
            rest = after;
        }
        Ok(filled + rest)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_value_stays_text_and_the_environment_needs_leave() {
        let values = Values {
            known: serde_json::json!({ "slug": "{{env.PATH}}", "config": { "n": 2 } }),
            name_is_from_env: false,
        };
        assert_eq!(values.fill("a-{{ slug }}-{{config.n}}", Some(("x", false))).unwrap(), "a-{{env.PATH}}-2");
        assert!(values.fill("{{env.PATH}}", None).is_ok());
        for template in ["{{env.PATH}}", "{{config}}", "{{absent}}", "{{slug"] {
            assert!(values.fill(template, Some(("x", false))).is_err(), "{template}");
        }
    }
}
