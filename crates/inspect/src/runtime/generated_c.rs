//! The C file that Cython or mypyc wrote, which ties DWARF's lines to the source's.

use std::collections::VecDeque;
use std::io::{BufRead, BufReader, Read};
use std::ops::RangeInclusive;
use std::path::Path;
use std::time::Duration;

use foldhash::HashMap;

use crate::files::{Companions, written};

const LINES_BEFORE: usize = 16;
const MAX_BYTES: u64 = 256 << 20;
/// An installer may write a wheel's C file a little after its binary.
const UNPACKING_TIME: Duration = Duration::from_secs(60);

/// A C line that stands for a source line.
#[derive(Debug, PartialEq)]
pub(super) struct Mark {
    pub(super) c_line: u32,
    pub(super) file: String,
    pub(super) line: u32,
}

/// Reads the mark, if any, that a C line makes. It is also given its number and the lines before,
/// nearest first.
pub(super) type ReadMark = fn(text: &str, c_line: u32, before: &VecDeque<String>) -> Option<Mark>;

#[derive(Default)]
pub(super) struct GeneratedC {
    marks: Vec<Mark>,
    definitions: HashMap<String, RangeInclusive<u32>>,
}

impl GeneratedC {
    pub(super) fn parse(source: impl BufRead, read_mark: ReadMark) -> Self {
        let (mut parsed, mut before, mut open) = (Self::default(), VecDeque::new(), None);
        for (bytes, c_line) in source.split(b'\n').map_while(Result::ok).zip(1..) {
            let text = String::from_utf8_lossy(&bytes).trim_start_matches('\u{feff}').trim_end().to_owned();
            let is_in_order = |mark: &Mark| parsed.marks.last().is_none_or(|last| last.c_line <= mark.c_line);
            let mark = read_mark(&text, c_line, &before).filter(is_in_order);
            parsed.marks.extend(mark);
            if let Some(name) = defined_function(&text) {
                open = Some((name.to_owned(), c_line));
            }
            // A block in a function's body may end at the margin too, so the last such brace counts.
            if let (Some((name, start)), "}") = (&open, text.as_str()) {
                parsed.definitions.insert(name.clone(), *start..=c_line);
            }
            before.push_front(text);
            before.truncate(LINES_BEFORE);
        }
        parsed
    }

    /// Where `function` begins, if `c_line` lies in it. If not, this is not the file that was compiled.
    pub(super) fn start_of(&self, function: &str, c_line: u32) -> Option<u32> {
        self.definitions.get(function).filter(|lines| lines.contains(&c_line)).map(|lines| *lines.start())
    }

    pub(super) fn mark_at_or_before(&self, c_line: u32) -> Option<&Mark> {
        self.marks[..self.marks.partition_point(|mark| mark.c_line <= c_line)].last()
    }
}

/// The function whose definition a line begins.
fn defined_function(text: &str) -> Option<&str> {
    let is_word = |c: char| c.is_alphanumeric() || c == '_';
    let head =
        text.split_once('(').filter(|_| text.starts_with(char::is_alphabetic) && !text.contains(';'))?.0;
    head.rsplit_once(|c| !is_word(c)).map(|(_, name)| name).filter(|name| !name.is_empty())
}

/// The C files of one binary, each read once.
pub(super) struct Sources {
    read_mark: ReadMark,
    files: HashMap<String, Option<GeneratedC>>,
}

impl Sources {
    pub(super) fn new(read_mark: ReadMark) -> Self {
        Self { read_mark, files: HashMap::default() }
    }

    /// The file at DWARF's path, or else beside the binary. One that is newer than the binary has
    /// been generated again, and would give wrong lines.
    pub(super) fn get(&mut self, path: &str, companions: &Companions) -> Option<&GeneratedC> {
        let read = || {
            let beside = || Some((companions.open(Path::new(Path::new(path).file_name()?))?, UNPACKING_TIME));
            let (file, slack) =
                companions.open(Path::new(path)).map(|file| (file, Duration::ZERO)).or_else(beside)?;
            if companions.errors.tolerate(written(&file))? > companions.binary_written + slack {
                return None;
            }
            let text = companions.errors.reader(&file, 0).take(MAX_BYTES);
            Some(GeneratedC::parse(BufReader::new(text), self.read_mark))
        };
        if !self.files.contains_key(path) {
            let parsed = read();
            self.files.insert(path.into(), parsed);
        }
        self.files[path].as_ref()
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use profiler_testing::{damaged, seeded};

    const SOURCE: &str =
        "static int f(int); /*proto*/\n@7\nstatic PyObject *f(int x,\nint y\n) {\n  g(x);\n@9\n}\n";

    fn parse(source: &[u8]) -> GeneratedC {
        GeneratedC::parse(source, |text, c_line, _| {
            Some(Mark { c_line, file: String::new(), line: text.strip_prefix('@')?.parse().ok()? })
        })
    }

    #[test]
    fn finds_definitions_and_marks_however_lines_end() {
        for source in [SOURCE.into(), format!("\u{feff}{}", SOURCE.replace('\n', "\r\n"))] {
            let parsed = parse(source.as_bytes());
            assert_eq!(
                [1, 3, 8, 9].map(|c_line| parsed.start_of("f", c_line)),
                [None, Some(3), Some(3), None]
            );
            assert_eq!(
                [1, 6, 8].map(|c_line| parsed.mark_at_or_before(c_line).map(|mark| mark.line)),
                [None, Some(7), Some(9)]
            );
        }
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn damage_leaves_marks_in_order(source in damaged(SOURCE.into())) {
            prop_assert!(parse(&source).marks.is_sorted_by_key(|mark| mark.c_line));
        }
    }
}
