//! Handing the always-on timer's windows to the archive.

use profiler_report::text::duration;
use rustix::time::ClockId;

use super::Engine;
use crate::clock::{self, Now, SECOND};
use crate::store::{Archive, Closed, NOT_WRITTEN, window_start};

/// Less than this is a correction, and no jump.
const JUMP_NS: u64 = 2 * SECOND;

pub(super) struct Archiving {
    pub(super) archive: Archive,
    /// The Unix second in which windows were last closed.
    second: i64,
    /// The start of the window that was open then.
    window_ns: i64,
    booted_unix_ns: i64,
    /// The last round, unless the timer had stopped by then.
    last_round: Option<Now>,
}

fn booted_unix_ns() -> i64 {
    clock::unix_ns() - clock::read_ns(ClockId::Boottime)
}

impl Archiving {
    pub(super) fn new(archive: Archive) -> Self {
        Self {
            archive,
            second: 0,
            window_ns: 0,
            booted_unix_ns: booted_unix_ns(),
            last_round: Some(Now::read()),
        }
    }
}

impl Engine {
    pub(super) fn archive(&mut self, now: Now) {
        if self.always_on.as_ref().is_none_or(|sampling| sampling.timer.is_some()) {
            self.inbox.beat(now.ns);
        }
        self.note_sampled_time(now);
        let second = now.unix_ns / SECOND as i64;
        if std::mem::replace(&mut self.archiving.second, second) == second {
            return;
        }
        let booted = booted_unix_ns();
        let jump_ns = booted - std::mem::replace(&mut self.archiving.booted_unix_ns, booted);
        if jump_ns.unsigned_abs() > JUMP_NS {
            let (length, way) =
                (duration(jump_ns.unsigned_abs()), if jump_ns > 0 { "ahead" } else { "back" });
            self.archiving
                .archive
                .note(format!("the clock jumped {length} {way}; samples keep the time that it showed"));
        }
        if std::mem::replace(&mut self.archiving.window_ns, window_start(now.unix_ns))
            != self.archiving.window_ns
        {
            self.count_open_waits(now);
        }
        self.close_windows(Some(self.archiving.window_ns));
    }

    /// The Unix time that a suspend or a jump of the clock passes over was not sampled.
    fn note_sampled_time(&mut self, now: Now) {
        let Some(sampling) = &mut self.always_on else { return };
        let this_round = sampling.timer.is_some().then_some(now);
        let Some(last) = std::mem::replace(&mut self.archiving.last_round, this_round) else { return };
        let resumed_ns = now.to_unix_ns(last.ns);
        let has_jumped = resumed_ns.abs_diff(last.unix_ns) > JUMP_NS;
        let closed = if has_jumped { sampling.store.resume_at(resumed_ns) } else { Vec::new() };
        sampling.store.sampled_until(now.unix_ns);
        self.hand_over(closed);
    }

    pub(super) fn close_windows(&mut self, open: Option<i64>) {
        let closed = self.always_on.as_mut().map(|sampling| sampling.store.close_all_but(open));
        self.hand_over(closed.unwrap_or_default());
    }

    fn hand_over(&mut self, closed: Vec<Closed>) {
        let Some(sampling) = self.always_on.as_mut().filter(|_| !closed.is_empty()) else { return };
        self.assembler.symbolizer.name_new_sites();
        if let dropped @ 1.. = self.archiving.archive.add(closed) {
            sampling.books.stored -= dropped;
            *sampling.books.lost.entry(NOT_WRITTEN.into()).or_default() += dropped;
        }
    }
}
