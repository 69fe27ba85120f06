//! What an adapter has to say. Waiting, retrying, journalling and ownership are the lease engine's.

use std::collections::BTreeMap;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use crabbox_api::Client;
use crabbox_core::labels::{FLEET, Labels};
use crabbox_core::money::Micros;
use crabbox_core::settings::{Setting, Settings};
use crabbox_core::{ErrorKind, Result, id};
use crabbox_link::{Address, Notice};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::images::{Images, Native};
use crate::sizes::{Size, Sizing};

pub struct Adapter {
    pub name: &'static str,
    pub aliases: &'static [&'static str],
    pub summary: &'static str,
    /// What becomes of a lease that nobody releases, with this machine off.
    pub guarantee: &'static str,
    /// The operating systems that its machines can have, the usual one first.
    pub targets: &'static [&'static str],
    pub features: &'static [Feature],
    pub settings: &'static [&'static Setting],
    /// The variables that choose its account or engine. A claim keeps them, so none may be a secret.
    pub variables: &'static [&'static str],
    /// The claim fields that stand for a setting.
    pub claim_fields: &'static [(&'static str, &'static Setting)],
    /// Giving this setting on the command line or in the environment selects the adapter.
    pub(crate) implied_by: Option<&'static Setting>,
    pub kind: Kind,
    pub rules: Rules,
}

/// What the lease engine must do differently for an adapter.
pub struct Rules {
    /// Its mutations go by name and may not be repeated. Each is noted first, follows a look, and is sent once.
    pub sends_once: bool,
    pub longest_name: Option<usize>,
    /// If set, `cleanup` takes machines that are down, and the others only this long after their idle timeout.
    pub cleanup_grace: Option<Duration>,
    pub sizing: Option<&'static Sizing>,
    /// Another adapter's settings that it reads too.
    pub(crate) borrowed: &'static [&'static Setting],
    /// Set if a coordinator can make its machines.
    pub brokering: Option<&'static Brokering>,
    /// The settings that make a new machine from a native checkpoint.
    pub fork: fn(&Native) -> Vec<(&'static Setting, String)>,
}

/// What a coordinator, and a CLI that asks one, must know of an adapter.
pub struct Brokering {
    /// The fields of a create request that stand for one of its settings.
    pub fields: &'static [(&'static str, &'static Setting)],
    /// The variables that the coordinator lacks for it.
    pub missing: fn() -> Vec<&'static str>,
    /// Fails if one of its other variables cannot be read.
    pub check: fn() -> Result<()>,
    /// Whether a request's field, with this value, reaches what others keep in the account.
    pub needs_admin: fn(&str, &str) -> bool,
    /// A machine is paid for in whole periods of this many seconds.
    pub billing_period: i64,
    /// What an hour of a type is taken to cost if the provider cannot be asked.
    pub usual_price: fn(&str) -> Micros,
}

impl Rules {
    pub(crate) const USUAL: Self = Self {
        sends_once: false,
        longest_name: None,
        cleanup_grace: None,
        sizing: None,
        borrowed: &[],
        brokering: None,
        fork: |_| Vec::new(),
    };
}

pub enum Kind {
    /// The machine is already there, so a lease is only a name for a workspace.
    Standing(fn(&Request) -> Result<Standing>),
    Managed(fn(&Request) -> Result<Box<dyn Provider>>),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Feature {
    /// Commands run with the user's own rights on this machine.
    ThisMachine,
    Ssh,
    /// A create can be repeated for the same lease id, if `Provider::is_idempotent` agrees.
    FixedLeaseId,
    /// A requested slug is used as it is, or refused.
    ExactSlug,
    /// `--class` and `--type` choose the machine, if `Provider::classes` has any.
    Sizes,
    /// `--arch` and `--os` do.
    Platforms,
    PauseResume,
    /// It makes native checkpoints.
    ProviderSnapshot,
}

/// Where this user's files are.
#[derive(Clone, Debug)]
pub struct Folders {
    pub home: PathBuf,
    pub config: PathBuf,
    pub state: PathBuf,
    pub cache: PathBuf,
    /// Holds a folder for each lease's key and host trust.
    pub keys: PathBuf,
}

impl Folders {
    pub fn lease_key(&self, lease_id: &str) -> PathBuf {
        self.keys.join(lease_id).join("id_ed25519")
    }
}

pub struct Request<'a> {
    pub settings: &'a Settings,
    pub folders: &'a Folders,
    pub checkout: &'a Path,
    /// The adapter's variables as a claim has them, in place of this process's.
    pub variables: Option<&'a BTreeMap<String, String>>,
    pub caller: &'a Caller,
}

