//! Why a procedure's count of calls may be too low.

use crate::call::Doubt;

pub(super) const INLINED: Doubt =
    Doubt::new("the compiler has inlined some of its calls: compile with guild compile -O0");
pub(super) const SMALL: Doubt = Doubt {
    reason: "it is small enough to have been inlined without a trace: the count is right if it was compiled with -O0, or is a top-level definition outside a declarative module",
    unless_recursive: true,
};
pub(super) const LOOP: Doubt =
    Doubt::new("a recursion may have become a loop: compile with guild compile -O0");
pub(super) const PRIMITIVE: Doubt =
    Doubt::new("the compiler turns the calls of many primitives into instructions, which are not counted");
pub(super) const EVALUATED: Doubt =
    Doubt::new("these are the evaluator's steps, and not calls of the source: compile it");
pub(super) const JIT_IS_ON: &str =
    "Guile's JIT is on, and the calls that it compiles pass no probe: run with GUILE_JIT_THRESHOLD=-1";
