//! What an exporter asks of the place that it sends to.

use std::time::Duration;

use anyhow::Result;
use profiler_history::{Cursor, StoredWindow};

pub(crate) const FIRST_RETRY: Duration = Duration::from_secs(1);

/// A failure after which the server asked for this long a rest.
#[derive(Debug, thiserror::Error)]
#[error("it asked for a rest of {0:?}")]
pub(crate) struct Throttled(pub(crate) Duration);

/// Samples that a server turned down for good, and why it did the last.
#[derive(Default)]
pub(crate) struct Refused {
    pub(crate) samples: u64,
    pub(crate) why: String,
}

impl Refused {
    pub(crate) fn add(&mut self, samples: u64, why: String) {
        if samples > 0 {
            *self = Self { samples: self.samples + samples, why };
        }
    }
}

pub(crate) trait Sink: Send {
    /// Whether it answers queries as history does, for which it takes sums and idle windows too.
    fn mirrors_history(&self) -> bool;
    /// The cursor is saved after this many windows.
    fn at_once(&self) -> usize;
    fn prepare(&mut self, cursor: &mut Cursor) -> Result<()>;
    /// After an error it is given the same windows again.
    fn send(&mut self, windows: &[StoredWindow], cursor: &Cursor) -> Result<Refused>;
}
