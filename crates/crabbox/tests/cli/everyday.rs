//! Jobs, presets, profiles and starting a project.

mod init;
mod jobs;
mod presets;
mod pull_requests;

use crabbox_testkit::{Outcome, World};

fn crabbox(world: &World, words: &[&str]) -> Outcome {
    Outcome::of(&mut world.crabbox(words))
}
