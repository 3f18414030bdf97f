//! The accounting. Every number that any output shows is counted here.
//!
//! Stacks are deduplicated on the key being grouped by, so a row counts once for each sample
//! however often it recurs. No table is derived from another's rows.

pub(crate) mod calls;
#[cfg(test)]
mod tests;

use std::cmp::Reverse;

use profiler_proto::v1::{GroupBy, Kind, Row, SortBy, Table, Thread};

use crate::label::NODE;
use crate::profile::{Frame, FrameId, Profile, Set, StackId, Weight};

/// How many rows a table shows unless it is asked for more.
pub const DEFAULT_ROWS: usize = 25;

#[derive(Clone, Copy, Default)]
struct Counts {
    at_leaf: Weight,
    /// Of those, the samples that have the key nowhere else.
    only_at_leaf: u64,
    on_stack: Weight,
    recursive: u64,
    frames: u64,
}

/// What a row stands for.
#[derive(Clone, Debug, Default)]
pub struct Key {
    pub by: GroupBy,
    /// For [`GroupBy::Label`].
    pub label: String,
}

impl From<GroupBy> for Key {
    fn from(by: GroupBy) -> Self {
        Self { by, label: String::new() }
    }
}

impl Key {
    /// Whether rows are made of whole threads, whatever their stacks.
    pub fn is_of_threads(&self) -> bool {
        matches!(self.by, GroupBy::Process | GroupBy::Thread | GroupBy::Comm | GroupBy::Label)
    }
}

pub fn table(profile: &Profile, key: impl Into<Key>, sort: SortBy) -> Table {
    let key = key.into();
    // A row's identity is the row itself, with its counts still zero.
    let mut keys = Set::<Row>::default();
    let counts = if key.is_of_threads() {
        // A pid means something only on its own node.
        let has_pids = matches!(key.by, GroupBy::Process | GroupBy::Thread);
        let nodes: Set<_> =
            profile.threads().filter(|_| has_pids).map(|thread| thread.labels.get(NODE)).collect();
        let row = |thread: &Thread| Row {
            node: thread.labels.get(NODE).filter(|_| nodes.len() > 1).cloned().unwrap_or_default(),
            ..thread_key(thread, &key)
        };
        let key_of: Vec<usize> = profile.threads().map(|thread| keys.insert_full(row(thread)).0).collect();
        count_threads(profile, &key_of, keys.len())
    } else {
        let key_of: Vec<usize> = profile
            .frames
            .iter()
            .map(|frame| keys.insert_full(frame_key(profile, frame, key.by)).0)
            .collect();
        count_frames(profile, |_, leaf| key_of[leaf.0 as usize])
    };

    let mut rows: Vec<Row> = (keys.into_iter().zip(counts))
        .filter(|(_, counts)| counts.on_stack != Weight::default())
        .map(|(key, counts)| Row {
            self_samples: counts.at_leaf.samples,
            self_ns: counts.at_leaf.ns,
            cumul_samples: counts.on_stack.samples,
            cumul_ns: counts.on_stack.ns,
            recursive_samples: counts.recursive,
            frames: counts.frames,
            ..key
        })
        .collect();
    fn identity(row: &Row) -> impl Ord {
        (&row.name, &row.module, &row.file, row.line, row.pid, row.tid)
    }
    rows.sort_by(|a, b| identity(a).cmp(&identity(b)));
    match sort {
        SortBy::Self_ => rows.sort_by_key(|row| Reverse((row.self_ns, row.cumul_ns))),
        SortBy::Cumul => rows.sort_by_key(|row| Reverse((row.cumul_ns, row.self_ns))),
        SortBy::Name => {}
    }

    let total = profile.total();
    Table {
        coverage: Some(profile.coverage.clone()),
        samples: total.samples,
        total_ns: total.ns,
        incomplete: profile.incomplete(),
        rows,
        rows_left_out: 0,
    }
}

pub fn keep_first_rows(table: &mut Table, limit: usize) {
    table.rows_left_out += table.rows.len().saturating_sub(limit) as u64;
    table.rows.truncate(limit);
}

