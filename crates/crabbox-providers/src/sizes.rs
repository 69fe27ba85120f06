//! The sizes that a provider offers, and which of them the settings choose.

use std::collections::BTreeMap;

use crabbox_core::settings::{Setting, Settings};
use crabbox_core::{ErrorKind, Result};
use serde::{Deserialize, Serialize};

use crate::machine::{CLASS, TYPE, asked_type};

/// For an adapter with a live catalogue, and a setting of its own that names a size in it.
pub struct Sizing {
    pub size: &'static Setting,
    pub region: &'static Setting,
    pub classes: &'static [Class],
}

pub struct Class {
    pub name: &'static str,
    pub server_type: &'static str,
    pub vcpu: u32,
    pub ram_gb: u32,
}

#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Size {
    pub name: String,
    pub vcpu: u64,
    pub ram_gb: u64,
    pub disk_gb: u64,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub gpu: Option<Gpu>,
    /// Where it can be had just now.
    pub regions: Vec<String>,
    pub price_per_hour_micro: u64,
    #[serde(rename = "transferGiBPerMonth", skip_serializing_if = "Option::is_none")]
    pub transfer_gib_per_month: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub estimated_snapshot_gb: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub default_image: Option<String>,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub provider_metadata: BTreeMap<String, String>,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Gpu {
    pub label: String,
    pub vram_gb: u64,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub scratch_disk_gb: Option<u64>,
}

impl Sizing {
    /// `--type`, then the adapter's own setting, a configured type, a class that is given, and the default size.
    pub fn effective_type(&self, settings: &Settings) -> Result<String> {
        let own = settings.text(self.size)?.unwrap_or_default();
        let class = settings.text(&CLASS)?.unwrap_or_default();
        Ok(match asked_type(settings)? {
            Some(asked) if settings.is_flag(&TYPE) || !settings.is_given(self.size) => asked,
            _ if settings.is_given(self.size) || !settings.is_given(&CLASS) => own,
            _ => {
                let unknown = || {
                    let names = Vec::from_iter(self.classes.iter().map(|class| class.name)).join(", ");
                    let error = ErrorKind::Usage.error(format!("there is no class {class:?}"));
                    error.hint(format!("pass --type, or --class with one of {names}"))
                };
                self.classes
                    .iter()
                    .find(|it| it.name.eq_ignore_ascii_case(class))
                    .ok_or_else(unknown)?
                    .server_type
            }
        }
        .into())
    }
}
