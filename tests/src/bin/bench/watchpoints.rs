//! What counting one rarely called function costs the rest of a program, beside cProfile.

use std::process::Command;

use profiler_tests::{Interpreter, count_calls, workload};

use crate::meter::median;

const RUNS: usize = 5;

pub(crate) fn one_function() {
    println!(
        "\nA request to an endpoint while one rare function is counted, in ms, with each multiple of the plain time"
    );
    println!("  CPython         Plain   Watchpoint        Uprobes       cProfile");
    let conda =
        ["3.10", "3.12", "3.14", "3.14t", "3.15"].map(|version| (version, Interpreter::conda(version)));
    let others = [("Debian's 3.11", Interpreter::debian())];
    for (name, python) in conda.into_iter().chain(others) {
        let words = [python.program.clone(), workload("endpoint.py")];
        let alone = |more: &[&str]| {
            let output = Command::new(&words[0]).args(&words[1..]).args(more).output().unwrap();
            milliseconds(&String::from_utf8(output.stderr).unwrap())
        };
        let counted = |more: &[&str]| {
            // Not `sys.audit` too.
            let counted = count_calls(&[&["--match=endpoint.audit"], more].concat(), &words);
            counted.assert_exactly("audit", 10, 10);
            milliseconds(&counted.printed)
        };
        // In turn, so that a drift of the machine's speed meets both alike.
        let runs = [(); RUNS].map(|()| [alone(&[]), counted(&[])]);
        let [plain, watched] = [0, 1].map(|column| median(runs.map(|run| run[column])));
        let others = [watched, counted(&["--uprobes"]), alone(&["cprofile"])];
        println!(
            "  {name:13} {plain:7.2}{}",
            others.map(|ms| format!(" {ms:7.2} ({:.2})", ms / plain)).concat()
        );
    }
}

fn milliseconds(printed: &str) -> f64 {
    1e3 * printed.trim().parse::<f64>().unwrap_or_else(|_| panic!("{printed}"))
}
