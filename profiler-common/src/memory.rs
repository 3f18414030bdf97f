//! Reading a target's memory.

use bytemuck::{Pod, Zeroable};

pub const PAGE_BYTES: u64 = 4096;
pub const PAGE_WORDS: usize = 512;
const CACHED_PAGES: usize = 8;
const EXCERPT_WORDS: usize = 128;

pub trait Memory {
    /// Fills `into` from `address`. False if any of it is unreadable.
    fn read(&self, address: u64, into: &mut [u8]) -> bool;

    #[inline(always)]
    fn word(&self, address: u64) -> Option<u64> {
        let mut word = 0u64;
        self.read(address, bytemuck::bytes_of_mut(&mut word)).then_some(word)
    }

    #[inline(always)]
    fn pair(&self, address: u64) -> Option<[u64; 2]> {
        let mut pair = [0u64; 2];
        self.read(address, bytemuck::bytes_of_mut(&mut pair)).then_some(pair)
    }

    /// Copies a C string, as far as it fits with its NUL, and gives its length.
    fn read_string(&self, address: u64, into: &mut [u8]) -> Option<u64> {
        let last = into.len().checked_sub(1)?;
        for (byte, len) in into[..last].chunks_mut(1).zip(0..) {
            self.read(address.wrapping_add(len), byte).then_some(())?;
            if byte[0] == 0 {
                return Some(len);
            }
        }
        Some(last as u64)
    }
}

/// A copy of part of a target's memory.
pub struct Snapshot<'a> {
    pub address: u64,
    pub bytes: &'a [u8],
}

impl Memory for Snapshot<'_> {
    fn read(&self, address: u64, into: &mut [u8]) -> bool {
        let start = address.wrapping_sub(self.address) as usize;
        let source = self.bytes.get(start..).and_then(|rest| rest.get(..into.len()));
        source.map(|source| into.copy_from_slice(source)).is_some()
    }
}

impl<M: Memory, const N: usize> Memory for [M; N] {
    fn read(&self, address: u64, into: &mut [u8]) -> bool {
        self.iter().any(|piece| piece.read(address, into))
    }
}

/// A copy of neighbouring fields, since in the kernel one read of them all costs less than two of a word.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Excerpt {
    start: u64,
    bytes: u64,
    words: [u64; EXCERPT_WORDS],
}

impl Excerpt {
    #[inline(always)]
    pub(crate) fn clear(&mut self) {
        self.bytes = 0;
    }

    /// Copies whole words from `start`. It holds nothing if they are too many, or unreadable.
    #[inline(always)]
    pub(crate) fn take(&mut self, memory: &impl Memory, start: u64, bytes: u32) {
        // Bounded by a mask, since 6.1 forgets a bound that a comparison gives a value on the stack.
        let words = core::hint::black_box(bytes as usize / 8) % EXCERPT_WORDS;
        let is_read = memory.read(start, bytemuck::must_cast_slice_mut(&mut self.words[..words]));
        (self.start, self.bytes) = (start, if is_read { words as u64 * 8 } else { 0 });
    }

    /// An aligned field, from the copy if it lies there. Cast it down if it is narrower than a word.
    #[inline(always)]
    pub(crate) fn field(&self, memory: &impl Memory, address: u64) -> Option<u64> {
        let offset = address.wrapping_sub(self.start);
        if offset >= self.bytes {
            return memory.word(address);
        }
        Some(self.word_at(offset) >> (offset % 8 * 8))
    }

    /// As [`Self::field`], for a reader that moves on towards `end`. It copies what follows, and needs no alignment.
    #[inline(always)]
    pub(crate) fn next_field(&mut self, memory: &impl Memory, address: u64, end: u64) -> Option<u64> {
        if address.wrapping_sub(self.start) >= self.bytes {
            let bytes = (end.wrapping_add(7) & !7).wrapping_sub(address & !7);
            self.take(memory, address & !7, bytes.min(8 * (EXCERPT_WORDS as u64 - 1)) as u32);
        }
        let offset = address.wrapping_sub(self.start);
        (offset < self.bytes).then(|| self.word_at(offset) >> (offset % 8 * 8))
    }

    /// As [`Self::field`], for two words in a row.
    #[inline(always)]
    pub(crate) fn pair(&self, memory: &impl Memory, address: u64) -> Option<[u64; 2]> {
        let offset = address.wrapping_sub(self.start);
        if offset >= self.bytes.saturating_sub(8) {
            return memory.pair(address);
        }
        Some([self.word_at(offset), self.word_at(offset + 8)])
    }

    #[inline(always)]
    fn word_at(&self, offset: u64) -> u64 {
        // The compiler must keep the mask, since 6.1 learns no bound from a comparison of two variables.
        self.words[core::hint::black_box(offset) as usize / 8 % EXCERPT_WORDS]
    }
}

/// Whole words of memory.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Extent {
    start: u64,
    bytes: u64,
}

impl Extent {
    #[inline(always)]
    fn new(start: u64, bytes: u64) -> Self {
        Self { start: start & !7, bytes: bytes.wrapping_add(7) & !7 }
    }

    #[inline(always)]
    fn holds(self, address: u64) -> bool {
        address.wrapping_sub(self.start) < self.bytes
    }
}

/// The stacks that a walk goes through.
#[derive(Clone, Copy)]
pub(crate) enum Stack {
    Native,
    Interpreted,
}

