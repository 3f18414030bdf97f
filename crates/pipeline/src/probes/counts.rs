//! A session's calls by stack. The kernel sends a stack once, and then counts it under a key.

use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;

use foldhash::{HashMap, HashSet};
use profiler_model::{SampleType, SampleTypes, ThreadLabel, Weight, Window};

use crate::protocol::Doubts;
use crate::sites::Site;
use crate::store::{Path, StackTree};

const KEY_BYTES: usize = 256;

/// The kernel's keys of a stack.
#[derive(Clone, Copy)]
pub(super) struct Keys {
    pub(super) own: u64,
    /// Of the stack beneath the frames that were sent, or zero if they reach the root.
    pub(super) caller: u64,
}

/// The first hit of a stack, while it waits for names or for its caller's stack.
struct FirstHit {
    keys: Keys,
    thread: ThreadLabel,
    sites: Vec<Rc<Site>>,
    since_ns: u64,
}

impl FirstHit {
    fn has_names(&self) -> bool {
        self.sites.iter().all(|site| site.frames().is_some())
    }

    fn bytes(&self) -> usize {
        KEY_BYTES + size_of_val(&self.sites[..])
    }
}

struct Counted {
    /// `None` if its stack could not be stored, or has no leaf.
    stack: Option<(ThreadLabel, Path)>,
    /// The kernel's count when it was last read.
    hits: u64,
}

pub(super) struct Counts {
    tree: StackTree,
    window: Arc<Window>,
    by_key: HashMap<u64, Counted>,
    unnamed: Vec<FirstHit>,
    /// By the key of the caller's stack, which has yet to be stored.
    orphans: HashMap<u64, Vec<FirstHit>>,
    waiting_bytes: usize,
    pub(super) limit_bytes: usize,
    pub(super) lost: u64,
}

fn blank(tree: &StackTree) -> Arc<Window> {
    Window::new(0..0, 1, SampleTypes::CALLS, tree.definitions().clone()).into()
}

impl Counts {
    pub(super) fn new() -> Self {
        let (tree, (by_key, unnamed, orphans)) = (StackTree::new(), Default::default());
        Self {
            window: blank(&tree),
            tree,
            by_key,
            unnamed,
            orphans,
            waiting_bytes: 0,
            limit_bytes: 0,
            lost: 0,
        }
    }

    pub(super) fn bytes(&self) -> usize {
        self.tree.bytes() + self.window.bytes() + self.by_key.len() * KEY_BYTES + self.waiting_bytes
    }

    /// `sites` runs from the root or from the caller's stack, and is `None` if the function that was entered is unknown.
    pub(super) fn add(
        &mut self,
        keys: Keys,
        thread: &ThreadLabel,
        sites: Option<&[Rc<Site>]>,
        doubts: &mut Doubts,
        now_ns: u64,
    ) {
        let sites = sites.filter(|_| self.bytes() < self.limit_bytes).unwrap_or_default();
        let hit = FirstHit { keys, thread: thread.clone(), sites: sites.into(), since_ns: now_ns };
        self.waiting_bytes += hit.bytes();
        if hit.has_names() {
            self.store(vec![hit], doubts);
        } else {
            self.unnamed.push(hit);
        }
    }

    /// Counts these hits, and the orphans that waited for them.
    fn store(&mut self, mut hits: Vec<FirstHit>, doubts: &mut Doubts) {
        while let Some(hit) = hits.pop() {
            let caller = match self.by_key.get(&hit.keys.caller) {
                _ if hit.keys.caller == 0 || hit.sites.is_empty() => Some(Path::ROOT),
                Some(caller) => caller.stack.as_ref().map(|(_, path)| *path),
                None => {
                    self.orphans.entry(hit.keys.caller).or_default().push(hit);
                    continue;
                }
            };
            let path = caller.and_then(|caller| self.define(caller, &hit.sites, doubts));
            hits.extend(self.count_first(hit, path));
        }
    }

