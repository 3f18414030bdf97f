//! The kernel's walkers, run over a process's memory.

mod code_parts;
mod outside;
mod through_vm;

pub(crate) use self::code_parts::CodeParts;
pub(crate) use self::outside::walk_threads;
pub(crate) use self::through_vm::step_through_vm;
