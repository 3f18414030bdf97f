//! The sites that samples have had lately, by number, so that a frame costs one lookup at most.

use std::sync::Arc;

use foldhash::HashMap;
use profiler_common::record::PythonEntry;
use profiler_common::runtime::VmFrame;

use super::merge::{Managed, Native};
use crate::runtime::python::CodeCatalog;
use crate::symbolize::Site;

const MOST_SITES: usize = 1 << 17;

/// It holds until the memo is cleared.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct SiteNumber(u32);

#[derive(Default)]
pub(super) struct Sites(Vec<Arc<Site>>);

impl Sites {
    pub(super) fn add(&mut self, site: Arc<Site>) -> SiteNumber {
        self.0.push(site);
        SiteNumber(self.0.len() as u32 - 1)
    }

    pub(super) fn get(&self, number: SiteNumber) -> &Arc<Site> {
        &self.0[number.0 as usize]
    }
}

/// The caches behind it learn that a site is in use only when it is cleared, so that must be often.
#[derive(Default)]
pub(super) struct Memo {
    pub(super) sites: Sites,
    pub(super) kernel: HashMap<u64, SiteNumber>,
    /// By address space and address.
    pub(super) native: HashMap<(u64, u64), Native<SiteNumber>>,
    /// By machine.
    pub(super) machine: HashMap<(u64, VmFrame), SiteNumber>,
    /// By code and instruction. `None` for a frame that is not shown.
    python: HashMap<(u64, i32), Option<SiteNumber>>,
}

impl Memo {
    pub(super) fn clear(&mut self) {
        self.sites.0.clear();
        self.kernel.clear();
        self.native.clear();
        self.machine.clear();
        self.python.clear();
    }

    pub(super) fn is_full(&self) -> bool {
        self.sites.0.len() > MOST_SITES
    }

    pub(super) fn python(
        &mut self,
        entry: &PythonEntry,
        catalog: &mut CodeCatalog,
        now_ns: u64,
    ) -> Option<Managed<SiteNumber>> {
        let (code, instruction) = (entry.code, entry.instruction());
        if code == 0 {
            return Some(Managed::Anchor(entry.position));
        }
        let new = || catalog.site(code, Some(instruction), now_ns).map(|site| self.sites.add(site));
        self.python.entry((code, instruction)).or_insert_with(new).map(Managed::Frame)
    }
}
