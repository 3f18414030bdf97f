//! All that is specific to one processor. Each has a folder, with the same files and the same names in them.

// The kernel programs are built for BPF, so the target does not say which processor they will run on.
mod x86_64;

pub use self::x86_64::*;
