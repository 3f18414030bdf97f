use proptest::collection::vec;
use proptest::prelude::*;

use super::*;
use crate::record::{ProcessKey, SampleHeader};
use crate::runtime::{Vm, VmWalk};
use crate::testing::{BASE, Ram, pairs, seeded};

const THREAD_POINTER: u64 = BASE;
const THREAD: u64 = BASE + 0x200;
const BYTECODE: u64 = BASE + 0x1000;
const TOP: u64 = BASE + 0x8000;

/// Procedures are 256 bytes each. Each frame is a procedure, a word in it, and a number of locals.
fn guile_stack(frames: &[(u64, u64, u64)]) -> (Ram, Vm) {
    let mut ram = Ram::new(0x9000);
    ram.put(THREAD_POINTER + 8, &[BASE + 0x100, 1]);
    ram.put(BASE + 0x110, &[BASE + 0x180]);
    ram.put(BASE + 0x180, &[THREAD]);
    ram.put(THREAD + 416, &[THREAD_POINTER]);
    ram.put(THREAD + 96, &[TOP]);
    for procedure in (0..4).map(|index| BYTECODE + index * 256) {
        ram.put(procedure, &[1 | 56 << 32]);
        ram.put_bytes(procedure + 224 + 12, &(-224i32).to_ne_bytes());
    }
    let mut frame = TOP;
    for (procedure, word, locals) in frames.iter().rev() {
        frame -= (3 + locals) * 8;
        ram.put(frame, &[0, BYTECODE + procedure * 256 + word * 4, 3 + locals]);
    }
    ram.put(THREAD + 8, &[BYTECODE, frame, frame]);
    let mut vm = Vm::NONE;
    vm.guile.tls_module = THREAD_POINTER + 16;
    (ram, vm)
}

fn walk_own(ram: &Ram, vm: &Vm, probe: u64) -> (Vec<[u64; 2]>, WalkEnd) {
    let (mut walk, mut out) = (bytemuck::zeroed_box::<VmWalk>(), bytemuck::zeroed_box::<Words>());
    let mut pages = bytemuck::zeroed_box::<PageCache>();
    let mut thread = Thread::default();
    thread.begin(&SampleHeader { probe, ..bytemuck::zeroed() }, &Default::default(), ProcessKey::new(1, 0));
    thread.pointer = THREAD_POINTER;
    let mut step = walk.start_own(vm, &thread, ram, &mut out);
    for _ in 0..VmWalk::MAX_STEPS {
        if let Step::End(end) = step {
            return (pairs(out.as_slice()), end);
        }
        step = walk.step_own(ram, &mut pages, &mut out);
    }
    panic!("the walk does not end");
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn every_scheme_frame_is_found_with_its_procedure(frames in vec((0..4u64, 2..50u64, 0..9u64), 0..200)) {
        let (ram, vm) = guile_stack(&frames);
        let callers = frames.iter().map(|(procedure, word, _)| [0, word * 4].map(|offset| BYTECODE + procedure * 256 + offset));
        let expected: Vec<_> = std::iter::once([BYTECODE | SAVED, 0]).chain(callers).collect();
        prop_assert_eq!(walk_own(&ram, &vm, 1), (expected, WalkEnd::Root));
    }

    #[test]
    fn a_damaged_scheme_stack_ends(frames in vec((0..4u64, 2..50u64, 0..9u64), 1..20), damage in vec((1..60u64, any::<u64>()), 1..5)) {
        let (mut ram, vm) = guile_stack(&frames);
        damage.iter().for_each(|(word, value)| ram.put(TOP - word * 8, &[value >> (value % 64)]));
        prop_assert!(walk_own(&ram, &vm, 0).0.len() <= 80);
    }
}
