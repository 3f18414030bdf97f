//! The one thread that owns the kernel's rings and all that is learnt from them.
//!
//! It works in rounds: note the time, drain every ring, and apply in order what happened before
//! that time. The rings are not ordered with each other, so what is later waits for the next round.
//! It never parses a file or builds a profile, so that nothing slow keeps it from the rings.

mod books;
mod history;
mod inbox;
mod probing;
mod questions;
mod recording;
mod sampling;
mod sessions;
mod waits;

use std::collections::VecDeque;
use std::os::fd::AsFd;
use std::sync::mpsc::Receiver;
use std::time::{Duration, Instant};

use anyhow::Result;
use profiler_common::maps::{ALWAYS_ON_SLOT, SESSION_SLOTS, SessionKey};
use profiler_common::native::Row;
use profiler_common::runtime::python::ThreadFacts;
use profiler_common::wait::WaitEnd;
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use self::history::Archiving;
pub(crate) use self::inbox::{Inbox, Message, Question, RecordingRequest, Refusal};
use self::probing::Probing;
pub(crate) use self::probing::{Order, ProbingRequest, Reading};
use self::recording::Recording;
use self::sampling::Sampling;
pub(crate) use self::sessions::{Caller, Identity};
pub(crate) use self::waits::WaitStack;
use self::waits::Waits;
use crate::Config;
use crate::binary::{Binaries, Debuginfod};
use crate::bpf::{self, Kernel, ProbeMaps};
use crate::clock::{self, MILLISECOND, Now, SECOND};
use crate::labels::Cgroups;
use crate::process::{Event, Processes, Targets};
use crate::runtime::python::CodeCatalog;
use crate::stack::{Assembler, RawSample, Record, Sample, SamplePool};
use crate::store::{Archive, Store};
use crate::symbolize::Symbolizer;
use crate::worker::{Lane, SPARES, Worker};

/// A storm of wake-ups becomes rounds this far apart.
const SHORTEST_ROUND: Duration = Duration::from_micros(500);
/// The kernel wakes us for samples only when they pile up, and a process may not outlive its samples by long.
const ROUND_NS: u64 = 250 * MILLISECOND;
const IDLE_ROUND_NS: u64 = SECOND;
const BURY_EVERY_NS: u64 = 250 * MILLISECOND;
const SWEEP_EVERY_NS: u64 = 2 * SECOND;
/// Past either limit, a sample that waits for a table is stored with the frames that it has.
const MAX_WAITING_BYTES: usize = 128 << 20;
const MAX_WAIT_NS: u64 = 10 * SECOND;
/// Queries of history wait for these, so one slow table must not hold them for long.
const MAX_ALWAYS_ON_WAIT_NS: u64 = 3 * SECOND;

enum Happening {
    Event(Event),
    Sample(Box<RawSample>),
    WaitEnd(WaitEnd),
}

pub(crate) struct Engine {
    kernel: Kernel,
    inbox: Inbox,
    messages: Receiver<Message>,
    processes: Processes,
    codes: CodeCatalog,
    cgroups: Cgroups,
    assembler: Assembler,
    pool: SamplePool,
    /// Drained, but later than the round's time.
    early: Vec<(u64, Happening)>,
    /// Samples that wait for a worker, oldest first.
    waiting: VecDeque<Sample>,
    waiting_bytes: usize,
    always_on: Option<Sampling>,
    archiving: Archiving,
    recordings: Vec<Recording>,
    probings: Vec<Probing>,
    probes: ProbeMaps,
    waits: Waits,
    /// The threads that this round is to walk from outside.
    #[expect(clippy::vec_box, reason = "samples live in boxes")]
    blocked: Vec<Box<RawSample>>,
    planner: Lane<Worker>,
    /// Sends traces, in order, once they have their names.
    courier: Lane<()>,
    /// The time of the last round, or of the last sample if that is later.
    ring_had_room_ns: u64,
    /// The last round found no sample and no event.
    was_idle: bool,
    last_session: u32,
    questions: VecDeque<(u64, Question)>,
    started_unix_ns: i64,
    next_burial_ns: u64,
    next_sweep_ns: u64,
}

