//! From an address to its rule: a file's rows, and the caches before them.

use core::borrow::Borrow;

use bytemuck::{Pod, Zeroable};

use super::Rule;

use crate::record::mix;
use crate::search::last_at_most;

const CACHED_RULES: usize = 2048;

/// `rule` holds from `file_offset` until the next row's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
#[repr(C, align(8))]
pub struct Row {
    pub file_offset: u32,
    pub rule: Rule,
}

/// Where a file's rows lie in the shared array. One word, so that it changes atomically.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
#[repr(C, align(8))]
pub struct Table {
    first_row: u32,
    rows: u32,
}

impl Table {
    pub const MAX_ROWS: u32 = 1 << 24;
    pub const NOT_LOADED: Self = Self { first_row: 0, rows: 0 };
    /// The code has no unwind info.
    pub const NONE: Self = Self { first_row: 1, rows: 0 };
    pub const NO_ROOM: Self = Self { first_row: 2, rows: 0 };

    pub fn new(first_row: u32, rows: u32) -> Self {
        Self { first_row, rows }
    }

    #[inline(always)]
    pub fn has_rows(self) -> bool {
        self.rows != 0
    }

    #[inline(always)]
    pub fn rule<R: Borrow<Row>>(self, file_offset: u64, row: impl Fn(u32) -> Option<R>) -> Rule {
        if !self.has_rows() {
            return match self {
                Self::NONE => Rule::FRAME_POINTER,
                Self::NO_ROOM => Rule::TABLES_FULL,
                _ => Rule::NEEDS_TABLE,
            };
        }
        let start = |index: u32| row(index).map(|row| u64::from(row.borrow().file_offset));
        let index = last_at_most::<{ Self::MAX_ROWS.ilog2() }>(self.first_row, self.rows, file_offset, start);
        match row(index) {
            Some(row) if u64::from(row.borrow().file_offset) <= file_offset => row.borrow().rule,
            _ => Rule::NO_INFO,
        }
    }
}

/// An entry of the cache that all processes and CPUs share, from a table's slot and a file offset to their rule. It is one
/// word, so that it changes atomically. A new process finds its callers here, and so touches none of the rows' pages.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C, align(8))]
pub struct FoundRule {
    /// The slot, and the bits of the offset that the entry's index lacks.
    tag: u32,
    pub rule: Rule,
}

impl FoundRule {
    pub const ENTRIES: u32 = 32 * 1024;

    #[inline(always)]
    pub fn index(slot: u32, file_offset: u32) -> u32 {
        (file_offset ^ mix(Self::tag(slot, file_offset).into(), 0) as u32) % Self::ENTRIES
    }

    #[inline(always)]
    fn tag(slot: u32, file_offset: u32) -> u32 {
        file_offset & !(Self::ENTRIES - 1) | slot
    }

    #[inline(always)]
    pub fn new(slot: u32, file_offset: u32, rule: Rule) -> Self {
        Self { tag: Self::tag(slot, file_offset), rule }
    }

    /// It must be from their index. An empty entry is slot 0's, which never has rows.
    #[inline(always)]
    pub fn is_for(self, slot: u32, file_offset: u32) -> bool {
        self.tag == Self::tag(slot, file_offset)
    }

    pub fn slot(self) -> u32 {
        self.tag % Self::ENTRIES
    }
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct CachedRule {
    address: u64,
    view_serial: u32,
    rule: Rule,
}

/// By address, for the daemon's views. The kernel's own have no serial, and seldom serve twice.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct RuleCache([CachedRule; CACHED_RULES]);

impl RuleCache {
    #[inline(always)]
    pub fn get_or_find(&mut self, view_serial: u32, address: u64, find: impl FnOnce() -> Rule) -> Rule {
        let cached = &mut self.0[(address ^ address >> 11) as usize % CACHED_RULES];
        if view_serial != 0 && cached.address == address && cached.view_serial == view_serial {
            return cached.rule;
        }
        let rule = find();
        if view_serial != 0 && rule != Rule::NEEDS_TABLE && rule != Rule::TABLES_FULL {
            *cached = CachedRule { address, view_serial, rule };
        }
        rule
    }
}
