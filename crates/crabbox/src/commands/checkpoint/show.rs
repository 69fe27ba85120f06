//! `crabbox checkpoint list` and `inspect`.

use crabbox_core::{Result, units};
use crabbox_leases::{Checkpoint, Verdict};
use serde_json::{Value, json};

use super::named;
use crate::project::Project;
use crate::ui::{Ui, or_dash, print_json, print_lines};

fn verdict(checkpoint: &mut Checkpoint, verify: bool, project: &Project) -> Option<Verdict> {
    verify.then(|| project.leases().verify(checkpoint, &project.settings))
}

fn as_json(checkpoint: &Checkpoint, verdict: &Option<Verdict>) -> Value {
    let Some(verdict) = verdict else { return json!(checkpoint) };
    let mut shown = json!(verdict);
    shown["record"] = json!(checkpoint);
    shown
}

pub fn list(verify: bool, wants_json: bool, project: &Project, ui: &Ui) -> Result<u8> {
    let (mut rows, mut status) = (Vec::new(), 0);
    for checkpoint in project.leases().checkpoints() {
        match checkpoint {
            Ok(mut checkpoint) => rows.push((verdict(&mut checkpoint, verify, project), checkpoint)),
            Err(error) => status = ui.error(&error),
        }
    }
    if wants_json {
        return print_json(&Value::from_iter(rows.iter().map(|(verdict, it)| as_json(it, verdict))))
            .map(|()| status);
    }
    let line = |(verdict, checkpoint): &(Option<Verdict>, Checkpoint)| {
        let Checkpoint { id, kind, name, repo, lease_id, created_at, last_used_at, native, .. } = checkpoint;
        let details = match verdict {
            Some(Verdict { local_state, provider_state, next_action, error }) => {
                let error = if error.is_empty() { String::new() } else { format!(" error={error:?}") };
                format!("local={local_state} provider={provider_state}{error} next={next_action}")
            }
            None if checkpoint.is_native() => {
                let [resource, state, region] =
                    [&native.image_id, &native.state, &native.region].map(|it| or_dash(it));
                format!("resource={resource} state={state} region={region}")
            }
            None => format!("bytes={}", units::bytes(checkpoint.archive_bytes)),
        };
        let (repo, lease) = (&repo.name, or_dash(lease_id));
        format!(
            "{id} kind={kind} name={name:?} repo={repo} lease={lease} {details} created={created_at} last_used={last_used_at}"
        )
    };
    print_lines(rows.iter().map(line).chain(rows.is_empty().then(|| "no checkpoints".into())))
        .map(|()| status)
}

pub fn inspect(id: &str, verify: bool, wants_json: bool, project: &Project) -> Result<()> {
    if wants_json && project.leases().checkpoint(id)?.is_none() {
        return print_json(
            &json!({ "id": id, "localState": "missing", "providerState": "missing", "nextAction": "forget" }),
        );
    }
    let mut checkpoint = named(id, project)?;
    let verdict = verdict(&mut checkpoint, verify, project);
    if wants_json {
        return print_json(&as_json(&checkpoint, &verdict));
    }
    let (it, bytes) = (&checkpoint, units::bytes(checkpoint.archive_bytes));
    let phase = it.phase().map(|phase| format!("{phase:?}").to_lowercase());
    let mut fields = vec![
        ("id", &*it.id),
        ("kind", &it.kind),
        ("name", &it.name),
        ("created", &it.created_at),
        ("last_used", &it.last_used_at),
        ("provider", &it.provider),
        ("lease", &it.lease_id),
        ("repo", &it.repo.name),
        ("head", &it.repo.head),
        ("server_type", &it.server_type),
        ("workdir", &it.workdir),
        ("archive", &it.archive_path),
        ("bytes", &bytes),
    ];
    if it.is_native() {
        let native = &it.native;
        fields.extend([
            ("resource", &*native.image_id),
            ("resource_name", &native.name),
            ("resource_state", &native.state),
            ("resource_region", &native.region),
        ]);
    }
    fields.extend(phase.as_deref().map(|phase| ("phase", phase)));
    if let Some(Verdict { local_state, provider_state, next_action, error }) = &verdict {
        fields.extend([
            ("local_state", *local_state),
            ("provider_state", provider_state),
            ("next_action", next_action),
        ]);
        fields.extend((!error.is_empty()).then_some(("verify_error", &**error)));
    }
    print_lines(fields.into_iter().map(|(name, value)| format!("{name}={}", or_dash(value))))
}
