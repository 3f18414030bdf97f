//! Cython and mypyc modules, built as their users would.

use std::process::Command;

use xtask::tools::python_packages;

use crate::{Interpreter, Recorded, Scratch, record_prepared, stdout, workload};

/// A module compiled in a folder of its own.
pub struct Built {
    pub scratch: Scratch,
    source: String,
    python: fn() -> Interpreter,
}

/// Debian's Python gives extensions DWARF, and conda-forge's does not.
pub const WITH_DWARF: fn() -> Interpreter = Interpreter::debian;
pub const WITHOUT_DWARF: fn() -> Interpreter = || Interpreter::conda("3.11").with("CFLAGS", "-O2 -g0");

impl Built {
    pub fn new(python: fn() -> Interpreter, packages: &str, file: &str, compiler: &[&str]) -> Self {
        let mut source = std::fs::read_to_string(workload(&format!("compiled/{file}"))).unwrap();
        if packages == "old-cython" {
            source = source.replace("größe", "ascii_only");
        }
        let scratch = Scratch::default();
        std::fs::write(scratch.path(file), &source).unwrap();
        let command = python()
            .with("PYTHONPATH", python_packages(packages))
            .command_line(&[compiler, &[file]].concat());
        stdout(Command::new(&command[0]).args(&command[1..]).current_dir(scratch.path("")));
        Self { scratch, source, python }
    }

    pub fn cython(python: fn() -> Interpreter, packages: &str, options: &[&str]) -> Self {
        Self::new(
            python,
            packages,
            "shapes.pyx",
            &[&["-m", "Cython.Build.Cythonize", "-i"], options].concat(),
        )
    }

    pub fn python(&self) -> Interpreter {
        (self.python)().with("PYTHONPATH", self.scratch.path(""))
    }

    pub fn record(&self, module: &str) -> Recorded {
        record_prepared(&self.python().run("drive.py", &[module]))
    }

    pub fn strip(&self, option: &str) {
        stdout(
            Command::new("sh")
                .args(["-c", &format!("strip {option} *.so")])
                .current_dir(self.scratch.path("")),
        );
    }

    /// Each function that a comment names, and that comment's line.
    pub fn marked(&self) -> Vec<(&str, u32)> {
        let lines = self.source.lines().zip(1..);
        lines
            .filter_map(|(text, line)| Some((text.split_once("  # ")?.1, line)))
            .filter(|(name, _)| *name != "ascii_only")
            .collect()
    }
}
