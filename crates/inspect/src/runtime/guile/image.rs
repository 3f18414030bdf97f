//! Compiled Scheme: an ELF image with symbols and DWARF lines, which lies whole in the process's memory,
//! whether it came from a `.go` file or was compiled there.

use std::collections::BTreeMap;
use std::ops::Range;

use gimli::{Dwarf, EndianSlice};
use object::elf::FileHeader64;
use object::read::elf::{ElfFile64, FileHeader, SectionHeader};
use object::{LittleEndian, Object, ObjectSection, ObjectSymbol};
use profiler_common::memory::{Memory, PAGE_BYTES};
use profiler_common::runtime::guile::INSTRUMENT_ENTRY;
use profiler_model::{Function, Kind};

use super::doubts;
use crate::call::{Call, Doubt};
use crate::memory::Peek;

/// With the ABI of a standalone program.
const MAGIC: &[u8] = b"\x7fELF\x02\x01\x01\xff";
const MAX_BYTES: u64 = 64 << 20;
/// The compiler copies procedures of up to 40 nodes, which come to less than this.
const INLINED_BYTES: u64 = 1024;
const INSTRUMENT_LOOP: u32 = 2;
const TAIL_CALL_LABEL: u32 = 6;
const EVALUATOR: &str = "ice-9/eval.scm";

/// A file, a line and a column.
type Source = (u64, u32, u32);

struct Procedure {
    code: Range<u64>,
    name: String,
    doubt: Option<Doubt>,
    /// It checks the arguments, and goes on in the next procedure, which has the same name.
    is_entry: bool,
}

pub(super) struct Image {
    pub(super) text: Range<u64>,
    procedures: Vec<Procedure>,
    rows: Vec<(u64, Source)>,
    files: Vec<String>,
}

impl Image {
    /// The one that holds `position`. Its bytecode follows its header.
    pub(super) fn around(position: u64, memory: &impl Memory) -> Option<Self> {
        let mut pages = (position.saturating_sub(MAX_BYTES) / PAGE_BYTES..=position / PAGE_BYTES).rev();
        let start = loop {
            let page = pages.next()? * PAGE_BYTES;
            let bytes = memory.bytes(page, (position - page).min(PAGE_BYTES) & !7, PAGE_BYTES)?;
            if let Some(word) = bytes.chunks(8).rposition(|word| word == MAGIC) {
                break page + 8 * word as u64;
            }
        };
        let header = memory.bytes(start, size_of::<FileHeader64<LittleEndian>>() as u64, PAGE_BYTES)?;
        let header = FileHeader64::<LittleEndian>::parse(&*header).ok()?;
        let table_bytes =
            u64::from(header.e_shnum(LittleEndian)) * u64::from(header.e_shentsize(LittleEndian));
        let mut bytes =
            memory.bytes(start, header.e_shoff(LittleEndian).checked_add(table_bytes)?, MAX_BYTES)?;
        let sections = header.section_headers(LittleEndian, &*bytes).ok()?.iter();
        let end = sections
            .filter_map(|section| section.file_range(LittleEndian))
            .map(|(at, len)| at.saturating_add(len))
            .max()?;
        bytes.extend(memory.bytes(
            start + bytes.len() as u64,
            end.saturating_sub(bytes.len() as u64),
            MAX_BYTES,
        )?);
        Self::parse(&bytes, start).filter(|image| image.text.contains(&position))
    }

