//! A passed run as Markdown, for a pull request. Other tools look for its headings.

use bstr::ByteSlice;
use crabbox_core::{ErrorKind, Result};
use crabbox_evidence::Record;
use crabbox_evidence::log::last_lines;

use super::Artifact;
use crate::args::evidence::ProofTemplate;
use crate::commands::evidence::results;
use crate::runs::or;

const EXCERPT_LINES: usize = 40;
const LONGEST_LINE: usize = 500;

/// The last lines as a terminal would leave them, without colours or anything else that steers one.
pub fn excerpt(output: &[u8]) -> String {
    let plain = |line: &[u8]| {
        let shown = line.trim_ascii_end().rsplit_str("\r").next().unwrap_or_default().to_str_lossy();
        let mut parts = shown.split("\u{1b}[");
        let first = parts.next().unwrap_or_default();
        let rest =
            parts.map(|part| part.split_once(|c| ('@'..='~').contains(&c)).map_or("", |(_, after)| after));
        let text = [first].into_iter().chain(rest).flat_map(str::chars);
        text.filter(|c| !c.is_control() || *c == '\t').take(LONGEST_LINE).collect::<String>()
    };
    last_lines(output.trim_ascii_end(), EXCERPT_LINES).lines().map(plain).collect::<Vec<_>>().join("\n")
}

/// Backticks that the text cannot close.
fn fence(text: &str, shortest: usize) -> String {
    "`".repeat(text.split(|c| c != '`').map(|run| run.len() + 1).fold(shortest, usize::max))
}

fn block(language: &str, text: &str) -> String {
    format!("{0}{language}\n{text}\n{0}", fence(text, 3))
}

fn span(text: &str) -> String {
    let padding = if text.contains('`') { " " } else { "" };
    format!("{0}{padding}{1}{padding}{0}", fence(text, 1), text.replace(['\r', '\n'], " "))
}

/// In one pass, so that a value is never taken for a placeholder.
fn fill(template: &str, value: impl Fn(&str) -> Option<String>) -> Result<String> {
    let (mut filled, mut rest) = (String::new(), template.trim());
    while let Some((before, (name, after))) =
        rest.split_once("{{").and_then(|(before, rest)| Some((before, rest.split_once("}}")?)))
    {
        let unknown = || {
            let error = ErrorKind::Usage.error(format!("the proof template has no value for {{{{{name}}}}}"));
            error.hint(
                "give it with --preset-var, or use provider, leaseId, slug, runId, command or logExcerpt",
            )
        };
        (filled, rest) = (filled + before + &value(name.trim()).ok_or_else(unknown)?, after);
    }
    Ok(filled + rest)
}

pub fn check(template: &ProofTemplate) -> Result<()> {
    render(template, &Record::default(), "", &[]).map(drop)
}

pub fn render(
    template: &ProofTemplate,
    record: &Record,
    excerpt: &str,
    artifacts: &[Artifact],
) -> Result<String> {
    let command = record.command_line();
    let value = |name: &str, is_code: bool| {
        Some(match name {
            "provider" => record.provider.clone(),
            "leaseId" => record.lease_id.clone(),
            "slug" => record.slug.clone(),
            "runId" => record.run_id.clone(),
            "actionsUrl" => String::new(),
            "command" if is_code => command.clone(),
            "command" => span(&command),
            "logExcerpt" if is_code => excerpt.into(),
            "logExcerpt" => format!("\n\n{}\n\n", block("text", excerpt)),
            _ => return template.values.get(name).cloned(),
        })
    };
    let prose = |text: &str, usual: &str| fill(or(text.trim(), usual), |name| value(name, false));
    let steps = fill(or(template.exact_steps.trim(), "{{command}}"), |name| value(name, true))?;
    let tree =
        record.tree_digest.as_ref().map(|digest| format!(", with tree `{digest}`")).unwrap_or_default();
    let place = format!("Lease {{{{leaseId}}}} ({{{{slug}}}}) on {{{{provider}}}}{tree}.");
    let tests = record
        .results
        .as_ref()
        .filter(|it| !it.has_old_report)
        .map(|it| format!(" Tests: {}.", results::totals(it)))
        .unwrap_or_default();
    // Where the checkout is on this machine is nobody else's business.
    let name =
        |it: &Artifact| span(&it.path.strip_prefix(&record.repo_root).unwrap_or(&it.path).to_string_lossy());
    let files: Vec<_> = artifacts.iter().map(name).collect();
    let paragraphs = [
        "## Real behavior proof".into(),
        format!(
            "Behavior addressed: {}",
            prose(&template.behavior_addressed, "What the command below checks.")?
        ),
        format!("Real environment tested: {}", prose(&template.real_environment_tested, &place)?),
        format!("Exact steps or command run:\n\n{}", block("sh", &steps)),
        format!(
            "Evidence: The last output of `{}`:\n\n{}",
            record.run_id,
            block("text", or(excerpt, "(none)"))
        ),
        format!("Observed result: {}", prose(&template.observed_result, &format!("Exit status 0.{tests}"))?),
        if files.is_empty() { String::new() } else { format!("Additional evidence: {}", files.join("; ")) },
        format!("What was not tested: {}", prose(&template.not_tested, "Anything but this run.")?),
    ];
    Ok(paragraphs.into_iter().filter(|text| !text.is_empty()).collect::<Vec<_>>().join("\n\n") + "\n")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_template_is_filled_once_and_the_runs_text_stays_text() {
        let template =
            |text: &str| ProofTemplate { observed_result: text.into(), ..ProofTemplate::default() };
        let record =
            Record { command: vec!["echo `x` {{slug}}".into()], slug: "crab".into(), ..Record::default() };
        let excerpt = excerpt(b"50%\r\x1b[1;32mdone\x1b[0m\x07\r\n````\n\n");
        let proof = render(&template("{{ slug }} ran {{command}}"), &record, &excerpt, &[]).unwrap();
        assert!(proof.contains("Observed result: crab ran `` echo `x` {{slug}} ``\n"), "{proof}");
        assert!(proof.contains("\n`````text\ndone\n````\n`````\n"), "{proof}");
        assert!(check(&template("{{scenario}}")).unwrap_err().cause.contains("{{scenario}}"));
    }
}
