//! What following waits costs a program that does nothing but switch.

use std::process::Command;

use profiler_tests::{Daemon, Scratch, stdout};

const ROUNDS: usize = 9;

pub(crate) fn ping_pong() {
    let scratch = Scratch::default();
    let program = scratch.compile("pingpong.c", "pingpong", &[]);
    println!("\nA pipe ping-pong: the best of {ROUNDS} turns each, in µs a round trip");
    for (place, cpus) in [("on one core", "0"), ("on any", "0-1")] {
        let run = |arguments: Option<&[&str]>| {
            let _daemon = arguments.map(|arguments| Daemon::on(&std::process::id().to_string(), arguments));
            let printed = stdout(Command::new("taskset").args(["-c", cpus, &program, "0.7"]));
            let measured: serde_json::Value = serde_json::from_str(&printed).unwrap();
            1e6 * measured["play"].as_f64().unwrap() / measured["trips"].as_f64().unwrap()
        };
        let mut best = [f64::MAX; 3];
        for _ in 0..ROUNDS {
            for (best, arguments) in best.iter_mut().zip([None, Some(&[][..]), Some(&["--off-cpu"])]) {
                *best = best.min(run(arguments));
            }
        }
        let [alone, sampled, waits] = best;
        let slower = |us: f64| 100.0 * (us / alone - 1.0);
        println!(
            "  {place}: {alone:.2} alone, {sampled:.2} sampled ({:+.1}%), {waits:.2} with --off-cpu ({:+.1}%)",
            slower(sampled),
            slower(waits)
        );
    }
}
