//! HotSpot 17: its layout, from the tables that it exports for debuggers.

mod compressed;
mod graalpy;
mod interpreter;
mod names;
mod scopes;
mod tables;

use std::ops::Range;

use profiler_common::memory::Memory;
use profiler_common::record::NativeFrame;
use profiler_common::runtime::hotspot::{HEAPS, Heap, Layout};
use profiler_common::runtime::{Span, Vm};
use profiler_common::walk::WalkEnd;
use serde::{Deserialize, Serialize};

use self::names::Offsets;
use self::tables::{EXPORTS, Tables};
use super::machine::{self, Attach, Peek};
use crate::binary::{Elf, exported};

const SUPPORTED: i32 = 17;

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Build {
    pub(super) landmark: u64,
    /// The linker's addresses of [`EXPORTS`].
    exports: [u64; EXPORTS.len()],
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Instance {
    code: Range<u64>,
    offsets: Box<Offsets>,
}

pub(super) fn recognise(elf: &Elf) -> Option<Build> {
    let [landmark] = exported(elf, ["JNI_CreateJavaVM"]);
    let landmark = landmark?.start;
    let exports: Option<Vec<u64>> =
        exported(elf, EXPORTS).into_iter().map(|export| Some(export?.start)).collect();
    Some(Build { landmark, exports: exports?.try_into().ok()? })
}

impl Build {
    pub(super) fn attach(&self, bias: u64, memory: &impl Memory) -> Attach {
        let Some(tables) = Tables::read(self.exports.map(|export| export.wrapping_add(bias)), memory) else {
            return Attach::NotYet;
        };
        let refuse = || {
            let release = tables
                .field("Abstract_VM_Version", "_s_vm_release")
                .and_then(|at| memory.text(memory.word(at)?));
            Attach::Refused(format!(
                "HotSpot {} is not supported, so it shows native stacks only",
                release.as_deref().unwrap_or("of this version")
            ))
        };
        let major =
            tables.field("Abstract_VM_Version", "_vm_major_version").and_then(|at| memory.get::<i32>(at, 0));
        let (Some(SUPPORTED), Some(mut hotspot), Some(offsets)) =
            (major, frame_layout(&tables), Offsets::of(&tables))
        else {
            return refuse();
        };
        let Some(span) = interpreter::find(&tables, memory) else { return Attach::NotYet };
        let Some(interpreter) = interpreter::read(span, &tables, memory) else { return refuse() };
        let Some(heaps) = heaps(&tables, memory).filter(|heaps| !heaps.is_empty()) else { return refuse() };
        let bounds = || heaps.iter().flat_map(|heap| [heap.memory.start, heap.memory.end]);
        let code = bounds().min().unwrap_or(0)..bounds().max().unwrap_or(0);
        (hotspot.code, hotspot.interpreter) = (Span { start: code.start, end: code.end }, interpreter);
        hotspot.heaps = std::array::from_fn(|index| heaps[index % heaps.len()]);
        let instance = machine::Instance::HotSpot(Instance { code, offsets: offsets.into() });
        Attach::Done(instance, Box::new(Vm { hotspot, ..Vm::NONE }))
    }
}

fn frame_layout(tables: &Tables) -> Option<Layout> {
    let field =
        |class, name| u32::try_from(tables.field(class, name)?).ok().filter(|at| *at < Layout::HEADER_BYTES);
    Some(Layout {
        block_header_bytes: tables.size("HeapBlock")? as u32,
        nmethod_bytes: tables.size("nmethod")? as u32,
        header_size: field("CodeBlob", "_header_size")?,
        code_begin: field("CodeBlob", "_code_begin")?,
        code_end: field("CodeBlob", "_code_end")?,
        frame_size: field("CodeBlob", "_frame_size")?,
        frame_complete: field("CodeBlob", "_frame_complete_offset")?,
        verified_entry: field("nmethod", "_verified_entry_point")?,
        compile_id: field("nmethod", "_compile_id")?,
        deopt_handler: field("CompiledMethod", "_deopt_handler_begin")?,
        deopt_handle_handler: field("CompiledMethod", "_deopt_mh_handler_begin")?,
        original_pc: field("nmethod", "_orig_pc_offset")?,
        ..Vm::NONE.hotspot
    })
}

fn heaps(tables: &Tables, memory: &impl Memory) -> Option<Vec<Heap>> {
    let list = memory.word(tables.field("CodeCache", "_heaps")?)?;
    let len = memory
        .get::<u32>(list, tables.field("GrowableArrayBase", "_len")?)
        .filter(|len| *len as usize <= HEAPS)?;
    let entries = memory.pointer(list, tables.field("GrowableArray<int>", "_data")?)?;
    let heaps = (0..u64::from(len)).map(|index| {
        let heap = memory.pointer(entries, 8 * index)?;
        let bound = |space, name| {
            memory.pointer(
                heap.wrapping_add(tables.field("CodeHeap", space)?),
                tables.field("VirtualSpace", name)?,
            )
        };
        Some(Heap {
            memory: Span {
                start: bound("_memory", "_low_boundary")?,
                end: bound("_memory", "_high_boundary")?,
            },
            segment_map: bound("_segmap", "_low_boundary")?,
            segment_bits: memory.get::<u32>(heap, tables.field("CodeHeap", "_log2_segment_size")?)?.into(),
        })
    });
    heaps.collect()
}

impl Instance {
    /// Before the kernel knew of the machine, it followed frame pointers that Java code does not keep.
    pub(super) fn cut_unwalked(&self, frames: &mut Vec<NativeFrame>, end: WalkEnd) -> WalkEnd {
        let Some(first) = frames.iter().position(|frame| self.code.contains(&frame.address)) else {
            return end;
        };
        frames.truncate(first);
        WalkEnd::InterpreterNotKnown
    }
}
