//! The files that processes run: opening them, and having them inspected.

mod binary;
mod tables;

use std::cell::OnceCell;
use std::collections::VecDeque;
use std::rc::Rc;

use foldhash::HashMap;
use profiler_common::maps::MAX_TABLES;
use profiler_model::inspection::{Failure, Reply, Request};
use profiler_model::process::{Mapped, OpenedFile};
use profiler_model::time::SECOND;
use profiler_model::{BinaryId, Pid, Tid};

pub(crate) use self::binary::{Binary, Job, MappedFile};
use self::binary::{BinaryFacts, describe_problem};
use crate::protocol::{Lookup, NO_TABLE_SLOT, OpenId, TableSlot, Ticket};
use crate::retry::unexpected;
use crate::round::Round;

/// An open file pins its mount and its disk space, so one that nobody maps is not kept for long.
const KEEP_UNUSED_NS: u64 = 60 * SECOND;
const MOST_UNUSED: usize = 128;
const MOST_UNOPENED: usize = 32;
/// For one process, whose lookups may hang while it goes on mapping files.
const MOST_OPENING: usize = 8192;

pub(crate) struct Binaries {
    by_id: HashMap<BinaryId, Rc<Binary>>,
    opening: HashMap<OpenId, (Pid, Rc<MappedFile>)>,
    opening_by_process: HashMap<Pid, usize>,
    last_open: OpenId,
    free_slots: Vec<TableSlot>,
    /// Those whose inspection has failed, and is to be tried again.
    uninspected: Vec<BinaryId>,
    /// The latest problems with files that could not be opened.
    unopened: VecDeque<String>,
}

impl Binaries {
    pub(crate) fn new() -> Self {
        let (by_id, opening, opening_by_process, uninspected, unopened) = Default::default();
        let free_slots = (NO_TABLE_SLOT.0 + 1..MAX_TABLES).rev().map(TableSlot).collect();
        Self { by_id, opening, opening_by_process, last_open: OpenId(0), free_slots, uninspected, unopened }
    }

    /// Starts opening the file that a process had mapped at `time_ns`, if it is one.
    pub(crate) fn open(
        &mut self,
        (pid, tid): (Pid, Tid),
        mapped: Mapped,
        time_ns: u64,
        round: &mut Round,
    ) -> Option<Rc<MappedFile>> {
        if !mapped.has_binary() {
            return None;
        }
        self.last_open.0 += 1;
        let (id, identity, path) =
            (self.last_open, (mapped.device, mapped.inode), mapped.path.as_path().into());
        let file =
            Rc::new(MappedFile { id, identity, path, asked_ns: round.now.ns, opened: OnceCell::new() });
        let opening = self.opening_by_process.entry(pid).or_default();
        if *opening < MOST_OPENING {
            *opening += 1;
            self.opening.insert(id, (pid, file.clone()));
            round.look_up(Lookup::Open {
                id,
                pid,
                tid,
                mapped,
                mapped_unix_ns: round.now.to_unix_ns(time_ns),
            });
        } else {
            file.opened.get_or_init(|| (round.now.ns, None));
        }
        Some(file)
    }

    pub(crate) fn opened(&mut self, id: OpenId, opened: Result<OpenedFile, String>, round: &mut Round) {
        let Some((pid, file)) = self.opening.remove(&id) else { return };
        match self.opening_by_process.get_mut(&pid) {
            Some(opening @ 2..) => *opening -= 1,
            _ => drop(self.opening_by_process.remove(&pid)),
        }
        let binary = opened.and_then(|opened| self.register(opened, round)).inspect_err(|error| {
            let problem = describe_problem(&file.path, &format!("opening it failed: {error}"));
            self.unopened.retain(|other| *other != problem);
            self.unopened.push_front(problem);
            self.unopened.truncate(MOST_UNOPENED);
        });
        file.opened.get_or_init(|| (round.now.ns, binary.ok()));
    }

