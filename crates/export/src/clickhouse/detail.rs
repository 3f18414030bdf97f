//! How much of each sample a query brings back.

use profiler_proto::v1::Filter;
use profiler_report::{has_patterns, label};

use super::sql::{list, text};

/// What an answer must tell apart. ClickHouse sums over all else.
#[derive(Clone, Default)]
pub struct Detail {
    pub stacks: bool,
    /// Of processes.
    pub names: bool,
    /// Of processes and threads, with the threads' names.
    pub ids: bool,
    pub all_labels: bool,
    pub labels: Vec<String>,
}

impl Detail {
    pub fn all() -> Self {
        Self { stacks: true, names: true, ids: true, all_labels: true, labels: Vec::new() }
    }

    /// Adds what it takes to apply a filter to the answer.
    pub fn and_for(mut self, filter: &Filter) -> Self {
        self.names |= !filter.comms.is_empty();
        self.ids |= !filter.pids.is_empty() || !filter.threads.is_empty();
        self.stacks |= has_patterns(filter);
        let keys = filter.labels.iter().filter_map(|term| Some(term.split_once('=')?.0));
        let container = label::CONTAINER;
        let ids = keys.clone().filter(|key| *key == container).map(|_| label::CONTAINER_ID);
        let others = [
            (filter.children, label::ANCESTORS),
            (!filter.threads.is_empty(), label::THREAD_COMM),
            (!filter.comms.is_empty(), label::UNTITLED_NAME),
        ];
        let others = others.into_iter().filter_map(|(is_used, key)| is_used.then_some(key));
        self.labels.extend(keys.chain(ids).chain(others).map(String::from));
        self
    }

    /// The columns of a thread, blank where they do not matter. `None` if none does.
    pub(crate) fn columns(&self) -> Option<[String; 7]> {
        let kept =
            |is_kept: bool, column: &str, blank: &str| if is_kept { column } else { blank }.to_string();
        let keys = list(self.labels.iter().map(|key| text(key)).chain([text("")]));
        let labels = |column: &str| {
            kept(
                self.all_labels,
                column,
                &format!("arrayFilter((x, k) -> has([{keys}], k), {column}, label_keys)"),
            )
        };
        (self.names || self.ids || self.all_labels || !self.labels.is_empty()).then(|| {
            [
                kept(self.ids, "pid", "toUInt32(0)"),
                kept(self.ids, "tid", "toUInt32(0)"),
                kept(self.names, "process_name", "''"),
                kept(self.names, "comm", "''"),
                kept(self.ids, "name", "''"),
                labels("label_keys"),
                labels("label_values"),
            ]
        })
    }
}
