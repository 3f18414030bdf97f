//! Workers and lookups that answer late, fail or hang.

use std::collections::BTreeMap;

use profiler_model::budget::DEFAULT_BYTES;
use profiler_model::inspection::Failure;
use profiler_model::time::{MILLISECOND, SECOND};
use profiler_model::{BinaryId, Pid, SampleTypes};
use proptest::prelude::*;

use super::world::{World, stacks};
use super::{expected, programs};
use crate::protocol::{Command, Event, Lookup, Source, Ticket};

fn world() -> World {
    World::always_on(DEFAULT_BYTES, SampleTypes::CPU)
}

fn hold_workers(world: &mut World, test: fn(Ticket) -> bool) {
    world.hold(move |command| matches!(command, Command::Inspect { ticket, .. } if test(*ticket)));
}

/// The process's history, which must come without a wait for anything that hangs.
fn prompt_stacks(world: &mut World, pid: u32) -> BTreeMap<String, u64> {
    let (asked_ns, history) = (world.now.ns, world.history());
    assert!(world.now.ns - asked_ns < 50 * MILLISECOND);
    stacks(&history, pid)
}

#[test]
fn a_stalled_table_gives_a_marker_and_no_caller_until_it_comes() {
    let mut world = world();
    hold_workers(&mut world, |ticket| matches!(ticket, Ticket::Table(_)));
    world.spawn(2, "a");
    world.sample_copy(2, &[0, 1, 2]);
    world.stall(25);
    world.sample_copy(2, &[0, 1, 2]);
    assert_eq!(prompt_stacks(&mut world, 2), expected([("[unwind table not ready] a2", 2)]));
    assert!(world.status().problems[0].contains("does not go on"));
    world.release();
    world.settle();
    world.sample_copy(2, &[0, 1, 2]);
    assert_eq!(stacks(&world.history(), 2)["a0 a1 a2"], 1);
    assert_eq!(world.status().problems, [""; 0]);
}

#[test]
fn an_interpreter_is_recognised_within_two_seconds_of_its_worker_going_on() {
    let mut world = world();
    hold_workers(&mut world, |_| true);
    world.spawn(2, "toy");
    world.settle();
    world.sample(2, &[0, 1]);
    world.stall(25);
    assert!(world.views[&Pid(2)].instances.is_empty());
    world.release();
    world.pass(2);
    world.spawn(3, "toy");
    world.settle();
    assert_eq!([2, 3].map(|pid| world.views[&Pid(pid)].instances.len()), [1, 1]);
    assert_eq!(stacks(&world.history(), 2), expected([("[interpreter not yet known] toy1", 1)]));
}

#[test]
fn samples_get_their_names_however_late_and_hold_up_no_other_process() {
    let mut world = world();
    world.spawn(2, "slow");
    world.settle();
    let slow = BinaryId(programs::mapping("slow").inode);
    world.hold(move |command| matches!(command, Command::Inspect { ticket, .. } if *ticket == Ticket::Names(Source::Binary(slow))));
    for leaf in 1..4 {
        world.sample(2, &[0, leaf]);
        world.sample(1, &[0, 1]);
        world.stall(10);
    }
    assert_eq!(stacks(&world.archive, 1), expected([("init0 init1", 3)]));
    assert_eq!(prompt_stacks(&mut world, 2), expected([("[names not yet read]", 3)]));
    // Their interner does not last either.
    world.pipeline.push(Event::HistoryFileFull);
    world.stall(10);
    world.release();
    world.pass(3);
    assert_eq!(
        stacks(&world.archive, 2),
        expected([("slow0 slow1", 1), ("slow0 slow2", 1), ("slow0 slow3", 1)])
    );
    let starts: Vec<i64> = world
        .archive
        .iter()
        .filter(|window| !stacks(&[(*window).clone()], 2).is_empty())
        .map(|window| window.span.start)
        .collect();
    assert!(starts.len() == 3 && starts[2] - starts[1] == 10 * SECOND as i64, "{starts:?}");
}

#[test]
fn only_a_malformed_file_is_not_asked_about_again() {
    for (failure, is_asked_again) in [
        (Failure::Malformed("bad".into()), false),
        (Failure::Died("killed".into()), true),
        (Failure::Unavailable("stale".into()), true),
        (Failure::TooSlow { seconds: 10, cpu_ns: SECOND }, true),
    ] {
        let mut world = world();
        hold_workers(&mut world, |ticket| matches!(ticket, Ticket::Facts(_)));
        world.spawn(2, "a");
        world.settle();
        world.fail_held(&failure);
        world.settle();
        assert!(world.held.is_empty());
        world.pass(101);
        assert_eq!(world.held.len(), usize::from(is_asked_again), "{failure}");
    }
}

