//! A profile under ids that every host gives alike. The ids are a stored format.

use foldhash::HashMap;
use profiler_report::{Coverage, FrameId, Kind, Profile, StackId, Thread};

use super::rows::Put;
use crate::digest::digest;

/// The most stacks in a row, which bounds the server's memory for a block of rows.
const ROW_STACKS: usize = 256;

pub(crate) fn bytes_of(row: impl Put) -> Vec<u8> {
    let mut bytes = Vec::new();
    row.put(&mut bytes);
    bytes
}

/// An id, and the columns that follow it.
pub(crate) type Definition = (u64, Vec<u8>);

fn define(row: impl Put) -> Definition {
    let bytes = bytes_of(row);
    (digest(&bytes), bytes)
}

pub(crate) fn define_thread(thread: &Thread) -> Definition {
    let Thread { pid, tid, process_name, comm, name, labels, .. } = thread;
    let (keys, values): (Vec<_>, Vec<_>) = labels.iter().unzip();
    define((pid, tid, process_name, comm, name, keys, values))
}

pub struct Encoded {
    pub coverage: Coverage,
    pub threads: Vec<Thread>,
    pub(crate) frames: Vec<Definition>,
    /// For each node of the tree, its stack's id, its caller's node and its frame's place in `frames`.
    nodes: Vec<(u64, usize, usize)>,
    /// The nodes that have samples.
    sampled: Vec<usize>,
    /// A thread's place in `threads`, and the columns that follow its id.
    pub(crate) rows: Vec<(usize, Vec<u8>)>,
}

impl Encoded {
    pub fn of(profile: &Profile) -> Self {
        let (mut frames, mut places) = (Vec::new(), HashMap::<FrameId, usize>::default());
        let (mut nodes, mut is_incomplete) = (vec![(0, 0, 0)], vec![false]);
        for (_, caller, id) in profile.stacks() {
            let (frame, function) = (profile.frame(id), profile.function_of(id));
            let place = *places.entry(id).or_insert_with(|| {
                let (kind, plumbing) = (function.kind as u8, u8::from(function.plumbing));
                let (name, module, file) = (function.name, function.module, function.file);
                frames.push(define((
                    name,
                    module,
                    file,
                    function.line,
                    kind,
                    plumbing,
                    frame.file,
                    frame.line,
                )));
                frames.len() - 1
            });
            let id = digest([nodes[caller.index()].0, frames[place].0].map(u64::to_le_bytes).as_flattened());
            nodes.push((id, caller.index(), place));
            is_incomplete.push(is_incomplete[caller.index()] || function.kind() == Kind::Marker);
        }

        let mut by_thread = HashMap::<_, Vec<(u64, StackId, u32)>>::default();
        for (thread, stack, weight) in profile.samples() {
            let mut left = weight.samples;
            while let count @ 1.. = left.min(u32::MAX.into()) {
                by_thread.entry(thread).or_default().push((nodes[stack.index()].0, stack, count as u32));
                left -= count;
            }
        }
        let (mut threads, mut rows) = (Vec::new(), Vec::new());
        for (thread, mut entries) in by_thread {
            // In one order, the stacks that recur from window to window compress.
            entries.sort_unstable_by_key(|(id, ..)| *id);
            for entries in entries.chunks(ROW_STACKS) {
                let (stacks, counts): (Vec<u64>, Vec<u32>) =
                    entries.iter().map(|each| (each.0, each.2)).unzip();
                let samples: u64 = counts.iter().copied().map(u64::from).sum();
                let incomplete = entries.iter().filter(|each| is_incomplete[each.1.index()]);
                let incomplete: u64 = incomplete.map(|each| u64::from(each.2)).sum();
                rows.push((threads.len(), bytes_of((samples, incomplete, stacks, counts))));
            }
            threads.push(profile.thread(thread).clone());
        }
        let sampled = profile.samples().map(|(_, stack, _)| stack.index()).collect();
        Self { coverage: profile.coverage.clone(), threads, frames, nodes, sampled, rows }
    }

    /// Each stack's id, and a way to list its frames from the root.
    pub(crate) fn stacks(&self) -> impl Iterator<Item = (u64, impl FnOnce() -> Vec<u64>)> {
        self.sampled.iter().map(move |&leaf| {
            let frames = move || {
                let path = std::iter::successors(Some(leaf), |node| Some(self.nodes[*node].1));
                let mut frames: Vec<u64> = path
                    .take_while(|node| *node != 0)
                    .map(|node| self.frames[self.nodes[node].2].0)
                    .collect();
                frames.reverse();
                frames
            };
            (self.nodes[leaf].0, frames)
        })
    }
}
