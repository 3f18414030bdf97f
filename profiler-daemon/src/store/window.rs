//! The samples of one span of time, by thread and stack.

use std::collections::BTreeMap;
use std::sync::Arc;

use foldhash::HashMap;
use profiler_report::{Frame, FrameId, Profile, Selector, StackId, Thread, Weight};

use crate::cursor::until_nul;
use crate::process::ProcessName;
use crate::symbolize::Site;

#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) struct ThreadLabel {
    pub(crate) pid: u32,
    pub(crate) tid: u32,
    pub(crate) process_name: ProcessName,
    pub(crate) name: [u8; 16],
}

impl ThreadLabel {
    fn to_thread(&self) -> Thread {
        let name = String::from_utf8_lossy(until_nul(&self.name)).into_owned();
        Thread { pid: self.pid, tid: self.tid, process_name: self.process_name.whole(), comm: self.process_name.comm().into(), name }
    }
}

/// A node's index plus one; zero is the empty stack.
type Node = u32;

#[derive(Clone, Default)]
pub(crate) struct Window {
    /// The stacks as a tree, so that deep ones share their memory. Each node has its caller.
    nodes: Vec<(Node, Arc<Site>)>,
    /// Finds a node by its caller and its site's address. Without it, stacks only share less.
    index: HashMap<(Node, usize), Node>,
    counts: HashMap<(ThreadLabel, Node), u64>,
    /// The memory of the sites that this window was the first to use.
    site_bytes: usize,
    pub(crate) lost: BTreeMap<&'static str, u64>,
    pub(crate) throttled: u64,
}

impl Window {
    /// `sites` runs from the leaf.
    pub(crate) fn add(&mut self, thread: ThreadLabel, sites: Vec<Arc<Site>>) {
        let leaf = sites.into_iter().rev().fold(0, |caller, site| {
            *self.index.entry((caller, Arc::as_ptr(&site).addr())).or_insert_with(|| {
                self.site_bytes += site.charge();
                self.nodes.push((caller, site));
                self.nodes.len() as Node
            })
        });
        *self.counts.entry((thread, leaf)).or_default() += 1;
    }

    /// Gives back the memory that only adding needs.
    pub(super) fn seal(&mut self) {
        self.index = HashMap::default();
        self.nodes.shrink_to_fit();
    }

    pub(super) fn is_sealed(&self) -> bool {
        self.index.is_empty()
    }

    pub(crate) fn bytes(&self) -> usize {
        size_of::<Self>()
            + self.site_bytes
            + self.nodes.capacity() * size_of::<(Node, Arc<Site>)>()
            + self.index.capacity() * size_of::<((Node, usize), Node)>()
            + self.counts.capacity() * size_of::<((ThreadLabel, Node), u64)>()
    }
}

/// Adds windows to a profile, converting only the stacks of the threads that are wanted.
pub(super) struct Exporter<'a> {
    pub(super) profile: Profile,
    selector: &'a Selector,
    frames: HashMap<*const Site, Vec<FrameId>>,
}

impl<'a> Exporter<'a> {
    pub(super) fn new(profile: Profile, selector: &'a Selector) -> Self {
        Self { profile, selector, frames: HashMap::default() }
    }

    pub(super) fn add(&mut self, window: &Window) {
        let coverage = &mut self.profile.coverage;
        coverage.throttled += window.throttled;
        for (reason, count) in &window.lost {
            *coverage.lost.entry((*reason).into()).or_default() += count;
        }
        let period_ns = coverage.period_ns;

        let mut stacks = vec![None; window.nodes.len() + 1];
        stacks[0] = Some(StackId::EMPTY);
        for ((label, leaf), count) in &window.counts {
            let thread = label.to_thread();
            if !self.selector.accepts(&thread) {
                continue;
            }
            let (mut node, mut unconverted) = (*leaf as usize, Vec::new());
            let mut stack = loop {
                match stacks[node] {
                    Some(stack) => break stack,
                    None => unconverted.push(node),
                }
                node = window.nodes[node - 1].0 as usize;
            };
            for node in unconverted.into_iter().rev() {
                stack = self.call(stack, &window.nodes[node - 1].1);
                stacks[node] = Some(stack);
            }
            let thread = self.profile.add_thread(thread);
            self.profile.add_samples(thread, stack, Weight { samples: *count, ns: count * period_ns });
        }
    }

    fn call(&mut self, caller: StackId, site: &Site) -> StackId {
        let profile = &mut self.profile;
        let frames = self.frames.entry(site).or_insert_with(|| {
            let frames = site.frames().iter().map(|frame| {
                let function = profile.add_function((*frame.function).clone());
                profile.add_frame(Frame { function, file: frame.file.to_string(), line: frame.line })
            });
            frames.collect()
        });
        frames.iter().fold(caller, |caller, frame| profile.add_call(caller, *frame))
    }
}
