//! The builds of CPython that the tests run.

use std::process::Command;

use xtask::tools::{PYTHONS, python_home};

use crate::{Scratch, stdout, workload};

const DEBIAN: &str = "/usr/bin/python3";

pub struct Interpreter {
    pub label: String,
    command: Vec<String>,
}

impl Interpreter {
    /// Static, stripped and not position-independent.
    pub fn debian() -> Self {
        Self { label: "Debian's".into(), command: vec![DEBIAN.into()] }
    }

    /// One build of each version, and Debian's.
    pub fn versions() -> Vec<Self> {
        let conda = |version: &str| Self {
            label: version.into(),
            command: vec![python_home(version).join("bin/python").to_str().unwrap().into()],
        };
        std::iter::once(Self::debian()).chain(PYTHONS.map(conda)).collect()
    }

    /// Each version also stripped and renamed, and as a shared library in a C program.
    pub fn builds(scratch: &Scratch) -> Vec<Self> {
        let mut builds = Self::versions();
        for version in PYTHONS {
            let home = python_home(version).to_str().unwrap().to_owned();
            let stripped = scratch.path(&format!("stripped-{version}"));
            stdout(Command::new("strip").args(["-o", &stripped, &format!("{home}/bin/python")]));
            let flags = [
                &format!("-L{home}/lib")[..],
                &format!("-lpython{version}"),
                &format!("-Wl,-rpath,{home}/lib"),
            ];
            let shared = scratch.compile("embed.c", &format!("shared-{version}"), &flags);
            for (label, program) in [("stripped", stripped), ("shared", shared)] {
                let environment = [format!("PYTHONHOME={home}"), format!("LD_LIBRARY_PATH={home}/lib")];
                let command = [&["env".into()][..], &environment, &[program]].concat();
                builds.push(Self { label: format!("{version} {label}"), command });
            }
        }
        builds
    }

    /// The command line for a workload. It also names the build in the output of a failing test.
    pub fn run(&self, script: &str, arguments: &[&str]) -> Vec<String> {
        println!("{script} on {}", self.label);
        let script = if script.starts_with('/') { script.into() } else { workload(script) };
        self.command
            .iter()
            .cloned()
            .chain([script])
            .chain(arguments.iter().copied().map(String::from))
            .collect()
    }
}
