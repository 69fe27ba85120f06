//! Reading JUnit XML as the common test runners write it.
//!
//! The cases are counted, because a suite's own totals often count each retry.

use std::borrow::Cow;
use std::collections::HashMap;

use encoding_rs::{Encoding, UTF_8};
use quick_xml::Reader;
use quick_xml::escape::unescape;
use quick_xml::events::{BytesStart, Event};
use serde::{Deserialize, Serialize};

use crate::mask::Mask;

pub const LARGEST_REPORT: u64 = 256 << 20;
const DEEPEST: usize = 100;
const MOST_NAMED_FILES: usize = 1000;
const MOST_NAMED_FAILURES: usize = 100;
const LONGEST_TEXT: usize = 4096;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Results {
    pub format: String,
    pub files: Vec<String>,
    pub suites: u64,
    pub tests: u64,
    pub failures: u64,
    pub errors: u64,
    pub skipped: u64,
    /// Those that passed on a retry.
    pub flaky: u64,
    pub time_seconds: f64,
    pub failed: Vec<Failure>,
    /// Whether a report from before the run is among the files.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub has_old_report: bool,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Failure {
    pub suite: String,
    pub name: String,
    #[serde(skip_serializing_if = "String::is_empty")]
    pub classname: String,
    #[serde(skip_serializing_if = "String::is_empty")]
    pub file: String,
    #[serde(skip_serializing_if = "String::is_empty")]
    pub message: String,
    #[serde(skip_serializing_if = "String::is_empty")]
    pub r#type: String,
    /// `failure` or `error`.
    pub kind: String,
}

/// What it means when a suite has several cases of one name.
#[derive(Clone, Copy, Default, PartialEq)]
enum Namesakes {
    #[default]
    DifferentTests,
    /// pytest leaves an attempt that is retried empty, and lists a failed teardown apart.
    AnyFailureCounts,
    /// gotestsum lists every attempt, with the failed ones first.
    AnyPassCounts,
}

#[derive(Default)]
struct Case {
    /// Only its names are set.
    identity: Failure,
    problems: Vec<Failure>,
    is_skipped: bool,
    was_retried: bool,
}

#[derive(Default)]
struct Suite {
    name: String,
    /// The tests, failures, errors and skips that it claims. They count only if it lists no case.
    declared: [u64; 4],
    declared_seconds: f64,
    seconds: f64,
    cases: Vec<Case>,
    is_in_case: bool,
    has_suites: bool,
    namesakes: Namesakes,
}

fn decode(bytes: &[u8]) -> Cow<'_, str> {
    let declared = match Reader::from_reader(bytes).read_event() {
        Ok(Event::Decl(it)) => it.encoding().and_then(|label| Encoding::for_label(label.ok()?.as_bytes())),
        _ => None,
    };
    // A BOM wins. Without one, what could be read as ASCII so far is not UTF-16, whatever it says.
    declared.map_or(UTF_8, Encoding::output_encoding).decode(bytes).0
}

fn unescaped(raw: &str) -> String {
    unescape(raw).map_or(raw.into(), String::from)
}

fn attribute(element: &BytesStart, name: &str) -> String {
    element.try_get_attribute(name).ok().flatten().map(|it| unescaped(&it.value)).unwrap_or_default()
}

/// Surefire groups the thousands, and some locales have a decimal comma.
fn seconds(element: &BytesStart) -> f64 {
    let time = attribute(element, "time");
    time.replace(',', if time.contains('.') { "" } else { "." })
        .parse()
        .ok()
        .filter(|it| (0.0..1e9).contains(it))
        .unwrap_or(0.0)
}

/// The text up to the end of the element that has just begun.
fn text_of(reader: &mut Reader<&[u8]>) -> quick_xml::Result<String> {
    let (mut text, mut depth) = (String::new(), 0);
    loop {
        match reader.read_event()? {
            Event::Start(_) => depth += 1,
            Event::End(_) if depth > 0 => depth -= 1,
            Event::End(_) | Event::Eof => return Ok(text),
            Event::Text(piece) => text += &piece,
            Event::CData(piece) => text += &piece,
            Event::GeneralRef(name) => text += &unescaped(&format!("&{};", &*name)),
            _ => {}
        }
    }
}

