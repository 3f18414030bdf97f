//! Profiles on disk, by window of time.
//!
//! History is a folder of SQLite files. Each is complete in itself, so dropping the oldest is an
//! unlink and damage to one costs no other. Only the newest grows: each window adds the definitions of
//! the stacks that are new to that file, and its counts. Each hour's windows are also summed, which
//! makes long queries quick, and after a day only the sums are kept.

mod counts;
mod cursor;
mod definitions;
mod dictionary;
mod file;
mod folder;
mod known;
mod reading;
mod salvage;
mod sampled;
mod stretches;
mod sums;
mod tail;
#[cfg(test)]
mod tests;
mod writing;

use std::path::PathBuf;

pub use self::cursor::{Cursor, Position};
pub use self::folder::Note;
pub use self::reading::{Query, View};
pub use self::sampled::Sampled;
pub use self::stretches::hull;
pub use self::tail::{StoredWindow, Sum, Tail};
pub use self::writing::{History, Limits, Uptime};

pub const FORMAT_VERSION: u32 = 1;
/// The length of a window. Each begins at a multiple of it.
pub const WINDOW_NS: i64 = 5_000_000_000;
/// A timeline that would have more steps gets longer ones.
pub const MOST_STEPS: u64 = 10_000;
/// The reason for which the samples of a damaged window count as lost.
pub const DAMAGED: &str = "damaged_file";
/// The reason for which the samples of a window that never reached the disk count as lost.
pub const NOT_WRITTEN: &str = "history_not_written";

/// What a profile of wall time misses.
pub const NO_WAITS: &str = "the part of the span in which the daemon ran without --off-cpu";

pub fn window_start(unix_ns: i64) -> i64 {
    unix_ns.saturating_sub(unix_ns.rem_euclid(WINDOW_NS))
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("another daemon keeps its history in {0}: stop it, or choose another --data-dir")]
    InUse(PathBuf),
    #[error(
        "{0} has format version {1}, which needs a newer profilerd: install one, or choose another --data-dir"
    )]
    Newer(PathBuf, u32),
    #[error("{0} was removed and cannot be made again ({1}): start the daemon anew, with a folder there")]
    Gone(PathBuf, String),
    #[error("the answer would take over {} MiB: ask about less time or fewer processes", .0 >> 20)]
    TooLarge(usize),
    #[error("the query was cancelled")]
    Cancelled,
    #[error("the file is damaged")]
    Damaged,
    #[error(transparent)]
    Io(#[from] std::io::Error),
    #[error("{0}")]
    Sqlite(rusqlite::Error),
}

impl From<rusqlite::Error> for Error {
    fn from(error: rusqlite::Error) -> Self {
        use rusqlite::ErrorCode::{DatabaseCorrupt, NotADatabase, Unknown};
        use rusqlite::ffi::{SQLITE_IOERR_CORRUPTFS, SQLITE_IOERR_READ};
        // Our statements are fixed, so a missing table or a value of the wrong type is damage too.
        let is_unreadable = error.sqlite_error().is_some_and(|error| {
            [SQLITE_IOERR_READ, SQLITE_IOERR_CORRUPTFS].contains(&error.extended_code.get())
        });
        match error.sqlite_error_code() {
            _ if is_unreadable => Self::Damaged,
            None | Some(DatabaseCorrupt | NotADatabase | Unknown) => Self::Damaged,
            Some(_) => Self::Sqlite(error),
        }
    }
}

pub type Result<T> = std::result::Result<T, Error>;
