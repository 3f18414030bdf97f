//! The places where DWARF says that a function was inlined.

use std::borrow::Cow;
use std::ops::Range;

use foldhash::HashMap;
use gimli::{
    AttributeValue, ColumnType, DebuggingInformationEntry, Dwarf, DwarfSections, EndianSlice, LittleEndian,
    UnitRef,
};
use object::{Object, ObjectSection};

use crate::binary::Elf;

type Reader<'a> = EndianSlice<'a, LittleEndian>;

const GNU_ENTRY_VIEW: gimli::DwAt = gimli::DwAt(0x2138);

/// A file's index, a line and a column.
type Place = [u64; 3];

/// One inlined call.
pub(super) struct Inlined {
    /// Where it begins: in several places, if the compiler copied the code around it.
    pub(super) entries: Vec<u64>,
    /// Empty if it was optimised away.
    pub(super) ranges: Vec<Range<u64>>,
    /// How many calls deep it lies.
    pub(super) depth: usize,
    /// The compiler marked every entry. Otherwise there is only its lowest address.
    pub(super) is_marked: bool,
    /// Where its function is declared.
    declared: Option<Place>,
    /// A piece of the function that gcc split off and put back, and so no call.
    is_piece: bool,
}

#[derive(Default)]
pub(super) struct DebugInfo {
    pub(super) inlined: Vec<Inlined>,
    /// Whether every unit was compiled without turning calls into jumps.
    pub(super) keeps_tail_calls: bool,
}

pub(super) fn read(elf: &Elf, is_wanted: impl Fn(&str) -> bool) -> gimli::Result<DebugInfo> {
    let load = |id: gimli::SectionId| {
        gimli::Result::Ok(
            elf.section_by_name(id.name())
                .and_then(|section| section.uncompressed_data().ok())
                .unwrap_or_default(),
        )
    };
    let sections: DwarfSections<Cow<[u8]>> = DwarfSections::load(load)?;
    let dwarf: Dwarf<Reader> = sections.borrow(|bytes| EndianSlice::new(bytes, LittleEndian));
    let mut info = DebugInfo { inlined: Vec::new(), keeps_tail_calls: true };
    let mut headers = dwarf.units();
    while let Some(header) = headers.next()? {
        let unit = dwarf.unit(header)?;
        let unit = unit.unit_ref(&dwarf);
        let (mut entries, mut enclosing, mut calls) = (unit.entries(), Vec::new(), Vec::new());
        while let Some(entry) = entries.next_dfs()? {
            while enclosing.pop_if(|depth| *depth >= entry.depth()).is_some() {}
            if entry.tag() == gimli::DW_TAG_compile_unit {
                let producer = text(unit, entry, gimli::DW_AT_producer).unwrap_or_default();
                let level = producer.split(' ').rfind(|flag| flag.starts_with("-O"));
                let is_unoptimised = producer.starts_with("GNU C")
                    && producer.contains(" -g")
                    && level.is_none_or(|level| level == "-O0");
                info.keeps_tail_calls &= is_unoptimised || producer.contains("-fno-optimize-sibling-calls");
            } else if entry.tag() == gimli::DW_TAG_inlined_subroutine {
                enclosing.push(entry.depth());
                calls.extend(inlined(unit, entry, enclosing.len(), &is_wanted)?);
            }
        }
        add_copied_entries(unit, &mut calls)?;
        info.inlined.extend(calls.into_iter().filter(|call| !call.is_piece && !call.ranges.is_empty()));
    }
    Ok(info)
}

fn text<'a>(
    unit: UnitRef<Reader<'a>>,
    entry: &DebuggingInformationEntry<Reader<'a>>,
    name: gimli::DwAt,
) -> Option<&'a str> {
    unit.attr_string(entry.attr_value(name)?).ok()?.to_string().ok()
}

