//! Which binaries of which processes a session has probed.

use std::rc::Rc;
use std::sync::Arc;

use bytemuck::Contiguous;
use foldhash::{HashMap, HashSet};
use profiler_common::maps::SessionKey;
use profiler_common::probe::{Probe, ProbeKind};
use profiler_common::runtime::python::Readers;
use profiler_model::inspection::{Operation, Plan, ProbeTarget, Watching};
use profiler_model::time::SECOND;
use profiler_model::{BinaryId, Caller, FileOffset, Kind, Matcher, Pid};

use crate::binaries::Binary;
use crate::protocol::{AttachOutcome, Command, Doubts, ProbeCommand};
use crate::retry::Retry;
use crate::round::Round;
use crate::sites::{Site, SiteFrame};

/// A held process that has not asked for its probes by now was not held.
pub(super) const HOLD_NS: u64 = SECOND;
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
    /// For its cookie: that index, or the register that holds a new code object.
    site: u32,
}

/// The probes that see every call in an interpreter, which a process gets only if it cannot be watched.
enum Entries {
    Unused(Plan),
    Used(Vec<PlannedProbe>),
}

/// One binary's probes.
pub(super) struct Planned {
    pub(super) binary: Rc<Binary>,
    pub(super) retry: Retry,
    /// `None` until a worker has made it.
    probes: Option<Vec<PlannedProbe>>,
    /// For an interpreter whose functions are watched.
    watched: Option<(Box<Readers>, Entries)>,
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
    meanings: Vec<Meaning>,
    pub(super) in_probe: HashSet<(BinaryId, FileOffset)>,
    states: HashMap<(Pid, BinaryId), State>,
    /// How many commands the keeper has yet to answer.
    attaching: usize,
    pub(super) doubts: Doubts,
    /// Some hits need native frames.
    pub(super) has_compiled: bool,
    pub(super) has_builtins: bool,
    /// Some process has needed those that see every call in an interpreter.
    has_entries: bool,
}

impl Attachments {
    pub(super) fn bytes(&self) -> usize {
        (self.meanings.len() + self.plans.len()) * PROBE_BYTES
    }

    pub(super) fn has_counting_uprobes(&self) -> bool {
        self.has_compiled || self.has_entries
    }

    pub(super) fn is_planning(&self) -> bool {
        !self.plans.values().all(Planned::is_made)
    }

    pub(super) fn meaning(&self, probe: Probe) -> Option<&Meaning> {
        let has_none = [ProbeKind::Watchpoint, ProbeKind::NewCode, ProbeKind::TrapPlace]
            .into_iter()
            .any(|kind| probe.is(kind));
        self.meanings.get(probe.site()).filter(|_| !has_none)
    }

    /// `None` unless it is an interpreter whose functions are watched.
    pub(super) fn readers(&self, binary: BinaryId) -> Option<&Readers> {
        self.plans.get(&binary)?.watched.as_ref().map(|(readers, _)| &**readers)
    }

    pub(super) fn is_attached(&self, pid: Pid, binary: BinaryId) -> bool {
        matches!(self.states.get(&(pid, binary)), Some(State::Done))
    }

    pub(super) fn take_plan(&mut self, binary: BinaryId, mut plan: Plan, traced: Option<&Matcher>) {
        let watching = plan.watching.take();
        let mut probes = self.adopt(binary, plan, traced);
        let Some(planned) = self.plans.get_mut(&binary) else { return };
        match watching.map(|watching| watching.map(|watching| *watching)) {
            Some(Ok(Watching { language, new_code, readers, entries })) => {
                let (kind, meaning) = (ProbeKind::NewCode, self.meanings.len() as u32);
                self.meanings.push(Meaning { site: None, language: Some(language), operation: None });
                probes.extend(new_code.into_iter().map(|(offset, site)| PlannedProbe {
                    offset,
                    kind,
                    meaning,
                    site,
                }));
                planned.watched = Some((readers.into(), Entries::Unused(entries)));
            }
            Some(Err(reason)) => self.doubts.remark_on_uprobes(&reason),
            None => {}
        }
        planned.probes = Some(probes);
        if planned.was_missed {
            self.doubt(binary, LATE);
        }
    }

