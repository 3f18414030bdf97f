//! When the fleet's hosts were sampling.
//!
//! A run is the windows of one file and hour. A break in sampling ends the file, so a run is unbroken.

use std::ops::Range;

use anyhow::Result;
use profiler_history::{DAMAGED, NOT_WRITTEN};
use profiler_report::text::duration;
use profiler_report::{Coverage, Covered};

use super::read::Fleet;
use super::schema::SECOND;
use super::sql::Span;

#[derive(Default)]
pub(crate) struct Uptimes {
    /// The times for which any host has what is asked.
    pub(crate) covered: Covered,
    /// With those that lack the waits asked for.
    sampled: Covered,
    hosts: u64,
    /// Of the hosts that have holes of their own in the span: how many, and the most that one lacks.
    interrupted: u64,
    most_lacked_ns: u64,
}

/// Each has its start in the high half and its end in the low, in seconds.
type Stretches = Vec<u64>;

fn unpack(stretch: &u64) -> Range<i64> {
    (stretch >> 32) as i64 * SECOND..i64::from(*stretch as u32) * SECOND
}

impl Fleet {
    pub(crate) fn uptimes(&self, span: &Span, needs_waits: bool) -> Result<Uptimes> {
        let ([first, last], needs_waits) = (span.hours(), u8::from(needs_waits));
        let is_gone = format!("has(lost_reasons, '{DAMAGED}') OR has(lost_reasons, '{NOT_WRITTEN}')");
        // The hours on either side show whether a hole at an end of the span is one.
        let runs = format!(
            "SELECT host, if({is_gone}, id, 0) AS gone, min(has_waits) >= {needs_waits} AS fits, \
             toUInt64(min(start_s)) * 4294967296 + max(end_s) AS stretch FROM {} \
             WHERE hour BETWEEN {} AND {} AND (last_summed = 0 OR stands_alone) GROUP BY host, run, gone",
            self.table("windows"),
            first.saturating_sub(1),
            last + 1
        );
        let hosts = format!(
            "SELECT arraySort(groupArrayIf(stretch, gone = 0 AND fits)) AS fitting, \
             arraySort(groupArrayIf(stretch, gone = 0 AND NOT fits)) AS unfit, \
             arraySort(groupArrayIf(stretch, gone > 0)) AS unread FROM ({runs}) GROUP BY host"
        );
        // Hosts that ran throughout share a row.
        let rows: Vec<(Stretches, Stretches, Stretches, u64)> = self.client.select(&format!(
            "SELECT fitting, unfit, unread, count() FROM ({hosts}) GROUP BY fitting, unfit, unread"
        ))?;
        let mut uptimes = Uptimes::default();
        for (fitting, unfit, unread, hosts) in rows {
            let [covered, mut sampled] = [fitting, unfit].map(|stretches| {
                let mut times = Covered::default();
                stretches.iter().for_each(|stretch| times.add(unpack(stretch)));
                unread.iter().for_each(|stretch| times.remove(unpack(stretch)));
                times
            });
            sampled.add_all(&covered);
            let within = span.cut(sampled.extent());
            if let lacked_ns @ 1.. = sampled.holes_ns(within.clone()) {
                uptimes.interrupted += hosts;
                uptimes.most_lacked_ns = uptimes.most_lacked_ns.max(lacked_ns);
            }
            uptimes.hosts += if within.is_empty() { 0 } else { hosts };
            uptimes.covered.add_all(&covered);
            uptimes.sampled.add_all(&sampled);
        }
        Ok(uptimes)
    }
}

impl Uptimes {
    /// From the first host's beginning to the last one's end.
    pub(crate) fn extent(&self) -> Range<i64> {
        self.sampled.extent()
    }

    /// Gives it its holes, and sentences about them.
    pub(crate) fn describe(&self, coverage: &mut Coverage) {
        let span = coverage.start_unix_ns..coverage.end_unix_ns;
        coverage.holes = self.covered.holes_in(span.clone());
        if let unsampled_ns @ 1.. = self.sampled.holes_ns(span) {
            coverage.missing.push(format!(
                "{} of the span, of which no host has sent windows, so nothing is known",
                duration(unsampled_ns)
            ));
        }
        if self.interrupted > 0 && self.hosts > 1 {
            coverage.missing.push(format!(
                "up to {} within the span from {} of {} hosts, which sent no windows of that time",
                duration(self.most_lacked_ns),
                self.interrupted,
                self.hosts
            ));
        }
    }
}
