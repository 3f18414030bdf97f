//! From the kernel's records to windows of samples. [`Event`]s go in and [`Command`]s come out: there is no I/O here,
//! no thread and no clock, so no target can stall it, and a test can replay any order of events.

mod protocol;

pub use self::protocol::*;
