//! Whatever a target, a worker or a client does, the others do not suffer.

mod clients;
mod file_system;
mod greedy;
mod support;
mod workers;
