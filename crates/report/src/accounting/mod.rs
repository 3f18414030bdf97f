//! The accounting. Every number that any output shows is counted here.
//!
//! Stacks are deduplicated on the key being grouped by, so a row counts once for each sample
//! however often it recurs. No table is derived from another's rows.

pub(crate) mod calls;
mod count;
mod keys;
pub(crate) mod listing;
mod ranking;
#[cfg(test)]
mod tests;
pub(crate) mod tree;
mod waits;

use std::cmp::Reverse;

use profiler_proto::v1::{Row, SortBy, Table};

pub(crate) use self::count::{StackKeys, Sums, Tally, Visit, count_frames};
pub use self::keys::Key;
pub(crate) use self::keys::Keys;
pub(crate) use self::ranking::{first, prefix};
pub(crate) use self::waits::Waiters;
use crate::profile::Profile;

/// How many rows a table shows unless it is asked for more.
pub const DEFAULT_ROWS: usize = 25;

/// All the rows of a table, counted. One gets its text only when it is asked for.
pub struct Rows {
    keys: Keys,
    tally: Tally,
}

impl Rows {
    pub fn of(profile: &Profile, key: &Key) -> Self {
        let mut keys = Keys::default();
        let tally = keys.count(profile, key, key.tells_nodes_apart(profile));
        Self { keys, tally }
    }

    /// The first `limit` of the rows whose names are wanted, and how many more there are.
    pub fn ranked(
        &self,
        sort: SortBy,
        limit: usize,
        is_wanted: impl Fn(&str) -> bool,
    ) -> (impl Iterator<Item = Row>, usize) {
        let weight = move |Sums { at_leaf, on_stack }| match sort {
            SortBy::Self_ => (at_leaf.ns, on_stack.ns),
            SortBy::Cumul => (on_stack.ns, at_leaf.ns),
            SortBy::Name => (0, 0),
        };
        self.heaviest(weight, limit, is_wanted)
    }

    /// The same, by any weight. Rows of one weight are in the order of their names.
    pub(crate) fn heaviest<W: Ord>(
        &self,
        weight: impl Fn(Sums) -> W,
        limit: usize,
        is_wanted: impl Fn(&str) -> bool,
    ) -> (impl Iterator<Item = Row>, usize) {
        let entries = self.tally.met().filter_map(|(key, sums)| {
            let name = self.keys.name(key);
            is_wanted(&name).then(|| ((Reverse(weight(sums)), prefix(&name)), key))
        });
        let (keys, left_out) = first(entries, limit, |a, b| self.keys.compare(a, b));
        let row = |key| {
            let waits_ns = self.tally.waits.get(&key).map(|waits| waits.by_name()).unwrap_or_default();
            Row { waits_ns, ..self.tally.counts(key).row(self.keys.row(key)) }
        };
        (keys.into_iter().map(row), left_out)
    }

    fn fill(&self, table: Table, sort: SortBy, limit: usize) -> Table {
        let (rows, left_out) = self.ranked(sort, limit, |_| true);
        Table { rows: rows.collect(), rows_left_out: left_out as u64, ..table }
    }

    fn all(&self, sort: SortBy) -> Vec<Row> {
        self.ranked(sort, usize::MAX, |_| true).0.collect()
    }
}

pub fn table(profile: &Profile, key: impl Into<Key>, sort: SortBy) -> Table {
    first_rows(profile, &key.into(), sort, usize::MAX)
}

/// A table that has at most `limit` rows.
pub fn first_rows(profile: &Profile, key: &Key, sort: SortBy, limit: usize) -> Table {
    Rows::of(profile, key).fill(summary(profile), sort, limit)
}

/// The same, and the profile is freed before the rows take their memory.
pub fn into_first_rows(profile: Profile, key: &Key, sort: SortBy, limit: usize) -> Table {
    let (rows, table) = (Rows::of(&profile, key), summary(&profile));
    drop(profile);
    rows.fill(table, sort, limit)
}

/// Roughly the memory that [`into_first_rows`] takes at most, with its profile and with its table encoded.
pub(crate) fn table_bytes(profile: &Profile, key: &Key, limit: usize) -> usize {
    /// A row's name, module and file, as strings and then encoded.
    const ROW_TEXT_BYTES: usize = 200;
    let (keys, own_texts) = match key.is_of_threads() {
        true => (profile.threads.len(), profile.thread_bytes / 4),
        false => (profile.frames.len(), 0),
    };
    let key_bytes = Keys::KEY_BYTES + Tally::KEY_BYTES + 2 * size_of::<u32>();
    let row_bytes = size_of::<Row>() + ROW_TEXT_BYTES + (own_texts + profile.texts.bytes()) / keys.max(1);
    let (counting, shown) =
        (profile.bytes() + count::VISIT_BYTES * profile.stack_count(), row_bytes * keys.min(limit));
    own_texts + key_bytes * keys + counting.max(profile.texts.bytes() + shown)
}

/// A table's totals, and what it misses.
pub fn summary(profile: &Profile) -> Table {
    table_of(profile, Vec::new())
}

fn table_of(profile: &Profile, rows: Vec<Row>) -> Table {
    let (total, incomplete) = (profile.total(), profile.incomplete());
    Table {
        coverage: Some(profile.coverage.clone()),
        samples: total.samples,
        total_ns: total.ns,
        tasks_ns: profile.tasks_ns(),
        incomplete,
        rows,
        rows_left_out: 0,
        folded: profile.folded_processes(),
        unnamed: profile.unnamed_samples(),
        incomplete_by_reason: if incomplete > 0 {
            profile.incomplete_by_reason()
        } else {
            Default::default()
        },
        nameless: profile.nameless_by_module(),
    }
}
