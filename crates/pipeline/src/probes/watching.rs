//! Counting a process's matched Python functions with hardware watchpoints, for as long as they fit its debug registers.
//!
//! The interpreter gets a probe where it makes code objects. Then a worker searches the process for those that exist, and examines
//! each new one that the probe reports. A process that cannot be watched gets the interpreter's uprobes, and keeps them.

use std::rc::Rc;

use bytemuck::Contiguous;
use foldhash::{HashMap, HashSet};
use profiler_common::maps::SessionKey;
use profiler_common::probe::Probe;
use profiler_common::runtime::python::{NameFilter, Watched};
use profiler_common::watch::{BUILDS_EACH, RAN_ON, WatchControl, WatchCounters};
use profiler_model::inspection::{Failure, ProbeSpec, Reply, Request, Watchpoint};
use profiler_model::runtime::Walker;
use profiler_model::time::{MILLISECOND, SECOND};
use profiler_model::{BinaryId, Caller, Kind, Pid, ProgramId};

use super::attachments::{Attachments, Occasion};
use super::watched_code::{Heritages, Lineage, Step, TOO_MANY, Watch};
use crate::binaries::Binary;
use crate::processes::Program;
use crate::protocol::{AttachOutcome, Command, Doubts, ProbeCommand, Ticket};
use crate::retry::unexpected;
use crate::round::Round;

const WATCHED: &str = "Hardware watchpoints counted the Python functions that match, and slowed no others";
const TRACED: &str = "Hardware watchpoints show only the calls of Python functions that match. For the other Python calls, use --uprobes";
const LATE: &str = "a function that may match was defined while its process ran on, and may have been called before it had a watchpoint: use --uprobes";
const OVERLAPPED: &str = "a function was being called as uprobes replaced its watchpoint, and those calls may count twice: use --uprobes";
const UNAUDITED: &str =
    "the process that kept the watchpoints did not say whether the kernel skipped any of their traps";
const UNREPORTED: &str = "an event was lost, which may have told of a new function that needs a watchpoint";
const AUDIT_PATIENCE_NS: u64 = 5 * SECOND;

/// Whether the keeper has compared the watchpoints' traps with the runs of their program, which it does at the end.
#[derive(Clone, Copy, Default)]
enum Audit {
    #[default]
    Needless,
    Due,
    Awaited {
        since_ns: u64,
    },
    Done,
}

/// What a worker or the keeper says of one process.
pub(crate) enum WatchEvent {
    Found(ProgramId, Result<Reply, Failure>),
    Set(ProgramId, AttachOutcome),
    /// Whether they trapped while the uprobes were in too.
    Removed(bool),
}

/// One process with uprobes.
#[derive(Default)]
struct Fallback {
    reason: String,
    binaries: HashSet<BinaryId>,
    /// Its watchpoints and the probes for new code are yet to go, or are going.
    has_leftovers: bool,
    is_removing: bool,
}

/// One process's turn in a round.
pub(super) struct Turn<'a> {
    pub(super) program: &'a Program,
    pub(super) occasion: Occasion,
    /// Since when it has been held, if it is.
    pub(super) held_ns: Option<u64>,
    pub(super) attachments: &'a mut Attachments,
}

pub(super) struct Watcher {
    key: SessionKey,
    caller: Caller,
    spec: ProbeSpec,
    is_counting: bool,
    watches: HashMap<Pid, Watch>,
    fallbacks: HashMap<Pid, Fallback>,
    heritages: Heritages,
    /// In the order of their numbers in the kernel.
    builds: Vec<BinaryId>,
    /// How many programs have got watchpoints, and no uprobes in their place.
    watched_programs: usize,
    audit: Audit,
}

impl Watcher {
    pub(super) fn new(key: SessionKey, caller: Caller, spec: ProbeSpec) -> Self {
        let (watches, fallbacks, heritages, builds, audit) = Default::default();
        Self {
            key,
            caller,
            spec,
            is_counting: false,
            watches,
            fallbacks,
            heritages,
            builds,
            watched_programs: 0,
            audit,
        }
    }

    pub(super) fn control(&self) -> WatchControl {
        WatchControl {
            filter: NameFilter::new(&self.spec.matches),
            is_held: self.spec.held.into(),
            session: self.key.0,
        }
    }

    /// Counting begins, so the watchpoints that are on their way come late.
    pub(super) fn start(&mut self, doubts: &mut Doubts) {
        self.is_counting = true;
        if self.watches.values().any(Watch::is_behind) {
            doubt(doubts, LATE);
        }
    }

    /// The count of lost hits is being cleared, and one of them may have told of new code.
    pub(super) fn doubt_new_code(&self, doubts: &mut Doubts) {
        if !self.watches.is_empty() {
            doubt(doubts, UNREPORTED);
        }
    }

