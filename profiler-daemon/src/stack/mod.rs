//! From the kernel's record of a sample to one whole stack.

mod merge;
mod python;
mod record;

use std::rc::Rc;
use std::sync::Arc;

use bytemuck::Contiguous;
use profiler_common::maps::Session;
use profiler_common::memory::PageCache;
use profiler_common::native::{NativeWalk, Rule};
use profiler_common::record::{NativeFrame, Words};
use profiler_common::walk::{Step, WalkEnd};

use self::merge::{Native, Role};
use self::python::PythonStack;
pub(crate) use self::record::{RawSample, Record};
use crate::binary::{Binary, Tables};
use crate::cursor::until_nul;
use crate::labels::Cgroup;
use crate::process::{AddressSpace, Process, ProcessName};
use crate::runtime::python::CodeCatalog;
use crate::store::ThreadLabel;
use crate::symbolize::{GeneratedCode, Site, Symbolizer};

/// A sample with all that it needs of its process, so that it can wait for a table.
pub(crate) struct Sample {
    pub(crate) raw: RawSample,
    pub(crate) thread: ThreadLabel,
    /// When the daemon got it.
    pub(crate) received_ns: u64,
    space: Rc<AddressSpace>,
    generated: Rc<GeneratedCode>,
    python: PythonStack,
    /// Stands for the innermost native frame: a probe knows which inlined function it is the entry of.
    pub(crate) leaf: Option<Arc<Site>>,
}

impl Sample {
    /// Without a process, only its kernel frames can be trusted.
    pub(crate) fn new(
        mut raw: RawSample,
        process: Option<&Process>,
        cgroup: Cgroup,
        codes: &mut CodeCatalog,
    ) -> Self {
        let unknown;
        let process = match process {
            Some(process) => process,
            None => {
                raw.drop_user_stack(WalkEnd::EventsLost);
                let name = String::from_utf8_lossy(until_nul(&raw.header.thread_name)).into_owned();
                unknown = Process::new(raw.header.pid, ProcessName::new(name));
                &unknown
            }
        };
        let header = &raw.header;
        let thread = ThreadLabel {
            pid: header.pid,
            tid: header.tid,
            process_name: process.name.clone(),
            name: header.thread_name,
            cgroup,
            slice: 0..0,
        };
        Self {
            python: PythonStack::new(&raw, process, codes),
            leaf: None,
            received_ns: crate::clock::monotonic_ns(),
            thread,
            space: process.space.clone(),
            generated: process.generated.clone(),
            raw,
        }
    }

    /// The binary and file offset at which the thread was in user mode.
    pub(crate) fn position(&self) -> Option<(u64, u64)> {
        let address = self.raw.native().first().map_or(self.raw.header.registers.pc, |frame| frame.address);
        let region = self.space.find(address).filter(|_| self.raw.header.first_sp != 0)?;
        Some((region.binary.as_ref()?.id, region.file_offset_of(address)))
    }

    pub(crate) fn has_named_python_leaf(&self) -> bool {
        self.python.has_named_leaf()
    }

    pub(crate) fn session(&self) -> Session {
        Session(self.raw.header.session)
    }
}

pub(crate) struct Stack {
    /// From the leaf.
    pub(crate) sites: Vec<Arc<Site>>,
    pub(crate) end: WalkEnd,
}

pub(crate) struct Assembler {
    pages: Box<PageCache>,
    words: Box<Words>,
    pub(crate) symbolizer: Symbolizer,
}

fn outcome(number: u32) -> WalkEnd {
    WalkEnd::from_integer(number).unwrap_or(WalkEnd::UnreadableStack)
}

fn role(binary: &Binary, file_offset: u64) -> Role {
    match binary.python() {
        Some((build, _)) if build.is_per_call_evaluator(file_offset) => Role::PerCallEvaluator,
        Some(_) => Role::Interpreter,
        None if binary.facts.get().is_some_and(|facts| facts.is_greenlet) => Role::Greenlet,
        None => Role::Other,
    }
}

impl Assembler {
    pub(crate) fn new(symbolizer: Symbolizer) -> Self {
        Self { pages: bytemuck::zeroed_box(), words: bytemuck::zeroed_box(), symbolizer }
    }

