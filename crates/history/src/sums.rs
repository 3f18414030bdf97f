//! The sum of each hour's windows.

use foldhash::HashMap;

use crate::counts::{Counts, ThreadCounts, add_losses};
use crate::file::{HistoryFile, Window};
use crate::{Result, hull};

const HOUR_NS: i64 = 3_600_000_000_000;
/// A sum that grows past this many counts is ended, and the hour goes on in another.
const MAX_COUNTS: usize = 1_500_000;

/// Windows with the same key may be summed.
pub(crate) fn key(window: &Window) -> (i64, i64) {
    (window.span.start.div_euclid(HOUR_NS), window.period_ns)
}

/// The windows that come after those of the last sum.
pub(crate) fn unsummed(windows: &[Window]) -> impl Iterator<Item = &Window> {
    let summed = windows.iter().filter_map(|window| Some(*window.summed.as_ref()?.end())).max().unwrap_or(0);
    windows.iter().filter(move |window| window.summed.is_none() && window.id > summed)
}

/// Sums those. Gives the greatest id in the file.
pub(crate) fn add_sums(file: &HistoryFile) -> Result<i64> {
    let (windows, _) = file.windows()?;
    let mut last_id = windows.last().map_or(0, |window| window.id);
    let unsummed: Vec<&Window> = unsummed(&windows).collect();
    // No sum reaches across a hole, or the hole would go with its parts.
    for mut run in unsummed.chunk_by(|a, b| key(a) == key(b) && a.id + 1 == b.id) {
        while let Some(&first) = run.first() {
            let mut sum = Window { id: last_id + 1, samples: 0, ..first.clone() };
            let (mut counts, mut by_stack) = (Counts::default(), HashMap::<(u32, u32), u64>::default());
            let mut is_hole = None;
            while by_stack.len() < MAX_COUNTS
                && let Some((window, rest)) = run.split_first()
            {
                let part: Counts = file.counts(window.id)?;
                if *is_hole.get_or_insert(part.is_hole()) != part.is_hole() {
                    break;
                }
                run = rest;
                for thread in &part.threads {
                    thread.stacks().for_each(|(stack, count)| {
                        *by_stack.entry((thread.thread, stack)).or_default() += count
                    });
                }
                add_losses(&mut counts.lost, part.lost);
                // All of a file is from one run of the daemon.
                counts.has_waits |= part.has_waits;
                counts.throttled += part.throttled;
                counts.definitions = counts.definitions.max(part.definitions);
                sum.span = hull(sum.span, window.span.clone());
                (sum.samples, sum.odometer_ns) = (sum.samples + window.samples, window.odometer_ns);
                sum.summed = Some(first.id..=window.id);
            }
            counts.threads = ThreadCounts::group(
                by_stack.into_iter().map(|((thread, stack), count)| (thread, stack, count)).collect(),
            );
            file.change(|| file.add_window(&sum, &counts))?;
            last_id += 1;
        }
    }
    Ok(last_id)
}

/// Of the windows that a sum stands for, those that are still there. `windows` is in order.
pub(crate) fn parts<'a>(
    windows: &'a [Window],
    sum: &Window,
) -> impl Iterator<Item = &'a Window> + Clone + use<'a> {
    let (first, last) = sum.summed.clone().map_or((0, 0), |ids| ids.into_inner());
    let from_first = windows[windows.partition_point(|window| window.id < first)..].iter();
    from_first.take_while(move |window| window.id <= last).filter(|window| window.summed.is_none())
}
