//! Waiting until a session has all that happened before some moment, or has waited long enough.

use profiler_common::maps::SessionKey;
use profiler_model::time::SECOND;

use crate::processes::Processes;
use crate::round::Round;
use crate::sites::Sites;
use crate::stacks::Backlog;
use crate::waits::Waits;

/// The stages that lie before the sessions.
pub(crate) struct Upstream<'a> {
    pub(crate) processes: &'a mut Processes,
    pub(crate) waits: &'a mut Waits,
    pub(crate) backlog: &'a Backlog,
    pub(crate) sites: &'a mut Sites,
}

/// What a barrier waits for, and for how long.
#[derive(Clone, Copy)]
pub(super) struct Demands {
    /// Where waits are measured. `None` to leave those that go on uncounted.
    waits: Option<Census>,
    /// For blocked threads to be walked, and again for titles and threads' names to be read.
    walks_ns: u64,
    /// For names, from the barrier's start. Zero if they are not needed.
    names_ns: u64,
    /// For a worker that has stalled to go on.
    stalled_ns: u64,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Census {
    None,
    UnlessRecent,
    Fresh,
}

impl Demands {
    pub(super) const SAMPLES: Self = Self { waits: None, walks_ns: 0, names_ns: 0, stalled_ns: 0 };
    /// It may be asked for again. A window that closed later than this could cost over 10 seconds in a crash.
    pub(super) const HISTORY: Self =
        Self { waits: Some(Census::UnlessRecent), walks_ns: SECOND, names_ns: 3 * SECOND, stalled_ns: 0 };
    /// It is not asked for twice.
    pub(super) const RECORDING: Self = Self {
        waits: Some(Census::Fresh),
        walks_ns: 6 * SECOND,
        names_ns: 180 * SECOND,
        stalled_ns: 30 * SECOND,
    };

    pub(super) fn with_waits(self, waits: Option<Census>) -> Self {
        Self { waits, ..self }
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Step {
    Start,
    /// The census's records are applied in the next round.
    Census,
    Samples,
    /// What it has counted reaches the store by the next round.
    Counted,
    /// Titles and threads' names.
    Reads,
    Names,
    Passed,
}

#[derive(Clone, Copy)]
pub(super) struct Barrier {
    demands: Demands,
    step: Step,
    start_ns: u64,
    /// How many command lines had come when it began to wait for names.
    scripts: u64,
    /// What came until then is waited for.
    pub(super) time_ns: u64,
}

impl Barrier {
    pub(super) fn new(time_ns: u64, demands: Demands) -> Self {
        Self { demands, step: Step::Start, start_ns: time_ns, scripts: 0, time_ns }
    }

    /// `awaits_names` is given the time until which samples matter, and the patience with a stalled worker.
    pub(super) fn is_passed(
        &mut self,
        (key, has_waits): (SessionKey, bool),
        awaits_names: impl Fn(u64, u64) -> bool,
        upstream: &mut Upstream,
        round: &mut Round,
    ) -> bool {
        let (now_ns, Demands { waits, walks_ns, names_ns, stalled_ns }) = (round.now.ns, self.demands);
        let waits = waits.filter(|_| has_waits);
        loop {
            self.step = match (self.step, waits) {
                // A kernel program that had begun by then may not have sent its record yet.
                (Step::Start, _) if now_ns <= self.time_ns => {
                    round.wake_at(self.time_ns);
                    return false;
                }
                (Step::Start, Some(census)) if census != Census::None => {
                    upstream.waits.take_census(census == Census::Fresh, round);
                    return self.go_on_next_round(Step::Census, round);
                }
                (Step::Start, _) => Step::Samples,
                (Step::Census, _) => {
                    self.time_ns = now_ns;
                    Step::Samples
                }
                (Step::Samples, Some(_))
                    if upstream.waits.awaits_walks(key, self.time_ns, upstream.processes)
                        && now_ns < self.start_ns + walks_ns =>
                {
                    return false;
                }
                (Step::Samples, _) if upstream.backlog.oldest_ns(key) <= self.time_ns => {
                    return false;
                }
                (Step::Samples, Some(_)) => {
                    upstream.waits.count_all(upstream.processes, round.now);
                    return self.go_on_next_round(Step::Counted, round);
                }
                (Step::Samples | Step::Counted, _) if names_ns == 0 => Step::Passed,
                (Step::Samples | Step::Counted, _) => {
                    self.time_ns = now_ns;
                    Step::Reads
                }
                (Step::Reads, _)
                    if now_ns < self.time_ns + walks_ns
                        && upstream.processes.awaits_reads(key, self.time_ns, now_ns) =>
                {
                    upstream.processes.hurry_reads();
                    // The end of this round may find that there is nothing to read.
                    round.wake_at(if now_ns == self.time_ns { now_ns } else { self.time_ns + walks_ns });
                    return false;
                }
                (Step::Reads, _) => {
                    upstream.sites.hurry();
                    self.scripts = upstream.processes.scripts.hurry();
                    self.time_ns = now_ns;
                    Step::Names
                }
                (Step::Names, _)
                    if now_ns < self.deadline_ns()
                        && (awaits_names(self.time_ns, stalled_ns)
                            || upstream.processes.scripts.awaits(self.scripts)) =>
                {
                    round.wake_at(self.deadline_ns());
                    return false;
                }
                (Step::Names, _) => Step::Passed,
                (Step::Passed, _) => return true,
            };
        }
    }

    /// Names get a moment, even if the samples took all the time.
    fn deadline_ns(&self) -> u64 {
        (self.start_ns + self.demands.names_ns).max(self.time_ns + SECOND / 2)
    }

    fn go_on_next_round(&mut self, step: Step, round: &mut Round) -> bool {
        self.step = step;
        round.wake_at(round.now.ns);
        false
    }
}