fn inlined<'a>(
    unit: UnitRef<Reader<'a>>,
    entry: &DebuggingInformationEntry<Reader<'a>>,
    depth: usize,
    is_wanted: impl Fn(&str) -> bool,
) -> gimli::Result<Option<Inlined>> {
    let (mut declared, mut is_piece) = (None, false);
    // With link-time optimisation the origin lies in another unit, and only the symbolizer names it.
    if let Some(AttributeValue::UnitRef(offset)) = entry.attr_value(gimli::DW_AT_abstract_origin) {
        let origin = unit.entry(offset)?;
        let name =
            text(unit, &origin, gimli::DW_AT_linkage_name).or_else(|| text(unit, &origin, gimli::DW_AT_name));
        if name.is_some_and(|name| !is_wanted(name)) {
            return Ok(None);
        }
        declared = place(&origin, [gimli::DW_AT_decl_file, gimli::DW_AT_decl_line, gimli::DW_AT_decl_column]);
        let called = place(entry, [gimli::DW_AT_call_file, gimli::DW_AT_call_line, gimli::DW_AT_call_column]);
        is_piece = called.is_some() && called == declared;
    }
    let (mut listed, mut ranges) = (unit.die_ranges(entry)?, Vec::new());
    while let Some(range) = listed.next()? {
        ranges.extend((range.begin < range.end).then_some(range.begin..range.end));
    }
    let marked =
        entry.attr_value(gimli::DW_AT_entry_pc).map(|value| unit.attr_address(value)).transpose()?.flatten();
    let is_marked = marked.is_some() && entry.attr_value(GNU_ENTRY_VIEW).is_some() && declared.is_some();
    let entries = Vec::from_iter(marked.or(ranges.first().map(|range| range.start)));
    Ok(Some(Inlined { entries, ranges, depth, is_marked, declared, is_piece }))
}

fn place(entry: &DebuggingInformationEntry<Reader>, names: [gimli::DwAt; 3]) -> Option<Place> {
    let [file, line, column] = names.map(|name| match entry.attr_value(name)? {
        AttributeValue::FileIndex(index) => Some(index),
        value => value.udata_value(),
    });
    Some([file?, line?, column?])
}

/// DWARF has room for one entry of a call. But gcc gives each a row in the line table, at the
/// function's name in its declaration, and copies that row when it copies the code.
fn add_copied_entries(unit: UnitRef<Reader>, calls: &mut [Inlined]) -> gimli::Result<()> {
    let Some(program) = unit.line_program.clone().filter(|_| !calls.is_empty()) else { return Ok(()) };
    let mut markers: HashMap<Place, Vec<u64>> =
        calls.iter().filter_map(|call| Some((call.declared?, Vec::new()))).collect();
    let mut rows = program.rows();
    while let Some((_, row)) = rows.next_row()? {
        if let (true, Some(line), ColumnType::Column(column)) = (row.is_stmt(), row.line(), row.column()) {
            let markers = markers.get_mut(&[row.file_index(), line.get(), column.get()]);
            markers.into_iter().for_each(|markers| markers.push(row.address()));
        }
    }
    for (place, mut copies) in markers {
        let mut calls: Vec<&mut Inlined> =
            calls.iter_mut().filter(|call| call.declared == Some(place)).collect();
        for entry in calls.iter().flat_map(|call| &call.entries) {
            copies.iter().position(|copy| copy == entry).map(|index| copies.swap_remove(index));
        }
        let mut all_are_found = calls.iter().all(|call| call.is_piece || !call.ranges.is_empty());
        for copy in copies {
            let mut holders =
                calls.iter_mut().filter(|call| call.ranges.iter().any(|range| range.contains(&copy)));
            match (holders.next(), holders.next()) {
                (Some(call), None) => call.entries.push(copy),
                _ => all_are_found = false,
            }
        }
        calls.iter_mut().for_each(|call| call.is_marked &= all_are_found);
    }
    Ok(())
}
