//! A code object's function and lines, from its parts.

use profiler_common::record::{CodePart, PythonEntry};
use profiler_model::bytes::decode_code_points;
use profiler_model::inspection::CodeToName;
use profiler_model::mark::marked;
use profiler_model::{Function, Kind};

use super::line_table::LineTable;
use super::module_name;
use crate::call::Call;

pub(super) const UNKNOWN_FUNCTION: &str = "[unknown Python function]";
const MODULE: &str = "<module>";

/// The call at each instruction, or none in code that the interpreter made for its own use.
pub(super) fn of_code(code: &CodeToName) -> Vec<Vec<Call>> {
    let parts = |kind: CodePart| code.parts.iter().filter(move |part| part.header.part == kind as u32);
    let text = |kind| parts(kind).find_map(|part| decode_code_points(&part.bytes, part.header.char_width));
    let (name, file) = (text(CodePart::Name), text(CodePart::File).unwrap_or_default());
    // The trampoline below an inlined constructor would look like a recursion.
    if name.as_deref() == Some("__init__") && file == "__init__" {
        return vec![Vec::new(); code.instructions.len()];
    }
    let first_line = code.parts.last().map_or(0, |part| part.header.first_line);
    let lines = parts(CodePart::LineTable).next_back().map_or_else(LineTable::default, |part| {
        LineTable::decode(&part.bytes, part.header.first_line, part.header.minor_version)
    });
    let (name, module) = (name.as_deref().unwrap_or(UNKNOWN_FUNCTION), module_name::of_file(&file));
    // Only these can share their name, file and first line with other code.
    let is_generated = file.starts_with('<') && !file.starts_with("<frozen ");
    let may_have_namesake =
        (name.ends_with('>') || is_generated) && ![MODULE, UNKNOWN_FUNCTION].contains(&name);
    let name = match parts(CodePart::LineTable).next_back().filter(|_| may_have_namesake) {
        Some(table) => marked(
            name,
            crc32fast::hash(&[&table.bytes[..], &table.header.fingerprint.to_le_bytes()].concat()),
        ),
        None => name.into(),
    };
    let function = Function { file, line: first_line, ..Function::new(name, module, Kind::Python) };
    let line = |instruction: &Option<i32>| match *instruction {
        // A frame that has not started points just before its bytecode.
        Some(-2..0) => first_line,
        Some(offset @ 0..) => lines.line(offset as u32),
        _ => 0,
    };
    let call = |at: &Option<i32>| match at.and_then(PythonEntry::compiled_line) {
        Some(line) => Call::new(Function { kind: Kind::Nuitka.into(), ..function.clone() }, line),
        None => Call::new(function.clone(), line(at)),
    };
    code.instructions.iter().map(|at| vec![call(at)]).collect()
}

#[cfg(test)]
mod tests {
    use profiler_common::record::CodePartHeader;
    use profiler_model::inspection::CodePartBytes;

    use super::*;

    /// Of code that begins at line 10, in CPython 3.9.
    fn named(parts: &[&[u8]]) -> Vec<(String, u32)> {
        let parts = parts.iter().zip(0..).map(|(bytes, part)| {
            let header = CodePartHeader {
                part,
                first_line: 10,
                char_width: 1,
                minor_version: 9,
                ..bytemuck::zeroed()
            };
            CodePartBytes { header, bytes: bytes.to_vec() }.into()
        });
        let calls =
            of_code(&CodeToName { parts: parts.collect(), instructions: vec![Some(-2), Some(4), None] });
        assert_eq!(calls.len(), 3);
        calls.into_iter().flatten().map(|call| (call.function.name, call.line)).collect()
    }

    #[test]
    fn names_what_it_has_the_parts_of_and_hides_a_trampoline() {
        assert_eq!(named(&[b"f", b"app.py", &[0, 1, 4, 2]]), [10, 13, 0].map(|line| ("f".into(), line)));
        assert_eq!(named(&[]), [0; 3].map(|line| (UNKNOWN_FUNCTION.into(), line)));
        assert_eq!(named(&[b"__init__", b"__init__"]), []);
    }
}
