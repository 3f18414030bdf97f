//! Where a binary's probes go, and what each hit means. This runs in a worker, and [`keeper`] attaches them.

mod functions;
mod inlined;
pub mod keeper;
mod operations;

use std::fs::File;

use anyhow::Result;
use object::{Object, ObjectSymbol};
use profiler_common::probe::ProbeKind;
use profiler_report::{Function, Matcher};
use serde::{Deserialize, Serialize};

use crate::binary::{Elf, Segments, addresses_in_probe, with_elf};
use crate::runtime::{is_compiled_module, machine, python};
use crate::symbolize::{Call, Stage, Symbols};
use crate::worker::Companions;

/// The most probes in one binary.
const MAX_SITES: usize = 50_000;

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Wish {
    pub(crate) matches: Vec<String>,
    pub(crate) trace: bool,
    pub(crate) held: bool,
}

#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Plan {
    pub(crate) sites: Vec<PlannedSite>,
    /// The file offsets at which a sample is inside a probe.
    pub(crate) in_probe: Vec<u64>,
    /// Functions whose counts may be wrong, each with the reason and the fix.
    pub(crate) doubts: Vec<(Function, String)>,
    /// What cannot be probed. Each completes a sentence about the file.
    pub(crate) notes: Vec<String>,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct PlannedSite {
    /// The linker's address while planning, and then an offset in the file.
    pub(crate) position: u64,
    /// A [`ProbeKind`].
    pub(crate) kind: u32,
    /// The frames at the site, outermost first. The last is the function entered, or the one that operates.
    pub(crate) frames: Vec<(Function, Stage, u32)>,
    /// An operation and its detail.
    pub(crate) operation: Option<(String, String)>,
}

impl PlannedSite {
    fn new(position: u64, kind: ProbeKind, calls: &[Call]) -> Self {
        let frames = calls.iter().map(|call| (call.function.clone(), call.stage, call.line)).collect();
        Self { position, kind: kind as u32, frames, operation: None }
    }
}

struct Planner<'a, 'file> {
    elf: &'a Elf<'file>,
    module: &'a str,
    symbols: Symbols,
    matcher: Matcher,
    companions: &'a Companions<'a>,
    plan: &'a mut Plan,
}

impl Planner<'_, '_> {
    fn calls_at(&mut self, address: u64) -> Vec<Call> {
        let file_offset = self.symbols.segments.file_offset(address);
        file_offset
            .map_or(Vec::new(), |file_offset| self.symbols.calls(self.module, file_offset, self.companions))
    }
}

pub(crate) fn plan(file: &File, module: &str, wish: &Wish, companions: &Companions) -> Result<Plan> {
    with_elf(file, |elf| {
        let mut plan = Plan::default();
        if let Some(build) = python::recognise(elf).interpreter {
            match build.layout().and_then(|_| Ok(build.entry_sites(elf)?)) {
                Ok(sites) => plan
                    .sites
                    .extend(sites.into_iter().map(|(address, kind)| PlannedSite::new(address, kind, &[]))),
                Err(cause) => plan.notes.push(format!("its Python functions are not counted: {cause}")),
            }
        }
        match machine::recognise(elf) {
            Some(Ok(build)) => plan.sites.extend(
                build
                    .entry_sites(elf)
                    .into_iter()
                    .map(|(address, kind)| PlannedSite::new(address, kind, &[])),
            ),
            Some(Err(cause)) => plan.notes.push(format!("its procedures are not counted: {cause}")),
            None => {}
        }
        // The loader calls this for debuggers, once a library is mapped and before any of it runs.
        let mut loader = elf.dynamic_symbols().filter(|symbol| wish.held && symbol.is_definition());
        let hook = loader.find(|symbol| symbol.name() == Ok("_dl_debug_state"));
        plan.sites.extend(hook.map(|hook| PlannedSite::new(hook.address(), ProbeKind::Hold, &[])));

        let (matcher, is_compiled) = (Matcher::new(&wish.matches), is_compiled_module(elf));
        if is_compiled || (!wish.matches.is_empty() && functions::may_match(elf, module, &matcher)) {
            let symbols = Symbols::open(file.try_clone()?, companions)?;
            let mut planner = Planner { elf, module, symbols, matcher, companions, plan: &mut plan };
            let has_records = wish.trace && is_compiled && planner.add_operations();
            planner.add_functions(wish.trace, has_records);
        }

        if plan.sites.len() > MAX_SITES {
            plan.notes.push(format!(
                "it would take {} probes, and the limit is {MAX_SITES}: choose fewer with --match",
                plan.sites.len()
            ));
            plan.sites.retain(|site| site.frames.is_empty());
        }
        let segments = Segments::of(elf);
        let in_probe = plan.sites.iter().flat_map(|site| addresses_in_probe(elf, site.position));
        plan.in_probe = in_probe.filter_map(|address| segments.file_offset(address)).collect();
        plan.sites.retain_mut(|site| {
            segments.file_offset(site.position).map(|offset| site.position = offset).is_some()
        });
        Ok(plan)
    })
}
