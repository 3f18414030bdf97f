//! x86-64.

mod address;
mod syscall;

pub use self::address::is_loaded_kernel_code;
pub use self::syscall::Syscall;
