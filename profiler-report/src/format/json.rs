//! The table for programs.

use std::io::{self, Write};

use profiler_proto::v1::{Kind, Row, Table};
use serde::Serialize;

use crate::text::total;

#[derive(Serialize)]
struct JsonTable<'a> {
    samples: u64,
    total_ns: u64,
    period_ns: u64,
    lost: u64,
    incomplete: u64,
    throttled: u64,
    start_unix_ns: i64,
    end_unix_ns: i64,
    missing: &'a [String],
    rows: Vec<JsonRow<'a>>,
}

#[derive(Serialize)]
struct JsonRow<'a> {
    name: &'a str,
    module: Option<&'a str>,
    file: Option<&'a str>,
    line: Option<u32>,
    kind: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pid: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    tid: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    node: Option<&'a str>,
    #[serde(rename = "self")]
    self_samples: u64,
    cumul: u64,
    recursive: u64,
    frames: u64,
    self_ns: u64,
    cumul_ns: u64,
}

pub fn write(out: &mut impl Write, table: &Table, limit: usize) -> io::Result<()> {
    let coverage = table.coverage.clone().unwrap_or_default();
    let json = JsonTable {
        samples: table.samples,
        total_ns: table.total_ns,
        period_ns: coverage.period_ns,
        lost: total(&coverage.lost),
        incomplete: table.incomplete,
        throttled: coverage.throttled,
        start_unix_ns: coverage.start_unix_ns,
        end_unix_ns: coverage.end_unix_ns,
        missing: &coverage.missing,
        rows: table.rows.iter().take(limit).map(json_row).collect(),
    };
    serde_json::to_writer(&mut *out, &json)?;
    writeln!(out)
}

fn json_row(row: &Row) -> JsonRow<'_> {
    JsonRow {
        name: &row.name,
        module: known(&row.module),
        file: known(&row.file),
        line: known(row.line),
        kind: known(row.kind()).map(kind_name),
        pid: known(row.pid),
        tid: known(row.tid),
        node: known(&row.node),
        self_samples: row.self_samples,
        cumul: row.cumul_samples,
        recursive: row.recursive_samples,
        frames: row.frames,
        self_ns: row.self_ns,
        cumul_ns: row.cumul_ns,
    }
}

/// The API says "unknown" with a zero or an empty string, and JSON with null.
pub(super) fn known<T: Default + PartialEq>(value: T) -> Option<T> {
    (value != T::default()).then_some(value)
}

pub(super) fn kind_name(kind: Kind) -> String {
    kind.as_str_name().trim_start_matches("KIND_").to_lowercase()
}
