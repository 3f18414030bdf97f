//! Which of a process's code objects match, and so need watchpoints.

use std::fs::File;

use profiler_common::arch::DEBUG_REGISTERS;
use profiler_model::inspection::{CodeSearch, FoundCode};

use super::search::{Process, search};
use crate::files::{Companion, Result, unreadable};
use crate::memory::PageCopies;
use crate::runtime::{by_id, damaged_instance};

pub(crate) fn find(
    wanted: &CodeSearch,
    file: &File,
    open: &dyn Fn(Companion) -> Option<File>,
) -> Result<FoundCode> {
    let mut pages = PageCopies::default();
    let memory = pages.over(file);
    let mut finder = by_id(wanted.instance.runtime)?
        .code_finder(&wanted.instance, &wanted.matches, &memory)
        .ok_or_else(damaged_instance)?;
    let gone = || unreadable("the process has gone");
    let mut found = FoundCode {
        is_loaded: finder.is_loaded().ok_or_else(gone)?,
        has_started: finder.has_started(),
        watchpoints: Vec::new(),
        search_from: None,
    };
    if !found.is_loaded {
        return Ok(found);
    }
    let (code_type, type_offset) = finder.mark();
    // One too many tells that they do not fit.
    let mut examine = |code: u64| {
        let watchpoints = &mut found.watchpoints;
        if !watchpoints.iter().any(|known| known.code == code) {
            watchpoints.extend(finder.watchpoint(code));
        }
        watchpoints.len() <= DEBUG_REGISTERS
    };
    if wanted.candidates.iter().all(|code| examine(*code))
        && let Some(from) = wanted.search_from
    {
        let (maps, page_map) = open(Companion::Maps).zip(open(Companion::PageMap)).ok_or_else(gone)?;
        let process = Process { memory: file, maps, page_map };
        found.search_from =
            search(process, code_type, from, |address| examine(address.wrapping_sub(type_offset)))?;
    }
    Ok(found)
}
