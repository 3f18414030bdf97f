//! Probing sessions, from attaching to ending.

mod attachments;
mod counts;
mod lease;
mod permission;
mod session;
mod trace;

use profiler_common::probe::{ProbeControl, ProbeLease};
use profiler_proto::v1::ProbeId;
use profiler_proto::v1::probe_event::Event;
use profiler_report::Kind;
use tokio::sync::oneshot;

use self::attachments::{Attachments, Occasion, add_once};
use self::counts::Counts;
use self::lease::TIME_UP;
use self::permission::{exists, may_probe};
use self::session::Phase;
pub(super) use self::session::Probing;
pub(crate) use self::session::{ProbingRequest, Reading};
use super::sampling::Sampling;
use super::{Caller, Engine, Message, Refusal};
use crate::clock::{self, MILLISECOND, Now};
use crate::probe::Plan;
use crate::process::Targets;
use crate::runtime::python::is_jit_on;
use crate::store::Store;
use crate::worker::{Failure, Request};

const TIMER_HZ: u32 = 1999;
const TIME_BUDGET_BYTES: usize = 256 << 20;
/// How often a session's budget is checked and its trace is sent.
pub(super) const TICK_NS: u64 = 10 * MILLISECOND;
const EXITED: &str = "the target exited";
const JIT: &str = "CPython's JIT is on, and the calls that it compiles pass no probe: run with PYTHON_JIT=0";

const NO_LEADER: &str = "a process went on without its first thread, and its calls since then are missing";

type Reply<T> = oneshot::Sender<Result<T, Refusal>>;

/// What a client asks of its session.
pub(crate) enum Order {
    Read(Reply<Reading>),
    Clear(Reply<()>),
    Stop(Reply<()>),
    AwaitProbes(u32, Reply<()>),
}

impl Order {
    fn refuse(self, refusal: Refusal) {
        match self {
            Self::Read(reply) => drop(reply.send(Err(refusal))),
            Self::Clear(reply) | Self::Stop(reply) | Self::AwaitProbes(_, reply) => {
                drop(reply.send(Err(refusal)))
            }
        }
    }
}

impl Engine {
    pub(super) fn begin_probing(&mut self, mut request: ProbingRequest, now: Now) {
        let session = if std::fs::exists(format!("/proc/{}", request.pid)).unwrap_or(true)
            && !may_probe(&request.caller, request.pid)
        {
            Err(Refusal::NotYours(request.pid))
        } else {
            self.open_session(&Targets::Trees(vec![request.pid]), now)
        };
        let leased = session.and_then(|session| {
            let lease =
                self.open_lease(session, &request).inspect_err(|_| self.processes.release(session))?;
            Ok((session, lease))
        });
        let (session, lease) = match leased {
            Ok(leased) => leased,
            Err(refusal) => return drop(request.started.take().map(|started| started.send(Err(refusal)))),
        };
        let frequency_hz = self.ration(session, &request.caller, TIMER_HZ);
        self.probings.push(Probing {
            id: self.last_session,
            request,
            phase: Phase::Attaching,
            sampling: Sampling::new(
                session,
                frequency_hz,
                Store::recording(TIME_BUDGET_BYTES, now.unix_ns),
                &self.kernel,
            ),
            lease: Some(lease),
            attachments: Attachments::default(),
            counts: Counts::new(),
            hits: Vec::new(),
            unsent: Default::default(),
            has_waiting_hits: false,
            mishaps: self.probes.mishaps.get(session.slot()).unwrap_or_default(),
            ticks: 0,
            in_probes: 0,
            in_probes_cleared: 0,
            held: Vec::new(),
            jit_checked_ns: 0,
            notes_traced: 0,
        });
    }

    pub(super) fn planned(&mut self, id: u32, binary: u64, path: String, plan: Result<Plan, Failure>) {
        if let Some(probing) = self.probings.iter_mut().find(|probing| probing.id == id) {
            let plan = plan.unwrap_or_else(|failure| Plan {
                notes: vec![format!("it cannot be probed: {failure}")],
                ..Plan::default()
            });
            probing.attachments.planned(binary, path, plan, probing.request.wish.trace);
        }
    }

