//! The accounting. Every number that any output shows is counted here.
//!
//! Stacks are deduplicated on the key being grouped by, so a row counts once for each sample
//! however often it recurs. No table is derived from another's rows.

pub(crate) mod calls;
mod count;
pub(crate) mod listing;
#[cfg(test)]
mod tests;
pub(crate) mod tree;

use std::cmp::Reverse;

use profiler_proto::v1::{GroupBy, Kind, Row, SortBy, Table, Thread};

pub(crate) use self::count::{Counts, Visit, count_frames, visit};
use crate::label::NODE;
use crate::profile::{Frame, Profile, Set};

/// How many rows a table shows unless it is asked for more.
pub const DEFAULT_ROWS: usize = 25;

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
        count::count_threads(profile, &key_of, keys.len())
    } else {
        let key_of = frame_keys(profile, key.by, &mut keys);
        count_frames(profile, |_, leaf| key_of[leaf.0 as usize])
    };
    table_of(profile, ranked(keys.into_iter().zip(counts), sort))
}

/// The number among `keys` of each of the profile's frames.
pub(crate) fn frame_keys(profile: &Profile, by: GroupBy, keys: &mut Set<Row>) -> Vec<usize> {
    profile.frames.iter().map(|frame| keys.insert_full(frame_key(profile, frame, by)).0).collect()
}

fn ranked(rows: impl Iterator<Item = (Row, Counts)>, sort: SortBy) -> Vec<Row> {
    let mut rows: Vec<Row> =
        rows.filter(|(_, counts)| counts.is_met()).map(|(key, counts)| counts.row(key)).collect();
    fn identity(row: &Row) -> impl Ord {
        (&row.name, &row.module, &row.file, row.line, row.pid, row.tid)
    }
    rows.sort_by(|a, b| identity(a).cmp(&identity(b)));
    match sort {
        SortBy::Self_ => rows.sort_by_key(|row| Reverse((row.self_ns, row.cumul_ns))),
        SortBy::Cumul => rows.sort_by_key(|row| Reverse((row.cumul_ns, row.self_ns))),
        SortBy::Name => {}
    }
    rows
}

fn table_of(profile: &Profile, rows: Vec<Row>) -> Table {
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
