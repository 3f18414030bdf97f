//! From an address to its rule: a file's rows, and a cache before them.

use core::borrow::Borrow;

use bytemuck::{Pod, Zeroable};

use super::Rule;
use crate::record::mix;
use crate::search::last_at_most;

const CACHED_RULES: usize = 2048;
const HINTS: usize = 16 * 1024;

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
    pub fn rule<R: Borrow<Row>>(
        self,
        file_offset: u64,
        hints: &mut RowHints,
        row: impl Fn(u32) -> Option<R>,
    ) -> Rule {
        if self.rows == 0 {
            return match self {
                Self::NONE => Rule::FRAME_POINTER,
                Self::NO_ROOM => Rule::TABLES_FULL,
                _ => Rule::NEEDS_TABLE,
            };
        }
        let start = |index: u32| row(index).map(|row| u64::from(row.borrow().file_offset));
        let hint = &mut hints.0[mix(self.first_row.into(), file_offset) as usize % HINTS];
        if hint.wrapping_sub(self.first_row) < self.rows - 1
            && start(hint.wrapping_add(1)).is_some_and(|next| file_offset < next)
            && let Some(row) = row(*hint).filter(|row| u64::from(row.borrow().file_offset) <= file_offset)
        {
            return row.borrow().rule;
        }
        *hint = last_at_most::<{ Self::MAX_ROWS.ilog2() }>(self.first_row, self.rows, file_offset, start);
        match row(*hint) {
            Some(row) if u64::from(row.borrow().file_offset) <= file_offset => row.borrow().rule,
            _ => Rule::NO_INFO,
        }
    }
}

/// The row that was last found for a table and an offset, in any process. Each is checked against the rows, so none is
/// ever out of date.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct RowHints([u32; HINTS]);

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
