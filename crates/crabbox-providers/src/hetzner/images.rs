//! A server's native checkpoint is a snapshot, known by a label until Hetzner has shown its id.

use std::time::Duration;

use crabbox_core::labels::Labels;
use crabbox_core::settings::Setting;
use crabbox_core::{ErrorKind, Result, id};
use serde_json::json;

use super::api::{self, text, unreadable};
use super::{IMAGE, LOCATION, Project};
use crate::WORK_ROOT;
use crate::contract::Identity;
use crate::images::{Images, Native, Presence, Progress, Saving};
use crate::ssh::SSH_USER;

/// A checkpoint's id can be too long for a label, and can be used again for another server.
const MARK: &str = "checkpoint_mark";

pub(super) fn fork(native: &Native) -> Vec<(&'static Setting, String)> {
    vec![
        (&IMAGE, native.image_id.clone()),
        (&LOCATION, native.region.clone()),
        (&SSH_USER, native.fact("ssh_user").into()),
        (&WORK_ROOT, native.fact("work_root").into()),
    ]
}

impl Images for Project {
    fn plan(&self, saving: &Saving) -> Result<Native> {
        let mark = id::fingerprint(&[saving.checkpoint_id.as_bytes(), saving.lease.cloud_id.as_bytes()]);
        let name = id::slug(if saving.name.is_empty() { &saving.lease.slug } else { saving.name });
        let mut native = Native {
            kind: "hetzner-snapshot".into(),
            name: format!("crabbox-checkpoint-{name}-{mark}"),
            region: text(&saving.machine.metadata["location"]),
            ..Native::default()
        };
        native.note(MARK, mark);
        native.note("checkpoint", Labels::plain(saving.checkpoint_id));
        native.note("ssh_user", &self.bootstrap.user);
        native.note("work_root", &self.bootstrap.work_root);
        Ok(native)
    }

    fn save(&self, lease: &Identity, planned: &Native) -> Result<()> {
        let labels = json!({
            "crabbox": "true", "created_by": "crabbox", "lease": lease.lease_id,
            "checkpoint": planned.fact("checkpoint"), MARK: planned.fact(MARK),
        });
        let body = json!({ "type": "snapshot", "description": planned.name, "labels": labels });
        let path = api::path("servers", &lease.cloud_id)? + "/actions/create_image";
        Ok(self.api.call("POST", &path, Some(&body)).map(drop)?)
    }

    fn find(&self, native: &Native) -> Result<Presence> {
        let found = if native.image_id.is_empty() {
            let selector = format!("{MARK}={}", native.fact(MARK));
            self.api.all("images", &[("type", "snapshot"), ("label_selector", &selector)])?.pop()
        } else {
            let answer = self.api.if_present("GET", &api::path("images", &native.image_id)?)?;
            answer.map(|answer| answer["image"].clone())
        };
        let Some(image) = found.filter(|image| image["deleted"].is_null()) else {
            return Ok(Presence::Absent);
        };
        let image_id = image["id"].as_u64().ok_or_else(|| unreadable("a snapshot"))?.to_string();
        if image["type"] != "snapshot" || image["labels"][MARK] != native.fact(MARK) {
            let error =
                ErrorKind::NotFound.error(format!("the image {image_id} lacks this checkpoint's label"));
            return Err(error.hint("delete the checkpoint with --local-only, which leaves the image"));
        }
        let mut native = Native { image_id, state: text(&image["status"]), ..native.clone() };
        // The id is enough from here on, and a snapshot outlives the token that stands for the account.
        native.metadata.remove("hetzner_account_id");
        let progress = match native.state.as_str() {
            "available" => Progress::Ready,
            "creating" => Progress::Pending,
            _ => Progress::Failed,
        };
        Ok(Presence::Present(native.into(), progress))
    }

    fn remove(&self, native: &Native) -> Result<()> {
        self.api.if_present("DELETE", &api::path("images", &native.image_id)?).map(drop)
    }

    /// One read each second would be the project's whole quota.
    fn interval(&self) -> Duration {
        Duration::from_secs(5)
    }

    fn copies_live_disk(&self) -> bool {
        true
    }
}
