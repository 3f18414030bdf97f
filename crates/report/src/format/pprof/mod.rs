//! Gzipped pprof: the format in which profiles are saved.

mod columns;
mod definitions;
mod fields;
mod read;
#[cfg(test)]
mod tests;
mod write;

pub(crate) use self::read::read;
pub use self::write::write;

/// The version of the fields that we add to pprof's.
const FORMAT_VERSION: u32 = 1;

/// The numbers of a profile's fields in `pprof.proto`.
const SAMPLES: u32 = 2;
const LOCATIONS: u32 = 4;
const FUNCTIONS: u32 = 5;
const STRINGS: u32 = 6;
const COMMENTS: u32 = 13;

const PID: &str = "pid";
const TID: &str = "tid";
const PROCESS: &str = "process";
const COMM: &str = "comm";
const THREAD: &str = "thread";
