//! The sites that samples have had lately, by number, so that a frame costs one lookup at most.

use std::sync::Arc;

use foldhash::HashMap;
use profiler_common::record::PythonEntry;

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
    /// By code and instruction. `None` for a frame that is not shown.
    python: HashMap<(u64, i32), Option<SiteNumber>>,
    /// The last Python stack, from its root. The next one mostly begins alike.
    last_entries: Vec<PythonEntry>,
    last_managed: Vec<Option<Managed<SiteNumber>>>,
}

impl Memo {
    pub(super) fn clear(&mut self) {
        self.sites.0.clear();
        self.kernel.clear();
        self.native.clear();
        self.python.clear();
        self.last_entries.clear();
        self.last_managed.clear();
    }

    pub(super) fn is_full(&self) -> bool {
        self.sites.0.len() > MOST_SITES
    }

    /// Both run from the leaf.
    pub(super) fn resolve_python(
        &mut self,
        entries: &[PythonEntry],
        (catalog, now_ns): (&mut CodeCatalog, u64),
        managed: &mut Vec<Managed<SiteNumber>>,
    ) {
        let shared = entries.iter().rev().zip(&self.last_entries).take_while(|(new, old)| new == old).count();
        self.last_entries.truncate(shared);
        self.last_managed.truncate(shared);
        for entry in entries.iter().rev().skip(shared) {
            let (code, instruction) = (entry.code, entry.instruction());
            let new = || catalog.site(code, Some(instruction), now_ns).map(|site| self.sites.add(site));
            self.last_entries.push(*entry);
            self.last_managed.push(match code {
                0 => Some(Managed::Anchor(entry.position)),
                _ => self.python.entry((code, instruction)).or_insert_with(new).map(Managed::Frame),
            });
        }
        managed.clear();
        managed.extend(self.last_managed.iter().rev().flatten().copied());
    }
}
