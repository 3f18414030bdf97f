//! The names that an interpreter has given to one program's threads, and when they are to be read again.

use foldhash::HashMap;
use profiler_model::inspection::{Bookmarks, Failure, ListedThread, ThreadList};
use profiler_model::time::{MILLISECOND, SECOND};
use profiler_model::{LateText, Tid};

use crate::retry::Retry;

/// Further ones keep the kernel's name.
const MOST_THREADS: usize = 1 << 14;
/// A thread enters its interpreter's list a moment after it starts. One that has not by this age is most likely native.
const STARTING_NS: u64 = SECOND;
/// A sample does not take a name that was read so long ago, and waits for the next read.
const STALE_NS: u64 = 5 * SECOND;
/// One that has exited or has no name is forgotten so long after its last sample.
const FORGET_NS: u64 = 5 * SECOND;
/// A read takes a few hundredths of this for each thread.
pub(super) const REST_FOR_THREAD_NS: u64 = MILLISECOND / 5;

/// A process with very many threads holds up nobody's answer for longer.
const LONGEST_AWAITED_REST_NS: u64 = SECOND / 4;

/// The rests between two reads of one process.
#[derive(Clone, Copy)]
pub(super) struct Rests {
    /// While it has new threads.
    new_ns: u64,
    /// While it is sampled, since a thread may be renamed.
    sampled_ns: u64,
}

impl Rests {
    pub(super) const RECORDING: Self = Self { new_ns: 10 * MILLISECOND, sampled_ns: SECOND / 2 };
    pub(super) const HISTORY: Self = Self { new_ns: SECOND, sampled_ns: 3 * SECOND };
}

struct Thread {
    /// What its samples get.
    name: LateText,
    /// The stale name, for the case that it exits before the next read.
    last_name: Option<LateText>,
    own_id: Option<u32>,
    first_ns: u64,
    seen_ns: u64,
    read_ns: u64,
    has_exited: bool,
}

impl Thread {
    fn keep_last_name(&mut self) {
        if let Some(last) = self.last_name.take().as_ref().and_then(LateText::get) {
            self.name.learn(last);
        }
    }
}

#[derive(Default)]
pub(super) struct Threads {
    /// It has had more than one thread. Until then nothing is read.
    pub(super) has_several: bool,
    /// The first thread's name from before that, so that all its samples get the same.
    first_name: Option<LateText>,
    by_tid: HashMap<Tid, Thread>,
    bookmarks: Bookmarks,
    /// Since when a thread has had no name, and has not been asked about.
    unasked_ns: Option<u64>,
    /// The same for the read that is under way.
    asking_ns: Option<u64>,
    is_sampled: bool,
    /// When the last read was answered, and how many threads it went through.
    read_ns: u64,
    listed: u64,
    /// When the newest thread was first seen that this read did not find.
    missed_ns: Option<u64>,
    retry: Retry,
}

impl Threads {
    /// For a thread that is not to be read, or not yet.
    pub(super) fn unread_name(&mut self, is_leader: bool) -> Option<LateText> {
        is_leader.then(|| self.first_name.get_or_insert_default().clone())
    }

    /// Its name, which is wanted from now on.
    pub(super) fn want(&mut self, tid: Tid, is_leader: bool, now_ns: u64) -> Option<LateText> {
        if !self.by_tid.contains_key(&tid) && self.by_tid.len() < MOST_THREADS {
            let name = self.first_name.take_if(|_| is_leader).unwrap_or_default();
            let (last_name, own_id, has_exited) = Default::default();
            let [first_ns, seen_ns, read_ns] = [now_ns; 3];
            self.by_tid
                .insert(tid, Thread { name, last_name, own_id, first_ns, seen_ns, read_ns, has_exited });
            self.unasked_ns.get_or_insert(now_ns);
        }
        self.is_sampled = true;
        let thread = self.by_tid.get_mut(&tid)?;
        thread.seen_ns = now_ns;
        if thread.read_ns + STALE_NS < now_ns && !thread.has_exited && thread.name.get().is_some() {
            thread.last_name = Some(std::mem::take(&mut thread.name));
            self.unasked_ns.get_or_insert(now_ns);
        }
        Some(thread.name.clone())
    }

    /// Asks for no read.
    pub(super) fn name(&self, tid: Tid) -> Option<LateText> {
        self.by_tid.get(&tid).map(|thread| thread.name.clone())
    }

