//! The virtual machines, each with a folder here and a walker in `profiler_common::runtime`. A machine is known
//! at three levels: a [`Build`] for a binary, an [`Instance`] for a process, and a [`Namer`] in a worker.

use profiler_common::memory::Memory;
use profiler_common::probe::ProbeKind;
use profiler_common::record::NativeFrame;
use profiler_common::runtime::{Vm, VmFrame};
use profiler_common::walk::WalkEnd;
use profiler_report::{Function, Kind};
use serde::{Deserialize, Serialize};

use super::{guile, hotspot};
use crate::binary::Elf;
use crate::process::AddressSpace;
use crate::symbolize::{Call, Stage};

#[derive(Clone, Serialize, Deserialize)]
pub(crate) enum Build {
    Guile(guile::Build),
    HotSpot(hotspot::Build),
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) enum Instance {
    Guile(guile::Build),
    HotSpot(hotspot::Instance),
}

pub(crate) enum Attach {
    Done(Instance, Box<Vm>),
    NotYet,
    /// It completes a sentence about the binary.
    Refused(String),
}

/// What a sample has of the machine's own stack, and how that ends.
pub(crate) type OwnStack<'a> = (&'a [[u64; 2]], WalkEnd);

/// Why a function's count of calls may be too low.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(crate) enum Doubt {
    Inlined,
    /// It does not hold for one that was seen to recur, which the compiler never inlines.
    Small,
    Loop,
    Primitive,
    Evaluated,
    Unnamed,
}

impl Doubt {
    pub(crate) fn reason(self) -> &'static str {
        match self {
            Self::Inlined => "the compiler has inlined some of its calls: compile with guild compile -O0",
            Self::Small => {
                "it is small enough to have been inlined without a trace: the count is right if it was compiled with -O0, or is a top-level definition outside a declarative module"
            }
            Self::Loop => "a recursion may have become a loop: compile with guild compile -O0",
            Self::Primitive => {
                "the compiler turns the calls of many primitives into instructions, which are not counted"
            }
            Self::Evaluated => "these are the evaluator's steps, and not calls of the source: compile it",
            Self::Unnamed => "its names could not be read from the process",
        }
    }
}

/// The error says why a machine's binary gets native stacks only. This runs in a worker.
pub(crate) fn recognise(elf: &Elf) -> Option<Result<Build, String>> {
    let guile = || Some(guile::recognise(elf)?.map(Build::Guile));
    guile().or_else(|| Some(Ok(Build::HotSpot(hotspot::recognise(elf)?))))
}

impl Build {
    /// One of the linker's addresses in its code.
    pub(crate) fn landmark(&self) -> u64 {
        match self {
            Self::Guile(build) => build.landmark(),
            Self::HotSpot(build) => build.landmark,
        }
    }

    /// Whether the mixed view hides the binary. HotSpot's has threads of its own, to collect and compile.
    pub(crate) fn is_plumbing(&self) -> bool {
        matches!(self, Self::Guile(_))
    }

    /// `bias` is what the loader added to the linker's addresses.
    pub(crate) fn attach(&self, bias: u64, memory: &impl Memory) -> Attach {
        match self {
            Self::Guile(build) => build.attach(bias),
            Self::HotSpot(build) => build.attach(bias, memory),
        }
    }

    /// Where a probe sees each of its functions start.
    pub(crate) fn entry_sites(&self, elf: &Elf) -> Vec<(u64, ProbeKind)> {
        match self {
            Self::Guile(build) => build.entry_sites(elf).map(|site| (site, ProbeKind::Enter)).collect(),
            Self::HotSpot(_) => Vec::new(),
        }
    }
}

