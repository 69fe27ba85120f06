//! Hetzner's resources, with every field that its OpenAPI description requires.

use serde_json::{Value, json};

pub(super) const LOCATIONS: [&str; 6] = ["fsn1", "nbg1", "hel1", "ash", "hil", "sin"];
pub(super) const IMAGES: [&str; 3] = ["ubuntu-24.04", "ubuntu-26.04", "debian-13"];
pub(super) const TYPES: [&str; 13] = [
    "cax31", "ccx13", "ccx23", "ccx33", "ccx43", "ccx53", "ccx63", "cpx22", "cpx32", "cpx62", "cx23", "cx33",
    "cx53",
];
const CREATED: &str = "2026-01-01T00:00:00Z";

/// The cheapest types are sold only in Europe.
pub(super) fn is_offered(server_type: &str, location: &str) -> bool {
    !server_type.starts_with("cx") || LOCATIONS[..3].contains(&location)
}

pub(super) fn address(id: u64) -> String {
    format!("127.2.{}.{}", id / 250 % 250, id % 250 + 1)
}

pub(super) fn server(id: u64, name: &str, server_type: &str, location: &str, labels: Value) -> Value {
    let place = json!({
        "id": 1, "name": location, "description": "", "city": "", "country": "DE", "latitude": 0, "longitude": 0,
        "network_zone": "eu-central",
    });
    json!({
        "id": id, "name": name, "status": "running", "created": CREATED, "labels": labels, "location": place,
        "datacenter": {
            "id": 1, "name": format!("{location}-dc1"), "description": "", "location": place,
            "server_types": { "available": [], "available_for_migration": [], "supported": [] },
        },
        "server_type": {
            "id": 1, "name": server_type, "description": "", "architecture": "x86", "cores": 2, "cpu_type": "shared",
            "memory": 4, "disk": 40, "storage_type": "local", "deprecated": false, "locations": [], "prices": [],
        },
        "public_net": { "ipv4": { "ip": address(id), "blocked": false, "dns_ptr": "" }, "ipv6": null, "floating_ips": [] },
        "private_net": [], "image": null, "iso": null, "backup_window": null, "locked": false, "rescue_enabled": false,
        "included_traffic": null, "ingoing_traffic": null, "outgoing_traffic": null, "primary_disk_size": 40,
        "protection": { "delete": false, "rebuild": false },
    })
}

pub(super) fn key(id: u64, name: &str, public_key: &str, labels: Value) -> Value {
    json!({ "id": id, "name": name, "public_key": public_key, "fingerprint": "", "labels": labels, "created": CREATED })
}

pub(super) fn snapshot(id: u64, source: &Value, order: &Value) -> Value {
    json!({
        "id": id, "type": "snapshot", "status": "creating", "name": null, "description": order["description"],
        "labels": order["labels"], "created": CREATED, "created_from": { "id": source["id"], "name": source["name"] },
        "architecture": "x86", "bound_to": null, "deleted": null, "deprecated": null, "disk_size": 40, "image_size": null,
        "os_flavor": "ubuntu", "os_version": null, "protection": { "delete": false },
    })
}

pub(super) fn action(command: &str, server: u64) -> Value {
    json!({
        "id": server, "command": command, "status": "running", "progress": 0, "started": CREATED, "finished": null,
        "error": null, "resources": [{ "id": server, "type": "server" }],
    })
}

pub(super) fn pricing(hourly: &str) -> Value {
    let (price, free) = (json!({ "net": hourly, "gross": hourly }), json!({ "net": "0", "gross": "0" }));
    let offer = |name: &str| {
        let prices = LOCATIONS.into_iter().filter(|location| is_offered(name, location)).map(|location| {
            json!({
                "location": location, "price_hourly": price, "price_monthly": free, "included_traffic": 0,
                "price_per_tb_traffic": free,
            })
        });
        json!({ "id": 1, "name": name, "prices": Value::from_iter(prices) })
    };
    let addresses =
        LOCATIONS.map(|it| json!({ "location": it, "price_hourly": free, "price_monthly": free }));
    json!({ "pricing": {
        "currency": "EUR", "vat_rate": "0", "server_types": TYPES.map(offer), "load_balancer_types": [],
        "primary_ips": [{ "type": "ipv4", "prices": addresses }], "floating_ips": [], "floating_ip": { "price_monthly": free },
        "image": { "price_per_gb_month": free }, "volume": { "price_per_gb_month": free }, "server_backup": { "percentage": "20" },
    } })
}
