//! OpenTelemetry's thread context (OTEP 4947). It has no frames, but is recognised and attached as a runtime is.

mod process_context;

use object::elf::{ET_EXEC, PT_TLS};
use object::read::elf::{FileHeader, ProgramHeader};
use object::{LittleEndian, Object, ObjectSection, ObjectSymbol, RelocationTarget, SymbolKind};
use profiler_common::arch::ThreadLocal;
use profiler_common::walk::WalkEnd;
use profiler_model::bytes::{pod, until_nul};
use profiler_model::record::RawSample;
use profiler_model::runtime::{Attach, Attached, Build, Instance, LoadedBuild, Runtime, WalkedFrame, Walker};
use profiler_model::{Function, Kind};
use serde::{Deserialize, Serialize};

pub(crate) use self::process_context::attribute_keys;
use super::interface::{Inspector, attached, encode, with_first};
use crate::arch::TLS_MODELS;
use crate::binary::Elf;

const VARIABLE: &[u8] = b"otel_thread_ctx_v1";

pub(super) struct ThreadContext;

/// With the linker's addresses.
#[derive(Serialize, Deserialize)]
struct Details(#[serde(with = "pod")] ThreadLocal);

impl Runtime for ThreadContext {
    fn attach(&self, builds: &[LoadedBuild]) -> Attach {
        with_first(builds, |loaded, Details(variable)| {
            attached(loaded, Walker::ThreadContext(variable.loaded(loaded.bias)), &())
        })
    }

    fn open(&self, _: &Instance) -> Option<Box<dyn Attached>> {
        Some(Box::new(Self))
    }
}

impl Attached for ThreadContext {
    fn merge(&mut self, _: &RawSample, _: &mut Vec<WalkedFrame>, end: WalkEnd) -> WalkEnd {
        end
    }

    fn unknown_function(&self) -> Function {
        Function::default()
    }
}

impl Inspector for ThreadContext {
    fn language(&self) -> Kind {
        Kind::Native
    }

    fn recognise(&self, elf: &Elf, problems: &mut Vec<String>) -> Option<Build> {
        let names = elf.section_by_name(".dynstr")?.data().ok()?;
        memchr::memmem::find(names, VARIABLE)?;
        let symbol = elf.dynamic_symbols().find(|symbol| {
            let name = names.get(symbol.elf_symbol().st_name.get(LittleEndian) as usize..).map(until_nul);
            symbol.kind() == SymbolKind::Tls && !symbol.is_undefined() && name == Some(VARIABLE)
        })?;
        let through_loader = TLS_MODELS.iter().find_map(|&(flags, model)| {
            let (place, _) = elf.dynamic_relocations()?.find(|(_, relocation)| {
                relocation.flags() == flags && relocation.target() == RelocationTarget::Symbol(symbol.index())
            })?;
            Some(ThreadLocal { model, place })
        });
        let Some(variable) = through_loader.or_else(|| in_executable(elf, symbol.address())) else {
            problems
                .push("no relocation leads to its OpenTelemetry thread context, so that is not read".into());
            return None;
        };
        let landmark = elf.section_by_name(".text")?.address();
        Some(Build { landmark, details: encode(&Details(variable)), ..Build::default() })
    }
}

/// There the linker has placed it already.
fn in_executable(elf: &Elf, offset: u64) -> Option<ThreadLocal> {
    (elf.elf_header().e_type(LittleEndian) == ET_EXEC || elf.section_by_name(".interp").is_some())
        .then_some(())?;
    let block = elf.elf_program_headers().iter().find(|header| header.p_type(LittleEndian) == PT_TLS)?;
    ThreadLocal::in_executable(offset, block.p_memsz(LittleEndian), block.p_align(LittleEndian))
}
