use proptest::prelude::*;

use super::*;
use crate::record::CodePart;
use crate::testing::{BASE, Ram, seeded};

/// Made up: the real layouts are checked against each interpreter's headers by the daemon's tests.
const LAYOUT: Layout = Layout {
    frame_style: FrameStyle::SHIMS,
    runtime_interpreters: 8,
    interpreter_threads: 8,
    thread_id: 8,
    thread_frame: 16,
    thread_free_frames: 24,
    c_frame_previous: 8,
    frame_code: 8,
    frame_instruction: 16,
    frame_owner: 25,
    frame_is_entry: 24,
    object_type: 8,
    object_length: 16,
    code_name: 16,
    code_file: 16,
    code_line_table: 16,
    code_bytecode: 64,
    bytes_data: 32,
    str_state: 24,
    str_kind_bit: 2,
    str_ascii_data: 32,
    ..bytemuck::zeroed()
};
const THREAD_POINTER: u64 = 0x77;
const CODE_TYPE: u64 = 0xc0de;
const THREAD: u64 = BASE + 0x300;
const CODE: u64 = BASE + 0x400;
const NAME: u64 = BASE + 0x500;
const C_FRAMES: u64 = BASE + 0x600;

const fn frame(index: u64) -> u64 {
    BASE + 0x1000 + index * 32
}

/// An interpreter whose second thread is ours. Each frame is `(caller, owner, is_entry)`, and
/// stands at the instruction whose offset is its index.
fn process(thread_frame: u64, frames: &[(u64, u64, u64)]) -> Ram {
    let mut ram = Ram::new(0x2000);
    ram.put(BASE, &[0, BASE + 0x100, BASE + 0x100]);
    ram.put(BASE + 0x100, &[0, BASE + 0x200]);
    ram.put(BASE + 0x200, &[THREAD, 0x66]);
    ram.put(THREAD, &[0, THREAD_POINTER, thread_frame]);
    ram.put(CODE, &[1, CODE_TYPE, NAME]);
    ram.put(NAME, &[1, 0, 3, 0b110_0100, u64::from_le_bytes(*b"foo\0junk")]);
    for ((caller, owner, is_entry), index) in frames.iter().zip(0..) {
        ram.put(frame(index), &[*caller, CODE, CODE + 64 + index, owner << 8 | is_entry]);
    }
    ram
}

fn start(frame_style: FrameStyle) -> Box<PythonWalk> {
    let mut walk = bytemuck::zeroed_box::<PythonWalk>();
    walk.layout = Layout { frame_style, ..LAYOUT };
    walk.interpreter = Interpreter { runtime: BASE, code_type: CODE_TYPE, ..Interpreter::default() };
    walk.start(THREAD_POINTER, 1);
    walk.skips_builtins = 1;
    walk
}

fn entries(ram: &Ram, walk: &mut PythonWalk) -> (Vec<PythonEntry>, WalkEnd) {
    let (mut pages, mut out) = (bytemuck::zeroed_box::<PageCache>(), bytemuck::zeroed_box::<Words>());
    let end = (0..MAX_STEPS).find_map(|_| match walk.step(ram, &mut pages, &mut out) {
        Step::Continue => None,
        Step::End(end) => Some(end),
    });
    (bytemuck::cast_slice(out.as_slice()).to_vec(), end.unwrap_or(WalkEnd::InterpreterInTransition))
}

/// The frames' indexes and the anchors' addresses.
fn positions(ram: &Ram, style: FrameStyle) -> (Vec<u64>, WalkEnd) {
    let (entries, end) = entries(ram, &mut start(style));
    (entries.iter().map(|entry| entry.position).collect(), end)
}

#[test]
fn shims_anchor_each_evaluators_frames() {
    let ram = process(
        frame(0),
        &[(frame(1), 0, 0), (frame(2), 3, 0), (frame(3), 1, 0), (frame(4), 0, 0), (0, 3, 0)],
    );
    assert_eq!(positions(&ram, FrameStyle::SHIMS), (vec![0, frame(1), 2, 3, frame(4)], WalkEnd::Root));
}

#[test]
fn a_generator_caught_without_its_caller_is_in_transition() {
    assert_eq!(
        positions(&process(frame(0), &[(0, 1, 0)]), FrameStyle::SHIMS).1,
        WalkEnd::InterpreterInTransition
    );
}

#[test]
fn a_cycle_of_a_shim_and_a_plain_frame_is_in_transition() {
    let ram = process(frame(0), &[(frame(3), 0, 0), (frame(2), 3, 0), (frame(1), 0, 0), (frame(1), 0, 0)]);
    let (found, end) = positions(&ram, FrameStyle::SHIMS);
    assert!(end == WalkEnd::InterpreterInTransition && found.len() < 20, "{end:?} after {}", found.len());
}

