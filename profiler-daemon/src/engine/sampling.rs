//! One timer, the store that its samples go to, and its books.

use std::collections::BTreeMap;

use profiler_common::maps::{Counters, Session};
use profiler_common::walk::WalkEnd;

use crate::bpf::{Kernel, Timer};
use crate::clock::{Now, SECOND};
use crate::stack::Stack;
use crate::store::{Store, ThreadLabel};

const RING_FULL: &str = "ring_buffer_full";
const STORE_FULL: &str = "store_full";

pub(super) struct Sampling {
    pub(super) session: Session,
    pub(super) period_ns: u64,
    pub(super) timer: Option<Timer>,
    pub(super) store: Store,
    /// The slot's counters when they were last read. They outlive sessions.
    counted: Counters,
    pub(super) books: Books,
}

#[derive(Default)]
pub(super) struct Books {
    pub(super) taken: u64,
    pub(super) stored: u64,
    pub(super) lost: BTreeMap<String, u64>,
    pub(super) incomplete: BTreeMap<String, u64>,
    pub(super) throttled: u64,
}

impl Sampling {
    pub(super) fn new(session: Session, frequency_hz: u32, store: Store, kernel: &Kernel) -> Self {
        let books = Books {
            lost: [RING_FULL, STORE_FULL].map(|reason| (reason.into(), 0)).into(),
            ..Books::default()
        };
        let period_ns = SECOND / u64::from(frequency_hz);
        Self { session, period_ns, timer: None, store, counted: kernel.counters(session.slot()), books }
    }

    pub(super) fn start(&mut self, kernel: &Kernel) -> anyhow::Result<()> {
        self.store.start_ns = crate::clock::unix_ns();
        self.timer = Some(kernel.start_timer(self.session, self.period_ns)?);
        Ok(())
    }

    pub(super) fn add(&mut self, unix_ns: i64, thread: ThreadLabel, stack: Stack) {
        let Some(window) = self.store.window_with_room(unix_ns) else {
            return self.lose(unix_ns, STORE_FULL, 1);
        };
        window.add(thread, stack.sites);
        self.books.stored += 1;
        if stack.end != WalkEnd::Root {
            *self.books.incomplete.entry(stack.end.reason().into()).or_default() += 1;
        }
    }

    fn lose(&mut self, unix_ns: i64, reason: &'static str, count: u64) {
        *self.books.lost.entry(reason.into()).or_default() += count;
        *self.store.window(unix_ns).lost.entry(reason).or_default() += count;
    }

    pub(super) fn throttled(&mut self, unix_ns: i64) {
        self.books.throttled += 1;
        self.store.window(unix_ns).throttled += 1;
    }

    pub(super) fn read_counters(&mut self, kernel: &Kernel, now: Now) {
        let counters = kernel.counters(self.session.slot());
        let before = std::mem::replace(&mut self.counted, counters);
        self.books.taken += counters.taken - before.taken;
        if counters.ring_full > before.ring_full {
            self.lose(now.unix_ns, RING_FULL, counters.ring_full - before.ring_full);
        }
    }
}
