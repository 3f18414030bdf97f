//! Closing targets' files off the driver's thread.

use std::ops::Deref;
use std::sync::LazyLock;
use std::time::Duration;

use crate::pool::{Claims, IDLE_LIMIT, Pool, Priority, Settings, TICK};

const CLOSING: Settings = Settings {
    name: "close",
    priority: Priority::Usual,
    patience: Duration::from_secs(1),
    most_threads: 16,
    most_in_group: 1,
    most_stuck: 64,
    idle_limit: IDLE_LIMIT,
    tick: TICK,
};

static CLOSERS: LazyLock<Option<Pool<(), ()>>> = LazyLock::new(|| Pool::new(CLOSING).ok());

/// A value that another thread drops. The last descriptor of a deleted file frees its blocks, and the last of a
/// detached mount unmounts it. Either waits for the file system.
pub(crate) struct Held<T: Send + 'static>(Option<T>);

impl<T: Send> Held<T> {
    pub(crate) fn new(value: T) -> Self {
        Self(Some(value))
    }
}

impl<T: Send> Deref for Held<T> {
    type Target = T;

    fn deref(&self) -> &T {
        self.0.as_ref().expect("it is taken only at the drop")
    }
}

impl<T: Send> Drop for Held<T> {
    fn drop(&mut self) {
        if let Some(closers) = &*CLOSERS {
            let value = self.0.take();
            closers.run(Claims::NONE, |()| drop(value));
        }
    }
}
