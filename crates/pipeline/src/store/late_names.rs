//! Moving samples into their windows as names arrive, and what is shown of them until then.

use std::collections::BTreeMap;
use std::sync::Arc;

use profiler_common::walk::WalkEnd;
use profiler_model::labels::Fault;
use profiler_model::time::SECOND;
use profiler_model::{StackId, Window};

use super::Store;
use super::shares::Detail;
use super::tree::{Growth, Path, StackTree};
use super::unnamed::{Node, Position, Row, RowKey, Unnamed};
use crate::round::Round;
use crate::sites::Sites;

/// After this, history stores a sample without the names that it lacks. Until then a crash loses it.
const LONGEST_WAIT_NS: u64 = 600 * SECOND;

const MOMENT_NS: u64 = SECOND / 10;

/// Looking through what goes on waiting takes a few hundredths of the time at most.
const REST_FOR_ENTRY_NS: u64 = 5000;
/// Names are asked for out of turn once so much more waits for them.
const HURRY_BYTES: usize = 1 << 20;

/// When the samples that wait were last looked through.
#[derive(Default)]
pub(super) struct Look {
    /// The sites' count of them.
    namings: u64,
    next_ns: u64,
    /// What was left.
    bytes: usize,
}

/// Where a node has got to.
#[derive(Clone, Copy)]
enum Moved {
    To(Position),
    /// Its process has no room for it.
    Folded,
    /// No row leads through it any more.
    Unused,
}

impl Store {
    pub(crate) fn take_names(&mut self, sites: &mut Sites, round: &mut Round) {
        if self.last_look.namings != sites.namings && !self.unnamed.rows.is_empty() {
            if round.now.ns < self.last_look.next_ns {
                return round.wake_at(self.last_look.next_ns);
            }
            if self.unnamed.has_progressed() {
                self.rebuild(None);
            }
            let rest_ns = (self.unnamed.nodes.len() + self.unnamed.rows.len()) as u64 * REST_FOR_ENTRY_NS;
            self.last_look =
                Look { namings: sites.namings, next_ns: round.now.ns + rest_ns, bytes: self.unnamed.bytes };
        }
        if self.unnamed.bytes > self.last_look.bytes + HURRY_BYTES {
            self.last_look.bytes = self.unnamed.bytes;
            sites.hurry();
        }
    }

    /// Moves each stack as far into the interner as its names allow. `old_tree` is the one that the paths are of, if
    /// that is another.
    fn rebuild(&mut self, old_tree: Option<&StackTree>) {
        let Unnamed { nodes, rows, .. } = std::mem::take(&mut self.unnamed);
        self.last.iter_mut().for_each(|last| {
            last.retain(|(_, position)| old_tree.is_none() && matches!(position, Position::Named(_)))
        });
        let mut is_used = vec![false; nodes.len()];
        rows.keys().for_each(|key| is_used[key.node] = true);
        for (index, node) in nodes.iter().enumerate().rev() {
            if let Position::Unnamed(caller) = node.caller {
                is_used[caller] |= is_used[index];
            }
        }
        let mut moved: Vec<Moved> = Vec::with_capacity(nodes.len());
        for (node, is_used) in nodes.iter().zip(is_used) {
            let before = self.tree.bytes();
            let caller = match node.caller {
                _ if !is_used => Moved::Unused,
                Position::Named(path) => {
                    Moved::To(Position::Named(old_tree.map_or(path, |old| self.tree.copy(old, path))))
                }
                Position::Unnamed(caller) => moved[caller],
            };
            moved.push(match caller {
                Moved::To(Position::Named(path)) if node.site.frames().is_some() => {
                    let growth = if self.detail(node.pid) < Detail::Folded {
                        Growth::Allowed
                    } else {
                        Growth::Refused
                    };
                    self.tree
                        .call(path, &node.site, growth)
                        .map_or(Moved::Folded, |path| Moved::To(Position::Named(path)))
                }
                Moved::To(caller) => {
                    let known = self.unnamed.find(caller, &node.site);
                    Moved::To(Position::Unnamed(known.unwrap_or_else(|| {
                        self.unnamed.push(Node { caller, site: node.site.clone(), ..*node })
                    })))
                }
                Moved::Folded | Moved::Unused => caller,
            });
            self.shares.charge(node.pid, self.tree.bytes() - before, 0);
        }
        for (key, row) in rows {
            match moved[key.node] {
                Moved::To(Position::Unnamed(node)) => self.unnamed.add(RowKey { node, ..key }, row),
                Moved::To(Position::Named(path)) => self.add_row(&key, path.stack, &row),
                Moved::Folded | Moved::Unused => {
                    if key.is_whole {
                        self.counters.note_incomplete(
                            &key.thread,
                            WalkEnd::TooManyStacks,
                            row.weight.samples,
                        );
                    }
                    let stack = self.fold(Some(&nodes[key.node].site));
                    self.add_row(&key, stack, &row);
                }
            }
        }
    }

