//! Processes and callers that want more than their share.

use std::sync::Arc;

use profiler_common::record::mix;
use profiler_model::budget::{Budget, DEFAULT_BYTES};
use profiler_model::time::MILLISECOND;
use profiler_model::{BinaryId, Pid, SampleTypes, Window};

use super::world::{World, probing, spec, stacks, user};
use super::{expected, programs};
use crate::protocol::{
    Answer, Command, ProbeOrder, Purpose, Refusal, Request, Source, Targets, Ticket, TraceEvent,
};

const SMALL_BYTES: usize = 32 << 20;
const FOLDED: &str = "[too many stacks]";
const SAMPLES: u64 = 600;

/// Process 2 never has the same stack twice. Process 1 has a few, and one more at the very end.
fn flood(world: &mut World) {
    for index in 0..SAMPLES {
        let calls = (0..1000).map(|depth| 1 + mix(mix(index, 1), depth) % 2);
        world.sample(2, &[0].into_iter().chain(calls).chain([3]).collect::<Vec<_>>());
        world.sample(1, &[0, 1 + index % 2, if index + 1 == SAMPLES { 9 } else { 3 }]);
        world.round(10 * MILLISECOND);
    }
}

fn check_flood(windows: &[Arc<Window>]) {
    let neighbour = [
        ("init0 init1 init3", SAMPLES / 2),
        ("init0 init2 init3", SAMPLES / 2 - 1),
        ("init0 init2 init9", 1),
    ];
    assert_eq!(stacks(windows, 1), expected(neighbour));
    let greedy = stacks(windows, 2);
    assert_eq!(greedy.values().sum::<u64>(), SAMPLES);
    assert!(greedy.keys().any(|stack| stack.starts_with("greedy0 ")));
    // Self time stays right.
    assert!(greedy[&format!("{FOLDED} greedy3")] > SAMPLES / 2);
    assert!(greedy.keys().all(|stack| stack.ends_with(" greedy3") || stack == FOLDED));
}

#[test]
fn in_history_a_process_of_endless_stacks_folds_and_its_neighbour_does_not() {
    let mut world = World::always_on(SMALL_BYTES, SampleTypes::CPU);
    world.spawn(2, "greedy");
    world.settle();
    flood(&mut world);
    let history = world.history();
    check_flood(&history);
    assert!(history.iter().all(|window| Arc::ptr_eq(&window.definitions, &history[0].definitions)));
    let (_, counts) = world.status().always_on.unwrap();
    let folded = stacks(&history, 2).into_iter().filter(|(stack, _)| stack.starts_with(FOLDED));
    assert_eq!(counts.incomplete["too many stacks"], folded.map(|(_, samples)| samples).sum());
}

#[test]
fn so_it_does_in_a_recording_which_keeps_to_its_owners_share() {
    let mut world = World::new(SMALL_BYTES);
    world.running.extend([(Pid(1), "init"), (Pid(2), "greedy")]);
    let request = world.send(Request::Begin(spec(0, Targets::Everything, Purpose::Recording)));
    let Answer::Started { id, .. } = world.await_answer(request) else { panic!("not started") };
    flood(&mut world);
    world.ask(Request::StopRecording(id, user(0)));
    let Answer::Recorded(windows, reservation) = world.await_answer(request) else { panic!("not recorded") };
    check_flood(&windows);
    assert!(reservation.bytes() < Budget::new(SMALL_BYTES).callers_bytes() / 4 * 3);
}

#[test]
fn other_users_leave_root_a_session() {
    let mut world = World::always_on(DEFAULT_BYTES, SampleTypes::CPU);
    let outcomes = [7, 7, 7, 7, 7, 8, 8, 8, 0, 0].map(|uid| {
        match world.ask(Request::Begin(spec(uid, Targets::Trees(vec![Pid(1)]), Purpose::Recording))) {
            Answer::Started { .. } => '+',
            Answer::Refused(Refusal::TooManyOfYours(4)) => 'y',
            Answer::Refused(Refusal::TooMany(_)) => 'n',
            _ => '?',
        }
    });
    assert_eq!(String::from_iter(outcomes), "++++y++n+n");
}

