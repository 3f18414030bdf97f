//! A question about a span of history.

use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering};

use profiler_report::collector::{Collector, Limit, Shape};
use profiler_report::{Coverage, Selector};

use crate::error::{Error, Result};

pub struct Query<'a> {
    /// Unix time. It is widened to whole windows.
    pub span: Range<i64>,
    pub selector: &'a Selector,
    pub shape: &'a Shape,
    /// For the profile, the table if it is for one, and the reading.
    pub limit: Limit,
    pub is_cancelled: &'a AtomicBool,
}

impl<'a> Query<'a> {
    pub(crate) fn collector(&self, coverage: Coverage) -> Collector<'a> {
        Collector::new(coverage, self.selector, self.shape.clone(), self.limit)
    }

    pub(crate) fn check_cancelled(&self) -> Result<()> {
        if self.is_cancelled.load(Ordering::Relaxed) { Err(Error::Cancelled) } else { Ok(()) }
    }
}
