//! Gzipped pprof: the format in which profiles are saved.

mod columns;
mod fields;
mod read;
#[cfg(test)]
mod tests;
mod write;

pub(crate) use self::read::read;
pub use self::write::write;

/// The version of the fields that we add to pprof's.
const FORMAT_VERSION: u32 = 1;

const PID: &str = "pid";
const TID: &str = "tid";
const PROCESS: &str = "process";
const COMM: &str = "comm";
const THREAD: &str = "thread";
