//! The programs that are profiled. They run until they are dropped.

use std::fmt::Write;
use std::process::{Command, Stdio};

use profiler_tests::{Background, Interpreter, Scratch, stdout};

pub(crate) fn spawn(words: &[impl AsRef<std::ffi::OsStr>]) -> Background {
    Background::spawn(Command::new(&words[0]).args(&words[1..]).stdout(Stdio::null()))
}

pub(crate) fn python(version: &'static str, workload: &[&str]) -> Vec<String> {
    let script = profiler_tests::workload(workload[0]);
    [Interpreter::conda(version).program, script]
        .into_iter()
        .chain(workload[1..].iter().map(|word| word.to_string()))
        .collect()
}

/// A C program that spins below so many distinct functions, without frame pointers.
pub(crate) fn chain(scratch: &Scratch, depth: u32) -> String {
    let mut source = String::from("void f0(void) { for (volatile int i = 0;; i++) {} }\n");
    for level in 1..depth {
        let (bytes, callee) = (16 + level % 8 * 16, level - 1);
        writeln!(
            source,
            "void f{level}(void) {{ volatile char local[{bytes}]; f{callee}(); local[0] = 0; }}"
        )
        .unwrap();
    }
    writeln!(source, "int main(void) {{ f{}(); }}", depth - 1).unwrap();
    let (file, program) = (scratch.path("chain.c"), scratch.path(&format!("chain-{depth}")));
    std::fs::write(&file, source.replace("void f", "__attribute__((noipa)) void f")).unwrap();
    stdout(Command::new("gcc").args(["-O2", "-fomit-frame-pointer", &file, "-o", &program]));
    program
}

/// A shell script that starts so many of each command.
pub(crate) fn crowd(commands: &[(usize, String)]) -> String {
    commands
        .iter()
        .map(|(count, command)| format!("for _ in $(seq {count}); do {command} >/dev/null & done; "))
        .collect()
}
