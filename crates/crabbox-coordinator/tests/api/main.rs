//! The real coordinator over HTTP, on SQLite and on PostgreSQL, with a fake Hetzner behind it.

mod auth;
mod exchanges;
mod leases;
mod recovery;
mod runs;

use crabbox_testkit::{Coordinator, Database, Hetzner};
use serde_json::{Value, json};

const PROGRAM: &str = env!("CARGO_BIN_EXE_crabbox-coordinator");
const NONE: &Value = &Value::Null;

struct Team {
    /// First, so that it stops before its database does.
    api: Coordinator,
    database: Database,
    hetzner: Hetzner,
}

impl Team {
    fn on(database: Database, variables: &[(&str, &str)]) -> Self {
        let hetzner = Hetzner::start("/nonexistent".as_ref(), false);
        Self { api: Coordinator::start(PROGRAM, &database, &hetzner, variables), database, hetzner }
    }

    fn both(variables: &[(&str, &str)]) -> impl Iterator<Item = Self> {
        Database::both().map(|database| Self::on(database, variables))
    }

    /// Two more on PostgreSQL, and none on SQLite.
    fn replicas(&self, variables: &[(&str, &str)]) -> Vec<Coordinator> {
        (0..2)
            .filter(|_| self.database.is_shared())
            .map(|_| Coordinator::start(PROGRAM, &self.database, &self.hetzner, variables))
            .collect()
    }

    #[track_caller]
    fn create(&self, who: &str, number: u64, more: Value) -> Value {
        let (status, mut body) = self.api.ask(who, "POST /v1/leases", &order(number, more));
        assert_eq!(status, 201, "{body}");
        body["lease"].take()
    }

    fn lease(&self, number: u64) -> Value {
        self.api.get("admin", &path(number, ""))["lease"].take()
    }
}

fn path(number: u64, rest: &str) -> String {
    format!("/v1/leases/cbx_{number:012x}{rest}")
}

fn post(number: u64, action: &str) -> String {
    format!("POST {}/{action}", path(number, ""))
}

fn order(number: u64, mut more: Value) -> Value {
    (more["leaseID"], more["createAttemptID"]) =
        (format!("cbx_{number:012x}").into(), format!("cat_{number:032x}").into());
    more["sshPublicKey"] = format!("ssh-ed25519 AAAAC3NzaC1lZDI1NTE5AAAAIA{number:042}").into();
    (more["provider"], more["class"]) = (json!("hetzner"), json!("standard"));
    more
}
