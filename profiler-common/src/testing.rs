//! An array that stands in for a process's memory.

use std::cell::Cell;

use proptest::test_runner::{Config, RngSeed};

use crate::memory::{Memory, Snapshot};

pub(crate) const BASE: u64 = 0x10_0000;

pub(crate) fn seeded() -> Config {
    Config { rng_seed: RngSeed::Fixed(97), failure_persistence: None, ..Config::default() }
}

pub(crate) struct Ram {
    bytes: Vec<u8>,
    pub(crate) reads: Cell<u32>,
}

impl Ram {
    pub(crate) fn new(len: usize) -> Self {
        Self { bytes: vec![0; len], reads: Cell::new(0) }
    }

    pub(crate) fn put_bytes(&mut self, address: u64, bytes: &[u8]) {
        self.bytes[(address - BASE) as usize..][..bytes.len()].copy_from_slice(bytes);
    }

    pub(crate) fn put(&mut self, address: u64, words: &[u64]) {
        self.put_bytes(address, bytemuck::cast_slice(words));
    }
}

impl Memory for Ram {
    fn read(&self, address: u64, into: &mut [u8]) -> bool {
        self.reads.set(self.reads.get() + 1);
        Snapshot { address: BASE, bytes: &self.bytes }.read(address, into)
    }
}

pub(crate) fn pairs(words: &[u64]) -> Vec<[u64; 2]> {
    bytemuck::cast_slice(words).to_vec()
}
