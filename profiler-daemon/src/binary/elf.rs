//! The few facts that are read from every ELF file. This runs in a worker.

use std::fs::File;
use std::ops::Range;

use anyhow::{Context, Result, ensure};
use object::read::elf::ElfFile64;
use object::{
    Architecture, LittleEndian, Object, ObjectSection, ObjectSegment, ObjectSymbol, ReadCache, ReadRef,
};
use serde::{Deserialize, Serialize};

use crate::cursor::until_nul;
use crate::runtime::{machine, python};

/// Read rather than mapped, so that a file cut short meanwhile gives an error and no SIGBUS.
pub(crate) type Elf<'a> = ElfFile64<'a, LittleEndian, &'a ReadCache<Positioned<'a>>>;

#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Facts {
    pub(crate) segments: Segments,
    pub(crate) python: python::Facts,
    pub(crate) machine: Option<Result<machine::Build, String>>,
}

#[derive(Serialize, Deserialize)]
struct Segment {
    file_offset: u64,
    address: u64,
    size: u64,
}

/// Translates between offsets in the file and the addresses that the linker gave them.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Segments(Vec<Segment>);

impl Segments {
    pub(crate) fn of(elf: &Elf) -> Self {
        let segments = elf.segments().map(|segment| {
            let (file_offset, size) = segment.file_range();
            Segment { file_offset, address: segment.address(), size }
        });
        Self(segments.collect())
    }

    pub(crate) fn address(&self, file_offset: u64) -> Option<u64> {
        let segment =
            self.0.iter().find(|segment| file_offset.wrapping_sub(segment.file_offset) < segment.size)?;
        Some(file_offset.wrapping_sub(segment.file_offset).wrapping_add(segment.address))
    }

    pub(crate) fn file_offset(&self, address: u64) -> Option<u64> {
        let segment = self.0.iter().find(|segment| address.wrapping_sub(segment.address) < segment.size)?;
        Some(address.wrapping_sub(segment.address).wrapping_add(segment.file_offset))
    }
}

/// A reader with a position of its own: several workers share the descriptor's.
pub(crate) struct Positioned<'a> {
    file: &'a File,
    position: u64,
}

impl object::ReadCacheOps for Positioned<'_> {
    fn len(&mut self) -> Result<u64, ()> {
        Ok(self.file.metadata().map_err(drop)?.len())
    }

    fn seek(&mut self, position: u64) -> Result<u64, ()> {
        self.position = position;
        Ok(position)
    }

    fn read(&mut self, into: &mut [u8]) -> Result<usize, ()> {
        let read = std::os::unix::fs::FileExt::read_at(self.file, into, self.position).map_err(drop)?;
        self.position += read as u64;
        Ok(read)
    }

    fn read_exact(&mut self, into: &mut [u8]) -> Result<(), ()> {
        std::os::unix::fs::FileExt::read_exact_at(self.file, into, self.position).map_err(drop)?;
        self.position += into.len() as u64;
        Ok(())
    }
}

/// What is loaded at one of the linker's addresses. Only these bytes are read from the file.
pub(crate) fn bytes_at<'a>(elf: &Elf<'a>, address: u64, len: u64) -> Option<&'a [u8]> {
    let segment =
        elf.segments().find(|segment| address.wrapping_sub(segment.address()) < segment.file_range().1)?;
    elf.data().read_bytes_at(segment.file_range().0.checked_add(address - segment.address())?, len).ok()
}

/// The linker's addresses of some dynamic symbols. Nothing more is read if the first is not there.
pub(crate) fn exported<const N: usize>(elf: &Elf, wanted: [&str; N]) -> [Option<Range<u64>>; N] {
    let names = elf.section_by_name(".dynstr").and_then(|section| section.data().ok()).unwrap_or_default();
    let mut found = [const { None }; N];
    if memchr::memmem::find(names, wanted[0].as_bytes()).is_some() {
        for symbol in elf.dynamic_symbols().filter(ObjectSymbol::is_definition) {
            let name = names.get(symbol.elf_symbol().st_name.get(LittleEndian) as usize..).map(until_nul);
            if let Some(index) = wanted.iter().position(|wanted| Some(wanted.as_bytes()) == name) {
                found[index] = Some(symbol.address()..symbol.address().saturating_add(symbol.size()));
            }
        }
    }
    found
}

pub(crate) fn with_elf<T>(file: &File, read: impl FnOnce(&Elf) -> Result<T>) -> Result<T> {
    let cache = ReadCache::new(Positioned { file, position: 0 });
    let elf = Elf::parse(&cache).context("it is not a well-formed 64-bit ELF file")?;
    ensure!(elf.architecture() == Architecture::X86_64, "it is not built for x86-64");
    read(&elf)
}

pub(crate) fn inspect(file: &File) -> Result<Facts> {
    with_elf(file, |elf| {
        Ok(Facts {
            segments: Segments::of(elf),
            python: python::recognise(elf),
            machine: machine::recognise(elf),
        })
    })
}
