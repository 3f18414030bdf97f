//! The samples of one span of time, by thread and stack.

use std::collections::BTreeMap;
use std::sync::Arc;

use foldhash::HashMap;
use profiler_common::record::Access;
use profiler_report::{State, Task, Thread, label};

use crate::cursor::until_nul;
use crate::labels::Cgroup;
use crate::process::ProcessName;
use crate::symbolize::Site;

const TASK_BYTES: usize = 128;

#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) struct ThreadLabel {
    pub(crate) pid: u32,
    pub(crate) tid: u32,
    pub(crate) process_name: ProcessName,
    pub(crate) name: [u8; 16],
    pub(crate) cgroup: Cgroup,
    pub(crate) access: Access,
    /// In a recording, when it ran. Empty in history, where the window says so.
    pub(crate) slice: std::ops::Range<i64>,
    pub(crate) state: State,
    /// Where waits are measured and it holds a GIL: how many other threads wait for that.
    pub(crate) gil_waiters: Option<u32>,
    /// The asyncio task that it runs, and then those that await it.
    pub(crate) tasks: Option<Arc<[Task]>>,
}

impl ThreadLabel {
    /// A server makes a task for each request, and history would have a thread for each.
    pub(crate) fn forget_task_numbers(&mut self) {
        let is_numbered =
            |task: &Task| task.name.strip_prefix("Task-").is_some_and(|number| number.parse::<u64>().is_ok());
        let plain = |task: &Task| Task {
            name: if is_numbered(task) { "Task-N".into() } else { task.name.clone() },
            ..task.clone()
        };
        self.tasks = self.tasks.take().map(|tasks| tasks.iter().map(plain).collect());
    }

    pub(super) fn to_thread(&self) -> Thread {
        let name = String::from_utf8_lossy(until_nul(&self.name)).into_owned();
        let mut labels = self.cgroup.labels();
        labels.insert(label::STATE.into(), self.state.name().into());
        if let Access { uid, gid, root_mount, root_inode: root_inode @ 1.. } = self.access {
            let access =
                label::FileAccess { uid, gid, root_mount, root_inode, boot_id: label::boot_id().into() };
            labels.insert(label::FILE_ACCESS.into(), access.to_string());
        }
        labels.extend(self.gil_waiters.map(|count| (label::GIL_WAITERS.into(), count.to_string())));
        labels.extend(profiler_report::task_labels(self.tasks.as_deref().unwrap_or_default()));
        Thread {
            pid: self.pid,
            tid: self.tid,
            process_name: self.process_name.whole(),
            comm: self.process_name.comm().into(),
            name,
            labels,
            start_unix_ns: self.slice.start,
            end_unix_ns: self.slice.end,
        }
    }
}

/// A node's index plus one; zero is the empty stack.
pub(crate) type Node = u32;

#[derive(Clone, Default)]
pub(crate) struct Window {
    /// The stacks as a tree, so that deep ones share their memory. Each node has its caller.
    pub(super) nodes: Vec<(Node, Arc<Site>)>,
    /// Finds a node by its caller and its site's address.
    index: HashMap<(Node, usize), Node>,
    /// What each node last called. It mostly does so again, and the index costs two cache misses a frame.
    last_callees: Vec<Node>,
    /// The last stack, from its root: each site's address, and its node.
    last_path: Vec<(usize, Node)>,
    pub(super) counts: HashMap<(ThreadLabel, Node), u64>,
    /// The memory of the sites and tasks that this window was the first to use.
    site_bytes: usize,
    pub(crate) lost: BTreeMap<&'static str, u64>,
    pub(crate) throttled: u64,
}

fn address(site: &Arc<Site>) -> usize {
    Arc::as_ptr(site).addr()
}

impl Window {
    pub(super) fn of_losses(lost: BTreeMap<&'static str, u64>, throttled: u64) -> Self {
        Self { lost, throttled, ..Self::default() }
    }

    pub(super) fn add_losses(&mut self, other: &Self) {
        other.lost.iter().for_each(|(reason, count)| *self.lost.entry(reason).or_default() += count);
        self.throttled += other.throttled;
    }

    pub(crate) fn count(&mut self, thread: ThreadLabel, stack: Node, samples: u64) {
        let task_bytes = thread.tasks.as_ref().map_or(0, |tasks| tasks.len() * TASK_BYTES);
        *self.counts.entry((thread, stack)).or_insert_with(|| {
            self.site_bytes += task_bytes;
            0
        }) += samples;
    }

    /// Drops the samples, and keeps the stacks under their numbers.
    pub(crate) fn clear(&mut self) {
        self.counts.clear();
        self.lost.clear();
    }

    /// `sites` runs from the leaf.
    pub(crate) fn stack<'a>(&mut self, sites: impl DoubleEndedIterator<Item = &'a Arc<Site>>) -> Node {
        let (mut sites, mut shared) = (sites.rev().peekable(), 0);
        while sites
            .next_if(|site| self.last_path.get(shared).is_some_and(|(last, _)| *last == address(site)))
            .is_some()
        {
            shared += 1;
        }
        self.last_path.truncate(shared);
        self.last_callees.resize(self.nodes.len() + 1, 0);
        sites.fold(self.last_path.last().map_or(0, |(_, node)| *node), |caller, site| {
            let callee = self.call(caller, site);
            self.last_path.push((address(site), callee));
            callee
        })
    }

    fn call(&mut self, caller: Node, site: &Arc<Site>) -> Node {
        let last = self.last_callees[caller as usize];
        if last != 0 && Arc::ptr_eq(&self.nodes[last as usize - 1].1, site) {
            return last;
        }
        let callee = *self.index.entry((caller, address(site))).or_insert_with(|| {
            self.site_bytes += site.charge();
            self.nodes.push((caller, site.clone()));
            self.last_callees.push(0);
            self.nodes.len() as Node
        });
        self.last_callees[caller as usize] = callee;
        callee
    }

    pub(super) fn samples(&self) -> u64 {
        self.counts.values().sum()
    }

    pub(crate) fn bytes(&self) -> usize {
        size_of::<Self>()
            + 300 * usize::from(!self.lost.is_empty())
            + self.site_bytes
            + self.nodes.capacity() * (size_of::<(Node, Arc<Site>)>() + size_of::<Node>())
            + self.index.capacity() * size_of::<((Node, usize), Node)>()
            + self.counts.capacity() * size_of::<((ThreadLabel, Node), u64)>()
    }
}
