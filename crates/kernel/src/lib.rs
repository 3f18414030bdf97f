//! All that talks to the kernel: loading the programs, their maps and rings, perf events, uprobes and `/proc`.

#[cfg(feature = "sampling")]
mod arch;
#[cfg(feature = "sampling")]
pub mod bpf;
#[cfg(feature = "sampling")]
pub mod clock;
#[cfg(feature = "sampling")]
pub mod files;
pub mod host;
#[cfg(feature = "sampling")]
pub mod proc;
#[cfg(feature = "sampling")]
pub mod resident;
#[cfg(feature = "sampling")]
pub mod symbols;
