//! The time of suspended tasks and greenlets. No thread runs them, so a worker reads them now and then, and each reading
//! stands for the time from halfway since the last to halfway until the next.

use std::rc::Rc;

use foldhash::HashMap;
use profiler_common::maps::{ALWAYS_ON_SLOT, SessionKey};
use profiler_common::record::mix;
use profiler_common::walk::WalkEnd;
use profiler_model::inspection::{Failure, Reply, Request};
use profiler_model::suspended::{
    GREENLETS, SuspendedStack, TASKS, TaskGroup, TaskQuery, TaskReading, UNREAD_TASKS,
};
use profiler_model::time::Moment;
use profiler_model::{CodeId, Pid, ProgramId, ProgramLabels, State, Task, ThreadLabel, Tid};

use super::task_pace::{Audience, Crowd, TaskPace};
use super::threads::{Due, WallSession};
use super::ticks::Stretch;
use crate::code::CodeCatalog;
use crate::labels::LabelParser;
use crate::processes::{Attachment, Processes};
use crate::protocol::Ticket;
use crate::retry::{Retry, unexpected};
use crate::round::Round;
use crate::sites::Sites;
use crate::stacks::WaitStack;

struct Group {
    thread: ThreadLabel,
    /// `None` if it was not taken.
    stack: Option<Rc<WaitStack>>,
    count: u64,
}

/// A process that has an interpreter, or may turn out to.
struct Watched {
    program: ProgramId,
    /// One of its threads, as it was lately seen.
    thread: ThreadLabel,
    is_thread_stale: bool,
    /// Whether history samples its cgroup.
    is_admitted: bool,
    /// Those that measure its time.
    sessions: Vec<SessionKey>,
    /// Those that want its tasks listed, from when that has been asked for.
    listing: Vec<SessionKey>,
    listed: Vec<SessionKey>,
    retry: Retry,
    pace: TaskPace,
    hints: Vec<u8>,
    code: Vec<CodeId>,
    /// The last reading, when it was taken, and until when it has been counted.
    groups: Vec<Group>,
    read_ns: u64,
    counted_ns: u64,
}

#[derive(Default)]
pub(super) struct Suspended {
    by_process: HashMap<Pid, Watched>,
}

impl Suspended {
    /// Takes a thread that was sampled, or has begun to wait.
    pub(super) fn note(
        &mut self,
        thread: &ThreadLabel,
        is_admitted: impl FnOnce() -> bool,
        processes: &Processes,
        now_ns: u64,
    ) {
        if let Some(watched) = self.by_process.get_mut(&thread.pid) {
            if std::mem::take(&mut watched.is_thread_stale) {
                (watched.thread, watched.is_admitted) = (thread.clone(), is_admitted());
            }
        } else if let Some(program) = processes.get(thread.pid).map(|process| &process.program)
            && (program.runtimes().interpreter().is_some() || program.is_settling(now_ns))
        {
            self.by_process
                .insert(thread.pid, Watched::new(program.id, thread.clone(), is_admitted(), now_ns));
        }
    }

    /// Whether the first reading for a recording can be expected.
    pub(super) fn awaits(&self, session: &WallSession, processes: &Processes) -> bool {
        self.by_process.iter().any(|(pid, watched)| {
            let is_unread = if session.lists_tasks {
                !watched.listed.contains(&session.key)
            } else {
                !watched.pace.has_read()
            };
            is_unread
                && !watched.retry.is_failing()
                && processes.sessions_of(*pid).any(|key| key == session.key)
        }) && session.key.slot() != ALWAYS_ON_SLOT
    }

