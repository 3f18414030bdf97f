use std::cell::RefCell;
use std::collections::HashMap;

use proptest::prelude::*;

use super::*;
use crate::testing::{BASE, Ram, seeded};

const LAYOUT: Layout = Layout {
    frame_style: FrameStyle::SHIMS,
    minor_version: 13,
    frame_code: 8,
    frame_instruction: 16,
    frame_owner: 24,
    object_type: 8,
    code_version: 16,
    code_first_resume: 24,
    code_bytecode: 32,
    ..bytemuck::zeroed()
};
const CODE_TYPE: u64 = 0xc0de;
/// Where a frame stands: before its `RESUME`, at it, and at a call.
const POSITIONS: [u64; 3] = [0, 2, 4];
const CODES: u64 = 3;

#[derive(Default)]
struct Known(RefCell<HashMap<u32, KnownFrame>>);

impl KnownFrames for Known {
    fn get(&self, slot: u32) -> KnownFrame {
        self.0.borrow().get(&slot).copied().unwrap_or_default()
    }

    fn set(&self, slot: u32, frame: KnownFrame) {
        self.0.borrow_mut().insert(slot, frame);
    }
}

#[derive(Clone, Copy, Debug)]
struct Call {
    code: u64,
    is_generator: bool,
    is_from_c: bool,
    /// If not, it is a function that has yet to start, or a generator that delegates a `throw`.
    is_probed: bool,
}

/// One thread, whose frames' addresses are soon used again.
struct Thread {
    ram: Ram,
    stack: Vec<(u64, Call)>,
    known: Known,
    python: Box<PythonWalk>,
    walk: CallWalk,
    words: Box<Words>,
}

const fn code_address(code: u64) -> u64 {
    BASE + 256 * (code + 1)
}

impl Thread {
    fn new() -> Self {
        let (mut ram, mut python) = (Ram::new(0x2_0000), bytemuck::zeroed_box::<PythonWalk>());
        for code in 0..CODES {
            let bytecode = u64::from_le_bytes([1, 0, ResumeOpcodes::of(13).plain, 0, 2, 0, 0, 0]);
            ram.put(code_address(code), &[1, CODE_TYPE, code + 1, 1, bytecode]);
        }
        (python.layout, python.interpreter.code_type) = (LAYOUT, CODE_TYPE);
        let mut walk: CallWalk = bytemuck::zeroed();
        walk.context = CallContext { process: 7, root_key: 1, ..CallContext::default() };
        Self { ram, stack: Vec::new(), known: Known::default(), python, walk, words: bytemuck::zeroed_box() }
    }

    fn link(&mut self, call: Call) -> u64 {
        let is_free = |address: &u64| self.stack.iter().all(|(other, _)| other != address);
        let first = if call.is_generator { BASE + 0x1_0000 } else { BASE + 0x1000 };
        let address = (first..).step_by(128).find(is_free).unwrap();
        let mut previous = self.stack.last().map_or(0, |(caller, _)| *caller);
        // Only C calls a frame from one that is not running.
        let is_caller_running = self.stack.last().is_some_and(|(_, caller)| caller.is_probed);
        if call.is_from_c || !is_caller_running {
            self.ram.put(address + 64, &[previous, 0, 0, OWNED_BY_EVALUATOR.into()]);
            previous = address + 64;
        }
        let position = POSITIONS[if call.is_probed { 2 } else { call.is_generator.into() }];
        let code = code_address(call.code);
        self.ram.put(address, &[previous, code, code + 32 + position, call.is_generator.into()]);
        self.stack.push((address, call));
        address
    }

    /// The leaf's key, if it follows from its caller's.
    fn hit(&mut self, frame: u64) -> Option<u64> {
        self.walk.start(&mut self.python, 0, frame);
        while self.walk.step(&mut self.python, &self.ram, &self.known) {}
        self.walk.note_leaf(&self.known)
    }

    /// The key as a walk to the root gives it.
    fn walk_to_root(&mut self, known: &Known) -> u64 {
        self.words.len = 0;
        for (_, call) in self.stack.iter().rev() {
            let id = self.python.code.identify(
                &LAYOUT,
                &self.python.interpreter,
                &self.ram,
                code_address(call.code),
            );
            self.words.push([id.unwrap(), 0]);
        }
        self.walk.start_fold(&self.words);
        while self.walk.fold(&self.words) {}
        self.walk.learn_from_fold(known)
    }
}

fn calls() -> impl Strategy<Value = Call> {
    (0..CODES, any::<[bool; 2]>(), prop::bool::weighted(0.7)).prop_map(
        |(code, [is_generator, is_from_c], is_probed)| Call { code, is_generator, is_from_c, is_probed },
    )
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn a_key_is_that_of_the_whole_stack(steps in prop::collection::vec((calls(), 0..3usize, prop::bool::weighted(0.03)), 1..200)) {
        let (mut thread, mut stacks) = (Thread::new(), HashMap::new());
        for (call, returns, forgets) in steps {
            thread.stack.truncate(thread.stack.len().saturating_sub(returns));
            thread.walk.context.epoch += u64::from(forgets);
            let frame = thread.link(call);
            if call.is_probed {
                let quick = thread.hit(frame);
                let known = if quick.is_some() { Known::default() } else { std::mem::take(&mut thread.known) };
                let key = thread.walk_to_root(&known);
                match quick {
                    Some(quick) => prop_assert_eq!(quick, key),
                    None => thread.known = known,
                }
                let codes: Vec<u64> = thread.stack.iter().map(|(_, call)| call.code).collect();
                prop_assert_eq!(&*stacks.entry(key).or_insert_with(|| codes.clone()), &codes);
            }
        }
    }
}

#[test]
fn a_hit_reads_as_much_at_any_depth_once_its_caller_is_known() {
    let call = Call { code: 0, is_generator: false, is_from_c: false, is_probed: true };
    let reads = [1, 400].map(|depth| {
        let mut thread = Thread::new();
        // These were entered before the probes went in.
        let frame = (0..=depth).map(|_| thread.link(call)).last().unwrap();
        assert_eq!(thread.hit(frame), None);
        let known = Known::default();
        let key = thread.walk_to_root(&known);
        thread.known = known;
        thread.ram.reads.set(0);
        assert_eq!(thread.hit(frame), Some(key));
        thread.ram.reads.get()
    });
    assert_eq!(reads, [3, 3]);
}
