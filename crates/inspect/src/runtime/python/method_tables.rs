//! The builtins that a binary's tables of `PyMethodDef` list. It needs no symbols.

use foldhash::{HashMap, HashSet};
use object::{Object, ObjectSection, ObjectSymbol, ObjectSymbolTable, RelocationTarget};
use profiler_common::runtime::python::Owner;
use profiler_model::bytes::until_nul;

use super::builtin_names;
use crate::binary::{Elf, function_ranges};
use crate::runtime::BuiltinFunction;

const WORD_BYTES: u64 = 8;
const DEFINITION_BYTES: u64 = 4 * WORD_BYTES;
const LONGEST_NAME_BYTES: usize = 256;
/// Each way to be called, and the flags that may come with any.
const CONVENTIONS: [u64; 7] = [0x1, 0x3, 0x4, 0x8, 0x80, 0x82, 0x282];
const BINDING_FLAGS: u64 = 0x70;
/// How far before the pointer to its table of methods the name of a `PyModuleDef` or a `PyTypeObject` lies, and before the pointer
/// to its slots that of a `PyType_Spec`.
const MODULE_NAME_BYTES: u64 = 24;
const TYPE_NAME_BYTES: u64 = 208;
const SPEC_NAME_BYTES: u64 = 24;
const PY_TP_METHODS: u64 = 64;
const MOST_SLOTS: u64 = 128;

/// A binary's data as it is once loaded at the linker's addresses.
#[derive(Default)]
struct Data<'a> {
    /// Those that are not zero.
    words: HashMap<u64, u64>,
    /// From a word to where it lies.
    places: HashMap<u64, Vec<u64>>,
    constants: (u64, &'a [u8]),
}

pub(super) fn builtins(elf: &Elf) -> Vec<BuiltinFunction> {
    let bytes = |name| Some((elf.section_by_name(name)?.address(), elf.section_by_name(name)?.data().ok()?));
    let is_python = [".dynstr", ".strtab"].into_iter().filter_map(bytes).any(|(_, names)| {
        memchr::memmem::find(names, b"PyInit_").or(memchr::memmem::find(names, b"PyModExport_")).is_some()
    });
    if !is_python {
        return Vec::new();
    }
    let mut words = HashMap::default();
    for (start, data) in [".data", ".data.rel.ro"].into_iter().filter_map(bytes) {
        let places = (0..).map(|index| start.wrapping_add(index * WORD_BYTES));
        words.extend(
            places
                .zip(data.as_chunks().0.iter().copied().map(u64::from_le_bytes))
                .filter(|(_, word)| *word != 0),
        );
    }
    for (at, relocation) in elf.dynamic_relocations().into_iter().flatten() {
        let base = match relocation.target() {
            RelocationTarget::Symbol(index) => {
                let symbol = elf.dynamic_symbol_table().and_then(|table| table.symbol_by_index(index).ok());
                symbol.map_or(0, |symbol| symbol.address())
            }
            _ => 0,
        };
        words.insert(at, base.wrapping_add_signed(relocation.addend()));
    }
    let functions = function_ranges(elf).unwrap_or_default().into_iter().map(|code| code.start).collect();
    Data::new(words, bytes(".rodata").unwrap_or_default()).builtins(&functions)
}

impl<'a> Data<'a> {
    fn new(words: HashMap<u64, u64>, constants: (u64, &'a [u8])) -> Self {
        let mut places = HashMap::<u64, Vec<u64>>::default();
        words.iter().for_each(|(at, word)| places.entry(*word).or_default().push(*at));
        Self { words, places, constants }
    }

    fn word(&self, at: u64) -> u64 {
        self.words.get(&at).copied().unwrap_or(0)
    }

    fn places_of(&self, word: u64) -> impl Iterator<Item = u64> {
        self.places.get(&word).into_iter().flatten().copied()
    }

    /// The dotted name that the word at `at` points at.
    fn name(&self, at: u64) -> Option<&'a str> {
        let (start, bytes) = self.constants;
        let bytes = bytes.get(self.word(at).checked_sub(start)? as usize..)?;
        let name = str::from_utf8(until_nul(&bytes[..bytes.len().min(LONGEST_NAME_BYTES)])).ok()?;
        (!name.is_empty() && name.chars().all(|c| c.is_alphanumeric() || "_.".contains(c))).then_some(name)
    }

