//! Reading a target's memory.

use bytemuck::{Pod, Zeroable};

pub const PAGE_BYTES: u64 = 4096;
pub const PAGE_WORDS: usize = 512;
const CACHED_PAGES: usize = 4;

pub trait Memory {
    /// Fills `into` from `address`. False if any of it is unreadable.
    fn read(&self, address: u64, into: &mut [u8]) -> bool;

    #[inline(always)]
    fn word(&self, address: u64) -> Option<u64> {
        let mut word = 0u64;
        self.read(address, bytemuck::bytes_of_mut(&mut word)).then_some(word)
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

/// Frames lie side by side, and in the kernel reading a page costs little more than reading a word.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct PageCache {
    /// The last address of each cached page, so that zero means none.
    tags: [u64; CACHED_PAGES],
    words: [u64; CACHED_PAGES * PAGE_WORDS],
}

impl PageCache {
    #[inline(always)]
    pub fn clear(&mut self) {
        self.tags = [0; CACHED_PAGES];
    }

    /// The bytes from `address` to the end of its aligned word; cast it down for a narrower field.
    #[inline(always)]
    pub fn field(&mut self, memory: &impl Memory, address: u64) -> Option<u64> {
        Some(self.word(memory, address)? >> ((address & 7) * 8))
    }

    /// Whether the page of `address` is here already.
    #[inline(always)]
    pub fn holds(&self, address: u64) -> bool {
        self.tags[(address / PAGE_BYTES) as usize % CACHED_PAGES] == address | (PAGE_BYTES - 1)
    }

    /// As [`Self::field`], in a page that it holds.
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
        let slot = (address / PAGE_BYTES) as usize % CACHED_PAGES;
        let tag = address | (PAGE_BYTES - 1);
        if self.tags[slot] != tag {
            let page = &mut self.words[slot * PAGE_WORDS..][..PAGE_WORDS];
            let readable = memory.read(address & !(PAGE_BYTES - 1), bytemuck::must_cast_slice_mut(page));
            self.tags[slot] = if readable { tag } else { 0 };
            if !readable {
                return None;
            }
        }
        Some(self.held_word(address))
    }
}
