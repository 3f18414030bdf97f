//! The names and line tables of the code objects that the kernel has met, as it sent them. A worker reads them.

use std::cmp::Reverse;
use std::sync::Arc;

use foldhash::HashMap;
use profiler_common::record::CodePart;
use profiler_model::CodeId;
use profiler_model::inspection::CodePartBytes;
use profiler_model::time::SECOND;

use crate::protocol::KernelCommand;
use crate::round::Round;

/// The id of code that could not be read. No names are ever learnt under it.
pub(crate) const UNKNOWN_CODE: CodeId = CodeId(1);

const KEEP_UNUSED_NS: u64 = 120 * SECOND;
/// What an entry costs beyond its parts' bytes.
const ENTRY_BYTES: usize = 400;

#[derive(Default)]
struct Code {
    /// By [`CodePart`].
    parts: [Option<Arc<CodePartBytes>>; 3],
    /// Its missing parts cannot be read.
    is_settled: bool,
    used_ns: u64,
    /// The kernel has been told to send it again, but samples on their way may still use it.
    is_forgotten: bool,
}

impl Code {
    fn bytes(&self) -> usize {
        ENTRY_BYTES + self.parts.iter().flatten().map(|part| part.bytes.len()).sum::<usize>()
    }
}

/// What is known of one code object.
pub(crate) struct CodeParts {
    pub(crate) parts: Vec<Arc<CodePartBytes>>,
    pub(crate) has_name: bool,
    /// No more parts will come.
    pub(crate) is_final: bool,
}

pub(crate) struct CodeCatalog {
    codes: HashMap<CodeId, Code>,
    bytes: usize,
    budget_bytes: usize,
}

impl CodeCatalog {
    pub(crate) fn new(budget_bytes: usize) -> Self {
        Self { codes: HashMap::default(), bytes: 0, budget_bytes }
    }

    pub(crate) fn learn(&mut self, part: CodePartBytes, now_ns: u64) {
        let code = self.codes.entry(CodeId(part.header.code)).or_insert_with(|| {
            self.bytes += ENTRY_BYTES;
            Code::default()
        });
        (code.used_ns, code.is_forgotten) = (now_ns, false);
        if let Some(slot @ None) = code.parts.get_mut(part.header.part as usize) {
            self.bytes += part.bytes.len();
            *slot = Some(part.into());
        }
    }

    /// Without this, each sample would wake the daemon, which would then run between two ticks in the thread's stead.
    pub(crate) fn settle(&mut self, id: CodeId, round: &mut Round) {
        self.codes.entry(id).and_modify(|code| code.is_settled = true);
        round.kernel(KernelCommand::KnowCode(id));
    }

    pub(crate) fn get(&mut self, id: CodeId, now_ns: u64) -> CodeParts {
        let Some(code) = self.codes.get_mut(&id) else {
            return CodeParts { parts: Vec::new(), has_name: false, is_final: id == UNKNOWN_CODE };
        };
        code.used_ns = now_ns;
        CodeParts {
            parts: code.parts.iter().flatten().cloned().collect(),
            has_name: code.parts[CodePart::Name as usize].is_some(),
            is_final: code.is_settled || code.parts.iter().all(Option::is_some),
        }
    }

    /// Forgets the code that has gone longest unused, with a sweep's notice. Every sample up to the last sweep must be in.
    pub(crate) fn sweep(&mut self, round: &mut Round) {
        self.codes.retain(|_, code| !code.is_forgotten);
        let mut newest_first: Vec<_> = self.codes.iter_mut().collect();
        newest_first.sort_unstable_by_key(|(_, code)| Reverse(code.used_ns));
        self.bytes = 0;
        for (id, code) in newest_first {
            self.bytes += code.bytes();
            code.is_forgotten =
                self.bytes > self.budget_bytes / 2 || code.used_ns + KEEP_UNUSED_NS < round.now.ns;
            if code.is_forgotten {
                round.kernel(KernelCommand::ForgetCode(*id));
            }
        }
    }

    /// In a flood, drops without notice what has had its notice already, and then the largest.
    pub(crate) fn keep_to_budget(&mut self, round: &mut Round) {
        if self.bytes <= 2 * self.budget_bytes {
            return;
        }
        let mut order: Vec<_> =
            self.codes.iter().map(|(id, code)| (code.is_forgotten, code.bytes(), *id)).collect();
        order.sort_unstable();
        while let Some((_, bytes, id)) = order.pop().filter(|_| self.bytes > self.budget_bytes) {
            self.bytes -= bytes;
            self.codes.remove(&id);
            round.kernel(KernelCommand::ForgetCode(id));
        }
    }
}
