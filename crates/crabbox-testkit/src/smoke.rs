//! One short-lived machine on any provider, taken through all that the provider says it can do.

use std::process::Command;

use serde_json::Value;

use crate::Outcome;

pub struct Smoke<'a> {
    /// `crabbox` with these arguments, in a checkout, with the provider chosen.
    pub crabbox: &'a dyn Fn(&[&str]) -> Command,
    pub provider: &'a str,
    pub tries_checkpoint: bool,
    pub report: &'a dyn Fn(&str),
}

impl Smoke<'_> {
    fn call(&self, words: &[&str]) -> Result<String, String> {
        (self.report)(&format!("crabbox {}", words.join(" ")));
        let outcome = Outcome::of(&mut (self.crabbox)(words));
        if outcome.code == 0 {
            Ok(outcome.stdout)
        } else {
            Err(format!("`crabbox {}` failed: {outcome:?}", words.join(" ")))
        }
    }

    fn ask(&self, words: &[&str]) -> Result<Value, String> {
        serde_json::from_str(&self.call(&[words, &["--json"]].concat())?)
            .map_err(|cause| format!("{words:?}: {cause}"))
    }

    /// Whatever it has made is removed, also after a failure.
    pub fn run(&self) -> Result<(), String> {
        let features = self.ask(&["providers", "describe", self.provider])?["features"].take();
        let has = |feature: &str| features.as_array().is_some_and(|all| all.contains(&feature.into()));
        self.call(&["doctor"])?;
        let slug = format!("smoke-{:06x}", fastrand::u32(..1 << 24));
        // It is not kept, so its warden sees to it if we are killed.
        let lease = self.ask(&["warmup", "--keep=false", "--slug", &slug])?;
        let id = lease["id"].as_str().unwrap_or_default();
        let used = self.exercise(&lease, id, has("pause-resume"), has("provider-snapshot"));
        let cleaned = self.delete_checkpoints(id);
        let stopped = self.call(&["stop", id]);
        used.and(cleaned).and(stopped)?;
        let left = [
            self.ask(&["list", "--all"])?,
            self.ask(&["claims", "list"])?,
            self.ask(&["checkpoint", "list"])?,
        ];
        let is_left = |listing: &Value| listing.to_string().contains(&slug);
        ensure(
            !has("cleanup") || !left.iter().any(is_left),
            "its machine, claim or checkpoint is still there",
        )
    }

    fn exercise(&self, lease: &Value, id: &str, pauses: bool, has_images: bool) -> Result<(), String> {
        let answers = || {
            let printed = self.call(&["run", "--id", id, "--no-sync", "--", "echo", "crabbox-smoke"])?;
            ensure(printed == "crabbox-smoke\n", "the command's output is not what it printed")
        };
        answers()?;
        if pauses {
            self.call(&["pause", id])?;
            ensure(self.ask(&["inspect", id])?["state"] == "suspended", "it is not suspended after a pause")?;
            self.call(&["resume", id])?;
            let resumed = self.ask(&["inspect", id])?;
            ensure(resumed["serverId"] == lease["serverId"], "it is another machine after a resume")?;
            ensure(
                resumed["host"] != lease["host"],
                "its address is the same after a resume, so a change is not proved",
            )?;
            answers()?;
        }
        if self.tries_checkpoint {
            let mode = if has_images { "--mode=native" } else { "--mode=archive" };
            let checkpoint = self.ask(&["checkpoint", "create", "--id", id, mode])?;
            let verdict = self.ask(&[
                "checkpoint",
                "inspect",
                checkpoint["id"].as_str().unwrap_or_default(),
                "--verify",
            ])?;
            ensure(
                verdict["nextAction"].as_str().is_some_and(|next| next.contains("fork")),
                "its checkpoint cannot be forked",
            )?;
            answers()?;
        }
        Ok(())
    }

    /// A deletion succeeds only once the provider no longer shows the image.
    fn delete_checkpoints(&self, lease_id: &str) -> Result<(), String> {
        let all = self.ask(&["checkpoint", "list"])?;
        let mut own = all.as_array().into_iter().flatten().filter(|it| it["leaseId"] == lease_id);
        own.try_for_each(|it| {
            self.call(&["checkpoint", "delete", it["id"].as_str().unwrap_or_default()]).map(drop)
        })
    }
}

fn ensure(holds: bool, otherwise: &str) -> Result<(), String> {
    if holds { Ok(()) } else { Err(otherwise.into()) }
}
