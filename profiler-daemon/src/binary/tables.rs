//! Which unwind tables are in the kernel. One is loaded when a sample first needs it.

use std::cell::RefCell;
use std::hash::BuildHasher;
use std::io;
use std::rc::{Rc, Weak};
use std::time::Duration;

use foldhash::HashMap;
use profiler_common::native::{Row, Rule, Table};

use super::Binary;
use crate::bpf::{Lease, TableMaps};
use crate::clock::SECOND;
use crate::engine::{Inbox, Message};
use crate::worker::{Failure, Lane, Request, SPARES, Worker};

/// A table that was used this recently is not evicted, so that too small a budget cannot thrash.
const PROTECTED_NS: u64 = 10 * SECOND;
const RETRY_NS: u64 = 60 * SECOND;
/// Longer than any one walk in the kernel.
const WALK_TIME: Duration = Duration::from_millis(2);

#[derive(Default)]
pub(super) enum Residence {
    #[default]
    Absent,
    Compiling,
    Loaded {
        _rows: Rc<Lease>,
    },
    Empty,
    Refused {
        at_ns: u64,
    },
}

pub(crate) struct Tables {
    maps: TableMaps,
    compiler: Lane<Worker>,
    inbox: Inbox,
    /// Every container has a file of its own for one library, and they share its rows.
    by_content: RefCell<HashMap<u64, Weak<Lease>>>,
}

impl Tables {
    pub(super) fn new(maps: TableMaps, inbox: Inbox) -> io::Result<Self> {
        Ok(Self { maps, compiler: Lane::spawn("unwind", SPARES)?, inbox, by_content: RefCell::default() })
    }

    /// Has the table loaded if it is absent. True once there is nothing to wait for.
    pub(crate) fn prepare(&self, binary: &Binary) -> bool {
        let mut residence = binary.residence.borrow_mut();
        if matches!(*residence, Residence::Absent) {
            *residence = Residence::Compiling;
            let (key, file, inbox) = (binary.key, binary.file.clone(), self.inbox.clone());
            self.compiler.run(move |worker| {
                let rows = file.ask::<Vec<u64>>(worker, &Request::CompileTable).map(bytemuck::cast_vec);
                inbox.send(Message::Compiled(key, rows));
            });
        }
        !matches!(*residence, Residence::Compiling)
    }

    /// The rule that the kernel would find.
    pub(crate) fn rule(&self, binary: &Binary, file_offset: u64) -> Rule {
        let table = self.maps.tables.get(binary.slot).unwrap_or(Table::NONE);
        table.rule(file_offset, |index| self.maps.rows.array.get(index))
    }

    pub(crate) fn used_bytes(&self) -> u64 {
        self.maps.rows.used_bytes()
    }

    pub(super) fn install<'a>(
        &self,
        binary: &Binary,
        rows: Result<Vec<Row>, Failure>,
        all: impl Iterator<Item = &'a Rc<Binary>>,
        now_ns: u64,
    ) {
        let may_pass = matches!(rows, Err(Failure::Broke(_)));
        let rows = rows.inspect_err(|failure| binary.report(&failure.to_string())).unwrap_or_default();
        let (table, residence) = if may_pass {
            (Table::NONE, Residence::Refused { at_ns: now_ns })
        } else if rows.is_empty() {
            (Table::NONE, Residence::Empty)
        } else if let Some(lease) = self.store(&rows, all, now_ns) {
            (Table::new(lease.range.start, rows.len() as u32), Residence::Loaded { _rows: lease })
        } else {
            binary.report("its unwind table did not fit; raise --unwind-memory");
            (Table::NO_ROOM, Residence::Refused { at_ns: now_ns })
        };
        self.maps.tables.set(binary.slot, table);
        binary.residence.replace(residence);
    }

    fn store<'a>(
        &self,
        rows: &[Row],
        all: impl Iterator<Item = &'a Rc<Binary>>,
        now_ns: u64,
    ) -> Option<Rc<Lease>> {
        let mut by_content = self.by_content.borrow_mut();
        by_content.retain(|_, lease| lease.strong_count() > 0);
        let hash = by_content.hasher().hash_one(bytemuck::cast_slice::<_, u8>(rows));
        let holds_them = |lease: &Rc<Lease>| {
            lease
                .range
                .clone()
                .map(|index| self.maps.rows.array.get(index))
                .eq(rows.iter().copied().map(Some))
        };
        by_content.get(&hash).and_then(Weak::upgrade).filter(holds_them).or_else(|| {
            let lease =
                Rc::new(self.maps.rows.store(rows).or_else(|| self.store_by_evicting(rows, all, now_ns))?);
            by_content.insert(hash, Rc::downgrade(&lease));
            Some(lease)
        })
    }

    fn store_by_evicting<'a>(
        &self,
        rows: &[Row],
        all: impl Iterator<Item = &'a Rc<Binary>>,
        now_ns: u64,
    ) -> Option<Lease> {
        if rows.len() > self.maps.rows.array.len() as usize {
            return None;
        }
        let mut idle: Vec<_> = all
            .filter(|binary| binary.sampled_ns.get() + PROTECTED_NS < now_ns)
            .filter(|binary| matches!(*binary.residence.borrow(), Residence::Loaded { .. }))
            .collect();
        idle.sort_by_key(|binary| binary.sampled_ns.get());
        idle.into_iter().find(|binary| {
            self.unload(binary);
            self.maps.rows.has_room(rows.len() as u32)
        })?;
        std::thread::sleep(WALK_TIME);
        self.maps.rows.store(rows)
    }

    pub(super) fn leave_empty(&self, binary: &Binary) {
        self.maps.tables.set(binary.slot, Table::NONE);
        binary.residence.replace(Residence::Empty);
    }

    pub(super) fn unload(&self, binary: &Binary) {
        self.maps.tables.set(binary.slot, Table::NOT_LOADED);
        binary.residence.take();
    }

    pub(super) fn retry_if_refused(&self, binary: &Binary, now_ns: u64) {
        if matches!(*binary.residence.borrow(), Residence::Refused { at_ns } if at_ns + RETRY_NS < now_ns) {
            self.unload(binary);
        }
    }
}
