//! The file that Python's `pstats.Stats` reads: a marshalled dict from `(file, line, name)` to
//! `(primitive, ncalls, tottime, cumtime, callers)`.

use std::io::{self, Write};

use profiler_proto::v1::{CallCounts, CallRow, Function};

use super::calls::{parts, seconds};
use super::names::{by_file_and_name, file_or_module};
use crate::profile::{Profile, Set};
use crate::text::printable;

/// The format has no field for doubt, so an inexact function has this after its name.
const INEXACT: &str = " [inexact]";

/// With zero for every count of calls.
pub fn write_sampled(out: &mut impl Write, profile: &Profile) -> io::Result<()> {
    let as_keyed = |function: &Function| Function { line: function.line, ..by_file_and_name(function) };
    write(out, &crate::sampled_rows(&profile.rewritten(as_keyed, |_| Default::default())))
}

pub fn write(out: &mut impl Write, rows: &[CallRow]) -> io::Result<()> {
    let inexact: Set<&Function> =
        rows.iter().filter(|row| !row.inexact.is_empty()).flat_map(|row| &row.function).collect();
    let mut marshal = Marshal(Vec::new());
    let key = |marshal: &mut Marshal, function: &Function| {
        marshal.tuple(3);
        marshal.text(&printable(file_or_module(&function.file, &function.module)));
        marshal.integer(function.line.into());
        marshal.text(&format!(
            "{}{}",
            printable(&function.name),
            if inexact.contains(function) { INEXACT } else { "" }
        ));
    };
    marshal.0.push(b'{');
    for row in rows {
        let (function, counts) = parts(&row.function, row.counts);
        key(&mut marshal, &function);
        marshal.tuple(5);
        marshal.counts([counts.primitive, counts.ncalls], counts);
        marshal.0.push(b'{');
        for (caller, counts) in row.callers.iter().map(|caller| parts(&caller.function, caller.counts)) {
            key(&mut marshal, &caller);
            marshal.tuple(4);
            // In the opposite order to a function's.
            marshal.counts([counts.ncalls, counts.primitive], counts);
        }
        marshal.0.push(b'0');
    }
    marshal.0.push(b'0');
    out.write_all(&marshal.0)
}

struct Marshal(Vec<u8>);

impl Marshal {
    fn head(&mut self, tag: u8, len: usize) {
        self.0.push(tag);
        self.0.extend((len as u32).to_le_bytes());
    }

    fn tuple(&mut self, len: usize) {
        self.head(b'(', len);
    }

    fn text(&mut self, text: &str) {
        self.head(b'u', text.len());
        self.0.extend(text.as_bytes());
    }

    /// In digits of 15 bits.
    fn integer(&mut self, value: u64) {
        let digits = (u64::BITS - value.leading_zeros()).div_ceil(15);
        self.head(b'l', digits as usize);
        self.0.extend((0..digits).flat_map(|digit| ((value >> (digit * 15)) as u16 & 0x7fff).to_le_bytes()));
    }

    fn counts(&mut self, calls: [u64; 2], times: CallCounts) {
        calls.into_iter().for_each(|count| self.integer(count));
        for ns in [times.tottime_ns, times.cumtime_ns] {
            self.0.push(b'g');
            self.0.extend(seconds(ns).to_le_bytes());
        }
    }
}
