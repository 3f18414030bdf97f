//! A session's calls by stack. The kernel sends a stack once, and then counts it under a key.

use std::sync::Arc;

use foldhash::HashMap;

use crate::bpf::KernelMap;
use crate::store::{Node, Store, ThreadLabel};
use crate::symbolize::Site;

const BUDGET_BYTES: usize = 512 << 20;

struct Counted {
    thread: ThreadLabel,
    stack: Node,
    /// The kernel's count when it was last collected.
    hits: u64,
}

pub(super) struct Counts {
    pub(super) store: Store,
    by_key: HashMap<u64, Counted>,
    /// Keys whose stack could not be stored or has no leaf, with their counts when last collected.
    unknown: HashMap<u64, u64>,
    pub(super) lost: u64,
}

impl Counts {
    pub(super) fn new() -> Self {
        Self {
            store: Store::recording(BUDGET_BYTES, 0),
            by_key: HashMap::default(),
            unknown: HashMap::default(),
            lost: 0,
        }
    }

    /// `stack` is `None` if the function that was entered is unknown.
    pub(super) fn add(&mut self, key: u64, thread: ThreadLabel, stack: Option<Vec<&Arc<Site>>>) {
        let Some((window, stack)) = self.store.window_with_room(0).zip(stack) else {
            self.lost += 1;
            self.unknown.entry(key).or_default();
            return;
        };
        let stack = window.stack(stack.into_iter());
        window.count(thread.clone(), stack, 1);
        if key != 0 && !self.unknown.contains_key(&key) {
            self.by_key.entry(key).or_insert(Counted { thread, stack, hits: 0 });
        }
    }

    /// Takes in what the kernel has counted since the last time.
    pub(super) fn collect(&mut self, kernel: &KernelMap<u64, u64>) {
        let newer =
            |key: u64, seen: &mut u64| kernel.get(key).map_or(0, |hits| hits - std::mem::replace(seen, hits));
        let window = self.store.window(0);
        for (key, counted) in &mut self.by_key {
            if let hits @ 1.. = newer(*key, &mut counted.hits) {
                window.count(counted.thread.clone(), counted.stack, hits);
            }
        }
        self.lost += self.unknown.iter_mut().map(|(key, seen)| newer(*key, seen)).sum::<u64>();
    }

    pub(super) fn release(&mut self, kernel: &mut KernelMap<u64, u64>) {
        self.collect(kernel);
        let keys = self.by_key.drain().map(|(key, _)| key).chain(self.unknown.drain().map(|(key, _)| key));
        keys.for_each(|key| kernel.remove(key));
    }
}