    fn is_definition(&self, at: u64) -> bool {
        CONVENTIONS.contains(&(self.word(at.wrapping_add(2 * WORD_BYTES)) & !BINDING_FLAGS))
            && self.name(at).is_some()
    }

    /// Of the table that begins at `table`.
    fn owner(&self, table: u64) -> Option<(Owner, &'a str)> {
        self.places_of(table).find_map(|at| {
            let name = |at: u64, bytes| self.name(at.wrapping_sub(bytes));
            let slot = at.wrapping_sub(WORD_BYTES);
            if self.word(slot) == PY_TP_METHODS {
                let slots = (0..MOST_SLOTS).map(|index| slot.wrapping_sub(2 * WORD_BYTES * index));
                let spec =
                    slots.flat_map(|first| self.places_of(first)).find_map(|at| name(at, SPEC_NAME_BYTES));
                return Some((Owner::Class, spec?));
            }
            let module = name(at, MODULE_NAME_BYTES).map(|name| (Owner::Module, name));
            module.or_else(|| Some((Owner::Class, name(at, TYPE_NAME_BYTES)?)))
        })
    }

    /// A function that is also a type's slot is left out: its probe would be hit all the time, and not for a call.
    fn builtins(&self, functions: &HashSet<u64>) -> Vec<BuiltinFunction> {
        let mut definitions: Vec<u64> =
            self.words.keys().copied().filter(|at| self.is_definition(*at)).collect();
        definitions.sort_unstable();
        let only_listed: HashSet<u64> = (functions.iter().copied())
            .filter(|function| {
                self.places_of(*function).all(|at| self.is_definition(at.wrapping_sub(WORD_BYTES)))
            })
            .collect();
        let tables = definitions.chunk_by(|one, next| next - one == DEFINITION_BYTES);
        let builtins = tables.flat_map(|table| {
            let ((owner, owners_name), only_listed) =
                (self.owner(table[0]).unwrap_or((Owner::Module, "")), &only_listed);
            table.iter().filter_map(move |at| {
                let address = *only_listed.get(&self.word(at.wrapping_add(WORD_BYTES)))?;
                Some(BuiltinFunction {
                    address,
                    function: builtin_names::function(self.name(*at)?, owner, owners_name),
                })
            })
        });
        builtins.collect()
    }
}

#[cfg(test)]
mod tests {
    use std::fs::File;

    use proptest::prelude::*;
    use xtask::tools::python_home;

    use super::*;
    use crate::binary::with_elf;

    #[test]
    fn finds_functions_and_the_methods_of_both_kinds_of_type() {
        for program in ["/usr/bin/python3".into(), python_home("3.14t").join("bin/python3")] {
            let found = with_elf(&File::open(&program).unwrap(), |elf| Ok(builtins(elf))).unwrap();
            let names: HashSet<_> = found
                .iter()
                .map(|found| format!("{} {}", found.function.module, found.function.name))
                .collect();
            for name in ["builtins sorted", "builtins str.join", "re Pattern.findall", "time sleep"] {
                assert!(names.contains(name), "{program:?} lacks {name}");
            }
            assert!(!names.contains("builtins dict.__getitem__"), "{program:?}");
        }
    }

    proptest! {
        #![proptest_config(profiler_testing::seeded())]

        #[test]
        fn any_data_gives_only_functions(
            words in prop::collection::hash_map(prop_oneof![(0..64u64).prop_map(|at| at * 8), any::<u64>()], 0..300u64, 0..64),
        ) {
            let functions = HashSet::from_iter([8, 16]);
            let found = Data::new(words.into_iter().collect(), (0, &b"ab\0".repeat(50))).builtins(&functions);
            prop_assert!(found.iter().all(|builtin| functions.contains(&builtin.address)));
        }
    }
}
