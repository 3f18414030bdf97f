//! Execs, forks, lost events and looks at `/proc`, in awkward orders.

use profiler_model::budget::DEFAULT_BYTES;
use profiler_model::process::{Mapped, ProcessEvent};
use profiler_model::time::SECOND;
use profiler_model::{Pid, SampleTypes, Tid};

use super::world::{World, probing, spec, stacks};
use super::{expected, programs};
use crate::protocol::{Answer, Command, Event, Lookup, Request, Targets, Ticket};

fn world() -> World {
    World::always_on(DEFAULT_BYTES, SampleTypes::CPU)
}

fn is_scan(command: &Command) -> bool {
    matches!(command, Command::Lookup(Lookup::Scan(..)))
}

#[test]
fn a_sample_that_waits_through_an_exec_is_of_the_program_that_it_was_taken_in() {
    let mut world = world();
    world.hold(|command| matches!(command, Command::Inspect { ticket: Ticket::Table(_), .. }));
    world.spawn(2, "old");
    world.sample_copy(2, &[0, 1, 2]);
    world.settle();
    world.exec(2, "new");
    world.sample_copy(2, &[0, 3]);
    world.settle();
    world.release();
    assert_eq!(stacks(&world.history(), 2), expected([("old0 old1 old2", 1), ("new0 new3", 1)]));
}

#[test]
fn an_event_that_is_drained_after_a_later_sample_is_applied_before_it() {
    let mut world = world();
    let (pid, times_ns) = (Pid(1), [world.tick(), world.tick()]);
    world.sample_copy(1, &[0, 1]);
    world.pipeline.push(Event::Process(
        times_ns[1],
        ProcessEvent::Map { pid, tid: pid.leader(), mapped: programs::mapping("new") },
    ));
    world.pipeline.push(Event::Process(times_ns[0], ProcessEvent::Exec { pid, name: "new".into() }));
    assert_eq!(stacks(&world.history(), 1), expected([("new0 new1", 1)]));
}

#[test]
fn a_look_at_proc_from_before_an_exec_is_dropped() {
    let mut world = world();
    world.hold(is_scan);
    world.sample_copy(7, &[0, 1]);
    world.settle();
    world.exec(7, "new");
    world.settle();
    world.running.insert(Pid(7), "old");
    world.release();
    world.settle();
    world.sample(7, &[0, 2]);
    assert_eq!(stacks(&world.history(), 7), expected([("[process events lost]", 1), ("new0 new2", 1)]));
}

#[test]
fn a_mapping_made_while_proc_is_read_is_kept() {
    let mut world = world();
    world.running.insert(Pid(7), "old");
    world.hold(is_scan);
    world.sample_copy(7, &[0, 1]);
    world.settle();
    let library = Mapped { range: 2 * programs::BASE..3 * programs::BASE, ..programs::mapping("lib") };
    world.happen(ProcessEvent::Map { pid: Pid(7), tid: Pid(7).leader(), mapped: library });
    world.settle();
    assert!(!world.views.contains_key(&Pid(7)));
    world.release();
    world.settle();
    assert_eq!(world.views[&Pid(7)].mappings.len(), 2);
    assert_eq!(stacks(&world.history(), 7), expected([("old0 old1", 1)]));
}

#[test]
fn a_stack_walked_through_code_that_has_been_replaced_is_cut() {
    let mut world = world();
    world.happen(ProcessEvent::Map { pid: Pid(1), tid: Pid(1).leader(), mapped: programs::mapping("new") });
    world.sample(1, &[0, 1]);
    world.settle();
    world.sample(1, &[0, 1]);
    assert_eq!(stacks(&world.history(), 1), expected([("[code replaced] new1", 1), ("new0 new1", 1)]));
}

#[test]
fn while_events_are_lost_no_stack_gets_another_programs_names() {
    let mut world = world();
    world.happen(ProcessEvent::Blind);
    world.running.insert(Pid(1), "unseen");
    world.sample_copy(1, &[0, 1]);
    world.happen(ProcessEvent::Recovered);
    world.sample_copy(1, &[0, 2]);
    assert_eq!(stacks(&world.history(), 1), expected([("[process events lost]", 1), ("unseen0 unseen2", 1)]));
}

#[test]
fn a_view_that_the_kernel_ignored_is_published_again() {
    let mut world = world();
    let ignored_ns = world.views[&Pid(1)].as_of_ns;
    world.pipeline.push(Event::ViewIgnored(Pid(1)));
    world.settle();
    assert!(world.views[&Pid(1)].as_of_ns > ignored_ns);
}

#[test]
fn a_pid_that_is_used_again_outlives_the_news_of_its_last_owners_death() {
    let mut world = world();
    // Its threads are not known, since it began unseen.
    world.running.insert(Pid(2), "old");
    world.sample_copy(2, &[0]);
    world.settle();
    world.hold(|command| matches!(command, Command::Lookup(Lookup::CheckLife(..))));
    world.happen(ProcessEvent::ThreadExit { pid: Pid(2), tid: Tid(2) });
    world.pass(1);
    world.spawn(2, "new");
    world.settle();
    world.running.remove(&Pid(2));
    world.release();
    world.running.insert(Pid(2), "new");
    world.pass(1);
    assert!(world.views.contains_key(&Pid(2)));
    world.running.remove(&Pid(2));
    world.happen(ProcessEvent::ThreadExit { pid: Pid(2), tid: Tid(2) });
    world.pass(2);
    assert!(!world.views.contains_key(&Pid(2)));
}

#[test]
fn after_the_end_of_a_wait_is_lost_no_more_of_it_is_counted() {
    let mut world = World::always_on(DEFAULT_BYTES, SampleTypes::WALL);
    world.begin_wait(1, &[0, 1]);
    world.pass(2);
    world.counters.lost_wait_ends += 1;
    world.round(SECOND / 2);
    world.pass(8);
    let waited = stacks(&world.history(), 1)["init0 init1"];
    assert!(waited.abs_diff(2000) <= 1, "{waited}");
    let (_, counts) = world.status().always_on.unwrap();
    assert_eq!((counts.lost["end_of_wait_lost"], counts.taken), (500, waited + 500));
}

#[test]
fn a_child_opens_the_file_that_its_parent_was_gone_too_soon_for() {
    let mut world = world();
    world.hold(|command| matches!(command, Command::Lookup(Lookup::Open { .. })));
    world.spawn(2, "a");
    world.happen(ProcessEvent::Fork { parent: Pid(2), child: Pid(3) });
    world.running.insert(Pid(3), "a");
    world.running.remove(&Pid(2));
    world.settle();
    let Some(Command::Lookup(Lookup::Open { id, .. })) = world.held.pop() else { panic!("not opened") };
    world.pipeline.push(Event::Opened(id, Err("it has gone".into())));
    world.release();
    world.pass(3);
    world.sample(3, &[0, 1]);
    assert_eq!(stacks(&world.history(), 3), expected([("a0 a1", 1)]));
}

#[test]
fn probing_begins_in_a_tree_that_forks_in_every_round() {
    let mut world = world();
    world.send(Request::Begin(spec(0, Targets::Trees(vec![Pid(1)]), probing(false))));
    for child in 2..50 {
        world.happen(ProcessEvent::Fork { parent: Pid(1), child: Pid(child) });
        world.round(SECOND / 1000);
    }
    assert!(matches!(world.answers[..], [(_, Answer::Started { .. })]));
}