    fn define(&mut self, caller: Path, sites: &[Rc<Site>], doubts: &mut Doubts) -> Option<Path> {
        // Without its name, the leaf could be a call of anything.
        sites.last()?.frames().filter(|_| self.bytes() < self.limit_bytes)?;
        for frame in
            sites.iter().filter(|site| !self.tree.knows(site)).filter_map(|site| site.frames()).flatten()
        {
            frame.doubt.iter().for_each(|doubt| doubts.add(&frame.function, doubt));
        }
        Some(sites.iter().fold(caller, |path, site| self.tree.call_or_stand_in(path, site)))
    }

    /// Gives the orphans that waited for it.
    fn count_first(&mut self, hit: FirstHit, path: Option<Path>) -> Vec<FirstHit> {
        self.waiting_bytes -= hit.bytes();
        let stack = path.map(|path| (hit.thread, path));
        count(&mut self.window, &mut self.lost, stack.as_ref(), 1);
        if hit.keys.own != 0 {
            self.by_key.entry(hit.keys.own).or_insert(Counted { stack, hits: 0 });
        }
        self.orphans.remove(&hit.keys.own).unwrap_or_default()
    }

    /// Stores the stacks that have got their names, and those from before `give_up_ns` with or without.
    pub(super) fn take_names(&mut self, give_up_ns: u64, doubts: &mut Doubts) {
        let ready = self.unnamed.extract_if(.., |hit| hit.since_ns < give_up_ns || hit.has_names()).collect();
        self.store(ready, doubts);
    }

    /// Counts as lost the hits from before `give_up_ns` whose caller's stack has not come, and is not waiting for names.
    pub(super) fn give_up_on_orphans(&mut self, give_up_ns: u64, doubts: &mut Doubts) {
        let waiting = self.unnamed.iter().chain(self.orphans.values().flatten());
        let waiting: HashSet<u64> = waiting.map(|hit| hit.keys.own).collect();
        let is_abandoned = |caller: &u64, hits: &mut Vec<FirstHit>| {
            !waiting.contains(caller) && hits[0].since_ns < give_up_ns
        };
        for hit in self.orphans.extract_if(is_abandoned).flat_map(|(_, hits)| hits).collect::<Vec<_>>() {
            let orphans = self.count_first(hit, None);
            self.store(orphans, doubts);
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

fn count(window: &mut Arc<Window>, lost: &mut u64, stack: Option<&(ThreadLabel, Path)>, calls: u64) {
    match stack {
        Some((thread, path)) => {
            Arc::make_mut(window).add(thread, path.stack, SampleType::Call, Weight::of_ticks(calls, 1))
        }
        None => *lost += calls,
    }
}

#[cfg(test)]
mod tests {
    use profiler_model::{Function, Kind, Pid, ProcessName};
    use proptest::prelude::*;

    use super::*;
    use crate::sites::SiteFrame;

    fn thread() -> ThreadLabel {
        ThreadLabel { process_name: ProcessName::new(String::new()), ..ThreadLabel::unnamed(Pid(1)) }
    }

    proptest! {
        #![proptest_config(profiler_testing::seeded())]

        /// Key N is a recursion N deep, and the hit with the key `missing` never comes.
        #[test]
        fn a_hit_gets_its_callers_stack_in_any_order_or_is_lost(
            order in Just(Vec::from_iter(1..=6u64)).prop_shuffle(),
            missing in 1..=7u64,
        ) {
            let (mut counts, mut doubts) = (Counts { limit_bytes: usize::MAX, ..Counts::new() }, Doubts::default());
            let sites = [Site::named(vec![SiteFrame::new(Function::new("f", "", Kind::Python).into(), 1)])];
            for own in order.into_iter().filter(|own| *own != missing) {
                counts.add(Keys { own, caller: own - 1 }, &thread(), Some(&sites), &mut doubts, 0);
            }
            counts.give_up_on_orphans(1, &mut doubts);
            for depth in 1..missing {
                let (_, path) = counts.by_key[&depth].stack.clone().unwrap();
                let caller = |stack: &_| counts.tree.definitions().call(*stack).map(|(caller, _)| caller);
                prop_assert_eq!(std::iter::successors(Some(path.stack), caller).count() as u64, depth + 1);
            }
            prop_assert_eq!((counts.lost, counts.waiting_bytes), (6u64.saturating_sub(missing), 0));
        }
    }
}
