//! A native checkpoint is one version of a named image, told from the others by its metadata.

use std::collections::BTreeMap;

use crabbox_core::settings::Setting;
use crabbox_core::{Error, ErrorKind, Result};
use serde::Deserialize;
use serde_json::value::RawValue;
use serde_json::{Value, json};

use super::cli::or_default;
use super::{IMAGE, IMAGE_VERSION, Machine0, REGION};
use crate::contract::Identity;
use crate::images::{Images, Native, Presence, Progress, Saving};

const ID: &str = "machine0_image_id";
const VERSION: &str = "machine0_image_version";
const IS_NEW: &str = "machine0_created_image";
/// The version's status when its snapshot was first seen ready.
const SAVED_AS: &str = "machine0_saved_as";
/// What the version carries, and what the record calls that.
const TAGS: [(&str, &str); 4] = [
    ("crabbox_checkpoint", "crabbox_checkpoint"),
    ("crabbox_lease", "crabbox_lease"),
    ("crabbox_source", "machine0_source_machine"),
    // A retirement's id can be used again, and an earlier save can come late.
    ("crabbox_attempt", "crabbox_attempt"),
];

#[derive(Deserialize)]
struct Image {
    id: String,
    name: String,
}

#[derive(Deserialize)]
struct Details {
    image: Image,
    #[serde(default, deserialize_with = "or_default")]
    versions: Vec<Version>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Version {
    version: u64,
    #[serde(deserialize_with = "or_default")]
    status: String,
    #[serde(deserialize_with = "or_default")]
    display_status: String,
    #[serde(deserialize_with = "or_default")]
    snapshot_status: String,
    #[serde(deserialize_with = "or_default")]
    metadata: BTreeMap<String, Value>,
    // Fractions, which stay as they are written.
    price_per_hour: Option<Box<RawValue>>,
    total_cost: Option<Box<RawValue>>,
    version_snapshot_storage_cost: Option<Box<RawValue>>,
}

impl Version {
    fn is_of(&self, native: &Native) -> bool {
        let has = |(tag, fact): &(&str, &str)| {
            self.metadata.get(*tag).and_then(Value::as_str).unwrap_or_default() == native.fact(fact)
        };
        TAGS.iter().all(has)
    }

    /// Being a draft says nothing of the snapshot.
    fn progress(&self) -> Progress {
        let states =
            [&self.status, &self.display_status, &self.snapshot_status].map(|it| it.to_ascii_uppercase());
        match states.iter().any(|state| ["ERRORED", "ERROR", "FAILED", "UNAVAILABLE"].contains(&&**state)) {
            true => Progress::Failed,
            false if states[2] == "READY" => Progress::Ready,
            false => Progress::Pending,
        }
    }
}

pub(super) fn fork(native: &Native) -> Vec<(&'static Setting, String)> {
    vec![
        (&IMAGE, native.name.clone()),
        (&IMAGE_VERSION, native.fact(VERSION).into()),
        (&REGION, native.region.clone()),
    ]
}

fn foreign(native: &Native, what: &str) -> Error {
    let error = ErrorKind::Usage.error(format!("the image {} {what}", native.name));
    error.hint(format!(
        "look at it with `machine0 images get {}`; --local-only drops only the record",
        native.name
    ))
}

impl Machine0 {
    fn image(&self, native: &Native) -> Result<Option<Details>> {
        let (rows, id): (Vec<Image>, _) = (self.cli.read(&["images", "ls"])?, native.fact(ID));
        let row = match Vec::from_iter(rows.iter().filter(|row| row.name == native.name || row.id == id))[..]
        {
            [] => return Ok(None),
            [row] if row.name == native.name && (id.is_empty() || row.id == id) => row,
            _ => return Err(foreign(native, "is not the one that was recorded")),
        };
        let details: Details = self.cli.read(&["images", "get", &row.name])?;
        let is_same = (&details.image.id, &details.image.name) == (&row.id, &row.name);
        is_same.then_some(Some(details)).ok_or_else(|| foreign(native, "was replaced while it was read"))
    }

