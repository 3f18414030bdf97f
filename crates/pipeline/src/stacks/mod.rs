//! From samples to whole stacks: finishing their walks, merging their runtimes' frames, and waiting for what they lack.

mod assembler;
mod backlog;
mod blocker;
mod native;
mod reads;
mod resolve;
mod sample;
mod state;

pub(crate) use self::assembler::{Assembler, LAST_STACKS, Stack};
pub(crate) use self::backlog::Backlog;
pub(crate) use self::blocker::Read;
pub(crate) use self::sample::{Sample, WaitStack};
pub(crate) use self::state::waiting as state_of_wait;