/// Frames lie side by side, and in the kernel reading a page costs no more than reading a few words one by one.
/// But each line of it may miss the processor's cache, so what lies beyond a stack's ends is left out.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct PageCache {
    /// By [`Stack`].
    stacks: [Extent; 2],
    /// The part of a page that each slot has.
    held: [Extent; CACHED_PAGES],
    words: [u64; CACHED_PAGES * PAGE_WORDS],
}

#[inline(always)]
fn slot_of(address: u64) -> usize {
    (address / PAGE_BYTES) as usize % CACHED_PAGES
}

impl PageCache {
    #[inline(always)]
    pub fn clear(&mut self) {
        self.stacks.iter_mut().chain(&mut self.held).for_each(|extent| extent.bytes = 0);
    }

    /// Says where a stack probably lies. A wrong guess only costs more reads.
    #[inline(always)]
    pub(crate) fn expect(&mut self, stack: Stack, start: u64, bytes: u64) {
        self.stacks[stack as usize] = Extent::new(start, bytes);
    }

    /// Reads just an object, and not its page, unless it is here already or lies on a stack.
    #[inline(always)]
    pub(crate) fn fetch_alone(&mut self, memory: &impl Memory, object: u64, bytes: u32) {
        if !self.holds(object) {
            self.load(memory, object, bytes.into());
        }
    }

    /// The bytes from `address` to the end of its aligned word; cast it down for a narrower field.
    #[inline(always)]
    pub fn field(&mut self, memory: &impl Memory, address: u64) -> Option<u64> {
        Some(self.word(memory, address)? >> ((address & 7) * 8))
    }

    /// Whether the word at `address` is here already.
    #[inline(always)]
    pub fn holds(&self, address: u64) -> bool {
        self.held[slot_of(address)].holds(address)
    }

    /// The first address that it holds in the page of `address`, which it holds.
    #[inline(always)]
    pub(crate) fn held_from(&self, address: u64) -> u64 {
        self.held[slot_of(address)].start
    }

    /// As [`Self::field`], for a word that it holds.
    #[inline(always)]
    pub fn held_field(&self, address: u64) -> u64 {
        self.held_word(address) >> ((address & 7) * 8)
    }

    #[inline(always)]
    pub fn held_word(&self, address: u64) -> u64 {
        self.words[(address / 8) as usize % (CACHED_PAGES * PAGE_WORDS)]
    }

    /// The aligned word that holds `address`.
    #[inline(always)]
    pub fn word(&mut self, memory: &impl Memory, address: u64) -> Option<u64> {
        if !self.holds(address) {
            self.load(memory, address, 0);
            self.holds(address).then_some(())?;
        }
        Some(self.held_word(address))
    }

    /// Reads the part of a page that is on the same stack as `address`. Off the stacks it reads `object_bytes` from
    /// there, or the whole page if that is zero. It is a call, which keeps the walkers' loops short.
    #[inline(never)]
    fn load(&mut self, memory: &impl Memory, address: u64, object_bytes: u64) {
        let (page, [native, interpreted]) = (address & !(PAGE_BYTES - 1), &self.stacks);
        let wanted = if native.holds(address) {
            *native
        } else if interpreted.holds(address) {
            *interpreted
        } else if object_bytes != 0 {
            Extent::new(address, object_bytes)
        } else {
            Extent { start: page, bytes: PAGE_BYTES }
        };
        let start = address.wrapping_sub(address.wrapping_sub(wanted.start).min(address % PAGE_BYTES));
        let bytes = (wanted.bytes - start.wrapping_sub(wanted.start)).min(PAGE_BYTES - start % PAGE_BYTES);
        self.held[slot_of(address)] = Extent { start, bytes };
        // Bounded by masks, since 6.1 forgets a bound that a comparison gives a value on the stack.
        let [first, words] = core::hint::black_box([start as usize / 8, bytes as usize / 8]);
        let into = self.words[first % (CACHED_PAGES * PAGE_WORDS)..].get_mut(..words % (2 * PAGE_WORDS));
        if !into.is_some_and(|into| memory.read(start, bytemuck::must_cast_slice_mut(into))) {
            self.held[slot_of(address)].bytes = 0;
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::testing::{BASE, Ram, seeded};

    const BYTES: u64 = 12 * PAGE_BYTES;

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn whatever_is_expected_each_word_is_the_memorys(
            stacks: [(u16, u16); 2],
            reads in prop::collection::vec((0..BYTES + PAGE_BYTES, 0..200u32), 1..60),
        ) {
            let (mut ram, mut pages) = (Ram::new(BYTES as usize), bytemuck::zeroed_box::<PageCache>());
            ram.put(BASE, &Vec::from_iter(0..BYTES / 8));
            for (stack, (start, bytes)) in [Stack::Native, Stack::Interpreted].into_iter().zip(stacks) {
                pages.expect(stack, BASE + u64::from(start), bytes.into());
            }
            for (offset, object_bytes) in reads {
                pages.fetch_alone(&ram, BASE + offset, object_bytes);
                for offset in [offset, offset + 70, offset.saturating_sub(70)] {
                    prop_assert_eq!(pages.word(&ram, BASE + offset), (offset < BYTES).then_some(offset / 8));
                }
            }
        }
    }
}
