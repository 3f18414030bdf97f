//! Small blocks that one thread has freed, kept for its next allocations.
//!
//! Each round of the driver allocates and frees thousands at once. glibc keeps seven of a size for a thread, and sorting and
//! joining the others in a cold heap took a sixth of a busy daemon's time.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::ptr::null_mut;

const ALIGNMENT: usize = 16;
const SIZES: usize = 48;
const MOST_BYTES_OF_A_SIZE: usize = 128 << 10;

struct List {
    /// Each block begins with the address of the next.
    first: Cell<*mut u8>,
    /// How many more it may take. Zero in a thread that keeps none.
    room: Cell<usize>,
}

thread_local! {
    static LISTS: [List; SIZES] = const { [const { List { first: Cell::new(null_mut()), room: Cell::new(0) } }; SIZES] };
}

/// A size of block that the lists keep. Each is one that glibc would give anyway.
#[derive(Clone, Copy)]
pub(super) struct Size(usize);

#[expect(unsafe_code, reason = "a free block holds its list's link")]
impl Size {
    pub(super) fn of(layout: Layout) -> Option<Self> {
        let index = (layout.size() + 7) / ALIGNMENT;
        (index < SIZES && layout.align() <= ALIGNMENT).then_some(Self(index.max(1)))
    }

    /// What every thread must ask of the system for such a block, since any may free it.
    pub(super) fn layout(self) -> Layout {
        Layout::from_size_align(self.0 * ALIGNMENT + 8, ALIGNMENT).expect("it is small")
    }

    pub(super) fn take(self) -> Option<*mut u8> {
        LISTS.with(|lists| {
            let List { first, room } = &lists[self.0];
            let block = Some(first.get()).filter(|block| !block.is_null())?;
            // SAFETY: `keep` has put the link there.
            first.set(unsafe { block.cast::<*mut u8>().read() });
            room.set(room.get() + 1);
            Some(block)
        })
    }

    /// False if there is no room for it.
    ///
    /// # Safety
    /// The block must have come from the system with [`Self::layout`], and be unused.
    pub(super) unsafe fn keep(self, block: *mut u8) -> bool {
        LISTS.with(|lists| {
            let List { first, room } = &lists[self.0];
            let Some(left) = room.get().checked_sub(1) else { return false };
            room.set(left);
            // SAFETY: the block is ours, aligned, and larger than a pointer.
            unsafe { block.cast::<*mut u8>().write(first.replace(block)) };
            true
        })
    }
}

/// Has this thread keep the small blocks that it frees, and gives back those that it has. Call it now and then, since each holds on to its page.
#[expect(unsafe_code, reason = "it frees blocks")]
pub fn renew_free_lists() {
    for size in (1..SIZES).map(Size) {
        // SAFETY: the lists hold only unused blocks of that layout.
        std::iter::from_fn(|| size.take()).for_each(|block| unsafe { System.dealloc(block, size.layout()) });
        LISTS.with(|lists| lists[size.0].room.set(MOST_BYTES_OF_A_SIZE / size.layout().size()));
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(profiler_testing::seeded())]

        #[test]
        fn blocks_that_are_used_again_keep_their_contents(steps in prop::collection::vec((0..8usize, 0..900usize), 0..200)) {
            renew_free_lists();
            let mut blocks = [const { Vec::<u8>::new() }; 8];
            for (index, len) in steps {
                match len % 3 {
                    0 => blocks[index] = vec![index as u8; len],
                    _ => blocks[index].resize(len, index as u8),
                }
                blocks[index].shrink_to_fit();
                prop_assert!(blocks.iter().zip(0..).all(|(block, index)| block.iter().all(|byte| *byte == index)));
            }
        }
    }
}
