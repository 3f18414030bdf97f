//! `profctl ui`, and Chromium on it.

use std::fmt::Write;
use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};

use crate::{Background, stdout};

pub struct Page {
    pub address: String,
    server: Background,
}

impl Page {
    pub fn serve(ui: &mut Command) -> Self {
        let (mut server, mut address) =
            (Background::spawn(ui.stdout(Stdio::piped()).stderr(Stdio::null())), String::new());
        BufReader::new(server.0.stdout.as_mut().unwrap()).read_line(&mut address).unwrap();
        Self { address: address.trim().into(), server }
    }

    pub fn pid(&self) -> String {
        self.server.pid()
    }
}

/// Runs a scenario of `browser/scenarios.cjs`, and gives what it printed.
pub fn browse(scenario: &str, arguments: &[&str]) -> String {
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/browser/scenarios.cjs");
    stdout(xtask::tools::node("node").unwrap().args([script, scenario]).args(arguments))
}

/// Folded text with 100,000 distinct stacks of 25 frames, and with one stack 5,000 deep.
pub fn large_profiles() -> [String; 2] {
    let mut wide = String::new();
    for stack in 0..100_000u32 {
        for level in 0..25 {
            write!(
                wide,
                "{}f{level}_{}",
                if level == 0 { "" } else { ";" },
                (stack >> (24 - level).min(17)) % 97
            )
            .unwrap();
        }
        wide += &format!(";leaf{};end {}\n", stack % 1000, 1 + stack % 3);
    }
    [wide, (0..5000).map(|level| format!("level{level}")).collect::<Vec<_>>().join(";") + " 7\n"]
}