fn thread_key(thread: &Thread, key: &Key) -> Row {
    match key.by {
        GroupBy::Label => Row {
            name: thread.labels.get(&key.label).map_or(crate::label::NONE, |value| value).into(),
            ..Row::default()
        },
        GroupBy::Thread => {
            Row { name: thread.name.clone(), pid: thread.pid, tid: thread.tid, ..Row::default() }
        }
        GroupBy::Process => Row { name: thread.process_name.clone(), pid: thread.pid, ..Row::default() },
        _ => Row { name: thread.process_name.clone(), ..Row::default() },
    }
}

fn frame_key(profile: &Profile, frame: &Frame, by: GroupBy) -> Row {
    let function = profile.function(frame.function);
    let named = |name: String| Row { name, ..Row::default() };
    let at = |file: &str, line: u32| Row {
        module: function.module.clone(),
        file: file.into(),
        line,
        kind: function.kind,
        ..named(function.name.clone())
    };
    let file = profile.file_of(frame);
    match by {
        GroupBy::Function => at(&function.file, function.line),
        GroupBy::Line => at(file, frame.line),
        GroupBy::File if !file.is_empty() => named(file.into()),
        _ if function.kind() == Kind::Marker || function.module.is_empty() => named(function.name.clone()),
        GroupBy::File => named(format!("[no source: {}]", function.module)),
        _ => named(function.module.clone()),
    }
}

fn count_threads(profile: &Profile, key_of_thread: &[usize], keys: usize) -> Vec<Counts> {
    let mut counts = vec![Counts::default(); keys];
    for ((thread, _), weight) in &profile.samples {
        let counts = &mut counts[key_of_thread[thread.0 as usize]];
        counts.at_leaf += *weight;
        counts.on_stack += *weight;
        counts.frames = counts.on_stack.samples;
    }
    counts
}

/// Keys are small numbers, given to each call by its caller's stack and its frame.
///
/// One pass over the tree. A key's first node on a path earns it the samples below, and its second
/// makes those samples recursive.
fn count_frames(profile: &Profile, mut key_of_call: impl FnMut(StackId, FrameId) -> usize) -> Vec<Counts> {
    let mut at_leaf = vec![Weight::default(); profile.stack_count()];
    for ((_, stack), weight) in &profile.samples {
        at_leaf[stack.index()] += *weight;
    }
    let mut below = at_leaf.clone();
    let mut key_of = vec![0; profile.stack_count()];
    let mut first_callee = vec![None; profile.stack_count()];
    let mut next_sibling = vec![None; profile.stack_count()];
    for (stack, caller, frame) in profile.stacks().rev() {
        let weight = below[stack.index()];
        below[caller.index()] += weight;
        key_of[stack.index()] = key_of_call(caller, frame);
        next_sibling[stack.index()] = first_callee[caller.index()].replace(stack);
    }

    let keys = key_of.iter().max().map_or(0, |last| last + 1);
    let mut counts = vec![Counts::default(); keys];
    let mut depth = vec![0u32; keys];
    let mut path: Vec<StackId> = Vec::new();
    let mut next = first_callee[StackId::EMPTY.index()];
    loop {
        if let Some(stack) = next {
            let (key, below) = (key_of[stack.index()], below[stack.index()]);
            let counts = &mut counts[key];
            counts.at_leaf += at_leaf[stack.index()];
            counts.frames = counts.frames.saturating_add(below.samples);
            depth[key] += 1;
            match depth[key] {
                1 => {
                    counts.on_stack += below;
                    counts.only_at_leaf = counts.only_at_leaf.saturating_add(at_leaf[stack.index()].samples);
                }
                2 => counts.recursive = counts.recursive.saturating_add(below.samples),
                _ => {}
            }
            path.push(stack);
            next = first_callee[stack.index()];
        } else if let Some(stack) = path.pop() {
            depth[key_of[stack.index()]] -= 1;
            next = next_sibling[stack.index()];
        } else {
            return counts;
        }
    }
}
