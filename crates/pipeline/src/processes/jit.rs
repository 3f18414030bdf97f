//! The code that a program lists through GDB's JIT interface, as far as its samples have needed it.
//!
//! The kernel has no tables for such code. So a program with a descriptor gets a view without its generated code, and
//! a sample in that code comes with a copy of its stack, which the pipeline walks.

use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::Arc;

use profiler_common::memory::PAGE_BYTES;
use profiler_common::native::{Row, Rule, Table};
use profiler_model::Function;
use profiler_model::inspection::{JitFunction, JitListing};
use profiler_model::time::SECOND;

use super::space::AddressSpace;

/// A JIT may free its code and use the memory again, so what was read is read anew after so long.
const TRUST_NS: u64 = 10 * SECOND;
const LONGEST_IDLE_NS: u64 = 30 * SECOND;
const MOST_BYTES: usize = 2 << 20;
/// For all programs together.
pub(super) const MOST_TOTAL_BYTES: usize = 16 * MOST_BYTES;
const MOST_UNLISTED_PAGES: usize = 1024;

pub(crate) struct Listed {
    start: u64,
    end: u64,
    read_ns: u64,
    pub(crate) function: Arc<Function>,
    rows: Vec<Row>,
}

impl Listed {
    pub(crate) fn rule(&self, address: u64) -> Rule {
        let table = Table::new(0, self.rows.len() as u32);
        let rule =
            table.has_rows().then(|| table.rule(address - self.start, |row| self.rows.get(row as usize)));
        rule.unwrap_or(Rule::FRAME_POINTER)
    }

    fn bytes(&self) -> usize {
        size_of::<Self>() + self.function.bytes() + size_of_val(&self.rows[..])
    }
}

#[derive(Clone, Default)]
pub(crate) struct JitCode {
    pub(crate) descriptors: Vec<u64>,
    /// By their starts.
    functions: BTreeMap<u64, Rc<Listed>>,
    /// When each page was found to hold other generated code.
    unlisted: BTreeMap<u64, u64>,
    /// It ran generated code while its lists were empty, as Node does. Until then the kernel follows frame pointers.
    idle_until_ns: u64,
    idle_ns: u64,
}

impl JitCode {
    pub(super) fn find_descriptors(&mut self, space: &AddressSpace) {
        let descriptors = space.regions.iter().filter_map(|region| {
            let descriptor = region.likely_binary()?.facts.get()?.jit?;
            Some(descriptor.address.wrapping_add(region.bias(descriptor.landmark)?))
        });
        self.descriptors = descriptors.collect();
    }

    pub(super) fn is_active(&self, now_ns: u64) -> bool {
        !self.descriptors.is_empty() && self.idle_until_ns <= now_ns
    }

    pub(crate) fn find(&self, address: u64) -> Option<&Listed> {
        self.functions
            .range(..=address)
            .next_back()
            .map(|(_, found)| &**found)
            .filter(|found| address < found.end)
    }

    /// Whether a worker is to read what lay at `address` at that time.
    pub(crate) fn lacks(&self, address: u64, time_ns: u64) -> bool {
        let read_ns = self.find(address).map(|found| found.read_ns);
        let read_ns = read_ns.max(self.unlisted.get(&(address / PAGE_BYTES)).copied());
        self.is_active(time_ns) && read_ns.is_none_or(|read_ns| read_ns + TRUST_NS < time_ns)
    }

    /// Forgets what is old, or all if it takes more than `room_bytes`. Gives what it then takes.
    pub(super) fn sweep(&mut self, now_ns: u64, room_bytes: usize) -> usize {
        // A sample that waits may have been walked through one that is no longer trusted, and needs its name.
        self.functions.retain(|_, old| now_ns <= old.read_ns + 2 * TRUST_NS);
        self.unlisted.retain(|_, read_ns| now_ns <= *read_ns + TRUST_NS);
        let bytes = self.functions.values().map(|old| old.bytes()).sum();
        if bytes > room_bytes || self.unlisted.len() > MOST_UNLISTED_PAGES {
            (self.functions, self.unlisted) = Default::default();
            return 0;
        }
        bytes
    }

    /// Afterwards it lacks none of the addresses that were `asked` about.
    pub(crate) fn learn(&mut self, asked: &[u64], listing: JitListing, now_ns: u64) {
        if listing.is_empty {
            self.idle_ns = (2 * self.idle_ns).clamp(TRUST_NS, LONGEST_IDLE_NS);
            self.idle_until_ns = now_ns + self.idle_ns;
        }
        self.functions.retain(|_, old| !asked.iter().any(|at| (old.start..old.end).contains(at)));
        let mut bytes = self.sweep(now_ns, MOST_BYTES / 2);
        for JitFunction { addresses, function, rows } in listing.functions {
            let (start, end) = (addresses.start, addresses.end);
            let listed = Listed { start, end, read_ns: now_ns, function: function.into(), rows };
            if bytes + listed.bytes() <= MOST_BYTES && start < end {
                bytes += listed.bytes();
                self.functions.extract_if(start..end, |_, _| true).for_each(drop);
                self.functions.insert(start, listed.into());
            }
        }
        for address in asked {
            if self.find(*address).is_none() {
                self.unlisted.insert(address / PAGE_BYTES, now_ns);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn with_descriptor() -> JitCode {
        JitCode { descriptors: vec![1], ..JitCode::default() }
    }

    #[test]
    fn an_address_is_asked_about_once_until_its_answer_is_old() {
        assert!(!JitCode::default().lacks(0x1000, 1));
        let (mut code, asked) = (with_descriptor(), [0x1008, 0x9000]);
        assert!(asked.iter().all(|address| code.lacks(*address, 1)));
        let function =
            JitFunction { addresses: 0x1000..0x1010, function: Function::default(), rows: Vec::new() };
        code.learn(&asked, JitListing { is_empty: false, functions: vec![function] }, SECOND);
        assert_eq!(asked.map(|address| code.find(address).is_some()), [true, false]);
        assert!(
            asked.iter().all(|at| !code.lacks(*at, 2 * SECOND) && code.lacks(*at, 2 * SECOND + TRUST_NS))
        );
        assert!(code.clone().sweep(SECOND, MOST_BYTES) > 0);
        assert_eq!([code.clone().sweep(SECOND, 1), code.sweep(3 * TRUST_NS, MOST_BYTES)], [0, 0]);
    }

    #[test]
    fn a_program_that_lists_nothing_is_left_alone_ever_longer() {
        let mut code = with_descriptor();
        for (now_ns, idle_ns) in [(SECOND, TRUST_NS), (60 * SECOND, 2 * TRUST_NS)] {
            code.learn(&[0x1000], JitListing { is_empty: true, functions: Vec::new() }, now_ns);
            assert!(!code.is_active(now_ns + idle_ns - 1) && code.is_active(now_ns + idle_ns));
        }
    }
}
