//! What the property tests share.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

pub(crate) fn seeded() -> ProptestConfig {
    ProptestConfig { rng_seed: RngSeed::Fixed(97), failure_persistence: None, ..ProptestConfig::default() }
}
