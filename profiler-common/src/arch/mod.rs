//! All that is specific to one processor. Each has a folder, with the same files and the same names in them.

#[cfg(any(target_arch = "x86_64", bpf_target_arch = "x86_64"))]
mod x86_64;

#[cfg(any(target_arch = "x86_64", bpf_target_arch = "x86_64"))]
pub use self::x86_64::*;