impl Engine {
    pub(crate) fn start(
        config: &Config,
        archive: Archive,
        inbox: Inbox,
        messages: Receiver<Message>,
    ) -> Result<Self> {
        // First, so that it reads the kernel's symbols while the verifier works.
        let symbolizer = Symbolizer::new(inbox.clone())?;
        let loaded =
            bpf::load((config.unwind_bytes / size_of::<Row>() as u64) as u32, config.allows_unsafe_kernel)?;
        let downloads =
            if config.always_on.is_some() { config.data_dir.clone() } else { std::env::temp_dir() };
        let debuginfod = Debuginfod::new(&config.debuginfod, downloads);
        let now = Now::read();
        let mut engine = Self {
            kernel: loaded.kernel,
            processes: Processes::new(
                loaded.processes,
                Binaries::new(loaded.tables, inbox.clone(), debuginfod)?,
            ),
            codes: CodeCatalog::new(loaded.known_code),
            cgroups: Cgroups::new(loaded.known_cgroups, &config.cgroups),
            assembler: Assembler::new(symbolizer),
            pool: SamplePool::default(),
            inbox,
            messages,
            early: Vec::new(),
            waiting: VecDeque::new(),
            waiting_bytes: 0,
            always_on: None,
            archiving: Archiving::new(archive),
            recordings: Vec::new(),
            probings: Vec::new(),
            probes: loaded.probes,
            waits: Waits::new(loaded.scheduler),
            blocked: Vec::new(),
            planner: Lane::spawn("probes", SPARES)?,
            courier: Lane::spawn("trace", 0)?,
            ring_had_room_ns: now.ns,
            was_idle: false,
            last_session: 0,
            questions: VecDeque::new(),
            started_unix_ns: now.unix_ns,
            next_burial_ns: now.ns,
            next_sweep_ns: now.ns,
        };
        if let Some(targets) = &config.always_on {
            let session = SessionKey::new(ALWAYS_ON_SLOT, 0, matches!(targets, Targets::Everything));
            engine.processes.choose(session, targets, now.ns).map_err(Refusal::NoSuchProcess)?;
            engine.processes.prepare(session);
            engine.processes.binaries.await_inspections();
            engine.round();
            let mut store = Store::history(now.unix_ns);
            store.has_waits = config.off_cpu;
            let mut sampling = Sampling::new(session, config.frequency_hz, store, &engine.kernel);
            engine.start_sampling(&mut sampling)?;
            engine.always_on = Some(sampling);
        }
        Ok(engine)
    }

    pub(crate) fn run(mut self) -> ! {
        // Where that is allowed, and for this thread alone: a new process has no Python frames until it has run.
        let _ = rustix::process::setpriority_process(None, -10);
        loop {
            self.round();
            let ended = Instant::now();
            if !self.processes.has_unpublished() {
                self.wait();
            }
            std::thread::sleep(SHORTEST_ROUND.saturating_sub(ended.elapsed()));
        }
    }

