//! The child processes that parse a target's bytes.
//!
//! Any user can run a file that crashes or hangs a parser, so the privileged daemon parses none.
//! It passes a descriptor to a sandboxed child, and replaces the child if that dies or stalls.

mod allowance;
mod cgroup;
mod child;
mod parent;
mod sandbox;
mod watch;
pub mod wire;

pub use self::allowance::memory_limit_bytes;
pub use self::child::serve;
pub use self::parent::{ARGUMENT, Worker};
pub use self::sandbox::{NOBODY, confine};
pub use crate::files::Companion;
pub use crate::heap::{give_back_heap, renew_free_lists};