    /// The id may have been another's.
    pub(super) fn start(&mut self, tid: Tid) {
        self.has_several = true;
        self.by_tid.remove(&tid);
    }

    /// It may yet be sampled as it ends.
    pub(super) fn exit(&mut self, tid: Tid, now_ns: u64) {
        let Some(thread) = self.by_tid.get_mut(&tid) else { return };
        thread.keep_last_name();
        (thread.has_exited, thread.seen_ns) = (true, now_ns);
        if thread.name.get().is_none() && !thread.name.is_shared() {
            self.by_tid.remove(&tid);
        }
    }

    /// Whether a read can be expected to name a thread that was seen by then.
    pub(super) fn awaits(&self, time_ns: u64) -> bool {
        !self.retry.is_failing()
            && self.rested_ns() <= time_ns.saturating_add(LONGEST_AWAITED_REST_NS)
            && self.asking_ns.or(self.unasked_ns).is_some_and(|since_ns| since_ns <= time_ns)
    }

    pub(super) fn is_asking(&self) -> bool {
        self.retry.is_asking()
    }

    /// When the next read is due, if one is wanted. With `is_hurried` a new thread does not wait for its turn.
    pub(super) fn due_ns(&self, rests: Rests, is_hurried: bool) -> Option<u64> {
        let for_new = self.unasked_ns.map(|since_ns| {
            // It is given time to start. In history, most threads and processes of a busy host have gone by then.
            if is_hurried { 0 } else { (since_ns + rests.new_ns / 2).max(self.read_ns + rests.new_ns) }
        });
        let for_missed =
            self.missed_ns.map(|first_ns| self.read_ns + rests.new_ns.max((self.read_ns - first_ns) / 2));
        let for_renames =
            (self.is_sampled && self.unasked_ns.is_none()).then_some(self.read_ns + rests.sampled_ns);
        let due_ns = [for_new, for_missed, for_renames].into_iter().flatten().min()?;
        Some(due_ns.max(self.rested_ns()))
    }

    fn rested_ns(&self) -> u64 {
        self.read_ns + self.listed * REST_FOR_THREAD_NS
    }

    pub(super) fn may_ask(&self, now_ns: u64) -> bool {
        self.retry.is_due(now_ns)
    }

    pub(super) fn sweep(&mut self, now_ns: u64) {
        self.by_tid.retain(|_, thread| {
            now_ns < thread.seen_ns + FORGET_NS || !thread.has_exited && thread.name.get().is_some()
        });
    }

    /// Its program has no interpreter.
    pub(super) fn forget_all(&mut self) {
        *self = Self { has_several: self.has_several, ..Self::default() };
    }

    /// Begins a read. `None` if no thread is left to ask about.
    pub(super) fn begin_read(&mut self, leader: Tid, now_ns: u64) -> Option<ThreadList> {
        let living = self.by_tid.iter().filter(|(_, thread)| !thread.has_exited);
        let threads = Vec::from_iter(living.map(|(&tid, thread)| ListedThread {
            tid,
            own_id: thread.own_id,
            name: None,
        }));
        (self.is_sampled, self.missed_ns) = (false, None);
        self.asking_ns = self.unasked_ns.take().filter(|_| !threads.is_empty());
        (!threads.is_empty() && self.retry.begin(now_ns)).then_some(ThreadList {
            leader,
            threads,
            bookmarks: self.bookmarks,
            listed: 0,
        })
    }

    pub(super) fn read(&mut self, list: Result<ThreadList, Failure>, now_ns: u64) {
        self.retry.settle(list.as_ref().err(), now_ns);
        (self.asking_ns, self.read_ns) = (None, now_ns);
        let Ok(list) = list else { return self.by_tid.values_mut().for_each(Thread::keep_last_name) };
        (self.bookmarks, self.listed) = (list.bookmarks, (list.listed as usize).min(MOST_THREADS) as u64);
        for ListedThread { tid, own_id, name } in list.threads {
            let Some(thread) = self.by_tid.get_mut(&tid) else { continue };
            (thread.own_id, thread.read_ns) = (own_id, now_ns);
            match name {
                Some(name) if thread.name.get().is_some_and(|old| old != name) => {
                    thread.name = LateText::new(name)
                }
                Some(name) => thread.name.learn(&name),
                None => {}
            }
            thread.keep_last_name();
            if thread.name.get().is_none() && !thread.has_exited && now_ns < thread.first_ns + STARTING_NS {
                self.missed_ns = self.missed_ns.max(Some(thread.first_ns));
            }
        }
    }
}
