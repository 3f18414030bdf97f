//! The builds of CPython that the tests run.

use std::process::Command;

use xtask::tools::{PYTHONS, python_home};

use crate::{Scratch, stdout, workload};

pub struct Interpreter {
    /// As in [`PYTHONS`].
    pub version: &'static str,
    pub program: String,
    environment: Vec<String>,
}

impl Interpreter {
    fn new(version: &'static str, program: String) -> Self {
        Self {
            version,
            program,
            environment: vec!["PYTHONDONTWRITEBYTECODE=1".into(), "PYTHONUTF8=1".into()],
        }
    }

    /// Static, stripped and not position-independent.
    pub fn debian() -> Self {
        Self::new("3.11", "/usr/bin/python3".into())
    }

    /// Static, and built with PGO and LTO.
    pub fn conda(version: &'static str) -> Self {
        Self::new(version, python_home(version).join("bin/python").to_str().unwrap().into())
    }

    /// One build of each version, and Debian's.
    pub fn versions() -> Vec<Self> {
        std::iter::once(Self::debian()).chain(PYTHONS.map(Self::conda)).collect()
    }

    /// Enough for what hardly differs between versions.
    pub fn some_versions() -> Vec<Self> {
        vec![Self::conda("3.8"), Self::debian(), Self::conda("3.13"), Self::conda("3.14t")]
    }

    /// Each version also stripped and renamed, and as a shared library in a C program.
    pub fn builds(scratch: &Scratch) -> Vec<Self> {
        Self::builds_with(scratch, &PYTHONS)
    }

    /// One build of each version, but only an old and a new one in those other forms.
    pub fn some_builds(scratch: &Scratch) -> Vec<Self> {
        Self::builds_with(scratch, &["3.8", "3.14"])
    }

    fn builds_with(scratch: &Scratch, repackaged: &[&'static str]) -> Vec<Self> {
        let mut builds = Self::versions();
        builds.push(Self::new(
            "3.11",
            scratch.compile("embed.c", "shared-debian", &["-DLAUNCHER", "-lpython3.11"]),
        ));
        for &version in repackaged {
            let home = python_home(version).to_str().unwrap().to_owned();
            let stripped = scratch.path(&format!("stripped-{version}"));
            stdout(Command::new("strip").args(["-o", &stripped, &format!("{home}/bin/python")]));
            // conda-forge has no shared library of 3.15.
            builds.extend((version != "3.15").then(|| Self::embedded(scratch, version, &["-DLAUNCHER"])));
            builds.push(Self::away_from_home(version, stripped));
        }
        builds
    }

    /// `embed.c`, linked with a version's shared library.
    pub fn embedded(scratch: &Scratch, version: &'static str, flags: &[&str]) -> Self {
        let library = [&*format!("-L{}/lib", python_home(version).display()), &format!("-lpython{version}")];
        let program = scratch.compile("embed.c", &format!("shared-{version}"), &[flags, &library].concat());
        Self::away_from_home(version, program)
    }

    fn away_from_home(version: &'static str, program: String) -> Self {
        let home = python_home(version);
        Self::new(version, program).with("PYTHONHOME", &home).with("LD_LIBRARY_PATH", home.join("lib"))
    }

    pub fn with(mut self, variable: &str, value: impl AsRef<std::ffi::OsStr>) -> Self {
        self.environment.push(format!("{variable}={}", value.as_ref().display()));
        self
    }

    pub fn minor(&self) -> u32 {
        self.version[2..].trim_end_matches('t').parse().unwrap()
    }

    /// The command line for these arguments. It also names the build in the output of a failing test.
    pub fn command_line(&self, arguments: &[&str]) -> Vec<String> {
        println!("on {}", self.program);
        let words = self
            .environment
            .iter()
            .map(String::as_str)
            .chain([&*self.program])
            .chain(arguments.iter().copied());
        std::iter::once("env").chain(words).map(String::from).collect()
    }

    pub fn run(&self, script: &str, arguments: &[&str]) -> Vec<String> {
        self.command_line(&[&[&*workload(script)], arguments].concat())
    }
}
