//! What a sample is labelled with: its cgroup, and the unit, container and pod that this stands for.

mod cgroup_path;
mod pods;

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use profiler_model::Cgroup;

pub use self::pods::Pods;

pub(crate) type Labels = BTreeMap<String, String>;

/// Gives threads their labels, when a window is stored or asked about.
pub(crate) struct Labeller {
    pub(crate) fixed: Labels,
    pub(crate) pods: Option<Pods>,
}

impl profiler_report::Labeller for Labeller {
    fn labels(&self, cgroup: Option<&Cgroup>) -> Labels {
        let mut labels = cgroup.map(|cgroup| cgroup.labels(cgroup_path::labels).clone()).unwrap_or_default();
        self.pods.iter().for_each(|pods| pods.add_labels(&mut labels));
        labels.extend(self.fixed.clone());
        labels
    }

    fn await_containers(&self, cgroups: &[&Cgroup], deadline: Instant) {
        let Some(pods) = &self.pods else { return };
        for labels in cgroups.iter().map(|cgroup| cgroup.labels(cgroup_path::labels)) {
            while pods.lacks_container(labels) && Instant::now() < deadline {
                std::thread::sleep(Duration::from_millis(50));
            }
        }
    }
}