    fn parse(bytes: &[u8], start: u64) -> Option<Self> {
        let elf = ElfFile64::<LittleEndian>::parse(bytes).ok()?;
        let text = elf.section_by_name(".rtl-text")?;
        let (first, code) = (start.checked_add(text.address())?, text.data().ok()?);
        // The first symbol is a real one, which `object` would pass over.
        let symbols = (0..elf.elf_symbol_table().len()).filter_map(|index| {
            let symbol = elf.elf_symbol_table().symbols().get(index)?;
            let (offset, len) = (symbol.st_value.get(LittleEndian), symbol.st_size.get(LittleEndian));
            let name = elf.symbol_by_index(object::SymbolIndex(index)).and_then(|symbol| symbol.name_bytes());
            let name = match name.unwrap_or_default() {
                b"" if offset == 0 => "<top level>".into(),
                b"" => "<lambda>".into(),
                name => String::from_utf8_lossy(name).into(),
            };
            let doubt = has_loop(code.get(offset as usize..)?.get(..len as usize)?)
                .then_some(doubts::LOOP)
                .or((len <= INLINED_BYTES).then_some(doubts::SMALL));
            Some(Procedure {
                code: first.checked_add(offset)?..first.checked_add(offset + len)?,
                name,
                doubt: doubt.filter(|_| offset != 0),
                is_entry: bytemuck::pod_collect_to_vec::<u8, u32>(&code[offset as usize..][..len as usize])
                    .ends_with(&[TAIL_CALL_LABEL, 2]),
            })
        });
        let mut image = Self {
            text: first..first.checked_add(code.len() as u64)?,
            procedures: symbols.collect(),
            rows: Vec::new(),
            files: Vec::new(),
        };
        image.procedures.sort_by_key(|procedure| procedure.code.start);
        for index in 0..image.procedures.len() {
            let has_twin =
                image.procedures.get(index + 1).is_some_and(|next| next.name == image.procedures[index].name);
            image.procedures[index].is_entry &= has_twin;
        }
        image.read_lines(&elf, start);
        image.rows.sort_by_key(|(address, _)| *address);
        image.mark_inlined();
        Some(image)
    }

    fn read_lines(&mut self, elf: &ElfFile64<LittleEndian>, start: u64) -> Option<()> {
        let section = |id: gimli::SectionId| {
            let bytes = elf.section_by_name(id.name()).and_then(|section| section.data().ok());
            Ok::<_, ()>(EndianSlice::new(bytes.unwrap_or_default(), gimli::LittleEndian))
        };
        let dwarf = Dwarf::load(section).ok()?;
        let program = dwarf.debug_line.program(gimli::DebugLineOffset(0), 8, None, None).ok()?;
        let names =
            program.header().file_names().iter().map(|file| file.path_name().string_value(&dwarf.debug_str));
        self.files =
            names.map(|name| name.map_or(String::new(), |name| name.to_string_lossy().into())).collect();
        let mut rows = program.rows();
        while let Some((_, row)) = rows.next_row().ok()?.filter(|(_, row)| !row.end_sequence()) {
            let column = if let gimli::ColumnType::Column(column) = row.column() { column.get() } else { 0 };
            let source = (row.file_index(), row.line().map_or(0, |line| line.get() as u32), column as u32);
            self.rows.push((start.wrapping_add(row.address()), source));
        }
        Some(())
    }

    /// From the one that holds at its start: a row that repeats the last is left out.
    fn rows_of(&self, code: Range<u64>) -> &[(u64, Source)] {
        let index = |address| self.rows.partition_point(|(other, _)| *other < address);
        &self.rows[index(code.start.saturating_add(1)).saturating_sub(1)
            ..index(code.end.max(code.start.saturating_add(1)))]
    }

    /// An expression that was compiled into several procedures belongs to the last of them to begin before it.
    fn mark_inlined(&mut self) {
        let mut users = BTreeMap::<Source, Vec<(Source, usize)>>::new();
        for (index, procedure) in self.procedures.iter().enumerate() {
            let rows = self.rows_of(procedure.code.clone());
            for (_, source) in rows {
                let users = users.entry(*source).or_default();
                users.extend(Some((rows[0].1, index)).filter(|user| users.last() != Some(user)));
            }
        }
        for (source, users) in users.into_iter().filter(|(_, users)| users.len() > 1) {
            let owner = users
                .into_iter()
                .filter(|(start, index)| *index > 0 && start.0 == source.0 && *start <= source)
                .max();
            if let Some((_, index)) = owner.filter(|(start, _)| *start != source) {
                self.procedures[index].doubt = Some(doubts::INLINED);
            }
        }
    }

    pub(super) fn procedure_at(&self, position: u64) -> Option<Range<u64>> {
        Some(self.procedure(position)?.code.clone())
    }

    fn procedure(&self, position: u64) -> Option<&Procedure> {
        let index = self.procedures.partition_point(|procedure| procedure.code.start <= position);
        self.procedures[..index].last().filter(|procedure| procedure.code.contains(&position))
    }

