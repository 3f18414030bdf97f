//! The names and line tables of an interpreter's code objects, as the kernel would send them.

use foldhash::HashMap;
use profiler_common::memory::Memory;
use profiler_common::record::{CodePart, CodePartHeader};
use profiler_common::runtime::python::Text;
use profiler_model::CodeId;
use profiler_model::inspection::CodePartBytes;

use crate::memory::Peek;

const MAX_NAME_BYTES: u64 = 256 << 10;
const MAX_LINE_TABLE_BYTES: u64 = 8 << 20;
/// No more code objects are read for a reply that has this much of them.
const MAX_REPLY_BYTES: usize = 32 << 20;

/// Those of one reply.
#[derive(Default)]
pub(crate) struct CodeParts {
    pub(crate) parts: Vec<CodePartBytes>,
    bytes: usize,
    /// What [`Self::add`] said of each.
    seen: HashMap<CodeId, bool>,
}

impl CodeParts {
    /// Adds the parts of a code object or a builtin. True if reading it again would give no more.
    pub(crate) fn add(
        &mut self,
        id: CodeId,
        mut locate: impl FnMut(CodePart) -> Option<(CodePartHeader, Text)>,
        memory: &impl Memory,
    ) -> bool {
        if let Some(is_settled) = self.seen.get(&id) {
            return *is_settled;
        }
        if self.is_full() {
            return false;
        }
        let mut is_settled = false;
        for part in [CodePart::Name, CodePart::File, CodePart::LineTable] {
            let Some((header, text)) = locate(part) else { continue };
            let most = if part == CodePart::LineTable { MAX_LINE_TABLE_BYTES } else { MAX_NAME_BYTES };
            let bytes = memory.bytes(text.address, text.bytes, most);
            is_settled |= part == CodePart::Name && (bytes.is_some() || text.bytes > most);
            self.bytes += bytes.as_ref().map_or(0, Vec::len);
            self.parts.extend(bytes.map(|bytes| CodePartBytes { header, bytes }));
        }
        self.seen.insert(id, is_settled);
        is_settled
    }

    pub(super) fn is_full(&self) -> bool {
        self.bytes >= MAX_REPLY_BYTES
    }
}
