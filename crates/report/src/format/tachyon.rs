//! The table of CPython 3.15's `profiling.sampling`, with each function counted once for each sample.

use std::io::{self, Write};

use profiler_proto::v1::{GroupBy, Row, SortBy};

use super::names::file_or_module;
use super::table::{write_rest, write_summary};
use crate::accounting::Sums;
use crate::text::{last_parts, percent, printable};
use crate::{Measure, Profile, Rows, first_rows};

const LEGEND: &str = "
Legend:
  nsamples: samples with the function at the leaf / anywhere on the stack, each counted once
  sample%: the share of all samples that have it at the leaf
  tottime: the time that those samples stand for
  cumul%: the share of all samples that have it on the stack
  cumtime: the time that those stand for, its callees' included
  filename:lineno(function): where the function begins, or by line, the line that was running";
const SUMMARY_ROWS: usize = 3;

fn name(row: &Row) -> String {
    let file = last_parts(file_or_module(&row.file, &row.module), 1);
    printable(&format!("{file}:{}({})", row.line, row.name)).into()
}

/// The unit of a column, and the nanoseconds in it.
fn unit(greatest_ns: u64) -> (&'static str, f64) {
    match greatest_ns {
        1_000_000_000.. => ("s", 1e9),
        1_000_000.. => ("ms", 1e6),
        _ => ("μs", 1e3),
    }
}

pub fn write(
    out: &mut impl Write,
    profile: &Profile,
    by: GroupBy,
    sort: SortBy,
    limit: usize,
) -> io::Result<()> {
    let (shown, is_time) =
        (first_rows(profile, &by.into(), sort, limit), Measure::of(&profile.coverage).is_time());
    let rows = || shown.rows.iter();
    let [own, cumul] = [|row: &Row| row.self_ns, |row: &Row| row.cumul_ns]
        .map(|ns: fn(&Row) -> u64| unit(rows().map(ns).max().unwrap_or(0)));
    let time = |ns: u64, (_, scale)| if is_time { format!("{:.3}", ns as f64 / scale) } else { "?".into() };
    write_summary(out, &shown)?;
    let [tottime, cumtime] = [("tottime", own.0), ("cumtime", cumul.0)]
        .map(|(name, unit)| if is_time { format!("{name} ({unit})") } else { name.into() });
    writeln!(out, "Profile Stats:")?;
    writeln!(
        out,
        "       nsamples   sample%  {tottime:>12}    cumul%  {cumtime:>12}  filename:lineno(function)"
    )?;
    for row in rows() {
        writeln!(
            out,
            "{:>15}  {:>8.1}  {:>12}  {:>8.1}  {:>12}  {}",
            format!("{}/{}", row.self_samples, row.cumul_samples),
            percent(row.self_ns, shown.total_ns),
            time(row.self_ns, own),
            percent(row.cumul_ns, shown.total_ns),
            time(row.cumul_ns, cumul),
            name(row)
        )?;
    }
    write_rest(out, &shown, limit)?;
    writeln!(out, "{LEGEND}")?;
    write_interesting(out, &Rows::of(profile, &GroupBy::Function.into()), shown.total_ns, limit)
}

/// Of the functions with most self time, but for the second list: a ratio of a few samples means nothing.
fn write_interesting(out: &mut impl Write, all: &Rows, total_ns: u64, limit: usize) -> io::Result<()> {
    let hottest = &Vec::from_iter(all.ranked(SortBy::Self_, limit, |_| true).0);
    let in_callees =
        |Sums { at_leaf, on_stack }| (on_stack.samples - at_leaf.samples, at_leaf.ns, on_stack.ns);
    let callers = Vec::from_iter(all.heaviest(in_callees, SUMMARY_ROWS, |_| true).0);
    let indirect = |row: &Row| row.cumul_samples - row.self_samples;
    let ratio = |row: &Row| row.self_samples as f64 / row.cumul_samples as f64;
    let mut list = |title: &str, rows: &[Row], rank: &dyn Fn(&Row) -> Option<(f64, String)>| {
        let mut ranked: Vec<_> = rows.iter().filter_map(|row| Some((rank(row)?, row))).collect();
        ranked.sort_by(|((a, _), _), ((b, _), _)| b.total_cmp(a));
        writeln!(out, "\n{title}:")?;
        ranked
            .iter()
            .take(SUMMARY_ROWS)
            .try_for_each(|((_, words), row)| writeln!(out, "  {words}: {}", name(row)))
    };
    list("Summary of Interesting Functions", &[], &|_| None)?;
    list("Functions with Highest Direct/Cumulative Ratio (Hot Spots)", hottest, &|row| {
        let share = percent(row.self_ns, total_ns);
        // To one digit, so that a function with one sample does not lead one with thousands.
        let rank = (ratio(row) * 10.0).round() + share / 101.0;
        (row.self_samples > 0)
            .then(|| (rank, format!("{:.3} direct/cumulative ratio, {share:.1}% direct samples", ratio(row))))
    })?;
    list("Functions with Most Time in Their Callees (Indirect Calls)", &callers, &|row| {
        let (samples, share) = (indirect(row), percent(row.cumul_ns, total_ns));
        (samples > 0).then(|| {
            (samples as f64, format!("{samples} indirect samples, {share:.1}% total stack presence"))
        })
    })?;
    list("Functions with Highest Call Magnification (Cumulative/Direct)", hottest, &|row| {
        let (times, direct) = (1.0 / ratio(row), row.self_samples);
        let words =
            format!("{times:.1}x call magnification, {} indirect samples for {direct} direct", indirect(row));
        (direct > 0 && indirect(row) > 0).then_some((times, words))
    })
}
