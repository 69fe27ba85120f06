//! The stand-in's account. It takes only the calls that the CLI is known to take, and answers with its fields.

use std::fs;
use std::path::PathBuf;

use serde_json::{Value, json};

use super::guests::Guests;
use crate::{Sshd, generate_key};

type Answer = Result<String, String>;

pub struct Account {
    pub id: String,
    /// As `get` gives them. `next` and `reads` say which state follows, and after how many reads.
    pub machines: Vec<Value>,
    /// As `images get` gives them.
    pub images: Vec<Value>,
    pub keys: Vec<Value>,
    pub sizes: Value,
    /// How many reads see a change of state under way.
    pub delay: u64,
    /// Laid over each new machine.
    pub quirks: Value,
    /// The fields that `ls` leaves out.
    pub unlisted: Vec<&'static str>,
    /// How often a machine was started while a snapshot of it was under way.
    pub torn_snapshots: usize,
    pub guests: Guests,
    serial: u32,
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

fn option<'a>(words: &[&'a str], name: &str) -> Option<&'a str> {
    words.chunks(2).find(|pair| pair[0] == name).map(|pair| pair[1])
}

/// Counts a read, and returns the state that has come with it.
fn tick(thing: &mut Value) -> Option<Value> {
    let reads = thing["reads"].as_u64()?;
    thing["reads"] = reads.checked_sub(1).into();
    (reads == 0).then(|| thing["next"].take())
}

impl Account {
    pub(super) fn new(folder: PathBuf) -> Self {
        let size = |name, vcpu: u64, price: u64, regions| json!({ "size": name, "vcpu": vcpu, "ramGb": vcpu * 2, "diskGb": 80, "pricePerHourMicro": price, "regions": regions });
        let usual = ["medium", "large", "xl", "xxl", "xxxl", "4xl", "5xl", "xl-nvme"].into_iter().zip(1..);
        let mut sizes =
            Vec::from_iter(usual.map(|(name, step)| size(name, step, step * 26_000, json!(["eu", "uk"]))));
        sizes.push(size("sold-out", 1, 1, json!([])));
        let mut account = Self {
            id: "account-1".into(),
            machines: Vec::new(),
            images: Vec::new(),
            keys: Vec::new(),
            sizes: sizes.into(),
            delay: 1,
            quirks: json!({}),
            unlisted: vec!["key", "imageVersion", "defaultSSHUsername"],
            torn_snapshots: 0,
            guests: Guests::new(folder),
            serial: 0,
        };
        account.add_key("main", "MANAGED", "machine0__main")["isDefault"] = true.into();
        account
    }

    /// Where the private half of a key that was added lies.
    pub fn key_file(&self, file_name: &str) -> PathBuf {
        self.guests.folder.join(file_name)
    }

    pub fn add_key(&mut self, name: &str, kind: &str, file_name: &str) -> &mut Value {
        let public = fs::read_to_string(generate_key(&self.key_file(file_name))).unwrap();
        self.keys.push_mut(json!({ "id": name, "name": name, "type": kind, "fileName": file_name, "publicKey": public, "isDefault": false }))
    }

    fn uuid(&mut self) -> String {
        self.serial += 1;
        format!("abcdef00-0000-4000-8000-{:012x}", self.serial)
    }

    fn position(&self, name: &str) -> Result<usize, String> {
        match self.machines.iter().position(|machine| machine["name"] == name) {
            None if name.len() == 36 => Err("No such procedure".into()),
            found => found.ok_or(format!("Machine {name} not found")),
        }
    }

    /// Puts a machine in a state at once, as the console could.
    pub fn set_status(&mut self, position: usize, status: &str) {
        self.serial += 1;
        let machine = &mut self.machines[position];
        if status == "RUNNING" && text(&machine["ip"]).is_empty() {
            machine["ip"] = format!("127.0.1.{}", self.serial % 250 + 1).into();
        }
        match status {
            "RUNNING" => self.guests.connect(text(&machine["id"]), text(&machine["ip"])),
            _ if machine["status"] == "RUNNING" => {
                self.guests.disconnect(text(&machine["id"]), text(&machine["ip"]))
            }
            _ => {}
        }
        if status == "SUSPENDED" {
            machine["ip"] = Value::Null;
        }
        (machine["status"], machine["reads"]) = (status.into(), Value::Null);
    }

