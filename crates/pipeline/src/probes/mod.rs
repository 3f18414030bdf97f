//! One session's probes, and what their hits add up to. Times come from a timer beside them, since stamps taken in
//! probes would measure the probes.

mod attachments;
mod counts;
mod doubts;
mod lease;
mod placing;
mod stride;
mod trace;
mod traps;
mod watched_code;
mod watching;

use std::collections::VecDeque;

use profiler_common::maps::SessionKey;
use profiler_common::probe::{Probe, ProbeControl, ProbeKind};
use profiler_common::walk::WalkEnd;
use profiler_model::inspection::{Failure, ProbeSpec, Reply};
use profiler_model::time::MILLISECOND;
use profiler_model::{BinaryId, Caller, Kind, Pid, ProgramId};

use self::counts::{Counts, Keys};
use self::lease::Lease;
pub(crate) use self::lease::{TIME_UP, reason_for};
use self::placing::Placer;
use self::trace::Trace;
use self::traps::Traps;
pub(crate) use self::watching::WatchEvent;
use crate::processes::Processes;
use crate::protocol::{
    Answer, AttachOutcome, CallCounts, Command, KernelCommand, Permission, ProbeCommand, RequestId,
    SlotCounters,
};
use crate::round::Round;
use crate::sites::Sites;
use crate::stacks::{Sample, Stack};
use crate::store::Store;

/// How often a session's budget is checked and its trace is sent.
pub(crate) const TICK_NS: u64 = 10 * MILLISECOND;

const TOO_MANY_BUILTINS: &str = "Builtins are counted only when --match names them: this kernel would take minutes to remove the probes of them all";
const DOUBTFUL_BUILTINS: &str = "some callers' bytecode could not be followed, as under a tracer of lines, so their calls of builtins are missing";

/// What the kernel's counts are read for.
#[derive(Clone, Copy)]
pub(crate) enum Reading {
    Answer(RequestId),
    Clear(RequestId),
    End,
}

/// What a worker, a lookup or the keeper says.
pub(crate) enum ProbeEvent {
    Planned(BinaryId, Result<Reply, Failure>),
    CountingChecked(Pid, Result<Reply, Failure>),
    PermissionChecked(Pid, Permission),
    Attached(Pid, BinaryId, AttachOutcome),
    Watch(Pid, WatchEvent),
    /// The kernel takes probes out one at a time.
    DetachesSlowly,
}

pub(crate) struct Probes {
    key: SessionKey,
    placer: Placer,
    lease: Lease,
    counts: Counts,
    /// `Some` if it traces, and then it counts nothing.
    trace: Option<Trace>,
    /// How many of the doubts' notes and remarks the trace has.
    notes_traced: usize,
    remarks_traced: usize,
    traps: Traps,
    /// The keys of each command to read counts that has not been answered.
    readings: VecDeque<(Vec<u64>, Reading)>,
    namings: u64,
}

impl Probes {
    pub(crate) fn new(
        (key, caller): (SessionKey, Caller),
        spec: ProbeSpec,
        budget_ns: Option<u64>,
        (period_ns, earlier_ticks): (u64, u64),
        now_ns: u64,
    ) -> Self {
        Self {
            key,
            lease: Lease::new(key, &spec, budget_ns, period_ns, earlier_ticks),
            counts: Counts::new(),
            trace: spec.trace.then(|| Trace::new(&spec.matches)),
            placer: Placer::new(key, caller, spec, now_ns),
            notes_traced: 0,
            remarks_traced: 0,
            traps: Traps::default(),
            readings: VecDeque::new(),
            namings: 0,
        }
    }

    pub(crate) fn is_trace(&self) -> bool {
        self.trace.is_some()
    }

    fn send(&self, command: ProbeCommand, round: &mut Round) {
        round.send(Command::Probes(self.key, command));
    }

    /// The session must have chosen its processes. `client` is the one that holds them, if they are held.
    pub(crate) fn start_keeper(&self, client: Option<Pid>, processes: &Processes, round: &mut Round) {
        let pids = processes.chosen_by(self.key).map(|process| process.program.pid).collect();
        let holder = client.filter(|_| self.placer.spec.held);
        self.send(ProbeCommand::StartKeeper { lease: self.lease.terms, pids, holder }, round);
        if self.placer.spec.may_watch() {
            self.send(ProbeCommand::SetWatchControl(self.placer.watcher.control().into()), round);
        }
    }

