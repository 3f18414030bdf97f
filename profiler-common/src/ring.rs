//! Sharing the ring buffer. As it fills, the largest samples lose their stacks first, and all keep their time.

use crate::memory::PAGE_BYTES;

/// The rest is kept for calls and for the ends of waits, since one lost call makes every count inexact.
const SAMPLE_EIGHTHS: u64 = 7;
/// Beyond this there is room only for small samples, so that thousands of them fit.
const LARGE_EIGHTHS: u64 = 6;
const SMALL_BYTES: u64 = 512;
/// Below this, a sample may be of any size.
const FREE_EIGHTHS: u64 = 2;
/// The same for the copy of a stack: a new process has no frames without it.
const FREE_COPY_EIGHTHS: u64 = 4;
/// Above those, a sample may take one part in this many of the room that is left.
const FAIR_PARTS: u64 = 64;

/// How full the ring buffer is.
#[derive(Clone, Copy, Debug)]
pub struct Fill {
    pub used_bytes: u64,
    pub size_bytes: u64,
}

impl Fill {
    #[inline(always)]
    pub fn reaches(self, eighths: u64) -> bool {
        self.used_bytes >= self.size_bytes / 8 * eighths
    }

    #[inline(always)]
    pub fn has_room_for_samples(self) -> bool {
        !self.reaches(SAMPLE_EIGHTHS)
    }

    /// Whether one sample may send so much: its record, and the names that go before it.
    #[inline(always)]
    pub fn allows(self, bytes: u64) -> bool {
        !self.reaches(FREE_EIGHTHS) || bytes <= self.fair_bytes()
    }

    /// How many of a stack's `pages` a sample may copy.
    #[inline(always)]
    pub fn allowed_pages(self, pages: u64) -> u64 {
        if self.reaches(FREE_COPY_EIGHTHS) { pages.min(self.fair_bytes() / PAGE_BYTES) } else { pages }
    }

    #[inline(always)]
    fn fair_bytes(self) -> u64 {
        (self.size_bytes / 8 * LARGE_EIGHTHS).saturating_sub(self.used_bytes) / FAIR_PARTS + SMALL_BYTES
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const SIZE_BYTES: u64 = 8 << 20;
    const SHORT_BYTES: u64 = 256;

    fn filled(used_bytes: u64) -> Fill {
        Fill { used_bytes, size_bytes: SIZE_BYTES }
    }

    #[test]
    fn a_ring_that_is_being_drained_takes_anything() {
        assert!(filled(SIZE_BYTES / 4 - 1).allows(u64::MAX));
        assert_eq!(filled(SIZE_BYTES / 2 - 1).allowed_pages(64), 64);
    }

    #[test]
    fn copies_shrink_with_the_room() {
        assert_eq!(
            [4, 5, 6, 7].map(|eighths| filled(SIZE_BYTES / 8 * eighths).allowed_pages(64)),
            [8, 4, 0, 0]
        );
    }

    proptest! {
        #![proptest_config(crate::testing::seeded())]

        /// At 997 Hz, with nothing drained.
        #[test]
        fn beside_any_flood_a_small_stack_stays_whole_for_a_second(flood in prop::collection::vec(SHORT_BYTES..400_000, 1..20)) {
            let mut fill = filled(0);
            for bytes in flood.into_iter().cycle().take(997) {
                fill.used_bytes += if fill.allows(bytes) { bytes } else { SHORT_BYTES };
                prop_assert!(fill.has_room_for_samples() && fill.allows(512));
                fill.used_bytes += 512;
            }
        }
    }
}
