//! The frames of Go's functions.

use profiler_common::native::{Cfa, Rule, Saved};

/// `size` is that of the frame at some address, and `has_frame` whether the function ever has one.
pub(crate) fn rule(size: i32, has_frame: bool, switches_stack: bool) -> Rule {
    match u64::try_from(size) {
        Ok(1..) if switches_stack => Rule::new(Cfa::Bp, 16, Saved::BelowCfa(16), Saved::Lost),
        Ok(0) if has_frame || !switches_stack => Rule::new(Cfa::Sp, 8, Saved::Unchanged, Saved::Lost),
        Ok(size @ 1..) => Rule::new(Cfa::Sp, size + 8, Saved::BelowCfa(16), Saved::Lost),
        _ => Rule::NO_INFO,
    }
}
