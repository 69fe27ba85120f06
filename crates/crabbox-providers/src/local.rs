//! A workspace of its own on this machine. It is no security boundary.

use crabbox_core::settings::{Setting, Shape};
use crabbox_core::{ErrorKind, Result};
use crabbox_link::Transport;

use crate::{Adapter, Lease, Request};

pub static WORK_ROOT: Setting = Setting::new(
    "local.workRoot",
    Shape::Text,
    "The folder that holds local workspaces, in place of `workspaces` in the cache folder",
)
.variable("CRABBOX_LOCAL_WORK_ROOT")
.needs_trust(|_| true);

pub static ADAPTER: Adapter = Adapter {
    name: "local",
    aliases: &[],
    settings: &[&WORK_ROOT],
    implied_by: None,
    is_this_machine: true,
    resolve,
};

fn resolve(request: &Request) -> Result<Lease> {
    let work_root = request.path(&WORK_ROOT)?.unwrap_or(request.folders.cache.join("workspaces"));
    let work_root = work_root.into_os_string().into_string().map_err(|path| {
        ErrorKind::Usage.error(format!("{} is not UTF-8", path.display())).hint("set local.workRoot")
    })?;
    Ok(Lease {
        id: format!("local_{}", request.checkout_fingerprint()),
        slug: "local".into(),
        transport: Transport::Local,
        work_root,
        details: Vec::new(),
    })
}