    /// This checkpoint's version of it.
    fn version<'a>(native: &Native, details: &'a Details) -> Result<Option<&'a Version>> {
        let is_meant = |it: &&Version| match native.fact(VERSION) {
            "" => it.is_of(native),
            number => it.version.to_string() == number,
        };
        match Vec::from_iter(details.versions.iter().filter(is_meant))[..] {
            [] => Ok(None),
            [version] if version.is_of(native) && version.version > 0 => Ok(Some(version)),
            _ => Err(foreign(native, "has no single version with this checkpoint's metadata")),
        }
    }
}

impl Images for Machine0 {
    fn plan(&self, &Saving { checkpoint_id, name, lease, machine, .. }: &Saving) -> Result<Native> {
        if name.starts_with('-') {
            return Err(ErrorKind::Usage
                .error(format!("{name:?} cannot name an image"))
                .hint("leave the dash out"));
        }
        let mut native = Native {
            kind: "machine0-image".into(),
            name: if name.is_empty() { checkpoint_id.replacen("chk_", "crabbox-", 1) } else { name.into() },
            region: machine.labels.get("region").into(),
            ..Native::default()
        };
        let is_new = self.image(&native)?.is_none();
        TAGS.iter()
            .zip([checkpoint_id, &lease.lease_id, &lease.cloud_id, &format!("{:016x}", fastrand::u64(..))])
            .for_each(|(tag, it)| native.note(tag.1, it));
        native.note("machine0_image_name", native.name.clone());
        native.note(IS_NEW, is_new);
        Ok(native)
    }

    fn save(&self, lease: &Identity, planned: &Native) -> Result<()> {
        let metadata = json!(BTreeMap::from(TAGS.map(|(tag, fact)| (tag, planned.fact(fact))))).to_string();
        self.cli.send(&["images", "save", &lease.name(), &planned.name, "--metadata", &metadata])
    }

    fn find(&self, native: &Native) -> Result<Presence> {
        let Some(details) = self.image(native)? else { return Ok(Presence::Absent) };
        let Some(version) = Self::version(native, &details)? else { return Ok(Presence::Versionless) };
        let state = [&version.display_status, &version.status].into_iter().find(|state| !state.is_empty());
        let mut found = Native {
            image_id: format!("{}@v{}", details.image.id, version.version),
            resource: details.image.id.clone(),
            state: state.map_or("unknown".into(), Clone::clone),
            ..native.clone()
        };
        if native.fact(VERSION).is_empty() && details.versions.iter().any(|it| it.version < version.version) {
            found.note(IS_NEW, false);
        }
        if version.progress() == Progress::Ready && native.fact(SAVED_AS).is_empty() {
            found.note(SAVED_AS, &version.status);
        }
        found.note(ID, &details.image.id);
        found.note(VERSION, version.version);
        for (name, amount) in [
            ("machine0_price_per_hour", &version.price_per_hour),
            ("machine0_total_cost", &version.total_cost),
            ("machine0_version_snapshot_storage_cost", &version.version_snapshot_storage_cost),
        ] {
            amount.iter().for_each(|amount| found.note(name, amount.get().trim_matches('"')));
        }
        Ok(Presence::Present(found.into(), version.progress()))
    }

    fn is_whole(&self, native: &Native) -> bool {
        native.fact(IS_NEW) == "true"
    }

    fn remove(&self, native: &Native) -> Result<()> {
        let details = self.image(native)?.ok_or_else(|| foreign(native, "has just gone"))?;
        let version =
            Self::version(native, &details)?.ok_or_else(|| foreign(native, "has just lost this version"))?;
        match (self.is_whole(native), details.versions.len()) {
            (true, 1) => self.cli.send(&["images", "rm", &native.name, "--yes"]),
            (true, _) => Err(foreign(native, "has other versions by now, which deleting it would erase")),
            _ if native.fact(SAVED_AS) == "DRAFT" && version.status == "ACTIVE" => {
                Err(foreign(native, "has this version as its active one by now"))
            }
            (false, _) => self.cli.send(&[
                "images",
                "versions",
                "rm",
                &native.name,
                &version.version.to_string(),
                "--yes",
            ]),
        }
    }
}
