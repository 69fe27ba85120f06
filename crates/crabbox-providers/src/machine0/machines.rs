//! Reading machines. The UUID is what a machine is, and its name only where the CLI finds it.

use crabbox_core::labels::Labels;
use crabbox_core::{Error, ErrorKind, Result};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use super::Machine0;
use super::cli::or_default;
use super::keys::Key;
use crate::contract::{Identity, Machine, Power};

pub(super) const NAME: &str = "machine0_name";
/// The fields that `inspect` shows, with their names there if those differ.
const SHOWN: [(&str, &str); 9] = [
    ("url", ""),
    ("vcpu", ""),
    ("ram", ""),
    ("disk", ""),
    ("provider", ""),
    ("distribution", ""),
    ("ageMinutes", ""),
    ("totalCost", "totalCostMicro"),
    ("pricePerHour", "pricePerHourMicro"),
];

/// What `machine0 new` is asked for.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct Attempt {
    pub size: String,
    pub region: String,
    pub image: String,
    pub image_version: u64,
    pub key: String,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct Vm {
    id: String,
    pub name: String,
    status: String,
    #[serde(deserialize_with = "or_default")]
    ip: String,
    #[serde(deserialize_with = "or_default")]
    size: String,
    #[serde(deserialize_with = "or_default")]
    region: String,
    #[serde(deserialize_with = "or_default")]
    image: String,
    #[serde(deserialize_with = "or_default")]
    image_version: u64,
    #[serde(rename = "defaultSSHUsername", deserialize_with = "or_default")]
    user: String,
    key: Option<Key>,
    #[serde(flatten)]
    others: Map<String, Value>,
}

pub(super) fn is_uuid(text: &str) -> bool {
    let is_hex = |part: &str| part.bytes().all(|byte| byte.is_ascii_hexdigit());
    text.split('-').map(str::len).eq([8, 4, 4, 4, 12]) && text.split('-').all(is_hex)
}

pub(super) fn is_machine_name(text: &str) -> bool {
    let is_plain = |byte: u8| byte.is_ascii_lowercase() || byte.is_ascii_digit() || byte == b'-';
    (1..=31).contains(&text.len()) && text.bytes().all(is_plain) && !text.starts_with('-')
}

/// By its id once it has one, and until then by its name.
pub(super) fn is_of(lease: &Identity, id: &str, name: &str) -> bool {
    if lease.cloud_id.is_empty() { name == lease.name() } else { id.eq_ignore_ascii_case(&lease.cloud_id) }
}

fn mismatch(cause: String) -> Error {
    ErrorKind::NotFound.error(cause).hint("nothing was changed; look at that machine with `machine0 get`")
}

impl Vm {
    fn other(&self, name: &str) -> &str {
        self.others.get(name).and_then(Value::as_str).unwrap_or_default()
    }

    /// All that a row of the inventory can be trusted for.
    pub fn summary(&self) -> Machine {
        let (power, status) = match self.status.trim().to_ascii_uppercase().as_str() {
            "RUNNING" => (Power::Running, "ready"),
            "CREATING" | "STARTING" => (Power::Starting, "initializing"),
            "STOPPING" => (Power::Stopping, "stopping"),
            "STOPPED" => (Power::Stopped, "stopped"),
            "SUSPENDING" => (Power::Suspending, "stopping"),
            "SUSPENDED" => (Power::Suspended, "suspended"),
            "DELETING" | "DELETED" => (Power::Deleting, "deleted"),
            "ERRORED" | "UNAVAILABLE" => (Power::Failed, "failed"),
            _ => (Power::Unknown, &*self.status),
        };
        let mut metadata = json!({
            "status": self.status, "ip": self.ip, "size": self.size, "region": self.region, "image": self.image,
            "imageVersion": self.image_version, "defaultSSHUsername": self.user,
        });
        for (value, name) in
            SHOWN.iter().filter_map(|(name, shown)| Some((self.others.get(*name)?, [name, shown])))
        {
            metadata[name[usize::from(!name[1].is_empty())]] = value.clone();
        }
        Machine {
            cloud_id: self.id.clone(),
            name: self.name.clone(),
            status: status.to_lowercase(),
            server_type: self.size.clone(),
            power,
            diagnostic: format!("{} {}", self.status, self.other("lastErrorMessage")).trim().into(),
            metadata,
            ..Machine::default()
        }
    }

