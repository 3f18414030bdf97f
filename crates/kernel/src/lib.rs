//! All that talks to the kernel: loading the programs, their maps and rings, perf events, uprobes and `/proc`.

pub mod host;