    pub(super) fn advance(
        &mut self,
        sessions: &[WallSession],
        (processes, codes): (&Processes, &mut CodeCatalog),
        due: &mut Vec<Due>,
        round: &mut Round,
    ) {
        let now = round.now;
        let with_tasks = self.by_process.values().filter(|watched| watched.pace.has_had_tasks()).count();
        let crowd = Crowd { with_tasks, without_tasks: self.by_process.len() - with_tasks };
        self.by_process.retain(|pid, watched| {
            let process = processes
                .get(*pid)
                .filter(|process| !process.is_dead() && process.program.id == watched.program);
            let Some(program) = process.map(|process| &process.program) else {
                watched.count_until(now.ns.min(watched.pace.expiry_ns()), now, due);
                return false;
            };
            let is_admitted = watched.is_admitted;
            let wanting = sessions.iter().filter(|session| {
                (is_admitted || session.key.slot() != ALWAYS_ON_SLOT)
                    && processes.sessions_of(*pid).any(|key| key == session.key)
            });
            watched.sessions.clear();
            watched
                .sessions
                .extend(wanting.clone().filter(|session| !session.lists_tasks).map(|session| session.key));
            watched.listed.retain(|key| sessions.iter().any(|session| session.key == *key));
            let Some(interpreter) = program.runtimes().interpreter().cloned() else {
                return program.is_settling(now.ns);
            };
            if !watched.retry.is_due(now.ns) || program.is_settling(now.ns) {
                return true;
            }
            let unlisted = wanting.filter(|session| session.lists_tasks && session.span_ns.start <= now.ns);
            watched.listing =
                unlisted.map(|session| session.key).filter(|key| !watched.listed.contains(key)).collect();
            let audience = match &watched.sessions[..] {
                _ if !watched.listing.is_empty() => Audience::Listing,
                [] => {
                    (watched.groups, watched.read_ns, watched.counted_ns) = (Vec::new(), now.ns, now.ns);
                    return true;
                }
                [only] if only.slot() == ALWAYS_ON_SLOT => Audience::History,
                _ => Audience::Recording,
            };
            match watched.pace.begin(audience, crowd, now.ns) {
                Ok(searches_heap) => {
                    let query = watched.query(&interpreter, searches_heap, codes, now.ns);
                    let (ticket, memory) =
                        (Ticket::ReadTasks(*pid, program.id), program.memory(watched.thread.tid));
                    round.inspect(ticket, memory, Request::ReadTasks(query));
                }
                Err(due_ns) => round.wake_at(due_ns),
            }
            true
        });
    }

    pub(super) fn read(
        &mut self,
        (pid, program): (Pid, ProgramId),
        reply: Result<Reply, Failure>,
        (processes, sites, codes): (&mut Processes, &mut Sites, &mut CodeCatalog),
        due: &mut Vec<Due>,
        now: Moment,
    ) {
        let Some(watched) = self.by_process.get_mut(&pid).filter(|watched| watched.program == program) else {
            return;
        };
        let interpreter =
            processes.get(pid).and_then(|process| process.program.runtimes().interpreter().cloned());
        let reply = match reply {
            Ok(Reply::Tasks(reading)) => Ok(reading),
            // Memory is not a file, which would stay malformed.
            Ok(_) | Err(Failure::Malformed(_)) => Err(unexpected()),
            Err(failure) => Err(failure),
        };
        watched.retry.settle(reply.as_ref().err(), now.ns);
        let (listing, read_ns) = (std::mem::take(&mut watched.listing), watched.pace.asked_ns());
        let groups = match (reply, interpreter) {
            (Ok(Some(reading)), Some(interpreter)) => {
                watched.pace.note(&reading, !listing.is_empty(), now.ns);
                watched.take(reading, &interpreter, (sites, codes, &mut processes.label_parser), now.ns)
            }
            // It was torn, and the last one holds until the next.
            (Ok(None), _) if watched.pace.note_torn() => return,
            (Ok(Some(_)) | Err(Failure::Unavailable(_)), _) => Vec::new(),
            _ if watched.groups.is_empty() && !listing.is_empty() => {
                let tasks = vec![Task { name: UNREAD_TASKS.into(), coroutine: String::new() }];
                vec![Group {
                    thread: watched.pseudo_thread(TASKS, tasks, Default::default()),
                    stack: None,
                    count: 1,
                }]
            }
            // As many as there were, at places that are unknown.
            _ => watched
                .groups
                .iter()
                .map(|group| Group { thread: group.thread.clone(), stack: None, ..*group })
                .collect(),
        };
        if !listing.is_empty() {
            for (key, Group { thread, stack, count }) in
                listing.iter().flat_map(|key| groups.iter().map(|group| (*key, group)))
            {
                due.push(Due::Listed { key, thread: thread.clone(), stack: stack.clone(), count: *count });
            }
            return watched.listed.extend(listing);
        }
        watched.count_until(watched.read_ns.midpoint(read_ns), now, due);
        (watched.groups, watched.read_ns) = (groups, read_ns);
    }

