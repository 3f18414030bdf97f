//! A workload that a test talks to in lines.

use std::io::{BufRead, BufReader, Write};
use std::process::{ChildStdout, Command, Stdio};

use crate::Background;

pub struct Talking {
    pub process: Background,
    output: BufReader<ChildStdout>,
}

impl Talking {
    pub fn start(command: &[String]) -> Self {
        let mut program = Command::new(&command[0]);
        let mut process =
            Background::spawn(program.args(&command[1..]).stdin(Stdio::piped()).stdout(Stdio::piped()));
        Self { output: BufReader::new(process.0.stdout.take().unwrap()), process }
    }

    pub fn pid(&self) -> String {
        self.process.pid()
    }

    pub fn say(&self, line: &str) {
        writeln!(self.process.0.stdin.as_ref().unwrap(), "{line}").unwrap();
    }

    #[track_caller]
    pub fn hear(&mut self) -> String {
        let mut line = String::new();
        assert!(self.output.read_line(&mut line).unwrap() > 0, "the workload has ended");
        line.trim_end().into()
    }
}
