//! What a sample is labelled with: its cgroup, and the unit, container and pod that this stands for.

mod cgroup_path;
mod pods;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use foldhash::HashMap;
use profiler_common::maps::{CGROUP_IGNORED, KNOWN_CGROUP_SLOTS};
use profiler_common::record::CgroupHeader;

pub use self::pods::Pods;
use crate::bpf::SharedArray;

pub(crate) type Labels = BTreeMap<String, String>;

/// The first controller that is mounted as cgroup v1, of those that systemd and container runtimes
/// give each unit and container. Where there is one, the unified hierarchy may know nothing of them.
pub(crate) fn v1_controller() -> Option<&'static str> {
    let hierarchies = procfs::process::Process::myself().and_then(|myself| myself.cgroups()).ok()?;
    let is_mounted =
        |name: &&str| hierarchies.0.iter().flat_map(|each| &each.controllers).any(|each| each == name);
    ["pids", "memory", "cpu"].into_iter().find(is_mounted)
}

/// Adds the labels that a cgroup's path does not hold, when a window is stored or asked about.
#[derive(Clone, Default)]
pub(crate) struct Labeller {
    pub(crate) fixed: Labels,
    pub(crate) pods: Option<Pods>,
}

impl Labeller {
    pub(crate) fn complete(&self, labels: &mut Labels) {
        self.pods.iter().for_each(|pods| pods.add_labels(labels));
        labels.extend(self.fixed.clone());
    }

    /// The kubelet reports a container's id a moment after it has started.
    pub(crate) fn await_containers<'a>(&self, cgroups: impl Iterator<Item = &'a Cgroup>, deadline: Instant) {
        let Some(pods) = &self.pods else { return };
        for labels in cgroups.filter_map(|cgroup| cgroup.0.as_deref()) {
            while pods.lacks_container(labels) && Instant::now() < deadline {
                std::thread::sleep(Duration::from_millis(50));
            }
        }
    }
}

/// Equal only to its own clones.
#[derive(Clone, Default)]
pub(crate) struct Cgroup(Option<Arc<Labels>>);

impl Cgroup {
    pub(crate) fn labels(&self) -> Labels {
        self.0.as_deref().cloned().unwrap_or_default()
    }

    fn identity(&self) -> Option<*const Labels> {
        self.0.as_ref().map(Arc::as_ptr)
    }
}

impl PartialEq for Cgroup {
    fn eq(&self, other: &Self) -> bool {
        self.identity() == other.identity()
    }
}

impl Eq for Cgroup {}

impl std::hash::Hash for Cgroup {
    fn hash<H: std::hash::Hasher>(&self, state: &mut H) {
        self.identity().hash(state);
    }
}

struct Known {
    cgroup: Cgroup,
    is_chosen: bool,
    /// The kernel has forgotten it, but samples on their way may still use it.
    is_displaced: bool,
}

/// The cgroups that the kernel has described: no more than it has slots for, give or take a sweep.
pub(crate) struct Cgroups {
    known: HashMap<u64, Known>,
    known_to_kernel: SharedArray<u64>,
    chosen: Vec<PathBuf>,
}

fn slot(id: u64) -> u32 {
    id as u32 % KNOWN_CGROUP_SLOTS
}

impl Cgroups {
    pub(crate) fn new(known_to_kernel: SharedArray<u64>, chosen: &[PathBuf]) -> Self {
        let absolute =
            |path: &PathBuf| Path::new("/").join(path.strip_prefix("/sys/fs/cgroup").unwrap_or(path));
        Self { known: HashMap::default(), known_to_kernel, chosen: chosen.iter().map(absolute).collect() }
    }

    /// `names` runs from the cgroup itself to the root.
    pub(crate) fn learn(&mut self, header: &CgroupHeader, names: &[u8]) {
        let known = self.known.entry(header.id).or_insert_with(|| {
            let names = String::from_utf8_lossy(names);
            let path = names.rsplit_terminator('\0').collect::<Vec<_>>().join("/");
            let path = format!("{}/{path}", if header.is_whole == 0 { "..." } else { "" });
            let is_chosen = self.chosen.is_empty()
                || self.chosen.iter().any(|chosen| Path::new(&path).starts_with(chosen));
            Known {
                cgroup: Cgroup(Some(Arc::new(cgroup_path::labels(&path)))),
                is_chosen,
                is_displaced: false,
            }
        });
        known.is_displaced = false;
    }

    pub(crate) fn get(&self, id: u64) -> Cgroup {
        self.known.get(&id).map(|known| known.cgroup.clone()).unwrap_or_default()
    }

    /// Whether history keeps its samples. If not, the kernel is told to take no more.
    pub(crate) fn admit(&self, id: u64) -> bool {
        let is_chosen = self.known.get(&id).map(|known| known.is_chosen);
        if is_chosen == Some(false) {
            self.known_to_kernel.set(slot(id), id | CGROUP_IGNORED);
        }
        is_chosen.unwrap_or(self.chosen.is_empty())
    }

    pub(crate) fn sweep(&mut self) {
        self.known.retain(|id, known| {
            let is_displaced =
                self.known_to_kernel.get(slot(*id)).is_none_or(|held| held & !CGROUP_IGNORED != *id);
            !(std::mem::replace(&mut known.is_displaced, is_displaced) && is_displaced)
        });
    }
}
