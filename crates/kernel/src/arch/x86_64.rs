//! x86-64.

/// The kernel's code, with its modules and BPF programs, lies in the 4 GiB from here.
pub(crate) const KERNEL_CODE_START: u64 = 0xffff_ffff_0000_0000;
/// The structure and the member in which the kernel saves a thread's pointer to its thread-local storage.
pub(crate) const THREAD_POINTER: [&str; 2] = ["thread_struct", "fsbase"];

const CALL: u8 = 0xe8;

/// False for the vsyscall page, which `/proc` lists among a process's mappings.
pub(crate) fn is_user_address(address: u64) -> bool {
    address < 1 << 63
}

/// Whether `code`, which lies at `start`, holds a direct call of `callee`.
pub(crate) fn has_call(code: &[u8], start: u64, callee: u64) -> bool {
    code.array_windows::<5>().zip(start + 5..).any(|(&[opcode, ref distance @ ..], next)| {
        opcode == CALL && u64::wrapping_add_signed(next, i32::from_le_bytes(*distance).into()) == callee
    })
}
