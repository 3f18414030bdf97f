//! From an address to its rule: a file's rows, and a cache before them.

use bytemuck::{Pod, Zeroable};

use super::Rule;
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
    pub fn rule(self, file_offset: u64, row: impl Fn(u32) -> Option<Row>) -> Rule {
        if self.rows == 0 {
            return match self {
                Self::NONE => Rule::FRAME_POINTER,
                Self::NO_ROOM => Rule::TABLES_FULL,
                _ => Rule::NEEDS_TABLE,
            };
        }
        let start = |index: u32| row(index).map(|row| u64::from(row.file_offset));
        match row(last_at_most::<{ Self::MAX_ROWS.ilog2() }>(self.first_row, self.rows, file_offset, start)) {
            Some(row) if u64::from(row.file_offset) <= file_offset => row.rule,
            _ => Rule::NO_INFO,
        }
    }
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct CachedRule {
    address: u64,
    view_serial: u32,
    rule: Rule,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct RuleCache([CachedRule; CACHED_RULES]);

impl RuleCache {
    #[inline(always)]
    pub fn get_or_find(&mut self, view_serial: u32, address: u64, find: impl FnOnce() -> Rule) -> Rule {
        let cached = &mut self.0[(address ^ address >> 11) as usize % CACHED_RULES];
        if cached.address == address && cached.view_serial == view_serial && view_serial != 0 {
            return cached.rule;
        }
        let rule = find();
        if rule != Rule::NEEDS_TABLE && rule != Rule::TABLES_FULL {
            *cached = CachedRule { address, view_serial, rule };
        }
        rule
    }
}