    pub(crate) fn handle(&mut self, event: ProbeEvent, now_ns: u64) {
        match event {
            ProbeEvent::Planned(binary, reply) => self.placer.planned(binary, reply, now_ns),
            ProbeEvent::CountingChecked(pid, reply) => self.placer.counting_checked(pid, reply),
            ProbeEvent::PermissionChecked(pid, permission) => self.placer.permission_checked(pid, permission),
            ProbeEvent::Attached(pid, binary, outcome) => {
                self.placer.attachments.attached(pid, binary, &outcome)
            }
            ProbeEvent::DetachesSlowly => {
                let spec = &mut self.placer.spec;
                if spec.matches.is_empty() && !std::mem::replace(&mut spec.skips_builtins, true) {
                    self.placer.attachments.doubts.remark(TOO_MANY_BUILTINS);
                }
            }
            ProbeEvent::Watch(pid, event) => {
                self.placer.watcher.handle(pid, event, &mut self.placer.attachments.doubts)
            }
        }
    }

    /// For each round until they count. True once every program up to `newest` has its probes.
    pub(crate) fn put_in(
        &mut self,
        newest: ProgramId,
        processes: &Processes,
        sites: &Sites,
        round: &mut Round,
    ) -> bool {
        self.renew_lease(u64::MAX, 0, round);
        self.placer.advance(Some(newest), processes, sites, round)
    }

    pub(crate) fn timer_period_ns(&self) -> u64 {
        self.lease.stride.timer_period_ns()
    }

    pub(crate) fn start(&mut self, round: &mut Round) {
        self.placer.attachments.doubt_unfinished();
        self.placer.watcher.start(&mut self.placer.attachments.doubts);
        self.switch_on(round);
    }

    /// For each round while they count.
    pub(crate) fn advance(
        &mut self,
        until_ns: u64,
        lost_ticks: u64,
        (processes, sites): (&Processes, &Sites),
        round: &mut Round,
    ) {
        self.switch_on(round);
        self.placer.advance(None, processes, sites, round);
        if self.placer.attachments.has_counting_uprobes() && self.lease.stride.quicken(round.now.ns) {
            round.kernel(KernelCommand::SetTimerPeriod(self.key, self.lease.stride.timer_period_ns()));
        }
        self.renew_lease(until_ns, lost_ticks, round);
    }

    fn renew_lease(&mut self, until_ns: u64, lost_ticks: u64, round: &mut Round) {
        round.wake_at(round.now.ns + TICK_NS);
        let renewal = self.lease.renewal(until_ns, lost_ticks);
        self.send(ProbeCommand::RenewLease(renewal), round);
    }

    fn switch_on(&self, round: &mut Round) {
        let control = ProbeControl {
            session: self.key.0,
            walks_native: self.placer.attachments.has_compiled.into(),
            counts_builtins: self.placer.attachments.has_builtins.into(),
            sends_every_hit: self.is_trace().into(),
            is_held: self.placer.spec.held.into(),
        };
        self.send(ProbeCommand::SetControl(control), round);
    }

    pub(crate) fn has_spent_budget(&self, lost_ticks: u64) -> bool {
        self.lease.left_ns(lost_ticks) == Some(0)
    }

    pub(crate) fn stop(&mut self, has_keeper: bool, round: &mut Round) {
        if has_keeper {
            self.send(ProbeCommand::Stop, round);
        }
        self.placer.attachments.keep_only(true, |_| false);
        self.placer.take_holds().for_each(|request| round.answer(request, Answer::Done));
    }

    /// After `stop`: true once all doubts are known. A binary that ran without its probes casts one only once it is known what
    /// those would have been.
    pub(crate) fn settle_doubts(&mut self, round: &mut Round) -> bool {
        self.placer.ask_for_plans(round);
        let attachments = &mut self.placer.attachments;
        self.placer.watcher.await_audit(&mut attachments.doubts, round) && !attachments.is_planning()
    }

