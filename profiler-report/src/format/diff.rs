//! A comparison, for people and for programs.

use std::io::{self, Write};

use profiler_proto::v1::Table;
use serde_json::{Value, json};

use super::json::{kind_name, known};
use super::names::{Names, width};
use super::table::{summary, write_rest};
use crate::Measure;
use crate::diff::{Change, Diff, Scale, Verdict};
use crate::text::total;

pub fn signed(change: &Change, measure: &Measure) -> String {
    let sign = ["-", "", "+"][(change.ns().signum() + 1) as usize];
    format!("{sign}{}", measure.amount(change.after_ns.abs_diff(change.before_ns)))
}

pub fn relative(change: &Change) -> String {
    match change.before_ns {
        0 => "new".into(),
        before => format!("{:+.1}%", change.ns() as f64 * 100.0 / before as f64),
    }
}

pub fn verdict(change: &Change) -> &'static str {
    match change.verdict {
        Verdict::Noise => "noise",
        Verdict::WithTotal => "as total",
        Verdict::Real if change.ns() > 0 => "MORE",
        Verdict::Real => "LESS",
    }
}

/// `1.00 s → 1.20 s: +200.0 ms, +20.0%, beyond the noise of ±115.0 ms`
pub fn describe(change: &Change, measure: &Measure) -> String {
    let [before, after, noise] =
        [change.before_ns, change.after_ns, change.noise_ns].map(|ns| measure.amount(ns));
    let verdict = match change.verdict {
        _ if change.noise_ns == 0 => "of unknown noise".into(),
        Verdict::Noise => "within the noise".into(),
        Verdict::WithTotal => "in step with the total".into(),
        Verdict::Real => format!("beyond the noise of ±{noise}"),
    };
    format!("{before} → {after}: {}, {}, {verdict}", signed(change, measure), relative(change))
}

/// What was compared, and how the total changed.
pub fn overview(diff: &Diff) -> Vec<String> {
    let mut lines = Vec::new();
    for (name, side) in ["before:", "after:"].into_iter().zip(&diff.sides) {
        let summary = summary(side).into_iter().enumerate();
        lines.extend(summary.map(|(index, line)| format!("{:<8}{line}", if index == 0 { name } else { "" })));
    }
    match diff.scale {
        Scale::Total => lines.push("before is scaled to the same total, so shares are compared".into()),
        Scale::Time if diff.factor != 1.0 => {
            lines.push(format!("before is scaled by {:.3}, to the same length of time", diff.factor));
        }
        _ => {}
    }
    if diff.scale != Scale::Total {
        lines.push(format!("total:  {}", describe(&diff.total, &diff.measure())));
    }
    lines
}

pub fn write_table(out: &mut impl Write, diff: &Diff, limit: usize, columns: usize) -> io::Result<()> {
    let (measure, rows) = (diff.measure(), &diff.rows[..limit.min(diff.rows.len())]);
    let names = Names::new(diff.by, rows.iter().map(|(row, _)| row));
    let cells = |[before, after, change, relative, verdict]: [&str; 5]| {
        format!("{before:>9} {after:>9} {change:>10} {relative:>8}  {verdict:<8}  ")
    };
    let compared = if diff.is_cumulative { "cumulative" } else { "self" };
    writeln!(out, "{}\n", overview(diff).join("\n"))?;
    writeln!(out, "{}by {compared} {}", cells(["before", "after", "change", "", ""]), measure.name)?;
    for (row, change) in rows {
        let [before, after] = [change.before_ns, change.after_ns].map(|ns| measure.amount(ns));
        let cells = cells([&before, &after, &signed(change, &measure), &relative(change), verdict(change)]);
        writeln!(out, "{cells}{}", names.fitted(row, columns.saturating_sub(width(&cells)).max(12)))?;
    }
    write_rest(
        out,
        &Table { rows_left_out: (diff.rows.len() - rows.len()) as u64, ..Table::default() },
        limit,
    )?;
    let count = |verdict| diff.rows.iter().filter(|(_, change)| change.verdict == verdict).count();
    match (count(Verdict::Real), count(Verdict::WithTotal)) {
        (0, 0) => writeln!(out, "\nEvery row is within the sampling noise."),
        (0, _) => writeln!(
            out,
            "\nNo row stands out from the total: a slower machine, or slower code throughout, looks so."
        ),
        (real, _) => writeln!(out, "\nRows marked MORE or LESS: {real}."),
    }
}

pub fn write_json(out: &mut impl Write, diff: &Diff, limit: usize) -> io::Result<()> {
    let [before, after] = diff.sides.each_ref().map(|side| {
        let coverage = side.coverage.clone().unwrap_or_default();
        json!({
            "samples": side.samples, "lost": total(&coverage.lost), "incomplete": side.incomplete,
            "start_unix_ns": coverage.start_unix_ns, "end_unix_ns": coverage.end_unix_ns, "missing": coverage.missing,
        })
    });
    let rows = diff.rows.iter().take(limit).map(|(row, change)| {
        json!({
            "name": row.name, "module": known(&*row.module), "file": known(&*row.file), "line": known(row.line),
            "kind": known(row.kind()).map(kind_name), "before_ns": change.before_ns, "after_ns": change.after_ns,
            "noise_ns": change.noise_ns, "verdict": change.verdict,
        })
    });
    let measure = diff.measure();
    let json = json!({
        "before": before, "after": after, "scale": diff.factor, "unit": measure.unit_name(), "measure": measure.name,
        "total": diff.total, "rows": rows.collect::<Value>(),
    });
    writeln!(out, "{json}")
}
