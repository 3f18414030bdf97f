//! The table of Guile's statprof, with a column that counts a recursion once beside the one that does not.

use std::io::{self, Write};

use profiler_proto::v1::{CallRow, CallsSummary, Table};

use super::calls::{parts, seconds};
use super::names::file_or_module;
use super::table::{summary, write_rest};
use crate::Measure;
use crate::text::{percent, place, printable, short_path};

const LEGEND: &str = "Cumulative seconds count every frame of a recursion, as statprof does; corr. cum. counts each sample once.";

struct Line {
    /// Every frame, once for each sample, and at the leaf.
    ns: [u64; 3],
    calls: Option<String>,
    procedure: String,
}

fn procedure(name: &str, file: &str, module: &str, line: u32) -> String {
    match short_path(file_or_module(file, module)) {
        "" => printable(name).into(),
        file => printable(&format!("{}:{name}", place(file, line))).into(),
    }
}

fn write_lines(out: &mut impl Write, lines: &[Line], total_ns: u64, is_time: bool) -> io::Result<()> {
    let has_calls = lines.iter().any(|line| line.calls.is_some());
    writeln!(out, "%     cumulative  corr. cum.       self")?;
    writeln!(
        out,
        "time     seconds     seconds    seconds{}  procedure",
        if has_calls { "      calls" } else { "" }
    )?;
    for Line { ns, calls, procedure } in lines {
        let [frames, cumul, own] =
            ns.map(|ns| if is_time { format!("{:.2}", seconds(ns)) } else { "?".into() });
        let calls = calls.as_ref().map_or(String::new(), |calls| format!(" {calls:>10}"));
        writeln!(
            out,
            "{:>6.2} {frames:>9} {cumul:>11} {own:>10}{calls}  {procedure}",
            percent(ns[2], total_ns)
        )?;
    }
    Ok(())
}

fn write_totals(out: &mut impl Write, samples: u64, total_ns: Option<u64>, kind: &str) -> io::Result<()> {
    let total = total_ns.map_or("?".into(), |ns| format!("{:.3}", seconds(ns)));
    writeln!(out, "---\nSample count: {samples}\nTotal time: {total} seconds{kind}\n{LEGEND}")
}

pub fn write(out: &mut impl Write, table: &Table, limit: usize) -> io::Result<()> {
    let coverage = table.coverage.clone().unwrap_or_default();
    let is_time = Measure::of(&coverage).is_time();
    let lines = table.rows.iter().take(limit).map(|row| Line {
        ns: [row.frames_ns, row.cumul_ns, row.self_ns],
        calls: None,
        procedure: procedure(&row.name, &row.file, &row.module, row.line),
    });
    write_lines(out, &lines.collect::<Vec<_>>(), table.total_ns, is_time)?;
    write_rest(out, table, limit)?;
    let kind = if is_time && !coverage.measure.is_empty() {
        format!(" of {}", Measure::of(&coverage).name)
    } else {
        String::new()
    };
    write_totals(out, table.samples, is_time.then_some(table.total_ns), &kind)?;
    summary(table).iter().skip(1).try_for_each(|line| writeln!(out, "{line}"))
}

/// An inexact count has a `~` before it.
pub fn write_calls(
    out: &mut impl Write,
    summary: &CallsSummary,
    rows: &[CallRow],
    limit: usize,
) -> io::Result<()> {
    let lines = rows.iter().map(|row| {
        let (function, counts) = parts(&row.function, row.counts);
        Line {
            ns: [counts.frames_ns, counts.cumtime_ns, counts.tottime_ns],
            calls: Some(format!("{}{}", if row.inexact.is_empty() { "" } else { "~" }, counts.ncalls)),
            procedure: procedure(&function.name, &function.file, &function.module, function.line),
        }
    });
    let mut lines: Vec<Line> = lines.collect();
    lines.sort_by_key(|line| std::cmp::Reverse(line.ns[2]));
    lines.truncate(limit);
    write_lines(out, &lines, summary.total_ns, true)?;
    write_rest(out, &Table { rows_left_out: (rows.len() - lines.len()) as u64, ..Table::default() }, limit)?;
    write_totals(out, summary.total_ns / summary.period_ns.max(1), Some(summary.total_ns), "")
}