    /// Fails unless it is what the attempt asked for.
    fn attest(&self, attempt: &Value) -> Result<()> {
        let asked = Attempt::deserialize(attempt).unwrap_or_default();
        let [version, pinned] = [self.image_version, asked.image_version].map(|it| it.to_string());
        let key = self.key.as_ref().map_or("", |key| &key.name);
        let fields = [
            ("size", &*self.size, &*asked.size, true),
            ("region", &self.region, &asked.region, true),
            ("image", &self.image, &asked.image, true),
            ("image version", &version, &pinned, asked.image_version > 0),
            ("key", key, &asked.key, !asked.key.is_empty()),
        ];
        match fields
            .into_iter()
            .find(|(_, has, asked, is_pinned)| *is_pinned && (has != asked || has.is_empty()))
        {
            None => Ok(()),
            Some((what, has, asked, _)) => Err(mismatch(format!(
                "lease_id_conflict: {} has the {what} {has:?}, and {asked:?} was asked for",
                self.name
            ))),
        }
    }
}

impl Machine0 {
    pub(super) fn inventory(&self) -> Result<Vec<Vm>> {
        let rows: Vec<Vm> = self.cli.read(&["ls"])?;
        match rows.iter().any(|row| row.id.is_empty() || row.name.is_empty() || row.name.starts_with('-')) {
            true => {
                Err(ErrorKind::NotReady.error("`machine0 ls` gives a machine with no id or no usable name"))
            }
            false => Ok(rows),
        }
    }

    /// `machine0 get` of a UUID fails in some versions, so the way leads through the inventory.
    pub(super) fn look_up(&self, lease: &Identity) -> Result<Option<Machine>> {
        let rows = self.inventory()?;
        if let Some(row) = rows.iter().find(|row| is_uuid(&lease.cloud_id) && !is_uuid(&row.id)) {
            return Err(
                ErrorKind::NotReady.error(format!("`machine0 ls` gives {} an id that is no UUID", row.name))
            );
        }
        match Vec::from_iter(rows.iter().filter(|row| is_of(lease, &row.id, &row.name)))[..] {
            [] => Ok(None),
            [row] => self
                .describe(
                    &Identity { cloud_id: row.id.clone(), ..lease.clone() },
                    &row.name,
                    row.key.as_ref(),
                )
                .map(Some),
            [row, ..] => {
                Err(ErrorKind::NotReady.error(format!("`machine0 ls` gives {} more than once", row.name)))
            }
        }
    }

    /// The full details of the lease's machine, and of no other that has its name.
    pub(super) fn describe(&self, lease: &Identity, name: &str, listed_key: Option<&Key>) -> Result<Machine> {
        let mut vm: Vm = self.cli.read(&["get", name])?;
        if vm.id.is_empty() || vm.name != name || !is_of(lease, &vm.id, &vm.name) {
            return Err(mismatch(format!(
                "the name {name} leads to another machine now ({:?}, {:?})",
                vm.name, vm.id
            )));
        }
        if vm.key.as_ref().zip(listed_key).is_some_and(|(key, listed)| key.contradicts(listed)) {
            return Err(mismatch(format!("Machine0 names two different keys for {name}")));
        }
        lease.attempt.iter().try_for_each(|attempt| vm.attest(attempt))?;
        if lease.attempt.is_some()
            && vm.key.as_ref().is_some_and(|key| key.contradicts(&Key::recorded(&lease.labels)))
        {
            return Err(mismatch(format!("lease_id_conflict: {name} has another key than it was made with")));
        }

        let usual = if vm.other("distribution").eq_ignore_ascii_case("nixos") { "nix" } else { "ubuntu" };
        let user = Some(vm.user.trim()).filter(|user| !user.is_empty()).unwrap_or(usual);
        let recorded = |name| Some(lease.labels.get(name).to_owned()).filter(|text| !text.is_empty());
        let root =
            self.work_root.clone().or(recorded("work_root")).unwrap_or(format!("/home/{user}/crabbox"));
        let mut labels = Labels::default();
        labels.set("machine0_status", &vm.status);
        let known = [listed_key.cloned().unwrap_or_default(), Key::recorded(&lease.labels)];
        let key = known.into_iter().fold(vm.key.take().unwrap_or_default(), Key::completed_by);
        let facts = [
            ("machine0_id", &*vm.id),
            (NAME, name),
            ("machine0_url", vm.other("url")),
            ("image", &vm.image),
            ("image_version", &vm.image_version.to_string()),
            ("size", &vm.size),
            ("region", &vm.region),
            ("ssh_user", user),
            ("ssh_key", &key.name),
            ("ssh_key_type", &key.kind),
            ("ssh_key_file", &key.file_name().unwrap_or_default()),
            ("work_root", &root),
        ];
        labels.0.extend(
            facts.into_iter().filter(|(_, it)| !it.is_empty()).map(|(name, it)| (name.into(), it.into())),
        );
        let mut machine = Machine { labels, ..vm.summary() };
        machine.endpoint =
            (machine.power == Power::Running && !vm.ip.is_empty()).then(|| self.login(&machine, &vm.ip));
        Ok(machine)
    }
}
