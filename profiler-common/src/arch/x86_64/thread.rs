//! A thread's stack, and what the C library keeps at its thread pointer, the base of `fs`.

/// A leaf function, or an epilogue, may keep saved registers this far below the stack pointer.
pub const RED_ZONE_BYTES: u64 = 128;
/// The loader's entry code pushes no more than this.
pub(crate) const ENTRY_STACK_BYTES: u64 = 16;

/// The address of the thread's descriptor, below which its stack lies unless it is the first.
#[inline(always)]
pub fn pthread_self(thread_pointer: u64) -> u64 {
    thread_pointer
}

/// Where glibc keeps the address of the thread's vector of blocks of thread-local storage.
#[inline(always)]
pub(crate) fn glibc_tls_vector(thread_pointer: u64) -> u64 {
    thread_pointer.wrapping_add(8)
}

/// Where glibc keeps the thread's values of the first 32 keys. Before each is a count of its key's creations and deletions.
#[inline(always)]
pub(crate) fn glibc_key_values(thread_pointer: u64) -> u64 {
    thread_pointer.wrapping_add(0x310)
}