#[test]
fn a_thread_outside_python_has_a_whole_empty_stack() {
    let mut ram = process(frame(0), &[(0, 3, 0)]);
    ram.put(THREAD + 8, &[0x55]);
    assert_eq!(positions(&ram, FrameStyle::SHIMS), (vec![], WalkEnd::Root));
}

#[test]
fn a_leaf_that_has_returned_is_left_out() {
    let mut ram = process(frame(2), &[(0, 3, 0), (frame(0), 0, 0), (frame(1), 0, 0)]);
    ram.put(THREAD + 24, &[frame(2), frame(9)]);
    assert_eq!(positions(&ram, FrameStyle::SHIMS), (vec![1, frame(0)], WalkEnd::Root));
}

#[test]
fn an_entry_flag_counts_only_if_the_c_frames_agree() {
    let walk = |flagged_owner| {
        let mut ram = process(C_FRAMES, &[(frame(1), flagged_owner, 1), (frame(2), 0, 1), (0, 0, 1)]);
        ram.put(C_FRAMES, &[frame(0), C_FRAMES + 16, frame(2), C_FRAMES + 32, 0, 0]);
        positions(&ram, FrameStyle::ENTRY_FLAGS)
    };
    assert_eq!(walk(1), (vec![0, 1, C_FRAMES, 2, C_FRAMES + 16], WalkEnd::Root));
    assert_eq!(walk(0).1, WalkEnd::InterpreterInTransition);
}

#[test]
fn code_at_a_reused_address_gets_another_id() {
    let id = |name: &[u8; 8]| {
        let mut ram = process(frame(0), &[(frame(1), 0, 0), (0, 3, 0)]);
        ram.put_bytes(NAME + 32, name);
        let mut walk = start(FrameStyle::SHIMS);
        let id = entries(&ram, &mut walk).0[0].code;
        let text = walk.code.locate(&LAYOUT, &ram, CodePart::Name);
        assert_eq!(text.map(|(_, text)| text), Some(Text { address: NAME + 32, bytes: 3, char_width: 1 }));
        id
    };
    assert_eq!(id(b"foo\0junk"), id(b"foo\0JUNK"));
    assert_ne!(id(b"foo\0junk"), id(b"fob\0junk"));
}

/// Whether each walk gives the first one's id. A walk is a function's name, a count of code objects, and a term.
fn are_alike<const N: usize>(
    counting: impl Fn(&mut PythonWalk),
    walks: [(&[u8; 3], u64, u64); N],
) -> [bool; N] {
    let mut walk = start(FrameStyle::SHIMS);
    walk.layout.thread_interpreter = 40;
    counting(&mut walk);
    let ids = walks.map(|(name, count, term)| {
        let mut ram = process(frame(0), &[(frame(1), 0, 0), (0, 3, 0)]);
        ram.put_bytes(NAME + 32, name);
        ram.put(THREAD + 40, &[BASE + 0x100]);
        ram.put(BASE + 0x110, &[count]);
        // The main interpreter is the only one.
        ram.put(BASE + 16, &[BASE + 0x100]);
        walk.start(THREAD_POINTER, 1);
        walk.read_thread_too(term);
        entries(&ram, &mut walk).0[0].code
    });
    ids.map(|id| id == ids[0])
}

#[test]
fn code_is_read_again_only_once_some_has_been_freed_or_made_or_the_term_is_over() {
    let countings: [fn(&mut PythonWalk); 3] = [
        |walk| (walk.layout.interpreter_freed_code, walk.layout.interpreter_id) = (16, 24),
        |walk| (walk.layout.interpreter_made_code, walk.layout.interpreter_id) = (16, 24),
        |walk| walk.interpreter.made_code_distance = 0x110,
    ];
    for counting in countings {
        let walks = [(b"foo", 7, 1), (b"fob", 7, 1), (b"fob", 8, 1), (b"foo", 8, 2), (b"fob", 8, 0)];
        assert_eq!(are_alike(counting, walks), [true, true, false, true, false]);
        assert_eq!(are_alike(counting, [(b"foo", 7, 7), (b"fob", 8, 8)]), [true, false]);
    }
}

#[test]
fn code_is_always_read_without_a_count_or_with_one_that_has_wrapped() {
    assert_eq!(are_alike(|_| {}, [(b"foo", 7, 1), (b"fob", 7, 1)]), [true, false]);
    let counting = |walk: &mut PythonWalk| walk.interpreter.made_code_distance = 0x110;
    assert_eq!(are_alike(counting, [(b"foo", 0, 1), (b"fob", 0, 1)]), [true, false]);
}

