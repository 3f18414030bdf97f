//! Which binaries of which processes a session has probed.

use std::rc::Rc;
use std::sync::Arc;

use bytemuck::Contiguous;
use foldhash::{HashMap, HashSet};
use profiler_common::maps::SessionKey;
use profiler_common::probe::{Probe, ProbeKind};
use profiler_model::inspection::{Operation, Plan, ProbeTarget};
use profiler_model::time::SECOND;
use profiler_model::{BinaryId, Caller, FileOffset, Kind, Pid};

use crate::binaries::Binary;
use crate::protocol::{AttachOutcome, Command, Doubts, ProbeCommand};
use crate::retry::Retry;
use crate::round::Round;
use crate::sites::{Site, SiteFrame};

/// A held process that has not asked for its probes by now was not held.
const HOLD_NS: u64 = SECOND;
/// The keeper takes them one by one, each with a copy of its probes.
const MOST_ATTACHING: usize = 16;
/// What is kept of one probe, with its site.
const PROBE_BYTES: usize = 512;
const LATE: &str = "it ran for a moment before it was probed, in a new process or library: count a command rather than a pid";

/// What a hit of one probe means.
pub(super) struct Meaning {
    /// `None` where the walk names the function: in an interpreter.
    pub(super) site: Option<Rc<Site>>,
    /// Of that interpreter.
    language: Option<Kind>,
    pub(super) operation: Option<Rc<Operation>>,
}

struct PlannedProbe {
    offset: FileOffset,
    kind: ProbeKind,
    /// An index in [`Attachments::meanings`].
    meaning: u32,
}

/// One binary's probes.
pub(super) struct Planned {
    pub(super) binary: Rc<Binary>,
    pub(super) retry: Retry,
    /// `None` until a worker has made it.
    probes: Option<Vec<PlannedProbe>>,
    /// It ran without probes before it had a plan.
    was_missed: bool,
}

impl Planned {
    pub(super) fn is_made(&self) -> bool {
        self.probes.is_some()
    }
}

/// When a process gets the probes that it lacks.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Occasion {
    /// Now, and it misses nothing: it is stopped, or the session has yet to begin.
    InTime,
    /// Now, though it is running.
    Late,
    /// When it asks, which it is about to.
    Held,
}

#[derive(Clone, Copy)]
enum State {
    /// It has been mapped without its probes since then.
    Waiting {
        since_ns: u64,
    },
    Attaching,
    /// The keeper found that the process had gone, or could not be probed just then.
    Skipped,
    /// It has its probes, or needs none.
    Done,
}

#[derive(Default)]
pub(super) struct Attachments {
    pub(super) plans: HashMap<BinaryId, Planned>,
    pub(super) meanings: Vec<Meaning>,
    pub(super) in_probe: HashSet<(BinaryId, FileOffset)>,
    states: HashMap<(Pid, BinaryId), State>,
    /// How many commands the keeper has yet to answer.
    attaching: usize,
    pub(super) doubts: Doubts,
    /// Some hits need native frames.
    pub(super) has_compiled: bool,
}

impl Attachments {
    pub(super) fn bytes(&self) -> usize {
        (self.meanings.len() + self.plans.len()) * PROBE_BYTES
    }

    pub(super) fn is_planning(&self) -> bool {
        !self.plans.values().all(Planned::is_made)
    }

    pub(super) fn take_plan(&mut self, binary: BinaryId, plan: Plan, is_trace: bool) {
        let Some(planned) = self.plans.get_mut(&binary) else { return };
        self.in_probe.extend(plan.in_probe.iter().map(|offset| (binary, *offset)));
        plan.notes
            .iter()
            .for_each(|note| self.doubts.note(&format!("{}: {note}", planned.binary.file.path.display())));
        for (function, doubt) in plan.doubts {
            if is_trace {
                self.doubts.notes.push(format!("calls of {} may be missing: {doubt}", function.name));
            }
            self.doubts.add_about(&function, &doubt);
        }
        let probes = plan.sites.into_iter().filter_map(|planned| {
            let kind = ProbeKind::from_integer(planned.kind)?;
            let frame =
                |(function, stage, line)| SiteFrame { stage, ..SiteFrame::new(Arc::new(function), line) };
            let (site, language) = match planned.target {
                ProbeTarget::Compiled(frames) => {
                    (Some(Site::named(frames.into_iter().map(frame).collect())), None)
                }
                ProbeTarget::Runtime { language, doubt } => {
                    if let Some(doubt) = doubt {
                        self.doubts.add_about_kind(language, &doubt);
                        self.doubts.note(&doubt);
                    }
                    (None, Some(language))
                }
                ProbeTarget::Loader => (None, None),
            };
            self.has_compiled |= site.is_some() || kind == ProbeKind::Enter;
            self.meanings.push(Meaning { site, language, operation: planned.operation.map(Rc::new) });
            Some(PlannedProbe { offset: planned.offset, kind, meaning: self.meanings.len() as u32 - 1 })
        });
        planned.probes = Some(probes.collect());
        if planned.was_missed {
            self.doubt(binary, LATE);
        }
    }

