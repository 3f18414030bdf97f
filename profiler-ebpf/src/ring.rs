//! The ring buffer, through which records reach the daemon.

use aya_ebpf::bindings::{BPF_RB_AVAIL_DATA, BPF_RB_FORCE_WAKEUP, BPF_RB_NO_WAKEUP, BPF_RB_RING_SIZE};
use aya_ebpf::helpers::generated as bpf;
use profiler_common::ring::Fill;

use crate::maps::RECORDS;

/// The daemon comes by on a timer, so it is woken only when that is too late.
const WAKING_EIGHTHS: u64 = 1;

#[inline(always)]
pub(crate) fn fill() -> Fill {
    Fill {
        used_bytes: RECORDS.query(BPF_RB_AVAIL_DATA.into()),
        size_bytes: RECORDS.query(BPF_RB_RING_SIZE.into()),
    }
}

/// Whether the daemon is to be woken for a record that could wait.
#[inline(always)]
pub(crate) fn is_piling_up(fill: Fill) -> bool {
    fill.reaches(WAKING_EIGHTHS)
}

/// Sends a record that can wait. False if the ring buffer is full.
///
/// # Safety
/// `record` must point at `bytes` bytes.
#[inline(always)]
pub(crate) unsafe fn send(record: *const u8, bytes: u64) -> bool {
    // SAFETY: the caller vouches for the record.
    unsafe { output(record, bytes, is_piling_up(fill())) }
}

/// # Safety
/// As for [`send`].
#[inline(always)]
pub(crate) unsafe fn output(record: *const u8, bytes: u64, wakes: bool) -> bool {
    let flags = if wakes { BPF_RB_FORCE_WAKEUP } else { BPF_RB_NO_WAKEUP };
    let ring = core::ptr::from_ref(&RECORDS).cast_mut().cast();
    // SAFETY: `ring` is a ring buffer, and the caller vouches for the record.
    unsafe { bpf::bpf_ringbuf_output(ring, record.cast_mut().cast(), bytes, flags.into()) == 0 }
}
