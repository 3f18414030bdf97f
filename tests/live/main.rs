//! The release binaries against real programs, on this kernel and in a guest.

mod access;
mod accounting;
mod api;
mod bad_input;
mod calls;
mod compiled;
mod daemon;
mod files;
mod frames;
mod guest;
mod history;
mod hostile;
mod kubernetes;
mod lifetimes;
mod limits;
mod native;
mod operation;
mod packages;
mod python;
mod python_names;
mod real_programs;
mod record;
mod trace;