impl Instance {
    /// Puts the machine's frames among the native ones, which run from the leaf. Returns how they end.
    pub(crate) fn splice(
        &self,
        own: OwnStack,
        (frames, end): (&mut Vec<NativeFrame>, WalkEnd),
        space: &AddressSpace,
    ) -> WalkEnd {
        match self {
            Self::Guile(build) => {
                let is_generated =
                    |address| space.find(address).is_some_and(|region| region.binary.is_none());
                build.splice(own, (frames, end), is_generated)
            }
            Self::HotSpot(instance) => instance.cut_unwalked(frames, end),
        }
    }

    /// Whether a frame may come to mean another function, once code has been unloaded.
    pub(crate) fn is_perishable(&self, frame: VmFrame) -> bool {
        matches!(self, Self::HotSpot(_)) && frame.parts().0 == profiler_common::runtime::hotspot::INTERPRETED
    }

    /// Why the counts of all its functions may be too low.
    pub(crate) fn doubt(&self, memory: &impl Memory) -> Option<(Kind, &'static str)> {
        match self {
            Self::Guile(build) => build.is_jit_on(memory).then_some((Kind::Scheme, guile::JIT_IS_ON)),
            Self::HotSpot(_) => None,
        }
    }

    /// What a frame is shown as if its names cannot be read.
    pub(crate) fn unknown_function(&self) -> Function {
        let (name, kind) = match self {
            Self::Guile(_) => ("[unknown Scheme procedure]", Kind::Scheme),
            Self::HotSpot(_) => ("[unknown Java method]", Kind::Java),
        };
        Function { name: name.into(), kind: kind.into(), ..Function::default() }
    }
}

/// What a worker keeps about one process.
#[derive(Default)]
pub(crate) struct Namer {
    guile: guile::Namer,
}

impl Namer {
    /// Outermost first.
    pub(crate) fn calls(&mut self, instance: &Instance, frame: VmFrame, memory: &impl Memory) -> Vec<Call> {
        let calls = match instance {
            Instance::Guile(build) => self.guile.call(build, frame, memory).map(|call| vec![call]),
            Instance::HotSpot(instance) => instance.calls(frame, memory),
        };
        calls.unwrap_or_else(|| {
            vec![Call { doubt: Some(Doubt::Unnamed), ..call(instance.unknown_function(), 0) }]
        })
    }
}

pub(super) fn call(function: Function, line: u32) -> Call {
    Call {
        function,
        stage: Stage::Body,
        file: String::new(),
        line,
        counting: Default::default(),
        doubt: None,
    }
}

/// A frame that the mixed view hides.
pub(super) fn plumbing(name: &str, module: &str) -> Call {
    let (name, module) = (name.into(), module.into());
    call(Function { name, module, kind: Kind::Native.into(), plumbing: true, ..Function::default() }, 0)
}

pub(super) fn as_native(VmFrame([address, sp]): VmFrame) -> NativeFrame {
    NativeFrame { address, sp }
}

/// Reading values and texts.
pub(super) trait Peek: Memory {
    fn get<T: bytemuck::Pod>(&self, base: u64, offset: u64) -> Option<T> {
        let mut value = T::zeroed();
        self.read(base.wrapping_add(offset), bytemuck::bytes_of_mut(&mut value)).then_some(value)
    }

    fn pointer(&self, base: u64, offset: u64) -> Option<u64> {
        self.get(base, offset)
    }

    /// `None` if `len` is over `most`.
    fn bytes(&self, address: u64, len: u64, most: u64) -> Option<Vec<u8>> {
        let mut bytes = vec![0; Some(len).filter(|len| *len <= most)? as usize];
        self.read(address, &mut bytes).then_some(bytes)
    }

    /// Up to a NUL, or to 200 bytes.
    fn text(&self, address: u64) -> Option<String> {
        let bytes = (0..200).map(|index| self.get::<u8>(address, index)).take_while(|byte| *byte != Some(0));
        Some(String::from_utf8_lossy(&bytes.collect::<Option<Vec<u8>>>()?).into())
    }
}

impl<M: Memory> Peek for M {}
