//! One timer, the store that its samples go to, and its books.

use std::ops::Range;
use std::sync::Arc;

use profiler_common::maps::{Counters, SessionKey};
use profiler_common::walk::WalkEnd;

use super::books::Books;
use crate::bpf::{Kernel, Timer};
use crate::clock::{Now, SECOND};
use crate::stack::Stack;
use crate::store::{Store, ThreadLabel};
use crate::symbolize::Site;

const RING_FULL: &str = "ring_buffer_full";
const STORE_FULL: &str = "store_full";

pub(super) struct Sampling {
    pub(super) session: SessionKey,
    pub(super) period_ns: u64,
    pub(super) timer: Option<Timer>,
    pub(super) store: Store,
    /// When it has run. Waits count for their part in this.
    pub(super) wall_ns: Range<u64>,
    /// The slot's counters when they were last read. They outlive sessions.
    counted: Counters,
    pub(super) books: Books,
}

impl Sampling {
    pub(super) fn new(session: SessionKey, frequency_hz: u32, store: Store, kernel: &Kernel) -> Self {
        let books = Books::new([RING_FULL, STORE_FULL]);
        let period_ns = SECOND / u64::from(frequency_hz);
        Self {
            session,
            period_ns,
            timer: None,
            store,
            wall_ns: u64::MAX..u64::MAX,
            counted: kernel.counters(session.slot()),
            books,
        }
    }

    pub(super) fn start(&mut self, kernel: &Kernel) -> anyhow::Result<()> {
        let now = Now::read();
        (self.store.start_ns, self.wall_ns.start) = (now.unix_ns, now.ns);
        self.timer = Some(kernel.start_timer(self.session, self.period_ns)?);
        Ok(())
    }

    pub(super) fn restart(&mut self, kernel: &Kernel) {
        if self.timer.take().is_some() {
            let timer = kernel.start_timer(self.session, self.period_ns);
            self.timer = timer.inspect_err(|error| tracing::error!("{error:#}")).ok();
        }
    }

    pub(super) fn add(&mut self, unix_ns: i64, thread: ThreadLabel, stack: Stack) {
        self.add_many(unix_ns, thread, (stack.sites(), stack.end), 1);
    }

    /// One of the timer's samples, which the scheduler's clock may have given another weight.
    pub(super) fn add_tick(&mut self, unix_ns: i64, thread: ThreadLabel, stack: Stack, weight: u64) {
        self.books.taken = self.books.taken.wrapping_add(weight).wrapping_sub(1);
        if weight > 0 {
            self.add_many(unix_ns, thread, (stack.sites(), stack.end), weight);
        }
    }

    /// `sites` runs from the leaf.
    pub(super) fn add_many<'a>(
        &mut self,
        unix_ns: i64,
        mut thread: ThreadLabel,
        (sites, end): (impl DoubleEndedIterator<Item = &'a Arc<Site>>, WalkEnd),
        count: u64,
    ) {
        thread.slice = self.store.slice(unix_ns);
        thread.gil_waiters = thread.gil_waiters.filter(|_| self.store.has_waits);
        if self.store.is_history {
            thread.forget_task_numbers();
        }
        let Some(window) = self.store.window_with_room(unix_ns) else {
            return self.lose(unix_ns..unix_ns, STORE_FULL, count);
        };
        self.books.stored += count;
        if end != WalkEnd::Root {
            self.books.note_incomplete(&thread, end, count);
        }
        let stack = window.stack(sites);
        window.count(thread, stack, count);
    }

    pub(super) fn lose(&mut self, span: Range<i64>, reason: &'static str, count: u64) {
        *self.books.lost.entry(reason.into()).or_default() += count;
        self.store.lose(span, reason, count);
    }

    pub(super) fn throttled(&mut self, unix_ns: i64) {
        self.books.throttled += 1;
        self.store.window(unix_ns).throttled += 1;
    }

    /// A sample that the kernel took before it had been told to pass over its cgroup.
    pub(super) fn disown(&mut self) {
        self.counted.taken += 1;
    }

    /// The ring had room until `room_ns` at least.
    pub(super) fn read_counters(&mut self, kernel: &Kernel, room_ns: u64, now: Now) {
        let counters = kernel.counters(self.session.slot());
        let before = std::mem::replace(&mut self.counted, counters);
        self.books.taken = self.books.taken.wrapping_add(counters.taken.wrapping_sub(before.taken));
        if counters.ring_full > before.ring_full {
            self.lose(now.to_unix_ns(room_ns)..now.unix_ns, RING_FULL, counters.ring_full - before.ring_full);
        }
    }
}
