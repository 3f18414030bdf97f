//! x86-64.

mod context;
mod task;

pub(crate) use self::context::{interrupted_pc, probed_arguments};
pub(crate) use self::task::{UserRegisters, read_preserved, thread_pointer};