    pub(super) fn count_all(&mut self, now: Moment, due: &mut Vec<Due>) {
        // The first reading will stand for half of the time before it.
        let read = self.by_process.values_mut().filter(|watched| watched.pace.has_read());
        read.for_each(|watched| watched.count_until(now.ns, now, due));
    }
}

impl Watched {
    fn new(program: ProgramId, thread: ThreadLabel, is_admitted: bool, now_ns: u64) -> Self {
        let (sessions, listing, listed, retry, hints, code, groups) = Default::default();
        Self {
            program,
            thread,
            is_thread_stale: false,
            is_admitted,
            sessions,
            listing,
            listed,
            retry,
            pace: TaskPace::new(now_ns),
            hints,
            code,
            groups,
            read_ns: now_ns,
            counted_ns: now_ns,
        }
    }

    fn query(
        &mut self,
        interpreter: &Attachment,
        searches_heap: bool,
        codes: &mut CodeCatalog,
        now_ns: u64,
    ) -> TaskQuery {
        self.retry.begin(now_ns);
        self.is_thread_stale = true;
        self.code.retain(|code| codes.keep(*code, now_ns));
        TaskQuery {
            instance: interpreter.instance_for_worker(),
            salt: mix(self.program.0, 1),
            hints: self.hints.clone(),
            known_code: self.code.clone(),
            searches_heap,
            is_listing: !self.listing.is_empty(),
        }
    }

    fn take(
        &mut self,
        reading: TaskReading,
        interpreter: &Rc<Attachment>,
        (sites, codes, label_parser): (&mut Sites, &mut CodeCatalog, &mut LabelParser),
        now_ns: u64,
    ) -> Vec<Group> {
        self.hints = reading.hints;
        reading.parts.into_iter().for_each(|part| codes.learn(part, now_ns));
        self.code = reading.stacks.iter().flat_map(|stack| &stack.frames).map(|(code, _)| *code).collect();
        self.code.sort_unstable();
        self.code.dedup();
        let resolve = |SuspendedStack { frames, is_truncated }: &SuspendedStack| {
            let end = if *is_truncated { WalkEnd::Truncated } else { WalkEnd::Root };
            let mut stack = Vec::from_iter(is_truncated.then(|| sites.marker(end)));
            stack.extend(
                frames.iter().map(|(code, at)| sites.of_code(interpreter, (*code, Some(*at)), codes, now_ns)),
            );
            (!frames.is_empty()).then(|| Rc::new((stack, end).into()))
        };
        let stacks: Vec<Option<Rc<WaitStack>>> = reading.stacks.iter().map(resolve).collect();
        let group = |TaskGroup { kind, count }: TaskGroup| {
            let name = if kind.is_greenlet { GREENLETS } else { TASKS };
            let thread = self.pseudo_thread(name, kind.tasks, label_parser.of_published(&kind.labels));
            Group { thread, stack: stacks.get(kind.stack).cloned().flatten(), count: count.into() }
        };
        reading.groups.into_iter().map(group).collect()
    }

    fn pseudo_thread(&self, name: &str, tasks: Vec<Task>, labels: ProgramLabels) -> ThreadLabel {
        ThreadLabel {
            tid: Tid(0),
            name: std::array::from_fn(|index| name.as_bytes().get(index).copied().unwrap_or(0)),
            given_name: None,
            state: State::Awaiting,
            gil_waiters: None,
            labels,
            tasks: (!tasks.is_empty()).then(|| tasks.into()),
            ..self.thread.clone()
        }
    }

    fn count_until(&mut self, until_ns: u64, now: Moment, due: &mut Vec<Due>) {
        let span_ns = self.counted_ns..until_ns;
        if span_ns.is_empty() {
            return;
        }
        self.counted_ns = until_ns;
        for (Group { thread, stack, count }, index) in self.groups.iter().zip(0..) {
            // A start at random, so that rounding to whole ticks favours nothing.
            let start_ns = mix(until_ns, index) >> 24;
            let waited_ns =
                start_ns..start_ns.saturating_add(count.saturating_mul(span_ns.end - span_ns.start));
            due.push(Due::Waiting {
                stretch: Stretch { span_ns: span_ns.clone(), waited_ns },
                thread: thread.clone(),
                stack: stack.clone(),
                sessions: self.sessions.clone(),
                clock: now,
            });
        }
    }
}
