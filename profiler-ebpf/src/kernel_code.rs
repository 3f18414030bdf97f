//! Lets the daemon look for a patch in the kernel's code.

use crate::helpers::kernel_field;

/// The four bytes at an address. It is never attached: the daemon runs it, and unloads it again.
/// aya's macro would discard its result.
#[unsafe(no_mangle)]
#[unsafe(link_section = "raw_tp")]
pub(crate) extern "C" fn read_kernel(address: &u64) -> u32 {
    kernel_field(*address, 0)
}
