//! Call counts as cProfile's table, and as JSON.

use std::io::{self, Write};

use profiler_proto::v1::{CallCounts, CallRow, CallsSummary, Function};
use serde_json::{Value, json};

use super::causes::Causes;
use super::json::{kind_name, known};
use super::names::file_or_module;
use super::pstats::builtin_as_in_cprofile;
use crate::generics::fold;
use crate::profile::Set;
use crate::text::{duration, local_time, place, printable};

pub(super) fn parts(function: &Option<Function>, counts: Option<CallCounts>) -> (Function, CallCounts) {
    (function.clone().unwrap_or_default(), counts.unwrap_or_default())
}

/// An inexact count has a `~` before it, and the number of its note after the function.
pub fn write_table(
    out: &mut impl Write,
    summary: &CallsSummary,
    rows: &[CallRow],
    limit: usize,
) -> io::Result<()> {
    let sum = |of: fn(CallCounts) -> u64| rows.iter().filter_map(|row| row.counts).map(of).sum::<u64>();
    let about = if rows.iter().all(|row| row.inexact.is_empty()) { "" } else { "~" };
    let (calls, primitive) = (sum(|counts| counts.ncalls), sum(|counts| counts.primitive));
    writeln!(
        out,
        "{about}{calls} function calls ({about}{primitive} primitive calls) in {:.3} seconds",
        seconds(summary.total_ns)
    )?;
    let covered = duration(summary.end_unix_ns.saturating_sub(summary.start_unix_ns).max(0) as u64);
    writeln!(
        out,
        "Covers {covered} from {}, until {}.",
        local_time(summary.start_unix_ns),
        printable(&summary.ended)
    )?;
    let (period, overhead) = (duration(summary.period_ns), duration(summary.overhead_ns));
    writeln!(
        out,
        "Times are CPU time, sampled every {period}, without the {overhead} that the probes cost.\n"
    )?;

    writeln!(
        out,
        "{:>13} {:>8} {:>8} {:>8} {:>8} filename:lineno(function)",
        "ncalls", "tottime", "percall", "cumtime", "percall"
    )?;
    let mut reasons = Set::<&str>::default();
    for row in rows.iter().take(limit) {
        let (function, CallCounts { ncalls, primitive, tottime_ns, cumtime_ns, .. }) =
            parts(&row.function, row.counts);
        let about = if row.inexact.is_empty() { "" } else { "~" };
        let count = if primitive == ncalls {
            format!("{about}{ncalls}")
        } else {
            format!("{about}{ncalls}/{primitive}")
        };
        write!(out, "{count:>13}")?;
        for ns in [tottime_ns, tottime_ns / ncalls.max(1), cumtime_ns, cumtime_ns / primitive.max(1)] {
            write!(out, " {:>8.3}", seconds(ns))?;
        }
        let file = file_or_module(&function.file, &function.module);
        let name = builtin_as_in_cprofile((&function).into()).map_or_else(
            || format!("{}({})", place(file, function.line), fold(&function.name, function.kind())),
            |name| format!("{{{name}}}"),
        );
        write!(out, " {}", printable(&name))?;
        for reason in &row.inexact {
            write!(out, " [{}]", reasons.insert_full(reason).0 + 1)?;
        }
        writeln!(out)?;
    }
    if rows.len() > limit {
        writeln!(out, "({} more rows; --limit shows them)", rows.len() - limit)?;
    }
    let mut notes = Causes::of_notes(summary);
    for (reason, number) in reasons.iter().zip(1..) {
        writeln!(out, "[{number}] Inexact: {}.", printable(&notes.take(reason)))?;
    }
    notes.sentences().try_for_each(|note| writeln!(out, "Note: {}.", printable(&note)))?;
    summary.remarks.iter().try_for_each(|remark| writeln!(out, "{}.", printable(remark)))
}

pub(super) fn seconds(ns: u64) -> f64 {
    ns as f64 / 1e9
}

pub fn write_json(
    out: &mut impl Write,
    summary: &CallsSummary,
    rows: &[CallRow],
    limit: usize,
) -> io::Result<()> {
    let describe = |(function, counts): (Function, CallCounts)| {
        json!({
            "name": function.name, "module": known(&*function.module), "file": known(&*function.file),
            "line": known(function.line), "kind": kind_name(function.kind()),
            "ncalls": counts.ncalls, "primitive": counts.primitive,
            "tottime_ns": counts.tottime_ns, "cumtime_ns": counts.cumtime_ns,
        })
    };
    let rows = rows.iter().take(limit).map(|row| {
        let mut json = describe(parts(&row.function, row.counts));
        json["exact"] = row.inexact.is_empty().into();
        json["inexact"] = row.inexact.clone().into();
        json["callers"] =
            row.callers.iter().map(|caller| describe(parts(&caller.function, caller.counts))).collect();
        json
    });
    let json = json!({
        "start_unix_ns": summary.start_unix_ns, "end_unix_ns": summary.end_unix_ns, "ended": summary.ended,
        "clock": "cpu", "period_ns": summary.period_ns, "total_ns": summary.total_ns, "overhead_ns": summary.overhead_ns,
        "notes": summary.notes, "remarks": summary.remarks, "rows": rows.collect::<Value>(),
    });
    writeln!(out, "{json}")
}