    /// Every hit and event before the order was given must have been applied.
    pub(super) fn obey(&mut self, id: u32, caller: &Caller, order: Order, now: Now) {
        let Some(index) = self.probings.iter().position(|probing| probing.id == id) else {
            return order.refuse(Refusal::NoSuchSession(id));
        };
        if let Err(refusal) = caller.require_control(id, self.probings[index].owner()) {
            return order.refuse(refusal);
        }
        let mut probing = self.probings.swap_remove(index);
        match order {
            Order::Read(reply) => {
                probing.counts.collect(&self.probes.hits);
                self.assembler.symbolizer.name_new_sites();
                let _ = reply.send(Ok(probing.read(now)));
            }
            Order::Clear(reply) => {
                probing.counts.collect(&self.probes.hits);
                probing.counts.store.window(0).clear();
                probing.sampling.store = Store::recording(TIME_BUDGET_BYTES, now.unix_ns);
                (probing.counts.lost, probing.in_probes_cleared) = (0, probing.in_probes);
                let _ = reply.send(Ok(()));
            }
            Order::Stop(reply) => {
                let is_alive = exists(probing.request.pid);
                self.stop_probing(&mut probing, if is_alive { "it was stopped" } else { EXITED });
                let _ = reply.send(Ok(()));
            }
            Order::AwaitProbes(pid, reply) => probing.held.push((pid, reply)),
        }
        self.probings.push(probing);
    }

    pub(super) fn stop_probings(&mut self) {
        for mut probing in std::mem::take(&mut self.probings) {
            self.stop_probing(&mut probing, "the daemon stopped");
            self.probings.push(probing);
        }
    }

    /// If its lease has ended already, that is when and why it stopped.
    fn stop_probing(&mut self, probing: &mut Probing, why: &'static str) {
        let (slot, now) = (probing.sampling.session.slot(), Now::read());
        let (stopped, why) = self.lease_end(probing, now).unwrap_or((now, why));
        if probing.lease.take().is_some() {
            self.probes.control.set(slot, ProbeControl::default());
            self.probes.leases.leases.set(slot, ProbeLease::default());
            probing.sampling.timer = None;
            probing.attachments.keep_only(|_| false);
            probing.phase = Phase::Draining { stopped, why };
            let _ = probing.request.started.take().map(|reply| reply.send(Err(Refusal::EndedEarly(why))));
        }
    }

    pub(super) fn advance_probings(&mut self, now: Now) {
        for mut probing in std::mem::take(&mut self.probings) {
            if probing.request.events.is_closed() {
                self.stop_probing(&mut probing, "its client went away");
            }
            self.advance_probing(&mut probing, now);
            if !(probing.request.events.is_closed() && matches!(probing.phase, Phase::Ended { .. })) {
                self.probings.push(probing);
            }
        }
    }

    fn advance_probing(&mut self, probing: &mut Probing, now: Now) {
        let session = probing.sampling.session;
        let lost_hits = self.probes.mishaps.get(session.slot()).unwrap_or_default().lost_hits;
        let newly_lost = lost_hits - std::mem::replace(&mut probing.mishaps.lost_hits, lost_hits);
        probing.lose(newly_lost);
        let mut last = None;
        if let Some((_, why)) = self.lease_end(probing, now) {
            self.stop_probing(probing, why);
        }
        let is_attached = probing.has_probes() && self.attach(probing, now);
        match probing.phase {
            Phase::Attaching if is_attached => {
                let started = probing.sampling.start(&self.kernel).map_err(Refusal::Kernel);
                let duration_ns = probing.request.duration_ns.unwrap_or(u64::MAX);
                probing.phase =
                    Phase::Running { until_ns: clock::monotonic_ns().saturating_add(duration_ns) };
                self.switch_on(probing);
                last = Some(Event::Started(ProbeId { id: probing.id }));
                let _ = probing.request.started.take().map(|reply| reply.send(started));
            }
            Phase::Attaching => {}
            Phase::Running { until_ns } => {
                if until_ns <= now.ns {
                    self.stop_probing(probing, TIME_UP);
                } else if probing
                    .request
                    .budget_ns
                    .is_some_and(|budget_ns| budget_ns <= probing.most_overhead_ns())
                {
                    self.stop_probing(probing, "the probes had cost their budget");
                } else if !self.processes.any_alive(session) {
                    self.stop_probing(probing, EXITED);
                }
            }
            // A probe that had begun when they were switched off is given a tick to finish.
            Phase::Draining { stopped, why }
                if self.has_stored_until(stopped.ns + TICK_NS, now) && !probing.attachments.is_planning() =>
            {
                probing.counts.release(&mut self.probes.hits);
                self.processes.release(session);
                probing.phase = Phase::Ended { stopped, why };
                last = Some(Event::Ended(why.into()));
            }
            Phase::Draining { .. } | Phase::Ended { .. } => {
                probing.held.drain(..).for_each(|(.., reply)| drop(reply.send(Ok(()))))
            }
        }
        self.renew_lease(probing);
        probing.flush(&mut self.assembler.symbolizer, &self.courier, last);
    }

