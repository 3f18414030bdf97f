//! Names of kernel addresses. `/proc/kallsyms` shows them only to the privileged, so no worker can.

use std::sync::Arc;

use blazesym::MaybeDefault;
use blazesym::symbolize::source::{Kernel, Source};
use blazesym::symbolize::{Input, Symbolizer};
use profiler_report::{Function, Kind};

use super::{Site, SiteFrame};

pub(super) const MODULE: &str = "kernel";

pub(super) struct KernelSymbols(Symbolizer);

impl Default for KernelSymbols {
    fn default() -> Self {
        Self(Symbolizer::builder().enable_auto_reload(false).build())
    }
}

impl KernelSymbols {
    pub(super) fn give_names(&self, sites: &[(u64, Arc<Site>)]) {
        let source =
            Source::Kernel(Kernel { vmlinux: MaybeDefault::None, debug_syms: false, ..Kernel::default() });
        let addresses: Vec<u64> = sites.iter().map(|(address, _)| *address).collect();
        let symbols = self.0.symbolize(&source, Input::AbsAddr(&addresses));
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