    /// `None` if a worker has yet to deliver something and the sample `may_wait`.
    pub(crate) fn assemble(&mut self, sample: &Sample, tables: &Tables, may_wait: bool) -> Option<Stack> {
        let (header, space) = (&sample.raw.header, &*sample.space);
        let mut walked = sample.raw.native();
        let mut native_end = outcome(header.native_outcome);
        self.words.len = 0;
        let is_stale = |frame: &NativeFrame| {
            space.find(frame.address).is_some_and(|region| region.replaced_ns > header.view_ns)
        };
        if let Some(index) = walked.iter().position(is_stale) {
            (walked, native_end) = (&walked[..=index], WalkEnd::CodeReplaced);
        } else if native_end == WalkEnd::NeedsTable {
            native_end = self.finish_walk(sample, tables);
        }
        let frames = || walked.iter().chain(bytemuck::cast_slice::<_, NativeFrame>(self.words.as_slice()));
        let binary_of = |frame: &NativeFrame| {
            space.find(frame.address).and_then(|region| Some((region, region.binary.as_ref()?)))
        };
        let uninspected = || frames().filter_map(binary_of).any(|(_, binary)| binary.facts.get().is_none());
        if may_wait && (native_end == WalkEnd::NeedsTable || uninspected()) {
            return None;
        }

        let symbolizer = &mut self.symbolizer;
        let mut native: Vec<_> = frames()
            .map(|frame| {
                match binary_of(frame)
                    .filter(|(_, binary)| !binary.facts.get().is_some_and(|facts| facts.is_generated))
                {
                    Some((region, binary)) => {
                        binary.sampled_ns.set(header.time_ns);
                        let file_offset = region.file_offset_of(frame.address);
                        Native {
                            frame: symbolizer.native_site(binary, file_offset, header.time_ns),
                            sp: frame.sp,
                            role: role(binary, file_offset),
                        }
                    }
                    None => Native {
                        frame: symbolizer.generated_site(&sample.generated, frame.address),
                        sp: frame.sp,
                        role: Role::Generated,
                    },
                }
            })
            .collect();
        if let Some((leaf, innermost)) = sample.leaf.clone().zip(native.first_mut()) {
            innermost.frame = leaf;
        }
        // All but the first are return addresses.
        let kernel = sample
            .raw
            .kernel()
            .iter()
            .enumerate()
            .map(|(index, address)| address.wrapping_sub(u64::from(index > 0)));
        let mut sites: Vec<_> =
            kernel.map(|address| symbolizer.kernel_site(address, header.time_ns)).collect();
        let end = sample.python.merge_with(&mut native, native_end, &mut sites);
        // A function that is inlined in an evaluator lies above that evaluator's Python frames.
        if let Some(at) =
            sample.leaf.as_ref().and_then(|leaf| sites.iter().position(|site| Arc::ptr_eq(site, leaf)))
        {
            sites[..=at].rotate_right(1);
        }
        if end != WalkEnd::Root {
            sites.push(symbolizer.marker(end));
        }
        Some(Stack { sites, end })
    }

    /// Goes on from where the kernel stopped, over its copy of the stack, into `self.words`.
    fn finish_walk(&mut self, sample: &Sample, tables: &Tables) -> WalkEnd {
        let header = &sample.raw.header;
        let copy = header.copy.pieces(sample.raw.copy());
        let mut walk = NativeWalk {
            registers: header.registers,
            first_sp: header.first_sp,
            frames: sample.raw.native().len() as u64,
        };
        self.pages.clear();
        loop {
            let Some(region) = sample.space.find(walk.address()) else { return WalkEnd::UnknownCode };
            let rule = region.binary.as_ref().map_or(Rule::FRAME_POINTER, |binary| {
                // In use from now on, so that its table is not evicted before this sample has had it.
                binary.sampled_ns.set(crate::clock::monotonic_ns());
                tables.prepare(binary);
                tables.rule(binary, region.file_offset_of(walk.address()))
            });
            match walk.step(rule, &copy, &mut self.pages, &mut self.words) {
                Step::Continue => {}
                Step::End(WalkEnd::UnreadableStack) => return WalkEnd::CopyExhausted,
                Step::End(WalkEnd::NeedsTable) => {
                    self.words.push([walk.address(), walk.registers.sp]);
                    return WalkEnd::NeedsTable;
                }
                Step::End(end) => return end,
            }
        }
    }
}
