//! Going through asyncio's tasks while it adds and removes them. Each is visited as soon as it is found, since a short one
//! would have ended by the time that a long list was whole.

use foldhash::HashSet;
use profiler_common::memory::Memory;

use crate::memory::{Peek, ReadAhead};

/// Further tasks are not seen.
pub(super) const MOST_TASKS: usize = 1 << 18;
/// A set has up to eight slots for each entry.
const MOST_SLOTS: u64 = 8 * MOST_TASKS as u64;
const SLOTS_AT_ONCE: u64 = 32;
/// The hash in the slot of a deleted entry.
const DELETED: u64 = u64::MAX;
const MOST_MISSTEPS: usize = 1024;

/// Gives each key of the set whose mask and table lie at `address`. `None` if it was rebuilt meanwhile.
pub(super) fn visit_set(
    memory: &ReadAhead<impl Memory>,
    address: u64,
    mut visit: impl FnMut(u64),
) -> Option<()> {
    let header = || {
        memory.forget();
        memory.pair(address)
    };
    let [mask, table] = header().filter(|[mask, _]| *mask < MOST_SLOTS)?;
    for first in (0..=mask).step_by(SLOTS_AT_ONCE as usize) {
        let slots =
            &mut [[0u64; 2]; SLOTS_AT_ONCE as usize][..(mask + 1 - first).min(SLOTS_AT_ONCE) as usize];
        memory.read(table.wrapping_add(16 * first), bytemuck::cast_slice_mut(slots)).then_some(())?;
        (header()? == [mask, table]).then_some(())?;
        slots.iter().filter(|[key, hash]| *key != 0 && *hash != DELETED).for_each(|[key, _]| visit(*key));
    }
    Some(())
}

/// Gives each node of a circular list, from the newest. A node is its next and then its previous, and both are zero once it
/// has been removed. `None` if the list is damaged.
pub(super) fn visit_list(
    memory: &ReadAhead<impl Memory>,
    head: u64,
    mut visit: impl FnMut(u64),
) -> Option<()> {
    let (mut path, mut seen, mut missteps) = (vec![head], HashSet::default(), 0);
    while path.len() <= MOST_TASKS + 1 {
        memory.forget();
        let from = *path.last()?;
        let node = memory.pointer(from, 8).unwrap_or(0);
        if node == head {
            break;
        }
        if node != 0 && memory.word(node) == Some(from) {
            path.push(node);
            if seen.insert(node) {
                visit(node);
                continue;
            }
        } else if from != head {
            path.pop();
        }
        missteps += 1;
        (missteps < MOST_MISSTEPS + seen.len()).then_some(())?;
    }
    Some(())
}
