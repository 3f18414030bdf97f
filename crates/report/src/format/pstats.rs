//! The file that Python's `pstats.Stats` reads: a marshalled dict from `(file, line, name)` to
//! `(primitive, ncalls, tottime, cumtime, callers)`.

use std::io::{self, Write};

use profiler_proto::v1::{CallCounts, CallRow, Function, Kind};

use super::calls::seconds;
use super::names::{by_file_and_name, file_or_module};
use crate::accounting::calls::{Counted, for_each_sampled_row};
use crate::profile::{Profile, Set};
use crate::symbols::{FunctionRef, PackedFunction};
use crate::text::printable;

/// The format has no field for doubt, so an inexact function has this after its name.
const INEXACT: &str = " [inexact]";

/// Without its brackets. `None` for any other function.
pub(super) fn builtin_as_in_cprofile(function: FunctionRef) -> Option<String> {
    (function.kind() == Kind::Builtin).then(|| match (function.name.rsplit_once('.'), function.module) {
        (Some((class, name)), "builtins") => format!("method '{name}' of '{class}' objects"),
        (Some((class, name)), module) => format!("method '{name}' of '{module}.{class}' objects"),
        (None, "") => format!("built-in method {}", function.name),
        (None, module) => format!("built-in method {module}.{}", function.name),
    })
}

/// With zero for every count of calls.
pub fn write_sampled(out: &mut impl Write, profile: Profile) -> io::Result<()> {
    let profile = profile.with_functions(|new, function| match function.kind() {
        Kind::Builtin => function,
        _ => PackedFunction { line: function.line, ..by_file_and_name(new, function) },
    });
    Marshal { out, inexact: Set::default() }
        .dict(|marshal| for_each_sampled_row(&profile, |function, callers| marshal.row(function, callers)))
}

pub fn write(out: &mut impl Write, rows: &[CallRow]) -> io::Result<()> {
    fn counted(function: &Option<Function>, counts: Option<CallCounts>) -> Counted<'_> {
        (function.as_ref().map(Into::into).unwrap_or_default(), counts.unwrap_or_default())
    }
    let inexact = rows.iter().filter(|row| !row.inexact.is_empty()).flat_map(|row| &row.function);
    Marshal { out, inexact: inexact.map(Into::into).collect() }.dict(|marshal| {
        rows.iter().try_for_each(|row| {
            let callers: Vec<_> =
                row.callers.iter().map(|caller| counted(&caller.function, caller.counts)).collect();
            marshal.row(counted(&row.function, row.counts), &callers)
        })
    })
}

struct Marshal<'a, Out> {
    out: Out,
    inexact: Set<FunctionRef<'a>>,
}

impl<Out: Write> Marshal<'_, Out> {
    fn row(&mut self, (function, counts): Counted, callers: &[Counted]) -> io::Result<()> {
        self.key(function)?;
        self.head(b'(', 5)?;
        self.counts([counts.primitive, counts.ncalls], counts)?;
        self.dict(|marshal| {
            callers.iter().try_for_each(|&(caller, counts)| {
                marshal.key(caller)?;
                marshal.head(b'(', 4)?;
                // In the opposite order to a function's.
                marshal.counts([counts.ncalls, counts.primitive], counts)
            })
        })
    }

    fn key(&mut self, function: FunctionRef) -> io::Result<()> {
        self.head(b'(', 3)?;
        let builtin = builtin_as_in_cprofile(function).map(|name| format!("<{name}>"));
        self.text(if builtin.is_some() { "~" } else { file_or_module(function.file, function.module) }, "")?;
        self.integer(function.line.into())?;
        self.text(
            builtin.as_deref().unwrap_or(function.name),
            if self.inexact.contains(&function) { INEXACT } else { "" },
        )
    }

    fn dict(&mut self, items: impl FnOnce(&mut Self) -> io::Result<()>) -> io::Result<()> {
        self.out.write_all(b"{")?;
        items(self)?;
        self.out.write_all(b"0")
    }

    fn head(&mut self, tag: u8, len: usize) -> io::Result<()> {
        self.out.write_all(&[tag])?;
        self.out.write_all(&(len as u32).to_le_bytes())
    }

    fn text(&mut self, text: &str, suffix: &str) -> io::Result<()> {
        let text = printable(text);
        self.head(b'u', text.len() + suffix.len())?;
        self.out.write_all(text.as_bytes())?;
        self.out.write_all(suffix.as_bytes())
    }

    /// In digits of 15 bits.
    fn integer(&mut self, value: u64) -> io::Result<()> {
        let digits = (u64::BITS - value.leading_zeros()).div_ceil(15);
        self.head(b'l', digits as usize)?;
        (0..digits).try_for_each(|digit| {
            self.out.write_all(&((value >> (digit * 15)) as u16 & 0x7fff).to_le_bytes())
        })
    }

    fn counts(&mut self, calls: [u64; 2], times: CallCounts) -> io::Result<()> {
        calls.into_iter().try_for_each(|count| self.integer(count))?;
        [times.tottime_ns, times.cumtime_ns].into_iter().try_for_each(|ns| {
            self.out.write_all(b"g")?;
            self.out.write_all(&seconds(ns).to_le_bytes())
        })
    }
}
