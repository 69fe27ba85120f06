//! The live catalogue, which alone says what can be had and at what price.

use std::collections::BTreeMap;

use crabbox_core::money::Micros;
use crabbox_core::{ErrorKind, Result};
use serde::Deserialize;
use serde_json::Value;

use super::cli::{Cli, or_default};
use super::{REGION, SIZE};
use crate::sizes::{Class, Gpu, Size, Sizing};

const fn class(name: &'static str, server_type: &'static str, vcpu: u32, ram_gb: u32) -> Class {
    Class { name, server_type, vcpu, ram_gb }
}

pub(super) static SIZING: Sizing = Sizing {
    size: &SIZE,
    region: &REGION,
    classes: &[
        class("tiny", "large", 2, 4),
        class("small", "xl", 4, 8),
        class("standard", "xxl", 8, 16),
        class("fast", "xxxl", 16, 64),
        class("large", "4xl", 32, 128),
        class("beast", "5xl", 48, 192),
    ],
};

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Row {
    size: String,
    vcpu: u64,
    ram_gb: u64,
    disk_gb: u64,
    gpu: Option<Gpu>,
    #[serde(default, deserialize_with = "or_default")]
    regions: Vec<String>,
    price_per_hour_micro: u64,
    transfer_gib_per_month: Option<u64>,
    estimated_snapshot_gb: Option<u64>,
    default_image: Option<String>,
    #[serde(flatten)]
    others: BTreeMap<String, Value>,
}

pub(super) fn read(cli: &Cli) -> Result<Vec<Size>> {
    let size = |row: Row| Size {
        name: row.size,
        vcpu: row.vcpu,
        ram_gb: row.ram_gb,
        disk_gb: row.disk_gb,
        gpu: row.gpu,
        regions: row.regions,
        price_per_hour_micro: row.price_per_hour_micro,
        transfer_gib_per_month: row.transfer_gib_per_month,
        estimated_snapshot_gb: row.estimated_snapshot_gb,
        default_image: row.default_image,
        provider_metadata: row
            .others
            .into_iter()
            .map(|(name, value)| (name, crate::text_of(&value)))
            .collect(),
    };
    Ok(cli.read::<Vec<Row>>(&["sizes", "--all"])?.into_iter().map(size).collect())
}

/// Fails unless the size is on offer in the region.
pub(super) fn price(sizes: Vec<Size>, name: &str, region: &str) -> Result<Micros> {
    let cause = match sizes.into_iter().find(|size| size.name == name) {
        Some(size) if size.regions.iter().any(|it| it == region) => {
            return Ok(Micros(size.price_per_hour_micro));
        }
        Some(size) if size.regions.is_empty() => {
            format!("the size {name} is not available in any region just now")
        }
        Some(size) => format!(
            "the size {name} is not available in the region {region}, only in {}",
            size.regions.join(", ")
        ),
        None => format!("Machine0 has no size {name:?}"),
    };
    Err(ErrorKind::Usage.error(cause).hint("`crabbox providers sizes machine0` shows what is on offer"))
}
