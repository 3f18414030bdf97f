//! bench-history [HOURS [SERVICES]]: the store on a simulated busy host, and every command on it.
//! bench-history generated [SAMPLES]: every command on generated code, at that size and at ten times it.
//!
//! Inputs are kept in `PROFILERD_BENCH_DIR`, if that is set, and used again. So two builds can be compared, and the last
//! column, a hash of each answer, shows whether they agree. `PROFILERD_BENCH_ONLY` is a pattern of the rows to run.

mod commands;
mod generated;
mod meter;
mod services;

use profiler_tests::Scratch;

fn main() {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let number =
        |index: usize, default| arguments.get(index).map_or(default, |text| text.parse().expect("a number"));
    let scratch = Scratch::default();
    let folder = std::env::var("PROFILERD_BENCH_DIR").unwrap_or_else(|_| scratch.path("inputs"));
    std::fs::create_dir_all(&folder).unwrap();
    match arguments.first() {
        Some(first) if first == "generated" => generated::run(&folder, number(1, 34_000)),
        _ => services::run(&folder, number(0, 24) as i64, number(1, 50) as usize),
    }
}
