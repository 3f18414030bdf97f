//! A session's calls by stack. The kernel sends a stack once, and then counts it under a key.

use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;

use foldhash::HashMap;
use profiler_model::{SampleType, SampleTypes, StackId, ThreadLabel, Weight, Window};

use crate::protocol::Doubts;
use crate::sites::Site;
use crate::store::{Path, StackTree};

const KEY_BYTES: usize = 256;

/// The first hit of a stack, while some of its sites have no names.
struct Unnamed {
    key: u64,
    thread: ThreadLabel,
    sites: Vec<Rc<Site>>,
    since_ns: u64,
}

impl Unnamed {
    fn bytes(&self) -> usize {
        KEY_BYTES + size_of_val(&self.sites[..])
    }
}

struct Counted {
    /// `None` if its stack could not be stored, or has no leaf.
    stack: Option<(ThreadLabel, StackId)>,
    /// The kernel's count when it was last read.
    hits: u64,
}

pub(super) struct Counts {
    tree: StackTree,
    window: Arc<Window>,
    by_key: HashMap<u64, Counted>,
    unnamed: Vec<Unnamed>,
    unnamed_bytes: usize,
    pub(super) limit_bytes: usize,
    pub(super) lost: u64,
}

fn blank(tree: &StackTree) -> Arc<Window> {
    Window::new(0..0, 1, SampleTypes::CALLS, tree.definitions().clone()).into()
}

impl Counts {
    pub(super) fn new() -> Self {
        let (tree, (by_key, unnamed)) = (StackTree::new(), Default::default());
        Self { window: blank(&tree), tree, by_key, unnamed, unnamed_bytes: 0, limit_bytes: 0, lost: 0 }
    }

    pub(super) fn bytes(&self) -> usize {
        self.tree.bytes() + self.window.bytes() + self.by_key.len() * KEY_BYTES + self.unnamed_bytes
    }

    /// `sites` runs from the root, and is `None` if the function that was entered is unknown.
    pub(super) fn add(
        &mut self,
        key: u64,
        thread: &ThreadLabel,
        sites: Option<&[Rc<Site>]>,
        doubts: &mut Doubts,
        now_ns: u64,
    ) {
        match sites.filter(|_| self.bytes() < self.limit_bytes) {
            None => self.count_first(key, None),
            Some(sites) if sites.iter().all(|site| site.frames().is_some()) => {
                self.store(key, thread, sites, doubts)
            }
            Some(sites) => {
                let unnamed = Unnamed { key, thread: thread.clone(), sites: sites.into(), since_ns: now_ns };
                self.unnamed_bytes += unnamed.bytes();
                self.unnamed.push(unnamed);
            }
        }
    }

    fn store(&mut self, key: u64, thread: &ThreadLabel, sites: &[Rc<Site>], doubts: &mut Doubts) {
        // Without its name, the leaf could be a call of anything.
        if sites.last().is_some_and(|leaf| leaf.frames().is_none()) || self.bytes() >= self.limit_bytes {
            return self.count_first(key, None);
        }
        for frame in
            sites.iter().filter(|site| !self.tree.knows(site)).filter_map(|site| site.frames()).flatten()
        {
            frame.doubt.iter().for_each(|doubt| doubts.add(&frame.function, doubt));
        }
        let path = sites.iter().fold(Path::ROOT, |path, site| self.tree.call_or_stand_in(path, site));
        self.count_first(key, Some((thread.clone(), path.stack)));
    }

    fn count_first(&mut self, key: u64, stack: Option<(ThreadLabel, StackId)>) {
        count(&mut self.window, &mut self.lost, stack.as_ref(), 1);
        if key != 0 {
            self.by_key.entry(key).or_insert(Counted { stack, hits: 0 });
        }
    }

    /// Stores the stacks that have got their names, and those from before `give_up_ns` with or without.
    pub(super) fn take_names(&mut self, give_up_ns: u64, doubts: &mut Doubts) {
        let is_ready = |hit: &mut Unnamed| {
            hit.since_ns < give_up_ns || hit.sites.iter().all(|site| site.frames().is_some())
        };
        for hit in self.unnamed.extract_if(.., is_ready).collect::<Vec<_>>() {
            self.unnamed_bytes -= hit.bytes();
            self.store(hit.key, &hit.thread, &hit.sites, doubts);
        }
    }

    pub(super) fn awaits_names(&self, time_ns: u64, now_ns: u64, patience_ns: u64) -> bool {
        let mut sites = self.unnamed.iter().filter(|hit| hit.since_ns <= time_ns).flat_map(|hit| &hit.sites);
        sites.any(|site| site.awaits_name(now_ns, patience_ns))
    }

    pub(super) fn keys(&self) -> Vec<u64> {
        self.by_key.keys().copied().collect()
    }

    /// Takes the kernel's counts of some keys.
    pub(super) fn collect(&mut self, hits: impl Iterator<Item = (u64, u64)>) {
        for (key, hits) in hits {
            if let Some(counted) = self.by_key.get_mut(&key).filter(|counted| counted.hits < hits) {
                count(
                    &mut self.window,
                    &mut self.lost,
                    counted.stack.as_ref(),
                    hits - std::mem::replace(&mut counted.hits, hits),
                );
            }
        }
    }

    /// Drops the calls, and keeps the stacks under their keys.
    pub(super) fn clear(&mut self) {
        (self.window, self.lost) = (blank(&self.tree), 0);
    }

    pub(super) fn snapshot(&mut self, span: Range<i64>) -> Arc<Window> {
        Arc::make_mut(&mut self.window).span = span;
        self.window.clone()
    }
}

fn count(window: &mut Arc<Window>, lost: &mut u64, stack: Option<&(ThreadLabel, StackId)>, calls: u64) {
    match stack {
        Some((thread, stack)) => {
            Arc::make_mut(window).add(thread, *stack, SampleType::Call, Weight::of_ticks(calls, 1))
        }
        None => *lost += calls,
    }
}
