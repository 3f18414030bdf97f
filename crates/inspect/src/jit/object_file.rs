//! One object of a JIT's list. Its sections' headers give the addresses at which they were loaded.

use std::ops::Range;

use object::read::elf::ElfFile64;
use object::{LittleEndian, Object, ObjectKind, ObjectSection, ObjectSymbol, SymbolKind};
use profiler_common::memory::Memory;
use profiler_common::native::{Row, Rule};
use profiler_model::inspection::JitFunction;
use profiler_model::{Function, Kind};

use super::numba;
use crate::arch::frame_analysis;
use crate::binary::loaded_rows;
use crate::demangle::source_name;
use crate::memory::Peek;
use crate::symbolize::JIT_MODULE;

const MOST_FUNCTION_BYTES: u64 = 4 << 20;
const MOST_UNWIND_BYTES: u64 = 16 << 20;
/// Of a larger object, only the wanted functions are given.
const MOST_FUNCTIONS: usize = 64;

/// None unless one of them holds a wanted address.
pub(super) fn functions(bytes: &[u8], wanted: &[u64], memory: &impl Memory) -> Vec<JitFunction> {
    let Ok(elf) = ElfFile64::<LittleEndian>::parse(bytes) else { return Vec::new() };
    let symbols = elf.symbols().filter(|symbol| symbol.kind() == SymbolKind::Text && symbol.size() != 0);
    let placed = symbols.filter_map(|symbol| {
        let section = elf.section_by_index(symbol.section_index()?).ok()?;
        let base = if elf.kind() == ObjectKind::Relocatable { section.address() } else { 0 };
        let start = base.checked_add(symbol.address()).filter(|_| section.address() != 0)?;
        Some((start..start.checked_add(symbol.size())?, symbol.name().ok()?))
    });
    let mut symbols: Vec<(Range<u64>, &str)> = placed.collect();
    let is_wanted = |(addresses, _): &(Range<u64>, &str)| wanted.iter().any(|at| addresses.contains(at));
    if !symbols.iter().any(is_wanted) {
        return Vec::new();
    }
    if symbols.len() > MOST_FUNCTIONS {
        symbols.retain(is_wanted);
        symbols.truncate(wanted.len());
    }

    // Only the loaded copy has been relocated.
    let (unwind_info, unwind_address) = (elf.section_by_name(".eh_frame"))
        .and_then(|section| {
            Some((memory.bytes(section.address(), section.size(), MOST_UNWIND_BYTES)?, section.address()))
        })
        .unwrap_or_default();
    let describe = |(addresses, symbol): (Range<u64>, &str)| {
        let mut rows = loaded_rows(&unwind_info, unwind_address, &addresses).unwrap_or_default();
        // LLVM writes none for a function that cannot throw.
        if rows.is_empty() {
            let code = memory.bytes(addresses.start, addresses.end - addresses.start, MOST_FUNCTION_BYTES);
            let rules = frame_analysis::rules(&code.unwrap_or_default());
            let row = |(offset, rule): (usize, Rule)| Row { file_offset: offset as u32, rule };
            rows = rules.into_iter().map(row).collect();
        }
        let function = numba::function(symbol)
            .unwrap_or_else(|| Function::new(source_name(symbol), JIT_MODULE, Kind::Native));
        JitFunction { addresses, function, rows }
    };
    symbols.into_iter().map(describe).collect()
}
