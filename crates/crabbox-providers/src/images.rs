//! What an adapter has to say for native checkpoints. Their order, waits and ownership are the lease engine's.

use std::collections::BTreeMap;
use std::time::Duration;

use crabbox_core::Result;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::contract::{Identity, Machine};

/// A checkpoint's image, as its record holds it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Native {
    #[serde(skip_serializing_if = "String::is_empty")]
    pub provider: String,
    /// Empty until the provider has shown the image.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub image_id: String,
    #[serde(skip_serializing_if = "String::is_empty")]
    pub kind: String,
    #[serde(skip_serializing_if = "String::is_empty")]
    pub name: String,
    #[serde(skip_serializing_if = "String::is_empty")]
    pub state: String,
    #[serde(skip_serializing_if = "String::is_empty")]
    pub region: String,
    #[serde(skip_serializing_if = "String::is_empty")]
    pub resource: String,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub metadata: BTreeMap<String, String>,
    #[serde(flatten)]
    pub others: Map<String, Value>,
}

impl Native {
    /// Empty if it is not set.
    pub fn fact(&self, name: &str) -> &str {
        self.metadata.get(name).map_or("", String::as_str)
    }

    pub fn note(&mut self, name: &str, value: impl ToString) {
        self.metadata.insert(name.into(), value.to_string());
    }
}

pub struct Saving<'a> {
    pub checkpoint_id: &'a str,
    /// Empty for one made from the id.
    pub name: &'a str,
    pub lease: &'a Identity,
    pub machine: &'a Machine,
    /// The folder that the image must hold.
    pub workdir: &'a str,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Progress {
    Pending,
    Ready,
    Failed,
}

pub enum Presence {
    /// The account has no such image.
    Absent,
    /// The image is there, without this checkpoint's version.
    Versionless,
    Present(Box<Native>, Progress),
}

pub trait Images {
    /// Says what the image will be, in such a way that `find` can tell it from any other. It changes nothing.
    fn plan(&self, saving: &Saving) -> Result<Native>;
    fn save(&self, lease: &Identity, planned: &Native) -> Result<()>;
    /// Fails if what is under its name is another's.
    fn find(&self, native: &Native) -> Result<Presence>;
    /// Fails, and does nothing, if that would take more than this checkpoint with it.
    fn remove(&self, native: &Native) -> Result<()>;

    /// Whether removing it removes the whole image, and not only a version.
    fn is_whole(&self, _native: &Native) -> bool {
        true
    }

    /// How often an image that is pending is read, where the provider has no `Pace`.
    fn interval(&self) -> Duration {
        Duration::from_secs(1)
    }

    /// Whether it saves a running machine's disk from outside, and so misses what has not been flushed.
    fn copies_live_disk(&self) -> bool {
        false
    }
}
