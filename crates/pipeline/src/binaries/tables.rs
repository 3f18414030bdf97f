//! Which unwind tables are in the kernel. One is loaded when a sample first needs it.

use std::rc::Rc;

use profiler_common::native::Table;
use profiler_model::BinaryId;
use profiler_model::inspection::{Failure, Reply, Request};
use profiler_model::time::SECOND;

use super::Binaries;
use super::binary::{Binary, Job, TableState};
use crate::protocol::{KernelCommand, TableSlot, Ticket};
use crate::retry::unexpected;
use crate::round::Round;

/// A table that was used this recently is not evicted, so that too small a budget cannot thrash.
const PROTECTED_NS: u64 = 10 * SECOND;
/// How long one that did not fit is left out.
const NO_ROOM_NS: u64 = 60 * SECOND;

impl Binary {
    /// Has the table loaded if it is absent.
    pub(crate) fn want_table(&self, round: &mut Round) {
        if self.table.get() == TableState::Absent && self.compilation.borrow_mut().begin(round.now.ns) {
            round.inspect(Ticket::Table(self.id()), self.subject(), Request::CompileTable);
        }
    }

    /// The kernel follows frame pointers through such code.
    pub(super) fn leave_without_table(&self, round: &mut Round) {
        self.table.set(TableState::Empty);
        round.kernel(KernelCommand::ClearTable(self.slot, Table::NONE));
    }

    pub(super) fn unload_table(&self, round: &mut Round) {
        if self.table.take() != TableState::Absent {
            round.kernel(KernelCommand::ClearTable(self.slot, Table::NOT_LOADED));
        }
    }

    pub(super) fn retry_if_no_room(&self, round: &mut Round) {
        if matches!(self.table.get(), TableState::NoRoom { since_ns } if since_ns + NO_ROOM_NS < round.now.ns)
        {
            self.unload_table(round);
        }
    }
}

impl Binaries {
    pub(crate) fn compiled(&self, id: BinaryId, reply: Result<Reply, Failure>, round: &mut Round) {
        let Some(binary) = self.by_id.get(&id) else { return };
        let rows =
            reply.and_then(|reply| if let Reply::Rows(rows) = reply { Ok(rows) } else { Err(unexpected()) });
        let is_final = binary.compilation.borrow_mut().settle(rows.as_ref().err(), round.now.ns);
        if binary.table.get() != TableState::Absent {
            return;
        }
        binary.note_outcome(Job::CompileTable, rows.as_ref().err());
        match rows.unwrap_or_default() {
            _ if !is_final => {}
            rows if rows.is_empty() => binary.leave_without_table(round),
            rows => {
                binary.table.set(TableState::Loading);
                let evictable = self.idle_tables(round.now.ns);
                round.kernel(KernelCommand::LoadTable { slot: binary.slot, rows, evictable });
            }
        }
    }

    /// The one that has gone longest unused comes first.
    fn idle_tables(&self, now_ns: u64) -> Vec<TableSlot> {
        let is_idle = |binary: &&Rc<Binary>| {
            binary.table.get() == TableState::Loaded && binary.sampled_ns.get() + PROTECTED_NS < now_ns
        };
        let mut idle: Vec<_> = self.by_id.values().filter(is_idle).collect();
        idle.sort_by_key(|binary| binary.sampled_ns.get());
        idle.into_iter().map(|binary| binary.slot).collect()
    }

    pub(crate) fn table_loaded(&self, slot: TableSlot, fits: bool, evicted: &[TableSlot], round: &mut Round) {
        for binary in self.by_id.values() {
            if binary.slot == slot && fits {
                binary.table.set(TableState::Loaded);
                binary.describe(round);
            } else if binary.slot == slot {
                binary.table.set(TableState::NoRoom { since_ns: round.now.ns });
                binary.report(Job::CompileTable, "its unwind table did not fit; raise --unwind-memory");
            } else if evicted.contains(&binary.slot) {
                binary.table.take();
            }
        }
    }
}
