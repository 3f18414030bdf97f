//! Going on with a native walk through a VM's code, where each step reads the process.

use profiler_common::memory::{Memory, PageCache};
use profiler_common::native::{NativeWalk, Rule};
use profiler_common::record::Words;
use profiler_common::runtime::{Memories, Vm, VmWalk};
use profiler_common::walk::{Step, WalkEnd};
use profiler_model::record::RawSample;

pub(crate) fn step_through_vm(vm: &Vm, samples: &mut [RawSample], memory: &impl Memory) {
    let mut vm_walk = bytemuck::zeroed_box::<VmWalk>();
    let (mut pages, mut words) = (bytemuck::zeroed_box::<PageCache>(), bytemuck::zeroed_box::<Words>());
    for sample in samples {
        let header = &sample.header;
        let copy = header.copy.pieces(sample.copy());
        let frames = sample.native().len() as u64;
        let mut walk = NativeWalk { registers: header.registers, first_sp: header.first_sp, frames };
        words.len = 0;
        pages.clear();
        vm_walk.start();
        let mut step = Step::Continue;
        while step == Step::Continue && vm.needs_memory_at(walk.registers.pc) {
            let memories = Memories { stack: &copy, pages: &mut pages, rest: memory };
            step = vm_walk.step_native(vm, (&mut walk, Rule::FRAME_POINTER), memories, &mut words);
        }
        sample.extend_native(words.as_slice());
        sample.header.registers = walk.registers;
        sample.header.native_outcome = match step {
            Step::Continue => WalkEnd::NeedsTable,
            Step::End(WalkEnd::UnreadableStack) => WalkEnd::CopyExhausted,
            Step::End(end) => end,
        } as u32;
    }
}