    fn add_row(&mut self, key: &RowKey, stack: StackId, row: &Row) {
        let before = self.charged_bytes();
        self.windows.at(key.window_ns).add(&key.thread, stack, key.sample_type, row.weight);
        self.shares.charge(key.thread.pid, self.charged_bytes() - before, 0);
    }

    /// Whether a sample that came until `time_ns` can be expected to get a name, by one who gives a stalled worker `patience_ns`.
    pub(crate) fn awaits_names(&self, time_ns: u64, now_ns: u64, patience_ns: u64) -> bool {
        let awaited = self.unnamed.awaited(now_ns, patience_ns);
        self.unnamed.rows.iter().any(|(key, row)| row.since_ns <= time_ns && awaited[key.node])
    }

    /// The stack of each node, with stand-ins for the names that are missing.
    fn with_stand_ins(&mut self) -> Vec<Path> {
        let mut paths: Vec<Path> = Vec::with_capacity(self.unnamed.nodes.len());
        for Node { caller, site, .. } in &self.unnamed.nodes {
            let caller = match *caller {
                Position::Named(path) => path,
                Position::Unnamed(caller) => paths[caller],
            };
            paths.push(self.tree.call_or_stand_in(caller, site));
        }
        paths
    }

    /// All that it holds. The samples that wait for names go on waiting, and are shown with stand-ins.
    pub(crate) fn snapshot(&mut self) -> Vec<Arc<Window>> {
        self.snapshot_until(u64::MAX)
    }

    /// New stacks come while a question waits for names. If that was only a moment, they are left for the next question.
    pub(crate) fn snapshot_for_question(&mut self, asked_ns: u64, now_ns: u64) -> Vec<Arc<Window>> {
        self.snapshot_until(if now_ns < asked_ns + MOMENT_NS { asked_ns } else { u64::MAX })
    }

    fn snapshot_until(&mut self, time_ns: u64) -> Vec<Arc<Window>> {
        let (paths, mut late) = (self.with_stand_ins(), BTreeMap::new());
        for (key, row) in self.unnamed.rows.iter().filter(|(_, row)| row.since_ns <= time_ns) {
            let window = late.entry(key.window_ns).or_insert_with(|| self.windows.blank(key.window_ns));
            window.add(&key.thread, paths[key.node].stack, key.sample_type, row.weight);
        }
        self.windows.snapshot().into_iter().chain(late.into_values().map(Arc::new)).collect()
    }

    /// Stores with stand-ins the samples that have waited for names since before `time_ns`.
    pub(crate) fn give_up_on_names(&mut self, time_ns: u64) {
        if self.unnamed.rows.values().any(|row| row.since_ns < time_ns) {
            let paths = self.with_stand_ins();
            for (key, row) in
                self.unnamed.rows.extract_if(|_, row| row.since_ns < time_ns).collect::<Vec<_>>()
            {
                self.add_row(&key, paths[key.node].stack, &row);
            }
            self.rebuild(None);
        }
    }

    /// For history, as each window ends.
    pub(crate) fn pass_window(&mut self, now_ns: u64) {
        self.shares.pass_time();
        self.label_limits.pass_time(now_ns);
        self.counters.note_label_fault(Some(Fault::TooManyTraces), self.windows.traces.take_folded());
        self.give_up_on_names(now_ns.saturating_sub(LONGEST_WAIT_NS));
    }

    /// Closes every window, and goes on with an empty interner.
    pub(crate) fn renew_interner(&mut self) -> Vec<Arc<Window>> {
        let (closed, old_tree) =
            (self.windows.close(|_| true), std::mem::replace(&mut self.tree, StackTree::new()));
        self.windows.definitions = self.tree.definitions().clone();
        self.rebuild(Some(&old_tree));
        closed
    }
}
