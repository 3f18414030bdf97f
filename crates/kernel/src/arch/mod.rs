//! All that is specific to one processor. Each has a module with the same names in it.

#[cfg(not(target_arch = "x86_64"))]
compile_error!("only x86-64 is supported");

mod x86_64;

pub(crate) use self::x86_64::*;
