//! The layout of the address space.

const MODULES_START: u64 = 0xffff_ffff_c000_0000;

/// Whether a kernel address lies among the modules and BPF programs, which come and go.
#[inline(always)]
pub fn is_loaded_kernel_code(address: u64) -> bool {
    address >= MODULES_START
}

#[inline(always)]
pub fn is_kernel_address(address: u64) -> bool {
    (address as i64) < 0
}
