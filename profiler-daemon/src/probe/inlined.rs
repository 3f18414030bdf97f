//! The places where DWARF says that a function was inlined.

use std::borrow::Cow;

use gimli::{
    AttributeValue, DebuggingInformationEntry, Dwarf, DwarfSections, EndianSlice, LittleEndian, UnitRef,
};
use object::{Object, ObjectSection};

use crate::binary::Elf;

type Reader<'a> = EndianSlice<'a, LittleEndian>;

const GNU_ENTRY_VIEW: gimli::DwAt = gimli::DwAt(0x2138);

pub(super) struct Inlined {
    pub(super) entry: u64,
    /// An address in it, and how many calls deep it lies there.
    pub(super) inside: u64,
    pub(super) depth: usize,
    /// The compiler marked where the call begins. Otherwise `entry` is only its lowest address.
    pub(super) is_marked: bool,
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
        let (mut entries, mut enclosing) = (unit.entries(), Vec::new());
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
                info.inlined.extend(inlined(unit, entry, enclosing.len(), &is_wanted)?);
            }
        }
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
    // With link-time optimisation the origin lies in another unit, and only the symbolizer names it.
    if let Some(AttributeValue::UnitRef(offset)) = entry.attr_value(gimli::DW_AT_abstract_origin) {
        let origin = unit.entry(offset)?;
        let number = |entry: &DebuggingInformationEntry<Reader>, name| {
            entry.attr_value(name).and_then(|value| value.udata_value())
        };
        let place = |entry, line, column| (number(entry, line), number(entry, column));
        let (called, declared) = (
            place(entry, gimli::DW_AT_call_line, gimli::DW_AT_call_column),
            place(&origin, gimli::DW_AT_decl_line, gimli::DW_AT_decl_column),
        );
        // A "call" from the function's own name is a piece of it that gcc split off and put back.
        let name =
            text(unit, &origin, gimli::DW_AT_linkage_name).or_else(|| text(unit, &origin, gimli::DW_AT_name));
        if (called.0.is_some() && called == declared) || name.is_some_and(|name| !is_wanted(name)) {
            return Ok(None);
        }
    }
    let (mut ranges, mut inside) = (unit.die_ranges(entry)?, None);
    while let Some(range) = ranges.next()? {
        inside = inside.or((range.begin < range.end).then_some(range.begin));
    }
    let marked =
        entry.attr_value(gimli::DW_AT_entry_pc).map(|value| unit.attr_address(value)).transpose()?.flatten();
    let is_marked = marked.is_some() && entry.attr_value(GNU_ENTRY_VIEW).is_some();
    Ok(inside.map(|inside| Inlined { entry: marked.unwrap_or(inside), inside, depth, is_marked }))
}