    fn switch_on(&self, probing: &Probing) {
        let (session, trace) = (probing.sampling.session, probing.request.wish.trace);
        let control = ProbeControl {
            session: session.0,
            walks_native: probing.attachments.has_compiled.into(),
            sends_every_hit: trace.into(),
            is_held: probing.request.wish.held.into(),
        };
        self.probes.control.set(session.slot(), control);
    }

    fn request_plans(&self, probing: &mut Probing) {
        let binaries = self
            .processes
            .chosen_by(probing.sampling.session)
            .flat_map(|(_, process)| process.space.binaries());
        for binary in binaries.filter(|binary| probing.attachments.needs_plan(binary)) {
            let (id, binary, file) = (probing.id, binary.id, binary.file.clone());
            let (wish, inbox) = (probing.request.wish.clone(), self.inbox.clone());
            self.planner.run(move |worker| {
                let plan = file.ask(worker, &Request::PlanProbes { module: file.name(), wish });
                inbox.send(Message::Planned(id, binary, file.path.display().to_string(), plan));
            });
        }
    }

    /// Probes what the session's processes have mapped, and lets go of those held that have all
    /// theirs. True if nothing is left to do.
    fn attach(&mut self, probing: &mut Probing, now: Now) -> bool {
        let (session, is_running) =
            (probing.sampling.session, matches!(probing.phase, Phase::Running { .. }));
        if is_running {
            self.switch_on(probing);
        }
        self.request_plans(probing);
        // Probes cost the target from the moment that they are in, and the budget runs only from the start.
        if !is_running && (!self.processes.prepare(session) || probing.attachments.is_planning()) {
            return false;
        }
        let missed_holds = self.probes.mishaps.get(session.slot()).unwrap_or_default().missed_holds;
        let is_held = probing.request.wish.held && missed_holds == probing.mishaps.missed_holds;
        let Some(keeper) = probing.lease.as_mut().map(|lease| &mut lease.keeper) else { return false };
        let checks_jit =
            !is_running || !probing.held.is_empty() || probing.jit_checked_ns + 10 * TICK_NS < now.ns;
        probing.jit_checked_ns = if checks_jit { now.ns } else { probing.jit_checked_ns };
        let attachments = &mut probing.attachments;
        let (mut alive, mut unfinished) = (Vec::new(), Vec::new());
        for (pid, process) in self.processes.chosen_by(session) {
            if !may_probe(&probing.request.caller, pid) {
                if exists(pid) {
                    attachments
                        .doubts
                        .add_about_all(&format!("process {pid} is not yours, and is not counted"));
                }
                continue;
            }
            alive.push(pid);
            if process.outlives_leader {
                attachments.doubts.add_about_all(NO_LEADER);
            }
            let occasion = match (is_running, is_held) {
                (false, _) => Occasion::InTime,
                (true, true) if probing.held.iter().any(|(held, _)| *held == pid) => Occasion::InTime,
                (true, true) => Occasion::Held,
                (true, false) => Occasion::Late,
            };
            for binary in process.space.binaries() {
                if !attachments.attach((session, keeper), pid, binary, occasion, now.ns) {
                    unfinished.push(pid);
                }
            }
            if checks_jit {
                let python = process
                    .space
                    .python()
                    .filter(|python| is_jit_on(pid, *python))
                    .map(|_| (Kind::Python, JIT));
                let machine = process.machine.code().and_then(|code| code.instance().doubt(code.memory()));
                for (kind, reason) in python.into_iter().chain(machine) {
                    attachments.doubts.add_about_kind(kind, reason);
                    add_once(&mut attachments.doubts.notes, reason);
                }
            }
        }
        attachments.keep_only(|pid| alive.contains(&pid)).into_iter().for_each(|pid| keeper.detach(pid));
        if !probing.held.is_empty() && self.processes.prepare(session) {
            probing.held.extract_if(.., |(pid, ..)| !unfinished.contains(pid)).for_each(|(.., reply)| {
                self.assembler.symbolizer.after_reading_memory(|| drop(reply.send(Ok(()))))
            });
        }
        unfinished.is_empty()
    }
}
