//! What a process costs while it only runs.

use profiler_model::budget::DEFAULT_BYTES;
use profiler_model::process::ProcessEvent;
use profiler_model::time::{MILLISECOND, SECOND};
use profiler_model::{Pid, SampleTypes, Tid};

use super::world::{World, stacks};
use crate::protocol::{Command, Ticket};

fn running() -> World {
    let mut world = World::always_on(DEFAULT_BYTES, SampleTypes::CPU);
    world.spawn(2, "a");
    world.sample(2, &[0]);
    world.pass(10);
    world
}

#[test]
fn new_sites_are_named_once_a_window() {
    let (mut world, mut requests) = (running(), 0);
    for tenth in 0..300 {
        world.hold(|command| matches!(command, Command::Inspect { ticket: Ticket::Names(_), .. }));
        world.sample(2, &[0, 1 + tenth / 10]);
        world.round(100 * MILLISECOND);
        requests += world.held.len();
        world.release();
    }
    assert_eq!(requests, 6);
    let stacks = stacks(&world.history(), 2);
    assert!((1..=30).all(|function| stacks[&format!("a0 a{function}")] == 10), "{stacks:?}");
}

#[test]
fn rounds_are_a_second_apart_until_a_process_changes() {
    let rest_ns = |world: &mut World| {
        world.sample(2, &[0]);
        world.round(MILLISECOND);
        world.pipeline.deadline_ns() - world.now.ns
    };
    let mut world = running();
    world.pass(1);
    assert_eq!(rest_ns(&mut world), SECOND);
    world.spawn(3, "a");
    world.settle();
    assert!(rest_ns(&mut world) <= SECOND / 4);
}

#[test]
fn a_program_that_has_ended_is_named_within_a_sweep() {
    for tenths in 0..50 {
        let mut world = running();
        for _ in 0..tenths {
            world.sample(2, &[0]);
            world.round(100 * MILLISECOND);
        }
        world.settle();
        world.hold(|command| matches!(command, Command::Inspect { ticket: Ticket::Names(_), .. }));
        world.sample(2, &[0, 1]);
        world.running.remove(&Pid(2));
        world.happen(ProcessEvent::ThreadExit { pid: Pid(2), tid: Tid(2) });
        (0..22).for_each(|_| world.round(100 * MILLISECOND));
        assert_eq!(world.held.len(), 1, "after {tenths} tenths of a second");
    }
}
