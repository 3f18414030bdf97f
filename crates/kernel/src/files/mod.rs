//! Opening the files of targets. Every call here may wait for ever on a target's file system.

mod handle;
mod mapped;
mod origin;
mod perf_map;
mod user;

pub use self::handle::{FileSystem, PathHandle};
pub use self::mapped::{changed_unix_ns, mapped_file, vdso};
pub use self::origin::Origin;
pub use self::perf_map::PerfMap;
