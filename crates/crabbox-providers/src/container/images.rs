//! A container's native checkpoint is a commit, under a tag that has the checkpoint's id.

use std::path::Path;

use crabbox_core::settings::Setting;
use crabbox_core::{Context, ErrorKind, Result, id};
use serde_json::Value;

use super::{Engine, IMAGE, RUNTIME, USER, WORK_ROOT};
use crate::contract::Identity;
use crate::images::{Images, Native, Presence, Progress, Saving};
use crate::program::{CREATE_TIMEOUT, Call};

const RECORDED: [(&str, &Setting); 3] =
    [("runtime", &RUNTIME), ("container_user", &USER), ("container_work_root", &WORK_ROOT)];

pub(super) fn fork(native: &Native) -> Vec<(&'static Setting, String)> {
    let recorded = RECORDED.into_iter().map(|(name, setting)| (setting, native.fact(name).into()));
    recorded.chain([(&IMAGE, native.image_id.clone())]).collect()
}

impl Images for Engine {
    fn plan(&self, saving: &Saving) -> Result<Native> {
        let mounts = self.call(["container", "inspect", "--format={{json .Mounts}}", &saving.lease.cloud_id]);
        let mounts: Option<Vec<Value>> = serde_json::from_slice(&mounts.output()?)
            .context(ErrorKind::Provider, || "read the container's mounts")?;
        let (workdir, mounts) = (Path::new(saving.workdir), mounts.unwrap_or_default());
        let mut mounts = mounts.iter().filter_map(|mount| mount["Destination"].as_str());
        if let Some(mount) = mounts.find(|it| workdir.starts_with(it) || Path::new(it).starts_with(workdir)) {
            let cause = format!("a commit would lack {}, since {mount} is a mount", saving.workdir);
            return Err(ErrorKind::Usage.error(cause).hint("pass --mode archive"));
        }
        let unique = id::fingerprint(&[saving.checkpoint_id.as_bytes()]);
        let name = id::slug(if saving.name.is_empty() { &saving.lease.slug } else { saving.name });
        let name = format!("crabbox-checkpoint-{name}-{unique}");
        let mut native = Native { kind: "docker-commit".into(), name, ..Native::default() };
        let values = [&self.route.runtime, self.route.user.as_deref().unwrap_or_default(), &self.work_root];
        RECORDED.iter().zip(values).for_each(|((name, _), value)| native.note(name, value));
        Ok(native)
    }

    fn save(&self, lease: &Identity, planned: &Native) -> Result<()> {
        // Or else a container that somebody makes from it by hand would pass for the lease's.
        let blanked = lease.labels.0.keys().map(|name| format!("--change=LABEL {name}=\"\""));
        let words = ["commit".into()]
            .into_iter()
            .chain(blanked)
            .chain([lease.cloud_id.clone(), planned.name.clone()]);
        Call { timeout: CREATE_TIMEOUT, ..self.call(words) }.output().map(drop)
    }

    fn find(&self, native: &Native) -> Result<Presence> {
        let filter = format!("--filter=reference={}", native.name);
        let listing = self.call(["images", "--quiet", "--no-trunc", &filter]).output()?;
        let Some(found) = String::from_utf8_lossy(&listing).split_whitespace().next().map(String::from)
        else {
            return Ok(Presence::Absent);
        };
        if !native.image_id.is_empty() && found != native.image_id {
            let error =
                ErrorKind::NotFound.error(format!("the tag {} is another image's by now", native.name));
            return Err(
                error.hint(format!("give it back to {}, or delete with --local-only", native.image_id))
            );
        }
        let native = Native { image_id: found, state: "available".into(), ..native.clone() };
        Ok(Presence::Present(native.into(), Progress::Ready))
    }

    /// Not by force, with which podman removes the forks too.
    fn remove(&self, native: &Native) -> Result<()> {
        let removed = self.call(["rmi", "--", &native.name]).output();
        removed.map(drop).map_err(|error| error.hint("stop its forks first, if it has any"))
    }
}
