//! The system's allocator, behind the [free lists](super::free_lists). It ends a worker whose allowance of memory has run out.
//!
//! Parsers treat a section that they cannot allocate as one that is not there, and would answer without it.

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use super::free_lists::Size;

#[global_allocator]
static ALLOCATOR: Allocator = Allocator;
/// Zero in the daemon.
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

fn rounded(layout: Layout) -> Layout {
    Size::of(layout).map_or(layout, Size::layout)
}

#[expect(unsafe_code, reason = "nothing else sees every failed allocation")]
// SAFETY: every block comes from the system's allocator and goes back to it, always with its layout rounded up alike.
unsafe impl GlobalAlloc for Allocator {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: as above.
        let from_system = || checked(unsafe { System.alloc(rounded(layout)) }, layout.size());
        Size::of(layout).and_then(Size::take).unwrap_or_else(from_system)
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: as above.
        checked(unsafe { System.alloc_zeroed(rounded(layout)) }, layout.size())
    }

    unsafe fn realloc(&self, memory: *mut u8, layout: Layout, bytes: usize) -> *mut u8 {
        // SAFETY: as above, and the caller vouches for the new layout.
        unsafe {
            let grown = Layout::from_size_align_unchecked(bytes, layout.align());
            if Size::of(layout).is_none() && Size::of(grown).is_none() {
                return checked(System.realloc(memory, layout, bytes), bytes);
            }
            if rounded(layout) == rounded(grown) {
                return memory;
            }
            let moved = self.alloc(grown);
            if !moved.is_null() {
                moved.copy_from_nonoverlapping(memory, bytes.min(layout.size()));
                self.dealloc(memory, layout);
            }
            moved
        }
    }

    unsafe fn dealloc(&self, memory: *mut u8, layout: Layout) {
        // SAFETY: as above.
        unsafe {
            if !Size::of(layout).is_some_and(|size| size.keep(memory)) {
                System.dealloc(memory, rounded(layout));
            }
        }
    }
}
