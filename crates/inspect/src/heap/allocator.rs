//! Ends a worker whose allowance of memory has run out.
//!
//! Parsers treat a section that they cannot allocate as one that is not there, and would answer without it.

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

#[global_allocator]
static ALLOCATOR: Allocator = Allocator;
/// Zero in the daemon, whose allocator thus is the system's.
static FATAL_BELOW_BYTES: AtomicUsize = AtomicUsize::new(0);

/// A larger size comes from a damaged header, and more memory would not help.
pub(super) fn abort_on_failure_below(bytes: u64) {
    FATAL_BELOW_BYTES.store(bytes as usize, Relaxed);
}

struct Allocator;

fn checked(memory: *mut u8, bytes: usize) -> *mut u8 {
    if memory.is_null() && bytes < FATAL_BELOW_BYTES.load(Relaxed) {
        std::process::abort();
    }
    memory
}

#[expect(unsafe_code, reason = "nothing else sees every failed allocation")]
// SAFETY: each call goes to the system's allocator as it came, and returns what that gave.
unsafe impl GlobalAlloc for Allocator {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: as above.
        checked(unsafe { System.alloc(layout) }, layout.size())
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: as above.
        checked(unsafe { System.alloc_zeroed(layout) }, layout.size())
    }

    unsafe fn realloc(&self, memory: *mut u8, layout: Layout, bytes: usize) -> *mut u8 {
        // SAFETY: as above.
        checked(unsafe { System.realloc(memory, layout, bytes) }, bytes)
    }

    unsafe fn dealloc(&self, memory: *mut u8, layout: Layout) {
        // SAFETY: as above.
        unsafe { System.dealloc(memory, layout) }
    }
}
