//! Names of kernel addresses. `/proc/kallsyms` shows them only to the privileged, so no worker can.

use std::sync::Arc;

use blazesym::MaybeDefault;
use blazesym::symbolize::source::{Kernel, Source};
use blazesym::symbolize::{Input, Symbolizer};
use profiler_report::{Function, Kind};

use super::{Site, SiteFrame};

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
        for (index, (_, site)) in sites.iter().enumerate() {
            // Never the address: it would tell any client where the kernel lies.
            let name = symbols
                .get(index)
                .and_then(|symbol| symbol.as_sym())
                .map_or("[unknown kernel function]", |sym| &sym.name);
            let function = Function {
                name: super::demangle::source_name(name),
                module: "kernel".into(),
                kind: Kind::Kernel.into(),
                ..Function::default()
            };
            site.set(vec![SiteFrame::new(Arc::new(function), 0)]);
        }
    }
}