    fn begin(&mut self, name: &str, from: &[&str], during: &str, next: &str) -> Answer {
        let position = self.position(name)?;
        if !from.contains(&text(&self.machines[position]["status"])) {
            return Err(format!("Machine {name} is {}", self.machines[position]["status"]));
        }
        self.set_status(position, during);
        (self.machines[position]["next"], self.machines[position]["reads"]) =
            (next.into(), self.delay.into());
        Ok(String::new())
    }

    fn read(&mut self, position: usize, hidden: &[&str]) -> Value {
        if let Some(next) = tick(&mut self.machines[position]) {
            self.set_status(position, text(&next));
        }
        let mut shown = self.machines[position].clone();
        shown
            .as_object_mut()
            .unwrap()
            .retain(|name, _| !hidden.contains(&&**name) && !["next", "reads"].contains(&&**name));
        shown
    }

    /// A running machine that no lease has made. It replaces any other of that name.
    pub fn add_stranger(&mut self, name: &str) -> String {
        _ = self.call(&["rm", name, "--yes"]);
        self.create(name, &["--size", "large", "--region", "eu", "--image", "ubuntu-24-04-loaded"]).unwrap();
        self.set_status(self.machines.len() - 1, "RUNNING");
        text(&self.machines.last().unwrap()["id"]).into()
    }

    fn create(&mut self, name: &str, options: &[&str]) -> Answer {
        let known = ["--size", "--region", "--image", "--image-version", "--key"];
        if name.len() > 31
            || self.position(name).is_ok()
            || !options.iter().step_by(2).all(|it| known.contains(it))
        {
            return Err("The name is taken or too long, or an option is unknown".into());
        }
        let [size, region, image, version, key] = known.map(|name| option(options, name));
        let key = self.keys.iter().find(|it| key.map_or(it["isDefault"] == true, |name| it["name"] == name));
        let key = key.cloned().unwrap_or(json!({ "name": "id_rsa", "type": "PUBLIC", "fileName": "id_rsa" }));
        let (id, version) = (self.uuid(), version.map_or(1, |it| it.parse().unwrap()));
        let versions =
            self.images.iter().find(|it| it["image"]["name"] == image.unwrap()).map(|it| &it["versions"]);
        let snapshot = versions.map(|all| {
            let is_usable = |it: &&Value| it["version"] == version && it["snapshotStatus"] == "READY";
            all.as_array()
                .unwrap()
                .iter()
                .find(is_usable)
                .map(|it| text(&it["id"]))
                .ok_or("That version is not ready")
        });
        let public_key = self.key_file(&format!("{}.pub", text(&key["fileName"])));
        self.guests.make(&id, &public_key, snapshot.transpose()?);
        let mut machine = json!({
            "id": id, "name": name, "status": "CREATING", "ip": null, "url": format!("https://{name}.invalid"), "size": size,
            "region": region, "image": image, "imageVersion": version, "defaultSSHUsername": Sshd::USER, "distribution": "ubuntu",
            "key": key, "vcpu": 2, "pricePerHour": 52_000, "next": "RUNNING", "reads": self.delay,
        });
        machine.as_object_mut().unwrap().extend(self.quirks.as_object().unwrap().clone());
        self.machines.push(machine);
        Ok(String::new())
    }

    fn image(&mut self, name: &str) -> Result<&mut Vec<Value>, String> {
        let image = self.images.iter_mut().find(|it| it["image"]["name"] == name).ok_or("Image not found")?;
        Ok(image["versions"].as_array_mut().unwrap())
    }

