//! How much of the heap a thread takes.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

thread_local! {
    /// What it holds now, and the most that it has held.
    static BYTES: Cell<(isize, isize)> = const { Cell::new((0, 0)) };
}

/// Gives the most that `work` held at once.
pub(super) fn peak_of<T>(work: impl FnOnce() -> T) -> (T, usize) {
    BYTES.set((0, 0));
    (work(), BYTES.get().1 as usize)
}

fn count(more: isize) {
    let (now, peak) = BYTES.get();
    BYTES.set((now + more, peak.max(now + more)));
}

struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

#[expect(unsafe_code, reason = "an allocator is an unsafe trait")]
// SAFETY: every call goes to the system's allocator as it came.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        count(layout.size() as isize);
        // SAFETY: the caller's promises are passed on.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        count(-(layout.size() as isize));
        // SAFETY: likewise.
        unsafe { System.dealloc(pointer, layout) }
    }

    /// A large block is remapped, and not copied.
    unsafe fn realloc(&self, pointer: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        count(size as isize - layout.size() as isize);
        // SAFETY: likewise.
        unsafe { System.realloc(pointer, layout, size) }
    }
}
