//! A process's executable memory at one moment.

use std::cell::OnceCell;
use std::ops::Range;
use std::rc::Rc;
use std::sync::atomic::{AtomicU64, Ordering};

use profiler_common::runtime::python::{Interpreter, Layout};

use crate::binary::Binary;
use crate::bpf::Lease;
use crate::runtime::machine;

#[derive(Clone)]
pub(crate) struct Region {
    pub(crate) range: Range<u64>,
    pub(crate) file_offset: u64,
    /// `None` for generated code, and for a file that could not be opened.
    pub(crate) binary: Option<Rc<Binary>>,
    /// When it took the place of other code, or zero.
    pub(crate) replaced_ns: u64,
}

impl Region {
    pub(crate) fn file_offset_of(&self, address: u64) -> u64 {
        address.wrapping_sub(self.range.start).wrapping_add(self.file_offset)
    }

    /// What the loader added to the linker's addresses, if it holds that one.
    fn bias(&self, linked: u64) -> Option<u64> {
        let offset = self.binary.as_ref()?.facts.get()?.segments.file_offset(linked)?;
        let address = offset.wrapping_sub(self.file_offset).wrapping_add(self.range.start);
        self.range.contains(&address).then(|| address.wrapping_sub(linked))
    }

    /// Whether an address would mean the same in both.
    fn agrees_with(&self, other: &Self) -> bool {
        match (&self.binary, &other.binary) {
            (None, None) => true,
            (Some(ours), Some(theirs)) => {
                Rc::ptr_eq(ours, theirs) && self.file_offset_of(0) == other.file_offset_of(0)
            }
            _ => false,
        }
    }

    fn part(&self, range: Range<u64>) -> Self {
        Self { file_offset: self.file_offset_of(range.start), range, ..self.clone() }
    }
}

/// Immutable, so that forks share one and a waiting sample keeps the one that it was taken in.
pub(crate) struct AddressSpace {
    /// Never reused.
    pub(crate) id: u64,
    /// The latest of its regions'.
    pub(crate) replaced_ns: u64,
    /// Sorted and disjoint.
    pub(crate) regions: Vec<Region>,
    /// Its serial number and its copy in the kernel, once it has been published.
    pub(super) placed: OnceCell<(u32, Lease)>,
    python: OnceCell<(Interpreter, Box<Layout>)>,
}

impl Default for AddressSpace {
    fn default() -> Self {
        Self::new(Vec::new())
    }
}

impl AddressSpace {
    fn new(regions: Vec<Region>) -> Self {
        static LAST_ID: AtomicU64 = AtomicU64::new(0);
        let replaced_ns = regions.iter().map(|region| region.replaced_ns).max().unwrap_or(0);
        let id = LAST_ID.fetch_add(1, Ordering::Relaxed) + 1;
        Self { id, replaced_ns, regions, placed: OnceCell::new(), python: OnceCell::new() }
    }

    /// `regions` are sorted and disjoint.
    pub(super) fn of(mut regions: Vec<Region>) -> Self {
        regions.dedup_by(|next, last| {
            let continues = last.range.end == next.range.start && last.agrees_with(next);
            last.range.end = if continues { next.range.end } else { last.range.end };
            continues
        });
        Self::new(regions)
    }

    pub(crate) fn find(&self, address: u64) -> Option<&Region> {
        let index = self.regions.partition_point(|region| region.range.end <= address);
        self.regions.get(index).filter(|region| region.range.start <= address)
    }

    pub(crate) fn binaries(&self) -> impl Iterator<Item = &Rc<Binary>> {
        self.regions.iter().filter_map(|region| region.binary.as_ref())
    }

    /// perf reports no unmapping, so a region lasts until another is mapped over it.
    pub(super) fn with(&self, mut new: Region, time_ns: u64) -> Self {
        let first = self.regions.partition_point(|old| old.range.end < new.range.start);
        let end = self.regions.partition_point(|old| old.range.start <= new.range.end);
        let mapped = new.range.clone();
        let (mut before, mut after) = (None, None);
        for old in &self.regions[first..end] {
            // Joining neighbours keeps a JIT's thousands of small mappings to a few regions.
            if old.agrees_with(&new) {
                new = new.part(old.range.start.min(new.range.start)..old.range.end.max(new.range.end));
                new.replaced_ns = new.replaced_ns.max(old.replaced_ns);
                continue;
            }
            if old.range.start < mapped.end && mapped.start < old.range.end {
                new.replaced_ns = time_ns;
            }
            if old.range.start < mapped.start {
                before = Some(old.part(old.range.start..mapped.start));
            }
            if mapped.end < old.range.end {
                after = Some(old.part(mapped.end..old.range.end));
            }
        }
        let middle = before.into_iter().chain([new]).chain(after);
        let regions =
            self.regions[..first].iter().cloned().chain(middle).chain(self.regions[end..].iter().cloned());
        Self::new(regions.collect())
    }

    pub(crate) fn python(&self) -> Option<(Interpreter, &Layout)> {
        // It may be found later, once a worker has inspected its binary.
        if self.python.get().is_none() {
            let (interpreter, layout) = self.find_python()?;
            let _ = self.python.set((interpreter, Box::new(*layout)));
        }
        self.python.get().map(|(interpreter, layout)| (*interpreter, &**layout))
    }

    /// With the offsets of `_asyncio`, which is mostly a library of its own.
    pub(crate) fn python_with_asyncio(&self) -> Option<(Interpreter, Layout)> {
        let (interpreter, layout) = self.python()?;
        let asyncio = self.binaries().find_map(|binary| binary.facts.get()?.asyncio);
        Some((interpreter, asyncio.map_or(*layout, |asyncio| asyncio.add_to(*layout))))
    }

    fn find_python(&self) -> Option<(Interpreter, &Layout)> {
        self.regions.iter().find_map(|region| {
            let binary = region.binary.as_ref()?;
            let (build, layout) = binary.python()?;
            Some((build.loaded_at(region.bias(build.evaluator)?), layout))
        })
    }

    /// Its virtual machine, with the bias at which that is loaded.
    pub(super) fn machine(&self) -> Option<(&Binary, &machine::Build, u64)> {
        self.regions.iter().find_map(|region| {
            let binary = region.binary.as_deref()?;
            let build = binary.machine()?;
            Some((binary, build, region.bias(build.landmark())?))
        })
    }
}