    pub(crate) fn hold(&mut self, pid: Pid, request: RequestId, now_ns: u64) {
        self.placer.hold(pid, request, now_ns);
    }

    pub(crate) fn doubt_all(&mut self, reason: &str) {
        self.placer.attachments.doubts.add_about_all(reason);
    }

    /// Takes its slot's counters as they were and as they are.
    pub(crate) fn note_counters(&mut self, before: &SlotCounters, after: &SlotCounters, now_ns: u64) {
        self.placer.has_missed_hold |= after.probes.missed_holds > before.probes.missed_holds;
        if after.probes.doubtful_builtins > before.probes.doubtful_builtins {
            self.placer.attachments.doubts.add_about_kind(Kind::Builtin, DOUBTFUL_BUILTINS);
        }
        let lost_hits =
            after.probes.lost_hits - before.probes.lost_hits + self.placer.watcher.take_audit(after.watch);
        self.counts.lost += lost_hits;
        if let Some(trace) = self.trace.as_mut().filter(|_| lost_hits > 0) {
            trace.add_gap(now_ns, format!("{lost_hits} events were lost"));
        }
    }

    pub(crate) fn bytes(&self) -> usize {
        self.placer.attachments.bytes()
            + self.counts.bytes()
            + self.trace.as_ref().map_or(0, |trace| trace.bytes)
    }

    /// It may grow by so much more.
    pub(crate) fn set_room(&mut self, room_bytes: usize) {
        self.placer.has_room = room_bytes > 0;
        self.counts.limit_bytes = self.counts.bytes() + room_bytes;
        self.trace.iter_mut().for_each(|trace| trace.limit_bytes = trace.bytes + room_bytes);
    }

    /// Before its stack is assembled.
    pub(crate) fn prepare(&self, sample: &mut Sample) {
        let probe = Probe(sample.raw.header.probe);
        if probe.0 != 0 {
            sample.leaf = self.placer.attachments.meaning(probe).and_then(|meaning| meaning.site.clone());
        }
    }

    /// Takes a hit, or judges a timer's sample. Gives the periods of the program's own time that it adds.
    pub(crate) fn add(&mut self, sample: &Sample, stack: &Stack, now_ns: u64) -> u64 {
        let is_denied = self.placer.is_denied(sample.thread.pid);
        let (header, attachments) = (&sample.raw.header, &mut self.placer.attachments);
        let probe = Probe(header.probe);
        if probe.0 == 0 {
            let is_in_probe = stack.end == WalkEnd::InProbe
                || self.traps.held_up(&sample.raw)
                || sample.position().is_some_and(|at| attachments.in_probe.contains(&at));
            let periods = self.lease.judge_tick(header.time_ns, is_in_probe);
            return if self.trace.is_none() { periods } else { 0 };
        }
        if probe.is(ProbeKind::NewCode) {
            self.placer.watcher.add_candidate(sample.thread.pid, header.stack_key, &mut attachments.doubts);
            return 0;
        }
        if probe.is(ProbeKind::TrapPlace) {
            self.traps.add_place(header.stack_key);
            return 0;
        }
        if probe.is(ProbeKind::Watchpoint) {
            self.traps.add_hit(&sample.raw);
        }
        // Without the interpreter's frames, a hit in it could be a call of anything.
        let is_known = sample.leaf.is_some()
            || !matches!(stack.end, WalkEnd::InterpreterInTransition | WalkEnd::InterpreterNotKnown)
                && (probe.is(ProbeKind::Enter) || stack.has_named_code);
        let is_bare =
            probe.is(ProbeKind::Operation) || (sample.leaf.is_some() && header.native_end == header.vm_end);
        let sites =
            (is_known && !is_denied).then_some(if is_bare { sample.leaf.as_slice() } else { stack.sites });
        match &mut self.trace {
            None => {
                let keys = Keys { own: header.stack_key, caller: header.caller_key };
                self.counts.add(keys, &sample.thread, sites, &mut attachments.doubts, now_ns)
            }
            Some(trace) => {
                let operation = attachments.meaning(probe).and_then(|meaning| meaning.operation.clone());
                trace.add(header.time_ns, (sample.thread.pid, sample.thread.tid), sites, operation);
            }
        }
        0
    }

