//! Perf maps: a line of `START SIZE name` for each piece of generated code.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{BufRead, BufReader, Read};
use std::ops::Range;
use std::os::unix::fs::MetadataExt;
use std::rc::Rc;

use profiler_model::inspection::{Failure, Names};
use profiler_model::{Function, Kind, ProgramId};
use rangemap::RangeMap;

use super::JIT_MODULE;
use crate::call::{Call, names};
use crate::files::{ReadErrors, Result, unreadable};

const KEPT_MAPS: usize = 8;
const MAX_FILE_BYTES: u64 = 1 << 30;
const MAX_LINE_BYTES: u64 = 4096;
const MAX_HELD_BYTES: usize = 64 << 20;
const ENTRY_BYTES: usize = 64;

/// The maps that were used last, by program and inode.
#[derive(Default)]
pub(crate) struct PerfMaps(VecDeque<((ProgramId, u64), PerfMap)>);

#[derive(Default)]
struct PerfMap {
    names: RangeMap<u64, Rc<str>>,
    read_bytes: u64,
}

impl PerfMaps {
    pub(crate) fn name(&mut self, program: ProgramId, file: &File, addresses: &[u64]) -> Result<Names> {
        let stat = file.metadata().map_err(unreadable)?;
        let (id, len) = ((program, stat.ino()), stat.len());
        if len > MAX_FILE_BYTES {
            return Err(Failure::Malformed("the map is too large".into()));
        }
        let known = self.0.iter().position(|(other, _)| *other == id).and_then(|index| self.0.remove(index));
        let mut map = known.map(|(_, map)| map).filter(|map| map.read_bytes <= len).unwrap_or_default();
        map.read(BufReader::new(
            ReadErrors::default().reader(file, map.read_bytes).take(len - map.read_bytes),
        ))?;

        let call = |address| map.names.get(address).map(|name| Call::new(function(name), 0));
        let names = names(addresses.iter().map(|address| Vec::from_iter(call(address))));
        self.0.push_front((id, map));
        self.0.truncate(KEPT_MAPS);
        Ok(names)
    }
}

impl PerfMap {
    /// A later line wins, and one that is still being written is left for the next time.
    fn read(&mut self, mut text: impl BufRead) -> Result<()> {
        let (mut line, mut added_bytes) = (Vec::new(), 0);
        loop {
            line.clear();
            let mut len =
                text.by_ref().take(MAX_LINE_BYTES).read_until(b'\n', &mut line).map_err(unreadable)?;
            if !line.ends_with(b"\n") {
                let rest = text.skip_until(b'\n').map_err(unreadable)?;
                if rest == 0 {
                    return Ok(());
                }
                len += rest;
            }
            self.read_bytes += len as u64;
            if let Some((range, name)) = parse(&String::from_utf8_lossy(&line)) {
                added_bytes += name.len() + ENTRY_BYTES;
                self.names.insert(range, name.into());
            }
            if added_bytes > MAX_HELD_BYTES / 4 {
                added_bytes = 0;
                let held: usize = self.names.iter().map(|(_, name)| name.len() + ENTRY_BYTES).sum();
                if held > MAX_HELD_BYTES {
                    return Err(Failure::Malformed("the map names too much code".into()));
                }
            }
        }
    }
}

fn parse(line: &str) -> Option<(Range<u64>, &str)> {
    let mut fields = line.trim_start_matches('\u{feff}').trim().splitn(3, ' ');
    let mut number = || u64::from_str_radix(fields.next()?.trim_start_matches("0x"), 16).ok();
    let (start, size) = (number()?, number().filter(|size| *size > 0)?);
    Some((start..start.checked_add(size)?, fields.next()?))
}

/// V8 writes `JS:*name file:line:column`, with a mark for the tier. The tiers are one function.
fn function(name: &str) -> Function {
    let named = |name: &str| Function::new(name, JIT_MODULE, Kind::Native);
    let javascript = || {
        let rest = ["JS:", "LazyCompile:", "Function:", "Script:", "Eval:"]
            .iter()
            .find_map(|tag| name.strip_prefix(tag))?;
        let (rest, line) = rest.rsplit_once(':')?.0.rsplit_once(':')?;
        // An `o` before the mark is for code that was entered in the middle of a loop.
        let rest = rest.strip_prefix('o').filter(|rest| rest.starts_with(['*', '+'])).unwrap_or(rest);
        let rest = rest.trim_start_matches(['*', '~', '^', '+', '\'']);
        let split = [" /", " file:", " node:"]
            .iter()
            .filter_map(|start| rest.find(start))
            .min()
            .or(rest.rfind(' '))?;
        let name = if split == 0 { "(anonymous)" } else { &rest[..split] };
        Some(Function { file: rest[split + 1..].into(), line: line.parse().ok()?, ..named(name) })
    };
    // One of CPython's trampolines, which a walk from a copy of the stack may fail to pass over.
    javascript().unwrap_or_else(|| Function { plumbing: name.starts_with("py::"), ..named(name) })
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;
    use profiler_testing::{damaged, seeded};

    #[test]
    fn reads_v8s_names() {
        for (text, expected) in [
            ("JS:*fib /srv/my app.js:3:13", ("fib", "/srv/my app.js", 3)),
            ("JS:~get size node:internal/url:9:1", ("get size", "node:internal/url", 9)),
            ("JS:o+open /a.js:2:1", ("open", "/a.js", 2)),
            ("JS:^ /a.js:1:1", ("(anonymous)", "/a.js", 1)),
            ("Builtin:ArrayMap", ("Builtin:ArrayMap", "", 0)),
        ] {
            let function = function(text);
            assert_eq!((&*function.name, &*function.file, function.line), expected);
        }
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn the_last_line_that_covers_an_address_names_it(
            pieces in vec((0..40u64, 0..9u64, "[a-zé]( ?[a-z;]){0,3}"), 0..12), cut in 0..200usize, end in "\r?\n",
        ) {
            let text: String = pieces.iter().map(|(start, size, name)| format!("{start:x} 0x{size:x} {name}{end}")).collect();
            let mut map = PerfMap::default();
            map.read(&text.as_bytes()[..cut.min(text.len())]).unwrap();
            map.read(&text.as_bytes()[map.read_bytes as usize..]).unwrap();
            for address in 0..50 {
                let last = pieces.iter().rfind(|(start, size, _)| (*start..start + size).contains(&address));
                prop_assert_eq!(map.names.get(&address).map(|name| &**name), last.map(|(.., name)| &**name));
            }
        }

        #[test]
        fn a_damaged_map_is_read_no_further_than_its_end(text in damaged(b"ffffffffffffff00 fe JS:*f /a.js:1:2\n10 4 JS:~ b:1:\n".into())) {
            let mut map = PerfMap::default();
            map.read(&text[..]).unwrap();
            prop_assert!(map.read_bytes as usize <= text.len());
            prop_assert!(map.names.iter().all(|(_, name)| function(name).module == JIT_MODULE));
        }
    }
}
