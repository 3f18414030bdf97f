//! The profile model, the accounting and the output formats. Nothing here opens a file or a socket.

mod accounting;
pub mod chunks;
mod filter;
pub mod format;
pub mod label;
mod profile;
#[cfg(test)]
mod testing;
pub mod text;
mod view;

pub use profiler_proto::v1::{Coverage, FrameView, Function, GroupBy, Kind, Row, SortBy, Table, Thread};

pub use self::accounting::calls::{Calls, Matcher};
pub use self::accounting::{DEFAULT_ROWS, Key, keep_first_rows, table};
pub use self::filter::{BadFilter, Selector};
pub use self::profile::{Corrupt, Frame, FrameId, FunctionId, Profile, StackId, ThreadId, Weight};