impl Suite {
    fn new(element: &BytesStart, is_pytest: bool) -> Self {
        let count = |name| attribute(element, name).parse::<u32>().map_or(0, u64::from);
        let name = attribute(element, "name");
        let is_pytest = is_pytest || name == "pytest";
        Self {
            name,
            declared: ["tests", "failures", "errors", "skipped"].map(count),
            declared_seconds: seconds(element),
            namesakes: if is_pytest { Namesakes::AnyFailureCounts } else { Namesakes::DifferentTests },
            ..Self::default()
        }
    }

    /// Takes in an element that is neither a suite nor the root.
    fn read(&mut self, element: &BytesStart, reader: &mut Reader<&[u8]>) -> quick_xml::Result<()> {
        match (element.local_name().into_inner(), self.cases.last_mut().filter(|_| self.is_in_case)) {
            ("property", _) if attribute(element, "name") == "go.version" => {
                self.namesakes = Namesakes::AnyPassCounts;
            }
            ("testcase", _) => {
                let [name, classname, file] = ["name", "classname", "file"].map(|it| attribute(element, it));
                let identity = Failure { name, classname, file, ..Failure::default() };
                self.cases.push(Case { identity, ..Case::default() });
                (self.seconds, self.is_in_case) = (self.seconds + seconds(element), true);
            }
            ("skipped", Some(case)) => case.is_skipped = true,
            ("flakyFailure" | "flakyError", Some(case)) => case.was_retried = true,
            _ => {}
        }
        if let kind @ ("failure" | "error") = element.local_name().into_inner() {
            let (summary, text) = (attribute(element, "message"), text_of(reader)?);
            // gotestsum's summary is always this one word.
            let says_little = matches!(summary.trim(), "" | "Failed") && !text.trim().is_empty();
            let message = if says_little { &text } else { &summary }.trim().into();
            // One outside any case is the suite's own, as when it crashed.
            if !self.is_in_case {
                self.cases.push(Case {
                    identity: Failure { name: self.name.clone(), ..Failure::default() },
                    ..Case::default()
                });
            }
            if let Some(case) = self.cases.last_mut() {
                let (kind, r#type) = (kind.into(), attribute(element, "type"));
                case.problems.push(Failure { message, kind, r#type, ..case.identity.clone() });
            }
        }
        Ok(())
    }

    /// One case for each test.
    fn tests(&mut self) -> Vec<Case> {
        if self.namesakes == Namesakes::DifferentTests {
            return std::mem::take(&mut self.cases);
        }
        let (mut tests, mut positions) = (Vec::<Case>::new(), HashMap::new());
        for case in self.cases.drain(..) {
            let names = (case.identity.classname.clone(), case.identity.name.clone());
            let position = *positions.entry(names).or_insert(tests.len());
            let Some(test) = tests.get_mut(position) else {
                tests.push(case);
                continue;
            };
            if self.namesakes == Namesakes::AnyFailureCounts {
                test.problems.extend(case.problems);
                (test.was_retried, test.is_skipped) = (true, case.is_skipped);
            } else if test.is_skipped {
                *test = case;
            } else if !case.is_skipped && test.problems.is_empty() != case.problems.is_empty() {
                (test.problems, test.was_retried) = (Vec::new(), true);
            }
        }
        tests
    }
}

impl Results {
    pub fn has_failures(&self) -> bool {
        self.failures + self.errors > 0
    }

    /// A report that cannot be read to its end adds nothing.
    pub fn add_report(&mut self, name: &str, bytes: &[u8], mask: &Mask) -> Result<(), String> {
        let mut report = Self::parse(&decode(bytes))?;
        self.format = "junit".into();
        self.files.extend((self.files.len() < MOST_NAMED_FILES).then(|| mask.text(name)));
        self.count(report.suites, [report.tests, report.failures, report.errors, report.skipped]);
        self.flaky += report.flaky;
        self.time_seconds = ((self.time_seconds + report.time_seconds) * 1e6).round() / 1e6;
        report.failed.truncate(MOST_NAMED_FAILURES - self.failed.len());
        for Failure { suite, name, classname, file, message, r#type, .. } in &mut report.failed {
            for text in [suite, name, classname, file, message, r#type] {
                // Masked first, as half a secret would not be known.
                *text = mask.text(text);
                text.truncate(text.floor_char_boundary(LONGEST_TEXT));
            }
        }
        self.failed.extend(report.failed);
        Ok(())
    }

    fn count(&mut self, suites: u64, [tests, failures, errors, skipped]: [u64; 4]) {
        (self.suites, self.tests, self.skipped) =
            (self.suites + suites, self.tests + tests, self.skipped + skipped);
        (self.failures, self.errors) = (self.failures + failures, self.errors + errors);
    }

    fn parse(text: &str) -> Result<Self, String> {
        let mut reader = Reader::from_str(text);
        (reader.config_mut().expand_empty_elements, reader.config_mut().allow_dangling_amp) = (true, true);
        let (mut results, mut open, mut has_root) = (Self::default(), Vec::<Suite>::new(), false);
        let is_suite = |name: &str| matches!(name, "testsuite" | "testsuites");
        let malformed = |cause| format!("it is not well-formed XML: {cause}");
        loop {
            match reader.read_event().map_err(malformed)? {
                Event::Start(_) if open.len() > DEEPEST => {
                    return Err(format!("suites nest over {DEEPEST} deep"));
                }
                Event::Start(element) if is_suite(element.local_name().into_inner()) => {
                    let is_pytest = open.first().is_some_and(|root| root.name == "pytest tests");
                    open.push(Suite::new(&element, is_pytest));
                }
                Event::Start(element) => {
                    let suite = open.last_mut().ok_or("it is not a JUnit report")?;
                    suite.read(&element, &mut reader).map_err(malformed)?;
                }
                Event::End(element) if is_suite(element.local_name().into_inner()) => {
                    let seconds = open.pop().map_or(0.0, |suite| results.add_suite(suite));
                    match open.last_mut() {
                        Some(parent) => {
                            (parent.seconds, parent.has_suites) = (parent.seconds + seconds, true)
                        }
                        // Reports that were joined end to end have several roots.
                        None => (results.time_seconds, has_root) = (results.time_seconds + seconds, true),
                    }
                }
                Event::End(element) if element.local_name().into_inner() == "testcase" => {
                    open.last_mut().into_iter().for_each(|suite| suite.is_in_case = false);
                }
                Event::Eof if open.is_empty() && has_root => return Ok(results),
                Event::Eof if open.is_empty() => return Err("it is not a JUnit report".into()),
                Event::Eof => return Err("it is cut short".into()),
                _ => {}
            }
        }
    }

    /// Returns how long it took.
    fn add_suite(&mut self, mut suite: Suite) -> f64 {
        let tests = suite.tests();
        let is_wrapper = suite.has_suites && tests.is_empty();
        let has_only_totals = !suite.has_suites && tests.is_empty();
        self.count((!is_wrapper).into(), if has_only_totals { suite.declared } else { [0; 4] });
        for Case { problems, is_skipped, was_retried, .. } in tests {
            let has = |kind| problems.iter().any(|problem| problem.kind == kind).into();
            self.count(0, [1, has("failure"), has("error"), (is_skipped && problems.is_empty()).into()]);
            self.flaky += u64::from(was_retried && !is_skipped && problems.is_empty());
            let named = problems.into_iter().map(|problem| Failure { suite: suite.name.clone(), ..problem });
            self.failed.extend(named.take(MOST_NAMED_FAILURES - self.failed.len()));
        }
        if suite.declared_seconds > 0.0 { suite.declared_seconds } else { suite.seconds }
    }
}

#[cfg(test)]
mod tests;
