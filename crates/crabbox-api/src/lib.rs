//! The coordinator's `/v1` contract and its client, and the HTTP that every client of ours shares.

/// A JSON object. Any field may be missing, and those after the semicolon are left out when they have no value.
macro_rules! wire {
    ($(#[$meta:meta])* $name:ident {
        $($(#[$about:meta])* $field:ident: $kind:ty),* $(,)?
        $(; $($(#[$note:meta])* $optional:ident: $inner:ty),* $(,)?)?
    }) => {
        $(#[$meta])*
        #[derive(Clone, Debug, Default, PartialEq, serde::Serialize, serde::Deserialize, schemars::JsonSchema)]
        #[serde(default, rename_all = "camelCase")]
        pub struct $name {
            $($(#[$about])* pub $field: $kind,)*
            $($($(#[$note])* #[serde(skip_serializing_if = "Option::is_none")] pub $optional: Option<$inner>,)*)?
        }
    };
}

pub mod account;
mod client;
pub mod http;
pub mod lease;
pub mod run;
mod time;

pub use client::{Client, Credentials, Failure, Sender, git_email};
pub use time::Time;

/// Go gives `null` for an empty list or object, so that counts as missing.
pub fn parse<T: serde::de::DeserializeOwned>(json: &[u8]) -> serde_json::Result<T> {
    fn drop_nulls(value: &mut serde_json::Value) {
        value.as_array_mut().into_iter().flatten().for_each(drop_nulls);
        if let Some(fields) = value.as_object_mut() {
            fields.retain(|_, value| !value.is_null());
            fields.values_mut().for_each(drop_nulls);
        }
    }
    let mut value = serde_json::from_slice(json)?;
    drop_nulls(&mut value);
    serde_json::from_value(value)
}