    /// `namings` is the sites' count of them.
    pub(crate) fn take_names(&mut self, namings: u64) {
        if std::mem::replace(&mut self.namings, namings) != namings {
            self.counts.take_names(0, &mut self.placer.attachments.doubts);
        }
    }

    pub(crate) fn awaits_names(&self, time_ns: u64, now_ns: u64, patience_ns: u64) -> bool {
        self.counts.awaits_names(time_ns, now_ns, patience_ns)
            || self.trace.as_ref().is_some_and(|trace| trace.has_any_until(time_ns))
    }

    /// Sends the trace's events from before `until_ns`, as far as they have names or, unless they `may_wait`, without.
    pub(crate) fn send_trace(
        &mut self,
        request: RequestId,
        (until_ns, may_wait): (u64, bool),
        sites: &mut Sites,
        round: &mut Round,
    ) {
        let Some(trace) = &mut self.trace else { return };
        let notes = &self.placer.attachments.doubts.notes;
        notes[std::mem::replace(&mut self.notes_traced, notes.len())..]
            .iter()
            .for_each(|note| trace.add_gap(round.now.ns, note.clone()));
        let remarks = &self.placer.attachments.doubts.remarks;
        if let new @ [_, ..] = &remarks[std::mem::replace(&mut self.remarks_traced, remarks.len())..] {
            round.answer(request, Answer::Remarks(new.into()));
        }
        let events = trace.take_events(until_ns, round.now.ns, may_wait);
        if !events.is_empty() {
            round.answer(request, Answer::Trace(events));
        }
        if trace.has_any_until(u64::MAX) {
            sites.hurry();
            round.wake_at(round.now.ns + TICK_NS);
        }
    }

    /// Has the kernel's counts read. Stacks from before `time_ns` that still lack names are counted without.
    pub(crate) fn read_counts(&mut self, reading: Reading, time_ns: u64, round: &mut Round) {
        self.counts.take_names(time_ns.saturating_add(1), &mut self.placer.attachments.doubts);
        self.counts.give_up_on_orphans(time_ns.saturating_add(1), &mut self.placer.attachments.doubts);
        let (stacks, remove) = (self.counts.keys(), matches!(reading, Reading::End));
        self.readings.push_back((stacks.clone(), reading));
        round.kernel(KernelCommand::ReadHits { key: self.key, stacks, remove });
    }

    /// Gives what they were read for.
    pub(crate) fn take_counts(&mut self, hits: Vec<u64>) -> Option<Reading> {
        let (keys, reading) = self.readings.pop_front()?;
        self.counts.collect(keys.into_iter().zip(hits));
        Some(reading)
    }

    pub(crate) fn clear(&mut self) {
        if self.counts.lost > 0 {
            self.placer.watcher.doubt_new_code(&mut self.placer.attachments.doubts);
        }
        self.counts.clear();
        self.lease.clear_overhead();
    }

    /// `time` has the timer's samples.
    pub(crate) fn results(&mut self, time: &mut Store, ended: Option<&'static str>) -> CallCounts {
        let mut doubts = self.placer.attachments.doubts.clone();
        doubts.remarks.retain(|remark| self.placer.watcher.is_still_true(remark));
        if let lost @ 1.. = self.counts.lost {
            doubts.add_about_all(&format!(
                "{lost} calls were lost, of unknown functions: count fewer functions, or for less time"
            ));
        }
        if time.counters.lost() + time.counters.totals.throttled > 0 {
            doubts.note("some of the timer's samples are missing, so the times are too low");
        }
        let time = time.snapshot();
        let hits = vec![self.counts.snapshot(time[0].span.clone())];
        CallCounts {
            hits,
            time,
            matches: self.placer.spec.matches.clone(),
            skips_builtins: self.placer.spec.skips_builtins,
            doubts,
            ended,
            period_ns: self.lease.stride.usual_period_ns(),
            overhead_ns: self.lease.overhead_ns(),
        }
    }
}
