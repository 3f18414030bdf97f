//! What counting every call costs a program of short Python functions, beside cProfile.

use std::process::Command;

use profiler_tests::{Interpreter, count_calls, workload};

const DEEP: &str = "500";

pub(crate) fn every_call() {
    println!(
        "\nEvery call of ast.unparse(copy.deepcopy(tree)), in seconds, with each multiple of cProfile's"
    );
    println!("  CPython       Depth     Calls  Plain  cProfile  --no-builtins  With builtins");
    let conda = ["3.10", "3.12", "3.14t", "3.15"].map(|version| (version, Interpreter::conda(version)));
    let others = [("Debian's 3.11", Interpreter::debian())];
    for (name, python) in conda.into_iter().chain(others) {
        for depth in ["0", DEEP] {
            let words = [python.program.clone(), workload("copy_and_unparse.py"), depth.into()];
            let alone = |more: &[&str]| {
                let output = Command::new(&words[0]).args(&words[1..]).args(more).output().unwrap();
                seconds(&String::from_utf8(output.stderr).unwrap())
            };
            let (plain, cprofile) = (alone(&[]), alone(&["cprofile"]));
            let without = seconds(&count_calls(&["--no-builtins"], &words).printed);
            let counted = count_calls(&[], &words);
            let with = seconds(&counted.printed);
            assert!(counted.row("deepcopy").exact, "{:?}", counted.notes);
            let calls: u64 = counted.rows.iter().map(|row| row.ncalls).sum();
            println!(
                "  {name:13} {depth:>5} {calls:9} {plain:6.2} {cprofile:9.2} {without:8.2} ({:.1}) {with:8.2} ({:.1})",
                without / cprofile,
                with / cprofile
            );
        }
    }
}

fn seconds(printed: &str) -> f64 {
    printed.trim().parse().unwrap_or_else(|_| panic!("{printed}"))
}
