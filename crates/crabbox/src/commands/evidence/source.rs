//! Where runs are looked up: on this machine, and then at the coordinator.

use crabbox_api::Client;
use crabbox_api::run::{OneRun, Run};
use crabbox_core::{ErrorKind, Result, id};
use crabbox_evidence::{History, Record};
use crabbox_providers::Folders;
use crabbox_sync::Checkout;
use serde_json::json;

use crate::{config, project};

pub struct Source {
    pub history: History,
    pub coordinator: Option<Client>,
}

/// As much as a coordinator knows of it.
pub fn record(run: Run) -> Record {
    let (started_at, ended_at) = (run.started_at.0 as u64, run.ended_at.map(|at| at.0 as u64));
    let samples = run.telemetry.map(|it| it.samples).unwrap_or_default();
    Record {
        run_id: run.id,
        lease_id: run.lease_id,
        slug: run.slug.unwrap_or_default(),
        provider: run.provider,
        class: run.class,
        server_type: run.server_type,
        owner: run.owner,
        org: run.org,
        command: run.command,
        label: run.label.unwrap_or_default(),
        started_at,
        leased_at: started_at,
        command_at: run
            .sync_ms
            .or((run.phase == "command").then_some(0))
            .map(|sync| started_at.saturating_add(sync)),
        command_ms: run.command_ms,
        log_bytes: run.log_bytes,
        log_truncated: run.log_truncated,
        has_whole_log: true,
        samples: samples.iter().map(|sample| json!(sample)).collect(),
        results: serde_json::from_value(json!(run.results)).unwrap_or_default(),
        error: (run.state == "failed" && run.exit_code.is_none()).then(|| "its end is not known".into()),
        exit_code: run.exit_code.map(|status| status.try_into().unwrap_or(u8::MAX)),
        ended_at,
        ..Record::default()
    }
}

impl Source {
    pub fn here(folders: &Folders) -> Self {
        let current = project::current_folder().unwrap_or("/".into());
        let root = Checkout::likely_root(&current).unwrap_or(&current);
        Self { history: History::of(&folders.state), coordinator: config::coordinator_for(folders, root) }
    }

    /// With the coordinator, if it is from there.
    pub fn find(&self, run_id: &str) -> Result<(Record, Option<&Client>)> {
        match (self.history.find(run_id), &self.coordinator) {
            (Err(error), Some(client)) if error.kind == ErrorKind::NotFound && id::is_run_id(run_id) => {
                client
                    .get(&format!("/runs/{run_id}"))
                    .map(|OneRun { run }| (record(run), Some(client)))
                    .map_err(Into::into)
            }
            (found, _) => Ok((found?, None)),
        }
    }
}
