//! The scheduler's programs, which time every wait of a chosen thread and take the stacks of some.

mod report;
mod switch;
mod threads;

/// With the ring buffer this full, stacks are left for later or not taken. An end must always fit.
const STACK_EIGHTHS: u64 = 4;
