//! Names of kernel addresses. `/proc/kallsyms` shows them only to the privileged, so no worker can.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use blazesym::MaybeDefault;
use blazesym::symbolize::source::{Kernel, Source};
use blazesym::symbolize::{Input, Symbolizer};
use profiler_report::{Function, Kind};

use super::{Site, SiteFrame};

pub(super) const MODULE: &str = "kernel";

/// Modules and BPF programs lie above this, and come and go.
const MODULES_START: u64 = 0xffff_ffff_c000_0000;
const FRESH_FOR: Duration = Duration::from_secs(60);

pub(super) struct KernelSymbols {
    symbolizer: Symbolizer,
    read: Instant,
    modules: BTreeSet<String>,
}

fn modules() -> BTreeSet<String> {
    procfs::modules().unwrap_or_default().into_keys().collect()
}

impl Default for KernelSymbols {
    fn default() -> Self {
        Self {
            // Asking for the lines of a BPF program can fail, and would fail its whole batch.
            symbolizer: Symbolizer::builder().enable_auto_reload(false).enable_code_info(false).build(),
            read: Instant::now(),
            modules: modules(),
        }
    }
}

impl KernelSymbols {
    pub(super) fn give_names(&mut self, sites: &[(u64, Arc<Site>)]) {
        // Code that is newer than the list would get the name of what lies before it.
        if sites.iter().any(|(address, _)| *address >= MODULES_START)
            && (self.read.elapsed() > FRESH_FOR || self.modules != modules())
        {
            *self = Self::default();
        }
        let source =
            Source::Kernel(Kernel { vmlinux: MaybeDefault::None, debug_syms: false, ..Kernel::default() });
        let addresses: Vec<u64> = sites.iter().map(|(address, _)| *address).collect();
        let symbols = self.symbolizer.symbolize(&source, Input::AbsAddr(&addresses));
        let symbols = symbols
            .inspect_err(|error| tracing::debug!("cannot name kernel frames: {error}"))
            .unwrap_or_default();
        for ((_, site), symbol) in sites.iter().zip(&symbols) {
            let Some(name) = symbol.as_sym().map(|sym| &sym.name) else { continue };
            let function = Function {
                name: super::demangle::source_name(name),
                module: MODULE.into(),
                kind: Kind::Kernel.into(),
                ..Function::default()
            };
            site.set(vec![SiteFrame::new(Arc::new(function), 0)]);
        }
    }
}
