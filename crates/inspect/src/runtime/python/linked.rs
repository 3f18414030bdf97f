//! Which code is the interpreter's, in a binary that has other code too.
//!
//! A linker keeps each input's functions together, and all that CPython exports begins with `Py` or `_Py`. So the
//! interpreter lies wherever such names follow each other with no other global function between them.

use std::ops::Range;

use object::read::elf::Sym;
use object::{LittleEndian, Object, ObjectSection, ObjectSymbol, SymbolKind};

use crate::binary::{Disassembly, Elf};

#[derive(Clone, Copy, PartialEq)]
enum Owner {
    Interpreter,
    /// A `PyInit_` function, which the program's own modules have too.
    Module,
    Program,
}

/// Sorted, in the linker's addresses. Empty if the binary holds no interpreter.
pub(super) fn interpreter_code(elf: &Elf) -> Vec<Range<u64>> {
    let is_program = elf.section_by_name(".interp").is_some();
    let tables = [(".dynstr", elf.dynamic_symbols()), (".strtab", elf.symbols())];
    let (mut functions, mut has_evaluator) = (Vec::new(), false);
    for (names, symbols) in tables {
        if names == ".strtab" && !is_program && !has_evaluator {
            break;
        }
        let names = elf.section_by_name(names).and_then(|section| section.data().ok()).unwrap_or_default();
        for symbol in symbols.filter(|symbol| symbol.is_definition() && symbol.kind() == SymbolKind::Text) {
            let name = names.get(symbol.elf_symbol().st_name(LittleEndian) as usize..).unwrap_or_default();
            has_evaluator |= name.starts_with(b"_PyEval_EvalFrameDefault\0");
            let owner = match (name, symbol.is_global()) {
                ([b'P', b'y', b'I', b'n', b'i', b't', b'_', ..], _) => Owner::Module,
                ([b'P', b'y', ..] | [b'_', b'P', b'y', ..], true) => Owner::Interpreter,
                (_, true) => Owner::Program,
                (_, false) => continue,
            };
            functions.push((symbol.address()..symbol.address().saturating_add(symbol.size()), owner));
        }
    }
    if !has_evaluator {
        return Vec::new();
    }
    // A stripped program may export neither.
    functions
        .extend([elf.entry()].into_iter().chain(Disassembly::main(elf)).map(|at| (at..at, Owner::Program)));
    stretches(functions)
}

fn stretches(mut functions: Vec<(Range<u64>, Owner)>) -> Vec<Range<u64>> {
    functions.sort_by_key(|(addresses, _)| addresses.start);
    let groups = functions.split(|(_, owner)| *owner == Owner::Program);
    let stretch = |group: &[(Range<u64>, Owner)]| {
        let first = group.iter().find(|(_, owner)| *owner == Owner::Interpreter)?;
        Some(first.0.start..group.last()?.0.end)
    };
    groups.filter_map(stretch).collect()
}

#[cfg(test)]
mod tests {
    use super::Owner::{Interpreter, Module, Program};
    use super::*;

    #[test]
    fn a_module_is_the_interpreters_only_if_it_follows_it() {
        let owners = [Interpreter, Interpreter, Program, Module, Interpreter, Module, Program, Module];
        let functions = owners.into_iter().zip(0..).map(|(owner, at)| (at * 100..at * 100 + 10, owner));
        assert_eq!(stretches(functions.collect()), [0..110, 400..510]);
    }
}
