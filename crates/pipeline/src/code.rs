//! The names and line tables of the code objects that the kernel has met, as it sent them. A worker reads them.

use std::cmp::Reverse;
use std::hash::{BuildHasher, Hash};
use std::sync::Arc;

use foldhash::HashMap;
use profiler_common::record::{CodePart, CodePartHeader, PythonEntry};
use profiler_model::CodeId;
use profiler_model::inspection::CodePartBytes;
use profiler_model::time::SECOND;

use crate::protocol::KernelCommand;
use crate::round::Round;

/// The id of code that could not be read. No names are ever learnt under it.
pub(crate) const UNKNOWN_CODE: CodeId = CodeId(1);
pub(crate) const UNKNOWN_BUILTIN: CodeId = CodeId(PythonEntry::ID_BIT | PythonEntry::BUILTIN_BIT);

const KEEP_UNUSED_NS: u64 = 120 * SECOND;
/// Most copies are of processes that have gone.
const KEEP_UNUSED_COPY_NS: u64 = 10 * SECOND;
/// What an entry costs beyond its parts' bytes.
const ENTRY_BYTES: usize = 400;
/// A larger part's memory is not used again, since a small one might keep it.
const SPARE_BYTES: usize = 512;

#[derive(Default)]
struct Code {
    /// By [`CodePart`].
    parts: [Option<Arc<CodePartBytes>>; 3],
    /// Its missing parts cannot be read.
    is_settled: bool,
    /// Set if it shares the parts of an earlier code object. All such copies keep their sites under this hash of the
    /// contents, which no process can choose.
    shared: Option<CodeId>,
    used_ns: u64,
    /// The kernel has been told to send it again, but samples on their way may still use it.
    is_forgotten: bool,
}

impl Code {
    fn bytes(&self) -> usize {
        let own_parts = self.parts.iter().flatten().filter(|_| self.shared.is_none());
        ENTRY_BYTES + own_parts.map(|part| part.bytes.len()).sum::<usize>()
    }

    /// All that its names are made of. `None` until every part has come.
    fn contents(&self) -> Option<[impl Hash + Eq + '_; 3]> {
        let [name, file, lines] = self.parts.each_ref().map(|part| {
            let CodePartBytes { header, bytes } = part.as_deref()?;
            Some((header.fingerprint, header.first_line, header.char_width, header.minor_version, &bytes[..]))
        });
        Some([name?, file?, lines?])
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
    /// By a hash of their contents. Each process that runs a function has its own id for it.
    originals: HashMap<u64, CodeId>,
    spare: Vec<Arc<CodePartBytes>>,
    bytes: usize,
    budget_bytes: usize,
}

impl CodeCatalog {
    pub(crate) fn new(budget_bytes: usize) -> Self {
        Self {
            codes: HashMap::default(),
            originals: HashMap::default(),
            spare: Vec::new(),
            bytes: 0,
            budget_bytes,
        }
    }

    /// A part that the ring buffer holds. Most are copies, whose memory goes round.
    pub(crate) fn learn_from_ring(&mut self, header: CodePartHeader, bytes: &[u8], now_ns: u64) {
        let mut part = self.spare.pop().unwrap_or_else(|| CodePartBytes { header, bytes: Vec::new() }.into());
        let contents = Arc::make_mut(&mut part);
        contents.header = header;
        bytes.clone_into(&mut contents.bytes);
        self.learn(part, now_ns);
    }

    pub(crate) fn learn(&mut self, part: impl Into<Arc<CodePartBytes>>, now_ns: u64) {
        let part = part.into();
        let id = CodeId(part.header.code);
        let code = self.codes.entry(id).or_insert_with(|| {
            self.bytes += ENTRY_BYTES;
            Code::default()
        });
        (code.used_ns, code.is_forgotten) = (now_ns, false);
        if let Some(slot @ None) = code.parts.get_mut(part.header.part as usize) {
            self.bytes += part.bytes.len();
            *slot = Some(part);
            if let Some(hash) = code.contents().map(|contents| self.originals.hasher().hash_one(contents)) {
                self.share(id, hash);
            }
        }
    }