/// The command on whose behalf a provider is asked.
#[derive(Clone, Default)]
pub struct Caller {
    pub listener: Option<Arc<dyn Fn(Notice) + Send + Sync>>,
    /// When it gives up on a provider that asks for patience.
    pub deadline: Option<Instant>,
    /// The checkout whose config files it has read.
    pub checkout: Option<PathBuf>,
    /// The one that its settings name, if the user has approved that.
    pub coordinator: Option<Client>,
}

impl Caller {
    pub fn notify(&self, notice: Notice) {
        if let Some(listener) = &self.listener {
            listener(notice);
        }
    }
}

pub struct Standing {
    pub lease_id: String,
    pub slug: String,
    pub endpoint: Endpoint,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Endpoint {
    pub address: Address,
    /// Empty for the runner's default.
    pub work_root: String,
    /// Shell text that succeeds once the machine can be used. `None` if it can at once.
    pub ready_check: Option<String>,
    /// Tried in turn if SSH does not answer on the address's own port.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub fallback_ports: Vec<u16>,
}

impl Endpoint {
    /// For a machine that can be used at once.
    pub(crate) fn new(address: Address, work_root: &str) -> Self {
        Self { address, work_root: work_root.into(), ready_check: None, fallback_ports: Vec::new() }
    }
}

/// A lease as its provider is told of it.
#[derive(Clone, Debug, Default)]
pub struct Identity {
    pub lease_id: String,
    pub slug: String,
    /// The machine's immutable id, or empty before that is known.
    pub cloud_id: String,
    /// At a create, `server_type` is the type to make.
    pub labels: Labels,
    /// At a create, the key to let in, if the provider takes one.
    pub public_key: String,
    /// At a create, the host key that the machine is to have, if the provider takes one. Its public half is
    /// the label `ssh_host_key` here, but not on the machine.
    pub private_host_key: String,
    /// For a fixed lease, what `Provider::attempt` gave. Any other machine is refused.
    pub attempt: Option<Value>,
}

impl Identity {
    pub fn name(&self) -> String {
        match self.labels.get(&format!("{}_name", self.labels.get("provider"))) {
            "" => id::resource_name(&self.lease_id, &self.slug),
            name => name.into(),
        }
    }
}

#[derive(Clone, Debug, Default)]
pub struct Machine {
    pub cloud_id: String,
    pub name: String,
    pub status: String,
    pub server_type: String,
    pub labels: Labels,
    /// If the provider has told it already.
    pub endpoint: Option<Endpoint>,
    pub power: Power,
    /// What the provider says is wrong with it.
    pub diagnostic: String,
    /// Whatever else the provider tells, for `inspect`.
    pub metadata: Value,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Power {
    Starting,
    #[default]
    Running,
    Stopping,
    /// It keeps its address, and may go on costing.
    Stopped,
    Suspending,
    /// Only its disk is left.
    Suspended,
    Deleting,
    Failed,
    Unknown,
}

/// For a provider whose machines take a while to start, and can be stopped.
#[derive(Clone, Copy)]
pub struct Pace {
    /// How long any one change of state may take.
    pub timeout: Duration,
    pub interval: Duration,
    /// Whether releasing a lease suspends its machine, in place of deleting it.
    pub suspends: bool,
}

pub trait Provider: Send + Sync {
    /// Names the account or engine. Absence from another one proves nothing.
    fn scope(&self) -> Result<String>;
    /// Fails with `ResultUnknown` if it may have worked, `HalfMade` if it has not but a machine may appear,
    /// and `NoCapacity` if another type is worth a try.
    fn create(&self, lease: &Identity) -> Result<Machine>;
    fn list(&self) -> Result<Vec<Machine>>;
    /// How to log in to a machine that is running. It may fetch a key.
    fn endpoint(&self, lease: &Identity, machine: &Machine) -> Result<Endpoint>;
    /// Deletes the machine with the lease's cloud id, and no other.
    fn delete(&self, lease: &Identity) -> Result<()>;
    /// Says in a line that it works, or fails with what is missing.
    fn check(&self) -> Result<String>;

