//! Samples whose stacks wait for names. The part of a stack from its first unnamed site is kept here, as a tree of sites.

use std::rc::Rc;

use foldhash::HashMap;
use profiler_model::{Pid, SampleType, ThreadLabel, Weight};

use super::tree::Path;
use crate::sites::Site;

const NODE_BYTES: usize = 80;
const ROW_BYTES: usize = 256;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Position {
    Named(Path),
    /// A node here.
    Unnamed(usize),
}

pub(super) struct Node {
    pub(super) caller: Position,
    pub(super) site: Rc<Site>,
    /// The process that brought it, and what it costs that one.
    pub(super) pid: Pid,
    pub(super) bytes: usize,
}

#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) struct RowKey {
    pub(super) thread: ThreadLabel,
    /// The start of its window.
    pub(super) window_ns: i64,
    pub(super) sample_type: SampleType,
    pub(super) is_whole: bool,
    pub(super) node: usize,
}

pub(super) struct Row {
    pub(super) weight: Weight,
    /// When its first sample came.
    pub(super) since_ns: u64,
}

#[derive(Default)]
pub(super) struct Unnamed {
    /// Callers come first.
    pub(super) nodes: Vec<Node>,
    index: HashMap<(Position, *const Site), usize>,
    pub(super) rows: HashMap<RowKey, Row>,
    bytes_by_process: HashMap<Pid, usize>,
    pub(super) bytes: usize,
}

impl Unnamed {
    pub(super) fn bytes_of(&self, pid: Pid) -> usize {
        self.bytes_by_process.get(&pid).copied().unwrap_or(0)
    }

    fn charge(&mut self, pid: Pid, bytes: usize) {
        self.bytes += bytes;
        *self.bytes_by_process.entry(pid).or_default() += bytes;
    }

    pub(super) fn find(&self, caller: Position, site: &Rc<Site>) -> Option<usize> {
        self.index.get(&(caller, Rc::as_ptr(site))).copied()
    }

    pub(super) fn call(&mut self, caller: Position, site: &Rc<Site>, pid: Pid) -> usize {
        self.find(caller, site).unwrap_or_else(|| {
            let bytes = NODE_BYTES + site.unnamed_bytes.take();
            self.push(Node { caller, site: site.clone(), pid, bytes })
        })
    }

    pub(super) fn push(&mut self, node: Node) -> usize {
        self.charge(node.pid, node.bytes);
        self.index.insert((node.caller, Rc::as_ptr(&node.site)), self.nodes.len());
        self.nodes.push(node);
        self.nodes.len() - 1
    }

    pub(super) fn add(&mut self, key: RowKey, Row { weight, since_ns }: Row) {
        let (pid, rows) = (key.thread.pid, self.rows.len());
        self.rows.entry(key).or_insert(Row { weight: Weight::default(), since_ns }).weight += weight;
        self.charge(pid, (self.rows.len() - rows) * ROW_BYTES);
    }

    /// Whether some stack can move on towards the interner.
    pub(super) fn has_progressed(&self) -> bool {
        self.nodes
            .iter()
            .any(|node| matches!(node.caller, Position::Named(_)) && node.site.frames().is_some())
    }

    /// For each node, whether a site on the way to it can be expected to get its name.
    pub(super) fn awaited(&self, now_ns: u64, patience_ns: u64) -> Vec<bool> {
        let mut awaited: Vec<bool> = Vec::with_capacity(self.nodes.len());
        for Node { caller, site, .. } in &self.nodes {
            awaited.push(
                matches!(caller, Position::Unnamed(caller) if awaited[*caller])
                    || site.awaits_name(now_ns, patience_ns),
            );
        }
        awaited
    }
}
