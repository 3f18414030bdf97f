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
use object::{Object, ObjectSection};
use profiler_report::{Function, Kind};
use rustix::fs::MemfdFlags;
use serde::{Deserialize, Serialize};

use super::demangle::source_name;
use super::{Stage, debug_file};
use crate::binary::{GoTable, Segments, function_ranges, with_elf};
use crate::runtime::machine::Doubt;
use crate::runtime::{CompiledModule, compiled_module};
use crate::worker::Companions;

const OPEN_FILES: usize = 32;
/// The largest file that is copied because only its owner may open it.
const MAX_COPY_BYTES: u64 = 512 << 20;
/// For the copies of the files before the last.
const KEPT_COPY_BYTES: u64 = 32 << 20;

/// A function at an address, and how far it has got.
#[derive(Clone)]
pub(crate) struct Call {
    pub(crate) function: Function,
    pub(crate) stage: Stage,
    pub(crate) file: String,
    pub(crate) line: u32,
    pub(crate) counting: Counting,
    pub(crate) doubt: Option<Doubt>,
}

/// What counting a function's calls needs to know of the machine function that a frame lies in.
#[derive(Clone, Copy, Default)]
pub(crate) struct Counting {
    /// Of one source function's machine functions, those of the highest rank are counted.
    pub(crate) rank: u8,
    pub(crate) has_dwarf: bool,
    /// It is only ever called through a pointer.
    pub(crate) is_never_inlined: bool,
    /// Its calls are followed by a check for errors, so none can become a jump.
    pub(crate) checks_its_calls: bool,
}

#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Names {
    pub(super) functions: Vec<Function>,
    /// For each address, its function and then the calls inlined into that.
    pub(super) places: Vec<Vec<Place>>,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Place {
    pub(super) function: usize,
    pub(super) stage: Stage,
    /// Empty if it is the function's.
    pub(super) file: String,
    pub(super) line: u32,
    pub(super) doubt: Option<Doubt>,
}

impl Names {
    pub(super) fn of(addresses: impl Iterator<Item = Vec<Call>>) -> Self {
        let (mut functions, mut ids) = (Vec::new(), HashMap::default());
        let mut place = |Call { function, stage, file, line, doubt, .. }| {
            let file = if file == function.file { String::new() } else { file };
            let function = *ids.entry(function).or_insert_with_key(|function| {
                functions.push(function.clone());
                functions.len() - 1
            });
            Place { function, stage, file, line, doubt }
        };
        let places = addresses.map(|calls| calls.into_iter().map(&mut place).collect()).collect();
        Self { functions, places }
    }
}

/// A function that has no symbol, known by where it starts.
pub(super) fn unnamed(module: &str, file_offset: u64) -> Function {
    Function {
        name: format!("{module}+{file_offset:#x}"),
        module: module.into(),
        kind: Kind::Native.into(),
        ..Function::default()
    }
}

/// The files that were named last, with their parsed symbols.
#[derive(Default)]
pub(crate) struct NativeSymbols(VecDeque<(u64, Symbols)>);

impl NativeSymbols {
    pub(crate) fn name(
        &mut self,
        binary: u64,
        module: &str,
        file: File,
        file_offsets: &[u64],
        companions: &Companions,
    ) -> Result<Names> {
        let known = self.0.iter().position(|(id, _)| *id == binary).and_then(|index| self.0.remove(index));
        let mut symbols =
            known.map_or_else(|| Symbols::open(file, companions), |(_, symbols)| Ok(symbols))?;

        let names = Names::of(file_offsets.iter().map(|offset| symbols.calls(module, *offset, companions)));
        let mut copied_bytes = 0;
        self.0.retain(|(_, older)| {
            copied_bytes += older.copied_bytes;
            older.copied_bytes == 0 || copied_bytes <= KEPT_COPY_BYTES
        });
        self.0.push_front((binary, symbols));
        self.0.truncate(OPEN_FILES);
        Ok(names)
    }
}

pub(crate) struct Symbols {
    symbolizer: Symbolizer,
    /// With DWARF, and then without: broken DWARF should not cost the symbol table.
    sources: Vec<Source<'static>>,
    pub(crate) segments: Segments,
    functions: Vec<Range<u64>>,
    compiled: Option<Box<dyn CompiledModule>>,
    go: Option<GoTable>,
    sections: Vec<Range<u64>>,
    copied_bytes: u64,
    /// Its debug file if it has one, and then itself.
    pub(crate) files: Vec<File>,
}

impl Symbols {
    pub(crate) fn open(file: File, companions: &Companions) -> Result<Self> {
        let (segments, functions, compiled, go, sections, debug) = with_elf(&file, |elf| {
            Ok((
                Segments::of(elf),
                function_ranges(elf).unwrap_or_default(),
                compiled_module(elf),
                GoTable::of(elf),
                elf.sections()
                    .map(|section| section.address()..section.address().saturating_add(section.size()))
                    .collect(),
                debug_file::find(elf, companions),
            ))
        })?;
        let file = reopenable(file).context("the parser cannot read it")?;
        let files: Vec<File> =
            debug.and_then(|debug| reopenable(debug).ok()).into_iter().chain([file]).collect();

        let copies = files.iter().filter(|file| rustix::fs::fcntl_get_seals(file).is_ok());
        let copied_bytes = copies.filter_map(|copy| Some(copy.metadata().ok()?.len())).sum();
        let symbolizer = Symbolizer::builder().enable_auto_reload(false).enable_demangling(false).build();
        let stands_alone = |file| with_elf(file, |elf| Ok(debug_file::stands_alone(elf))).unwrap_or(false);
        let sources = (files.iter().flat_map(|file| [(file, true), (file, false)]))
            .filter(|(file, debug_syms)| !debug_syms || stands_alone(file))
            .map(|(file, debug_syms)| Source::Elf(Elf { debug_syms, ..Elf::new(path_of(file)) }))
            .filter(|source| symbolizer.symbolize_single(source, Input::VirtOffset(0)).is_ok())
            .collect();
        Ok(Self { sources, symbolizer, segments, functions, compiled, go, sections, copied_bytes, files })
    }

