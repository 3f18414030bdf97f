//! x86-64.

pub(crate) mod cfi;
pub(crate) mod comparisons;
pub(crate) mod constructors;
mod counter;
mod flow_graph;
pub(crate) mod frame_analysis;
mod frame_state;
pub(crate) mod gaps;
pub(crate) mod go;
mod instructions;
pub(crate) mod plt;
pub(crate) mod probe_site;

use object::elf::{R_X86_64_DTPMOD64, R_X86_64_RELATIVE, R_X86_64_TLSDESC, R_X86_64_TPOFF64};
use object::{Architecture, RelocationFlags};
use profiler_common::arch::ThreadLocal;

pub(crate) use self::counter::{callees, serial_counter};
pub(crate) use self::flow_graph::FlowGraph;
pub(crate) use self::instructions::{
    decode, first_branch_target, follow, loaded_addresses, main_of, steps, stub_slot,
};

pub(crate) const NAME: &str = "x86-64";
pub(crate) const ELF_MACHINE: Architecture = Architecture::X86_64;
/// The loader stores the addend plus the file's bias.
pub(crate) const RELATIVE_RELOCATION: RelocationFlags = RelocationFlags::Elf { r_type: R_X86_64_RELATIVE };
/// The loader stores the number of a file's thread-local storage.
pub(crate) const TLS_MODULE_RELOCATION: RelocationFlags = RelocationFlags::Elf { r_type: R_X86_64_DTPMOD64 };
/// The relocations that lead to a thread-local variable, each with its model. The first are cheapest to follow.
pub(crate) const TLS_MODELS: [(RelocationFlags, u64); 3] = [
    (RelocationFlags::Elf { r_type: R_X86_64_TPOFF64 }, ThreadLocal::INITIAL_EXEC),
    (RelocationFlags::Elf { r_type: R_X86_64_TLSDESC }, ThreadLocal::DESCRIPTOR),
    (TLS_MODULE_RELOCATION, ThreadLocal::GENERAL_DYNAMIC),
];

pub(crate) const SECCOMP_TARGET: seccompiler::TargetArch = seccompiler::TargetArch::x86_64;
/// What a C library may call here in place of `newfstatat` and `readlinkat`.
pub(crate) const LEGACY_SYSTEM_CALLS: &[i64] = &[libc::SYS_stat, libc::SYS_lstat, libc::SYS_readlink];
