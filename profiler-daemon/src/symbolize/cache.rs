//! The sites of one file or of the kernel, so that each address is named once.

use std::cmp::Reverse;
use std::hash::Hash;
use std::ops::DerefMut;
use std::sync::{Arc, Mutex};

use foldhash::HashMap;

use super::Site;
use crate::worker::Lane;

/// Keeps each request to a worker within its time limit.
const BATCH: usize = 4096;

pub(super) type Batch<Key = u64> = Vec<(Key, Arc<Site>)>;

pub(crate) struct SiteCache<Key = u64> {
    /// Each with when a sample last had it.
    sites: HashMap<Key, (Arc<Site>, u64)>,
    fresh: Batch<Key>,
    backlog: Arc<Mutex<Backlog<Key>>>,
}

struct Backlog<Key> {
    sites: Batch<Key>,
    /// One job works it off, so that a slow file takes up one thread only.
    has_job: bool,
    named_bytes: usize,
}

impl<Key> Default for SiteCache<Key> {
    fn default() -> Self {
        let backlog = Backlog { sites: Vec::new(), has_job: false, named_bytes: 0 };
        Self { sites: HashMap::default(), fresh: Vec::new(), backlog: Arc::new(backlog.into()) }
    }
}

impl<Key: Copy + Eq + Hash + Send + 'static> SiteCache<Key> {
    /// Also tells whether it is the first new site since naming last began.
    pub(super) fn site(
        &mut self,
        address: Key,
        now_ns: u64,
        new: impl FnOnce() -> Arc<Site>,
    ) -> (Arc<Site>, bool) {
        let had_fresh = !self.fresh.is_empty();
        let (site, used_ns) = self.sites.entry(address).or_insert_with(|| {
            let site = new();
            self.fresh.push((address, site.clone()));
            (site, now_ns)
        });
        *used_ns = now_ns;
        (site.clone(), !had_fresh && !self.fresh.is_empty())
    }

    /// Has the new sites named. Those that `name` leaves keep their stand-ins.
    pub(super) fn name_fresh<Tools: Default + 'static>(
        &mut self,
        lane: &Lane<Tools>,
        mut name: impl FnMut(&mut Tools, &Batch<Key>) + Send + 'static,
    ) {
        let Ok(mut backlog) = self.backlog.lock() else { return };
        backlog.sites.append(&mut self.fresh);
        if backlog.sites.is_empty() || std::mem::replace(&mut backlog.has_job, true) {
            return;
        }
        let backlog = self.backlog.clone();
        let next = move |named_bytes: usize| {
            let mut backlog = backlog.lock().ok()?;
            backlog.named_bytes += named_bytes;
            let kept = backlog.sites.len().saturating_sub(BATCH);
            backlog.has_job = !backlog.sites.is_empty();
            backlog.has_job.then(|| backlog.sites.split_off(kept))
        };
        lane.run(move |tools| {
            let mut named_bytes = 0;
            while let Some(batch) = next(named_bytes) {
                name(tools, &batch);
                let nameless = batch.iter().filter(|(_, site)| site.frames().is_empty());
                nameless.for_each(|(_, site)| site.set(vec![site.stand_in()]));
                named_bytes = batch.iter().map(|(_, site)| site.bytes()).sum();
            }
        });
    }

    pub(super) fn used_since(&self, since_ns: u64) -> impl Iterator<Item = (Key, Arc<Site>)> {
        let used = self.sites.iter().filter(move |(_, (_, used_ns))| *used_ns >= since_ns);
        used.map(|(key, (site, _))| (*key, site.clone()))
    }

    pub(super) fn is_new(&self) -> bool {
        self.sites.is_empty()
    }

    pub(super) fn clear(&mut self) {
        self.sites.clear();
    }

    fn bytes(&self) -> usize {
        self.backlog.lock().map_or(0, |backlog| backlog.named_bytes)
    }

    /// If the caches' names take over `budget_bytes` together, drops those that have gone longest
    /// unused, until a quarter of it is free.
    pub(crate) fn trim(mut caches: Vec<impl DerefMut<Target = Self>>, budget_bytes: usize) {
        if caches.iter().map(|cache| cache.bytes()).sum::<usize>() <= budget_bytes {
            return;
        }
        let sites = caches.iter().flat_map(|cache| cache.sites.values());
        let mut newest_first: Vec<_> =
            sites.map(|(site, used_ns)| (Reverse(*used_ns), site.bytes())).collect();
        newest_first.sort_unstable();
        let mut bytes = 0;
        let first_dropped = newest_first.into_iter().find(|(_, more)| {
            bytes += more;
            bytes > budget_bytes / 4 * 3
        });
        for cache in &mut caches {
            cache.sites.retain(|_, (_, used_ns)| {
                first_dropped.is_none_or(|(Reverse(dropped_ns), _)| *used_ns > dropped_ns)
            });
            cache.sites.shrink_to_fit();
            let bytes = cache.sites.values().map(|(site, _)| site.bytes()).sum();
            cache.backlog.lock().map(|mut backlog| backlog.named_bytes = bytes).ok();
        }
    }
}
