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

use std::borrow::Cow;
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

    /// Whether its rows have pids. A pid means something only on its own node.
    pub(crate) fn has_pids(&self) -> bool {
        matches!(self.by, GroupBy::Process | GroupBy::Thread)
    }
}

/// A row without its counts. Rows are sorted by these fields, in this order.
#[derive(Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
struct Identity<'a> {
    name: Cow<'a, str>,
    module: &'a str,
    file: &'a str,
    line: u32,
    pid: u32,
    tid: u32,
    kind: i32,
    node: &'a str,
}

impl<'a> Identity<'a> {
    fn named(name: impl Into<Cow<'a, str>>) -> Self {
        Self { name: name.into(), ..Self::default() }
    }

    fn of_row(row: &'a Row) -> Self {
        let Row { name, module, file, line, pid, tid, kind, node, .. } = row;
        Self { name: name.into(), module, file, line: *line, pid: *pid, tid: *tid, kind: *kind, node }
    }

    fn row(&self) -> Row {
        let Self { line, pid, tid, kind, .. } = *self;
        let [name, module, file, node] = [&*self.name, self.module, self.file, self.node].map(String::from);
        Row { name, module, file, line, pid, tid, kind, node, ..Row::default() }
    }
}

pub fn table(profile: &Profile, key: impl Into<Key>, sort: SortBy) -> Table {
    first_rows(profile, &key.into(), sort, usize::MAX)
}

/// A table that has at most `limit` rows.
pub fn first_rows(profile: &Profile, key: &Key, sort: SortBy, limit: usize) -> Table {
    let mut keys = Set::<Identity>::default();
    let counts = if key.is_of_threads() {
        let nodes: Set<_> =
            profile.threads().filter(|_| key.has_pids()).map(|thread| thread.labels.get(NODE)).collect();
        let identities = profile.threads().map(|thread| Identity {
            node: thread.labels.get(NODE).filter(|_| nodes.len() > 1).map_or("", |node| node),
            ..thread_key(thread, key)
        });
        let key_of: Vec<usize> = identities.map(|identity| keys.insert_full(identity).0).collect();
        count::count_threads(profile, &key_of, keys.len())
    } else {
        let identities = profile.frames.iter().map(|frame| frame_key(profile, frame, key.by));
        let key_of: Vec<usize> = identities.map(|identity| keys.insert_full(identity).0).collect();
        count_frames(profile, |_, leaf| key_of[leaf.0 as usize])
    };
    let order = order(&counts, sort, |index| &keys[index]);
    let rows = order.iter().take(limit).map(|index| counts[*index].row(keys[*index].row())).collect();
    Table { rows_left_out: order.len().saturating_sub(limit) as u64, ..table_of(profile, rows) }
}

/// Roughly the memory that [`first_rows`] takes, with its table encoded.
pub(crate) fn table_bytes(profile: &Profile, key: &Key, limit: usize) -> usize {
    let keys = if key.is_of_threads() { profile.threads.len() } else { profile.frames.len() };
    let key_bytes = size_of::<Identity>() + size_of::<Counts>() + 48;
    let row_bytes = size_of::<Row>() + profile.named_bytes / keys.max(1);
    count::VISIT_BYTES * profile.stack_count() + key_bytes * keys + row_bytes * keys.min(limit)
}

/// The number among `keys` of each of the profile's frames.
pub(crate) fn frame_keys(profile: &Profile, by: GroupBy, keys: &mut Set<Row>) -> Vec<usize> {
    profile.frames.iter().map(|frame| keys.insert_full(frame_key(profile, frame, by).row()).0).collect()
}

/// The indexes of the counts that have samples, sorted.
fn order<T: Ord>(counts: &[Counts], sort: SortBy, identity: impl Fn(usize) -> T) -> Vec<usize> {
    let weight = |index: usize| match (sort, counts[index].at_leaf.ns, counts[index].on_stack.ns) {
        (SortBy::Self_, own, all) => Reverse((own, all)),
        (SortBy::Cumul, own, all) => Reverse((all, own)),
        (SortBy::Name, ..) => Reverse((0, 0)),
    };
    let mut order: Vec<usize> = (0..counts.len()).filter(|index| counts[*index].is_met()).collect();
    order.sort_unstable_by(|a, b| weight(*a).cmp(&weight(*b)).then_with(|| identity(*a).cmp(&identity(*b))));
    order
}

fn ranked(rows: impl Iterator<Item = (Row, Counts)>, sort: SortBy) -> Vec<Row> {
    let (mut keys, counts): (Vec<Row>, Vec<Counts>) = rows.unzip();
    let order = order(&counts, sort, |index| Identity::of_row(&keys[index]));
    order.into_iter().map(|index| counts[index].row(std::mem::take(&mut keys[index]))).collect()
}

/// A table's totals, and what it misses.
pub fn summary(profile: &Profile) -> Table {
    table_of(profile, Vec::new())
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
        folded: profile.folded_processes(),
        unnamed: profile.unnamed_samples(),
    }
}

fn thread_key<'a>(thread: &'a Thread, key: &Key) -> Identity<'a> {
    match key.by {
        GroupBy::Label => {
            Identity::named(thread.labels.get(&key.label).map_or(crate::label::NONE, |value| value))
        }
        GroupBy::Thread => Identity { pid: thread.pid, tid: thread.tid, ..Identity::named(&thread.name) },
        GroupBy::Process => Identity { pid: thread.pid, ..Identity::named(&thread.process_name) },
        _ => Identity::named(&thread.process_name),
    }
}

fn frame_key<'a>(profile: &'a Profile, frame: &'a Frame, by: GroupBy) -> Identity<'a> {
    let function = profile.function(frame.function);
    let named = Identity::named(&function.name);
    let file = profile.file_of(frame);
    let (module, kind) = (&*function.module, function.kind);
    match by {
        GroupBy::Function => Identity { module, kind, file: &function.file, line: function.line, ..named },
        GroupBy::Line => Identity { module, kind, file, line: frame.line, ..named },
        GroupBy::File if !file.is_empty() => Identity::named(file),
        _ if function.kind() == Kind::Marker || module.is_empty() => named,
        GroupBy::File => Identity::named(format!("[no source: {module}]")),
        _ => Identity::named(module),
    }
}