    /// Adds a version to the image, which it makes if need be.
    pub fn add_version(&mut self, name: &str, metadata: Value) -> &mut Value {
        let (id, delay) = (self.uuid(), self.delay);
        if self.image(name).is_err() {
            self.images.push(json!({ "image": { "id": format!("image-{id}"), "name": name, "status": "READY" }, "versions": [] }));
        }
        let versions = self.image(name).unwrap();
        let number = versions.last().map_or(1, |last| last["version"].as_u64().unwrap() + 1);
        versions.push_mut(json!({
            "id": id, "version": number, "status": "DRAFT", "snapshotStatus": "CREATING", "metadata": metadata,
            "pricePerHour": "PRICE", "next": "READY", "reads": delay,
        }))
    }

    fn is_being_saved(&self, name: &str) -> bool {
        let id = self.position(name).map(|position| &self.machines[position]["id"]);
        let mut versions = self.images.iter().flat_map(|image| image["versions"].as_array().unwrap());
        versions.any(|it| it["snapshotStatus"] == "CREATING" && Ok(&it["metadata"]["crabbox_source"]) == id)
    }

    pub(super) fn call(&mut self, words: &[&str]) -> Answer {
        if let ["start" | "rm", name, ..] = words {
            self.torn_snapshots += usize::from(self.is_being_saved(name));
        }
        let shown = match *words {
            ["--version"] => return Ok("1.0.164".into()),
            ["whoami", "--json"] => json!({ "user": { "id": self.id, "email": "private@example.com" } }),
            ["sizes", "--all", "--json"] => self.sizes.clone(),
            ["keys", "ls", "--json"] => self
                .keys
                .iter()
                .map(|key| json!({ "name": key["name"], "type": key["type"], "isDefault": key["isDefault"] }))
                .collect(),
            ["keys", "get", name, "--json"] => {
                self.keys.iter().find(|key| key["name"] == name).ok_or("Key not found")?.clone()
            }
            ["ls", "--json"] => {
                (0..self.machines.len()).map(|position| self.read(position, &self.unlisted.clone())).collect()
            }
            ["get", name, "--json"] => self.read(self.position(name)?, &[]),
            ["new", name, ref options @ ..] => return self.create(name, options),
            ["start", name] => return self.begin(name, &["STOPPED", "SUSPENDED"], "STARTING", "RUNNING"),
            ["stop", name] => return self.begin(name, &["RUNNING"], "STOPPING", "STOPPED"),
            ["suspend", name, "--yes"] => {
                return self.begin(name, &["RUNNING", "STOPPED"], "SUSPENDING", "SUSPENDED");
            }
            ["rm", name, "--yes"] => {
                let position = self.position(name)?;
                self.set_status(position, "DELETED");
                self.machines.remove(position)
            }
            ["ssh", name, "true"] => {
                let key = &self.machines[self.position(name)?]["key"];
                let key = self
                    .keys
                    .iter()
                    .find(|it| it["name"] == key["name"] && it["type"] == "MANAGED")
                    .ok_or("No key")?;
                return Ok(self.key_file(text(&key["fileName"])).display().to_string());
            }
            ["images", "ls", "--json"] => self.images.iter().map(|it| it["image"].clone()).collect(),
            ["images", "get", name, "--json"] => {
                for version in self.image(name)? {
                    tick(version).inspect(|next| version["snapshotStatus"] = next.clone());
                }
                let image = self.images.iter().find(|it| it["image"]["name"] == name).unwrap();
                // No float holds this.
                return Ok(image.to_string().replace("\"PRICE\"", "0.10000000000000000010"));
            }
            ["images", "save", name, image, "--metadata", metadata] => {
                let machine = self.machines[self.position(name)?].clone();
                if machine["status"] != "STOPPED" {
                    return Err("The machine must be stopped".into());
                }
                let version = self.add_version(image, serde_json::from_str(metadata).unwrap()).clone();
                self.guests.save(text(&machine["id"]), text(&version["id"]));
                Value::Null
            }
            ["images", "rm", name, "--yes"] => {
                self.image(name)?;
                self.images.retain(|it| it["image"]["name"] != name);
                Value::Null
            }
            ["images", "versions", "rm", name, number, "--yes"] => {
                self.image(name)?.retain(|it| it["version"].as_u64() != number.parse().ok());
                Value::Null
            }
            _ => return Err(format!("unknown command {words:?}")),
        };
        Ok(shown.to_string())
    }
}
