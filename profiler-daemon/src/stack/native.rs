//! A sample's native frames, with those of its virtual machine among them.

use std::time::{Duration, Instant};

use profiler_common::native::{NativeWalk, Rule};
use profiler_common::record::NativeFrame;
use profiler_common::runtime::{Memories, VmFrame};
use profiler_common::walk::{Step, WalkEnd};

use super::memo::SiteNumber;
use super::merge::{Native, Role};
use super::{Assembler, Sample, outcome};
use crate::binary::{Binary, Tables};

/// A walk through a machine's code reads its process, whose pages may be slow.
const LONGEST_WALK: Duration = Duration::from_millis(200);

fn role(binary: &Binary, file_offset: u64) -> Role {
    match binary.python() {
        Some((build, _)) if build.is_per_call_evaluator(file_offset) => Role::PerCallEvaluator,
        Some(_) => Role::Interpreter,
        None if binary.facts.get().is_some_and(|facts| facts.is_greenlet) => Role::Greenlet,
        None => Role::Other,
    }
}

impl Assembler {
    /// Fills `self.native`, and says how it ends. As for `assemble`.
    pub(super) fn resolve_native(
        &mut self,
        sample: &Sample,
        tables: &Tables,
        may_wait: bool,
    ) -> Option<WalkEnd> {
        let (header, space) = (&sample.raw.header, &*sample.space);
        let mut end = outcome(header.native_outcome);
        sample.raw.native().clone_into(&mut self.frames);
        let is_stale = |frame: &NativeFrame| {
            space.find(frame.address).is_some_and(|region| region.replaced_ns > header.view_ns)
        };
        if space.replaced_ns > header.view_ns
            && let Some(index) = self.frames.iter().position(is_stale)
        {
            self.frames.truncate(index + 1);
            end = WalkEnd::CodeReplaced;
        } else if end == WalkEnd::NeedsTable {
            end = self.finish_walk(sample, tables);
            self.frames.extend_from_slice(bytemuck::cast_slice(self.words.as_slice()));
        }
        if may_wait && end == WalkEnd::NeedsTable {
            return None;
        }
        if let Some(code) = sample.machine.code().filter(|_| end != WalkEnd::StackNotTaken) {
            let own = (sample.raw.machine(), outcome(header.machine_outcome));
            end = code.instance().splice(own, (&mut self.frames, end), space);
        }

        self.native.clear();
        for index in 0..self.frames.len() {
            let NativeFrame { address, sp } = self.frames[index];
            let resolved = match self.memo.native.get(&(space.id, address)) {
                Some(known) => Native { sp, ..*known },
                None => self.resolve_frame(sample, self.frames[index], may_wait)?,
            };
            self.native.push(resolved);
        }
        Some(end)
    }

    fn resolve_frame(
        &mut self,
        sample: &Sample,
        NativeFrame { address, sp }: NativeFrame,
        may_wait: bool,
    ) -> Option<Native<SiteNumber>> {
        let (Self { memo, symbolizer, native, .. }, space, time_ns) =
            (self, &sample.space, sample.raw.header.time_ns);
        if let Some((frame, code)) = VmFrame::among_native([address, sp]).zip(sample.machine.code()) {
            let new = || memo.sites.add(symbolizer.machine_site(code, frame, time_ns));
            let frame = *memo.machine.entry((code.id(), frame)).or_insert_with(new);
            let sp = native.last().map_or(0, |callee| callee.sp);
            return Some(Native { frame, as_evaluator: frame, sp, role: Role::Other });
        }
        let file = space
            .find(address)
            .and_then(|region| Some((region.binary.as_ref()?, region.file_offset_of(address))));
        let file = file.filter(|(binary, _)| !binary.facts.get().is_some_and(|facts| facts.is_generated));
        let Some((binary, file_offset)) = file else {
            let frame = memo.sites.add(symbolizer.generated_site(&sample.generated, address));
            return Some(Native { frame, as_evaluator: frame, sp, role: Role::Generated });
        };
        let is_inspected = binary.facts.get().is_some();
        if may_wait && !is_inspected {
            return None;
        }
        binary.sampled_ns.set(time_ns);
        let frame = memo.sites.add(symbolizer.native_site(binary, file_offset, time_ns));
        let as_evaluator = (binary.evaluator_offset())
            .map_or(frame, |entry| memo.sites.add(symbolizer.function_site(binary, entry, time_ns)));
        let resolved = Native { frame, as_evaluator, sp, role: role(binary, file_offset) };
        memo.native.extend(is_inspected.then_some(((space.id, address), resolved)));
        Some(resolved)
    }

    /// Goes on from where the kernel stopped, over its copy of the stack, into `self.words`.
    fn finish_walk(&mut self, sample: &Sample, tables: &Tables) -> WalkEnd {
        let header = &sample.raw.header;
        let (copy, rest) =
            (header.copy.pieces(sample.raw.copy()), sample.machine.code().map(|code| code.memory()));
        let mut walk = NativeWalk {
            registers: header.registers,
            first_sp: header.first_sp,
            frames: sample.raw.native().len() as u64,
        };
        self.words.len = 0;
        self.pages.clear();
        self.machine.start();
        let deadline = Instant::now() + LONGEST_WALK;
        loop {
            let Some(region) = sample.space.find(walk.address()) else { return WalkEnd::UnknownCode };
            let rule = match &region.binary {
                None if sample.machine.is_starting() => return WalkEnd::InterpreterNotKnown,
                None => Rule::FRAME_POINTER,
                Some(binary) => {
                    // In use from now on, so that its table is not evicted before this sample has had it.
                    binary.sampled_ns.set(crate::clock::monotonic_ns());
                    tables.prepare(binary);
                    tables.rule(binary, region.file_offset_of(walk.address()))
                }
            };
            let step = match rest {
                None => walk.step(rule, &copy, &mut self.pages, &mut self.words),
                Some(_) if deadline < Instant::now() => return WalkEnd::CopyExhausted,
                Some(rest) => {
                    let memories = Memories { stack: &copy, pages: &mut self.pages, rest };
                    self.machine.step_native(
                        sample.machine.layout(),
                        (&mut walk, rule),
                        memories,
                        &mut self.words,
                    )
                }
            };
            match step {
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
