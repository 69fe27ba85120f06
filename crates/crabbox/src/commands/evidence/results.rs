//! `crabbox results`, and the lines in which a run tells its own.

use crabbox_core::Result;
use crabbox_evidence::Record;
use crabbox_evidence::junit::{Failure, Results};

use crate::runs::or;
use crate::ui::{print_json, print_lines};

const LONGEST_MESSAGE: usize = 200;

pub fn totals(results: &Results) -> String {
    let Results { suites, tests, failures, errors, skipped, flaky, time_seconds, .. } = results;
    let flaky = if *flaky > 0 { format!(" flaky={flaky}") } else { String::new() };
    format!(
        "files={} suites={suites} tests={tests} failures={failures} errors={errors} skipped={skipped} \
         time={time_seconds:.3}s{flaky}",
        results.files.len()
    )
}

fn line(Failure { suite, name, classname, file, message, kind, .. }: &Failure) -> String {
    // Go's output opens with a line that only repeats the test's name.
    let gist = message.lines().map(str::trim).find(|line| !line.is_empty() && !line.starts_with("=== "));
    let gist = gist.map(|gist| format!(" — {gist:.LONGEST_MESSAGE$}")).unwrap_or_default();
    format!("  {} {kind:8} {name}{gist}", or(file, or(classname, or(suite, "-"))))
}

/// A line for each of the first failures, and one for the rest.
pub fn failures(results: &Results, most: usize) -> Vec<String> {
    let mut lines: Vec<_> = results.failed.iter().take(most).map(line).collect();
    let rest = (results.failures + results.errors).saturating_sub(lines.len() as u64);
    lines.extend((rest > 0).then(|| format!("  and {rest} more")));
    lines
}

pub fn show(record: &Record, is_failed_only: bool, as_json: bool) -> Result<()> {
    let results = match &record.results {
        results if as_json && is_failed_only => {
            return print_json(&results.iter().flat_map(|results| &results.failed).collect::<Vec<_>>());
        }
        results if as_json => return print_json(results),
        None => return print_lines([format!("no test results recorded for {}", record.run_id)]),
        Some(results) => results,
    };
    let summary = (!is_failed_only).then(|| format!("results format={} {}", results.format, totals(results)));
    let heading = match results.has_failures() {
        true => Some("failed:".into()),
        false => is_failed_only.then(|| "no failed test cases recorded".into()),
    };
    print_lines(summary.into_iter().chain(heading).chain(failures(results, usize::MAX)))
}
