//! CPython: recognising a build, and naming the frames that the kernel's walker finds.

mod catalog;
mod layouts;
mod line_table;
mod module_name;

use object::{Object, ObjectSegment, ObjectSymbol};
use profiler_common::python::{Interpreter, Layout};
use serde::{Deserialize, Serialize};

pub(crate) use self::catalog::CodeCatalog;
use crate::binary::Elf;

/// One interpreter binary. Addresses are the linker's.
#[derive(Serialize, Deserialize)]
pub(crate) struct Build {
    /// `PY_VERSION_HEX`, or zero before 3.11.
    version: u32,
    free_threaded: bool,
    /// An address in its code, which finds the mapping that says where it was loaded.
    pub(crate) evaluator: u64,
    runtime: u64,
    code_type: u64,
}

/// Goes by exported symbols, which survive stripping, renaming and embedding. This runs in a worker.
pub(crate) fn recognise(elf: &Elf) -> Option<Build> {
    const WANTED: [&[u8]; 4] = [b"_PyEval_EvalFrameDefault", b"_PyRuntime", b"PyCode_Type", b"Py_Version"];
    let names =
        elf.section_by_name(".dynstr").and_then(|section| object::ObjectSection::data(&section).ok())?;
    let mut found = [None; WANTED.len()];
    for symbol in elf.dynamic_symbols().filter(|symbol| symbol.is_definition()) {
        let name = names
            .get(symbol.elf_symbol().st_name.get(object::LittleEndian) as usize..)
            .map(crate::cursor::until_nul);
        if let Some(index) = WANTED.iter().position(|wanted| Some(*wanted) == name) {
            found[index] = Some(symbol.address());
        }
    }
    let [evaluator, runtime, code_type, version] = found;
    let word = |address: u64| {
        let bytes = elf.segments().find_map(|segment| segment.data_range(address, 8).ok()?)?;
        Some(u64::from_le_bytes(bytes.try_into().ok()?))
    };
    let runtime = runtime?;
    Some(Build {
        version: version.and_then(word).unwrap_or(0) as u32,
        free_threaded: word(runtime) == Some(u64::from_le_bytes(*b"xdebugpy"))
            && word(runtime.wrapping_add(16)) != Some(0),
        evaluator: evaluator?,
        runtime,
        code_type: code_type?,
    })
}

impl Build {
    /// The error says why this build gets native stacks only.
    pub(crate) fn layout(&self) -> Result<Layout, String> {
        let [major, minor, ..] = self.version.to_be_bytes();
        let layout = layouts::of_version(major, minor).filter(|_| !self.free_threaded);
        layout.ok_or_else(|| {
            let version = if major == 0 { "before 3.11".into() } else { format!("{major}.{minor}") };
            let flavour = if self.free_threaded { "free-threaded " } else { "" };
            format!("{flavour}CPython {version} is not supported, so it shows native stacks only")
        })
    }

    /// `bias` is what the loader added to the linker's addresses.
    pub(crate) fn loaded_at(&self, bias: u64) -> Interpreter {
        Interpreter { runtime: self.runtime.wrapping_add(bias), code_type: self.code_type.wrapping_add(bias) }
    }
}
