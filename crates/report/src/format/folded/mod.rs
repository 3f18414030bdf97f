//! Folded stacks, as flame graph tools read them: `process;root;...;leaf COUNT`.

mod read;
mod write;

pub(crate) use self::read::read;
pub use self::write::write;
