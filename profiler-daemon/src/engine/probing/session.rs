//! One client's probes, and what their hits and the samples beside them add up to.

use std::sync::Arc;

use profiler_common::probe::{Probe, ProbeCounters, ProbeKind};
use profiler_common::walk::WalkEnd;
use profiler_proto::v1::probe_event::Event;
use profiler_proto::v1::{CallsSummary, ProbeEvent, SessionStatus, Trace};
use profiler_report::Matcher;
use profiler_report::text::total;
use tokio::sync::{mpsc, oneshot};

use super::attachments::{Attachments, Doubts};
use super::counts::Counts;
use super::lease::Lease;
use super::trace::{Hit, KEPT_SITES};
use crate::clock::Now;
use crate::engine::sampling::Sampling;
use crate::engine::{Caller, Refusal};
use crate::probe::Wish;
use crate::process::Targets;
use crate::stack::{Sample, Stack};
use crate::store::Snapshot;
use crate::symbolize::Symbolizer;
use crate::worker::Lane;

const EVENTS_IN_MESSAGE: usize = 512;

pub(crate) type Events = mpsc::Sender<Result<ProbeEvent, tonic::Status>>;

pub(crate) struct ProbingRequest {
    pub(crate) pid: u32,
    pub(crate) wish: Wish,
    pub(crate) caller: Caller,
    pub(crate) duration_ns: Option<u64>,
    pub(crate) budget_ns: Option<u64>,
    pub(crate) started: Option<oneshot::Sender<Result<(), Refusal>>>,
    /// Dropping its receiver ends the session.
    pub(crate) events: Events,
}

/// A session's results so far.
pub(crate) struct Reading {
    pub(crate) hits: Snapshot,
    pub(crate) time: Snapshot,
    pub(crate) matches: Vec<String>,
    pub(crate) doubts: Doubts,
    pub(crate) summary: CallsSummary,
}

pub(super) enum Phase {
    Attaching,
    Running {
        until_ns: u64,
    },
    /// The probes are off, and hits are still on their way.
    Draining {
        stopped: Now,
        why: &'static str,
    },
    Ended {
        stopped: Now,
        why: &'static str,
    },
}

pub(in crate::engine) struct Probing {
    pub(super) id: u32,
    pub(super) request: ProbingRequest,
    pub(super) phase: Phase,
    /// Times come from a timer beside the probes. Stamps taken in probes would measure the probes.
    pub(in crate::engine) sampling: Sampling,
    /// `None` once the probes are off.
    pub(super) lease: Option<Lease>,
    pub(super) attachments: Attachments,
    pub(super) counts: Counts,
    /// A trace's hits that have yet to be sent.
    pub(super) hits: Vec<Hit>,
    /// Events that the client was too slow for. The naming thread counts them.
    pub(super) unsent: Arc<std::sync::atomic::AtomicU64>,
    /// Later hits of a trace wait behind these.
    pub(in crate::engine) has_waiting_hits: bool,
    /// The kernel's count of lost hits when it was last read, and of missed holds at the start.
    pub(super) mishaps: ProbeCounters,
    /// The timer's samples that have arrived.
    pub(super) ticks: u64,
    /// Samples that fell inside a probe, in all and before the counts were last cleared.
    pub(super) in_probes: u64,
    pub(super) in_probes_cleared: u64,
    /// Held processes that wait for their probes.
    pub(super) held: Vec<(u32, oneshot::Sender<Result<(), Refusal>>)>,
    pub(super) jit_checked_ns: u64,
    pub(super) notes_traced: usize,
}

impl Probing {
    pub(in crate::engine) fn owner(&self) -> &Caller {
        &self.request.caller
    }

    pub(in crate::engine) fn has_probes(&self) -> bool {
        self.lease.is_some()
    }

    pub(in crate::engine) fn status(&self) -> SessionStatus {
        let status = self.owner().status_of(&self.sampling, &Targets::Trees(vec![self.request.pid]));
        SessionStatus {
            id: self.id,
            kind: if self.request.wish.trace { "trace" } else { "calls" }.into(),
            ended: self.end().map(|(_, why)| why.into()).unwrap_or_default(),
            ..status
        }
    }

    fn end(&self) -> Option<(Now, &'static str)> {
        match self.phase {
            Phase::Draining { stopped, why } | Phase::Ended { stopped, why } => Some((stopped, why)),
            Phase::Attaching | Phase::Running { .. } => None,
        }
    }

    pub(in crate::engine) fn prepare(&self, sample: &mut Sample) {
        let probe = Probe(sample.raw.header.probe);
        if probe.0 != 0 {
            sample.leaf =
                self.attachments.meanings.get(probe.site()).and_then(|meaning| meaning.frames.clone());
        }
    }

    pub(in crate::engine) fn keep_order(&mut self) {
        self.has_waiting_hits = self.request.wish.trace;
    }

