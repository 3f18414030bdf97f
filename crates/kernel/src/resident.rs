//! Keeping the daemon's own resident memory small.

#![expect(unsafe_code, reason = "no crate wraps this call")]

/// A larger block gets a mapping of its own, and a heap gives back a free top that is larger.
const LARGE_BYTES: i32 = 1 << 20;

/// Left to itself, glibc raises both limits to the largest block that was ever freed, such as the kernel's BTF. Each
/// thread's heap then keeps twice that, and `malloc_trim` does not take it.
pub fn fix_heap_limits() {
    for limit in [libc::M_MMAP_THRESHOLD, libc::M_TRIM_THRESHOLD] {
        // SAFETY: it takes only numbers, and locks the heap itself.
        unsafe { libc::mallopt(limit, LARGE_BYTES) };
    }
}