    /// Set if it only asks a coordinator, which chooses the type and sees to the deletion.
    fn coordinator(&self) -> Option<&Client> {
        None
    }

    /// `None` only if the provider has answered, and has no such machine.
    fn find(&self, lease: &Identity) -> Result<Option<Machine>> {
        self.pick(lease, self.list()?)
    }

    /// The lease's machine among these.
    fn pick(&self, lease: &Identity, machines: Vec<Machine>) -> Result<Option<Machine>> {
        Ok(machines.into_iter().find(|machine| match lease.cloud_id.as_str() {
            "" if machine.labels.get(FLEET) != lease.labels.get(FLEET) => false,
            "" => {
                machine.labels.get("lease") == lease.lease_id
                    || (machine.labels.get("lease").is_empty() && machine.name == lease.name())
            }
            cloud_id => machine.cloud_id == cloud_id,
        }))
    }

    /// Refuses a new lease whose machine could not be told from one that is there already.
    fn admit(&self, _lease: &Identity) -> Result<()> {
        Ok(())
    }

    /// The machine that a user means by the provider's own name or id for it.
    fn named(&self, _name: &str) -> Result<Option<Machine>> {
        Ok(None)
    }

    /// Reads a machine that is known to be there, as cheaply as may be.
    fn poll(&self, lease: &Identity) -> Result<Machine> {
        let gone = || ErrorKind::NotFound.error(format!("the machine of lease {} is gone", lease.lease_id));
        self.find(lease)?.ok_or_else(gone)
    }

    fn pace(&self) -> Option<Pace> {
        None
    }

    /// Asks for a machine to be running, stopped or suspended, and does not wait.
    fn switch(&self, _lease: &Identity, _wanted: Power) -> Result<()> {
        Err(ErrorKind::Usage.error("this provider cannot stop or start a machine"))
    }

    /// Exactly what a create of this type would ask for, beside the name.
    fn attempt(&self, _server_type: &str) -> Value {
        Value::Null
    }

    /// Names the account that it is logged in to, where `scope` cannot.
    fn account(&self) -> Result<Option<String>> {
        Ok(None)
    }

    /// Its catalogue as it is now.
    fn sizes(&self) -> Result<Vec<Size>> {
        Ok(Vec::new())
    }

    fn images(&self) -> Option<&dyn Images> {
        None
    }

    fn touch(&self, _lease: &Identity) -> Result<()> {
        Ok(())
    }

    /// Removes what a create has made beside the machine, once that is gone other than by a `delete` that worked.
    fn sweep(&self, _lease: &Identity) -> Result<()> {
        Ok(())
    }

    /// The provider's own housekeeping.
    fn tidy(&self, _is_dry_run: bool) -> Result<()> {
        Ok(())
    }

    /// Each class with its machine types, best first.
    fn classes(&self) -> BTreeMap<String, Vec<String>> {
        BTreeMap::new()
    }

    /// Asked just before a create, so it may refuse a type that is not on offer.
    fn hourly_price(&self, _server_type: &str) -> Result<Option<Micros>> {
        Ok(None)
    }

    /// Whether each lease gets an SSH key of its own, at `Folders::lease_key`.
    fn takes_key(&self) -> bool {
        false
    }

    /// Whether each machine gets a host key from us, so that not even the first login is taken on trust.
    fn takes_host_key(&self) -> bool {
        false
    }

    fn is_idempotent(&self) -> bool {
        true
    }
}

impl Request<'_> {
    pub fn variables(&self, adapter: &Adapter) -> BTreeMap<String, String> {
        let own =
            adapter.variables.iter().filter_map(|name| Some((name.to_string(), std::env::var(name).ok()?)));
        self.variables.map_or_else(|| own.collect(), Clone::clone)
    }

    pub(crate) fn checkout_fingerprint(&self) -> String {
        id::fingerprint(&[self.checkout.as_os_str().as_bytes()])
    }

    /// A path on this machine: from the home folder after `~/`, and else from the checkout.
    pub(crate) fn path(&self, setting: &Setting) -> Result<Option<PathBuf>> {
        let resolve = |text: &str| match Path::new(text).strip_prefix("~") {
            Ok(rest) => self.folders.home.join(rest),
            Err(_) => self.checkout.join(text),
        };
        Ok(self.settings.text(setting)?.map(resolve))
    }
}
