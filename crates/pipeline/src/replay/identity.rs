//! The names of threads, and the ancestors of processes.

use std::cell::Cell;
use std::collections::BTreeSet;
use std::rc::Rc;

use profiler_model::budget::DEFAULT_BYTES;
use profiler_model::inspection::Request;
use profiler_model::process::ProcessEvent;
use profiler_model::time::MILLISECOND;
use profiler_model::{LateText, Pid, SampleTypes, ThreadLabel, Tid};

use super::world::World;
use crate::protocol::Command;

fn is_read(command: &Command) -> bool {
    matches!(command, Command::Inspect { request: Request::NameThreads { .. }, .. })
}

/// Process 2 runs an interpreter. Also gives the number of times that threads' names are read.
fn counting_world() -> (World, Rc<Cell<u32>>) {
    let (mut world, reads) = (World::always_on(DEFAULT_BYTES, SampleTypes::CPU), Rc::new(Cell::new(0)));
    world.spawn(2, "toy");
    world.settle();
    let counted = reads.clone();
    world.hold(move |command| {
        counted.set(counted.get() + u32::from(is_read(command)));
        false
    });
    (world, reads)
}

/// Those of a thread's samples in history. One that is unknown is empty.
fn texts(world: &mut World, tid: u32, text: fn(&ThreadLabel) -> &Option<LateText>) -> Vec<String> {
    let windows = world.history();
    let threads = windows.iter().flat_map(|window| window.threads()).filter(|thread| thread.tid == Tid(tid));
    let texts =
        threads.map(|thread| text(thread).as_ref().and_then(LateText::get).unwrap_or_default().into());
    BTreeSet::from_iter(texts).into_iter().collect()
}

fn names(world: &mut World, tid: u32) -> Vec<String> {
    texts(world, tid, |thread| &thread.given_name)
}

#[test]
fn threads_are_named_only_once_an_interpreter_has_several_and_then_from_their_first_sample() {
    let (mut world, reads) = counting_world();
    world.sample_thread(1, 11);
    world.sample_thread(2, 2);
    world.pass(1);
    assert_eq!(
        (names(&mut world, 2), names(&mut world, 11), reads.get()),
        (vec![String::new()], vec![String::new()], 0)
    );
    world.happen(ProcessEvent::ThreadStart { pid: Pid(2), tid: Tid(3) });
    world.sample_thread(2, 2);
    world.sample_thread(2, 3);
    assert_eq!([names(&mut world, 2), names(&mut world, 3)], [["thread 2"], ["thread 3"]]);
    world.pass(20);
    assert_eq!(reads.get(), 1, "an idle process is not read again");
}

#[test]
fn a_process_that_starts_threads_all_the_time_is_read_about_once_a_second() {
    let (mut world, reads) = counting_world();
    for tid in 1000..3000 {
        world.happen(ProcessEvent::ThreadStart { pid: Pid(2), tid: Tid(tid) });
        world.sample_thread(2, tid);
        world.round(10 * MILLISECOND);
        world.happen(ProcessEvent::ThreadExit { pid: Pid(2), tid: Tid(tid) });
    }
    assert!((10..=30).contains(&reads.get()), "{} reads in 20 s", reads.get());
}

#[test]
fn a_read_of_names_that_hangs_holds_up_a_query_only_briefly() {
    let (mut world, _) = counting_world();
    world.hold(is_read);
    world.sample_thread(2, 3);
    let asked_ns = world.now.ns;
    assert_eq!(names(&mut world, 3), [""]);
    assert!(world.now.ns < asked_ns + 1500 * MILLISECOND);
    world.release();
    assert_eq!(names(&mut world, 3), ["thread 3"]);
}

#[test]
fn an_ancestor_stays_after_its_exit_until_its_pid_has_another_owner() {
    let mut world = World::always_on(DEFAULT_BYTES, SampleTypes::CPU);
    let ancestors = |world: &mut World, pid| {
        world.sample(pid, &[0]);
        texts(world, pid, |thread| &thread.ancestors)
    };
    world.spawn(2, "sh");
    for (parent, child) in [(2, 3), (3, 4)] {
        world.happen(ProcessEvent::Fork { parent: Pid(parent), child: Pid(child) });
        world.exec(child, "sh");
    }
    world.running.remove(&Pid(3));
    world.happen(ProcessEvent::ThreadExit { pid: Pid(3), tid: Tid(3) });
    world.pass(2);
    assert_eq!([ancestors(&mut world, 1), ancestors(&mut world, 4)], [["0"], ["3,2,1,0"]]);
    world.spawn(3, "sh");
    assert_eq!(ancestors(&mut world, 3), ["1,0"]);
    assert_eq!(ancestors(&mut world, 4), ["2,1,0", "3,2,1,0"]);
}

#[test]
fn an_endless_line_of_forks_keeps_both_its_ends_and_is_not_called_whole() {
    let mut world = World::always_on(DEFAULT_BYTES, SampleTypes::CPU);
    (1..500).for_each(|pid| world.happen(ProcessEvent::Fork { parent: Pid(pid), child: Pid(pid + 1) }));
    world.sample(500, &[0]);
    let line = texts(&mut world, 500, |thread| &thread.ancestors).remove(0);
    assert!(
        line.starts_with("499,498,") && line.ends_with(",2,1") && line.split(',').count() == 64,
        "{line}"
    );
}
