//! The allocator's spare memory.

/// glibc keeps what is freed below the top of a heap, such as all that parsing a large file took.
#[expect(unsafe_code, reason = "no crate wraps this call")]
pub(crate) fn give_back() {
    // SAFETY: it takes only a number, and locks each heap itself.
    unsafe { libc::malloc_trim(0) };
}
