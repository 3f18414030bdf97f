//! Values as people read them.

use std::borrow::Cow;

pub use profiler_model::some_of;

/// Escapes what would steer a terminal or break a line. Names come from the target, which may be hostile.
pub fn printable(text: &str) -> Cow<'_, str> {
    let steers = |c: char| c.is_control() || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    // Without a branch for each byte.
    let is_plain = text.bytes().fold(true, |is_plain, byte| is_plain & (b' '..=b'~').contains(&byte));
    if is_plain || !text.contains(steers) {
        return text.into();
    }
    text.chars().map(|c| if steers(c) { c.escape_default().to_string() } else { c.to_string() }).collect()
}

pub fn duration(ns: u64) -> String {
    match ns {
        0 => "0".into(),
        1..1_000_000 => format!("{:.0} µs", ns as f64 / 1e3),
        1_000_000..1_000_000_000 => format!("{:.1} ms", ns as f64 / 1e6),
        _ => format!("{:.2} s", ns as f64 / 1e9),
    }
}

pub fn local_time(unix_ns: i64) -> String {
    local(unix_ns, "%F %T")
}

/// To the microsecond.
pub fn time_of_day(unix_ns: i64) -> String {
    local(unix_ns, "%T%.6f")
}

pub(crate) fn local(unix_ns: i64, format: &str) -> String {
    let time = jiff::Timestamp::from_nanosecond(unix_ns.into()).unwrap_or_default();
    time.to_zoned_datetime(jiff::tz::TimeZone::system()).strftime(format).to_string()
}

/// A total and its parts: `3 (ring_buffer_full 2, store_full 1)`.
pub fn total_with_reasons(counts: &std::collections::BTreeMap<String, u64>) -> String {
    let counted = counts.iter().filter(|(_, count)| **count > 0);
    let reasons: Vec<String> =
        counted.map(|(reason, count)| format!("{} {count}", printable(reason))).collect();
    if reasons.is_empty() { "0".into() } else { format!("{} ({})", total(counts), reasons.join(", ")) }
}

pub fn total(counts: &std::collections::BTreeMap<String, u64>) -> u64 {
    counts.values().fold(0, |sum, count| sum.saturating_add(*count))
}

pub fn percent(part: u64, whole: u64) -> f64 {
    part as f64 * 100.0 / whole.max(1) as f64
}

/// The end of a path: its file and folder.
pub fn short_path(path: &str) -> &str {
    last_parts(path, 2)
}

pub(crate) fn last_parts(path: &str, count: usize) -> &str {
    path.rmatch_indices('/').nth(count - 1).map_or(path, |(at, _)| &path[at + 1..])
}

/// `file:line`, or the file alone when the line is unknown.
pub fn place(file: &str, line: u32) -> String {
    if line == 0 { file.into() } else { format!("{file}:{line}") }
}