    fn wait(&self) {
        let deadlines = self
            .recordings
            .iter()
            .map(Recording::deadline_ns)
            .chain(self.questions.front().map(|(ns, _)| *ns));
        let (now_ns, early_ns) = (clock::monotonic_ns(), self.early.first().map(|(ns, _)| *ns));
        let burial_ns = self.processes.has_dying().then_some(self.next_burial_ns);
        let longest_ns = match (self.probings.is_empty(), self.was_idle && self.waiting.is_empty()) {
            (false, _) => probing::TICK_NS,
            (true, false) => ROUND_NS,
            (true, true) => IDLE_ROUND_NS,
        };
        let deadline_ns = deadlines
            .chain(early_ns)
            .chain(burial_ns)
            .chain(self.waits.deadline_ns())
            .fold(now_ns + longest_ns, u64::min);
        let timeout = Timespec::try_from(Duration::from_nanos(deadline_ns.saturating_sub(now_ns))).ok();
        let descriptors = self.kernel.descriptors().chain([self.inbox.bell.as_fd()]);
        let mut descriptors: Vec<_> =
            descriptors.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN)).collect();
        // Being interrupted only starts the next round early.
        let _ = poll(&mut descriptors, timeout.as_ref());
        let _ = rustix::io::read(&*self.inbox.bell, &mut [0; 8]);
    }

    fn round(&mut self) {
        // A session begins after the events from before its request, such as its target's fork.
        let (beginnings, messages): (Vec<_>, Vec<_>) = self
            .messages
            .try_iter()
            .partition(|message| matches!(message, Message::Record(_) | Message::Probe(_)));
        let now = Now::read();
        let mut workers_delivered = false;
        for message in messages {
            workers_delivered |= matches!(message, Message::Inspected(..) | Message::Compiled(..));
            self.receive(message, now);
        }

        // Mappings are published before samples are stored, since the kernel is waiting for them.
        let mut samples: Vec<Sample> = self
            .drain(now)
            .into_iter()
            .filter_map(|(ns, happening)| self.apply(happening, ns, now))
            .collect();
        beginnings.into_iter().for_each(|message| self.receive(message, now));
        self.processes.publish(now.ns);
        samples.extend(self.walk_blocked(now));
        if workers_delivered || self.waiting.front().is_some_and(|sample| is_overdue(sample, now)) {
            self.waiting_bytes = 0;
            self.probings.iter_mut().for_each(|probing| probing.has_waiting_hits = false);
            std::mem::take(&mut self.waiting).into_iter().for_each(|sample| self.store(sample, now));
        }
        samples.into_iter().for_each(|sample| self.store(sample, now));
        samplings(&mut self.always_on, &mut self.recordings, &mut self.probings)
            .for_each(|sampling| sampling.read_counters(&self.kernel, self.ring_had_room_ns, now));
        self.ring_had_room_ns = now.ns;

        self.advance_waits(now);
        self.tidy(now);
        self.archive(now);
        self.advance_recordings(now);
        self.answer_questions(now);
        self.advance_probings(now);
    }

    fn receive(&mut self, message: Message, now: Now) {
        match message {
            Message::Ask(question) => {
                if matches!(question, Question::History(..)) {
                    self.take_census_unless_recent(now);
                }
                self.questions.push_back((clock::monotonic_ns(), question));
            }
            Message::Record(request) => self.begin_recording(request, now),
            Message::StopRecording(id, caller, reply) => drop(reply.send(self.stop_recording(id, &caller))),
            Message::Probe(request) => self.begin_probing(request, now),
            Message::Planned(id, binary, path, plan) => self.planned(id, binary, path, plan),
            Message::Stop(stopped) => {
                self.always_on.iter_mut().for_each(|sampling| sampling.timer = None);
                self.questions.push_back((clock::monotonic_ns(), Question::Close(stopped)));
                self.recordings.iter_mut().for_each(Recording::stop);
                self.stop_probings();
            }
            Message::Inspected(key, facts) => {
                if let Some(binary) = self.processes.binaries.inspected(key, facts).cloned() {
                    self.processes.inspected(&binary);
                }
            }
            Message::Compiled(key, rows) => self.processes.binaries.compiled(key, rows, now.ns),
            Message::Unnameable(id, cause) => self.processes.binaries.report(id, &cause),
        }
    }

    /// Takes in the programs' records, for a round to apply.
    fn drain_records(&mut self, now_ns: u64) {
        self.kernel.drain_records(|bytes| match Record::parse(bytes, &mut self.pool) {
            Some(Record::Sample(sample)) => {
                self.early.push((sample.header.time_ns, Happening::Sample(sample)))
            }
            Some(Record::WaitEnd(end)) => self.early.push((end.end_ns, Happening::WaitEnd(end))),
            Some(Record::CodePart(header, part, bytes)) => self.codes.learn(&header, part, bytes, now_ns),
            Some(Record::Cgroup(header, names)) => self.cgroups.learn(&header, names),
            None => tracing::error!("the kernel programs sent a malformed record"),
        });
    }

    /// What happened up to `now`, in order.
    fn drain(&mut self, now: Now) -> Vec<(u64, Happening)> {
        self.drain_records(now.ns);
        let mut happenings = std::mem::take(&mut self.early);
        let full_since_ns = self.kernel.drain_events(|bytes| {
            happenings.extend(Event::parse(bytes).map(|(time_ns, event)| (time_ns, Happening::Event(event))));
        });
        if let Some(since_ns) = full_since_ns {
            let events = [(since_ns, Event::Blind), (clock::monotonic_ns(), Event::Recovered)];
            happenings.extend(events.map(|(time_ns, event)| (time_ns, Happening::Event(event))));
            self.probings.iter_mut().for_each(Probing::lose_events);
        }
        self.was_idle = happenings.is_empty();
        happenings.sort_by_key(|(time_ns, _)| *time_ns);
        self.early = happenings.split_off(happenings.partition_point(|(time_ns, _)| *time_ns <= now.ns));
        happenings
    }

    fn apply(&mut self, happening: Happening, time_ns: u64, now: Now) -> Option<Sample> {
        match happening {
            Happening::Sample(raw) if raw.wait.is_some() => return self.begin_wait(raw, now),
            Happening::WaitEnd(end) => self.end_wait(end, now),
            Happening::Sample(raw) => {
                let header = &raw.header;
                self.ring_had_room_ns = self.ring_had_room_ns.max(time_ns);
                if SessionKey(header.session).slot() == ALWAYS_ON_SLOT && !self.cgroups.admit(header.cgroup) {
                    self.always_on.iter_mut().for_each(Sampling::disown);
                    return None;
                }
                let (pid, facts) = (header.pid, header.thread);
                let mut sample = self.sample_of(raw, now);
                sample.thread.gil_waiters =
                    facts.has(ThreadFacts::HOLDS_GIL).then(|| self.waits.gil_waiters(pid, facts.gil));
                sample.ticks = self.waits.weigh_tick(sample.thread.tid, sample.session());
                return Some(sample);
            }
            // The record does not say whose timer it was, and the cause is common to them all.
            Happening::Event(Event::Throttled) => {
                samplings(&mut self.always_on, &mut self.recordings, &mut self.probings)
                    .for_each(|sampling| sampling.throttled(now.to_unix_ns(time_ns)));
            }
            Happening::Event(event) => self.processes.apply(event, time_ns),
        }
        None
    }

    fn sample_of(&mut self, raw: Box<RawSample>, now: Now) -> Sample {
        let header = &raw.header;
        let cgroup = self.cgroups.get(header.cgroup);
        let has_view = header.view_ns != 0 || header.first_sp == 0;
        let process = self.processes.sampled(header.pid, SessionKey(header.session), has_view, now.ns);
        Sample::new(raw, process, cgroup, &mut self.codes, now.ns)
    }

    fn store(&mut self, mut sample: Sample, now: Now) {
        let probing = self.probings.iter_mut().find(|probing| probing.sampling.session == sample.session());
        probing.iter().for_each(|probing| probing.prepare(&mut sample));
        let is_behind = probing.as_ref().is_some_and(|probing| probing.has_waiting_hits);
        let time_ns = sample.raw.header.time_ns;
        let may_wait = self.waiting_bytes < MAX_WAITING_BYTES && !is_overdue(&sample, now);
        let stack =
            self.assembler.assemble(&sample, (&self.processes.binaries.tables, &mut self.codes), may_wait);
        let Some(stack) = stack.filter(|_| !(is_behind && may_wait)) else {
            probing.into_iter().for_each(Probing::keep_order);
            self.waiting_bytes += sample.raw.bytes();
            return self.waiting.push_back(sample);
        };
        if let Some(wait) = &sample.wait {
            wait.set(&stack);
            self.give_stack(wait);
        } else if let Some(probing) = probing {
            probing.add(&sample, stack, now.to_unix_ns(time_ns));
        } else {
            let mut samplings = samplings(&mut self.always_on, &mut self.recordings, &mut self.probings);
            if let Some(sampling) = samplings.find(|sampling| sampling.session == sample.session()) {
                sampling.add_tick(now.to_unix_ns(time_ns), sample.thread, stack, sample.ticks);
            }
        }
        self.pool.give_back(sample.raw);
    }

    /// Gives a recording or probing session its slot and its processes.
    fn open_session(&mut self, targets: &Targets, now: Now) -> Result<SessionKey, Refusal> {
        if self.always_on.as_ref().is_some_and(|scope| !self.processes.covers(scope.session, targets)) {
            return Err(Refusal::OutOfScope);
        }
        let taken = samplings(&mut self.always_on, &mut self.recordings, &mut self.probings);
        let taken: Vec<u32> = taken.map(|sampling| sampling.session.slot()).collect();
        let slot = (ALWAYS_ON_SLOT + 1..SESSION_SLOTS).find(|slot| !taken.contains(slot));
        let slot = slot.ok_or(Refusal::TooMany(SESSION_SLOTS as usize - 1))?;
        self.last_session += 1;
        let session = SessionKey::new(slot, self.last_session, matches!(targets, Targets::Everything));
        self.processes.choose(session, targets, now.ns).map_err(Refusal::NoSuchProcess)?;
        Ok(session)
    }

    /// Whether every sample taken until `time_ns` has left the rings and the queue.
    fn has_stored_until(&self, time_ns: u64, now: Now) -> bool {
        time_ns < now.ns && self.waiting.front().is_none_or(|sample| sample.raw.header.time_ns > time_ns)
    }

    fn tidy(&mut self, now: Now) {
        if self.assembler.symbolizer.has_newcomer {
            self.assembler.symbolizer.name_new_sites();
        }
        if self.next_burial_ns <= now.ns {
            self.next_burial_ns = now.ns + BURY_EVERY_NS;
            self.processes.bury(now.ns);
        }
        if self.next_sweep_ns <= now.ns {
            self.next_sweep_ns = now.ns + SWEEP_EVERY_NS;
            self.assembler.sweep(now.ns);
            self.cgroups.sweep();
            if self.kernel.follow_cpus() {
                self.early.push((clock::monotonic_ns(), Happening::Event(Event::Recovered)));
                samplings(&mut self.always_on, &mut self.recordings, &mut self.probings)
                    .for_each(|sampling| sampling.restart(&self.kernel));
            }
            self.processes.binaries.sweep(now.ns);
            if self.has_stored_until(now.ns.saturating_sub(SWEEP_EVERY_NS), now) {
                self.codes.sweep(now.ns);
            }
        }
    }
}

fn is_overdue(sample: &Sample, now: Now) -> bool {
    let most_ns = if sample.session().slot() == ALWAYS_ON_SLOT { MAX_ALWAYS_ON_WAIT_NS } else { MAX_WAIT_NS };
    sample.received_ns + most_ns < now.ns
}

fn samplings<'a>(
    always_on: &'a mut Option<Sampling>,
    recordings: &'a mut [Recording],
    probings: &'a mut [Probing],
) -> impl Iterator<Item = &'a mut Sampling> {
    let recordings = recordings.iter_mut().map(|recording| &mut recording.sampling);
    always_on.iter_mut().chain(recordings).chain(probings.iter_mut().map(|probing| &mut probing.sampling))
}