    pub(super) fn call(&self, position: u64) -> Option<Call> {
        let procedure = self.procedure(position)?;
        let rows = self.rows_of(procedure.code.start..position + 1);
        let [(file, first_line), (file_now, line)] = [rows.first(), rows.last()].map(|row| {
            let known = row.and_then(|(_, (file, line, _))| {
                Some((self.files.get(file.checked_sub(1)? as usize)?.clone(), *line))
            });
            known.unwrap_or_default()
        });
        let kind = Kind::Scheme.into();
        if file == EVALUATOR && procedure.name != "primitive-eval" {
            let function = Function { name: "[evaluated code]".into(), kind, ..Function::default() };
            return Some(Call { doubt: Some(doubts::EVALUATED), ..Call::new(function, 0) });
        }
        let stem = file.strip_suffix(".scm").unwrap_or(&file);
        let module =
            if stem.starts_with('/') { stem.rsplit('/').next().unwrap_or(stem) } else { stem }.into();
        let function = Function {
            name: procedure.name.clone(),
            module,
            file,
            line: first_line,
            kind,
            plumbing: procedure.is_entry,
        };
        Some(Call { file: file_now, doubt: procedure.doubt, ..Call::new(function, line) })
    }

    pub(super) fn bytes(&self) -> usize {
        self.rows.len() * size_of::<(u64, Source)>() + self.procedures.len() * (size_of::<Procedure>() + 32)
    }
}

/// Whether an `instrument-loop` refers to the same data as the `instrument-entry` with which `code` begins.
fn has_loop(code: &[u8]) -> bool {
    let words: Vec<u32> = bytemuck::pod_collect_to_vec(code);
    let [INSTRUMENT_ENTRY, data, ..] = words[..] else { return false };
    words.windows(2).zip(0u32..).any(|(pair, index)| pair == [INSTRUMENT_LOOP, data.wrapping_sub(index)])
}

#[cfg(test)]
mod tests {
    use std::sync::LazyLock;

    use profiler_common::memory::Snapshot;
    use proptest::prelude::*;

    use super::*;
    use profiler_testing::{damaged, seeded};

    const START: u64 = 0x10_0000;
    const SOURCE: &str = "(define-module (m) #:export (fib twice user count))
        (define (fib n) (if (< n 2) n
           (+ (fib (- n 1)) (fib (- n 2)))))
        (define (twice n) (* (car n) 2))
        (define (user n) (fib (twice n)))
        (define (count n) (if (> n 0) (count (- n 1)) n))";

    static COMPILED: LazyLock<Vec<u8>> = LazyLock::new(|| {
        let script = format!(
            "(use-modules (system base compile) (ice-9 binary-ports))
             (let ((port (open-input-string {SOURCE:?}))) (set-port-filename! port \"lib/m.scm\")
               (put-bytevector (current-output-port) (read-and-compile port #:to 'bytecode)))"
        );
        let output = std::process::Command::new("guile-3.0").args(["-c", &script]).output().unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        output.stdout
    });

    #[test]
    fn reads_names_lines_and_what_the_compiler_did_to_calls() {
        let image = Image::around(START + 0x100, &Snapshot { address: START, bytes: &COMPILED }).unwrap();
        let calls: Vec<Call> =
            image.text.clone().step_by(4).filter_map(|position| image.call(position)).collect();
        let of = |name: &'static str| calls.iter().filter(move |call| call.function.name == name);
        assert!(
            of("fib").any(|call| call.function.plumbing) && !of("fib").all(|call| call.function.plumbing)
        );
        assert_eq!(
            of("fib").map(|call| (&*call.function.module, call.function.line)).next_back(),
            Some(("lib/m", 2))
        );
        assert_eq!(of("fib").map(|call| call.line).collect::<std::collections::BTreeSet<_>>(), [2, 3].into());
        let doubts = ["fib", "twice", "user", "count"].map(|name| of(name).next().unwrap().doubt);
        assert!(
            doubts == [Some(doubts::SMALL), Some(doubts::INLINED), Some(doubts::SMALL), Some(doubts::LOOP)]
        );
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn a_damaged_image_names_only_its_own_code(bytes in damaged(COMPILED.clone())) {
            if let Some(image) = Image::around(START + 0x100, &Snapshot { address: START, bytes: &bytes }) {
                let named = (START..START + 0x1000).step_by(4).filter(|position| image.call(*position).is_some());
                prop_assert!(named.into_iter().all(|position| image.text.contains(&position)));
            }
        }
    }
}
