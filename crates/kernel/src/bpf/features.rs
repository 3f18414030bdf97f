//! What the programs need of a kernel. Vendors add these to old versions, so the kernel itself is asked.

use aya::programs::ProgramType;
use aya::sys::{BpfHelper, is_helper_supported};

use super::error::Error;

/// From the newest, which came with Linux 5.17.
const HELPERS: [(BpfHelper, &str); 6] = [
    (BpfHelper::BPF_FUNC_loop, "bpf_loop"),
    (BpfHelper::BPF_FUNC_task_pt_regs, "bpf_task_pt_regs"),
    (BpfHelper::BPF_FUNC_get_attach_cookie, "bpf_get_attach_cookie"),
    (BpfHelper::BPF_FUNC_get_current_task_btf, "bpf_get_current_task_btf"),
    (BpfHelper::BPF_FUNC_get_task_stack, "bpf_get_task_stack"),
    (BpfHelper::BPF_FUNC_ringbuf_output, "bpf_ringbuf_output"),
];

/// If loading has failed because the kernel lacks something, that says more than the step at which it failed.
pub(super) fn explain(failure: Error) -> Error {
    let is_missing = |helper| matches!(is_helper_supported(ProgramType::PerfEvent, helper), Ok(false));
    let missing =
        Vec::from_iter(HELPERS.into_iter().filter(|(helper, _)| is_missing(*helper)).map(|(_, name)| name));
    if missing.is_empty() {
        return failure;
    }
    Error::LacksHelpers { kernel: crate::host::Kernel::running().to_string(), missing: missing.join(", ") }
}
