//! The names of the labels that the daemon gives.

pub const CGROUP: &str = "cgroup";
pub const UNIT: &str = "unit";
/// Its name in its pod, or else the start of its id.
pub const CONTAINER: &str = "container";
pub const CONTAINER_ID: &str = "container_id";
pub const POD_UID: &str = "pod_uid";
pub const POD: &str = "pod";
pub const NAMESPACE: &str = "namespace";
/// What owns the pod: the Deployment, say, and not its ReplicaSet.
pub const WORKLOAD: &str = "workload";
pub const WORKLOAD_KIND: &str = "workload_kind";
pub const NODE: &str = "node";
/// One of [`crate::State::NAMES`].
pub const STATE: &str = "state";
/// How many threads waited for the GIL that this one held.
pub const GIL_WAITERS: &str = "gil_waiters";
pub const TASK: &str = "task";
/// As JSON, the name and coroutine of that task and of each that awaits the last.
pub const TASK_CHAIN: &str = "task_chain";

pub const BUILT_IN: [&str; 14] = [
    CGROUP,
    UNIT,
    CONTAINER,
    CONTAINER_ID,
    POD_UID,
    POD,
    NAMESPACE,
    WORKLOAD,
    WORKLOAD_KIND,
    NODE,
    STATE,
    GIL_WAITERS,
    TASK,
    TASK_CHAIN,
];
/// Keys to group by, and fields of a saved profile. No label may have these names.
pub const RESERVED: [&str; 11] =
    ["function", "line", "file", "module", "process", "thread", "comm", "label", "mode", "pid", "tid"];

/// The row of the samples that lack the label being grouped by.
pub const NONE: &str = "[none]";