#[test]
fn the_gil_leads_to_a_thread_only_while_that_thread_holds_it() {
    const GIL: u64 = BASE + 0x180;
    let walk = |holder, locked| {
        let (mut ram, mut walk) =
            (process(frame(0), &[(frame(1), 0, 0), (0, 3, 0)]), start(FrameStyle::SHIMS));
        (walk.layout.thread_interpreter, walk.layout.interpreter_gil, walk.layout.interpreter_id) =
            (40, 16, 24);
        ram.put(THREAD + 40, &[BASE + 0x100]);
        ram.put(BASE + 0x110, &[GIL]);
        ram.put(GIL, &[holder, locked]);
        walk.read_thread_too(1);
        let (entries, end) = entries(&ram, &mut walk);
        assert_eq!((entries.len(), end, walk.thread.gil), (2, WalkEnd::Root, GIL));
        (walk.thread.has(ThreadFacts::HOLDS_GIL), ram.reads.get())
    };
    let [(ours, fewest), (released, _), (theirs, more)] =
        [walk(THREAD, 1), walk(THREAD, 0), walk(BASE + 0x200, 1)];
    assert_eq!([ours, released, theirs], [true, false, false]);
    assert!(fewest < more, "{fewest} reads, and {more} through the list");
}

#[test]
fn frames_of_one_call_each_need_no_shim() {
    let (entries, end) =
        entries(&process(frame(0), &[(frame(1), 0, 0), (0, 0, 0)]), &mut start(FrameStyle::PER_CALL));
    assert_eq!((entries.len(), end), (2, WalkEnd::Root));
}

#[test]
fn a_frame_whose_code_is_not_resident_stays_with_its_address() {
    let mut ram = process(frame(0), &[(frame(1), 0, 0), (0, 3, 0)]);
    ram.put(frame(0) + 8, &[0x7000_0000]);
    let (entries, end) = entries(&ram, &mut start(FrameStyle::SHIMS));
    assert_eq!((entries[0].code, end), (0x7000_0000, WalkEnd::Root));
}

proptest! {
    #![proptest_config(seeded())]

    /// Mostly each frame lies after its caller, as on a real frame stack.
    #[test]
    fn a_run_of_plain_frames_is_taken_whole_and_hides_no_cycle(oddities in prop::collection::vec((1..100u64, 0..100u64, 0..3u64), 0..4)) {
        let mut frames: Vec<_> = (0..100).map(|index| if index == 0 { (0, 3, 0) } else { (frame(index - 1), 0, 0) }).collect();
        oddities.into_iter().for_each(|(index, caller, owner)| frames[index as usize] = (frame(caller), owner, 0));
        let callers = |index: &u64| (*index != 0).then(|| (frames[*index as usize].0 - frame(0)) / 32);
        let chain: Vec<u64> = std::iter::successors(Some(99), callers).take(101).collect();
        let (found, end) = positions(&process(frame(99), &frames), FrameStyle::SHIMS);
        if chain.len() <= 100 {
            let position = |index: &u64| if *index == 0 { frame(0) } else { *index };
            prop_assert_eq!((found, end), (chain.iter().map(position).collect(), WalkEnd::Root));
        } else {
            prop_assert!(end == WalkEnd::InterpreterInTransition && found.len() < 1000);
        }
    }

    #[test]
    fn only_a_chain_that_ends_at_a_shim_is_whole(frames in prop::collection::vec((0..9u64, 0..4u64), 8)) {
        let frames: Vec<_> = frames.iter().map(|&(caller, owner)| (if caller == 8 { 0 } else { frame(caller) }, owner, 0)).collect();
        let (entries, end) = entries(&process(frame(0), &frames), &mut start(FrameStyle::SHIMS));
        let mut chain = std::iter::successors(Some(frames[0]), |at| (at.0 != 0).then(|| frames[(at.0 - frame(0)) as usize / 32]));
        let last = chain.by_ref().take(9).last().unwrap();
        prop_assert_eq!(end == WalkEnd::Root, last.0 == 0 && last.1 == 3);
        prop_assert!(end != WalkEnd::Truncated && entries.iter().filter(|entry| entry.code != 0).count() < 32);
    }
}

#[test]
fn a_generator_that_threads_share_is_counted_once_for_each_resumption() {
    let mut last = Entered::default();
    // This thread's copy is 1. It is resumed twice, and then three times after another thread has run it.
    let hits = [1, 1, 2, 1, 2, 1, 2, 1].map(|copy| Entered { frame: 8, code: 9, preparation: copy });
    assert_eq!(hits.iter().filter(|hit| !hit.repeats(&mut last)).count(), 5);
}
