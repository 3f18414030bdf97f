//! x86-64.

mod address;
mod registers;
mod rule;
mod syscall;
mod thread;
mod thread_local;
mod trampoline;

pub use self::address::{is_kernel_address, is_loaded_kernel_code};
pub use self::registers::{DEBUG_REGISTERS, GENERAL_REGISTERS, Preserved, Registers};
pub use self::rule::{Cfa, Rule, Saved};
pub use self::syscall::Syscall;
pub(crate) use self::thread::{ENTRY_STACK_BYTES, glibc_key_values, glibc_tls_vector};
pub use self::thread::{RED_ZONE_BYTES, pthread_self};
pub use self::thread_local::ThreadLocal;
pub use self::trampoline::Trampoline;