    /// A process has mapped a binary. If it ends without that one's probes, their counts are in doubt.
    pub(super) fn expect(&mut self, pid: Pid, binary: &Rc<Binary>, now_ns: u64) {
        let new =
            || Planned { binary: binary.clone(), retry: Retry::default(), probes: None, was_missed: false };
        self.plans.entry(binary.id()).or_insert_with(new);
        self.states.entry((pid, binary.id())).or_insert(State::Waiting { since_ns: now_ns });
    }

    /// Gives a process the probes of one of its binaries. True if nothing is left to do.
    pub(super) fn attach(
        &mut self,
        (key, caller): (SessionKey, &Caller),
        pid: Pid,
        binary: &Binary,
        occasion: Occasion,
        round: &mut Round,
    ) -> bool {
        let Some(state) = self.states.get_mut(&(pid, binary.id())) else { return false };
        let State::Waiting { since_ns } = *state else { return !matches!(state, State::Attaching) };
        let Some(probes) = self.plans.get(&binary.id()).and_then(|planned| planned.probes.as_ref()) else {
            return false;
        };
        if probes.is_empty() {
            *state = State::Done;
            return true;
        }
        if occasion == Occasion::Held && round.now.ns < since_ns + HOLD_NS || self.attaching >= MOST_ATTACHING
        {
            return false;
        }
        *state = State::Attaching;
        self.attaching += 1;
        let probes = probes
            .iter()
            .map(|probe| (probe.offset, Probe::new(key, pid.0, probe.kind, probe.meaning)))
            .collect();
        let (caller, file) = (caller.clone(), binary.file.handle.clone());
        round.send(Command::Probes(
            key,
            ProbeCommand::Attach { pid, caller, binary: binary.id(), file, probes },
        ));
        if occasion != Occasion::InTime {
            self.doubt(binary.id(), LATE);
        }
        false
    }

    pub(super) fn attached(&mut self, pid: Pid, binary: BinaryId, outcome: &AttachOutcome) {
        self.attaching = self.attaching.saturating_sub(1);
        if let Some(state @ State::Attaching) = self.states.get_mut(&(pid, binary)) {
            *state = if *outcome == AttachOutcome::Skipped { State::Skipped } else { State::Done };
        }
        if let AttachOutcome::Refused(error) = outcome {
            self.doubt(binary, &format!("the kernel refused its probes ({error})"));
        }
    }

    /// The process may be probed after all.
    pub(super) fn retry_skipped(&mut self, pid: Pid) {
        self.states.retain(|(other, _), state| *other != pid || !matches!(state, State::Skipped));
    }

    /// Counting begins, so the probes that are on their way come late.
    pub(super) fn doubt_unfinished(&mut self) {
        let unfinished = self.states.iter().filter(|(_, state)| matches!(state, State::Attaching));
        unfinished
            .map(|((_, binary), _)| *binary)
            .collect::<Vec<_>>()
            .into_iter()
            .for_each(|binary| self.doubt(binary, LATE));
    }

    /// Casts doubt on all that a binary's probes count.
    fn doubt(&mut self, binary: BinaryId, reason: &str) {
        let Some(planned) = self.plans.get_mut(&binary) else { return };
        planned.was_missed = true;
        let mut counting =
            planned.probes.iter().flatten().filter(|probe| probe.kind != ProbeKind::Hold).peekable();
        if counting.peek().is_some() {
            self.doubts.note(&format!("{}: {reason}", planned.binary.file.path.display()));
        }
        for Meaning { site, language, .. } in counting.map(|probe| &self.meanings[probe.meaning as usize]) {
            let entered = site.as_ref().and_then(|site| site.frames()?.last());
            entered.into_iter().for_each(|frame| self.doubts.add_about(&frame.function, reason));
            language.iter().for_each(|language| self.doubts.add_about_kind(*language, reason));
        }
    }

    /// Forgets the processes that are gone, and gives those of them that had probes.
    pub(super) fn keep_only(&mut self, is_counting: bool, is_alive: impl Fn(Pid) -> bool) -> HashSet<Pid> {
        let mut probed = HashSet::default();
        for ((pid, binary), state) in
            self.states.extract_if(|(pid, _), _| !is_alive(*pid)).collect::<Vec<_>>()
        {
            match state {
                State::Waiting { .. } if is_counting => self.doubt(binary, LATE),
                State::Waiting { .. } | State::Skipped => {}
                State::Attaching | State::Done => drop(probed.insert(pid)),
            }
        }
        probed
    }
}
