//! Languages whose frames are not native frames. Each has a folder here and a walker in `profiler-common`.

pub(crate) mod python;
