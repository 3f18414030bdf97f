//! The names and lines of the code objects that the kernel has met.

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Arc;

use foldhash::HashMap;
use profiler_common::maps::KNOWN_CODE_SLOTS;
use profiler_common::record::{CodePart, CodePartHeader};
use profiler_report::{Function, Kind};

use super::line_table::LineTable;
use super::module_name;
use crate::bpf::SharedArray;
use crate::clock::SECOND;
use crate::runtime::decode_code_points;
use crate::symbolize::Site;

pub(crate) const UNKNOWN_FUNCTION: &str = "[unknown Python function]";

const KEEP_UNUSED_NS: u64 = 120 * SECOND;
const BUDGET_BYTES: usize = 32 << 20;
/// What an entry costs beyond its names and lines.
const ENTRY_BYTES: usize = 400;

/// A function and the site of each of its lines that has been seen.
struct Lines {
    function: Arc<Function>,
    sites: RefCell<HashMap<u32, Arc<Site>>>,
}

impl Lines {
    fn site(&self, line: u32) -> Arc<Site> {
        self.sites
            .borrow_mut()
            .entry(line)
            .or_insert_with(|| Site::at_line(self.function.clone(), line))
            .clone()
    }
}

#[derive(Default)]
struct Code {
    name: Option<String>,
    file: Option<String>,
    first_line: u32,
    lines: LineTable,
    function: Option<Rc<Lines>>,
    used_ns: u64,
    /// The kernel has been told to send it again, but samples on their way may still use it.
    forgotten: bool,
}

impl Code {
    fn bytes(&self) -> usize {
        let texts = [&self.name, &self.file].into_iter().flatten().map(String::len).sum::<usize>();
        ENTRY_BYTES + 2 * texts + self.lines.bytes()
    }
}

pub(crate) struct CodeCatalog {
    codes: HashMap<u64, Code>,
    /// By content, so that forks and restarts of a program share their sites.
    functions: HashMap<Arc<Function>, Rc<Lines>>,
    known_to_kernel: SharedArray<u64>,
    /// Set when it learns more of code that has had a site, which may now be another.
    pub(crate) has_revised: bool,
}

fn slot(id: u64) -> u32 {
    id as u32 % KNOWN_CODE_SLOTS
}

impl CodeCatalog {
    pub(crate) fn new(known_to_kernel: SharedArray<u64>) -> Self {
        Self { codes: HashMap::default(), functions: HashMap::default(), known_to_kernel, has_revised: false }
    }

    pub(crate) fn learn(&mut self, header: &CodePartHeader, part: CodePart, bytes: &[u8], now_ns: u64) {
        let code = self.codes.entry(header.code).or_default();
        (code.first_line, code.used_ns, code.forgotten) = (header.first_line, now_ns, false);
        let slot = match part {
            CodePart::LineTable => {
                let lines = LineTable::decode(bytes, header.first_line, header.minor_version);
                self.has_revised |= code.function.is_some() && lines != code.lines;
                return code.lines = lines;
            }
            CodePart::Name => &mut code.name,
            CodePart::File => &mut code.file,
        };
        if slot.is_none() {
            *slot = decode_code_points(bytes, header.char_width);
            self.has_revised |= code.function.take().is_some();
        }
    }

    /// Whether the kernel takes it that the daemon has this code's names.
    pub(super) fn is_known_to_kernel(&self, id: u64) -> bool {
        self.known_to_kernel.get(slot(id)) == Some(id)
    }

    pub(super) fn make_known_to_kernel(&self, id: u64) {
        self.known_to_kernel.set(slot(id), id);
    }

    /// `None` for a frame that the interpreter made for its own use. Without an instruction there is no line.
    pub(crate) fn site(&mut self, id: u64, instruction: Option<i32>, now_ns: u64) -> Option<Arc<Site>> {
        let code = self.codes.entry(id).or_default();
        code.used_ns = now_ns;
        // The trampoline below an inlined constructor would look like a recursion.
        if code.name.as_deref() == Some("__init__") && code.file == code.name {
            return None;
        }
        let line = match instruction {
            // A frame that has not started points just before its bytecode.
            Some(-2..0) => code.first_line,
            Some(offset @ 0..) => code.lines.line(offset as u32),
            _ => 0,
        };
        let function = code.function.get_or_insert_with(|| {
            let file = code.file.clone().unwrap_or_default();
            let function = Arc::new(Function {
                name: code.name.clone().unwrap_or_else(|| UNKNOWN_FUNCTION.into()),
                module: module_name::of_file(&file),
                file,
                line: code.first_line,
                kind: Kind::Python.into(),
                plumbing: false,
            });
            let new = || Rc::new(Lines { function: function.clone(), sites: RefCell::default() });
            self.functions.entry(function.clone()).or_insert_with(new).clone()
        });
        Some(function.site(line))
    }

    /// Forgets the code that has gone longest unused. Every sample up to the last sweep must be in.
    pub(crate) fn sweep(&mut self, now_ns: u64) {
        let known = &self.known_to_kernel;
        self.codes.retain(|id, code| !code.forgotten || known.get(slot(*id)) == Some(*id));
        self.functions.retain(|_, lines| Rc::strong_count(lines) > 1);
        let mut newest_first: Vec<_> = self.codes.iter_mut().collect();
        newest_first.sort_unstable_by_key(|(_, code)| std::cmp::Reverse(code.used_ns));
        let mut bytes = 0;
        for (id, code) in newest_first {
            bytes += code.bytes();
            code.forgotten = bytes > BUDGET_BYTES || code.used_ns + KEEP_UNUSED_NS < now_ns;
            if code.forgotten && known.get(slot(*id)) == Some(*id) {
                known.set(slot(*id), 0);
            }
        }
    }
}
