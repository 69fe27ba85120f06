use super::*;

fn read(xml: impl AsRef<[u8]>) -> Result<Results, String> {
    let mut results = Results::default();
    results.add_report("report.xml", xml.as_ref(), &Mask::new(["hunter2!"])).map(|()| results)
}

/// The tests, failures, errors, skips and flaky ones.
fn counts(results: &Results) -> [u64; 5] {
    [results.tests, results.failures, results.errors, results.skipped, results.flaky]
}

#[test]
fn retries_inside_a_case_count_once_as_surefire_and_nextest_write_them() {
    let results = read(
        r#"<testsuite name="demo.ATest" time="1,203.5" tests="7" failures="3" errors="2">
        <testcase name="bad" classname="demo.ATest">
          <failure message="expected:&lt;1&gt;" type="AssertionError"><![CDATA[trace]]></failure>
          <system-out><![CDATA[<failure> ]]]]><![CDATA[> </testsuite>]]></system-out>
          <rerunFailure message="again"><stackTrace>trace</stackTrace></rerunFailure></testcase>
        <testcase name="err"><error type="Illegal">a &amp; b<![CDATA[ & c]]></error><rerunError/></testcase>
        <testcase name="skip"><skipped/></testcase>
        <testcase name="flaky"><flakyFailure><stackTrace>trace</stackTrace></flakyFailure></testcase>
        </testsuite>"#,
    );
    let results = results.unwrap();
    assert_eq!((counts(&results), results.time_seconds), ([4, 1, 1, 1, 1], 1203.5));
    let messages: Vec<_> = results.failed.iter().map(|it| [&*it.kind, &it.r#type, &it.message]).collect();
    assert_eq!(messages, [["failure", "AssertionError", "expected:<1>"], ["error", "Illegal", "a & b & c"]]);
}

#[test]
fn namesakes_are_attempts_for_gotestsum_and_pytest_and_different_tests_for_jest() {
    let cases = r#"<testcase name="a"><failure message="Failed">want 1&#xA;</failure></testcase>
        <testcase name="b"><failure message="Failed">want 2</failure></testcase>
        <testcase name="b"><failure message="Failed">want 2</failure></testcase>
        <testcase name="a"/><testcase name="c"/><testcase name="c"/>"#;
    let go = r#"<properties><property name="go.version" value="go1"/></properties>"#;
    let of = |name, start| read(format!(r#"<testsuite name="{name}">{start}{cases}</testsuite>"#)).unwrap();
    assert_eq!(counts(&of("demo", go)), [3, 1, 0, 0, 1]);
    assert_eq!(of("demo", go).failed[0].message, "want 2");
    assert_eq!(counts(&of("pytest", "")), [3, 2, 0, 0, 1]);
    assert_eq!(counts(&of("sum", "")), [6, 3, 0, 0, 0]);
}

#[test]
fn nested_suites_count_each_case_once_and_bare_totals_are_believed() {
    let results = read(
        r#"<testsuites tests="99"><testsuite name="outer" tests="2" failures="1" time="3">
          <testsuite name="inner" time="1"><testcase name="deep"><failure/></testcase></testsuite>
          <testcase name="shallow"/></testsuite>
        <testsuite name="bare" tests="5" errors="2" time="NaN"/></testsuites>"#,
    );
    let results = results.unwrap();
    assert_eq!((counts(&results), results.suites, results.time_seconds), ([7, 1, 2, 0, 0], 3, 3.0));
    assert_eq!(results.failed[0].suite, "inner");
}

#[test]
fn any_declared_encoding_is_read() {
    let xml = |label| {
        format!(
            r#"<?xml version="1.0" encoding="{label}"?><testsuite><testcase name="é"><error/></testcase></testsuite>"#
        )
    };
    let wide = |order: fn(u16) -> [u8; 2]| {
        format!("\u{feff}{}", xml("UTF-16")).encode_utf16().flat_map(order).collect()
    };
    let latin = xml("ISO-8859-1").chars().map(|c| c as u8).collect();
    let marked = format!("\u{feff}{}", xml("UTF-8")).into_bytes();
    for bytes in [wide(u16::to_le_bytes), wide(u16::to_be_bytes), latin, marked, xml("utf-16").into_bytes()] {
        assert_eq!(read(bytes).unwrap().failed[0].name, "é");
    }
}

#[test]
fn what_is_kept_is_bounded_and_masked() {
    let message = format!("{}hunter2!{}", "é".repeat(2046), "x".repeat(9000));
    let case = format!(r#"<testcase><failure message="{message}"/></testcase>"#);
    let results = read(format!("<testsuite>{}</testsuite>", case.repeat(150))).unwrap();
    assert_eq!((results.failures, results.failed.len()), (150, 100));
    assert!(results.failed[0].message.ends_with("é***x"));
}

#[test]
fn a_report_that_is_cut_anywhere_or_is_none_is_refused() {
    let xml = r#"<testsuites><testsuite><testcase><failure>a&lt;<![CDATA[b]]></failure></testcase></testsuite></testsuites>"#;
    assert!(read(xml).is_ok() && (0..xml.len()).all(|length| read(&xml[..length]).is_err()));
    assert_eq!(read("<coverage/>").unwrap_err(), "it is not a JUnit report");
    assert!(read("<testsuite>".repeat(100_000)).unwrap_err().contains("deep"));
}

#[test]
fn no_failure_is_lost_after_a_root_outside_a_case_or_behind_a_skip() {
    let joined = r#"<?xml version="1.0"?><testsuite time="0,25"><testcase/></testsuite>
        <?xml version="1.0"?><testsuite name="s"><testcase name="fine"/><error message="crashed"/></testsuite>
        <testsuite><property name="go.version"/><testcase name="a"><skipped/></testcase>
        <testcase name="a"><failure/></testcase></testsuite>"#;
    let results = read(joined).unwrap();
    assert_eq!((counts(&results), results.time_seconds), ([4, 1, 1, 0, 0], 0.25));
    assert_eq!([&results.failed[0].name, &results.failed[0].message], ["s", "crashed"]);
}