#[test]
fn a_trace_whose_names_are_late_keeps_what_fits_and_says_how_much_did_not() {
    const HITS: usize = 60_000;
    let mut world = World::new(SMALL_BYTES);
    world.running.insert(Pid(1), "init");
    let request = world.send(Request::Begin(spec(0, Targets::Trees(vec![Pid(1)]), probing(true))));
    let Answer::Started { id, .. } = world.await_answer(request) else { panic!("not started") };
    world.hold(|command| matches!(command, Command::Inspect { ticket: Ticket::Names(_), .. }));
    for index in 0..HITS {
        world.hit(1, &[0, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 2, 3]);
        if index % 1000 == 0 {
            world.round(MILLISECOND);
        }
    }
    world.settle();
    assert!(world.answers.is_empty());
    world.release();
    world.ask(Request::Probing(id, user(0), ProbeOrder::Stop));
    let mut events = Vec::new();
    while let Answer::Trace(more) = world.await_answer(request) {
        events.extend(more);
    }
    let count = |gap: TraceEvent| match gap {
        TraceEvent::Gap(gap) => {
            gap.strip_suffix(" events were lost: their names came too late")?.parse::<usize>().ok()
        }
        TraceEvent::Step { .. } => None,
    };
    let missing: Option<usize> =
        events.extract_if(.., |event| matches!(event, TraceEvent::Gap(_))).map(count).sum();
    assert!(events.len() < HITS);
    assert_eq!(missing, Some(HITS - events.len()));
    let is_call = |event: &TraceEvent| matches!(event, TraceEvent::Step { function: Some(caller), detail, .. } if (&*caller.name, &**detail) == ("init2", "probed"));
    assert!(!events.is_empty() && events.iter().all(is_call));
}

#[test]
fn a_process_whose_names_never_come_leaves_room_for_anothers_and_ends_no_file() {
    let mut world = World::always_on(SMALL_BYTES, SampleTypes::CPU);
    world.spawn(2, "hung");
    world.settle();
    let hung = Ticket::Names(Source::Binary(BinaryId(programs::mapping("hung").inode)));
    world.hold(move |command| matches!(command, Command::Inspect { ticket, .. } if *ticket == hung));
    world.sample(2, &[0]);
    world.stall(5);
    for second in 0..200 {
        (1..=200).for_each(|leaf| world.sample(2, &[0, leaf]));
        world.sample(1, &[0, second + 1]);
        world.round(1000 * MILLISECOND);
    }
    let history = world.history();
    assert_eq!(stacks(&history, 2), expected([("[names not yet read]", 200 * 200 + 1)]));
    assert_eq!(stacks(&history, 1), (1..=200).map(|leaf| (format!("init0 init{leaf}"), 1)).collect());
    assert!(history.iter().all(|window| Arc::ptr_eq(&window.definitions, &history[0].definitions)));
}

#[test]
fn a_query_that_takes_all_that_is_left_costs_its_callers_recording_nothing() {
    let mut world = World::new(DEFAULT_BYTES);
    world.running.insert(Pid(1), "init");
    let request = world.send(Request::Begin(spec(0, Targets::Everything, Purpose::Recording)));
    let Answer::Started { id, .. } = world.await_answer(request) else { panic!("not started") };
    let mut query = world.budget.reservation(&user(0).identity);
    query.resize(query.room());
    for leaf in 1..=100 {
        world.sample(1, &[0, leaf]);
        world.round(10 * MILLISECOND);
    }
    world.ask(Request::StopRecording(id, user(0)));
    let Answer::Recorded(windows, _) = world.await_answer(request) else { panic!("not recorded") };
    assert_eq!(stacks(&windows, 1), (1..=100).map(|leaf| (format!("init0 init{leaf}"), 1)).collect());
}
