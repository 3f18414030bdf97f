//! A folder for one test, and the programs that it compiles there.

use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use tempfile::TempDir;

use crate::stdout;

pub fn workload(name: &str) -> String {
    format!("{}/workloads/{name}", env!("CARGO_MANIFEST_DIR"))
}

pub struct Scratch(TempDir);

impl Default for Scratch {
    fn default() -> Self {
        Self(tempfile::Builder::new().permissions(PermissionsExt::from_mode(0o755)).tempdir().unwrap())
    }
}

impl Scratch {
    pub fn path(&self, name: &str) -> String {
        self.0.path().join(name).to_str().unwrap().into()
    }

    /// Optimised and without frame pointers, as distributions build.
    pub fn compile(&self, source: &str, name: &str, flags: &[&str]) -> String {
        let mut compiler = Command::new(if source.ends_with(".cc") { "g++" } else { "gcc" });
        compiler.args(["-O2", "-fomit-frame-pointer", "-Wall", "-Wextra", "-Werror", "-pthread"]);
        stdout(compiler.arg(workload(source)).arg("-o").arg(self.path(name)).args(flags));
        self.path(name)
    }
}
