//! Targets whose stacks never repeat, and callers who ask for too much.

use profiler_tests::{Daemon, Interpreter, Scratch, Source, Steal, Table, failure, start_recording, stdout};
use rustix::process::Signal;

use super::support::{
    DEFAULT_BUDGET_MIB, Neighbour, Target, assert_nothing_is_lost, assert_peak_is_within, daemon_on,
};
use crate::sessions::{NOBODY, profctl_as};

fn random_stacks(scratch: &Scratch) -> Vec<String> {
    vec![scratch.compile("random_stacks.c", "random_stacks", &[]), "0".into(), "8000".into()]
}

fn generated_code() -> Vec<String> {
    Interpreter::debian().run("generated_code.py", &[])
}

fn assert_tables_are_answered(daemon: &Daemon) {
    for options in [&[][..], &["--by=process", "--limit=1"]] {
        let text = stdout(daemon.query().args(options));
        assert!(text.contains(" samples") && !text.starts_with("0 "), "{text}");
    }
}

/// Each command runs for that much CPU time at least.
fn beside_a_neighbour(scratch: &Scratch, commands: &[Vec<String>], seconds: u32) {
    let mut neighbour = Neighbour::new(scratch, "neighbour", "-O2");
    let mut greedy = Vec::from_iter(commands.iter().map(|_| Target::new()));
    let all: Vec<&Target> = greedy.iter().chain([&neighbour.target]).collect();
    let (daemon, steal) = (daemon_on(&all, &["--frequency=997"]), Steal::start());
    greedy.iter_mut().zip(commands).for_each(|(target, command)| target.start(command));
    // It comes once they have taken all that they can.
    greedy[0].run_for(2.0);
    neighbour.start();
    while let Some(behind) = greedy.iter().find(|target| target.0.cpu_seconds() < seconds.into()) {
        behind.run_for(0.2);
    }
    greedy.iter().chain([&neighbour.target]).for_each(Target::stop);

    assert_nothing_is_lost(&daemon);
    assert_tables_are_answered(&daemon);
    neighbour.assert_unharmed(&daemon, &steal);
    greedy.iter().for_each(|target| target.assert_time_is_kept("a greedy one", &daemon, &steal));
    assert_peak_is_within(DEFAULT_BUDGET_MIB, &daemon);
}

#[test]
fn stacks_that_never_repeat_cost_a_neighbour_nothing() {
    let scratch = Scratch::default();
    beside_a_neighbour(&scratch, &[random_stacks(&scratch), generated_code()], 7);
}

#[test]
#[ignore = "slow"]
fn ten_minutes_of_generated_code_cost_a_neighbour_nothing() {
    beside_a_neighbour(&Scratch::default(), &[generated_code()], 600);
}

fn record_twice(options: &[&str], budget_mib: f64) {
    let (scratch, mut target) = (Scratch::default(), Target::new());
    let daemon = daemon_on(&[&target], options);
    let arguments = ["-fjson", "--by=process", &target.option()];
    let mut recordings = [(); 2].map(|()| start_recording(daemon.profctl(), &arguments));
    let steal = Steal::start();
    target.start(&random_stacks(&scratch));
    for _ in 0..3 {
        target.run_for(1.0);
        std::thread::scope(|scope| {
            scope.spawn(|| assert_tables_are_answered(&daemon));
            assert_tables_are_answered(&daemon);
        });
    }
    target.stop();
    recordings.iter().for_each(|recording| recording.signal(Signal::INT));
    assert_tables_are_answered(&daemon);
    let tables = recordings
        .each_mut()
        .map(|recording| serde_json::from_reader::<_, Table>(recording.0.stdout.take().unwrap()).unwrap());
    for table in &tables {
        println!("{} stored and {} lost, for {:.2} s", table.samples, table.lost, target.0.cpu_seconds());
    }
    assert_peak_is_within(budget_mib, &daemon);
    for table in &tables {
        steal.assert_seconds("its time", table.seconds(table.samples), target.0.cpu_seconds(), 0.95..1.05);
    }
}

#[test]
fn two_huge_recordings_stay_within_the_default_budget() {
    record_twice(&[], DEFAULT_BUDGET_MIB);
}

#[test]
fn two_huge_recordings_stay_within_a_smaller_budget() {
    record_twice(&["--max-memory=256MiB"], 256.0);
}

#[test]
fn users_cannot_hold_every_session() {
    let (scratch, idle) = (Scratch::default(), Target::new());
    let daemon = daemon_on(&[&idle], &["--socket-group=nogroup"]);
    let record = |uid| start_recording(profctl_as(&scratch, uid, &daemon), &[&idle.option()]);
    let refusal =
        |uid| failure(profctl_as(&scratch, uid, &daemon).args(["record", "-d0.1s", &idle.option()]));

    let _ones = [NOBODY; 4].map(record);
    assert!(refusal(NOBODY).contains("you already run 4 "));
    let _anothers = [1; 2].map(record);
    for uid in [1, 2] {
        assert!(refusal(uid).contains("try again when one has ended"));
    }
    let dump = stdout(daemon.profctl().args(["dump", &idle.option()]));
    assert!(dump.contains("pipe_read"), "{dump}");
}