    fn adopt(&mut self, binary: BinaryId, plan: Plan, traced: Option<&Matcher>) -> Vec<PlannedProbe> {
        let Some(planned) = self.plans.get(&binary) else { return Vec::new() };
        self.in_probe.extend(plan.in_probe.iter().map(|offset| (binary, *offset)));
        self.doubts.add_plan(&planned.binary.file.path, &plan, traced);
        let probes = plan.sites.into_iter().filter_map(|planned| {
            let kind = ProbeKind::from_integer(planned.kind)?;
            let frame =
                |(function, stage, line)| SiteFrame { stage, ..SiteFrame::new(Arc::new(function), line) };
            let mut distance = 0;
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
                ProbeTarget::Builtin { distance: bytes } => {
                    (self.has_builtins, distance) = (true, bytes);
                    (None, Some(Kind::Builtin))
                }
                ProbeTarget::Loader => (None, None),
            };
            self.has_compiled |= site.is_some() || kind == ProbeKind::Enter;
            self.has_entries |= language.is_some_and(|language| language != Kind::Builtin);
            self.meanings.push(Meaning { site, language, operation: planned.operation.map(Rc::new) });
            let meaning = self.meanings.len() as u32 - 1;
            Some(PlannedProbe {
                offset: planned.offset,
                kind,
                meaning,
                site: Probe::builtin_site(meaning, distance),
            })
        });
        probes.collect()
    }

    /// A process has mapped a binary. If it ends without that one's probes, their counts are in doubt.
    pub(super) fn expect(&mut self, pid: Pid, binary: &Rc<Binary>, now_ns: u64) {
        let new = || Planned {
            binary: binary.clone(),
            retry: Retry::default(),
            probes: None,
            watched: None,
            was_missed: false,
        };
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
        let probes = cookies(probes, key, pid);
        self.send((key, caller), (pid, binary), probes, occasion, round);
        false
    }

    /// Gives a process that has an interpreter's other probes those that see every call.
    pub(super) fn add_entries(
        &mut self,
        (key, caller): (SessionKey, &Caller),
        pid: Pid,
        binary: &Binary,
        occasion: Occasion,
        round: &mut Round,
    ) {
        let id = binary.id();
        let Some((readers, entries)) = self.plans.get_mut(&id).and_then(|planned| planned.watched.take())
        else {
            return;
        };
        let entries = match entries {
            Entries::Unused(plan) => self.adopt(id, plan, None),
            Entries::Used(probes) => probes,
        };
        if entries.is_empty() {
            self.doubt(id, "its functions could be neither watched nor probed");
        } else {
            self.send((key, caller), (pid, binary), cookies(&entries, key, pid), occasion, round);
        }
        self.plans.entry(id).and_modify(|planned| planned.watched = Some((readers, Entries::Used(entries))));
    }

    fn send(
        &mut self,
        (key, caller): (SessionKey, &Caller),
        (pid, binary): (Pid, &Binary),
        probes: Vec<(FileOffset, Probe)>,
        occasion: Occasion,
        round: &mut Round,
    ) {
        self.states.insert((pid, binary.id()), State::Attaching);
        self.attaching += 1;
        let (caller, file) = (caller.clone(), binary.file.handle.clone());
        round.send(Command::Probes(
            key,
            ProbeCommand::Attach { pid, caller, binary: binary.id(), file, probes },
        ));
        if occasion != Occasion::InTime {
            self.doubt(binary.id(), LATE);
        }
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

fn cookies(probes: &[PlannedProbe], key: SessionKey, pid: Pid) -> Vec<(FileOffset, Probe)> {
    probes.iter().map(|probe| (probe.offset, Probe::new(key, pid.0, probe.kind, probe.site))).collect()
}
