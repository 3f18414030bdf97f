//! The files that processes run: opening them, and having them inspected.

mod binary;
mod description;
mod opening;
mod tables;

use std::collections::VecDeque;
use std::rc::Rc;

use foldhash::HashMap;
use profiler_common::maps::MAX_TABLES;
use profiler_model::inspection::{Failure, Reply, Request};
use profiler_model::process::{FileIdentity, OpenedFile};
use profiler_model::runtime::Registry;
use profiler_model::time::SECOND;
use profiler_model::{BinaryId, Pid};

pub(crate) use self::binary::{Binary, Job, MappedFile};
use self::binary::{BinaryFacts, describe_problem};
use self::description::Description;
use self::opening::Checks;
use crate::protocol::{KernelCommand, NO_TABLE_SLOT, OpenId, TableSlot, Ticket};
use crate::retry::unexpected;
use crate::round::Round;

/// An open file pins its mount and its disk space, so one that nobody maps is not kept for long.
const KEEP_UNUSED_NS: u64 = 60 * SECOND;
const MOST_UNUSED: usize = 128;

pub(crate) struct Binaries {
    by_id: HashMap<BinaryId, Rc<Binary>>,
    /// What a mapping last led to.
    by_identity: HashMap<FileIdentity, BinaryId>,
    checks: HashMap<BinaryId, Checks>,
    opening: HashMap<OpenId, Rc<MappedFile>>,
    opening_by_process: HashMap<Pid, usize>,
    last_open: OpenId,
    /// The one that has been free for longest comes first, since a view of the kernel's own may still name it.
    free_slots: VecDeque<TableSlot>,
    /// Those whose inspection has failed, and is to be tried again.
    uninspected: Vec<BinaryId>,
    /// The latest problems with files that could not be opened.
    unopened: VecDeque<String>,
    registry: Registry,
}

impl Binaries {
    pub(crate) fn new(registry: Registry) -> Self {
        let (by_id, by_identity, checks, opening, opening_by_process, uninspected, unopened) =
            Default::default();
        let free_slots = (NO_TABLE_SLOT.0 + 1..MAX_TABLES).map(TableSlot).collect();
        Self {
            by_id,
            by_identity,
            checks,
            registry,
            opening,
            opening_by_process,
            last_open: OpenId(0),
            free_slots,
            uninspected,
            unopened,
        }
    }

    fn register(&mut self, file: OpenedFile, round: &mut Round) -> Result<Rc<Binary>, String> {
        let binary = match self.by_id.get(&file.id) {
            Some(binary) => binary.clone(),
            None => {
                let binary = Rc::new(Binary::new(
                    file,
                    self.free_slots.pop_front().ok_or("too many files are mapped")?,
                ));
                inspect(&binary, round);
                self.by_id.insert(binary.id(), binary.clone());
                binary
            }
        };
        binary.mapped_ns.set(round.now.ns);
        binary.describe_if_due(round);
        Ok(binary)
    }

    pub(crate) fn inspected(&mut self, id: BinaryId, reply: Result<Reply, Failure>, round: &mut Round) {
        let Some(binary) = self.by_id.get(&id) else { return };
        let facts = reply
            .and_then(|reply| if let Reply::Facts(facts) = reply { Ok(facts) } else { Err(unexpected()) });
        let is_final = binary.inspection.borrow_mut().settle(facts.as_ref().err(), round.now.ns);
        let is_generated = is_final && facts.is_err() && binary.may_be_a_jits();
        binary.note_outcome(Job::Inspect, facts.as_ref().err().filter(|_| !is_generated));
        if !is_final {
            return self.uninspected.push(id);
        }
        if is_generated {
            binary.leave_without_table(round);
        }
        let facts = facts.unwrap_or_default();
        facts.problems.iter().take(1).for_each(|cause| binary.report(Job::Inspect, cause));
        let facts = binary.facts.get_or_init(|| BinaryFacts {
            segments: facts.segments,
            builds: facts.builds,
            jit: facts.jit,
            is_compiled_module: facts.is_compiled_module,
            is_generated,
        });
        binary.description.get_or_init(|| Description::of(facts, &self.registry));
        binary.describe(round);
    }

    pub(crate) fn retry_inspections(&mut self, round: &mut Round) {
        self.uninspected.retain(|id| {
            self.by_id.get(id).is_some_and(|binary| Rc::strong_count(binary) == 1 || !inspect(binary, round))
        });
    }

    pub(crate) fn problems(&self, now_ns: u64) -> Vec<String> {
        let hung = self.opening.values().filter(|file| !file.awaits_open(now_ns));
        let hung = hung.map(|file| {
            describe_problem(&file.mapped.path, "opening it does not go on: its file system may hang")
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
            if let Some(key) = binary.file.key {
                round.kernel(KernelCommand::ForgetFile(key, binary.slot));
            }
            binary.unload_table(round);
            self.free_slots.push_back(binary.slot);
        }
        self.by_identity.retain(|_, id| self.by_id.contains_key(id));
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
