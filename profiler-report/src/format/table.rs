//! The table for people.

use std::io::{self, Write};

use profiler_proto::v1::{GroupBy, Kind, Row, Table};

use crate::Key;
use crate::text::{duration, local_time, place, printable, total_with_reasons};

pub fn write(out: &mut impl Write, table: &Table, key: &Key, limit: usize) -> io::Result<()> {
    let by = key.by;
    let coverage = table.coverage.clone().unwrap_or_default();
    write!(out, "{} samples, {} of CPU time", table.samples, duration(table.total_ns))?;
    if coverage.end_unix_ns != 0 {
        write!(out, ", from {} to {}", local_time(coverage.start_unix_ns), local_time(coverage.end_unix_ns))?;
    }
    write!(out, "\nlost: {}, incomplete: {}", total_with_reasons(&coverage.lost), table.incomplete)?;
    if coverage.throttled > 0 {
        write!(out, "; the kernel paused the timer {} times, so some time is missing", coverage.throttled)?;
    }

    for missing in &coverage.missing {
        write!(out, "\nmissing: {}", printable(missing))?;
    }
    let key = match by {
        GroupBy::Label => printable(&key.label).into(),
        _ => by.as_str_name().trim_start_matches("GROUP_BY_").to_lowercase(),
    };
    writeln!(
        out,
        "\n\n{:>7} {:>10} {:>7} {:>10} {:>10}  {key}",
        "self%", "self", "cumul%", "cumul", "recursive"
    )?;
    let share = |part: u64, whole: u64| format!("{:.1}%", part as f64 * 100.0 / whole.max(1) as f64);
    for row in table.rows.iter().take(limit) {
        let recursive = if row.recursive_samples == 0 {
            String::new()
        } else {
            share(row.recursive_samples, row.cumul_samples)
        };
        writeln!(
            out,
            "{:>7} {:>10} {:>7} {:>10} {recursive:>10}  {}",
            share(row.self_ns, table.total_ns),
            duration(row.self_ns),
            share(row.cumul_ns, table.total_ns),
            duration(row.cumul_ns),
            printable(&label(row, by)),
        )?;
    }
    if let more @ 1.. = table.rows_left_out + table.rows.len().saturating_sub(limit) as u64 {
        writeln!(out, "({more} more rows; --limit shows them)")?;
    }
    Ok(())
}

fn label(row: &Row, by: GroupBy) -> String {
    let detail = match by {
        GroupBy::Process => format!("pid {}", row.pid),
        GroupBy::Thread => format!("pid {}, tid {}", row.pid, row.tid),
        GroupBy::Function if row.kind() == Kind::Native => row.module.clone(),
        _ if !row.file.is_empty() => place(&row.file, row.line),
        _ => row.module.clone(),
    };
    let detail = if row.node.is_empty() { detail } else { format!("{detail} on {}", row.node) };
    // A function without a symbol is named for its module already.
    if detail.is_empty() || row.name.starts_with(&format!("{detail}+0x")) {
        row.name.clone()
    } else {
        format!("{} ({detail})", row.name)
    }
}

#[cfg(test)]
mod tests {
    use profiler_proto::v1::SortBy;

    use super::*;
    use crate::testing::profile_of;

    #[test]
    fn shows_losses_and_keeps_names_as_text() {
        let mut profile = profile_of(&[(1, "main f\x1b[2J f\x1b[2J", 3), (1, "main", 1), (1, "x", 0)]);
        profile.coverage.end_unix_ns = 0;
        profile.coverage.lost.insert("ring_buffer_full".into(), 7);
        let mut out = Vec::new();
        write(
            &mut out,
            &crate::table(&profile, GroupBy::Function, SortBy::Self_),
            &GroupBy::Function.into(),
            1,
        )
        .unwrap();
        let expected = "4 samples, 4.0 ms of CPU time\nlost: 7 (ring_buffer_full 7), incomplete: 0\n\n  \
            self%       self  cumul%      cumul  recursive  function\n  \
            75.0%     3.0 ms   75.0%     3.0 ms     100.0%  f\\u{1b}[2J (app.py:1)\n\
            (1 more rows; --limit shows them)\n";
        assert_eq!(String::from_utf8(out).unwrap(), expected);
    }
}
