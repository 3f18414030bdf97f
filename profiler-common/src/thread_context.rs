//! OpenTelemetry's thread context (OTEP 4947): a thread-local pointer to a record of the active span.

use bytemuck::{Pod, Zeroable};

use crate::arch::ThreadLocal;
use crate::labels::{LabelBytes, LabelsHeader};
use crate::memory::Memory;

/// Followed by attributes: each is the index of its key, its length, and its value.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct ThreadRecord {
    pub trace_id: [u8; 16],
    pub span_id: [u8; 8],
    /// Anything but 1 while the thread is changing the record.
    pub valid: u8,
    pub trace_flags: u8,
    pub attribute_bytes: u16,
}

/// `None` if the thread has no valid record.
#[inline(always)]
pub(crate) fn copy(
    variable: &ThreadLocal,
    thread_pointer: u64,
    memory: &impl Memory,
    out: &mut LabelBytes,
) -> Option<()> {
    let record = memory.word(variable.address(thread_pointer, memory)?).filter(|record| *record != 0)?;
    let last_word = memory.word(record.wrapping_add(size_of::<ThreadRecord>() as u64 - 8))?;
    let (valid, attribute_bytes) = ((last_word >> 32) as u8, last_word >> 48);
    (valid == 1).then_some(())?;
    (out.header.source, out.header.char_width) = (LabelsHeader::THREAD_CONTEXT, 1);
    out.copy(memory, record, size_of::<ThreadRecord>() as u64 + attribute_bytes)
}
