//! The names of the labels that the daemon gives.

pub const CGROUP: &str = "cgroup";
pub const UNIT: &str = "unit";
/// Its name in its pod, or else the start of its id.
pub const CONTAINER: &str = "container";
pub const CONTAINER_ID: &str = "container_id";
pub const POD_UID: &str = "pod_uid";

pub const BUILT_IN: [&str; 5] = [CGROUP, UNIT, CONTAINER, CONTAINER_ID, POD_UID];

/// The row of the samples that lack the label being grouped by.
pub const NONE: &str = "[none]";