    fn symbol(&self, address: u64) -> Option<Sym<'_>> {
        let found = |source| self.symbolizer.symbolize_single(source, Input::VirtOffset(address)).ok();
        self.sources.iter().find_map(found).and_then(Symbolized::into_sym).filter(|sym| !sym.name.is_empty())
    }

    /// Outermost first.
    pub(crate) fn calls(&mut self, module: &str, file_offset: u64, companions: &Companions) -> Vec<Call> {
        let Some(address) = self.segments.address(file_offset) else { return Vec::new() };
        let mut calls = self.native_calls(module, address, file_offset);
        if let Some(compiled) = &mut self.compiled {
            compiled.rename(address, &mut calls, companions);
        }
        calls
    }

    fn native_calls(&self, module: &str, address: u64, file_offset: u64) -> Vec<Call> {
        let before = &self.functions[..self.functions.partition_point(|function| function.start <= address)];
        let start = before.last().filter(|function| address < function.end).map(|function| function.start);

        // A symbol without a size would claim all that follows it, other functions included.
        let covers = |sym: &Sym| {
            let mut sections =
                self.sections.iter().filter(|section| section.start != 0 && section.contains(&address));
            let first = start.or_else(|| sections.next().map(|section| section.start));
            sym.size.is_some() || sym.code_info.is_some() || first.is_none_or(|first| first <= sym.addr)
        };
        let sym = self.symbol(address).filter(covers);
        // DWARF knows inlined calls too.
        let go = self.go.as_ref().and_then(|go| go.place(address));
        let is_go = go.is_some();
        if let Some(place) = go.filter(|_| sym.as_ref().is_none_or(|sym| sym.code_info.is_none())) {
            let function = Function { name: place.name, file: place.home, ..unnamed(module, file_offset) };
            return vec![Call {
                doubt: None,
                function,
                stage: Stage::Body,
                file: place.file,
                line: place.line,
                counting: Counting::default(),
            }];
        }
        let Some(sym) = sym else {
            let file_offset = start.and_then(|start| self.segments.file_offset(start)).unwrap_or(file_offset);
            return vec![Call {
                doubt: None,
                function: unnamed(module, file_offset),
                stage: Stage::Body,
                file: String::new(),
                line: 0,
                counting: Counting::default(),
            }];
        };

        let (file, line) = file_and_line(sym.code_info.as_deref());
        // A function's lines may lie in several files. It belongs to the one that it starts in.
        let entry = start.and_then(|start| self.symbol(start)).filter(|entry| entry.name == sym.name);
        let first_line = entry.as_ref().map_or(0, |entry| file_and_line(entry.code_info.as_deref()).1);
        let home = entry.map_or_else(|| file.clone(), |entry| file_and_line(entry.code_info.as_deref()).0);
        let call = |symbol: &str, home: String, (file, line)| {
            // Go has no clones, and `main.cold` is a name like any other.
            let name = if is_go { symbol.trim_end_matches(".abi0").into() } else { source_name(symbol) };
            let (name, stage) = name
                .split_once(".part.")
                .filter(|_| !is_go)
                .map_or((&*name, Stage::Body), |(name, _)| (name, Stage::Part));
            let function = Function {
                name: name.into(),
                module: module.into(),
                file: home,
                kind: Kind::Native.into(),
                ..Function::default()
            };
            Call {
                doubt: None,
                function,
                stage,
                file,
                line,
                counting: Counting { has_dwarf: line != 0, ..Counting::default() },
            }
        };
        let inlined = sym.inlined.iter().filter(|inlined| !inlined.name.is_empty()).map(|inlined| {
            let place = file_and_line(inlined.code_info.as_ref());
            call(&inlined.name, place.0.clone(), place)
        });
        let mut calls: Vec<Call> =
            std::iter::once(call(&sym.name, home, (file, line))).chain(inlined).collect();
        // gcc splits a function, inlines the piece back, and records that as a call from the first line.
        if let [outer, inner, ..] = &mut calls[..]
            && outer.function.name == inner.function.name
            && outer.line <= first_line
        {
            inner.stage = Stage::Part;
        }
        calls
    }
}

fn file_and_line(info: Option<&CodeInfo>) -> (String, u32) {
    let place = info.map(|info| (info.to_path().to_string_lossy().into_owned(), info.line.unwrap_or(0)));
    place.filter(|(file, _)| file.len() <= libc::PATH_MAX as usize).unwrap_or_default()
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
    crate::worker::set_aside(len)?;
    let copy = File::from(rustix::fs::memfd_create("binary", MemfdFlags::CLOEXEC)?);
    let mut offset = 0;
    while offset < len && rustix::fs::sendfile(&copy, &file, Some(&mut offset), 1 << 24)? > 0 {}
    Ok(copy)
}
