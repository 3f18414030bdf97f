use proptest::collection::vec;
use proptest::prelude::*;

use crate::native::*;
use crate::testing::{BASE, Ram, seeded};

/// The addresses on the stack, and how the walk ended.
fn walk(ram: &Ram, registers: Registers, rule: impl Fn(u64) -> Rule) -> (Vec<u64>, WalkEnd) {
    let mut walk = NativeWalk { registers, first_sp: BASE + 0x800, frames: 0 };
    let (mut pages, mut out) = (bytemuck::zeroed_box::<PageCache>(), bytemuck::zeroed_box::<Words>());
    loop {
        if let Step::End(end) = walk.step(rule(walk.address()), ram, &mut pages, &mut out) {
            return (out.as_slice().iter().step_by(2).copied().collect(), end);
        }
    }
}

fn at_base(pc: u64) -> Registers {
    Registers { pc, sp: BASE, ..Registers::default() }
}

fn by_sp(bytes: u64) -> Rule {
    Rule::new(Cfa::Sp, bytes, Saved::Unchanged, Saved::Unchanged)
}

#[test]
fn a_register_saved_by_a_callee_finds_its_callers_frame() {
    let mut ram = Ram::new(4096);
    ram.put(BASE, &[0xdead, BASE + 0x200, BASE + 0x100, 0x21]);
    ram.put(BASE + 0x108, &[0x31]);
    ram.put(BASE + 0x208, &[0x41]);
    let rule = |address| match address {
        0x10 => Rule::new(Cfa::Sp, 32, Saved::BelowCfa(16), Saved::BelowCfa(24)),
        0x20 => Rule::new(Cfa::Bp, 16, Saved::Lost, Saved::Unchanged),
        0x30 => Rule::new(Cfa::Bx, 16, Saved::Unchanged, Saved::Unchanged),
        _ => Rule::ROOT,
    };
    assert_eq!(walk(&ram, at_base(0x10), rule), (vec![0x10, 0x20, 0x30, 0x40], WalkEnd::Root));
}

#[test]
fn a_signal_frame_resumes_at_the_interrupted_instruction() {
    let mut ram = Ram::new(4096);
    ram.put(BASE, &[0x21]);
    ram.put(BASE + 8 + 40 + 15 * 8, &[BASE + 0x400, 0x30]);
    let rule = |address| match address {
        0x10 => by_sp(8),
        0x20 => Rule::SIGNAL,
        _ => Rule::ROOT,
    };
    assert_eq!(walk(&ram, at_base(0x10), rule), (vec![0x10, 0x21, 0x30], WalkEnd::Root));
}

#[test]
fn frame_pointers_reach_a_root_only_through_a_chain() {
    let mut ram = Ram::new(4096);
    ram.put(BASE + 0x10, &[0, 0x21]);
    let from = |bp| walk(&ram, Registers { bp, ..at_base(0x10) }, |_| Rule::FRAME_POINTER);
    assert_eq!(from(BASE + 0x10), (vec![0x10, 0x20], WalkEnd::Root));
    assert_eq!(from(0), (vec![0x10], WalkEnd::NoUnwindInfo));
}

#[test]
fn code_without_unwind_info_is_the_root_only_where_the_process_began() {
    let from = |sp| walk(&Ram::new(4096), Registers { sp, ..at_base(0x10) }, |_| Rule::NO_INFO).1;
    assert_eq!([from(BASE + 0x800), from(BASE)], [WalkEnd::Root, WalkEnd::NoUnwindInfo]);
}

#[test]
fn reads_by_the_page_and_stops_at_the_limit() {
    for (depth, end) in [(MAX_FRAMES, WalkEnd::Root), (MAX_FRAMES + 1, WalkEnd::Truncated)] {
        let mut ram = Ram::new(1 << 17);
        ram.put(BASE, &[&vec![0x11; depth as usize - 2][..], &[0x21]].concat());
        let (frames, found) =
            walk(&ram, at_base(0x10), |address| if address == 0x10 { by_sp(8) } else { Rule::ROOT });
        assert_eq!((frames.len(), found, ram.reads.get()), (MAX_FRAMES as usize, end, 16));
    }
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn walks_frames_of_any_size(sizes in vec(1..2000u64, 0..50)) {
        let (mut ram, mut sp) = (Ram::new(1 << 20), BASE);
        for (words, caller) in sizes.iter().zip(1..) {
            sp += words * 8;
            ram.put(sp - 8, &[caller + 1]);
        }
        let rule = |address| sizes.get(address as usize).map_or(Rule::ROOT, |words| by_sp(words * 8));
        prop_assert_eq!(walk(&ram, at_base(0), rule), ((0..=sizes.len() as u64).collect(), WalkEnd::Root));
    }

    #[test]
    fn any_rules_on_any_stack_come_to_an_end(rules: [u32; 8], words in vec(BASE..BASE + 4096, 512)) {
        let mut ram = Ram::new(4096);
        ram.put(BASE, &words);
        let rule = |address: u64| bytemuck::cast(rules[address as usize % 8] & 0x1_ffff);
        let (frames, _) = walk(&ram, Registers { bp: words[0], bx: words[1], ..at_base(0) }, rule);
        prop_assert!(frames.len() <= MAX_FRAMES as usize);
    }
}