    /// Gives the traps that were missed, once.
    pub(super) fn take_audit(&mut self, counters: WatchCounters) -> u64 {
        let is_new = counters.audited == self.key.0 && !matches!(self.audit, Audit::Done);
        self.audit = if is_new { Audit::Done } else { self.audit };
        if is_new { counters.missed } else { 0 }
    }

    /// For each round after the session has stopped. True once there is nothing to wait for.
    pub(super) fn await_audit(&mut self, doubts: &mut Doubts, round: &mut Round) -> bool {
        match self.audit {
            Audit::Needless | Audit::Done => return true,
            Audit::Due => self.audit = Audit::Awaited { since_ns: round.now.ns },
            Audit::Awaited { since_ns } if round.now.ns < since_ns + AUDIT_PATIENCE_NS => {}
            Audit::Awaited { .. } => {
                doubt(doubts, UNAUDITED);
                return true;
            }
        }
        round.wake_at(round.now.ns + MILLISECOND);
        false
    }

    pub(super) fn is_still_true(&self, remark: &str) -> bool {
        remark != WATCHED || self.watched_programs > 0
    }

    pub(super) fn keep_only(&mut self, is_alive: impl Fn(Pid) -> bool) {
        self.watches.retain(|pid, _| is_alive(*pid));
        self.fallbacks.retain(|pid, _| is_alive(*pid));
    }

    /// The kernel has seen a new code object whose names may match. Without a watch, a search is yet to come.
    pub(super) fn add_candidate(&mut self, pid: Pid, address: u64, doubts: &mut Doubts) {
        if self.fallbacks.contains_key(&pid) {
            return;
        }
        if address & RAN_ON != 0 && self.is_counting {
            doubt(doubts, LATE);
        }
        if let Some(watch) = self.watches.get_mut(&pid) {
            watch.add_candidate(address & !RAN_ON, &mut self.heritages);
        }
    }

    pub(super) fn handle(&mut self, pid: Pid, event: WatchEvent, doubts: &mut Doubts) {
        let watch = self.watches.get_mut(&pid);
        match event {
            WatchEvent::Found(program, reply) => {
                let Some(watch) = watch.filter(|watch| watch.program == program) else { return };
                let found = reply.and_then(|reply| {
                    if let Reply::FoundCode(found) = reply { Ok(found) } else { Err(unexpected()) }
                });
                if self.is_counting && found.as_ref().is_ok_and(|found| watch.has_missed(found)) {
                    doubt(doubts, LATE);
                }
                watch.found(found, &mut self.heritages);
            }
            WatchEvent::Set(program, outcome) => {
                let Some(watch) = watch.filter(|watch| watch.program == program) else { return };
                watch.step = Step::Idle;
                match outcome {
                    AttachOutcome::Attached => {
                        self.watched_programs +=
                            usize::from(!std::mem::replace(&mut watch.has_been_set, true));
                        if matches!(self.audit, Audit::Needless) {
                            self.audit = Audit::Due;
                        }
                        if !self.spec.trace {
                            doubts.remark(WATCHED);
                        }
                    }
                    AttachOutcome::Refused(reason) => watch.obstacle = Some(reason),
                    // If it lives and may be probed after all, it gets uprobes, which are tried again then.
                    AttachOutcome::Skipped => {
                        watch.obstacle = Some("it could not be watched just then".into())
                    }
                }
            }
            WatchEvent::Removed(has_overlapped) => {
                self.fallbacks.entry(pid).and_modify(|fallback| fallback.is_removing = false);
                if has_overlapped && self.is_counting {
                    doubt(doubts, OVERLAPPED);
                }
            }
        }
    }

    /// For a process whose binaries have their probes. True if nothing is left to do for it.
    pub(super) fn advance(&mut self, mut turn: Turn, round: &mut Round) -> bool {
        let (pid, space) = (turn.program.pid, turn.program.space());
        let is_watchable = |binary: &&Rc<Binary>| turn.attachments.readers(binary.id()).is_some();
        let mut binaries = Vec::from_iter(space.binaries().filter(is_watchable));
        binaries.dedup_by_key(|binary| binary.id());
        if binaries.is_empty() {
            return true;
        }
        if !self.fallbacks.contains_key(&pid) {
            let reason = match self.watch(&mut turn, &binaries, round) {
                Ok(is_finished) => return is_finished,
                Err(reason) => reason,
            };
            if let Some(watch) = self.watches.remove(&pid) {
                self.heritages.lose_track(watch.lineage, reason == TOO_MANY);
                self.watched_programs -= usize::from(watch.has_been_set);
            }
            self.fallbacks.insert(pid, Fallback { reason, ..Fallback::default() });
        }
        self.fall_back(turn, &binaries, round)
    }

