//! What the property tests share.

use proptest::prelude::*;
use proptest::sample::Index;
use proptest::test_runner::RngSeed;

pub fn seeded() -> ProptestConfig {
    ProptestConfig { rng_seed: RngSeed::Fixed(97), failure_persistence: None, ..ProptestConfig::default() }
}

/// `bytes` with a few of them overwritten, and sometimes cut short.
pub fn damaged(bytes: Vec<u8>) -> impl Strategy<Value = Vec<u8>> {
    let edits = prop::collection::vec(any::<(Index, u8)>(), 1..12);
    (edits, prop::option::weighted(0.2, any::<Index>())).prop_map(move |(edits, cut)| {
        let mut bytes = bytes.clone();
        edits.into_iter().for_each(|(at, byte)| *at.get_mut(&mut bytes) = byte);
        bytes.truncate(cut.map_or(usize::MAX, |cut| cut.index(bytes.len())));
        bytes
    })
}