    fn register(&mut self, file: OpenedFile, round: &mut Round) -> Result<Rc<Binary>, String> {
        let binary = match self.by_id.get(&file.id) {
            Some(binary) => binary.clone(),
            None => {
                let binary =
                    Rc::new(Binary::new(file, self.free_slots.pop().ok_or("too many files are mapped")?));
                inspect(&binary, round);
                self.by_id.insert(binary.id(), binary.clone());
                binary
            }
        };
        binary.mapped_ns.set(round.now.ns);
        Ok(binary)
    }

    pub(crate) fn inspected(&mut self, id: BinaryId, reply: Result<Reply, Failure>, round: &mut Round) {
        let Some(binary) = self.by_id.get(&id) else { return };
        let facts = reply
            .and_then(|reply| if let Reply::Facts(facts) = reply { Ok(facts) } else { Err(unexpected()) });
        let is_final = binary.inspection.borrow_mut().settle(facts.as_ref().err(), round.now.ns);
        // As .NET and others map their generated code.
        let is_generated =
            is_final && facts.is_err() && binary.file.path.to_string_lossy().starts_with("/memfd:");
        binary.note_outcome(Job::Inspect, facts.as_ref().err().filter(|_| !is_generated));
        if !is_final {
            return self.uninspected.push(id);
        }
        if is_generated {
            binary.leave_without_table(round);
        }
        let facts = facts.unwrap_or_default();
        facts.problems.iter().take(1).for_each(|cause| binary.report(Job::Inspect, cause));
        binary.facts.get_or_init(|| BinaryFacts {
            segments: facts.segments,
            builds: facts.builds,
            is_generated,
        });
    }

    pub(crate) fn retry_inspections(&mut self, round: &mut Round) {
        self.uninspected.retain(|id| {
            self.by_id.get(id).is_some_and(|binary| Rc::strong_count(binary) == 1 || !inspect(binary, round))
        });
    }

    pub(crate) fn problems(&self, now_ns: u64) -> Vec<String> {
        let hung = self.opening.values().filter(|(_, file)| !file.awaits_open(now_ns));
        let hung = hung.map(|(_, file)| {
            describe_problem(&file.path, "opening it does not go on: its file system may hang")
        });
        let reported = self.by_id.values().filter_map(|binary| binary.problem());
        let mut problems: Vec<String> = reported.chain(hung).chain(self.unopened.iter().cloned()).collect();
        problems.sort();
        problems.dedup();
        problems
    }

    /// Closes files that nobody has mapped for a while.
    pub(crate) fn sweep(&mut self, round: &mut Round) {
        let (mut unused, now_ns) = (Vec::new(), round.now.ns);
        for binary in self.by_id.values() {
            binary.retry_if_no_room(round);
            // An answer that is on its way would be taken for one about the file's next opening.
            let is_asking = binary.inspection.borrow().is_asking() || binary.compilation.borrow().is_asking();
            if Rc::strong_count(binary) == 1 && !is_asking && !binary.awaits_table() {
                unused.push((now_ns.saturating_sub(binary.mapped_ns.get()), binary.id()));
            } else {
                binary.mapped_ns.set(now_ns);
            }
        }
        unused.sort_unstable();
        let kept = unused.partition_point(|(unused_ns, _)| *unused_ns < KEEP_UNUSED_NS).min(MOST_UNUSED);
        for binary in unused[kept..].iter().filter_map(|(_, id)| self.by_id.remove(id)) {
            binary.unload_table(round);
            self.free_slots.push(binary.slot);
        }
    }
}

/// False if it is too soon.
fn inspect(binary: &Binary, round: &mut Round) -> bool {
    let is_due = binary.inspection.borrow_mut().begin(round.now.ns);
    if is_due {
        round.inspect(Ticket::Facts(binary.id()), binary.subject(), Request::Inspect);
    }
    is_due
}
