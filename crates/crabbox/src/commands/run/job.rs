//! From the arguments and settings to what the link is asked to do.

use std::env;
use std::ffi::OsString;
use std::os::unix::ffi::OsStrExt;

use crabbox_core::{Result, id};
use crabbox_leases::Held;
use crabbox_link::{Job, Place, Sync, Task};
use crabbox_sync::Options;

use crate::args::Run;
use crate::config::keys;
use crate::project::Project;

/// The folder in which the helpers are.
pub fn helpers() -> Option<OsString> {
    let program = env::current_exe().and_then(|program| program.canonicalize()).ok()?;
    Some(program.parent()?.into())
}

pub fn place(project: &Project, held: &Held) -> Place {
    let (lease_id, transport, work_root) =
        (held.claim.lease_id.clone(), held.transport.clone(), held.work_root.clone());
    let checkout = project.tree().as_os_str();
    // A machine that was made for the lease keeps its disk when its address changes.
    let host = if held.claim.is_managed() { "" } else { transport.name() };
    let key = id::fingerprint(&[checkout.as_bytes(), host.as_bytes(), work_root.as_bytes()]);
    Place {
        checkout: checkout.into(),
        helpers: helpers().filter(|_| project.settings.switch(&keys::HELPER)),
        cache: crabbox_link::cache_folder(&project.folders.cache, &lease_id).join(key).into(),
        lease_id,
        transport,
        work_root,
    }
}

pub fn job(project: &Project, run_id: &str, task: Task) -> Job {
    let [queue_timeout, sync_timeout] =
        [&keys::QUEUE_TIMEOUT, &keys::SYNC_TIMEOUT].map(|key| project.settings.duration(key));
    Job { run_id: run_id.into(), queue_timeout, sync_timeout, task }
}

pub fn sync(arguments: &Run, project: &Project) -> Result<Box<Sync>> {
    let settings = &project.settings;
    Ok(Box::new(Sync {
        rules: project.rules()?,
        options: Options {
            delete: settings.switch(&keys::DELETE),
            checksum: settings.switch(&keys::CHECKSUM),
            git: settings.switch(&keys::GIT_SEED),
            base_ref: settings.text(&keys::BASE_REF)?.map(String::from),
        },
        limits: project.limits(),
        discard: arguments.full_resync,
        remember: settings.switch(&keys::FINGERPRINT),
    }))
}
