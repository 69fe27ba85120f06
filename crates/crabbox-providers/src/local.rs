//! A workspace of its own on this machine. It is no security boundary.

use crabbox_core::settings::{Setting, Shape};
use crabbox_core::{ErrorKind, Result};
use crabbox_link::Address;

use crate::contract::{Adapter, Endpoint, Feature, Kind, Request, Rules, Standing};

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
    summary: "A workspace on this machine, which is no security boundary",
    guarantee: "There is no machine to end, and the workspace stays",
    targets: &[std::env::consts::OS],
    features: &[Feature::ThisMachine],
    settings: &[&WORK_ROOT],
    variables: &[],
    claim_fields: &[],
    implied_by: None,
    kind: Kind::Standing(resolve),
    rules: Rules::USUAL,
};

fn resolve(request: &Request) -> Result<Standing> {
    let work_root = request.path(&WORK_ROOT)?.unwrap_or(request.folders.cache.join("workspaces"));
    let work_root = work_root.into_os_string().into_string().map_err(|path| {
        ErrorKind::Usage.error(format!("{} is not UTF-8", path.display())).hint("set local.workRoot")
    })?;
    let endpoint = Endpoint::new(Address::Local, &work_root);
    Ok(Standing {
        lease_id: format!("local_{}", request.checkout_fingerprint()),
        slug: "local".into(),
        endpoint,
    })
}
