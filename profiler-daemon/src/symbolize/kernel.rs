//! Names of kernel addresses. `/proc/kallsyms` shows them only to the privileged, so no worker can.
//!
//! Reading it takes a tenth of a second, so the list is kept, as compactly as it can be.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::{BufRead, BufReader};
use std::sync::Arc;
use std::time::{Duration, Instant};

use profiler_report::{Function, Kind};

use super::{Site, SiteFrame};

pub(super) const MODULE: &str = "kernel";

const KERNEL_START: u64 = 0xffff_ffff_0000_0000;
/// Modules and BPF programs lie above this, and come and go.
const MODULES_START: u64 = 0xffff_ffff_c000_0000;
const FRESH_FOR: Duration = Duration::from_secs(60);
/// The list has no sizes. Farther from a symbol than this, code is taken to have none.
const LONGEST_FUNCTION: u64 = 128 << 10;

/// Cleared in the key of a frame of a thread that waits.
const RUNNING: u64 = 1 << 63;
/// Every wait ends in these, and in our own program.
const SWITCHING: [&str; 7] = [
    "__schedule",
    "schedule",
    "preempt_schedule_irq",
    "preempt_schedule_common",
    "__traceiter_sched_switch",
    "__bpf_trace_sched_switch",
    "bpf_trace_run",
];

/// What the site of the kernel's frame at `index` is known by, unless it is left out.
pub(crate) fn kernel_key(address: u64, index: usize, is_waiting: bool) -> Option<u64> {
    if is_waiting {
        (index > 2 || address < MODULES_START).then_some(address & !RUNNING)
    } else {
        Some(address)
    }
}

#[derive(Default)]
pub(super) struct KernelSymbols {
    /// Sorted: the low half of each function's address, and where its name begins.
    functions: Vec<(u32, u32)>,
    /// A line each.
    names: String,
    /// Unset at first, when the list may lack our own programs.
    refreshed: Option<Instant>,
    modules: BTreeSet<String>,
}

fn modules() -> BTreeSet<String> {
    procfs::modules().unwrap_or_default().into_keys().collect()
}

impl KernelSymbols {
    pub(super) fn read() -> Self {
        let file = File::open("/proc/kallsyms")
            .inspect_err(|error| tracing::debug!("cannot name kernel frames: {error}"));
        Self::parse(file.into_iter().flat_map(|file| BufReader::new(file).lines().map_while(Result::ok)))
    }

    /// To the unprivileged every address is zero, and then there are no names.
    fn parse(lines: impl Iterator<Item = String>) -> Self {
        let (mut functions, mut names, modules) = (Vec::new(), String::new(), modules());
        for line in lines {
            let mut fields = line.split_ascii_whitespace();
            let address = fields.next().and_then(|digits| u64::from_str_radix(digits, 16).ok());
            if let (Some(address @ KERNEL_START..), Some("t" | "T" | "w" | "W"), Some(name)) = (address, fields.next(), fields.next())
                // The padding before each function, in which nothing runs.
                && !name.starts_with("__pfx_")
            {
                functions.push((address as u32, names.len() as u32));
                names.extend([name, "\n"]);
            }
        }
        // Of the names of one address, the kernel lists the best first.
        functions.sort_unstable();
        functions.dedup_by_key(|(address, _)| *address);
        functions.shrink_to_fit();
        names.shrink_to_fit();
        Self { functions, names, refreshed: None, modules }
    }

    fn name(&self, address: u64) -> Option<&str> {
        let low = address.checked_sub(KERNEL_START)? as u32;
        let (start, name) =
            self.functions[self.functions.partition_point(|(start, _)| *start <= low).checked_sub(1)?];
        self.names[name as usize..].lines().next().filter(|_| u64::from(low - start) < LONGEST_FUNCTION)
    }

    pub(super) fn give_names(&mut self, sites: &[(u64, Arc<Site>)]) {
        // Code that is newer than the list would get the name of what lies before it.
        if sites.iter().any(|(address, _)| *address | RUNNING >= MODULES_START)
            && (self.refreshed.is_none_or(|then| then.elapsed() > FRESH_FOR) || self.modules != modules())
        {
            *self = Self { refreshed: Some(Instant::now()), ..Self::read() };
        }
        for (key, site) in sites {
            let Some(name) = self.name(key | RUNNING) else { continue };
            let function = Function {
                name: super::demangle::source_name(name),
                module: MODULE.into(),
                kind: Kind::Kernel.into(),
                plumbing: key & RUNNING == 0
                    && SWITCHING.contains(&name.trim_end_matches(|last: char| last.is_ascii_digit())),
                ..Function::default()
            };
            site.set(vec![SiteFrame::new(Arc::new(function), 0)]);
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::testing::seeded())]

        #[test]
        fn an_address_has_the_first_name_of_the_function_that_it_lies_in(
            offsets in prop::collection::vec(0..0x8_0000u64, 0..9),
            probe in 0..0x9_0000u64,
            noise in "\\PC*",
        ) {
            let lines = offsets.iter().enumerate().map(|(index, offset)| format!("{:x} t f{index}\t[m]", MODULES_START + offset));
            let others = [noise, "0000000000000000 T hidden".into(), format!("{:x} d data", MODULES_START + probe)];
            let symbols = KernelSymbols::parse(lines.chain(others));
            let start = offsets.iter().filter(|offset| **offset <= probe).max().filter(|start| probe - **start < LONGEST_FUNCTION);
            let expected = offsets.iter().position(|offset| Some(offset) == start).map(|index| format!("f{index}"));
            prop_assert_eq!(symbols.name(MODULES_START + probe), expected.as_deref());
        }
    }
}