    /// True if nothing is left to do. The error says why the process cannot be watched.
    fn watch(
        &mut self,
        turn: &mut Turn,
        binaries: &[&Rc<Binary>],
        round: &mut Round,
    ) -> Result<bool, String> {
        let (program, now_ns) = (turn.program, round.now.ns);
        let instance = program.runtimes().interpreter().map(|interpreter| interpreter.instance_for_worker());
        let (&[binary], Some(instance)) = (binaries, instance) else {
            return Err("it has no single interpreter".into());
        };
        let Walker::Interpreter(interpreter, _) = &instance.walker else { return Ok(true) };
        if self.watches.get(&program.pid).is_none_or(|watch| watch.program != program.id) {
            let lineage = Lineage { binary: binary.id(), code_type: interpreter.code_type };
            let is_held = turn.held_ns.is_some() && turn.occasion == Occasion::InTime;
            self.watches.insert(
                program.pid,
                Watch::new(program.id, lineage, self.heritages.of(lineage).filter(|_| is_held)),
            );
        }
        let Some(watch) = self.watches.get_mut(&program.pid).filter(|watch| watch.step == Step::Idle) else {
            return Ok(false);
        };

        if watch.awaits_hold(turn.held_ns, now_ns) && turn.occasion == Occasion::Held {
            return Ok(false);
        }
        if let Some(obstacle) = watch.obstacle.take() {
            return Err(obstacle);
        }
        if watch.has_to_find(turn.held_ns, now_ns) || turn.held_ns.is_none() && watch.is_check_due(now_ns) {
            let search = watch.begin_finding(instance, self.spec.matches.clone(), now_ns);
            let ticket = Ticket::FindCode(self.key, program.pid, program.id);
            round.inspect(ticket, program.memory(program.pid.leader()), Request::FindCode(search));
            return Ok(false);
        }
        if watch.wanted == watch.set {
            // Even with no watchpoint, since a compiled function that matches may call Python.
            if self.spec.trace {
                turn.attachments.doubts.remark(TRACED);
            }
            return Ok(true);
        }
        if watch.lacks_some() && turn.occasion != Occasion::InTime {
            doubt(&mut turn.attachments.doubts, LATE);
        }
        (watch.step, watch.set) = (Step::Setting, watch.wanted.clone());
        let wanted = watch.wanted.clone();
        let command = self.command(program, binary.id(), &wanted, turn.attachments)?;
        round.send(Command::Probes(self.key, command));
        Ok(false)
    }

    fn command(
        &mut self,
        program: &Program,
        binary: BinaryId,
        wanted: &[Watchpoint],
        attachments: &Attachments,
    ) -> Result<ProbeCommand, &'static str> {
        if !self.builds.contains(&binary) && self.builds.len() < BUILDS_EACH as usize {
            self.builds.push(binary);
        }
        let build = self
            .builds
            .iter()
            .position(|build| *build == binary)
            .ok_or("the session has met too many builds of CPython")?;
        let unknown = "it is not known where its interpreter enters such a function";
        let readers = attachments.readers(binary).ok_or(unknown)?;
        let watchpoint = |wanted: &Watchpoint| {
            let watched = Watched::from_integer(wanted.watched)
                .filter(|watched| *watched == Watched::FirstBytecode || !readers.is_empty())?;
            Some((wanted.address, Probe::of_watchpoint(self.key, program.pid.0, watched, build as u32)))
        };
        Ok(ProbeCommand::Watch {
            pid: program.pid,
            program: program.id,
            caller: self.caller.clone(),
            watchpoints: wanted.iter().map(watchpoint).collect::<Option<_>>().ok_or(unknown)?,
            readers: Box::new(*readers),
        })
    }

    /// The uprobes go in before the watchpoints come out, so that the keeper can tell whether a call came meanwhile.
    fn fall_back(&mut self, turn: Turn, binaries: &[&Rc<Binary>], round: &mut Round) -> bool {
        let pid = turn.program.pid;
        let Some(fallback) = self.fallbacks.get_mut(&pid) else { return true };
        let mut new = binaries.iter().filter(|binary| fallback.binaries.insert(binary.id())).peekable();
        if new.peek().is_some() {
            new.for_each(|binary| {
                turn.attachments.add_entries((self.key, &self.caller), pid, binary, turn.occasion, round)
            });
            fallback.has_leftovers = true;
            return false;
        }
        if std::mem::take(&mut fallback.has_leftovers) {
            if binaries.iter().any(|binary| turn.attachments.is_attached(pid, binary.id())) {
                turn.attachments.doubts.remark_on_uprobes(&fallback.reason);
            }
            fallback.is_removing = true;
            round.send(Command::Probes(self.key, ProbeCommand::Unwatch(pid)));
        }
        !fallback.is_removing
    }
}

fn doubt(doubts: &mut Doubts, reason: &str) {
    doubts.add_about_kind(Kind::Python, reason);
    doubts.note(reason);
}
