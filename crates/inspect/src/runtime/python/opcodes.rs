//! The walker's tables of opcodes and its scan of bytecode, against each interpreter's own.

use std::process::Command;

use profiler_common::memory::Snapshot;
use profiler_common::runtime::python::{Scanned, StackScan};
use xtask::shell::output;
use xtask::tools::{PYTHONS, python_home};

/// Each minor version with what `opcodes.py` prints for it.
fn ask(question: &str) -> impl Iterator<Item = (u32, String)> {
    PYTHONS.into_iter().filter_map(move |version| {
        let minor = version[2..].parse().ok()?;
        let script = concat!(env!("CARGO_MANIFEST_DIR"), "/src/runtime/python/opcodes.py");
        let mut python = Command::new(python_home(version).join("bin/python3"));
        Some((minor, output(python.args(["-I", script, question])).unwrap()))
    })
}

#[test]
fn each_table_is_what_its_interpreter_says() {
    let bare = |text: &str| {
        text.replace(|c: char| c.is_whitespace() || c == ',', " ").split(' ').collect::<String>()
    };
    let ours = bare(include_str!("../../../../../profiler-common/src/runtime/python/opcodes/versions.rs"));
    ask("table")
        .for_each(|(minor, theirs)| assert!(ours.contains(&bare(&theirs)), "3.{minor} has\n{theirs}"));
}

#[test]
fn one_pass_finds_the_operands_of_the_librarys_calls() {
    let mut scan = bytemuck::zeroed_box::<StackScan>();
    for (minor, codes) in ask("calls") {
        let (mut found, mut unknown) = (0, 0);
        for code in codes.lines() {
            let (bytecode, handlers, calls): (Vec<u8>, Vec<u8>, Vec<(u64, u64)>) =
                serde_json::from_str(code).unwrap();
            let bytes = [&bytecode[..], &handlers, &[0; 8]].concat();
            let handlers = [bytecode.len(), bytecode.len() + handlers.len()].map(|at| at as u64);
            for (offset, index) in calls {
                scan.start(minor, 0, handlers, offset / 2);
                let mut steps = std::iter::repeat_with(|| scan.step(&Snapshot { address: 0, bytes: &bytes }));
                match steps.find(|scanned| *scanned != Scanned::NotYet).unwrap() {
                    Scanned::Unknown => unknown += 1,
                    scanned => {
                        assert!(
                            matches!(scanned, Scanned::Call(first, 1..) if first == index),
                            "3.{minor} at {offset} of {code}"
                        );
                        found += 1;
                    }
                }
            }
        }
        assert!(found > 2000 && unknown * 1000 < found, "3.{minor}: {found} found, {unknown} unknown");
    }
}
