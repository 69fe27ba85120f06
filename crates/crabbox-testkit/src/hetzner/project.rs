//! One project's servers, keys and snapshots, and the API's rules for them.

use std::collections::{BTreeMap, HashMap};

use serde_json::{Value, json};

use super::guests::Guests;
use super::shapes;
use super::wire::{Reply, Request, refusal};

#[derive(Default)]
pub(super) struct Table {
    pub rows: BTreeMap<u64, Value>,
    /// By name, and by public key, so that a benchmark's thousands of rows cost nothing.
    unique: HashMap<String, u64>,
}

#[derive(Default)]
pub(super) struct Project {
    pub servers: Table,
    pub keys: Table,
    pub images: Table,
    /// The last order for each server name.
    pub orders: HashMap<String, Value>,
    pub guests: Option<Guests>,
    pub pricing: Value,
    /// Types with locations.
    pub sold_out: Vec<(String, String)>,
    /// How many more reads show a snapshot as `creating`.
    pub pending_reads: usize,
    last_id: u64,
}

fn unique_values(row: &Value) -> impl Iterator<Item = String> {
    let data = row["public_key"].as_str().and_then(|key| key.split(' ').nth(1));
    row["name"].as_str().into_iter().chain(data).map(String::from)
}

fn invalid(message: &str) -> Reply {
    refusal(422, "invalid_input", message)
}

fn not_found() -> Reply {
    refusal(404, "not_found", "no such resource")
}

fn is_word(text: &str, punctuation: &str) -> bool {
    let is_inner = |c: char| c.is_ascii_alphanumeric() || punctuation.contains(c);
    (1..=63).contains(&text.len())
        && text.chars().all(is_inner)
        && text.trim_matches(|c| punctuation.contains(c)) == text
}

fn labels(order: &Value) -> Result<Value, Reply> {
    let labels = order["labels"].as_object().cloned().unwrap_or_default();
    let is_fit = |(name, value): (&String, &Value)| {
        is_word(name, "-_.") && value.as_str().is_some_and(|value| value.is_empty() || is_word(value, "-_."))
    };
    if labels.iter().all(is_fit) {
        Ok(labels.into())
    } else {
        Err(invalid("invalid input in field 'labels'"))
    }
}

impl Table {
    pub fn add(&mut self, row: Value) -> Result<u64, Reply> {
        if unique_values(&row).any(|value| self.unique.contains_key(&value)) {
            return Err(refusal(409, "uniqueness_error", "a field is already used"));
        }
        let id = row["id"].as_u64().unwrap();
        self.unique.extend(unique_values(&row).map(|value| (value, id)));
        self.rows.insert(id, row);
        Ok(id)
    }

    fn get(&self, id: u64) -> Result<&Value, Reply> {
        self.rows.get(&id).ok_or_else(not_found)
    }

    fn remove(&mut self, id: u64) -> Result<(), Reply> {
        let row = self.rows.remove(&id).ok_or_else(not_found)?;
        unique_values(&row).for_each(|value| _ = self.unique.remove(&value));
        Ok(())
    }

    fn page(&self, collection: &str, request: &Request) -> Value {
        let mut rows: Vec<_> = match request.parameter("name") {
            Some(name) => self.unique.get(&name).map(|id| &self.rows[id]).into_iter().collect(),
            None => self.rows.values().collect(),
        };
        for term in request.parameter("label_selector").iter().flat_map(|selector| selector.split(',')) {
            let (name, value) = term.split_once('=').expect("a selector of the form name=value");
            rows.retain(|row| row["labels"][name] == value);
        }
        let number = |name, default: usize| request.parameter(name).map_or(default, |it| it.parse().unwrap());
        let (page, size) = (number("page", 1), number("per_page", 25).min(50));
        let last = rows.len().div_ceil(size).max(1);
        json!({ collection: rows.chunks(size).nth(page - 1).unwrap_or_default(), "meta": { "pagination": {
            "page": page, "per_page": size, "previous_page": (page > 1).then(|| page - 1),
            "next_page": (page < last).then_some(page + 1), "last_page": last, "total_entries": rows.len(),
        } } })
    }
}

impl Project {
    pub fn next_id(&mut self) -> u64 {
        self.last_id += 1;
        self.last_id
    }

