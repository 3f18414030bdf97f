//! The output formats.

pub mod calls;
pub mod folded;
pub mod json;
pub mod pprof;
pub mod pstats;
pub mod table;