    fn share(&mut self, id: CodeId, hash: u64) {
        let first = self.originals.entry(hash).or_insert(id);
        if *first != id
            && let [Some(original), Some(copy)] = self.codes.get_disjoint_mut([&*first, &id])
            && original.contents() == copy.contents()
        {
            self.bytes -= copy.bytes() - ENTRY_BYTES;
            let copied = std::mem::replace(&mut copy.parts, original.parts.clone());
            // In the order in which the next code's are taken, so that each has about the room that it needs.
            self.spare.clear();
            self.spare.extend(
                copied.into_iter().flatten().rev().filter(|part| part.bytes.capacity() <= SPARE_BYTES),
            );
            copy.shared = Some(CodeId(hash));
            original.used_ns = copy.used_ns;
        } else {
            *first = id;
        }
    }

    /// The id under which its sites are kept, if that is another.
    pub(crate) fn shared_id(&mut self, id: CodeId, now_ns: u64) -> Option<CodeId> {
        let code = self.codes.get_mut(&id)?;
        code.used_ns = now_ns;
        code.shared
    }

    /// Puts off forgetting it. False if it is to be sent again.
    pub(crate) fn keep(&mut self, id: CodeId, now_ns: u64) -> bool {
        let code = self.codes.get_mut(&id).filter(|code| !code.is_forgotten && code.contents().is_some());
        code.map(|code| code.used_ns = now_ns).is_some()
    }

    /// Without this, each sample would wake the daemon, which would then run between two ticks in the thread's stead.
    pub(crate) fn settle(&mut self, id: CodeId, round: &mut Round) {
        self.codes.entry(id).and_modify(|code| code.is_settled = true);
        round.kernel(KernelCommand::KnowCode(id));
    }

    pub(crate) fn get(&mut self, id: CodeId, now_ns: u64) -> CodeParts {
        let Some(code) = self.codes.get_mut(&id) else {
            return CodeParts {
                parts: Vec::new(),
                has_name: false,
                is_final: [UNKNOWN_CODE, UNKNOWN_BUILTIN].contains(&id),
            };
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
        self.originals.retain(|_, id| self.codes.contains_key(id));
        let mut newest_first: Vec<_> = self.codes.iter_mut().collect();
        // Below that, the order decides nothing.
        if self.bytes > self.budget_bytes / 2 {
            newest_first.sort_unstable_by_key(|(_, code)| Reverse(code.used_ns));
        }
        self.bytes = 0;
        for (id, code) in newest_first {
            self.bytes += code.bytes();
            let kept_ns = if code.shared.is_some() { KEEP_UNUSED_COPY_NS } else { KEEP_UNUSED_NS };
            code.is_forgotten = self.bytes > self.budget_bytes / 2 || code.used_ns + kept_ns < round.now.ns;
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

#[cfg(test)]
mod tests {

    use super::*;

    #[test]
    fn only_code_with_all_the_same_contents_is_a_copy() {
        let mut catalog = CodeCatalog::new(1 << 20);
        let codes = [
            (["f", "a.py", "1"], 1),
            (["f", "a.py", "1"], 1),
            (["f", "b.py", "1"], 1),
            (["f", "a.py", "1"], 2),
            (["f", "a.py", "1"], 1),
        ];
        for ((texts, first_line), code) in codes.into_iter().zip(10..) {
            for (text, part) in texts.into_iter().zip(0..) {
                let header = CodePartHeader { code, part, first_line, ..bytemuck::zeroed() };
                catalog.learn(CodePartBytes { header, bytes: text.into() }, 0);
            }
        }
        let shared = [10, 11, 12, 13, 14].map(|id| catalog.shared_id(CodeId(id), 0));
        assert_eq!(shared, [None, shared[1], None, None, shared[1]]);
        assert!(shared[1].is_some_and(|id| id != CodeId(10)));
        assert_eq!(catalog.bytes, 5 * ENTRY_BYTES + 3 * 6);
    }
}
