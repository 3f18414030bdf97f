//! Names, lines and inlined calls of addresses in a file, from blazesym. This runs in a worker.

use std::collections::VecDeque;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::path::PathBuf;

use anyhow::{Context, Result};
use blazesym::symbolize::source::{Elf, Source};
use blazesym::symbolize::{CodeInfo, Input, Sym, Symbolized, Symbolizer};
use foldhash::HashMap;
use rustix::fs::MemfdFlags;
use serde::{Deserialize, Serialize};

use super::debug_file;
use super::demangle::source_name;
use crate::binary::{Segments, function_ranges, with_elf};
use crate::worker::Companions;

const OPEN_FILES: usize = 32;
/// The largest file that is copied because only its owner may open it.
const MAX_COPY_BYTES: u64 = 2 << 30;

#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Names {
    pub(super) functions: Vec<Found>,
    /// For each address, its function and then the calls inlined into that.
    pub(super) places: Vec<Vec<Place>>,
}

#[derive(Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(super) enum Found {
    Named {
        name: String,
        file: String,
    },
    /// A function that has no symbol, known by where it starts.
    Unnamed {
        file_offset: u64,
    },
}

#[derive(Serialize, Deserialize)]
pub(super) struct Place {
    pub(super) function: usize,
    /// Empty if it is the function's.
    pub(super) file: String,
    pub(super) line: u32,
}

/// The files that were named last, with their parsed symbols.
#[derive(Default)]
pub(crate) struct NativeSymbols(VecDeque<(u64, Symbols)>);

impl NativeSymbols {
    pub(crate) fn name(
        &mut self,
        binary: u64,
        file: File,
        file_offsets: &[u64],
        companions: &Companions,
    ) -> Result<Names> {
        let known = self.0.iter().position(|(id, _)| *id == binary).and_then(|index| self.0.remove(index));
        let symbols = known.map_or_else(|| Symbols::open(file, companions), |(_, symbols)| Ok(symbols))?;

        let mut names = Names::default();
        let mut ids = HashMap::default();
        for file_offset in file_offsets {
            let places = symbols.describe(*file_offset).into_iter().map(|(found, file, line)| {
                let is_home = matches!(&found, Found::Named { file: home, .. } if *home == file);
                let function = *ids.entry(found).or_insert_with_key(|found| {
                    names.functions.push(found.clone());
                    names.functions.len() - 1
                });
                Place { function, file: if is_home { String::new() } else { file }, line }
            });
            let places = places.collect();
            names.places.push(places);
        }
        self.0.push_front((binary, symbols));
        self.0.truncate(OPEN_FILES);
        Ok(names)
    }
}

struct Symbols {
    symbolizer: Symbolizer,
    /// With DWARF, and then without: broken DWARF should not cost the symbol table.
    sources: Vec<Source<'static>>,
    segments: Segments,
    functions: Vec<Range<u64>>,
    _files: Vec<File>,
}

impl Symbols {
    fn open(file: File, companions: &Companions) -> Result<Self> {
        let (segments, functions, debug) = with_elf(&file, |elf| {
            Ok((
                Segments::of(elf),
                function_ranges(elf).unwrap_or_default(),
                debug_file::find(elf, companions),
            ))
        })?;
        let file = reopenable(file).context("the parser cannot read it")?;
        let files: Vec<File> =
            debug.and_then(|debug| reopenable(debug).ok()).into_iter().chain([file]).collect();

        let symbolizer = Symbolizer::builder().enable_auto_reload(false).enable_demangling(false).build();
        let stands_alone = |file| with_elf(file, |elf| Ok(debug_file::stands_alone(elf))).unwrap_or(false);
        let sources = (files.iter().flat_map(|file| [(file, true), (file, false)]))
            .filter(|(file, debug_syms)| !debug_syms || stands_alone(file))
            .map(|(file, debug_syms)| Source::Elf(Elf { debug_syms, ..Elf::new(path_of(file)) }))
            .filter(|source| symbolizer.symbolize_single(source, Input::VirtOffset(0)).is_ok())
            .collect();
        Ok(Self { sources, symbolizer, segments, functions, _files: files })
    }

    fn symbol(&self, address: u64) -> Option<Sym<'_>> {
        let found = |source| self.symbolizer.symbolize_single(source, Input::VirtOffset(address)).ok();
        self.sources.iter().find_map(found).and_then(Symbolized::into_sym).filter(|sym| !sym.name.is_empty())
    }

    /// Each function at an offset, outermost first, with the file and line that it has reached.
    fn describe(&self, file_offset: u64) -> Vec<(Found, String, u32)> {
        let Some(address) = self.segments.address(file_offset) else { return Vec::new() };
        let before = &self.functions[..self.functions.partition_point(|function| function.start <= address)];
        let start = before.last().filter(|function| address < function.end).map(|function| function.start);

        // A symbol without a size would claim all that follows it, other functions included.
        let covers = |sym: &Sym| {
            sym.size.is_some() || sym.code_info.is_some() || start.is_none_or(|start| start <= sym.addr)
        };
        let Some(sym) = self.symbol(address).filter(covers) else {
            let file_offset = start.and_then(|start| self.segments.file_offset(start)).unwrap_or(file_offset);
            return vec![(Found::Unnamed { file_offset }, String::new(), 0)];
        };

        let (file, line) = file_and_line(sym.code_info.as_deref());
        // A function's lines may lie in several files. It belongs to the one that it starts in.
        let entry = start.and_then(|start| self.symbol(start)).filter(|entry| entry.name == sym.name);
        let home = entry.map_or_else(|| file.clone(), |entry| file_and_line(entry.code_info.as_deref()).0);
        let inlined = sym.inlined.iter().filter(|call| !call.name.is_empty()).map(|call| {
            let (file, line) = file_and_line(call.code_info.as_ref());
            (Found::Named { name: source_name(&call.name), file: file.clone() }, file, line)
        });
        std::iter::once((Found::Named { name: source_name(&sym.name), file: home }, file, line))
            .chain(inlined)
            .collect()
    }
}

fn file_and_line(info: Option<&CodeInfo>) -> (String, u32) {
    info.map(|info| (info.to_path().to_string_lossy().into_owned(), info.line.unwrap_or(0)))
        .unwrap_or_default()
}

fn path_of(file: &File) -> PathBuf {
    format!("/proc/self/fd/{}", file.as_raw_fd()).into()
}

/// blazesym takes only paths, and opening one checks permissions that a worker may not have.
fn reopenable(file: File) -> io::Result<File> {
    if File::open(path_of(&file)).is_ok() {
        return Ok(file);
    }
    let len = file.metadata()?.len();
    if len > MAX_COPY_BYTES {
        return Err(io::ErrorKind::FileTooLarge.into());
    }
    let copy = File::from(rustix::fs::memfd_create("binary", MemfdFlags::CLOEXEC)?);
    let mut offset = 0;
    while offset < len && rustix::fs::sendfile(&copy, &file, Some(&mut offset), 1 << 24)? > 0 {}
    Ok(copy)
}
