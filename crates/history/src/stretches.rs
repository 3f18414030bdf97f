//! When a file's writer was sampling.
//!
//! A file is from one unbroken run of the timer, and numbers its windows in turn. So the time between two
//! of its windows was idle, unless a number is missing there.

use std::collections::BTreeMap;

use profiler_model::time::hull;
use profiler_report::Covered;

use crate::file::Window;
use crate::sums;

/// `windows` is in order.
pub(crate) fn of(windows: &[Window]) -> Covered {
    // By first id: the last id, and the span. A sum stands for its parts once they are gone.
    let mut pieces = BTreeMap::new();
    for window in windows {
        pieces.insert(window.id, (window.id, window.summed.is_none().then(|| window.span.clone())));
        if let Some(ids) = window.summed.as_ref().filter(|_| sums::parts(windows, window).next().is_none()) {
            pieces.insert(*ids.start(), (*ids.end(), Some(window.span.clone())));
        }
    }
    let (mut covered, mut stretch, mut reached) = (Covered::default(), None, 0);
    for (first, (last, span)) in pieces {
        if first > reached + 1 {
            covered.add(stretch.take().unwrap_or_default());
        }
        (stretch, reached) = (stretch.into_iter().chain(span).reduce(hull), reached.max(last));
    }
    covered.add(stretch.unwrap_or_default());
    covered
}
