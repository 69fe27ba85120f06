//! What runs leave behind, and the commands that show it.

mod files;
mod history;
mod proof;
mod results;

use crabbox_testkit::{Outcome, World};
use serde_json::Value;

fn crabbox(world: &World, args: &[&str]) -> Outcome {
    Outcome::of(&mut world.crabbox(args))
}

#[track_caller]
fn json(world: &World, args: &[&str]) -> Value {
    serde_json::from_str(&crabbox(world, &[args, &["--json"]].concat()).success().stdout).unwrap()
}

fn latest(world: &World) -> Value {
    json(world, &["history"])[0].clone()
}

fn latest_id(world: &World) -> String {
    latest(world)["id"].as_str().unwrap().into()
}

/// One field of each object in an array.
fn column(rows: &Value, field: &str) -> Value {
    rows.as_array().unwrap().iter().map(|row| row[field].clone()).collect()
}
