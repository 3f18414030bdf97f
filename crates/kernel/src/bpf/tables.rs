//! The unwind tables in the kernel. Which ones to load and to evict is the caller's choice.

use std::hash::BuildHasher;
use std::rc::{Rc, Weak};
use std::time::Duration;

use foldhash::HashMap;
use profiler_common::native::{FoundRule, Row, Rule, Table};
use profiler_model::FileOffset;

use super::shared::{Arena, Run, SharedArray};

/// Longer than any one walk in the kernel.
const WALK_TIME: Duration = Duration::from_millis(2);

struct TableMaps {
    tables: SharedArray<Table>,
    rows: Arena<Row>,
}

/// Reads the tables in shared memory, which takes no system call.
pub struct TableReader(Rc<TableMaps>);

impl TableReader {
    /// The rule that the kernel would find.
    pub fn rule(&self, slot: u32, FileOffset(offset): FileOffset) -> Rule {
        self.0.tables.get(slot).unwrap_or(Table::NONE).rule(offset, |index| self.0.rows.array.get(index))
    }
}

pub struct TableLoad {
    pub fits: bool,
    /// The slots that were unloaded, whether or not that made enough room.
    pub evicted: Vec<u32>,
}

pub struct Tables {
    maps: Rc<TableMaps>,
    found: SharedArray<FoundRule>,
    by_slot: HashMap<u32, Rc<Run>>,
    /// Every container has a file of its own for one library, and they share its rows.
    by_content: HashMap<u64, Weak<Run>>,
}

impl Tables {
    pub(super) fn new(tables: SharedArray<Table>, rows: Arena<Row>, found: SharedArray<FoundRule>) -> Self {
        Self {
            maps: Rc::new(TableMaps { tables, rows }),
            found,
            by_slot: HashMap::default(),
            by_content: HashMap::default(),
        }
    }

    pub fn reader(&self) -> TableReader {
        TableReader(self.maps.clone())
    }

    pub fn used_bytes(&self) -> u64 {
        self.maps.rows.used_bytes()
    }

    /// To make room it unloads the slots of `evictable`, in order. A table that does not fit is marked as such.
    pub fn load(&mut self, slot: u32, rows: &[Row], evictable: impl Iterator<Item = u32>) -> TableLoad {
        let mut evicted = Vec::new();
        if rows.is_empty() {
            self.clear(slot, Table::NONE);
            return TableLoad { fits: true, evicted };
        }
        let hash = self.by_content.hasher().hash_one(bytemuck::cast_slice::<_, u8>(rows));
        let stored = self.find(hash, rows).or_else(|| {
            let run =
                self.maps.rows.store(rows).or_else(|| self.store_by_evicting(rows, evictable, &mut evicted));
            run.map(Rc::new)
        });
        let Some(run) = stored else {
            self.clear(slot, Table::NO_ROOM);
            return TableLoad { fits: false, evicted };
        };
        self.by_content.retain(|_, run| run.strong_count() > 0);
        self.by_content.insert(hash, Rc::downgrade(&run));
        // The slot may have been another file's.
        (0..self.found.len())
            .filter(|index| self.found.get(*index).is_some_and(|found| found.slot() == slot))
            .for_each(|index| self.found.set(index, bytemuck::zeroed()));
        self.maps.tables.set(slot, Table::new(run.range.start, rows.len() as u32));
        self.by_slot.insert(slot, run);
        TableLoad { fits: true, evicted }
    }

    /// Gives the slot a table without rows, and frees any that it had.
    pub fn clear(&mut self, slot: u32, table: Table) {
        self.maps.tables.set(slot, table);
        self.by_slot.remove(&slot);
    }

    fn find(&self, hash: u64, rows: &[Row]) -> Option<Rc<Run>> {
        let holds_them = |run: &Rc<Run>| {
            run.range.clone().map(|index| self.maps.rows.array.get(index)).eq(rows.iter().copied().map(Some))
        };
        self.by_content.get(&hash)?.upgrade().filter(holds_them)
    }

    fn store_by_evicting(
        &mut self,
        rows: &[Row],
        mut evictable: impl Iterator<Item = u32>,
        evicted: &mut Vec<u32>,
    ) -> Option<Run> {
        if rows.len() > self.maps.rows.array.len() as usize {
            return None;
        }
        evictable.find(|slot| {
            self.clear(*slot, Table::NOT_LOADED);
            evicted.push(*slot);
            self.maps.rows.has_room(rows.len() as u32)
        })?;
        std::thread::sleep(WALK_TIME);
        self.maps.rows.store(rows)
    }
}
