//! Formats test results as text, JSON and JUnit XML.

use serde_json::{Value, json};

use crate::base::{redact, text};
use crate::runtime::testing::{CaseReport, Failure};

/// Returns the line of one case, followed by the details of its failures.
pub fn format_case(report: &CaseReport) -> String {
    let verdict = if report.has_passed() { "ok  " } else { "FAIL" };
    let statistics = match report.run_count {
        1 => format!("{} tokens, {} ms", report.total_token_count, report.total_duration_ms),
        _ => format_statistics(std::slice::from_ref(report)),
    };
    let update = if report.is_recording_updated { ", recording updated" } else { "" };
    let name = text::escape_controls(&report.name);
    format!("{verdict}  {name} ({statistics}{update})\n{}", format_failures(report, "      "))
}

fn format_failures(report: &CaseReport, indent: &str) -> String {
    let mut text = String::new();
    for Failure { check, expected, actual } in &report.failures {
        text += &format!(
            "{indent}{check}\n{indent}  expected: {expected}\n{indent}  actual:   {actual}\n"
        );
    }
    if let Some(error) = &report.tool_error {
        let error = redact::mask_secrets(error);
        text += &format!("{indent}a tool call failed: {}\n", text::escape_controls(&error));
    }
    text
}

/// Returns the pass rate, the tokens and the latency over all runs of `reports`.
fn format_statistics(reports: &[CaseReport]) -> String {
    let sum = |get_value: fn(&CaseReport) -> u64| {
        reports.iter().map(get_value).fold(0, u64::saturating_add)
    };
    let (run_count, passed_count) =
        (sum(|it| it.run_count as u64), sum(|it| it.passed_count as u64));
    format!(
        "{passed_count}/{run_count} runs passed, {}%; mean {} tokens; latency mean {} ms, max {} ms",
        passed_count * 100 / run_count,
        sum(|it| it.total_token_count) / run_count,
        sum(|it| it.total_duration_ms) / run_count,
        reports.iter().map(|it| it.max_duration_ms).max().unwrap_or(0),
    )
}

fn count_failed(reports: &[CaseReport]) -> usize {
    reports.iter().filter(|report| !report.has_passed()).count()
}

pub fn format_summary(reports: &[CaseReport]) -> String {
    let failed_count = count_failed(reports);
    let is_repeated = reports.iter().any(|report| report.run_count > 1);
    let statistics =
        if is_repeated { format!(" ({})", format_statistics(reports)) } else { String::new() };
    format!("{} passed, {failed_count} failed{statistics}\n", reports.len() - failed_count)
}

pub fn build_json(name: &str, reports: &[CaseReport]) -> Value {
    let build_failure = |Failure { check, expected, actual }: &Failure| json!({"check": check, "expected": expected, "actual": actual});
    let build_case = |report: &CaseReport| {
        let run_count = report.run_count as u64;
        json!({
            "name": report.name,
            "passed": report.has_passed(),
            "runs": run_count,
            "passedRuns": report.passed_count as u64,
            "passRate": report.passed_count as f64 / run_count as f64,
            "meanTokens": report.total_token_count / run_count,
            "meanLatencyMs": report.total_duration_ms / run_count,
            "maxLatencyMs": report.max_duration_ms,
            "updated": report.is_recording_updated,
            "failures": report.failures.iter().map(build_failure).collect::<Value>(),
        })
    };
    let failed_count = count_failed(reports) as u64;
    let mut summary = json!({"name": name, "passed": reports.len() as u64 - failed_count, "failed": failed_count});
    summary["cases"] = reports.iter().map(build_case).collect();
    summary
}

pub fn format_junit(name: &str, reports: &[CaseReport]) -> String {
    let (name, case_count, failed_count) = (escape_xml(name), reports.len(), count_failed(reports));
    let counts = format!("tests=\"{case_count}\" failures=\"{failed_count}\" errors=\"0\"");
    let mut xml = format!(
        "<?xml version=\"1.0\" encoding=\"UTF-8\"?>\n<testsuites {counts}>\n<testsuite name=\"{name}\" {counts}>\n"
    );
    for report in reports {
        let (case_name, ms) = (escape_xml(&report.name), report.total_duration_ms);
        let time = format!("{}.{:03}", ms / 1000, ms % 1000);
        xml += &format!("<testcase name=\"{case_name}\" classname=\"{name}\" time=\"{time}\">");
        if let Some(Failure { check, expected, actual }) = report.failures.first() {
            let message = escape_xml(&format!("{check}: expected {expected}, actual {actual}"));
            let details = escape_xml(&format_failures(report, ""));
            xml += &format!("<failure message=\"{message}\">{details}</failure>");
        }
        xml += "</testcase>\n";
    }
    xml + "</testsuite>\n</testsuites>\n"
}

/// Escapes markup, and the characters that XML 1.0 cannot represent.
fn escape_xml(text: &str) -> String {
    let mut escaped = String::new();
    for character in text::escape_controls_except(text, &['\n']).chars() {
        match character {
            '&' => escaped += "&amp;",
            '<' => escaped += "&lt;",
            '>' => escaped += "&gt;",
            '"' => escaped += "&quot;",
            '\u{fffe}' | '\u{ffff}' => escaped.extend(character.escape_unicode()),
            _ => escaped.push(character),
        }
    }
    escaped
}
