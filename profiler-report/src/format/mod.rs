//! The output formats.

pub mod folded;
pub mod json;
pub mod pprof;
pub mod table;