    pub(in crate::engine) fn add(&mut self, sample: &Sample, stack: Stack, unix_ns: i64) {
        let header = &sample.raw.header;
        let probe = Probe(header.probe);
        if probe.0 == 0 {
            self.ticks += 1;
            if stack.end == WalkEnd::InProbe
                || sample.position().is_some_and(|at| self.attachments.in_probe.contains(&at))
            {
                self.in_probes += 1;
            } else if !self.request.wish.trace {
                self.sampling.add(unix_ns, sample.thread.clone(), stack);
            }
            return;
        }
        // Without Python's frames, a hit in the interpreter could be a call of anything.
        let is_known = sample.leaf.is_some()
            || !matches!(stack.end, WalkEnd::InterpreterInTransition | WalkEnd::InterpreterNotKnown)
                && (probe.is(ProbeKind::Enter) || stack.has_named_python_leaf());
        let is_bare = probe.is(ProbeKind::Operation)
            || (sample.leaf.is_some() && header.native_end == header.machine_end);
        let sites: Vec<_> = if is_bare { sample.leaf.iter().collect() } else { stack.sites().collect() };
        if !self.request.wish.trace {
            self.counts.add(header.stack_key, sample.thread.clone(), is_known.then_some(sites));
        } else if is_known {
            let sites = sites.into_iter().take(KEPT_SITES).cloned().collect();
            let operation =
                self.attachments.meanings.get(probe.site()).and_then(|meaning| meaning.operation.clone());
            self.hits.push(Hit::At { pid: header.pid, tid: header.tid, sites, operation });
        } else {
            self.hits.push(Hit::Gap("a call whose function could not be read".into()));
        }
    }

    pub(in crate::engine) fn lose_events(&mut self) {
        self.attachments
            .doubts
            .add_about_all("the daemon fell behind, and may have missed processes and libraries");
    }

    pub(super) fn lose(&mut self, hits: u64) {
        if hits > 0 {
            self.counts.lost += hits;
            self.hits.extend(self.request.wish.trace.then(|| Hit::Gap(format!("{hits} events were lost"))));
        }
    }

    /// What the probes may have cost: a sample that was lost may have fallen inside one.
    pub(super) fn most_overhead_ns(&self) -> u64 {
        (self.in_probes + total(&self.sampling.books.lost)) * self.sampling.period_ns
    }

    /// Sends a trace's hits once they have names, and then `last`.
    pub(super) fn flush(&mut self, symbolizer: &mut Symbolizer, courier: &Lane<()>, last: Option<Event>) {
        use std::sync::atomic::Ordering::Relaxed;
        let doubts = &self.attachments.doubts;
        // The client hears first that the probes are in place.
        if matches!(self.phase, Phase::Attaching) {
            return;
        }
        if self.request.wish.trace && !matches!(last, Some(Event::Started(_))) {
            self.hits.extend(doubts.notes[self.notes_traced..].iter().cloned().map(Hit::Gap));
            self.notes_traced = doubts.notes.len();
        }
        if self.hits.is_empty() && last.is_none() {
            return;
        }
        let (hits, client, unsent) =
            (std::mem::take(&mut self.hits), self.request.events.clone(), self.unsent.clone());
        let matcher = Matcher::new(&self.request.wish.matches);
        symbolizer.name_new_sites();
        courier.run(move |()| {
            let send = |event| client.try_send(Ok(ProbeEvent { event: Some(event) })).is_ok();
            let gap = || {
                (unsent.load(Relaxed) > 0)
                    .then(|| format!("{} events were lost: the reader was too slow", unsent.load(Relaxed)))
            };
            let gap = || gap().and_then(|gap| Hit::Gap(gap).into_event(&matcher));
            let events: Vec<_> = hits.into_iter().filter_map(|hit| hit.into_event(&matcher)).collect();
            for batch in events.chunks(EVENTS_IN_MESSAGE) {
                // Two places stay free, for the last gap and the end.
                if client.capacity() > 2
                    && send(Event::Trace(Trace {
                        events: gap().into_iter().chain(batch.iter().cloned()).collect(),
                    }))
                {
                    unsent.store(0, Relaxed);
                } else {
                    unsent.fetch_add(batch.len() as u64, Relaxed);
                }
            }
            if let Some(last) = last {
                gap().map(|gap| send(Event::Trace(Trace { events: vec![gap] })));
                send(last);
            }
        });
    }

    pub(super) fn read(&self, now: Now) -> Reading {
        let (end, ended) = self.end().unwrap_or((now, ""));
        let mut doubts = self.attachments.doubts.clone();
        if self.counts.lost > 0 {
            let lost = format!(
                "{} calls were lost, of unknown functions: count fewer functions, or for less time",
                self.counts.lost
            );
            doubts.add_about_all(&lost);
        }
        if total(&self.sampling.books.lost) + self.sampling.books.throttled > 0 {
            doubts.notes.push("some of the timer's samples are missing, so the times are too low".into());
        }
        let (store, period_ns) = (&self.sampling.store, self.sampling.period_ns);
        let summary = CallsSummary {
            start_unix_ns: store.start_ns,
            end_unix_ns: end.unix_ns,
            ended: ended.into(),
            period_ns,
            total_ns: 0,
            overhead_ns: (self.in_probes - self.in_probes_cleared) * period_ns,
            notes: doubts.notes.clone(),
        };
        Reading {
            hits: self.counts.store.snapshot(end.unix_ns, 1),
            time: store.snapshot(end.unix_ns, period_ns),
            matches: self.request.wish.matches.clone(),
            doubts,
            summary,
        }
    }
}