#[test]
fn a_file_that_never_opens_costs_only_its_own_process() {
    let mut world = world();
    world.hold(|command| matches!(command, Command::Lookup(Lookup::Open { pid: Pid(2), .. })));
    world.spawn(2, "hung");
    world.sample_copy(2, &[0, 1]);
    world.pass(6);
    world.spawn(3, "a");
    world.sample_copy(2, &[0, 1]);
    world.sample_copy(3, &[0, 1]);
    assert_eq!(prompt_stacks(&mut world, 3), expected([("a0 a1", 1)]));
    assert_eq!(
        prompt_stacks(&mut world, 2),
        expected([("[unwind table not ready] [names not yet read]", 2)])
    );
    assert!(world.status().problems[0].starts_with("hung cannot be fully profiled"));
}

#[test]
fn code_on_pages_that_never_arrive_is_unknown_until_they_do() {
    let mut world = world();
    world.spawn(2, "toy");
    world.settle();
    hold_workers(&mut world, |ticket| matches!(ticket, Ticket::ReadCode(_)));
    world.sample_unread_code(2, 0x5000);
    world.stall(5);
    world.pass(1);
    world.sample_unread_code(2, 0x5000);
    assert_eq!(prompt_stacks(&mut world, 2), expected([("toy0 [unknown]", 2)]));
    world.release();
    world.settle();
    world.sample_unread_code(2, 0x5000);
    assert_eq!(stacks(&world.history(), 2)["toy0 read"], 1);
}

#[derive(Clone, Debug)]
enum Action {
    Sample(u32, Vec<u64>),
    Exec(u32),
    Pass(u64),
    Answer(prop::sample::Index),
    Fail(Failure),
    EndFile,
}

fn action() -> impl Strategy<Value = Action> {
    prop_oneof![
        8 => (2..5u32, prop::collection::vec(1..4u64, 0..4)).prop_map(|(pid, calls)| Action::Sample(pid, calls)),
        1 => (2..5u32).prop_map(Action::Exec),
        4 => prop_oneof![Just(MILLISECOND), 0..4 * SECOND].prop_map(Action::Pass),
        6 => any::<prop::sample::Index>().prop_map(Action::Answer),
        1 => prop_oneof![Just(Failure::Stalled), Just(Failure::Died(String::new()))].prop_map(Action::Fail),
        1 => Just(Action::EndFile),
    ]
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 64, ..profiler_testing::seeded() })]

    #[test]
    fn whenever_answers_come_each_sample_counts_once_and_no_stack_is_wrong(actions in prop::collection::vec(action(), 1..120)) {
        let (mut world, mut truth) = (world(), BTreeMap::<(u32, String), u64>::new());
        world.hold(|command| matches!(command, Command::Inspect { .. } | Command::Lookup(_)));
        (2..5).for_each(|pid| world.spawn(pid, "a"));
        for action in actions {
            match action {
                Action::Sample(pid, calls) => {
                    let (functions, file) = ([&[0], &calls[..]].concat(), world.running[&Pid(pid)]);
                    let names: Vec<String> = functions.iter().map(|function| format!("{file}{function}")).collect();
                    *truth.entry((pid, names.join(" "))).or_default() += 1;
                    world.sample_copy(pid, &functions);
                }
                Action::Exec(pid) => world.exec(pid, if world.running[&Pid(pid)] == "a" { "b" } else { "a" }),
                Action::Pass(ns) => world.round(ns),
                Action::Answer(index) if !world.held.is_empty() => {
                    let command = world.held.remove(index.index(world.held.len()));
                    world.execute(command);
                }
                Action::Answer(_) => {}
                Action::Fail(failure) => world.fail_held(&failure),
                Action::EndFile => world.pipeline.push(Event::HistoryFileFull),
            }
        }
        world.release();
        world.pass(70);
        for pid in 2..5 {
            let (stored, taken) = (stacks(&world.archive, pid), truth.iter().filter(|((other, _), _)| *other == pid));
            prop_assert_eq!(stored.values().sum::<u64>(), taken.map(|(_, samples)| samples).sum::<u64>());
            for (stack, samples) in stored.into_iter().filter(|(stack, _)| !stack.starts_with('[')) {
                prop_assert!(truth.get(&(pid, stack.clone())).is_some_and(|taken| samples <= *taken), "{stack}");
            }
        }
        let (_, counts) = world.status().always_on.unwrap();
        prop_assert_eq!((counts.taken, counts.stored), (truth.values().sum(), truth.values().sum()));
    }
}
