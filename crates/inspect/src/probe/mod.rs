//! Where a binary's probes go, and what each hit means.

mod builtins;
pub(crate) mod code;
mod functions;
mod inlined;
mod operations;
mod search;

use std::fs::File;

use object::{Object, ObjectSymbol};
use profiler_common::probe::ProbeKind;
use profiler_model::inspection::{Operation, Plan, PlannedSite, ProbeSpec, ProbeTarget, Watching};
use profiler_model::{FileOffset, Kind, Matcher};

use crate::arch::probe_site::addresses_in_probe;
use crate::binary::{Elf, bytes_at, segments, with_elf};
use crate::call::Call;
use crate::files::{Companions, Result, unreadable};
use crate::runtime::{EntrySites, RUNTIMES, is_compiled_module};
use crate::symbolize::Symbols;

/// The most probes in one binary.
const MAX_SITES: usize = 50_000;

/// A [`PlannedSite`] at one of the linker's addresses.
struct Site {
    address: u64,
    kind: ProbeKind,
    target: ProbeTarget,
    operation: Option<Operation>,
}

impl Site {
    fn new(address: u64, kind: ProbeKind, target: ProbeTarget) -> Self {
        Self { address, kind, target, operation: None }
    }

    fn of_entries(language: Kind, EntrySites { sites, doubt }: EntrySites) -> Vec<Self> {
        let target = || ProbeTarget::Runtime { language, doubt: doubt.map(String::from) };
        sites.into_iter().map(|(address, kind)| Self::new(address, kind, target())).collect()
    }

    fn compiled(address: u64, kind: ProbeKind, calls: &[Call]) -> Self {
        let frames = calls.iter().map(|call| (call.function.clone(), call.stage, call.line)).collect();
        Self::new(address, kind, ProbeTarget::Compiled(frames))
    }
}

struct Planner<'a, 'file> {
    elf: &'a Elf<'file>,
    module: &'a str,
    symbols: Symbols,
    matcher: Matcher,
    companions: &'a Companions<'a>,
    sites: &'a mut Vec<Site>,
    plan: &'a mut Plan,
}

impl Planner<'_, '_> {
    fn calls_at(&mut self, address: u64) -> Vec<Call> {
        let file_offset = self.symbols.segments.file_offset(address);
        file_offset
            .map_or(Vec::new(), |file_offset| self.symbols.calls(self.module, file_offset, self.companions))
    }
}

pub(crate) fn plan(file: &File, module: &str, spec: &ProbeSpec, companions: &Companions) -> Result<Plan> {
    with_elf(file, |elf| {
        let (mut plan, mut sites) = (Plan::default(), Vec::new());
        for runtime in RUNTIMES {
            let mut entries = Plan::default();
            match runtime.entry_sites(elf) {
                Ok(found) => add_sites(&mut entries, Site::of_entries(runtime.language(), found), elf),
                Err(note) => entries.notes.push(note),
            }
            match spec.may_watch().then(|| runtime.watch_sites(elf)).flatten() {
                Some(Ok(found)) => {
                    let segments = segments(elf);
                    let new_code = found
                        .new_code
                        .iter()
                        .filter_map(|exit| Some((segments.file_offset(exit.site)?, exit.register)));
                    plan.in_probe.extend(offsets_in_probe(elf, found.new_code.iter().map(|exit| exit.site)));
                    let (language, readers) = (runtime.language(), *found.readers);
                    plan.watching = Some(Ok(Box::new(Watching {
                        language,
                        new_code: new_code.collect(),
                        readers,
                        entries,
                    })));
                    continue;
                }
                Some(Err(reason)) => plan.watching = Some(Err(reason.into())),
                None => {}
            }
            plan.sites.extend(entries.sites);
            plan.in_probe.extend(entries.in_probe);
            plan.notes.extend(entries.notes);
        }
        // The loader calls this for debuggers, once a library is mapped and before any of it runs.
        let mut loader = elf.dynamic_symbols().filter(|symbol| spec.held && symbol.is_definition());
        let hook = loader.find(|symbol| symbol.name() == Ok("_dl_debug_state"));
        sites.extend(hook.map(|hook| Site::new(hook.address(), ProbeKind::Hold, ProbeTarget::Loader)));

        let (matcher, is_compiled) = (Matcher::new(&spec.matches), is_compiled_module(elf));
        if !spec.skips_builtins && !is_compiled {
            builtins::add(elf, &matcher, &mut sites, &mut plan);
        }
        if is_compiled || (!spec.matches.is_empty() && functions::may_match(elf, module, &matcher)) {
            let symbols = Symbols::open(file.try_clone().map_err(unreadable)?, companions)?;
            let mut planner =
                Planner { elf, module, symbols, matcher, companions, sites: &mut sites, plan: &mut plan };
            let has_records = spec.trace && is_compiled && planner.add_operations();
            planner.add_functions(spec.trace, has_records);
        }

        if sites.len() > MAX_SITES {
            plan.notes.push(format!(
                "it would take {} probes, and the limit is {MAX_SITES}: choose fewer with --match",
                sites.len()
            ));
            sites.retain(|site| {
                !matches!(site.target, ProbeTarget::Compiled(_) | ProbeTarget::Builtin { .. })
            });
        }
        add_sites(&mut plan, sites, elf);
        companions.errors.check().map(|()| plan)
    })
}

fn add_sites(plan: &mut Plan, sites: Vec<Site>, elf: &Elf) {
    let segments = segments(elf);
    plan.in_probe.extend(offsets_in_probe(elf, sites.iter().map(|site| site.address)));
    plan.sites.extend(sites.into_iter().filter_map(|Site { address, kind, target, operation }| {
        Some(PlannedSite { offset: segments.file_offset(address)?, kind: kind as u32, target, operation })
    }));
}

fn offsets_in_probe(elf: &Elf, sites: impl Iterator<Item = u64>) -> Vec<FileOffset> {
    let (segments, read) = (segments(elf), |address, len| bytes_at(elf, address, len));
    sites
        .flat_map(|site| addresses_in_probe(read, site))
        .filter_map(|address| segments.file_offset(address))
        .collect()
}