    pub fn answer(&mut self, request: &Request) -> Result<Reply, Reply> {
        let (path, order) = (request.path(), &request.body);
        let id = path.get(1).and_then(|id| id.parse().ok()).unwrap_or_default();
        if request.method == "GET" && path[0] == "images" {
            self.finish_snapshots();
        }
        Ok(match (request.method.as_str(), &path[..]) {
            ("GET", ["pricing"]) => (200, self.pricing.clone()),
            ("GET", ["servers"]) => (200, self.servers.page("servers", request)),
            ("GET", ["ssh_keys"]) => (200, self.keys.page("ssh_keys", request)),
            ("GET", ["images"]) => (200, self.images.page("images", request)),
            ("GET", ["servers", _]) => (200, json!({ "server": self.servers.get(id)? })),
            ("GET", ["images", _]) => (200, json!({ "image": self.images.get(id)? })),
            ("POST", ["servers"]) => (201, self.create_server(order)?),
            ("POST", ["ssh_keys"]) => (201, self.create_key(order)?),
            ("POST", ["servers", _, "actions", "create_image"]) => (201, self.create_snapshot(id, order)?),
            ("DELETE", ["servers", _]) => (200, self.delete_server(id)?),
            ("DELETE", ["ssh_keys", _]) => (204, self.keys.remove(id)?.into()),
            ("DELETE", ["images", _]) => (204, self.images.remove(id)?.into()),
            _ => refusal(400, "unsupported_error", "the fake lacks this call"),
        })
    }

    pub fn create_key(&mut self, order: &Value) -> Result<Value, Reply> {
        let [name, public_key] =
            ["name", "public_key"].map(|field| order[field].as_str().unwrap_or_default());
        if name.is_empty() || !public_key.contains(" AAAA") {
            return Err(invalid("invalid input in field 'public_key'"));
        }
        let key = shapes::key(self.next_id(), name, public_key, labels(order)?);
        self.keys.add(key.clone()).map(|_| json!({ "ssh_key": key }))
    }

    fn create_server(&mut self, order: &Value) -> Result<Value, Reply> {
        let [name, server_type, location, image, user_data] =
            ["name", "server_type", "location", "image", "user_data"]
                .map(|field| order[field].as_str().unwrap_or_default());
        let is_available = |id: &u64| self.images.get(*id).is_ok_and(|it| it["status"] == "available");
        let snapshot = image.parse().ok().filter(is_available);
        let is_key = |name: &Value| name.as_str().is_some_and(|name| self.keys.unique.contains_key(name));
        for (field, is_fit) in [
            ("name", is_word(name, "-.")),
            ("server_type", shapes::TYPES.contains(&server_type)),
            ("location", shapes::LOCATIONS.contains(&location)),
            ("image", shapes::IMAGES.contains(&image) || snapshot.is_some()),
            ("ssh_keys", order["ssh_keys"].as_array().into_iter().flatten().all(is_key)),
            ("user_data", user_data.len() <= 32 << 10),
        ] {
            is_fit.then_some(()).ok_or_else(|| invalid(&format!("invalid input in field '{field}'")))?;
        }
        if !shapes::is_offered(server_type, location) {
            return Err(invalid("unsupported location for server type"));
        }
        if self.sold_out.contains(&(server_type.into(), location.into())) {
            return Err(refusal(412, "resource_unavailable", "error during placement"));
        }
        let mut server = shapes::server(self.next_id(), name, server_type, location, labels(order)?);
        let id = self.servers.add(server.clone())?;
        self.guests.iter_mut().for_each(|guests| guests.boot(id, user_data, snapshot));
        self.orders.insert(name.into(), order.clone());
        server["status"] = "initializing".into();
        let action = shapes::action("create_server", id);
        Ok(json!({ "server": server, "action": action, "next_actions": [], "root_password": null }))
    }

    pub fn delete_server(&mut self, id: u64) -> Result<Value, Reply> {
        self.servers.remove(id)?;
        self.guests.iter_mut().for_each(|guests| guests.end(id));
        Ok(json!({ "action": shapes::action("delete_server", id) }))
    }

    fn create_snapshot(&mut self, server: u64, order: &Value) -> Result<Value, Reply> {
        labels(order)?;
        let image = shapes::snapshot(self.next_id(), self.servers.get(server)?, order);
        let id = self.images.add(image.clone())?;
        self.guests.iter().for_each(|guests| guests.save(server, id));
        Ok(json!({ "image": image, "action": shapes::action("create_image", server) }))
    }

    fn finish_snapshots(&mut self) {
        match self.pending_reads.checked_sub(1) {
            Some(left) => self.pending_reads = left,
            None => self.images.rows.values_mut().for_each(|image| image["status"] = "available".into()),
        }
    }
}
