//! When a daemon sampled, and what can be said of the rest of a span.

use std::ops::Range;

use profiler_report::Covered;
use profiler_report::text::duration;

#[derive(Default)]
pub struct Sampled {
    /// The times that the answer has, idle ones too.
    pub covered: Covered,
    /// For wall time: those that were sampled without `--off-cpu`.
    pub without_waits: Covered,
    /// Those beside a file that has no idle windows.
    pub maybe_idle: Covered,
}

impl Sampled {
    /// Sentences about the holes in a span. [`crate::NO_WAITS`] tells of those that only lack waits.
    pub fn describe_holes(&self, span: Range<i64>) -> Vec<String> {
        let mut explained = self.covered.clone();
        let [unsampled_ns, known_ns] = [&self.without_waits, &self.maybe_idle].map(|more| {
            explained.add_all(more);
            explained.holes_ns(span.clone())
        });
        let causes = [
            (known_ns, "the daemon was not sampling or its history is gone"),
            (
                unsampled_ns - known_ns,
                "the daemon was idle or not sampling: its history there has no idle windows to tell which",
            ),
        ];
        let causes = causes.into_iter().filter(|(ns, _)| *ns > 0);
        causes.map(|(ns, cause)| format!("{} of the span, in which {cause}", duration(ns))).collect()
    }
}
