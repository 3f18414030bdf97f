//! Listing a process's mappings from the kernel's maple tree, without its lock.
//!
//! The tree may be changing meanwhile. A walk then misses mappings or gives stale ones, so check each that it gives.

use bytemuck::{Pod, Zeroable};

use crate::memory::Memory;

/// A node is its parent, its pivots and then its slots. A pivot is the last address of the slot with its index.
const NODE_WORDS: usize = 32;
/// A pointer to a node has the node's type in its low byte.
const NODE_BYTES: u64 = 8 * NODE_WORDS as u64;
const LEAF: u64 = 1;
const RANGE: u64 = 2;
const RANGE_WITH_GAPS: u64 = 3;
pub const PIVOTS: u64 = 15;
pub const PIVOTS_BESIDE_GAPS: u64 = 9;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Found {
    Nothing,
    /// The address of a `vm_area_struct`.
    Vma(u64),
    End,
    Torn,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct VmaWalk {
    root: u64,
    /// All that lies below it has been given.
    address: u64,
    pointer: u64,
    /// The last address that the node covers.
    node_last: u64,
    slot: u64,
    node: [u64; NODE_WORDS],
}

impl VmaWalk {
    #[inline(always)]
    pub fn start(&mut self, root: u64) {
        (self.root, self.address) = (root, 0);
        self.enter(root, u64::MAX);
    }

    #[inline(always)]
    fn enter(&mut self, pointer: u64, last: u64) {
        (self.pointer, self.node_last, self.slot) = (pointer, last, 0);
    }

    /// Looks at one slot. After each leaf it comes down from the root again, and so needs no stack.
    #[inline(always)]
    pub fn step(&mut self, memory: &impl Memory) -> Found {
        let (kind, slot) = (self.pointer >> 3 & 0xf, self.slot);
        let pivots = match kind {
            LEAF | RANGE => PIVOTS,
            RANGE_WITH_GAPS => PIVOTS_BESIDE_GAPS,
            _ => return Found::Torn,
        };
        let node = self.pointer & !(NODE_BYTES - 1);
        if slot == 0 && !memory.read(node, bytemuck::must_cast_slice_mut(&mut self.node)) {
            return Found::Torn;
        }
        self.slot = slot.wrapping_add(1);
        let word = |index: u64| self.node[index as usize % NODE_WORDS];
        let (pivot, entry) = (word(slot.wrapping_add(1)), word(slot.wrapping_add(1 + pivots)));
        // The last slot in use may lack its pivot.
        let last = if slot < pivots && (pivot != 0 || slot == 0) { pivot } else { self.node_last };
        if last < self.address {
            return Found::Nothing;
        }
        if kind != LEAF {
            self.enter(entry, last);
            return Found::Nothing;
        }
        // Nothing is mapped at the very top.
        let Some(next) = last.checked_add(1) else { return Found::End };
        self.address = next;
        if last >= self.node_last {
            self.enter(self.root, u64::MAX);
        }
        if entry == 0 { Found::Nothing } else { Found::Vma(entry) }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::testing::{BASE, Ram, seeded};

    const RAM_BYTES: usize = 1 << 18;

    /// `entries` are each slot's last address and contents. Every other node that is not full lacks its last pivot.
    fn plant(ram: &mut Ram, mut entries: Vec<(u64, u64)>, width: usize) -> u64 {
        let (mut free, mut kind, mut pivots) = (BASE, LEAF, PIVOTS as usize);
        loop {
            let nodes = entries.chunks(width.min(pivots + 1)).enumerate().map(|(index, slots)| {
                let mut node = [0; NODE_WORDS];
                for (slot, (last, entry)) in slots.iter().enumerate() {
                    let has_pivot = slot < pivots && (slot == 0 || slot + 1 < slots.len() || index % 2 == 0);
                    node[1 + pivots + slot] = *entry;
                    node[1 + slot] += *last * u64::from(has_pivot);
                }
                ram.put(free, &node);
                free += NODE_BYTES;
                (slots[slots.len() - 1].0, (free - NODE_BYTES) | kind << 3 | 4)
            });
            entries = nodes.collect();
            if let [(_, root)] = entries[..] {
                return root | 2;
            }
            (kind, pivots) = (RANGE_WITH_GAPS, PIVOTS_BESIDE_GAPS as usize);
        }
    }

    fn list(ram: &Ram, root: u64) -> (Vec<u64>, Found) {
        let (mut walk, mut vmas): (VmaWalk, _) = (bytemuck::zeroed(), Vec::new());
        walk.start(root);
        for _ in 0..10_000 {
            match walk.step(ram) {
                Found::Nothing => {}
                Found::Vma(vma) => vmas.push(vma),
                end => return (vmas, end),
            }
        }
        (vmas, Found::Nothing)
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn gives_every_mapping_once_and_in_order(
            slots in prop::collection::btree_map(1..1u64 << 47, prop_oneof![Just(0), any::<u64>()], 0..300),
            width in 3..=16usize,
        ) {
            let mut ram = Ram::new(RAM_BYTES);
            let root = plant(&mut ram, slots.clone().into_iter().chain([(u64::MAX, 0)]).collect(), width);
            prop_assert_eq!(list(&ram, root), (slots.into_values().filter(|vma| *vma != 0).collect(), Found::End));
        }

        #[test]
        fn a_lost_node_is_no_end(count in 40..300u64) {
            let mut ram = Ram::new(RAM_BYTES);
            let root = plant(&mut ram, (1..count).map(|vma| (vma, vma)).chain([(u64::MAX, 0)]).collect(), 16);
            ram.put((root & !(NODE_BYTES - 1)) + 8 * (2 + PIVOTS_BESIDE_GAPS), &[0]);
            prop_assert_eq!(list(&ram, root).1, Found::Torn);
        }
    }
}
