//! The sites of a process's virtual machine, which a worker names from that process's memory.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::fs::File;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use profiler_common::runtime::VmFrame;
use profiler_report::Function;

use super::{Names, Site, SiteCache, give_names};
use crate::clock::SECOND;
use crate::process::{PageCopies, ProcessMemory};
use crate::runtime::machine::{Instance, Namer};
use crate::worker::{Lane, Request, Worker};

const KEPT_PROCESSES: usize = 4;
/// How often the sites that can come to mean another function are named again, and how many at most.
const CHECK_EVERY_NS: u64 = 10 * SECOND;
const MOST_CHECKED: usize = 8192;

pub(crate) struct MachineCode {
    source: Arc<Source>,
    unknown: Arc<Function>,
    pub(super) sites: RefCell<SiteCache<VmFrame>>,
    checked_ns: Cell<u64>,
}

struct Source {
    id: u64,
    instance: Instance,
    memory: ProcessMemory,
    /// Some code has been unloaded, and other code has taken its place.
    is_stale: AtomicBool,
}

impl Source {
    fn ask(&self, worker: &mut Worker, sites: &[(VmFrame, Arc<Site>)]) -> Names {
        let frames = sites.iter().map(|(frame, _)| frame.0).collect();
        let request = Request::NameInMachine { process: self.id, instance: self.instance.clone(), frames };
        worker.call(&request, &self.memory.file, |_| None).unwrap_or_default()
    }
}

impl MachineCode {
    pub(crate) fn new(instance: Instance, memory: ProcessMemory) -> Self {
        static LAST_ID: AtomicU64 = AtomicU64::new(0);
        let (id, unknown) = (LAST_ID.fetch_add(1, Ordering::Relaxed), instance.unknown_function().into());
        let source = Source { id, instance, memory, is_stale: false.into() }.into();
        Self { source, unknown, sites: RefCell::default(), checked_ns: crate::clock::monotonic_ns().into() }
    }

    /// Never reused.
    pub(crate) fn id(&self) -> u64 {
        self.source.id
    }

    pub(crate) fn instance(&self) -> &Instance {
        &self.source.instance
    }

    pub(crate) fn memory(&self) -> &ProcessMemory {
        &self.source.memory
    }

    /// Also tells whether it is the first new site since naming last began.
    pub(super) fn site(&self, frame: VmFrame, now_ns: u64) -> (Arc<Site>, bool) {
        self.sites.borrow_mut().site(frame, now_ns, || Site::unnamed(self.unknown.clone(), None))
    }

    pub(super) fn name_fresh(&self, lane: &Lane<Worker>) {
        let source = self.source.clone();
        self.sites.borrow_mut().name_fresh(lane, move |worker, batch| {
            give_names(batch.iter().map(|(_, site)| (site, false)), source.ask(worker, batch), false);
        });
    }

    /// Forgets the sites if the last check found one whose name has changed, and starts the next when it is due.
    pub(super) fn check(&self, lane: &Lane<Worker>, now_ns: u64) {
        let mut sites = self.sites.borrow_mut();
        if self.source.is_stale.swap(false, Ordering::Relaxed) {
            sites.clear();
        }
        if now_ns < self.checked_ns.get() + CHECK_EVERY_NS {
            return;
        }
        let used = sites.used_since(self.checked_ns.replace(now_ns));
        let used =
            used.filter(|(frame, site)| self.instance().is_perishable(*frame) && !site.frames().is_empty());
        let (batch, source): (Vec<_>, _) = (used.take(MOST_CHECKED).collect(), self.source.clone());
        if !batch.is_empty() {
            lane.run(move |worker| {
                let names = source.ask(worker, &batch);
                let now = names.places.iter().map(|places| names.functions.get(places.first()?.function));
                let has_changed =
                    now.zip(&batch).any(|(now, (_, site))| now != Some(&site.frames()[0].function));
                source.is_stale.fetch_or(has_changed, Ordering::Relaxed);
            });
        }
    }
}

/// The worker's side: what it knows of the processes that it named last.
#[derive(Default)]
pub(crate) struct MachineNames(VecDeque<(u64, Namer, PageCopies)>);

impl MachineNames {
    pub(crate) fn name(
        &mut self,
        process: u64,
        instance: &Instance,
        memory: &File,
        frames: &[[u64; 2]],
    ) -> Names {
        let known = self.0.iter().position(|(id, ..)| *id == process).and_then(|index| self.0.remove(index));
        let (_, mut namer, mut pages) = known.unwrap_or_default();
        let memory = pages.over(memory);
        let names = Names::of(frames.iter().map(|frame| namer.calls(instance, VmFrame(*frame), &memory)));
        drop(memory);
        self.0.push_front((process, namer, pages));
        self.0.truncate(KEPT_PROCESSES);
        names
    }
}
