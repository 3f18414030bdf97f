//! Naming a Scheme frame from its process's memory.

use foldhash::HashSet;
use profiler_common::memory::{Memory, PAGE_BYTES};
use profiler_common::runtime::VmFrame;
use profiler_common::runtime::guile::{INSTRUMENT_ENTRY, JIT_DATA_START};
use profiler_model::{Function, Kind};

use super::image::Image;
use super::{Library, arch, doubts, splice};
use crate::call::Call;
use crate::memory::{Peek, ProcessMemory};
use crate::runtime::Namer;

const MODULE: &str = "guile";
const KEPT_IMAGE_BYTES: usize = 16 << 20;
/// A primitive's stub and its data take at most this many words.
const STUB_WORDS: u64 = 16;
const MOST_BARREN: usize = 4096;
const SUBR_CALL: u32 = 28;
const MAX_NAME_BYTES: u64 = 4096;
/// How far the JIT's code is searched for a slow path.
const SEARCHED_PAGES: u64 = 16;

pub(super) struct Procedures {
    library: Library,
    images: Vec<Image>,
    /// The pages below which no image was found.
    barren: HashSet<u64>,
}

/// The start of the stub that holds `position`, and its words. A stub's data follows it at once.
fn stub_at(position: u64, memory: &impl Memory) -> Option<(u64, Vec<u32>)> {
    (0..STUB_WORDS).find_map(|back| {
        let start = position.wrapping_sub(4 * back);
        let [opcode, words] = memory.get::<[u32; 2]>(start, 0)?;
        let len = 4 * u64::from(words);
        let is_stub = opcode == INSTRUMENT_ENTRY
            && (back + 1..=STUB_WORDS).contains(&words.into())
            && i64::from(memory.get::<i32>(start, len + JIT_DATA_START)?) == -(len as i64);
        is_stub.then(|| Some((start, bytemuck::pod_collect_to_vec(&memory.bytes(start, len, len)?))))?
    })
}

fn primitive(library: &Library, stub: &[u32], memory: &impl Memory) -> Option<Call> {
    const WIDE: u64 = 0x400;
    let Some(word) = stub.iter().skip(2).find(|word| **word & 0xff == SUBR_CALL) else {
        // As `apply` and `call-with-values`, or a foreign function, whose native frames follow.
        return Some(Call::plumbing("[built-in procedure]", MODULE));
    };
    let symbol = memory.pointer(memory.word(library.primitive_names)?, 8 * u64::from(word >> 8))?;
    let text = memory.pointer(symbol, 8)?;
    let [flags, len] = memory.get::<[u64; 2]>(text, 0)?;
    let width = if flags & WIDE == 0 { 1 } else { 4 };
    let bytes = memory.bytes(text.wrapping_add(16), len.checked_mul(width.into())?, MAX_NAME_BYTES)?;
    let name = profiler_model::bytes::decode_code_points(&bytes, width)?;
    let function = Function { name, module: MODULE.into(), kind: Kind::Scheme.into(), ..Function::default() };
    Some(Call { doubt: Some(doubts::PRIMITIVE), ..Call::new(function, 0) })
}

impl Namer for Procedures {
    fn calls(&mut self, frame: VmFrame, memory: &ProcessMemory) -> Option<Vec<Call>> {
        Some(vec![self.call(frame, memory)?])
    }
}

impl Procedures {
    pub(super) fn new(library: Library) -> Self {
        Self { library, images: Vec::new(), barren: HashSet::default() }
    }

    fn call(&mut self, frame: VmFrame, memory: &impl Memory) -> Option<Call> {
        let (splice::COMPILED, address, saved) = frame.parts() else {
            return self.at(frame.parts().1, memory);
        };
        let mut code = Vec::new();
        let found = (0..SEARCHED_PAGES).find_map(|_| {
            let from = address + code.len() as u64;
            let Some(more) = memory.bytes(from, PAGE_BYTES - from % PAGE_BYTES, PAGE_BYTES) else {
                return Some(None);
            };
            code.extend(more);
            arch::next_saved_position(&code, address)
                .filter(|_| code.len() as u64 >= arch::CALL_BYTES)
                .map(Some)
        });
        if code.is_empty() {
            return None;
        }
        // Its frame is on the stack already, as the caller of the frame that it has pushed.
        if arch::has_pushed_frame(&code, address, |target| memory.get(target, 0)) {
            return Some(Call::plumbing("[calling]", MODULE));
        }
        // Past a procedure's last slow path lies another's code, which then begins after `address`.
        let own = found.flatten().and_then(|(position, saved_at)| {
            let start = self.start_of(position, memory)?;
            let compiled = memory.pointer(start, (4 * i64::from(memory.get::<i32>(start, 4)?)) as u64)?;
            (!(address + 1..=saved_at).contains(&compiled)).then_some(start)
        });
        match own {
            Some(start) if saved == 0 || self.start_of(saved, memory) != own => {
                // Compiled code does not say which line it is at.
                self.at(start, memory).map(|call| Call { line: 0, ..call })
            }
            None if saved == 0 => Some(Call::plumbing("[compiled code]", MODULE)),
            _ => self.at(saved, memory),
        }
    }

    fn at(&mut self, position: u64, memory: &impl Memory) -> Option<Call> {
        match self.known(position).is_none().then(|| stub_at(position, memory)).flatten() {
            Some((_, stub)) => primitive(&self.library, &stub, memory),
            None => self.image(position, memory)?.call(position),
        }
    }

    fn start_of(&mut self, position: u64, memory: &impl Memory) -> Option<u64> {
        let stub = self.known(position).is_none().then(|| stub_at(position, memory)).flatten();
        stub.map(|(start, _)| start)
            .or_else(|| Some(self.image(position, memory)?.procedure_at(position)?.start))
    }

    fn known(&self, position: u64) -> Option<&Image> {
        self.images.iter().find(|image| image.text.contains(&position))
    }

    fn image(&mut self, position: u64, memory: &impl Memory) -> Option<&Image> {
        if self.known(position).is_none() && !self.barren.contains(&(position / PAGE_BYTES)) {
            if self.images.iter().map(Image::bytes).sum::<usize>() > KEPT_IMAGE_BYTES {
                self.images.clear();
            }
            if self.barren.len() > MOST_BARREN {
                self.barren.clear();
            }
            let image = Image::around(position, memory);
            self.barren.extend(image.is_none().then_some(position / PAGE_BYTES));
            self.images.extend(image);
        }
        self.known(position)
    }
}
