//! The bytes that a program has published as labels, as they lie in a sample's record. The daemon parses them.

use bytemuck::{Pod, Zeroable};

use crate::memory::Memory;
use crate::record::{SAMPLE_WORDS, Words};

/// The most that is copied from one source.
pub const MAX_LABEL_BYTES: usize = 1024;
const PAIR_BYTES: usize = 16;
const ENTRY_WORDS: usize = size_of::<LabelBytes>() / 8;

/// Followed by its bytes, which are padded to whole pairs of words.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct LabelsHeader {
    /// One of the constants.
    pub source: u32,
    /// Bytes to a character of a text, or zero if the variable holds no text.
    pub char_width: u32,
    pub bytes: u32,
    /// Nonzero if there were more.
    pub is_cut: u32,
}

impl LabelsHeader {
    /// The value of Python's `profilerd.labels`.
    pub const CONTEXT_VARIABLE: u32 = 1;
    /// A record of OpenTelemetry's.
    pub const THREAD_CONTEXT: u32 = 2;

    #[inline(always)]
    pub fn padded_bytes(&self) -> usize {
        (self.bytes as usize + PAIR_BYTES - 1) & !(PAIR_BYTES - 1)
    }
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct LabelBytes {
    pub header: LabelsHeader,
    pub bytes: [u8; MAX_LABEL_BYTES],
}

impl LabelBytes {
    /// Copies as much as fits.
    #[inline(always)]
    pub(crate) fn copy(&mut self, memory: &impl Memory, address: u64, bytes: u64) -> Option<()> {
        self.header.is_cut = u32::from(bytes > MAX_LABEL_BYTES as u64);
        self.header.bytes = bytes.min(MAX_LABEL_BYTES as u64) as u32;
        // Bounded by a mask, since 6.1 forgets a bound that a comparison gives a value on the stack.
        let last = core::hint::black_box(self.header.bytes as usize).checked_sub(1)?;
        memory.read(address, &mut self.bytes[..last % MAX_LABEL_BYTES + 1]).then_some(())
    }
}

impl Words {
    /// Appends what `fill` gives, unless that fails.
    #[inline(always)]
    pub(crate) fn push_labels(&mut self, fill: impl FnOnce(&mut LabelBytes) -> Option<()>) -> Option<()> {
        let len = core::hint::black_box(self.len) as usize;
        (len <= SAMPLE_WORDS - ENTRY_WORDS).then_some(())?;
        let entry: &mut LabelBytes =
            bytemuck::must_cast_mut(self.words[len..].first_chunk_mut::<ENTRY_WORDS>()?);
        fill(entry)?;
        self.len += ((size_of::<LabelsHeader>() + entry.header.padded_bytes()) / 8) as u64;
        Some(())
    }
}
